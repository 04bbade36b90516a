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
        status::{Cause, Predecessor, condition},
        time::{Time, minutes},
    },
    plan::{RequeueAt, machine, snapshot::Snapshot},
};

/// How long a Machine that failed before joining stays for the autoscaler to see.
const FAILURE_SHOWN_FOR: Duration = minutes(5);

const STARTUP_TAINT_LATE_AFTER: Duration = minutes(5);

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
    /// Its Node is Ready, and [`Member::withheld_by`] says why it does not count.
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
    /// Why a Node that is Ready is not available.
    pub withheld_by: Option<Cause>,
    /// It is to be replaced although its template is current: for its age, its zone, its kind of instance, or
    /// maintenance that EC2 has scheduled.
    pub is_expired: bool,
    /// It is expired, and may be replaced now.
    pub is_due: bool,
    /// It is in a zone that the pool evacuates.
    pub is_evacuated: bool,
    /// It is part of its set's `onDemandBase`.
    pub is_base: bool,
    /// The autoscaler has removed it, and `replicas` was restored. It goes although the pool is no smaller.
    pub is_given_up: bool,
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
        for (index, set) in sets.iter().enumerate() {
            for machine in snapshot.machines_owned_by(&set.meta.uid) {
                let node = snapshot.node_of(machine);
                let ready = node.filter(|node| machine.has_joined() && node.is_ready() && !node.is_uninitialized());
                let withheld_by = ready.and_then(|node| why_unavailable(machine, node, spec, now, requeue));
                let health = match ready {
                    _ if machine.has_failed() => Health::LaunchRefused,
                    Some(_) if withheld_by.is_none() && !machine.awaits_daemon_sets() => Health::Available,
                    Some(_) => Health::ReadyNotAvailable,
                    None if machine.has_joined() && !is_starting(machine) => Health::Unhealthy,
                    None if machine.instance_id().is_some() || machine.has_joined() => Health::Joining,
                    None if machine.status.error_reason.is_some() => Health::LaunchRefused,
                    None => Health::Unlaunched,
                };
                let lifecycle = lifecycle(machine, set);
                let is_expired = is_due_for_maintenance(machine);
                let mut member = Self {
                    machine,
                    node,
                    set: index,
                    lifecycle,
                    health,
                    withheld_by,
                    is_expired,
                    is_due: is_expired,
                    is_evacuated: false,
                    is_base: false,
                    is_given_up: false,
                };
                if member.zone().is_some_and(|zone| spec.policy.evacuates(zone)) {
                    member.evacuate(set);
                }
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

    /// A node that works is replaced as a rollout would. One that does not must not count against maxSurge, because EC2
    /// may be unable to terminate it for as long as its zone is down.
    fn evacuate(&mut self, set: &MachineSet) {
        (self.is_evacuated, self.is_expired, self.is_due) = (true, true, true);
        let is_working = self.node.is_some_and(|node| node.is_ready());
        if self.lifecycle == Lifecycle::Active && (!is_working || set.deployment_key().is_none()) {
            self.lifecycle = Lifecycle::PendingReplacement;
        }
        // A rollout had begun to remove it before its zone failed.
        if self.lifecycle == Lifecycle::Retired && !is_working && self.machine.meta.deleted.is_some() {
            self.lifecycle = Lifecycle::Deleting;
        }
    }

    /// Whether the Machine must stay for the autoscaler's sake. Removing it now would hide a failed launch, or make the
    /// autoscaler's next scale-down take another Machine.
    fn awaits_autoscaler(&self, now: Time, requeue: &mut RequeueAt) -> bool {
        let status = &self.machine.status;
        let is_shown = self.machine.has_failed() && !self.machine.has_joined() && !status.pool.scale_down_disabled;
        let failed_at = status.last_updated.filter(|_| is_shown);
        self.is_marked() || failed_at.is_some_and(|time| !requeue.reached(time + FAILURE_SHOWN_FOR, now))
    }

    pub fn is_available(&self) -> bool {
        self.health == Health::Available
    }

    pub fn is_cordoned(&self) -> bool {
        self.machine.status.pool.cordoned || self.node.is_some_and(|node| node.unschedulable)
    }

    /// What the Machine waits for, by its own conditions or else as its pool sees it.
    pub fn waiting_for(&self) -> Option<Cause> {
        machine::waiting_for(self.machine).or_else(|| self.withheld_by.clone().filter(|_| self.is_present()))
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

    /// Whether a repair has begun and must not finish, as when somebody has stopped the instance since.
    pub fn is_kept_from_repair(&self) -> bool {
        let status = &self.machine.status;
        status.pool.repaired && !self.is_evacuated && status.conditions.since(condition::REPLACEABLE, false).is_some()
    }

    /// Whether it has been marked to go, and a rollout or a scale-down is not removing it yet.
    pub fn awaits_removal(&self) -> bool {
        !matches!(self.lifecycle, Lifecycle::Active | Lifecycle::Retired)
            || self.is_evacuated
            || is_to_be_replaced(self.machine)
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
        let had_volumes = self.machine.status.drain.had_volumes || self.node.is_some_and(|it| it.has_attached_volumes);
        Some(Predecessor { name: self.machine.meta.name().to_owned(), zone, lost, had_volumes })
    }
}

/// Why a Node that is Ready does not count as available in a pool with this spec.
pub fn why_unavailable(
    machine: &Machine,
    node: &Node,
    spec: &PoolSpec,
    now: Time,
    requeue: &mut RequeueAt,
) -> Option<Cause> {
    let name = node.meta.name();
    if node.unschedulable || machine.status.pool.cordoned {
        return Some(Cause::new(Reason::NodeCordoned, format!("Node {name} is cordoned")));
    }
    if let Some(taint) = node.taints.iter().find(|taint| spec.policy.is_startup_taint(&taint.key)) {
        let is_late = requeue.reached(node.since + STARTUP_TAINT_LATE_AFTER, now);
        let reason = if is_late { Reason::StartupTaintPending } else { Reason::NodeStarting };
        return Some(Cause::new(reason, format!("Node {name} still has the start-up taint {}", taint.key)));
    }
    let available_at = node.since + spec.min_ready();
    let is_too_new = !spec.min_ready().is_zero() && !requeue.reached(available_at, now);
    is_too_new.then(|| {
        Cause::new(
            Reason::WaitingForMinReady,
            format!("Node {name} will have been Ready for minReadySeconds at {available_at}"),
        )
    })
}

fn is_marked(meta: &Meta) -> bool {
    meta.annotation(annotation::DELETE_MACHINE).is_some()
}

/// Whether a live read of a Machine shows a mark for deletion that the snapshot lacks.
pub fn has_unseen_mark(snapshot: &Snapshot, live: &Meta) -> bool {
    is_marked(live) && snapshot.machines.get(&live.key).is_some_and(|cached| !is_marked(&cached.meta))
}

fn is_to_be_replaced(machine: &Machine) -> bool {
    machine.meta.annotation(annotation::REPLACE).is_some_and(|value| value != "false")
}

fn is_due_for_maintenance(machine: &Machine) -> bool {
    let may_go = machine.status.conditions.holds(condition::REPLACEABLE) || machine.is_deleting_or_retired();
    may_go && machine.meta.annotation(annotation::SCHEDULED_MAINTENANCE).is_some()
}

fn is_starting(machine: &Machine) -> bool {
    machine::waiting_for(machine).is_some_and(|cause| cause.reason == Reason::NodeStarting)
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
    } else if is_to_be_replaced(machine) {
        Lifecycle::PendingReplacement
    } else if set.deployment_key().is_none() && is_due_for_maintenance(machine) {
        // A lone set has no rollout that could replace it.
        Lifecycle::PendingReplacement
    } else {
        Lifecycle::Active
    }
}
