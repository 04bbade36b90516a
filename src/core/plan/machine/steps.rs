//! Takes a Machine through the steps of its removal, whatever the cause.
//!
//! | From | To | When |
//! |---|---|---|
//! | Waiting | Due | The pool chooses the Machine, or a forced cause appears. |
//! | Due | Held | A hold applies. The pool may let other Machines go first. |
//! | Due, Held | Draining | No hold applies. This is stored before the cordon. |
//! | Draining | Verifying | The Node is empty, and the health gate is on. |
//! | Verifying, Recovered | each other, Terminating | The health gate decides. Only a canary stays at Recovered. |
//! | Verifying, Recovered | Draining | Pods arrive, or the pool is paused. |
//! | Draining | Terminating | The Node is empty, and the health gate is off. |
//!
//! A deletion cannot be taken back. So unless the cause is forced, the Machine is deleted only at Terminating, and until
//! then its pool can return it to Waiting.

use std::{sync::Arc, time::Duration};

use super::{Asked, Decision, InstanceState, MachineStep, terminating};
use crate::{
    api::{
        deployment::MachineDeployment,
        disruption::{Disruption, Method, Step},
        names::annotation,
        node::Node,
        reason::Reason,
        status::{Cause, condition, phase},
    },
    plan::{
        instance::State,
        pool::causes::{DisruptionCause, forced_on},
        write,
    },
};

