//! The health gate on an old node: which workloads were healthy before its drain, and whether they are again.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use super::{
    Asked, Decision,
    pods::{Pod, Treatment},
    requests::{Request, Workload},
};
use crate::api::{
    disruption::Step,
    machine::Machine,
    node::Node,
    object::Key,
    reason::Reason,
    status::{Cause, DrainedWorkload, condition},
    time::{Time, format_duration, seconds},
};

/// The owners of the pods that are waited for. A Job's pod or a bare pod has no successor to wait for.
pub const REPLICATED: [&str; 2] = ["ReplicaSet", "StatefulSet"];
/// A container with no readiness probe is Ready for a moment before each crash, so a new pod must stay Ready this long.
pub(super) const STABLE_AFTER: Duration = seconds(10);
/// A workload that keeps crashing and recovering never stays down for the gate's duration, so it fails at this count.
const MOST_RELAPSES: i32 = 3;
/// Machines that are retired together have evicted their first pods, and seen the effect, within this time.
const OTHER_DRAINS_BEGIN_WITHIN: Duration = seconds(15);

/// Why a workload does not pass the gate yet.
pub(super) enum Unrecovered {
    /// Its pods are Ready, and will have been so for long enough at this time.
    Stabilizing(String, Time),
    Unhealthy(String),
}

impl Unrecovered {
    pub(super) fn message(&self) -> &str {
        let (Self::Stabilizing(message, _) | Self::Unhealthy(message)) = self;
        message
    }
}

impl Workload {
    fn serving(&self) -> impl Iterator<Item = &Pod> + Clone {
        self.pods.iter().filter(|pod| pod.is_serving())
    }

    fn unready(&self) -> impl Iterator<Item = &Pod> {
        self.pods.iter().filter(|pod| pod.is_unready())
    }

    /// When `wanted` pods will be stable, if they stay Ready. Pods that are older than the drain are stable already.
    fn stable_at(&self, wanted: usize, drain_began: Time) -> Option<Time> {
        let (old, new): (Vec<_>, Vec<_>) = self.serving().partition(|pod| pod.created < drain_began);
        let mut ready_times: Vec<_> = new.iter().filter_map(|pod| pod.ready_since).collect();
        ready_times.sort();
        let last_needed = wanted.checked_sub(old.len() + 1)?;
        Some(*ready_times.get(last_needed)? + STABLE_AFTER)
    }

    fn describe_fault(&self, wanted: usize) -> String {
        let fault = self.unready().max_by_key(|pod| (pod.created, &pod.key));
        let detail = fault.map_or_else(|| "no new pod has been created".to_owned(), describe_unready);
        format!("{} has {} of {wanted} pods Ready: {detail}", self.id, self.serving().count())
    }
}

pub(super) fn describe_unready(pod: &Pod) -> String {
    let place = if pod.node.is_empty() { "no Node".to_owned() } else { format!("Node {}", pod.node) };
    format!("pod {} on {place} is not Ready ({})", pod.key, pod.why_not_ready)
}

impl<'a> Decision<'a> {
    /// Records the workloads of the Ready pods that are about to be evicted. Returns whether there was a new one.
    pub(super) fn record_workloads(&mut self, node: &Node, is_gated: bool, may_surge: bool) -> Asked<bool> {
        let pods = self.pods_on(node.meta.name())?;
        let to_evict = pods.iter().filter(|pod| pod.is_serving() && self.treatment(pod, node) == Treatment::Evict);
        let owners = to_evict.filter(|pod| pod.is_owned_by(&REPLICATED)).filter_map(|pod| pod.owner.clone());
        let new: BTreeSet<_> = owners.filter(|owner| !self.machine.status.drain.owners.contains(&owner.uid)).collect();
        let answers = self.inputs.answers;
        if new.iter().any(|owner| !answers.workload_of.contains_key(&owner.uid)) {
            return Err(Request::WorkloadsOf(new.into_iter().collect()));
        }
        for owner in &new {
            let workload = answers.workload_of[&owner.uid].as_ref().and_then(|id| answers.workloads.get(id)?.as_ref());
            let record = workload.and_then(|workload| self.record_of(workload, node, is_gated, may_surge));
            let drain = &mut self.machine.status.drain;
            drain.owners.push(owner.uid.clone());
            if let Some(mut record) = record {
                // The workload is known already if it has several ReplicaSets, or if an earlier drain was taken back.
                if let Some(known) = drain.workloads.extract_if(.., |known| known.id == record.id).next() {
                    record.ready = record.ready.max(known.ready);
                    record.ready_on_node = record.ready_on_node.max(known.ready_on_node);
                    record.surged |= known.surged;
                }
                drain.workloads.push(record);
            }
        }
        Ok(!new.is_empty())
    }

