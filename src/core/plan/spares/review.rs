//! Brings a set's list of spares up to date with EC2, and chooses those that go.

use std::{cmp::Reverse, time::Duration};

use super::{Spare, Spares, is_taken};
use crate::{
    api::{
        names::tag,
        time::{Time, minutes},
    },
    plan::{
        instance::{Instance, State},
        inventory::VISIBILITY_LAG,
        snapshot::Snapshot,
    },
};

/// Drivers and large images can take many minutes.
pub const LONGEST_SETUP: Duration = minutes(30);
/// EC2's reason for the stop of an instance that powered itself off, which a spare does only after its whole setup.
const POWERED_OFF: &str = "Client.InstanceInitiatedShutdown";

pub struct Facts<'a> {
    /// The UID of the set.
    pub owner: &'a str,
    /// This cluster's instances that have the set's tag, or are in its list.
    pub listed: &'a [Instance],
    pub wanted: usize,
    /// Whether drover would launch this very spare today.
    pub is_current: &'a dyn Fn(&Spare) -> bool,
    pub now: Time,
}

#[derive(Debug, Default)]
pub struct Review {
    pub kept: Spares,
    /// These are to be terminated.
    pub discarded: Vec<Spare>,
    /// One that has ended during its setup, or has not finished that in time.
    pub failed: Option<Instance>,
}

pub fn review(snapshot: &Snapshot, mut stored: Spares, facts: &Facts) -> Review {
    stored.note_launched(facts.listed);
    stored.launch.take_if(|launch| facts.now >= launch.spare.launched_at + VISIBILITY_LAG);
    let is_free = |id: &str| !is_taken(snapshot, facts.owner, id);
    let is_stray = |it: &&Instance| is_spare(it) && stored.instances.iter().all(|spare| spare.id != it.id);
    let strays = facts.listed.iter().filter(is_stray).filter(|it| is_free(&it.id));
    let discarded = strays.map(|it| Spare { id: it.id.clone(), launched_at: it.launched_at, ..Spare::default() });
    let mut review = Review { discarded: discarded.collect(), ..Review::default() };
    let known = std::mem::take(&mut stored.instances);
    review.kept = stored;
    for spare in known.into_iter().filter(|spare| is_free(&spare.id)) {
        review.judge(spare, facts);
    }
    review.drop_surplus(facts.wanted);
    review
}

fn is_spare(instance: &Instance) -> bool {
    instance.tag(tag::WARM).is_some() && !instance.state.is_ending()
}

impl Spares {
    /// Takes in the instances of the launch that is under way.
    pub fn note_launched(&mut self, instances: &[Instance]) {
        let Some(launch) = &mut self.launch else { return };
        for instance in instances.iter().filter(|it| it.client_token == launch.client_token) {
            if !launch.seen.contains(&instance.id) {
                self.instances.push(Spare { id: instance.id.clone(), ..launch.spare.clone() });
                launch.seen.push(instance.id.clone());
            }
        }
        self.launch.take_if(|launch| launch.seen.len() >= launch.count);
    }
}

impl Review {
    fn judge(&mut self, mut spare: Spare, facts: &Facts) {
        let is_usable = match facts.listed.iter().find(|instance| instance.id == spare.id) {
            // EC2's reads lag, and an empty answer may be a broken one. Terminating it is right if it is gone, too.
            None => facts.now < spare.launched_at + VISIBILITY_LAG,
            Some(instance) if !is_spare(instance) => {
                if instance.tag(tag::WARM).is_some() && !spare.is_ready {
                    self.failed = Some(instance.clone());
                }
                return;
            }
            Some(instance) if instance.state == State::Stopped => {
                spare.is_ready = instance.state_reason.as_ref().is_some_and(|(code, _)| code == POWERED_OFF);
                spare.is_ready
            }
            // Soon after its launch this is a stale read. Later, somebody has started it.
            Some(_) if spare.is_ready => facts.now < spare.launched_at + LONGEST_SETUP + VISIBILITY_LAG,
            Some(instance) => {
                let is_late = facts.now >= spare.launched_at + LONGEST_SETUP;
                self.failed = is_late.then(|| instance.clone()).or(self.failed.take());
                !is_late
            }
        };
        let list = if is_usable && (facts.is_current)(&spare) { &mut self.kept.instances } else { &mut self.discarded };
        list.push(spare);
    }

    /// Those that are not ready go first, and then those of the zone that has most.
    fn drop_surplus(&mut self, wanted: usize) {
        let spares = &mut self.kept.instances;
        while spares.len() > wanted {
            let in_zone = |spare: &Spare| spares.iter().filter(|other| other.zone == spare.zone).count();
            let first = (0..spares.len()).min_by_key(|it| (spares[*it].is_ready, Reverse(in_zone(&spares[*it]))));
            self.discarded.push(spares.remove(first.unwrap_or(0)));
        }
    }
}

impl Spare {
    /// As much as a termination needs.
    pub fn as_instance(&self) -> Instance {
        Instance { id: self.id.clone(), launched_at: self.launched_at, ..Instance::default() }
    }
}
