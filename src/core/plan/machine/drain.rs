//! One round of a drain: cordon the Node, evict the pods that may go now, and say what is left.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use super::{
    Asked, Decision, node_metadata,
    requests::{Refusal, RefusalKind, Removal, Request},
    surge::Kept,
};
use crate::{
    api::{
        names::annotation,
        node::Node,
        reason::Reason,
        status::{Cause, condition},
        time::{Time, format_duration, minutes, seconds},
    },
    plan::{
        Event, counted, listed,
        pods::{Pod, Treatment, treatment},
        pool::causes::DisruptionCause,
        write,
    },
};

/// A budget refuses evictions until the last evicted pod is Ready elsewhere, so only a longer refusal is a problem.
const BLOCKED_AFTER: Duration = minutes(2);
/// A refused pod may be waiting for a critical one to move, so critical pods wait for it no longer than this.
const CRITICAL_PODS_WAIT: Duration = minutes(1);
/// EC2 gives two minutes' notice, of which some has passed when drover sees it.
const INTERRUPTION_NOTICE: Duration = seconds(100);
/// What is surely left of the ten minutes before EC2 begins to end a Capacity Block, when a poll has noticed that.
const CAPACITY_BLOCK_NOTICE: Duration = seconds(420);
const UPDATE_WAITS_PAST_GRACE: Duration = seconds(30);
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
    /// They have been evicted, in this round or before, and their grace periods have not ended.
    stopping: Vec<&'a Pod>,
    has_evicted: bool,
}

/// Budgets hold for at least the first half of the time. A pod that is removed later still gets its grace period.
#[derive(Clone, Copy)]
struct Deadline {
    length: Duration,
    end: Time,
}

impl Deadline {
    fn for_budget_of(self, pod: &Pod) -> Time {
        self.end - pod.grace_period.min(self.length / 2)
    }
}

impl<'a> Decision<'a> {
    pub(super) fn drain_began(&self) -> Time {
        self.machine.status.drain.start_time.unwrap_or(self.context.now)
    }

    pub(super) fn drain_timeout(&self) -> Option<Duration> {
        self.machine.policy().drain_timeout_or(self.context.drain_timeout)
    }

    fn deadline(&self) -> Option<Deadline> {
        let deadline = |start: Time, length| Deadline { length, end: start + length };
        let start = self.drain_began().max(self.context.watching_since);
        let notice = self.machine.removal().filter(|it| DisruptionCause::of(it) == DisruptionCause::Interruption);
        let is_in_block = self.machine.status.instance.as_ref().is_some_and(|it| it.capacity_block.is_some());
        let length = if is_in_block { CAPACITY_BLOCK_NOTICE } else { INTERRUPTION_NOTICE };
        let of_ec2 = notice.map(|notice| deadline(notice.time, length));
        self.drain_timeout().map(|length| deadline(start, length)).into_iter().chain(of_ec2).min_by_key(|it| it.end)
    }

    /// A kubelet may annotate its own Node, so a quarantined one cannot opt out.
    pub(super) fn skips_eviction(&self, node: &Node) -> bool {
        node.meta.annotations.contains_key(annotation::SKIP_EVICTION) && !self.machine.is_quarantined()
    }

    pub(super) fn treatment(&self, pod: &Pod, node: &Node) -> Treatment {
        // The settings that an update is to replace may be what keeps the pod from ending.
        let is_stuck = pod.deleted.is_some_and(|grace_ends| self.context.now >= grace_ends + UPDATE_WAITS_PAST_GRACE);
        let is_of_update = self.machine.status.update.as_ref().is_some_and(|it| pod.key.name.contains(&it.id));
        if self.machine.update_step().is_some() && (is_stuck || is_of_update) {
            return Treatment::Ignore;
        }
        treatment(pod, &node.readiness, self.drain_began(), self.context.now)
    }

