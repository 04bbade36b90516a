//! One round of a drain: cordon the Node, evict the pods that may go now, and say what is left.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use super::{
    Decision, node_metadata,
    pods::{Pod, Treatment, treatment},
    requests::{Refusal, RefusalKind, Removal, Request},
};
use crate::{
    api::{
        names::annotation,
        node::Node,
        reason::Reason,
        status::{Cause, Condition, condition},
        time::{Time, format_duration, minutes, seconds},
    },
    plan::{Event, counted, listed, write},
};

/// A budget refuses evictions until the last evicted pod is Ready elsewhere, so only a longer refusal is a problem.
const BLOCKED_AFTER: Duration = minutes(2);
const LONGEST_PAUSE: Duration = seconds(30);
/// A blocked drain sends no more than about two evictions a second.
const PAUSE_PER_REFUSAL: Duration = Duration::from_millis(500);

/// A status names this many obstacles besides the first, such as other disruption budgets.
const MOST_FURTHER_REFUSALS: usize = 2;

/// The pods that a round has left on the Node.
#[derive(Default)]
struct Remaining<'a> {
    refused: Vec<(&'a Pod, &'a Refusal)>,
    overdue: Vec<&'a Pod>,
    awaited: Vec<&'a Pod>,
    /// They do not hold the drain up, and end with the instance.
    returned: Vec<&'a Pod>,
    has_evicted: bool,
}

impl<'a> Decision<'a> {
    /// A drain that an earlier release began has only its condition to show when that was.
    pub(super) fn drain_began(&self) -> Time {
        let status = &self.machine.status;
        let is_under_way =
            |it: &&Condition| [Reason::Draining, Reason::DrainBlocked, Reason::PodStuck].contains(&it.reason);
        let by_condition = || status.conditions.get(condition::DRAINED).filter(is_under_way)?.last_transition_time;
        status.drain.start_time.or_else(by_condition).unwrap_or(self.context.now)
    }

    /// The drain timeout, if there is one, and when it ends.
    pub(super) fn drain_deadline(&self) -> Option<(Duration, Time)> {
        let timeout = self.machine.policy().drain_timeout_or(self.context.drain_timeout)?;
        // The condition is older than the drain if a do-not-disrupt annotation has held the drain back.
        let began = self.machine.status.conditions.since(condition::DRAINED, false).unwrap_or(self.drain_began());
        Some((timeout, began.min(self.drain_began()).max(self.context.watching_since) + timeout))
    }

    pub(super) fn treatment(&self, pod: &Pod, node: &Node) -> Treatment {
        treatment(pod, &node.readiness, self.drain_began(), self.context.now)
    }

