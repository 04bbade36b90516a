//! Takes back retired Machines that are not being deleted yet.

use std::time::Duration;

use super::{
    Pool, PoolPlan,
    halt::Halt,
    member::{Lifecycle, Member},
};
use crate::{
    api::{
        machine::Machine,
        reason::Reason,
        status::{Cause, DrainStatus, MachinePoolStatus, condition, phase},
        time::minutes,
    },
    plan::{Event, write},
};

/// When every node that is due is annotated do-not-disrupt, they are checked in turn, each for this long.
const HELD_FOR: Duration = minutes(1);

enum Why {
    /// The rollout was undone or has halted.
    NotWanted,
    /// Another Machine can go first.
    Deferred,
}

impl Pool<'_> {
    /// The writes that take Machines back, if any. They must succeed before the pool is sized, because a Machine's own
    /// reconciler may be deleting it at this moment.
    pub(super) fn reinstate(&mut self, target: usize, is_rolling: bool) -> Option<PoolPlan> {
        let (mut plan, now) = (PoolPlan::only([]), self.context.now);
        for member in &self.members.clone() {
            let can_be_taken_back = member.lifecycle == Lifecycle::Retired && member.machine.meta.deleted.is_none();
            let why = can_be_taken_back.then(|| self.why_reinstate(member, target, is_rolling)).flatten();
            if let Some(Why::NotWanted) = why {
                let message = format!("keeping Machine {}, whose removal had begun", member.machine.meta.name());
                plan.events.push(Event::Normal(Cause::new(Reason::DrainCancelled, message)));
            }
            if why.is_some() || member.gate_failure().is_some() {
                plan.stages[0].extend(write::edit(member.machine, |machine| {
                    // A verdict has been acted on by now, and must not halt the rollout again when it is resumed.
                    machine.status.conditions.0.retain(|it| it.reason != Reason::WorkloadUnhealthy);
                    if let Some(why) = why {
                        take_back(machine);
                        machine.status.pool.deferred_time = matches!(why, Why::Deferred).then_some(now);
                    }
                }));
            }
        }
        (!plan.stages[0].is_empty()).then_some(plan)
    }

    fn why_reinstate(&mut self, member: &Member, target: usize, is_rolling: bool) -> Option<Why> {
        // The bootstrap token of an instance is deleted when its Machine is retired, so it may be unable to join now.
        let can_serve = member.machine.has_joined() || member.machine.instance_id().is_none();
        let is_undone = is_rolling && member.set == target && !member.is_expired && can_serve;
        let is_halted = Halt::of(&self.edited[target]).is_some() && member.machine.has_joined();
        if member.was_rolled() && (is_undone || is_halted || member.gate_failure().is_some()) {
            return Some(Why::NotWanted);
        }
        let status = &member.machine.status;
        let held = status.conditions.get(condition::DRAINED).filter(|_| status.drain.start_time.is_none())?;
        let is_ahead_in_turn = |other: &Member| {
            let could_go =
                other.lifecycle == Lifecycle::Active && (other.machine.status.pool.outdated || !member.was_rolled());
            could_go
                && (other.machine.status.pool.deferred_time.is_none()
                    || other.machine.status.pool.deferred_time <= status.pool.deferred_time)
        };
        let may_yield = match held.reason {
            Reason::DrainDeferred => true,
            Reason::DoNotDisrupt if self.members.iter().any(is_ahead_in_turn) => {
                let turn_ends = held.last_transition_time.unwrap_or_default() + HELD_FOR;
                // With a drain timeout the Machine keeps its second turn, or the timeout would never be reached.
                let has_timeout = member.machine.policy().drain_timeout_or(self.context.drain_timeout).is_some();
                status.pool.deferred_time.is_none()
                    || (!has_timeout && self.plan.requeue.reached(turn_ends, self.context.now))
            }
            _ => false,
        };
        may_yield.then_some(Why::Deferred)
    }
}

/// The Machine's reconciler then uncordons its Node.
fn take_back(machine: &mut Machine) {
    let status = &mut machine.status;
    status.pool =
        MachinePoolStatus { retired: None, replaced_by: None, canary: false, may_defer: false, ..status.pool.clone() };
    // The workloads are remembered, or a Node that is still empty would pass the gate at its next drain.
    status.drain = DrainStatus { workloads: std::mem::take(&mut status.drain.workloads), ..DrainStatus::default() };
    for kind in [condition::DRAINED, condition::WORKLOADS_RECOVERED, condition::TERMINATED] {
        status.conditions.remove(kind);
    }
    if status.phase == phase::DELETING {
        status.phase = phase::RUNNING.to_owned();
    }
}
