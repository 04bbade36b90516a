//! When to ask EC2 for its notices about an account's instances, and whether IAM allows that.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use super::{Entry, Inventory};
use crate::{
    api::{
        object::Key,
        status::Cause,
        time::{Time, minutes},
    },
    plan::{
        failure::{AwsFailure, Class},
        instance::{Instance, State},
    },
};

/// Maintenance is days away, and a failed status check counts only when it has lasted.
const STATUS_INTERVAL: Duration = minutes(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum NoticePoll {
    SpotRequests,
    InstanceStatus,
    CapacityBlocks,
}

#[derive(Clone, Default)]
pub(super) struct NoticePolls {
    status_due: Time,
    denials: BTreeMap<NoticePoll, Cause>,
}

impl Inventory {
    /// The instances that Machines have asked about.
    pub fn watched(&self) -> impl Iterator<Item = &Arc<Instance>> {
        self.entries.values().filter(|entry| !entry.watchers.is_empty()).filter_map(Entry::instance)
    }

    pub fn running_spot_instances(&self) -> impl Iterator<Item = &Arc<Instance>> {
        self.watched().filter(|instance| instance.is_spot && instance.state == State::Running)
    }

    /// The polls to make now. The spot requests are due at every call.
    pub fn take_notice_polls(&mut self, now: Time) -> Vec<NoticePoll> {
        let mut due = Vec::from_iter(self.running_spot_instances().next().map(|_| NoticePoll::SpotRequests));
        if now >= self.notice_polls.status_due && self.watched().next().is_some() {
            self.notice_polls.status_due = now + STATUS_INTERVAL;
            due.push(NoticePoll::InstanceStatus);
            due.extend(self.watched().any(|it| it.capacity_block.is_some()).then_some(NoticePoll::CapacityBlocks));
        }
        due
    }

    /// Returns the Machines to wake. Any failure but a denial is the account's, and its listing reports that.
    pub fn record_notice_poll(&mut self, poll: NoticePoll, failure: Option<&AwsFailure>) -> BTreeSet<Key> {
        let (action, missed) = match poll {
            NoticePoll::SpotRequests => ("DescribeSpotInstanceRequests", "spot warnings"),
            NoticePoll::InstanceStatus => ("DescribeInstanceStatus", "scheduled maintenance and failed status checks"),
            NoticePoll::CapacityBlocks => ("DescribeCapacityReservations", "the end of a Capacity Block"),
        };
        let denials = &mut self.notice_polls.denials;
        let has_changed = match failure {
            Some(failure) if failure.class == Class::Denied => {
                let message = format!(
                    "drover misses {missed}, because IAM does not allow ec2:{action}; grant what `drover aws policy` \
                     prints"
                );
                denials.insert(poll, Cause::new(failure.cause.reason.clone(), message)).is_none()
            }
            Some(_) => false,
            None => denials.remove(&poll).is_some(),
        };
        if has_changed { self.subscriptions.keys().cloned().collect() } else { BTreeSet::new() }
    }

    /// Why drover would miss a notice about the instance, if a permission is missing.
    pub fn notice_denial(&self, instance: &Instance) -> Option<&Cause> {
        let concerns_it = |poll: &NoticePoll| match poll {
            NoticePoll::SpotRequests => instance.is_spot,
            NoticePoll::InstanceStatus => true,
            NoticePoll::CapacityBlocks => instance.capacity_block.is_some(),
        };
        self.notice_polls.denials.iter().find(|(poll, _)| concerns_it(poll)).map(|(_, cause)| cause)
    }
}
