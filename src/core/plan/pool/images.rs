//! Rolls a pool to a newer image of the same template, for `drover/image-updates` and `drover/max-age`. The image gets a
//! MachineSet of its own, so that the health gate judges it as it would any other untried template.

use std::sync::Arc;

use super::{
    Pool, PoolPlan, State,
    deployment::is_current,
    member::{Lifecycle, Member},
};
use crate::{
    api::{deployment::MachineDeployment, machine_set::MachineSet, policy::InPlace, time::Time},
    plan::{
        gate::record::{Halt, Rollout, Template},
        machine::update::move_to,
        saved_lookups::{SavedLookup, SavedLookups},
        snapshot::Snapshot,
        write,
    },
};

/// Whether the set was made for a newer image, which has yet to prove itself.
pub fn is_on_trial(set: &MachineSet) -> bool {
    Rollout::of(set).is_some_and(|it| it.new_image && it.template != Template::Proven)
}

/// Which set of its template a pool wants.
pub(super) enum Wanted {
    Set(usize),
    NewSet(SavedLookup<String>),
}

/// `base` is the set that would be current if there were no newer image.
pub(super) fn wanted(
    snapshot: &Snapshot,
    deployment: &MachineDeployment,
    sets: &[&Arc<MachineSet>],
    base: usize,
    now: Time,
) -> Wanted {
    let (policy, lookups) = (&deployment.spec.policy, SavedLookups::of(&sets[base].meta));
    let machines = |set: &MachineSet| snapshot.machines_owned_by(&set.meta.uid);
    let is_window_open = policy.maintenance_window.as_ref().is_none_or(|it| it.closed_until(now).is_none());
    let renews_a_node = policy.max_age.filter(|_| is_window_open).is_some_and(|max_age| {
        machines(sets[base]).any(|machine| machine.has_joined() && now >= machine.started_at() + max_age)
    });
    let mut trials = (0..sets.len()).rev().filter(|it| is_current(deployment, sets[*it]) && is_on_trial(sets[*it]));
    let newer = lookups.newer_image.zip(lookups.image).filter(|_| policy.updates_image || renews_a_node);
    match newer.map(|(value, pinned)| SavedLookup { value, ..pinned }) {
        Some(image) => trials
            .find(|it| SavedLookups::of(&sets[*it].meta).image.as_ref() == Some(&image))
            .map_or(Wanted::NewSet(image), Wanted::Set),
        None => {
            let has_begun = |it: &usize| machines(sets[*it]).next().is_some() || Halt::of(sets[*it]).is_some();
            Wanted::Set(trials.find(has_begun).filter(|_| policy.max_age.is_some()).unwrap_or(base))
        }
    }
}

/// Gives a new set its image, unless that is to be looked up at its first launch.
pub(super) fn pin(
    set: &mut MachineSet,
    newer: Option<SavedLookup<String>>,
    deployment: &MachineDeployment,
    sets: &[&Arc<MachineSet>],
) {
    let mut lookups = SavedLookups::of(&set.meta);
    // The nodes keep their image through an update in place, and a new one must be like them.
    let is_updated = |it: &&&Arc<MachineSet>| {
        deployment.spec.policy.in_place == InPlace::All
            && it.spec.replicas > Some(0)
            && !is_on_trial(it)
            && set.spec.template.can_be_updated_from(&it.spec.template, &deployment.spec.policy)
    };
    if newer.is_some() {
        lookups.image = newer;
        Rollout { template: Template::Untried, new_image: true, ..Rollout::default() }.store(set);
    } else if let Some(former) = sets.iter().find(is_updated) {
        let SavedLookups { image, newer_image, .. } = SavedLookups::of(&former.meta);
        (lookups.image, lookups.newer_image) = (image, newer_image);
    }
    lookups.store(&mut set.meta);
}

impl Pool<'_> {
    pub(super) fn is_for_new_image(&self, set: usize) -> bool {
        is_on_trial(self.sets[set])
    }

    /// Whether the target is on trial for `drover/max-age` alone, which replaces only the nodes that are too old.
    pub(super) fn is_renewing(&self) -> bool {
        self.rollout.new_image && self.rollout.template != Template::Proven && !self.spec.policy.updates_image
    }

    /// Whether the member's template is not the pool's.
    pub(super) fn has_other_template(&self, member: &Member) -> bool {
        let [own, target] = [member.set, self.params.target].map(|set| &self.edited[set].spec.template);
        member.set != self.params.target && !(self.is_renewing() && own.launches_like(target))
    }

    /// Once the nodes that were too old have been replaced, the others join the new set as they are.
    pub(super) fn take_over_younger_nodes(&self) -> Option<PoolPlan> {
        let target = self.params.target;
        let is_settled = |it: &Member| it.lifecycle == Lifecycle::Active && it.findings.is_empty();
        let has_passed = self.is_renewing()
            && self.params.state == State::Rolling
            && Halt::of(&self.edited[target]).is_none()
            && self.rollout.watch.as_ref().is_none_or(|it| it.suspects.is_empty() && it.awaited.is_empty())
            && self.members_of(target).next().is_some()
            && self.members_of(target).all(|it| is_settled(it) && it.is_available())
            && !self.members.iter().any(|it| it.was_rolled() || it.is_outdated());
        let younger =
            self.members.iter().filter(|it| has_passed && it.set != target && it.lifecycle == Lifecycle::Active);
        let take_over = |member: &Member| {
            write::edit(member.machine, |machine| {
                let annotations = machine.meta.annotations.clone();
                move_to(machine, None, &self.edited[target], self.meta);
                machine.meta.annotations = annotations;
            })
        };
        let writes: Vec<_> = younger.filter_map(take_over).collect();
        (!writes.is_empty()).then(|| PoolPlan::only(writes))
    }
}
