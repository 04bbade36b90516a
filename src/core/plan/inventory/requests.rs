//! The terminations and adjustments that Machines have asked for, and what became of them.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use super::{Entry, Inventory, Observation};
use crate::{
    api::{
        object::{Key, StringMap},
        status::Cause,
        time::{Time, minutes, seconds},
    },
    plan::{
        doubling,
        failure::{AwsFailure, Class},
        instance::{Instance, State},
    },
};

const USUAL_VISIBILITY_LAG: Duration = seconds(30);

/// Changes that are made to an instance after its launch.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Adjustment {
    /// Tags that are set on the instance alone.
    pub identity_tags: StringMap,
    /// Tags that are set on the instance, its volumes and its network interface.
    pub set_tags: StringMap,
    pub remove_tags: Vec<String>,
    pub disable_source_dest_check: bool,
    pub metadata_hop_limit: Option<i32>,
}

impl Inventory {
    pub fn request_termination(&mut self, id: &str, owner: &str) {
        self.terminations.insert(id.to_owned(), owner.to_owned());
    }

    /// The instances to terminate, by their owner and their zone. Each stays requested until its outcome is recorded.
    pub fn wanted_terminations(&self) -> BTreeMap<(String, String), Vec<String>> {
        let mut by_owner: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (id, owner) in &self.terminations {
            let zone = self.entry(id).and_then(Entry::instance).map(|instance| instance.zone.clone());
            by_owner.entry((owner.clone(), zone.unwrap_or_default())).or_default().push(id.clone());
        }
        by_owner
    }

    pub fn record_termination(&mut self, id: &str, outcome: Result<State, Cause>, now: Time) -> BTreeSet<Key> {
        self.terminations.remove(id);
        self.adjustments.remove(id);
        let Some(entry) = self.entries.get_mut(id) else { return BTreeSet::new() };
        entry.termination_attempts += 1;
        let pause = doubling(seconds(5), minutes(2), entry.termination_attempts);
        entry.termination_failure = outcome.clone().err().map(|cause| (cause, now + pause));
        let watchers = entry.watchers();
        if let (Ok(state), Some(known)) = (outcome, entry.instance()) {
            let instance = Instance {
                state: if state.is_ending() { state } else { State::ShuttingDown },
                ..Instance::clone(known)
            };
            _ = self.record(instance, now);
        }
        watchers
    }

    pub fn request_adjustment(&mut self, id: &str, adjustment: Adjustment) {
        self.adjustments.insert(id.to_owned(), adjustment);
    }

    /// The next adjustment to make. Disabling the source/destination check comes before tags, because the check blocks
    /// pod traffic.
    pub fn take_adjustment(&mut self, now: Time) -> Option<(Arc<Instance>, Adjustment)> {
        loop {
            let urgent = self.adjustments.iter().find(|(_, adjustment)| adjustment.disable_source_dest_check);
            let id = urgent.or(self.adjustments.first_key_value())?.0.clone();
            let adjustment = self.adjustments.remove(&id)?;
            let Some(entry) = self.entries.get_mut(&id) else { continue };
            entry.adjust_after = now + seconds(30);
            if let Some(instance) = entry.instance().filter(|instance| !instance.state.is_ending()) {
                return Some((Arc::clone(instance), adjustment));
            }
        }
    }

    pub fn record_adjustment(
        &mut self,
        id: &str,
        outcome: Result<&Adjustment, AwsFailure>,
        now: Time,
    ) -> BTreeSet<Key> {
        let Some(entry) = self.entries.get_mut(id) else { return BTreeSet::new() };
        let done = outcome.as_ref().ok().copied();
        // Under a policy with a condition on tags, a call about an instance that is not visible yet is denied.
        let is_new = entry.instance().is_some_and(|instance| now < instance.launched_at + USUAL_VISIBILITY_LAG);
        let is_persistent = |failure: &AwsFailure| match failure.class {
            Class::Denied => !is_new,
            class => matches!(class, Class::Auth | Class::Configuration | Class::Quota),
        };
        entry.adjustment_failure = outcome.err().filter(is_persistent).map(Cause::from);
        entry.hop_limit_set = done.and_then(|done| done.metadata_hop_limit).or(entry.hop_limit_set);
        if let Observation::Present { instance, .. } = &mut entry.observation {
            // The delay grows with the instance's age: a new instance may just not be visible yet, while a failure on
            // an old one is likely to last.
            let retry_delay = (now.since(instance.launched_at) / 2).clamp(seconds(3), minutes(5));
            entry.adjust_after = now + if done.is_some() { seconds(3) } else { retry_delay };
            if let Some(done) = done {
                let instance = Arc::make_mut(instance);
                instance.tags.retain(|key, _| !done.remove_tags.contains(key));
                instance.tags.extend(done.set_tags.clone().into_iter().chain(done.identity_tags.clone()));
                instance.source_dest_check &= !done.disable_source_dest_check;
            }
        }
        entry.watchers()
    }
}