    /// Cordons the Node, and returns its pods once it is cordoned.
    pub(super) fn cordon(&mut self, node: &Arc<Node>) -> Option<&'a [Pod]> {
        self.write(write::edit(node, node_metadata::cordon));
        // A listing from before the cordon may lack a pod that was bound just afterwards.
        if !node.unschedulable && node.meta.annotation(annotation::CORDONED).is_none() {
            return self.ask(Request::PodsOn(node.meta.name().to_owned()));
        }
        self.pods_on(node.meta.name())
    }

    /// Whether the drain is over. `None` while it waits for the answer to a request. The pods in `kept` are left to their
    /// own controller. The timeout has no effect unless `may_time_out`.
    pub(super) fn drain(&mut self, node: &Arc<Node>, kept: &[&Pod], may_time_out: bool) -> Option<bool> {
        // A kubelet may annotate its own Node, so a quarantined one cannot opt out.
        if node.meta.annotations.contains_key(annotation::SKIP_EVICTION) && !self.machine.is_quarantined() {
            let why = format!("the Node has the annotation {}", annotation::SKIP_EVICTION);
            self.set(condition::DRAINED, true, Cause::new(Reason::Skipped, why));
        }
        // After `Drained` the pods are listed again at each reconcile, since one may have been bound to the Node since.
        let drained = self.machine.status.conditions.get(condition::DRAINED);
        if drained.is_some_and(|it| it.holds() && it.reason != Reason::Drained) {
            return Some(true);
        }
        let (now, pods) = (self.context.now, self.cordon(node)?);
        let deadline = self.drain_deadline().filter(|_| may_time_out);
        let remaining = self.remove_pods(node, pods, kept, deadline.map(|(_, time)| time))?;

        let began = self.drain_began();
        let status = &mut self.machine.status.drain;
        status.start_time = Some(began);
        status.last_eviction_time = if remaining.has_evicted { Some(now) } else { status.last_eviction_time };
        status.had_volumes |= node.has_attached_volumes || pods.iter().any(|pod| !pod.claims.is_empty());
        let last_progress = status.last_eviction_time.unwrap_or(began);
        let is_blocked = now >= last_progress + BLOCKED_AFTER;
        let Some(cause) = remaining.cause(node.meta.name(), is_blocked) else {
            self.finish_drain(&remaining.returned);
            return Some(true);
        };
        // The health gate reads the workloads before a round, so it needs one more to see what this one has evicted.
        let is_gate_behind = remaining.has_evicted && !self.machine.status.drain.workloads.is_empty();
        if let Some((timeout, _)) =
            deadline.filter(|(_, time)| self.plan.requeue.reached(*time, now) && !is_gate_behind)
        {
            let cause =
                Cause::new(Reason::DrainTimedOut, format!("gave up after {}: {cause}", format_duration(timeout)));
            self.plan.events.push(Event::Warning(cause.clone()));
            self.set(condition::DRAINED, true, cause);
            return Some(true);
        }
        let cause = match deadline {
            Some((_, time)) => Cause::new(cause.reason.clone(), format!("{cause}; the drain times out at {time}")),
            None => cause,
        };
        match remaining.pause_before_retry(now.since(last_progress)) {
            Some(pause) => self.plan.requeue.at(now + pause),
            None => self.poll(began),
        }
        self.set(condition::DRAINED, false, cause.clone());
        self.report(cause);
        Some(false)
    }

    fn finish_drain(&mut self, returned: &[&Pod]) {
        if !returned.is_empty() && !self.machine.status.conditions.holds(condition::DRAINED) {
            let names = listed(returned.iter().map(|pod| pod.key.to_string()));
            let message =
                format!("these pods came back to the cordoned Node, and stop when its instance is terminated: {names}");
            self.plan.events.push(Event::Warning(Cause::new(Reason::PodsLeftOnNode, message)));
        }
        self.set(condition::DRAINED, true, Cause::new(Reason::Drained, ""));
    }

    fn remove_pods(
        &mut self,
        node: &Node,
        pods: &'a [Pod],
        kept: &[&Pod],
        deadline: Option<Time>,
    ) -> Option<Remaining<'a>> {
        let now = self.context.now;
        let treated: Vec<_> = pods.iter().map(|pod| (pod, self.treatment(pod, node))).collect();
        // The other pods may need the critical ones, such as the cluster's DNS, in order to stop cleanly.
        let has_ordinary_pods =
            treated.iter().any(|(pod, it)| !pod.is_critical && matches!(it, Treatment::Evict | Treatment::Await));
        let (mut remaining, mut to_try) = (Remaining::default(), Vec::new());
        for (pod, treatment) in treated {
            let is_out_of_time = deadline.is_some_and(|time| self.plan.requeue.reached(time - pod.grace_period, now));
            let must_wait = (pod.is_critical && has_ordinary_pods) || kept.iter().any(|it| it.uid == pod.uid);
            let removal = match treatment {
                Treatment::Ignore => continue,
                Treatment::Overdue => {
                    remaining.overdue.push(pod);
                    continue;
                }
                Treatment::CheckBudget => Removal::DryRun,
                Treatment::Evict if is_out_of_time || !must_wait => Removal::Evict,
                Treatment::Evict | Treatment::Await => {
                    remaining.awaited.push(pod);
                    continue;
                }
            };
            // A pod that would be killed at the deadline is deleted in time for its grace period instead.
            let may_delete = is_out_of_time && removal == Removal::Evict;
            let answers = self.inputs.answers;
            match (answers.outcome(pod, removal), answers.outcome(pod, Removal::Delete)) {
                (None, _) => to_try.push((pod.clone(), removal)),
                (Some(Err(_)), None) if may_delete => to_try.push((pod.clone(), Removal::Delete)),
                (Some(Ok(())), _) if removal == Removal::DryRun => remaining.returned.push(pod),
                (Some(Ok(())), _) | (_, Some(Ok(()))) => {
                    remaining.has_evicted = true;
                    remaining.awaited.push(pod);
                }
                (Some(Err(refusal)), _) => {
                    remaining.refused.push((pod, refusal));
                }
            }
        }
        if to_try.is_empty() { Some(remaining) } else { self.ask(Request::RemovePods(to_try)) }
    }

    /// Pods are not watched, so they are polled: every second at first, and later every ten seconds.
    pub(super) fn poll(&mut self, since: Time) {
        let now = self.context.now;
        self.plan.requeue.at(now + (now.since(since) / 5).clamp(seconds(1), seconds(10)));
    }
}

