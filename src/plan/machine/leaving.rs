//! A Machine that is being deleted: drain, terminate, delete the Node, let go. The spec is never validated.

use std::{sync::Arc, time::Duration};

use super::{Fate, MachineStep, Pass, Search, binding, is_gone, is_inherited_and_unfound};
use crate::{
    api::{
        names::{annotation, finalizer, label},
        node::Node,
        policy::DrainTimeout,
        reason::Reason,
        status::{Cause, condition, phase},
        time::{minutes, seconds, spelled},
    },
    plan::{Note, instance::State, inventory::Sighting, listed, write},
};

/// The volumes of DaemonSet pods never detach, so the wait must end.
const VOLUME_WAIT: Duration = minutes(2);

fn cordon(node: &mut Node) {
    node.unschedulable = true;
    node.meta.labels.entry(label::EXCLUDE_FROM_LOAD_BALANCERS.to_owned()).or_default();
}

impl Pass<'_> {
    pub(super) fn leave(&mut self) {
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
            self.plan.notes.push(Note::Warning(Cause::new(
                Reason::InstanceAbandoned,
                format!("left its instance ({id}) as it is"),
            )));
            return self.release(false);
        }
        match self.machine.instance_id().map(str::to_owned) {
            Some(id) => self.take_down(&id),
            None if self.snapshot.is_in_open_launch(&self.machine) => {
                let routine = || Cause::new(Reason::Terminating, "waiting for the outcome of its launch");
                self.report(self.outside.launch_problem.cloned().unwrap_or_else(routine));
            }
            None if is_inherited_and_unfound(&self.machine) && !self.machine.has_failed() => {
                if self.find_inherited() == Search::NoInstance {
                    self.release(true);
                }
            }
            None => self.release(true),
        }
    }

    fn take_down(&mut self, id: &str) {
        let fate = self.fate(id);
        match &fate {
            Fate::NotOurs(cause) => {
                self.plan.notes.push(Note::Warning(Cause::new(
                    cause.reason.clone(),
                    format!("left instance {id} as it is, since it is not this Machine's"),
                )));
                return self.release(false);
            }
            Fate::Exists(instance) if self.machine.status.instance.is_none() => {
                return binding::adopt(&mut self.machine, instance, self.context.now);
            }
            _ => {}
        }
        if self.is_held_by(&annotation::PRE_DRAIN_HOOKS) || !self.is_sure_of_node() {
            return;
        }
        if let Some(node) = self.node.filter(|_| !self.is_off(id, &fate))
            && !(self.drain(node) && self.volumes_have_detached(node))
        {
            return;
        }
        if self.is_held_by(&annotation::PRE_TERMINATE_HOOKS) {
            return;
        }
        let terminating = Cause::new(Reason::Terminating, format!("terminating instance {id}"));
        if let Fate::Unknown(trouble) = fate {
            let cure =
                format!("to give the instance up instead, annotate the Machine {}=true", annotation::ABANDON_INSTANCE);
            let stuck =
                |why: Cause| Cause::new(why.reason.clone(), format!("cannot terminate instance {id}: {why}; {cure}"));
            return self.report(trouble.map_or(terminating, stuck));
        }
        self.cancel_spot_request();
        if is_gone(&fate) {
            return self.release(true);
        }
        let failure = self.entry(id).and_then(|entry| entry.termination_failure.clone());
        let may_try =
            failure.as_ref().is_none_or(|(_, retry_at)| self.plan.recheck.reached(*retry_at, self.context.now));
        let is_running = matches!(fate, Fate::Exists(instance) if !instance.state.is_ending());
        if is_running && may_try {
            self.afterwards.push(MachineStep::Terminate(id.to_owned()));
        }
        self.report(failure.filter(|_| is_running).map_or(terminating, |(cause, _)| cause));
    }

    /// Whether EC2 says that nothing runs there. An unreachable Node is no such proof.
    fn is_off(&mut self, id: &str, fate: &Fate) -> bool {
        let Fate::Exists(instance) = fate else { return is_gone(fate) };
        // A stopped instance can be started again, so only a reading from after the deletion counts.
        let is_recent = |sighting: &Sighting| matches!(sighting, Sighting::Present { at, .. } if Some(*at) >= self.machine.meta.deleted);
        match instance.state {
            State::Stopped if self.entry(id).is_some_and(|entry| is_recent(&entry.sighting)) => true,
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
        let Some(report) = self.outside.drain else {
            self.write(write::edit(node, cordon));
            self.plan.steps.push(MachineStep::Drain { node: Arc::clone(node), began });
            // Nothing is written until there is a report: an empty Node then takes one write, not two.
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
            timeout.filter(|timeout| self.plan.recheck.reached(began.max(self.context.watching_since) + *timeout, now))
        {
            let cause = Cause::new(Reason::DrainTimedOut, format!("gave up after {}: {cause}", spelled(timeout)));
            self.plan.notes.push(Note::Warning(cause.clone()));
            self.set(condition::DRAINED, true, cause);
            return true;
        }
        // Pods are not watched, so a drain is polled: briskly at first, then less so.
        self.plan.recheck.at(now + (now.since(began) / 5).clamp(seconds(1), seconds(10)));
        self.set(condition::DRAINED, false, cause.clone());
        self.report(cause);
        false
    }

    fn volumes_have_detached(&mut self, node: &Node) -> bool {
        let drained =
            self.machine.status.conditions.get(condition::DRAINED).filter(|drained| drained.reason == Reason::Drained);
        let Some(drained_at) = drained.and_then(|drained| drained.last_transition_time) else { return true };
        let is_over =
            !node.has_attached_volumes || self.plan.recheck.reached(drained_at + VOLUME_WAIT, self.context.now);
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
        // Only seen if somebody else's finalizer keeps the Machine.
        self.set(condition::TERMINATED, true, Cause::new(Reason::Released, ""));
    }
}
