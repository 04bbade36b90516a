//! The health gate on a new node: its DaemonSets must work, and after a step back its unready pods must leave.

use std::time::Duration;

use super::{
    Asked, Decision,
    pods::Pod,
    requests::{RefusalKind, Removal, Request},
    workloads::{REPLICATED, STABLE_AFTER, Unrecovered, describe_unready},
};
use crate::api::{
    machine::Machine,
    node::Node,
    reason::Reason,
    status::{Cause, condition},
    time::{format_duration, minutes, seconds},
};

/// If a DaemonSet has made no pod for a Node within this time, its selector or tolerations leave the Node out.
const DAEMON_PODS_APPEAR_WITHIN: Duration = seconds(15);
/// The scheduler may bind a pod to a Node shortly after the cordon, so unready pods are looked for during this time.
const MOVE_BACK_FOR: Duration = minutes(1);

impl<'a> Decision<'a> {
    pub(super) fn sync_health_gate(&mut self, node: &Node) -> Asked<()> {
        if self.machine.status.pool.cordoned {
            return self.move_unready_pods_back(node);
        }
        self.machine.status.conditions.remove(condition::CORDONED);
        if self.machine.awaits_daemon_sets() && node.is_ready() { self.check_daemon_sets(node) } else { Ok(()) }
    }

    fn check_daemon_sets(&mut self, node: &Node) -> Asked<()> {
        let (now, conditions) = (self.context.now, &self.machine.status.conditions);
        if conditions.get(condition::DAEMON_SETS_READY).is_some_and(|it| it.reason == Reason::WorkloadUnhealthy) {
            return Ok(());
        }
        let since = conditions.since(condition::DAEMON_SETS_READY, false).unwrap_or(now);
        let gate = self.machine.policy().health_gate_or(self.context.health_gate);
        let fault = match gate {
            Some(_) => self.daemon_set_fault(node, now >= since + DAEMON_PODS_APPEAR_WITHIN)?,
            None => None,
        };
        let Some((fault, gate)) = fault.zip(gate) else {
            self.set(condition::DAEMON_SETS_READY, true, Cause::new(Reason::WorkloadsHealthy, ""));
            return Ok(());
        };
        let deadline = since.max(self.context.watching_since) + gate.max(DAEMON_PODS_APPEAR_WITHIN + STABLE_AFTER);
        let message = fault.message();
        let cause = match self.plan.requeue.reached(deadline, now) {
            true => Cause::new(Reason::WorkloadUnhealthy, format!("after {}, {message}", format_duration(gate))),
            false => Cause::new(Reason::WaitingForWorkloads, message),
        };
        self.check_again(&fault, since);
        self.set(condition::DAEMON_SETS_READY, false, cause);
        Ok(())
    }

    /// A DaemonSet whose pod is Ready on an old node and not on this one.
    fn daemon_set_fault(&mut self, node: &Node, have_pods_appeared: bool) -> Asked<Option<Unrecovered>> {
        let Some(old_node) = self.old_node() else { return Ok(None) };
        let (on_old, on_new) = (self.pods_on(old_node.meta.name())?, self.pods_on(node.meta.name())?);
        for expected in on_old.iter().filter(|pod| pod.is_serving() && pod.is_owned_by(&["DaemonSet"])) {
            let is_counterpart =
                |pod: &&Pod| pod.owner == expected.owner && pod.node == node.meta.name() && pod.deleted.is_none();
            let counterpart = match on_new.iter().find(is_counterpart) {
                // A pod that does not fit on the Node is not bound to it.
                None if have_pods_appeared => self.pods_on("")?.iter().find(is_counterpart),
                found => found,
            };
            let Some(daemon_set) = expected.owner.as_ref().map(|owner| &owner.key) else { continue };
            let fault = match counterpart.map(|pod| (pod, pod.ready_since.map(|since| since + STABLE_AFTER))) {
                Some((_, Some(stable_at))) if self.context.now >= stable_at => continue,
                Some((pod, Some(stable_at))) => {
                    let message = format!("pod {} of DaemonSet {daemon_set} has only just become Ready", pod.key);
                    Unrecovered::Stabilizing(message, stable_at)
                }
                Some((pod, None)) => {
                    Unrecovered::Unhealthy(format!("DaemonSet {daemon_set} is not healthy: {}", describe_unready(pod)))
                }
                None if have_pods_appeared => continue,
                None => Unrecovered::Unhealthy(format!(
                    "DaemonSet {daemon_set} has no pod on Node {} yet",
                    node.meta.name()
                )),
            };
            return Ok(Some(fault));
        }
        Ok(None)
    }

    /// The Node to compare with: that of the Machine which this one replaces, or else another that is due.
    fn old_node(&self) -> Option<&'a Node> {
        let (snapshot, predecessor) = (self.snapshot, self.machine.status.pool.predecessor.as_ref());
        let sets = snapshot.sets_of(snapshot.deployment_of(&self.machine)?);
        let machines = sets.flat_map(|set| snapshot.machines_owned_by(&set.meta.uid));
        let outdated = machines.filter(|it| it.is_outdated());
        let with_node = outdated.filter_map(|it| Some((it, snapshot.node_of(it).filter(|node| node.is_ready())?)));
        // The Machines of a halted rollout come last, because their DaemonSets may be what halted it.
        let rank =
            |it: &Machine| (it.status.pool.cordoned, predecessor.is_none_or(|known| known.name != it.meta.name()));
        let others = with_node.filter(|(it, _)| it.meta.uid != self.machine.meta.uid);
        others.min_by_key(|(it, _)| rank(it)).map(|(_, node)| &**node)
    }

    fn move_unready_pods_back(&mut self, node: &Node) -> Asked<()> {
        let (now, conditions) = (self.context.now, &self.machine.status.conditions);
        let since = conditions.since(condition::CORDONED, true).unwrap_or(now);
        let is_done = conditions.get(condition::CORDONED).is_some_and(|it| it.reason == Reason::SteppedBack);
        // The write that cordons the Node comes first, and wakes the Machine again.
        if is_done || !node.unschedulable {
            return Ok(());
        }
        let unready =
            self.pods_on(node.meta.name())?.iter().filter(|pod| pod.is_unready() && pod.is_owned_by(&REPLICATED));
        let answers = self.inputs.answers;
        // A budget may refuse to evict even a pod that serves nothing, and such a pod is then deleted.
        let next_removal =
            |pod: &Pod| match (answers.outcome(pod, Removal::Evict), answers.outcome(pod, Removal::Delete)) {
                (None, _) => Some((pod.clone(), Removal::Evict)),
                (Some(Err(refusal)), None) if refusal.kind == RefusalKind::NotNow => {
                    Some((pod.clone(), Removal::Delete))
                }
                _ => None,
            };
        let removals: Vec<_> = unready.clone().filter_map(next_removal).collect();
        if !removals.is_empty() {
            return Err(Request::RemovePods(removals));
        }
        // A pod that tolerates the cordon may come back for ever, so it does not keep the search going.
        let has_any = unready.clone().any(|pod| !pod.tolerates_cordon);
        let cause = if has_any || !self.plan.requeue.reached(since + MOVE_BACK_FOR, now) {
            self.poll(since);
            Cause::new(Reason::SteppingBack, "moving unready pods back to the old nodes")
        } else {
            Cause::new(Reason::SteppedBack, "")
        };
        self.set(condition::CORDONED, true, cause);
        Ok(())
    }
}
