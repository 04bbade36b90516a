//! A Machine as its pool sees it.

use std::{sync::Arc, time::Duration};

use crate::{
    api::{
        machine::Machine,
        machine_set::{MachineSet, PoolSpec},
        names::annotation,
        node::Node,
        object::Meta,
        reason::Reason,
        status::Predecessor,
        time::{Time, minutes},
    },
    plan::{RequeueAt, snapshot::Snapshot},
};

/// How long a Machine that failed before joining stays for the autoscaler to see.
const FAILURE_SHOWN_FOR: Duration = minutes(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lifecycle {
    /// One of the pool's replicas.
    Active,
    /// It is marked for replacement, and is deleted once its replacement is available.
    PendingReplacement,
    /// It has failed or EC2 is about to take its instance, so the pool deletes it at once.
    Failed,
    /// A scale-down or a rollout is removing it. It counts against maxSurge until it is gone.
    Retired,
    /// It is being deleted for any other reason, or only another controller's finalizer keeps it. Its replacement need
    /// not wait for it.
    Deleting,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Health {
    /// EC2 refuses its launch, or it has failed for good.
    LaunchRefused,
    /// Its Node has registered, and is not working.
    Unhealthy,
    Unlaunched,
    Joining,
    /// Ready, but not yet for minReadySeconds.
    ReadyNotAvailable,
    Available,
}

#[derive(Clone, Debug)]
pub struct Member<'a> {
    pub machine: &'a Arc<Machine>,
    pub node: Option<&'a Arc<Node>>,
    /// An index into the pool's sets.
    pub set: usize,
    pub lifecycle: Lifecycle,
    pub health: Health,
    /// Past the pool's maximum age.
    pub is_expired: bool,
}

impl<'a> Member<'a> {
    pub fn all(
        snapshot: &'a Snapshot,
        sets: &[&Arc<MachineSet>],
        spec: &PoolSpec,
        now: Time,
        requeue: &mut RequeueAt,
    ) -> Vec<Self> {
        let mut members = Vec::new();
        let min_ready = spec.min_ready();
        for (index, set) in sets.iter().enumerate() {
            for machine in snapshot.machines_owned_by(&set.meta.uid) {
                let node = snapshot.node_of(machine);
                let health =
                    match node.filter(|node| machine.has_joined() && node.is_ready() && !node.is_uninitialized()) {
                        _ if machine.has_failed() => Health::LaunchRefused,
                        Some(node) if min_ready.is_zero() || requeue.reached(node.since + min_ready, now) => {
                            Health::Available
                        }
                        Some(_) => Health::ReadyNotAvailable,
                        None if machine.has_joined() && !is_starting(machine) => Health::Unhealthy,
                        None if machine.instance_id().is_some() || machine.has_joined() => Health::Joining,
                        None if machine.status.error_reason.is_some() => Health::LaunchRefused,
                        None => Health::Unlaunched,
                    };
                let mut member =
                    Self { machine, node, set: index, lifecycle: lifecycle(machine, set), health, is_expired: false };
                if spec.policy.is_autoscaled
                    && matches!(member.lifecycle, Lifecycle::Failed | Lifecycle::PendingReplacement)
                    && member.awaits_autoscaler(now, requeue)
                {
                    member.lifecycle = Lifecycle::Active;
                }
                members.push(member);
            }
        }
        members
    }

    /// Whether the Machine must stay for the autoscaler's sake. Removing it now would hide a failed launch, or make the
    /// autoscaler's next scale-down take another Machine.
    fn awaits_autoscaler(&self, now: Time, requeue: &mut RequeueAt) -> bool {
        let failed_at =
            self.machine.status.last_updated.filter(|_| self.machine.has_failed() && !self.machine.has_joined());
        self.is_marked() || failed_at.is_some_and(|time| !requeue.reached(time + FAILURE_SHOWN_FOR, now))
    }

    pub fn is_available(&self) -> bool {
        self.health == Health::Available
    }

    /// Whether pods may be running there. After an outage of drover, a Node may have been Ready for a long time without
    /// its Machine recording it.
    pub fn may_be_serving(&self) -> bool {
        self.is_available() || (!self.machine.has_joined() && self.node.is_some_and(|node| node.is_ready()))
    }

    /// Whether it is neither being deleted nor about to be.
    pub fn is_present(&self) -> bool {
        matches!(self.lifecycle, Lifecycle::Active | Lifecycle::PendingReplacement)
    }

    pub fn was_rolled(&self) -> bool {
        self.machine.status.pool.retired == Some(Reason::Rollout)
    }

    pub fn is_marked(&self) -> bool {
        is_marked(&self.machine.meta)
    }

    pub fn zone(&self) -> Option<&'a str> {
        self.machine.zone().or_else(|| self.node?.zone())
    }

    /// `None` if it never ran anything, so that no volume can be tied to its zone.
    pub fn as_predecessor(&self, lost: bool) -> Option<Predecessor> {
        let zone = self.zone().filter(|_| self.machine.has_joined())?.to_owned();
        Some(Predecessor { name: self.machine.meta.name().to_owned(), zone, lost })
    }
}

fn is_marked(meta: &Meta) -> bool {
    meta.annotation(annotation::DELETE_MACHINE).is_some()
}

/// Whether a live read of a Machine shows a mark for deletion that the snapshot lacks.
pub fn has_unseen_mark(snapshot: &Snapshot, live: &Meta) -> bool {
    is_marked(live) && snapshot.machines.get(&live.key).is_some_and(|cached| !is_marked(&cached.meta))
}

fn is_starting(machine: &Machine) -> bool {
    crate::plan::machine::waiting_for(machine).is_some_and(|cause| cause.reason == Reason::NodeStarting)
}

fn lifecycle(machine: &Machine, set: &MachineSet) -> Lifecycle {
    if machine.is_released() {
        Lifecycle::Deleting
    } else if machine.status.pool.retired.is_some() {
        Lifecycle::Retired
    } else if machine.meta.deleted.is_some() || set.meta.deleted.is_some() {
        Lifecycle::Deleting
    } else if machine.has_failed() || machine.meta.annotation(annotation::INTERRUPTED).is_some() {
        Lifecycle::Failed
    } else if machine.meta.annotation(annotation::REPLACE).is_some_and(|value| value != "false") {
        Lifecycle::PendingReplacement
    } else {
        Lifecycle::Active
    }
}