    /// `None` if there is no need to follow the workload.
    fn record_of(&self, workload: &Workload, node: &Node, is_gated: bool, may_surge: bool) -> Option<DrainedWorkload> {
        let ready = workload.serving().count();
        let ready_on_node = workload.serving().filter(|pod| pod.node == node.meta.name()).count();
        // A workload that is short of pods because another Node is being drained was healthy before the rollout.
        let recorded_elsewhere = || {
            let records = self.snapshot.machines.all().flat_map(|machine| &machine.status.drain.workloads);
            records.filter(|record| record.id == workload.id).map(|record| record.ready).max()
        };
        // Pods that are newer than the rollout may be unready because they have landed on its nodes.
        let rollout = self.snapshot.deployment_of(&self.machine).and_then(|pool| pool.status.rollout.as_ref());
        let rollout_began = rollout.map_or(self.context.now, |rollout| rollout.start_time);
        let was_unhealthy =
            workload.unready().any(|pod| pod.created < rollout_began) || workload.unready().next().is_none();
        let ready_before = match ready >= workload.replicas {
            true => ready,
            false => recorded_elsewhere().unwrap_or(if was_unhealthy { 0 } else { ready }),
        };
        let is_surged = may_surge && workload.can_surge && (ready, ready_on_node) == (1, 1);
        let record = DrainedWorkload { id: workload.id.clone(), ready: ready_before, ready_on_node, surged: is_surged };
        (is_surged || (is_gated && ready_before > 0)).then_some(record)
    }

    /// The recorded workloads that pass `is_wanted` and still exist, each as it is now.
    fn recorded(&self, is_wanted: fn(&DrainedWorkload) -> bool) -> Asked<Vec<(DrainedWorkload, &'a Workload)>> {
        let answers = self.inputs.answers;
        let records = self.machine.status.drain.workloads.iter().filter(|record| is_wanted(record));
        let unread: Vec<_> =
            records.clone().map(|record| record.id.clone()).filter(|id| !answers.workloads.contains_key(id)).collect();
        if !unread.is_empty() {
            return Err(Request::Workloads(unread));
        }
        Ok(records.filter_map(|record| Some((record.clone(), answers.workloads[&record.id].as_ref()?))).collect())
    }

