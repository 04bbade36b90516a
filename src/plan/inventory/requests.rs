//! The terminations and adjustments that Machines have asked for, and what became of them.

use std::{collections::BTreeSet, sync::Arc};

use super::{Inventory, Sighting};
use crate::{
    api::{
        object::{Key, TextMap},
        status::Cause,
        time::{Time, minutes, seconds},
    },
    plan::{
        doubling,
        failure::{AwsFailure, Class},
        instance::{Instance, State},
    },
};

/// Changes to a running instance that are not worth holding a launch for.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Adjustment {
    /// For the instance alone.
    pub identity_tags: TextMap,
    /// For the instance and its parts.
    pub set_tags: TextMap,
    pub remove_tags: Vec<String>,
    pub disable_source_dest_check: bool,
}

impl Inventory {
    pub fn request_termination(&mut self, id: &str) {
        self.terminations.insert(id.to_owned());
    }

    /// The next batch. Each stays requested until its outcome is noted.
    pub fn wanted_terminations(&self, most: usize) -> Vec<String> {
        self.terminations.iter().take(most).cloned().collect()
    }

    pub fn note_termination(&mut self, id: &str, outcome: Result<State, Cause>, now: Time) -> BTreeSet<Key> {
        self.terminations.remove(id);
        self.adjustments.remove(id);
        let Some(entry) = self.entries.get_mut(id) else { return BTreeSet::new() };
        entry.termination_attempts += 1;
        let pause = doubling(seconds(5), minutes(2), entry.termination_attempts);
        entry.termination_failure = outcome.clone().err().map(|cause| (cause, now + pause));
        let watchers = entry.audience();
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

    /// The next adjustment. A source check holds up pod traffic, so those come before tags.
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

    pub fn note_adjustment(&mut self, id: &str, outcome: Result<&Adjustment, AwsFailure>, now: Time) -> BTreeSet<Key> {
        let Some(entry) = self.entries.get_mut(id) else { return BTreeSet::new() };
        let done = outcome.as_ref().ok().copied();
        let lasting =
            outcome.err().filter(|failure| matches!(failure.class, Class::Auth | Class::Configuration | Class::Quota));
        entry.adjustment_failure = lasting.map(Cause::from);
        if let Sighting::Present { instance, .. } = &mut entry.sighting {
            // A new instance may simply not be visible yet; an old one that refuses will go on refusing.
            let patience = (now.since(instance.launched_at) / 2).clamp(seconds(3), minutes(5));
            entry.adjust_after = now + if done.is_some() { seconds(3) } else { patience };
            if let Some(done) = done {
                let instance = Arc::make_mut(instance);
                instance.tags.retain(|key, _| !done.remove_tags.contains(key));
                instance.tags.extend(done.set_tags.clone().into_iter().chain(done.identity_tags.clone()));
                instance.source_dest_check &= !done.disable_source_dest_check;
            }
        }
        entry.audience()
    }
}
