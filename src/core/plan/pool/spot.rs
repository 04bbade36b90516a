//! A pool's mix of capacity: its on-demand base, the nodes that fell back, and their return to spot.

use std::{collections::BTreeSet, time::Duration};

use super::{
    Pool,
    member::{Health, Lifecycle, Member},
};
use crate::{
    api::{
        names::annotation,
        reason::Reason,
        status::{Cause, LaunchRequirement},
    },
    plan::{counted, listed},
};

impl Member<'_> {
    fn requirement(&self) -> Option<&LaunchRequirement> {
        self.machine.status.pool.requirement.as_deref()
    }

    fn is_for_base(&self) -> bool {
        self.requirement().is_some_and(|requirement| !requirement.spot)
    }

    /// Whether it has an on-demand instance, or must get one.
    fn is_on_demand(&self) -> bool {
        self.machine.status.instance.as_ref().map_or(self.is_for_base(), |instance| !instance.spot)
    }

    fn is_staying(&self) -> bool {
        self.lifecycle == Lifecycle::Active && !self.is_due
    }

    /// Whether it waits for a spot instance with which to replace a fallback node.
    pub(super) fn awaits_spot(&self) -> bool {
        self.requirement().is_some_and(|requirement| requirement.spot) && self.machine.instance_id().is_none()
    }

    /// Whether it is on demand in a spot pool, without being part of the base.
    fn fell_back_to_on_demand(&self) -> bool {
        self.machine.spec.provider.instance.spot.is_some()
            && self.is_on_demand()
            && !self.is_base
            && !self.is_for_base()
    }

    pub(super) fn fell_back(&self) -> bool {
        let preferred = self.machine.spec.provider.instance.preferred_type.as_ref();
        self.machine.status.instance.as_ref().is_some_and(|instance| {
            self.fell_back_to_on_demand() || preferred.is_some_and(|preferred| *preferred != instance.instance_type)
        })
    }

    /// The spot instance that would be better than this member's, if there is one.
    fn better_instance(&self) -> Option<LaunchRequirement> {
        let spec = &self.machine.spec.provider.instance;
        let (zone, is_on_demand) = (self.zone().map(str::to_owned), self.is_on_demand());
        let can_improve = spec.spot.is_some() && if is_on_demand { !self.is_base } else { self.fell_back() };
        let instance_type = spec.preferred_type.clone().filter(|_| !is_on_demand);
        can_improve.then_some(LaunchRequirement { spot: true, zone, instance_type })
    }
}

