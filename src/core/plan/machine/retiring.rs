//! A Machine that its pool has retired and that is not being deleted yet.
//!
//! A deletion cannot be taken back. So a rollout drains the Node first, and deletes the Machine only when its workloads
//! have recovered. Until then the pool can take the Machine back, as it does when the rollout is undone or halted.

use std::{sync::Arc, time::Duration};

use super::{
    Decision, InstanceState, MachineStep,
    pods::{Pod, Treatment},
    requests::{RefusalKind, Removal, Request},
};
use crate::{
    api::{
        machine::Machine,
        names::annotation,
        node::Node,
        policy::must_not_be_disrupted,
        reason::Reason,
        status::{Cause, condition, phase},
        time::{minutes, seconds},
    },
    plan::{instance::State, live_read::LiveRead, write},
};

const CHECK_HOLD_EVERY: Duration = seconds(10);
/// How long a canary's workloads may take to recover in a pool that has no health gate.
const CANARY_GATE: Duration = minutes(5);
/// Machines that are retired together have evicted their first pods, and seen the effect, within this time.
const OTHER_DRAINS_BEGIN_WITHIN: Duration = seconds(15);

impl Decision<'_> {
    pub(super) fn sync_retired(&mut self) {
        if self.may_be_deleted() == Some(true) {
            // The pool may have taken the Machine back, so the deletion holds only for the version that was decided on.
            let deletion = write::delete_if_unchanged(self.before);
            self.machine.clone_from(self.before);
            self.plan.steps.push(MachineStep::Write(deletion));
        }
    }

    /// `None` while it waits for the answer to a request.
    fn may_be_deleted(&mut self) -> Option<bool> {
        let Some(node) = self.node.filter(|_| self.may_run_pods()) else { return Some(true) };
        let is_rollout = self.machine.status.pool.retired == Some(Reason::Rollout);
        let is_marked = self.machine.meta.annotation(annotation::DELETE_MACHINE).is_some();
        if !is_rollout && is_marked {
            return Some(true);
        }
        // The deployment is read directly, because a large pool can take seconds to plan again after an edit.
        match self.snapshot.deployment_of(&self.machine).filter(|_| is_rollout) {
            Some(deployment) if deployment.paused => {
                self.pause(node);
                return Some(false);
            }
            // The edit may have undone the rollout.
            Some(deployment) if !deployment.is_observed() => return Some(false),
            _ => {}
        }
        if self.has_failed_gate() {
            return Some(false);
        }
        if let Some(cause) = self.why_drain_must_wait(node)? {
            // A cordon whose reply was lost may not be in the cache yet. The pool could then take the Machine back,
            // and count its cordoned Node as available.
            let read = LiveRead::Node(node.meta.key.clone()).unless_in(self.inputs.live_reads);
            if let Some(read) = read.filter(|_| !self.was_held()) {
                self.plan.steps.push(MachineStep::ReadLive(read));
                return None;
            }
            self.set(condition::DRAINED, false, cause.clone());
            self.report(cause);
            self.plan.requeue.at(self.context.now + CHECK_HOLD_EVERY);
            return Some(false);
        }
        if !is_rollout {
            return Some(true);
        }
        // Whoever set a pre-drain hook waits for the deletion before acting, and the drain must wait for them. They may
        // remove the hook at once, so the Machine first records that it has yet to pass the health gate.
        if !self.hooks(&annotation::PRE_DRAIN_HOOKS).is_empty() {
            return Some(std::mem::replace(&mut self.machine.status.drain.was_hooked, true));
        }
        // The pool may be taking a held Machine back at this moment, and would then count its Node as available. Only
        // one of the two writes to the Machine can succeed, so this one comes before the cordon.
        if self.was_held() {
            self.begin_drain(node);
            return Some(false);
        }
        self.drain_for_rollout(node)
    }

    fn was_held(&self) -> bool {
        let status = &self.machine.status;
        let reason = status.conditions.get(condition::DRAINED).map(|drained| &drained.reason);
        status.drain.start_time.is_none() && matches!(reason, Some(Reason::DrainDeferred | Reason::DoNotDisrupt))
    }

    fn begin_drain(&mut self, node: &Node) {
        let began = *self.machine.status.drain.start_time.get_or_insert(self.context.now);
        self.report(Cause::new(Reason::Draining, format!("draining Node {}", node.meta.name())));
        self.poll(began);
    }

    fn may_run_pods(&self) -> bool {
        let is_off = |id| match self.instance_state(id) {
            InstanceState::Exists(instance) => !matches!(instance.state, State::Pending | State::Running),
            InstanceState::NotListed | InstanceState::NotOurs(_) => true,
            InstanceState::Unknown(_) => false,
        };
        let is_interrupted = self.machine.meta.annotation(annotation::INTERRUPTED).is_some();
        !self.machine.has_failed() && !is_interrupted && !self.machine.instance_id().is_some_and(is_off)
    }

    /// The drain timeout and the health gate start again when the rollout is resumed.
    fn pause(&mut self, node: &Node) {
        let status = &mut self.machine.status;
        status.drain.start_time = None;
        status.conditions.0.retain(|it| {
            it.reason == Reason::WorkloadUnhealthy
                || ![condition::DRAINED, condition::WORKLOADS_RECOVERED].contains(&it.kind.as_str())
        });
        self.report(Cause::new(Reason::Paused, format!("the drain of Node {} is paused", node.meta.name())));
    }

    /// Checks, before the Node is cordoned, whether something on it asks to stay or cannot go now.
    fn why_drain_must_wait(&mut self, node: &Node) -> Option<Option<Cause>> {
        let status = &self.machine.status;
        let (has_begun, may_defer) = (status.drain.start_time.is_some(), status.pool.may_defer);
        let has_timed_out =
            self.drain_deadline().is_some_and(|(_, time)| self.plan.requeue.reached(time, self.context.now));
        if has_begun || has_timed_out || !node.is_ready() || node.meta.annotation(annotation::CORDONED).is_some() {
            return Some(None);
        }
        let name = node.meta.name();
        let held_by = |holder: String| {
            let message = format!("{holder} is annotated do-not-disrupt, so Node {name} is not drained");
            Some(Some(Cause::new(Reason::DoNotDisrupt, message)))
        };
        if must_not_be_disrupted(&node.meta) {
            return held_by("it".to_owned());
        }
        let pods = self.pods_on(name)?;
        if let Some(pod) =
            pods.iter().find(|pod| pod.must_not_be_disrupted && !pod.is_finished && pod.deleted.is_none())
        {
            return held_by(format!("pod {}", pod.key));
        }
        if !may_defer || node.meta.annotations.contains_key(annotation::SKIP_EVICTION) {
            return Some(None);
        }
        let to_evict: Vec<_> = pods.iter().filter(|pod| self.treatment(pod, node) == Treatment::Evict).collect();
        let outcome = |pod: &Pod| self.inputs.answers.outcome(pod, Removal::DryRun);
        if to_evict.iter().any(|pod| outcome(pod).is_none()) {
            return self
                .ask(Request::RemovePods(to_evict.into_iter().map(|pod| (pod.clone(), Removal::DryRun)).collect()));
        }
        Some(to_evict.into_iter().find_map(|pod| {
            let why = &outcome(pod)?.as_ref().err().filter(|it| it.kind != RefusalKind::NotTried)?.why;
            let message = format!(
                "Node {name} is drained after the other outdated nodes, because pod {} cannot be evicted now: {why}",
                pod.key
            );
            Some(Cause::new(Reason::DrainDeferred, message))
        }))
    }

    /// The verdict stays until the pool has acted on it.
    fn has_failed_gate(&self) -> bool {
        let recovered = self.machine.status.conditions.get(condition::WORKLOADS_RECOVERED);
        recovered.is_some_and(|it| it.reason == Reason::WorkloadUnhealthy)
    }

    /// Whether the Node is drained, its workloads have recovered, and it is not kept as the canary.
    pub(super) fn drain_for_rollout(&mut self, node: &Arc<Node>) -> Option<bool> {
        let (policy, is_canary) = (self.machine.policy(), self.machine.status.pool.canary);
        let gate = policy.health_gate_or(self.context.health_gate).or(is_canary.then_some(CANARY_GATE));
        self.machine.status.phase = phase::DELETING.to_owned();
        let follows_workloads = (gate.is_some() || policy.surge_workloads)
            && !node.meta.annotations.contains_key(annotation::SKIP_EVICTION);
        if !follows_workloads {
            return Some(self.drain(node, &[], true)? && !is_canary);
        }
        if self.has_failed_gate() || !self.has_stored_workloads(node, gate.is_some(), policy.surge_workloads)? {
            return Some(false);
        }
        let kept = self.surge_workloads(node)?;
        let has_passed = match gate {
            Some(gate) => self.drain_behind_gate(node, &kept, gate)?,
            None => self.drain(node, &kept, true)?,
        };
        if has_passed && is_canary {
            let message = format!("watching the workloads that have left Node {}", node.meta.name());
            self.report(Cause::new(Reason::Canary, message));
            self.poll(self.drain_began());
        }
        Some(has_passed && !is_canary)
    }

    /// The workloads must be stored before the first eviction, or a restart would forget which were healthy.
    fn has_stored_workloads(&mut self, node: &Arc<Node>, is_gated: bool, may_surge: bool) -> Option<bool> {
        let pods = self.cordon(node)?;
        let has_new_record = self.record_workloads(node, pods, is_gated, may_surge)?;
        let is_stored = !has_new_record && self.machine.status.drain.start_time.is_some();
        if !is_stored {
            self.begin_drain(node);
        }
        Some(is_stored)
    }

    fn drain_behind_gate(&mut self, node: &Arc<Node>, kept: &[&Pod], gate: Duration) -> Option<bool> {
        let unrecovered = self.unrecovered_workload(node, kept)?;
        // A drain that is blocked because the new pods are unhealthy must end in a step back, and not in a timeout.
        let is_drained = self.drain(node, kept, unrecovered.is_none())?;
        let has_recovered = self.apply_gate(gate, unrecovered, is_drained);
        Some(is_drained && has_recovered && !self.awaits_other_gates())
    }

    /// A Node that ran no workload shows nothing about the new nodes, so it waits for those that are drained with it.
    fn awaits_other_gates(&mut self) -> bool {
        let (snapshot, began) = (self.snapshot, self.drain_began());
        let deployment =
            snapshot.deployment_of(&self.machine).filter(|_| self.machine.status.drain.workloads.is_empty());
        let sets = deployment.into_iter().flat_map(|deployment| snapshot.sets_of(deployment));
        let is_draining = |other: &&Arc<Machine>| {
            other.status.pool.retired == Some(Reason::Rollout)
                && other.meta.deleted.is_none()
                && other.meta.uid != self.machine.meta.uid
        };
        let is_early = self.context.now < began + OTHER_DRAINS_BEGIN_WITHIN;
        let may_fail = |other: &Arc<Machine>| {
            is_early || other.status.conditions.get(condition::WORKLOADS_RECOVERED).is_some_and(|it| !it.holds())
        };
        let must_wait =
            sets.flat_map(|set| snapshot.machines_owned_by(&set.meta.uid)).filter(is_draining).any(may_fail);
        if must_wait {
            self.report(Cause::new(
                Reason::WaitingForWorkloads,
                "waiting for the workloads of the other drained nodes",
            ));
            self.poll(began);
        }
        must_wait
    }
}