    /// Restarts each Deployment whose only Ready pod is on the Node. Returns those pods, which their Deployments remove
    /// when the new ones are Ready.
    pub(super) fn surge_workloads(&self, node: &Node) -> Asked<Vec<&'a Pod>> {
        let this_drain = format!("{} at {}", self.machine.meta.name(), self.drain_began());
        let mut kept = Vec::new();
        for (record, workload) in self.recorded(|record| record.surged)? {
            let on_node: Vec<_> = workload.serving().filter(|pod| pod.node == node.meta.name()).collect();
            if on_node.is_empty() || !workload.can_surge {
                continue;
            }
            if workload.restarted_for.as_ref() != Some(&this_drain) {
                return Err(Request::Restart(Key::new(&record.id.namespace, &record.id.name), this_drain));
            }
            kept.extend(on_node);
        }
        Ok(kept)
    }

    /// The worst of the workloads that have lost a Ready pod on the Node and not got it back elsewhere. A workload whose
    /// pod is `kept` is still waiting for its new one.
    pub(super) fn unrecovered_workload(&self, node: &Node, kept: &[&Pod]) -> Asked<Option<Unrecovered>> {
        let (now, began) = (self.context.now, self.drain_began());
        let mut last_to_stabilize = None;
        for (record, workload) in self.recorded(|_| true)? {
            let on_node = workload.serving().filter(|pod| pod.node == node.meta.name());
            let is_surging = on_node.clone().any(|pod| kept.iter().any(|it| it.uid == pod.uid));
            let wanted = record.ready.min(workload.replicas) + usize::from(is_surging);
            if on_node.count() >= record.ready_on_node && !is_surging {
                continue;
            }
            if workload.serving().count() < wanted {
                return Ok(Some(Unrecovered::Unhealthy(workload.describe_fault(wanted))));
            }
            if let Some(time) = workload.stable_at(wanted, began).filter(|time| *time > now) {
                last_to_stabilize = last_to_stabilize.max(Some((time, &workload.id)));
            }
        }
        Ok(last_to_stabilize.map(|(time, id)| {
            Unrecovered::Stabilizing(format!("waiting for the new pods of {id} to stay Ready"), time)
        }))
    }

    /// A pod that fails and recovers shows a later time of readiness, so one that only has to stay Ready is not polled.
    pub(super) fn check_again(&mut self, unrecovered: &Unrecovered, waiting_since: Time) {
        match unrecovered {
            Unrecovered::Stabilizing(_, time) => self.plan.requeue.at((*time).min(self.context.now + STABLE_AFTER)),
            Unrecovered::Unhealthy(_) => self.poll(waiting_since),
        }
    }

    /// Returns whether the workloads have recovered. If that has taken longer than `gate`, it asks the pool to step back.
    pub(super) fn apply_gate(&mut self, gate: Duration, unrecovered: Option<Unrecovered>, is_drained: bool) -> bool {
        let (now, had_recovered) = (self.context.now, self.step() == Step::Recovered);
        let drain = &mut self.machine.status.drain;
        let Some(unrecovered) = unrecovered else {
            drain.unrecovered_time = None;
            self.set(condition::WORKLOADS_RECOVERED, true, Cause::new(Reason::WorkloadsHealthy, ""));
            return true;
        };
        drain.relapses += i32::from(had_recovered);
        // A budget may let the pods go one at a time, and each of them gets the whole duration.
        let since = *drain.unrecovered_time.get_or_insert(now);
        let since = since.max(drain.last_eviction_time.unwrap_or_default()).max(self.context.watching_since);
        let verdict = match &unrecovered {
            Unrecovered::Unhealthy(fault) if self.plan.requeue.reached(since + gate, now) => {
                Some(format!("after {}, {fault}", format_duration(gate)))
            }
            Unrecovered::Unhealthy(fault) if drain.relapses >= MOST_RELAPSES => {
                Some(format!("after failing {MOST_RELAPSES} times, {fault}"))
            }
            _ => None,
        };
        let waiting = || Cause::new(Reason::WaitingForWorkloads, unrecovered.message());
        let cause = verdict.as_ref().map_or_else(waiting, |verdict| Cause::new(Reason::WorkloadUnhealthy, verdict));
        self.check_again(&unrecovered, since);
        self.set(condition::WORKLOADS_RECOVERED, false, cause.clone());
        if is_drained || verdict.is_some() {
            self.report(cause);
        }
        if let Some(verdict) = verdict {
            self.enter(Step::GateFailed);
            self.removal().verdict = verdict;
        }
        false
    }

    /// A Node that ran no workload shows nothing about the new nodes, so it waits for those that are drained with it.
    pub(super) fn awaits_other_gates(&mut self) -> bool {
        let (snapshot, began) = (self.snapshot, self.drain_began());
        let deployment =
            snapshot.deployment_of(&self.machine).filter(|_| self.machine.status.drain.workloads.is_empty());
        let sets = deployment.into_iter().flat_map(|deployment| snapshot.sets_of(deployment));
        let is_early = self.context.now < began + OTHER_DRAINS_BEGIN_WITHIN;
        let may_fail = |other: &Arc<Machine>| {
            let is_rolled = other.removal().is_some_and(|it| it.rollout.is_some()) && other.meta.deleted.is_none();
            is_rolled
                && other.meta.uid != self.machine.meta.uid
                && (is_early || other.status.drain.unrecovered_time.is_some())
        };
        let must_wait = sets.flat_map(|set| snapshot.machines_owned_by(&set.meta.uid)).any(may_fail);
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

#[test]
fn a_workload_is_stable_ten_seconds_after_the_last_pod_that_it_needs_became_ready() {
    let drain_began = Time(100);
    let pod =
        |created, ready: Option<i64>| Pod { created: Time(created), ready_since: ready.map(Time), ..Pod::default() };
    let pods = vec![pod(101, Some(130)), pod(1, Some(140)), pod(102, Some(110)), pod(103, None)];
    let workload = Workload { pods, ..Workload::default() };
    let stable_times = [1, 2, 3].map(|wanted| workload.stable_at(wanted, drain_began));
    assert_eq!(stable_times, [None, Some(Time(120)), Some(Time(140))]);
}