impl Remaining<'_> {
    /// How long to wait if the API server has just refused evictions and granted none. The pause grows with the time
    /// that the drain has been stuck, and with the number of requests that a round takes.
    fn pause_before_retry(&self, stuck_for: Duration) -> Option<Duration> {
        let tried = self.refused.iter().filter(|(_, refusal)| refusal.kind != RefusalKind::NotTried);
        let workloads: BTreeSet<_> = tried.map(|(pod, _)| pod.owner.as_ref().map_or(&pod.uid, |it| &it.uid)).collect();
        let for_requests = PAUSE_PER_REFUSAL.saturating_mul(workloads.len().try_into().unwrap_or(u32::MAX));
        let pause = (stuck_for / 5).clamp(seconds(1), LONGEST_PAUSE).max(for_requests);
        (!workloads.is_empty() && !self.has_evicted).then_some(pause)
    }

    /// `None` if the Node is drained.
    fn cause(&self, node: &str, is_blocked: bool) -> Option<Cause> {
        let others = |count: usize| {
            if count > 1 { format!(" (and {})", counted(count - 1, "other pod")) } else { String::new() }
        };
        if let Some((pod, refusal)) = self.refused.iter().min_by_key(|(pod, refusal)| (refusal.kind, &pod.key)) {
            let reason = if refusal.kind != RefusalKind::Denied && !is_blocked {
                Reason::Draining
            } else {
                Reason::DrainBlocked
            };
            let others = others(self.refused.len());
            let further: BTreeSet<_> =
                self.refused.iter().map(|(_, it)| &it.why).filter(|why| **why != refusal.why).collect();
            let further: String =
                further.into_iter().take(MOST_FURTHER_REFUSALS).map(|why| format!("; also, {why}")).collect();
            let message = format!("cannot evict pod {}{others} from Node {node}: {}{further}", pod.key, refusal.why);
            return Some(Cause::new(reason, message));
        }
        if let Some(pod) = self.overdue.iter().map(|pod| &pod.key).min() {
            let message = format!(
                "pod {pod}{} on Node {node} has outlived its grace period; the kubelet's log says if it cannot kill a \
                 container or unmount a volume",
                others(self.overdue.len())
            );
            return Some(Cause::new(Reason::PodStuck, message));
        }
        let pod = self.awaited.iter().min_by_key(|pod| (pod.is_critical, &pod.key))?;
        let message = format!("waiting for pod {}{} to leave Node {node}", pod.key, others(self.awaited.len()));
        Some(Cause::new(Reason::Draining, message))
    }
}