impl Decision<'_> {
    /// Call it only for a Machine whose removal or update has begun.
    pub(super) fn removal(&mut self) -> &mut Disruption {
        self.machine.status.disruption.get_or_insert_default()
    }

    pub(super) fn step(&self) -> Step {
        self.machine.step()
    }

    pub(super) fn enter(&mut self, step: Step) {
        let now = self.context.now;
        self.removal().enter(step, now);
    }

    /// Stores a forced cause, unless the stored one prevails. A deletion is a cause only if it is not drover's own.
    pub(super) fn note_forced_cause(&mut self) {
        if self.machine.is_quarantined() {
            // The Machine leaves its pool, and without labels no pool adopts it again.
            self.machine.meta.labels.clear();
            self.machine.meta.owners.clear();
        }
        let Some((cause, message)) = forced_on(self.snapshot, &self.machine) else { return };
        let new = Disruption {
            committed: true,
            ..Disruption::new(cause, &message, Method::AtOnce, Step::Due, self.context.now)
        };
        let is_deleted = self.machine.meta.deleted.is_some();
        *self.removal() = match self.machine.removal() {
            None => new,
            Some(stored) if stored.step == Step::Terminating => match cause {
                DisruptionCause::Quarantine => Disruption { cause: new.cause, message: new.message, ..stored.clone() },
                _ => return,
            },
            Some(stored) if cause < DisruptionCause::of(stored) || (is_deleted && !stored.committed) => {
                Disruption { method: stored.method, ..new }
            }
            Some(_) => return,
        };
    }

    /// For a Machine that is not being deleted yet.
    pub(super) fn sync_removal(&mut self) -> Asked<()> {
        self.note_forced_cause();
        self.removal().committed = self.may_be_deleted()?;
        // The deletion would report this next, with a write of its own.
        if self.removal().committed && self.step() == Step::Terminating {
            self.machine.instance_id().map(terminating).into_iter().for_each(|cause| self.report(cause));
        }
        if self.removal().committed && self.before.removal().is_some_and(|stored| stored.committed) {
            // The pool may have taken the Machine back, so the deletion holds only for the version that was decided on.
            self.machine.clone_from(self.before);
            self.plan.steps.push(MachineStep::Write(write::delete_if_unchanged(self.before)));
        }
        Ok(())
    }

    fn may_be_deleted(&mut self) -> Asked<bool> {
        let Some(node) = self.node.filter(|_| self.may_run_pods() && !self.is_forced()) else { return Ok(true) };
        match self.step() {
            _ if self.is_pool_behind() => Ok(false),
            Step::Terminating => Ok(self.rolling_deployment().is_none_or(|it| !it.paused)),
            // Whoever set a pre-drain hook waits for the deletion before acting, and the drain must wait for them.
            _ if !self.hooks(&annotation::PRE_DRAIN_HOOKS).is_empty() => {
                Ok(!self.is_paused(node) && !self.is_held(node)?)
            }
            _ => self.take_steps(node),
        }
    }

    /// The deployment is read directly, because a large pool can take seconds to plan again after an edit.
    fn rolling_deployment(&self) -> Option<&Arc<MachineDeployment>> {
        self.snapshot.deployment_of(&self.machine).filter(|_| self.is_rolled())
    }

    /// An edit that the pool has not seen may have undone the rollout.
    pub(super) fn is_pool_behind(&self) -> bool {
        self.rolling_deployment().is_some_and(|it| !it.paused && !it.is_observed())
    }

    fn gate(&self, node: &Node) -> Option<Duration> {
        let pool = self.rolling_deployment().filter(|_| !self.skips_eviction(node))?;
        pool.spec.policy.health_gate_or(self.context.health_gate)
    }

    pub(super) fn is_gated(&self, node: &Node) -> bool {
        self.gate(node).is_some() || (self.is_rolled() && self.machine.disruption().is_some_and(|it| it.canary))
    }

    pub(super) fn is_paused(&mut self, node: &Node) -> bool {
        let is_paused = self.rolling_deployment().is_some_and(|deployment| deployment.paused);
        if is_paused {
            self.machine.status.drain.held_time = None;
            let (what, is_draining) = match self.machine.update_step() {
                Some(_) => ("update", self.machine.is_drained_for_update()),
                None => ("drain", self.step() >= Step::Draining),
            };
            self.suspend_drain(if is_draining { Step::Draining } else { Step::Due });
            self.report(Cause::new(Reason::Paused, format!("the {what} of Node {} is paused", node.meta.name())));
        }
        is_paused
    }

    /// Whether nothing may hold the removal. cluster-autoscaler has drained the Node of a Machine that it marks.
    pub(super) fn is_forced(&self) -> bool {
        let is_marked = self.machine.meta.annotation(annotation::DELETE_MACHINE).is_some();
        let is_forced =
            |it: &Disruption| DisruptionCause::of(it).is_forced() || (it.method == Method::Shrink && is_marked);
        let has_lost_its_pool = self.machine.meta.deleted.is_some() && !self.snapshot.has_pool(&self.machine);
        self.machine.disruption().is_none_or(is_forced) || has_lost_its_pool
    }

    fn is_rolled(&self) -> bool {
        self.machine.disruption().is_some_and(|it| it.rollout.is_some()) && !self.is_forced()
    }

    fn may_run_pods(&self) -> bool {
        let is_off = |id| match self.instance_state(id) {
            InstanceState::Exists(instance) => !matches!(instance.state, State::Pending | State::Running),
            InstanceState::NotListed | InstanceState::NotOurs(_) => true,
            InstanceState::Unknown(_) => false,
        };
        !self.machine.has_failed() && !self.machine.instance_id().is_some_and(is_off)
    }

    /// The drain timeout and the health gate start again when the drain goes on.
    pub(super) fn suspend_drain(&mut self, step: Step) {
        let status = &mut self.machine.status;
        (status.drain.start_time, status.drain.unrecovered_time, status.drain.timed_out) = (None, None, false);
        status.conditions.remove(condition::WORKLOADS_RECOVERED);
        if step != Step::Held {
            status.conditions.0.retain(|it| it.kind != condition::DRAINED || it.reason == Reason::DoNotDisrupt);
        }
        self.enter(step);
    }

    /// Returns whether the Node is empty and the step is Terminating.
    pub(super) fn take_steps(&mut self, node: &Arc<Node>) -> Asked<bool> {
        match self.step() {
            // A pod may have been bound to the Node since its drain.
            Step::Terminating => return self.drain(node, &[], true),
            _ if self.is_paused(node) || self.is_held(node)? => return Ok(false),
            _ => {}
        }
        let (gate, is_gated) = (self.gate(node), self.is_gated(node));
        let may_surge =
            self.rolling_deployment().is_some() && !self.skips_eviction(node) && self.machine.policy().surge_workloads;
        if self.begin_drain(node) {
            return Ok(false);
        }
        let kept = if may_surge { self.surge_workloads(node, gate)? } else { Vec::new() };
        // A drain that is blocked because the new pods are unhealthy must end in a step back, and not in a timeout.
        let may_time_out = !is_gated || self.machine.status.drain.unrecovered_time.is_none();
        let next = match self.drain(node, &kept, may_time_out)? {
            false => Step::Draining,
            true if self.machine.update_step().is_some() => {
                self.finish_preparing(node);
                return Ok(false);
            }
            true if is_gated => self.step().max(Step::Verifying),
            true => Step::Terminating,
        };
        if next == Step::Verifying && self.step() != next {
            self.report(Cause::new(
                Reason::WaitingForWorkloads,
                format!("checking the workloads of Node {}", node.meta.name()),
            ));
        }
        self.enter(next);
        Ok(next == Step::Terminating)
    }

    /// Returns whether the step must be stored before the drain goes on, because the pool may be taking the Machine back
    /// at this moment.
    fn begin_drain(&mut self, node: &Node) -> bool {
        let is_new = self.step() < Step::Draining || self.machine.status.drain.start_time.is_none();
        let must_store = is_new && !self.is_forced();
        if self.machine.update_step().is_none() {
            self.machine.status.phase = phase::DELETING.to_owned();
        }
        let began = *self.machine.status.drain.start_time.get_or_insert(self.context.now);
        if must_store {
            self.enter(self.step().max(Step::Draining));
            self.report(Cause::new(Reason::Draining, format!("draining Node {}", node.meta.name())));
            self.poll(began);
        }
        must_store
    }
}
