//! A Machine that is being deleted: drain the Node, take it out of the load balancers, terminate the instance, delete the
//! Node, and remove the finalizers. The spec is never validated here, so that an invalid one cannot block a deletion.

use std::{sync::Arc, time::Duration};

use super::{
    Asked, Decision, InstanceState, MachineStep, REMOVED_FINALIZERS, Search, binding, is_gone,
    is_inherited_and_unfound, requests::Request,
};
use crate::{
    api::{
        disruption::Step,
        host::Taint,
        names::{annotation, finalizer, label, taint},
        node::Node,
        object::Key,
        reason::Reason,
        status::{Cause, condition, phase},
        time::{minutes, seconds},
    },
    plan::{Event, history::NodeChange, instance::State, inventory::Observation, listed, write},
};

/// The longest wait for volumes to detach. There must be a limit, because a volume's driver may be down.
pub(super) const VOLUME_WAIT: Duration = minutes(2);
/// How long load balancers get to stop sending traffic to a Node, unless the pool says otherwise.
const TERMINATION_DELAY: Duration = seconds(30);

impl Decision<'_> {
    pub(super) fn sync_deleting(&mut self) -> Asked<()> {
        let [has_instance, has_node] =
            [finalizer::INSTANCE, finalizer::NODE].map(|it| self.machine.meta.has_finalizer(it));
        if !has_instance && !has_node {
            return Ok(());
        }
        self.note_forced_cause();
        self.machine.status.phase = phase::DELETING.to_owned();
        let may_have_instance = self.machine.instance_id().is_some() || is_inherited_and_unfound(&self.machine);
        match self.machine.instance_id().map(str::to_owned) {
            // Upstream drops the instance's finalizer once the instance is terminated.
            _ if !has_instance => self.release(true),
            _ if self.machine.meta.annotation(annotation::ABANDON_INSTANCE) == Some("true") => self.abandon_instance(),
            _ if may_have_instance && !self.is_deletion_intended() => {}
            Some(id) => self.delete_instance(&id)?,
            None if self.snapshot.is_in_open_launch(&self.machine) => {
                let routine = || Cause::new(Reason::Terminating, "waiting for the outcome of its launch");
                self.report(self.inputs.launch_problem.cloned().unwrap_or_else(routine));
            }
            None if may_have_instance && !self.machine.has_failed() && self.find_inherited() != Search::NoInstance => {}
            None => self.release(true),
        }
        Ok(())
    }

    /// The Node and the instance are marked, so that `drover restore` does not take them into a pool again.
    fn abandon_instance(&mut self) {
        let id = self.machine.instance_id().map(str::to_owned);
        let message = format!("left its instance ({}) as it is", id.as_deref().unwrap_or("if there is one"));
        self.plan.events.push(Event::Warning(Cause::new(Reason::InstanceAbandoned, message)));
        self.write(
            self.node.and_then(|node| write::edit(node, |node| node.meta.annotate(annotation::ABANDONED, true))),
        );
        self.tag_as_abandoned(id);
        self.release(false);
    }

    /// Gives a quarantined Node a cordon that drover never lifts, and the marks that keep `drover restore` from taking it
    /// into a pool again. Returns whether that takes a write.
    fn set_node_apart(&mut self, id: &str) -> bool {
        let set_apart = |node: &mut Node| {
            node.unschedulable = true;
            node.meta.annotations.remove(annotation::CORDONED);
            node.meta.annotate(annotation::ABANDONED, true);
        };
        let Some(write) = self.node.and_then(|node| write::edit(node, set_apart)) else { return false };
        self.write(Some(write));
        self.tag_as_abandoned(Some(id.to_owned()));
        true
    }

    fn tag_as_abandoned(&mut self, id: Option<String>) {
        let is_reachable =
            |id: &String| matches!(self.instance_state(id), InstanceState::Exists(_)) && self.ec2_failure().is_none();
        let tagging = id.filter(is_reachable).map(MachineStep::TagAsAbandoned);
        self.plan.steps.extend(tagging);
    }

    fn delete_instance(&mut self, id: &str) -> Asked<()> {
        let state = self.instance_state(id);
        match &state {
            InstanceState::NotOurs(cause) => {
                let message = format!("left instance {id} as it is, since it is not this Machine's");
                self.plan.events.push(Event::Warning(Cause::new(cause.reason.clone(), message)));
                self.release(false);
            }
            InstanceState::Exists(instance) if self.machine.status.instance.is_none() => {
                binding::adopt(&mut self.machine, instance, self.context.now);
            }
            _ if self.machine.is_quarantined() && self.set_node_apart(id) => {}
            _ if self.is_held_by(&annotation::PRE_DRAIN_HOOKS) || !self.is_sure_of_node() => {}
            _ => {
                let node = self.node.filter(|_| !self.is_powered_off(id, &state));
                if node.map_or(Ok(true), |node| self.empty_node(node))? {
                    self.enter(Step::Terminating);
                    if !self.is_held_by(&annotation::PRE_TERMINATE_HOOKS) {
                        self.terminate(id, state);
                    }
                }
            }
        }
        Ok(())
    }

    fn terminate(&mut self, id: &str, state: InstanceState) {
        let terminating = terminating(id);
        if let InstanceState::Unknown(failure) = state {
            let fix = format!(
                "you can also edit the credentials in the Machine's spec, or abandon the instance by annotating the \
                 Machine {}=true",
                annotation::ABANDON_INSTANCE
            );
            let stuck =
                |why: Cause| Cause::new(why.reason.clone(), format!("cannot terminate instance {id}: {why}; {fix}"));
            return self.report(failure.map_or(terminating, stuck));
        }
        self.cancel_spot_request();
        if is_gone(&state) {
            return if self.node.is_none_or(|node| self.force_detach(node)) {
                self.release(true)
            };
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

    pub(super) fn hooks(&self, prefixes: &[&str]) -> Vec<String> {
        let keys = self.machine.meta.annotations.keys();
        keys.filter(|key| prefixes.iter().any(|prefix| key.starts_with(prefix))).cloned().collect()
    }

    fn is_held_by(&mut self, prefixes: &[&str]) -> bool {
        let hooks = self.hooks(prefixes);
        if hooks.iter().any(|hook| hook == annotation::QUARANTINE) {
            let why = self.machine.meta.annotation(annotation::QUARANTINE).unwrap_or_default();
            let message = format!("quarantined: {why}; `drover node release` terminates its instance");
            self.report(Cause::new(Reason::Quarantined, message));
        } else if !hooks.is_empty() {
            self.report(Cause::new(
                Reason::HookPending,
                format!("the deletion waits until the annotation {} is removed", listed(&hooks)),
            ));
        }
        !hooks.is_empty()
    }

    /// Whether the pods, the traffic and the volumes have left the Node.
    fn empty_node(&mut self, node: &Arc<Node>) -> Asked<bool> {
        if !self.take_steps(node)? {
            // EC2 takes an interrupted instance in two minutes, however far the drain has come.
            if self.machine.is_interrupted() {
                self.leave_load_balancers(node)?;
            }
            return Ok(false);
        }
        // The two waits run at the same time.
        let have_volumes_detached = self.volumes_have_detached(node)?;
        Ok(self.leave_load_balancers(node)? && have_volumes_detached)
    }

    /// The Node stays in the load balancers while it has pods, because a Service with `externalTrafficPolicy: Local`
    /// reaches a pod only through its own Node. Returns whether the termination delay is over.
    fn leave_load_balancers(&mut self, node: &Arc<Node>) -> Asked<bool> {
        let configured = self.machine.policy().termination_delay;
        let has_node_ports = match configured {
            Some(_) => None,
            None => Some(self.inputs.answers.has_node_ports.ok_or(Request::NodePorts)?),
        };
        if has_node_ports == Some(false) {
            return Ok(true);
        }
        self.write(write::edit(node, |node| {
            node.meta.labels.entry(label::EXCLUDE_FROM_LOAD_BALANCERS.to_owned()).or_default();
        }));
        let has_had_traffic = has_node_ports == Some(true) && self.machine.has_joined();
        let Some(delay) = configured.or(has_had_traffic.then_some(TERMINATION_DELAY)).filter(|it| !it.is_zero()) else {
            return Ok(true);
        };
        let since = *self.machine.status.drain.excluded_time.get_or_insert(self.context.now);
        let is_over = self.plan.requeue.reached(since + delay, self.context.now);
        if !is_over {
            let message = format!("Node {} is leaving the load balancers until {}", node.meta.name(), since + delay);
            self.report(Cause::new(Reason::LeavingLoadBalancers, message));
        }
        Ok(is_over)
    }

    fn volumes_have_detached(&mut self, node: &Node) -> Asked<bool> {
        let (drained_at, drain) = (self.removal().step_time, &self.machine.status.drain);
        // After a timeout the pods still hold their volumes.
        if !drain.had_volumes
            || drain.timed_out
            || self.plan.requeue.reached(drained_at + VOLUME_WAIT, self.context.now)
        {
            return Ok(true);
        }
        let staying = self.pods_on(node.meta.name())?.iter().filter(|pod| pod.belongs_to_node);
        let claims = staying.flat_map(|pod| pod.claims.iter().map(|claim| Key::new(&pod.key.namespace, claim)));
        let ignored_claims: Vec<_> = claims.collect();
        // A Node's status stops listing a CSI volume before it is detached, so only its VolumeAttachment can tell. Other
        // volumes have no VolumeAttachment, and the status says too little to leave out those of DaemonSets.
        let is_attached = match self.inputs.answers.has_attachments {
            None => return Err(Request::Attachments { node: node.meta.name().to_owned(), ignored_claims }),
            Some(has_attachments) => has_attachments || (node.has_attached_volumes && ignored_claims.is_empty()),
        };
        if is_attached {
            self.poll(drained_at);
            self.report(waiting_for_volumes(node));
        }
        Ok(!is_attached)
    }

    /// Lets Kubernetes detach the volumes of a terminated instance at once, which would otherwise take six minutes. The
    /// taint that does so works only while the Node exists. Returns whether the Node may be deleted.
    fn force_detach(&mut self, node: &Arc<Node>) -> bool {
        let now = self.context.now;
        if !node.has_attached_volumes {
            return true;
        }
        let tainted = node.taints.iter().find(|it| it.key == taint::OUT_OF_SERVICE);
        if tainted.is_none() {
            let (key, value, effect) = (taint::OUT_OF_SERVICE.into(), "nodeshutdown".into(), "NoExecute".into());
            let time_added = Some(now.to_string());
            self.write(write::edit(node, |node| node.taints.push(Taint { key, value, effect, time_added })));
        }
        // Somebody else's taint may have no time, and has then had its effect already.
        let added = |taint: &Taint| taint.time_added.as_ref()?.parse().ok();
        let since = tainted.map_or(now, |taint| added(taint).unwrap_or_default());
        self.report(waiting_for_volumes(node));
        self.plan.requeue.reached(since + VOLUME_WAIT, now)
    }

    pub(super) fn release(&mut self, delete_node: bool) {
        self.write(self.node.filter(|_| delete_node).map(write::delete));
        if delete_node && self.machine.instance_id().is_some() {
            let change = NodeChange::removed(self.snapshot, &self.machine, self.context.now);
            self.plan.node_change = change.map(Box::new);
        }
        self.machine.meta.finalizers.retain(|name| !REMOVED_FINALIZERS.contains(&name.as_str()));
        // This condition is only ever seen if another controller's finalizer keeps the Machine.
        self.set(condition::TERMINATED, true, Cause::new(Reason::Released, ""));
    }
}

pub fn terminating(id: &str) -> Cause {
    Cause::new(Reason::Terminating, format!("terminating instance {id}"))
}

fn waiting_for_volumes(node: &Node) -> Cause {
    Cause::new(Reason::WaitingForVolumes, format!("waiting for volumes to detach from Node {}", node.meta.name()))
}
