//! A Machine that is being deleted: drain the Node, terminate the instance, delete the Node, and remove the finalizers.
//! The spec is never validated here, so that an invalid one cannot block a deletion.

use std::{sync::Arc, time::Duration};

use super::{Decision, InstanceState, MachineStep, Search, binding, is_gone, is_inherited_and_unfound};
use crate::{
    api::{
        names::{annotation, finalizer, label},
        node::Node,
        policy::DrainTimeout,
        reason::Reason,
        status::{Cause, condition, phase},
        time::{format_duration, minutes, seconds},
    },
    plan::{Event, instance::State, inventory::Observation, listed, write},
};

/// The longest wait for volumes to detach. There must be a limit, because the volumes of DaemonSet pods never detach.
const VOLUME_WAIT: Duration = minutes(2);

fn cordon(node: &mut Node) {
    node.unschedulable = true;
    node.meta.labels.entry(label::EXCLUDE_FROM_LOAD_BALANCERS.to_owned()).or_default();
}

impl Decision<'_> {
    pub(super) fn sync_deleting(&mut self) {
        let meta = &self.machine.meta;
        if !meta.has_finalizer(finalizer::INSTANCE) {
            // Upstream drops this finalizer once the instance is terminated.
            return if meta.has_finalizer(finalizer::NODE) {
                self.release(true)
            };
        }
        self.machine.status.phase = phase::DELETING.to_owned();
        if self.machine.meta.annotation(annotation::ABANDON_INSTANCE) == Some("true") {
            let id = self.machine.instance_id().unwrap_or("if there is one");
            self.plan.events.push(Event::Warning(Cause::new(
                Reason::InstanceAbandoned,
                format!("left its instance ({id}) as it is"),
            )));
            return self.release(false);
        }
        match self.machine.instance_id().map(str::to_owned) {
            Some(id) => self.delete_instance(&id),
            None if self.snapshot.is_in_open_launch(&self.machine) => {
                let routine = || Cause::new(Reason::Terminating, "waiting for the outcome of its launch");
                self.report(self.inputs.launch_problem.cloned().unwrap_or_else(routine));
            }
            None if is_inherited_and_unfound(&self.machine) && !self.machine.has_failed() => {
                if self.find_inherited() == Search::NoInstance {
                    self.release(true);
                }
            }
            None => self.release(true),
        }
    }

    fn delete_instance(&mut self, id: &str) {
        let state = self.instance_state(id);
        match &state {
            InstanceState::NotOurs(cause) => {
                self.plan.events.push(Event::Warning(Cause::new(
                    cause.reason.clone(),
                    format!("left instance {id} as it is, since it is not this Machine's"),
                )));
                return self.release(false);
            }
            InstanceState::Exists(instance) if self.machine.status.instance.is_none() => {
                return binding::adopt(&mut self.machine, instance, self.context.now);
            }
            _ => {}
        }
        if self.is_held_by(&annotation::PRE_DRAIN_HOOKS) || !self.is_sure_of_node() {
            return;
        }
        if let Some(node) = self.node.filter(|_| !self.is_powered_off(id, &state))
            && !(self.drain(node) && self.volumes_have_detached(node))
        {
            return;
        }
        if self.is_held_by(&annotation::PRE_TERMINATE_HOOKS) {
            return;
        }
        let terminating = Cause::new(Reason::Terminating, format!("terminating instance {id}"));
        if let InstanceState::Unknown(failure) = state {
            let fix =
                format!("to give the instance up instead, annotate the Machine {}=true", annotation::ABANDON_INSTANCE);
            let stuck =
                |why: Cause| Cause::new(why.reason.clone(), format!("cannot terminate instance {id}: {why}; {fix}"));
            return self.report(failure.map_or(terminating, stuck));
        }
        self.cancel_spot_request();
        if is_gone(&state) {
            return self.release(true);
        }
        let failure = self.entry(id).and_then(|entry| entry.termination_failure.clone());
        let may_try =
            failure.as_ref().is_none_or(|(_, retry_at)| self.plan.requeue.reached(*retry_at, self.context.now));
        let is_running = matches!(state, InstanceState::Exists(instance) if !instance.state.is_ending());
        if is_running && may_try {
            self.afterwards.push(MachineStep::Terminate(id.to_owned()));
        }
        self.report(failure.filter(|_| is_running).map_or(terminating, |(cause, _)| cause));
    }

    /// Whether EC2 says that the instance is stopped or gone, so that there is nothing to drain. An unreachable Node
    /// does not prove that.
    fn is_powered_off(&mut self, id: &str, state: &InstanceState) -> bool {
        let InstanceState::Exists(instance) = state else { return is_gone(state) };
        // A stopped instance can be started again, so only a reading from after the deletion counts.
        let is_recent = |observation: &Observation| matches!(observation, Observation::Present { at, .. } if Some(*at) >= self.machine.meta.deleted);
        match instance.state {
            State::Stopped if self.entry(id).is_some_and(|entry| is_recent(&entry.observation)) => true,
            State::Stopped => {
                self.plan.steps.push(MachineStep::Refresh(id.to_owned()));
                false
            }
            state => state.is_ending(),
        }
    }

    fn is_held_by(&mut self, prefixes: &[&str]) -> bool {
        let keys = self.machine.meta.annotations.keys();
        let hooks: Vec<_> = keys.filter(|key| prefixes.iter().any(|prefix| key.starts_with(prefix))).cloned().collect();
        if !hooks.is_empty() {
            self.report(Cause::new(
                Reason::HookPending,
                format!("held until the annotation {} is removed", listed(&hooks)),
            ));
        }
        !hooks.is_empty()
    }

    /// Whether the drain is over.
    fn drain(&mut self, node: &Arc<Node>) -> bool {
        if self.machine.status.conditions.holds(condition::DRAINED) {
            return true;
        }
        if node.meta.annotations.contains_key(annotation::SKIP_EVICTION) {
            self.set(
                condition::DRAINED,
                true,
                Cause::new(Reason::Skipped, format!("the Node has the annotation {}", annotation::SKIP_EVICTION)),
            );
            return true;
        }
        let now = self.context.now;
        let began = self.machine.status.conditions.since(condition::DRAINED, false).unwrap_or(now);
        let Some(report) = self.inputs.drain else {
            self.write(write::edit(node, cordon));
            self.plan.steps.push(MachineStep::Drain { node: Arc::clone(node), began });
            // The Machine is not written until the drain has reported, so that a Node without pods costs one write
            // instead of two.
            self.machine.status.phase.clone_from(&self.before.status.phase);
            return false;
        };
        let Some(cause) = report.cause(node.meta.name()) else {
            self.set(condition::DRAINED, true, Cause::new(Reason::Drained, ""));
            return true;
        };
        let timeout = match self.machine.policy().drain_timeout {
            DrainTimeout::Unset => self.context.drain_timeout,
            DrainTimeout::Never => None,
            DrainTimeout::After(timeout) => Some(timeout),
        };
        if let Some(timeout) =
            timeout.filter(|timeout| self.plan.requeue.reached(began.max(self.context.watching_since) + *timeout, now))
        {
            let cause =
                Cause::new(Reason::DrainTimedOut, format!("gave up after {}: {cause}", format_duration(timeout)));
            self.plan.events.push(Event::Warning(cause.clone()));
            self.set(condition::DRAINED, true, cause);
            return true;
        }
        // Pods are not watched, so a drain is polled: every second at first, and later every ten seconds.
        self.plan.requeue.at(now + (now.since(began) / 5).clamp(seconds(1), seconds(10)));
        self.set(condition::DRAINED, false, cause.clone());
        self.report(cause);
        false
    }

    fn volumes_have_detached(&mut self, node: &Node) -> bool {
        let drained =
            self.machine.status.conditions.get(condition::DRAINED).filter(|drained| drained.reason == Reason::Drained);
        let Some(drained_at) = drained.and_then(|drained| drained.last_transition_time) else { return true };
        let is_over =
            !node.has_attached_volumes || self.plan.requeue.reached(drained_at + VOLUME_WAIT, self.context.now);
        if !is_over {
            self.report(Cause::new(
                Reason::WaitingForVolumes,
                format!("waiting for volumes to detach from Node {}", node.meta.name()),
            ));
        }
        is_over
    }

    fn release(&mut self, delete_node: bool) {
        self.write(self.node.filter(|_| delete_node).map(write::delete));
        self.machine
            .meta
            .finalizers
            .retain(|name| ![finalizer::INSTANCE, finalizer::NODE, finalizer::RED_HAT].contains(&name.as_str()));
        // This condition is only ever seen if another controller's finalizer keeps the Machine.
        self.set(condition::TERMINATED, true, Cause::new(Reason::Released, ""));
    }
}
