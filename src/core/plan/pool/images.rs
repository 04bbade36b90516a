//! Rolls a pool to a newer image of the same template, for `drover/image-updates` and `drover/max-age`. The image gets a
//! MachineSet of its own, so that the health gate judges it as it would any other untried template.

use std::sync::Arc;

use super::{Pool, deployment::is_current, member::Member};
use crate::{
    api::{deployment::MachineDeployment, machine_set::MachineSet, policy::InPlace, time::Time},
    plan::{
        gate::record::{Halt, Rollout, Template},
        saved_lookups::{SavedLookup, SavedLookups},
        snapshot::Snapshot,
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
    // The nodes that stay keep their image, and a new one must be like them.
    let has_nodes_that_stay = |it: &&&Arc<MachineSet>| {
        let (wanted, former, policy) = (&set.spec.template, &it.spec.template, &deployment.spec.policy);
        let may_stay = policy.in_place == InPlace::All || wanted.differs_only_in_choices(former, policy);
        may_stay && it.spec.replicas > Some(0) && !is_on_trial(it) && wanted.can_be_updated_from(former, policy)
    };
    if newer.is_some() {
        lookups.image = newer;
        Rollout { template: Template::Untried, new_image: true, ..Rollout::default() }.store(set);
    } else if let Some(former) = sets.iter().find(has_nodes_that_stay) {
        let SavedLookups { image, newer_image, .. } = SavedLookups::of(&former.meta);
        (lookups.image, lookups.newer_image) = (image, newer_image);
    }
    lookups.store(&mut set.meta);
}

impl Pool<'_> {
    /// Whether the target is on trial for `drover/max-age` alone, which replaces only the nodes that are too old.
    pub(super) fn is_renewing(&self) -> bool {
        self.rollout.new_image && self.rollout.template != Template::Proven && !self.spec.policy.updates_image
    }

    /// Whether the member's template is not the pool's.
    pub(super) fn has_other_template(&self, member: &Member) -> bool {
        member.set != self.params.target && !self.is_kept(member)
    }
}
