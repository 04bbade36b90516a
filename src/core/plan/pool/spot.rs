//! A pool's mix of capacity: its on-demand base, and the nodes that fell back.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::{
    Pool,
    member::{Lifecycle, Member},
};
use crate::{
    api::{
        names::annotation,
        reason::Reason,
        status::{Cause, LaunchRequirement},
        time::minutes,
    },
    plan::{counted, listed},
};

const KEEP_MIX_AFTER: Duration = minutes(30);

impl Member<'_> {
    pub(super) fn requirement(&self) -> Option<&LaunchRequirement> {
        self.machine.status.pool.requirement.as_deref()
    }

    pub(super) fn is_for_base(&self) -> bool {
        self.requirement().is_some_and(|requirement| !requirement.spot)
    }

    /// Whether it has an on-demand instance, or must get one.
    pub(super) fn is_on_demand(&self) -> bool {
        self.machine.status.instance.as_ref().map_or(self.is_for_base(), |instance| !instance.spot)
    }

    /// Whether it waits for a spot instance with which to replace a fallback node.
    pub(super) fn awaits_spot(&self) -> bool {
        self.requirement().is_some_and(|requirement| requirement.spot) && self.machine.instance_id().is_none()
    }

    pub(super) fn fell_back(&self, base: &BTreeSet<&str>) -> bool {
        let spec = &self.machine.spec.provider.instance;
        self.machine.status.instance.as_ref().is_some_and(|instance| {
            let lacks_spot =
                spec.spot.is_some() && !instance.spot && !base.contains(self.name()) && !self.is_for_base();
            // drover did not choose the type of an instance that it has taken over.
            let preferred = spec.preferred_type.as_ref().filter(|_| !instance.inherited);
            lacks_spot || preferred.is_some_and(|preferred| *preferred != instance.instance_type)
        })
    }
}

impl<'a> Pool<'a> {
    /// A pool that asks for a percentage keeps it, which needs a surge.
    pub(super) fn return_to_spot(&self) -> Option<Duration> {
        let has_percentage = self.sets[self.params.target].spec.template.spec.provider.instance.mix.percent > 0;
        let keeps_mix = has_percentage && self.params.bounds.surge > 0 && self.deployment.is_some();
        self.spec.policy.return_to_spot.or(keeps_mix.then_some(KEEP_MIX_AFTER))
    }

    /// How many of the set's Machines must be on demand.
    fn base_of(&self, set: usize) -> usize {
        self.sets[set].spec.template.spec.provider.instance.mix.on_demand_among(self.params.replicas)
    }

    /// The names of the members that make up each set's base. Those that are due for replacement are counted separately,
    /// so that they stay until the base that succeeds them is there.
    pub(super) fn on_demand_base(&self) -> BTreeSet<&'a str> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for member in self.members.iter().filter(|it| it.lifecycle == Lifecycle::Active && it.is_on_demand()) {
            let set = if self.is_kept(member) { self.params.target } else { member.set };
            if self.base_of(set) > 0 {
                groups.entry((set, member.is_due())).or_default().push(member);
            }
        }
        let base = groups.into_iter().flat_map(|((set, _), mut members)| {
            members.sort_by_key(|it| (!it.is_available(), !it.is_for_base(), it.machine.meta.created));
            members.into_iter().take(self.base_of(set)).map(Member::name)
        });
        base.collect()
    }

    /// How many on-demand Machines the set lacks.
    pub(super) fn base_shortfall(&self, set: usize) -> usize {
        let is_counted = |it: &&Member| it.is_on_demand() && it.lifecycle == Lifecycle::Active && !it.is_renewed();
        let members = self.members.iter().filter(|it| self.next_set_of(it) == set);
        self.base_of(set).saturating_sub(members.filter(is_counted).count())
    }

    pub(super) fn fallback_warning<'m>(&self, members: impl Iterator<Item = &'m Member<'m>>) -> Option<Cause> {
        let base = self.on_demand_base();
        let fallen: Vec<_> = members.filter(|member| member.is_present() && member.fell_back(&base)).collect();
        let is_spot_pool = fallen.first()?.machine.spec.provider.instance.spot.is_some();
        let instances = fallen.iter().filter_map(|member| member.machine.status.instance.as_ref());
        let kinds: BTreeSet<_> = instances.map(|it| format!("{} {}", it.capacity_type(), it.instance_type)).collect();
        let mut message = format!("{} fell back to {}", counted(fallen.len(), "node"), listed(kinds));
        if is_spot_pool && self.return_to_spot().is_none() {
            message += &format!("; to go back to spot when EC2 has capacity, set {}", annotation::RETURN_TO_SPOT);
        }
        Some(Cause::new(Reason::FallbackCapacity, message))
    }
}