    /// Cordons the Node, and returns its pods once it is cordoned.
    pub(super) fn cordon(&mut self, node: &Arc<Node>) -> Asked<&'a [Pod]> {
        // A listing from before the cordon may lack a pod that was bound just afterwards.
        if let Some(cordon) = write::edit(node, node_metadata::cordon) {
            self.write(Some(cordon));
            return Err(Request::PodsOn(node.meta.name().to_owned()));
        }
        self.pods_on(node.meta.name())
    }

    /// Whether the drain is over. The pods in `kept` stay. The deadline has no effect unless
    /// `may_time_out`.
    pub(super) fn drain(&mut self, node: &Arc<Node>, kept: &[Kept], may_time_out: bool) -> Asked<bool> {
        if self.skips_eviction(node) {
            let why = format!("the Node has the annotation {}", annotation::SKIP_EVICTION);
            self.set(condition::DRAINED, true, Cause::new(Reason::Skipped, why));
        }
        if self.skips_eviction(node) || self.machine.status.drain.timed_out {
            return Ok(true);
        }
        let (now, pods) = (self.context.now, self.cordon(node)?);
        let deadline = self.deadline().filter(|_| may_time_out);
        let (critical, ordinary): (Vec<_>, Vec<_>) = pods.iter().partition(|pod| pod.is_critical);
        let mut remaining = Remaining::default();
        self.remove_pods(
            node,
            &ordinary,
            |pod| kept.iter().any(|(it, _)| it.uid == pod.uid),
            deadline,
            &mut remaining,
        )?;
        // The other pods may need the critical ones, such as the cluster's DNS, in order to stop cleanly.
        let stuck_since = self.machine.status.drain.last_eviction_time.unwrap_or_default().max(self.drain_began());
        let is_waiting = !remaining.refused.is_empty() || !remaining.awaited.is_empty();
        let has_time =
            !critical.is_empty() && is_waiting && !self.plan.requeue.reached(stuck_since + CRITICAL_PODS_WAIT, now);
        let is_too_early = !remaining.stopping.is_empty() || has_time;
        let must_wait = |pod: &Pod| is_too_early || kept.iter().any(|(it, _)| it.uid == pod.uid);
        self.remove_pods(node, &critical, must_wait, deadline, &mut remaining)?;

        let began = self.drain_began();
        let status = &mut self.machine.status.drain;
        status.start_time = Some(began);
        status.last_eviction_time = if remaining.has_evicted { Some(now) } else { status.last_eviction_time };
        status.had_volumes |= node.has_attached_volumes || pods.iter().any(|pod| !pod.claims.is_empty());
        let last_progress = status.last_eviction_time.unwrap_or(began);
        let is_blocked = now >= last_progress + BLOCKED_AFTER;
        let Some(cause) = remaining.cause(node.meta.name(), is_blocked, kept) else {
            self.finish_drain(&remaining.returned);
            return Ok(true);
        };
        // Pods that keep arriving cannot put the deadline off for ever.
        let has_ended = |it: &Deadline| remaining.stopping.iter().all(|pod| pod.created >= it.end);
        if let Some(Deadline { length, .. }) =
            deadline.filter(|it| self.plan.requeue.reached(it.end, now) && has_ended(it))
        {
            let cause =
                Cause::new(Reason::DrainTimedOut, format!("gave up after {}: {cause}", format_duration(length)));
            self.plan.events.push(Event::Warning(cause.clone()));
            self.set(condition::DRAINED, true, cause);
            self.machine.status.drain.timed_out = true;
            return Ok(true);
        }
        let cause = match deadline {
            Some(it) => Cause::new(cause.reason.clone(), format!("{cause}; the drain times out at {}", it.end)),
            None => cause,
        };
        match remaining.pause_before_retry(now.since(last_progress)) {
            Some(pause) => self.plan.requeue.at(now + pause),
            None => self.poll(began),
        }
        self.set(condition::DRAINED, false, cause.clone());
        self.report(cause);
        Ok(false)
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
        pods: &[&'a Pod],
        must_wait: impl Fn(&Pod) -> bool,
        deadline: Option<Deadline>,
        remaining: &mut Remaining<'a>,
    ) -> Asked<()> {
        let (now, mut to_try) = (self.context.now, Vec::new());
        for &pod in pods {
            let is_out_of_time = deadline.is_some_and(|it| self.plan.requeue.reached(it.for_budget_of(pod), now));
            let removal = match self.treatment(pod, node) {
                Treatment::Ignore => continue,
                Treatment::Overdue => {
                    remaining.overdue.push(pod);
                    continue;
                }
                Treatment::CheckBudget => Removal::DryRun,
                Treatment::Evict if is_out_of_time || !must_wait(pod) => Removal::Evict,
                Treatment::Evict | Treatment::Await => {
                    remaining.stopping.extend(pod.deleted.filter(|grace_ends| now < *grace_ends).map(|_| pod));
                    remaining.awaited.push(pod);
                    continue;
                }
            };
            let may_delete = is_out_of_time && removal == Removal::Evict;
            let answers = self.inputs.answers;
            match (answers.outcome(pod, removal), answers.outcome(pod, Removal::Delete)) {
                (None, _) => to_try.push((pod.clone(), removal)),
                (Some(Err(_)), None) if may_delete => to_try.push((pod.clone(), Removal::Delete)),
                (Some(Ok(())), _) if removal == Removal::DryRun => remaining.returned.push(pod),
                (Some(Ok(())), _) | (_, Some(Ok(()))) => {
                    remaining.has_evicted = true;
                    remaining.stopping.push(pod);
                    remaining.awaited.push(pod);
                }
                (Some(Err(refusal)), _) => remaining.refused.push((pod, refusal)),
            }
        }
        if to_try.is_empty() { Ok(()) } else { Err(Request::RemovePods(to_try)) }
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
    fn cause(&self, node: &str, is_blocked: bool, kept: &[Kept]) -> Option<Cause> {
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
        if let Some((pod, awaited)) = kept.first() {
            let message =
                format!("keeping pod {} on Node {node} until its Deployment has another Ready pod: {awaited}", pod.key);
            return Some(Cause::new(Reason::Draining, message));
        }
        let pod = self.awaited.iter().min_by_key(|pod| (pod.is_critical, &pod.key))?;
        let message = format!("waiting for pod {}{} to leave Node {node}", pod.key, others(self.awaited.len()));
        Some(Cause::new(Reason::Draining, message))
    }
}