impl Pool<'_> {
    /// How many of the set's Machines must be on demand.
    fn base_of(&self, set: usize) -> usize {
        let replicas = self.spec.replicas.and_then(|replicas| replicas.try_into().ok()).unwrap_or(0);
        self.sets[set].spec.template.spec.provider.instance.on_demand_base.min(replicas)
    }

    /// Marks the members that make up each set's base. Those that are due for replacement are counted separately, so
    /// that they stay until the base that succeeds them is there.
    pub(super) fn mark_on_demand_base(&mut self) {
        for set in 0..self.sets.len() {
            let base = self.base_of(set);
            for is_due in [false, true].into_iter().filter(|_| base > 0) {
                let is_counted = |it: &&mut Member| it.set == set && it.is_due == is_due && it.is_on_demand();
                let mut on_demand: Vec<_> = self.members.iter_mut().filter(is_counted).collect();
                on_demand.retain(|member| member.lifecycle == Lifecycle::Active);
                on_demand.sort_by_key(|it| (!it.is_available(), !it.is_for_base(), it.machine.meta.created));
                for (position, member) in on_demand.into_iter().enumerate() {
                    member.is_base = position < base;
                }
            }
        }
    }

    /// How many on-demand Machines the set lacks.
    pub(super) fn base_shortfall(&self, set: usize) -> usize {
        self.base_of(set).saturating_sub(self.members_of(set).filter(|it| it.is_base && it.is_staying()).count())
    }

    /// Marks the members that are to be replaced with another kind of instance.
    pub(super) fn correct_capacity_types(&mut self, target: usize, replicas: usize) {
        let is_replacing = self.members.iter().any(|it| it.is_present() && (it.set != target || it.is_due));
        let mut due = self.due_for_base(target, replicas);
        if let Some(after) = self.spec.policy.return_to_spot {
            due.extend(self.being_returned_to_spot(target));
            if !is_replacing && self.base_shortfall(target) == 0 {
                due.extend(self.due_for_spot(target, after));
            }
        }
        for index in due {
            let member = &mut self.members[index];
            (member.is_expired, member.is_due) = (true, true);
        }
    }

    fn indexes(&self, test: impl Fn(&Member) -> bool) -> Vec<usize> {
        (0..self.members.len()).filter(|index| test(&self.members[*index])).collect()
    }

    /// The names of the members that Machines of this kind were made to replace.
    fn predecessors_of(&self, target: usize, is_of_kind: impl Fn(&Member) -> bool) -> BTreeSet<&str> {
        let successors = self.members_of(target).filter(|it| it.lifecycle == Lifecycle::Active && is_of_kind(it));
        successors.filter_map(|it| Some(it.machine.status.pool.predecessor.as_ref()?.name.as_str())).collect()
    }

    /// The spot members that must make room for the base. The pool needs that only after a scale-down has taken a marked
    /// on-demand Machine, since otherwise its next new Machines fill the base.
    fn due_for_base(&self, target: usize, replicas: usize) -> Vec<usize> {
        let shortfall = self.base_shortfall(target);
        let to_come = replicas.saturating_sub(self.members_of(target).filter(|it| it.is_staying()).count());
        let is_spot = |member: &Member| member.set == target && !member.is_on_demand();
        let mut due = self.indexes(|it| is_spot(it) && it.is_staying());
        due.truncate(shortfall.saturating_sub(to_come));
        // A member whose drain has begun stays due, or the pool would take it back.
        let succeeded = self.predecessors_of(target, |member| member.is_for_base());
        let is_needed = |it: &Member| shortfall > 0 || succeeded.contains(it.machine.meta.name());
        due.extend(self.indexes(|it| is_spot(it) && self.was_rolled_by_own_set(it) && is_needed(it)));
        due
    }

    fn was_rolled_by_own_set(&self, member: &Member) -> bool {
        member.was_rolled() && self.replacing_set(member) == Some(member.set)
    }

    /// The fallback members whose spot replacement has launched, or whose drain has begun.
    fn being_returned_to_spot(&self, target: usize) -> Vec<usize> {
        let succeeded =
            self.predecessors_of(target, |it| it.requirement().is_some_and(|it| it.spot) && !it.awaits_spot());
        self.indexes(|it| {
            let has_begun = self.was_rolled_by_own_set(it) || succeeded.contains(it.machine.meta.name());
            it.set == target && has_begun && it.better_instance().is_some()
        })
    }

    /// The fallback members that the pool tries to replace now. They all need the same kind of instance, which becomes
    /// the pool's [`Pool::wanted_spot`].
    fn due_for_spot(&mut self, target: usize, after: Duration) -> Vec<usize> {
        let (now, requeue) = (self.context.now, &mut self.plan.requeue);
        let refusals = &mut self.edited[target].status.spot_refusal_times;
        refusals.retain(|_, time| now < *time + after);
        for member in self.members.iter().filter(|it| it.awaits_spot() && it.health == Health::LaunchRefused) {
            refusals.entry(member.requirement().and_then(|it| it.zone.clone()).unwrap_or_default()).or_insert(now);
        }
        let mut candidates = Vec::new();
        for (index, member) in
            self.members.iter().enumerate().filter(|(_, it)| it.is_staying() && it.machine.has_joined())
        {
            let Some(better) = member.better_instance() else { continue };
            let refused_at = member.zone().and_then(|zone| refusals.get(zone)).copied().unwrap_or_default();
            if requeue.reached(member.machine.started_at().max(refused_at) + after, now) {
                candidates.push((index, better));
            }
        }
        // On-demand nodes cost the most, so they go before those that only have another type.
        let first = candidates.iter().map(|(_, better)| better).min_by_key(|it| (it.instance_type.is_some(), &it.zone));
        self.wanted_spot = first.cloned();
        candidates.into_iter().filter(|(_, it)| Some(it) == self.wanted_spot.as_ref()).map(|(index, _)| index).collect()
    }

    pub(super) fn fallback_warning<'m>(&self, members: impl Iterator<Item = &'m Member<'m>>) -> Option<Cause> {
        let fallen: Vec<_> = members.filter(|member| member.is_present() && member.fell_back()).collect();
        let is_spot_pool = fallen.first()?.machine.spec.provider.instance.spot.is_some();
        let instances = fallen.iter().filter_map(|member| member.machine.status.instance.as_ref());
        let kinds: BTreeSet<_> = instances.map(|it| format!("{} {}", it.capacity_type(), it.instance_type)).collect();
        let mut message = format!("{} fell back to {}", counted(fallen.len(), "node"), listed(kinds));
        if is_spot_pool && self.spec.policy.return_to_spot.is_none() {
            message += &format!("; to go back to spot when EC2 has capacity, set {}", annotation::RETURN_TO_SPOT);
        }
        Some(Cause::new(Reason::FallbackCapacity, message))
    }
}
