//! A drained node goes once its pods have recovered, or once it is itself what keeps them from doing so.

use std::collections::BTreeMap;

use super::{Gate, Trust, record::Template};
use crate::{
    api::{
        disruption::Step,
        reason::Reason,
        status::{Cause, DrainedWorkload, WorkloadRef, condition},
        time::Time,
    },
    plan::{
        pods::{Pod, STABLE_AFTER},
        pool::member::{Lifecycle, Member},
    },
};

/// An annotation has room for only so many.
const MOST_AWAITED: usize = 300;

/// How a workload has come through a drain. The worst comes last.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Recovery {
    Recovered,
    /// Its missing pods can run only when the drained Node has gone.
    Obstructed(Obstruction, String),
    /// This is no evidence, and ends by itself or by a suspect.
    Waiting(String),
    /// A pod is unschedulable, and nothing that the pool does will change that.
    Unschedulable(String),
}

/// The index of a member that is being rolled, with its workloads.
type Drain = (usize, Vec<(DrainedWorkload, Recovery)>);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Obstruction {
    /// The scheduler counts the drained Node in a spread, or has put a pod on it again.
    KeptNode,
    /// The pool has no room to launch the replacement first, and the workload has given no evidence.
    NoRoom,
}

impl<'a> Gate<'a> {
    /// The workloads of the member's pods, each with the Ready pods that it must have again.
    fn workloads_on(&self, member: &Member) -> Vec<DrainedWorkload> {
        let survey = self.facts.survey;
        let pods = member
            .node
            .filter(|node| node.is_ready())
            .into_iter()
            .flat_map(|node| survey.followed_on(node.meta.name()));
        let mut revisions = BTreeMap::new();
        for (id, pod) in pods.filter_map(|pod| Some((pod.workload.as_ref()?, pod))) {
            let revision = revisions.entry(id).or_insert("");
            *revision = if pod.is_stable(self.now) { pod.revision.as_str() } else { *revision };
        }
        let describe = |(id, revision): (&WorkloadRef, &str)| {
            let is_working =
                |(pod, symptom): &&(&Pod, Option<_>)| pod.is_serving() || (pod.bound.is_some() && symptom.is_none());
            let ready = self.examine(id).iter().filter(is_working).count();
            let ready = ready.max(self.moving.get(id).map_or(0, |moving| moving.ready));
            DrainedWorkload { id: id.clone(), ready, revision: revision.to_owned() }
        };
        revisions.into_iter().map(describe).collect()
    }

    /// `drained` is `None` if the node has gone already.
    fn recovery(&self, workload: &DrainedWorkload, drained: Option<&Member>) -> Recovery {
        let (id, survey, baseline) = (&workload.id, self.facts.survey, self.baseline(&workload.id));
        let wanted = survey.replicas.get(id).map_or(workload.ready, |replicas| workload.ready.min(*replicas));
        let is_drained = |pod: &Pod| self.member_with(pod).is_some_and(|it| it.step() >= Step::Verifying);
        let has_evidence = self.works_on_new_node(id);
        let is_settled = |pod: &Pod| match self.trust(pod) {
            _ if is_drained(pod) => false,
            Some(Trust::New) if has_evidence => pod.is_serving(),
            _ => pod.is_stable(self.now),
        };
        let (pods, is_listed) = (self.examine(id), survey.by_workload.contains_key(id));
        let settled = pods.iter().filter(|(pod, _)| is_settled(pod)).count();
        let unsettled = pods.iter().filter(|(pod, symptom)| {
            !is_settled(pod) && !self.is_explained(id, &baseline, pod, *symptom) && !self.is_given_up(pod, drained)
        });
        let mut unsettled: Vec<_> = unsettled.map(|(pod, _)| *pod).collect();
        unsettled.sort_by_key(|pod| (pod.why_unschedulable.is_none(), std::cmp::Reverse(pod.created), &pod.key));
        let is_excused = unsettled.len() <= baseline.unready;
        let on_new_node = unsettled.iter().find(|pod| self.trust(pod) == Some(Trust::New));
        let has_recovered = settled >= wanted || (pods.len() >= wanted && is_excused);
        let describe = |detail: String| format!("{id} has {} of {wanted} pods Ready: {detail}", settled.min(wanted));
        let elsewhere =
            |is_counted: fn(&Pod) -> bool| unsettled.iter().filter(|it| !is_drained(it) && is_counted(it)).count();
        let returned = unsettled.iter().find(|pod| is_drained(pod)).filter(|_| elsewhere(|_| true) <= baseline.unready);
        match (unsettled.first().filter(|pod| !is_excused || pod.why_unschedulable.is_some()), on_new_node) {
            _ if !is_listed => Recovery::Waiting(format!("{id} has not been read yet")),
            (_, Some(pod)) if has_recovered && !has_evidence && !is_excused => {
                Recovery::Waiting(describe_waiting(id, pod))
            }
            _ if has_recovered => Recovery::Recovered,
            (Some(pod), _) if pod.why_unschedulable.is_some() => {
                let is_starting = elsewhere(|pod| pod.bound.is_some()) > baseline.unready;
                self.without_node(id, pod, drained, has_evidence, is_starting, describe(pod.describe()))
            }
            _ if let Some(pod) = returned => {
                let message = describe(format!("pod {} has come back to Node {}", pod.key, pod.node));
                Recovery::Obstructed(Obstruction::KeptNode, message)
            }
            (Some(pod), _) if pod.is_serving() => Recovery::Waiting(describe_waiting(id, pod)),
            (Some(pod), _) => Recovery::Waiting(describe(pod.describe())),
            (None, _) if self.will_make_no_pod(workload, drained) => Recovery::Recovered,
            (None, _) => Recovery::Waiting(describe("no new pod has been created".to_owned())),
        }
    }

    /// Whether the admin has accepted that the pod cannot be scheduled.
    fn is_given_up(&self, pod: &Pod, drained: Option<&Member>) -> bool {
        let destinations = self.facts.destinations;
        let is_evacuating = !destinations.policy.evacuated_zones.is_empty();
        let has_no_place = || match drained {
            Some(member) => !destinations.has_place_for(pod, member.machine),
            None => destinations.staying_nodes(pod).next().is_none(),
        };
        let is_disposable = || {
            destinations.policy.has_disposable_volumes && self.facts.survey.volumes.of(pod).any(|it| it.may_be_local())
        };
        pod.why_unschedulable.is_some()
            && (is_evacuating || ((self.verdict.rollout.forced || is_disposable()) && has_no_place()))
    }

    /// An operator may have scaled its pods down, and a StatefulSet makes none after one that has been given up.
    fn will_make_no_pod(&self, workload: &DrainedWorkload, drained: Option<&Member>) -> bool {
        let survey = self.facts.survey;
        let since =
            drained.and_then(|member| member.machine.removal()).map_or(Time::default(), |removal| removal.step_time);
        let is_unknown = !survey.replicas.contains_key(&workload.id) && self.has_run_out(since, self.now);
        !survey.is_stopping(&workload.id)
            && (is_unknown || survey.pods_of(&workload.id).any(|pod| self.is_given_up(pod, drained)))
    }

    /// What it means that this pod of a workload which has not recovered is unschedulable.
    fn without_node(
        &self,
        id: &WorkloadRef,
        pod: &Pod,
        drained: Option<&Member>,
        has_evidence: bool,
        is_starting: bool,
        message: String,
    ) -> Recovery {
        let facts = self.facts;
        let arrivals = self.members().filter(|(_, it)| it.lifecycle == Lifecycle::Active).filter_map(|(_, it)| it.node);
        let since = arrivals.map(|node| node.meta.created).fold(pod.created, Time::max);
        let is_leaving = self.members().any(|(_, member)| member.step() == Step::Terminating);
        // Another pool's drain may be the cause, and that pool gets the time to finish it or to step back.
        let is_shared = self.moving.get(id).is_some_and(|it| it.by_other_pool) && self.now < since + 3 * facts.duration;
        let kept = drained.or_else(|| facts.members.iter().find(|member| member.was_rolled()));
        let has_place = kept.is_some_and(|member| facts.destinations.has_place_for(pod, member.machine));
        let is_trusted = has_evidence || self.verdict.rollout.template == Template::Proven;
        match self.missing_nodes() {
            _ if self.is_node_coming() || is_leaving || facts.survey.is_stopping(id) || is_starting => {
                Recovery::Waiting(message)
            }
            1.. if has_place && is_trusted => Recovery::Obstructed(Obstruction::KeptNode, message),
            _ if has_place && is_trusted && pod.has_hard_spread => Recovery::Obstructed(Obstruction::KeptNode, message),
            1.. if has_place => Recovery::Obstructed(Obstruction::NoRoom, message),
            _ if is_shared => Recovery::Waiting(message),
            _ => Recovery::Unschedulable(message),
        }
    }

    pub(super) fn missing_nodes(&self) -> usize {
        let available = self.members().filter(|(_, it)| it.is_present() && it.is_available()).count();
        self.facts.replicas.saturating_sub(available)
    }

    /// Whether a Machine is being launched, or has just joined, and nothing says that it will not count.
    pub(super) fn is_node_coming(&self) -> bool {
        self.members().any(|(_, member)| {
            let is_recent = member.node.is_none_or(|node| !self.has_run_out(node.since + STABLE_AFTER, self.now));
            member.is_on_its_way() && is_recent && self.facts.sets[member.set].status.last_failure.is_none()
        })
    }

    pub(super) fn verify_drains(&mut self) {
        let mut drains = Vec::new();
        for (index, member) in self.members().filter(|(_, it)| it.step() < Step::Terminating) {
            let mut workloads =
                if member.step() > Step::Held { member.machine.status.drain.workloads.clone() } else { Vec::new() };
            let mut arrived =
                if member.trust == Trust::New && !member.was_rolled() { Vec::new() } else { self.workloads_on(member) };
            arrived.retain(|new| workloads.iter().all(|known| known.id != new.id));
            workloads.append(&mut arrived);
            if !member.was_rolled() {
                self.verdict.followed.insert(index, workloads);
                continue;
            }
            let recoveries: Vec<_> = workloads.iter().map(|it| (it.clone(), self.recovery(it, Some(member)))).collect();
            self.status(index).drain.workloads = workloads;
            drains.push((index, recoveries));
        }
        let mut awaited: Vec<_> = self.watch.awaited.iter().map(|it| (it.clone(), self.recovery(it, None))).collect();
        awaited.retain(|(_, recovery)| *recovery != Recovery::Recovered);
        self.watch.awaited = awaited.iter().map(|(workload, _)| workload.clone()).collect();

        let all = || drains.iter().flat_map(|(_, recoveries)| recoveries).chain(&awaited);
        let unschedulable = all().find(|(_, recovery)| matches!(recovery, Recovery::Unschedulable(_)));
        let stuck = unschedulable.or_else(|| self.blocked_drain(&drains));
        self.watch.unschedulable_since = stuck.map(|_| self.watch.unschedulable_since.unwrap_or(self.now));
        if let Some((workload, recovery)) =
            stuck.filter(|_| self.watch.unschedulable_since.is_some_and(|since| self.has_run_out(since, self.now)))
        {
            self.halt(self.facts.target, &workload.id, recovery.message(), None);
        }
        let message = |(_, recovery): &(DrainedWorkload, Recovery)| recovery.message().to_owned();
        self.verdict.wait =
            unschedulable.or(awaited.first()).map(|it| Cause::new(Reason::WaitingForWorkloads, message(it)));
        let against = self.verdict.doubt.as_ref().map(|doubt| doubt.message.clone()).or(unschedulable.map(message));
        self.decide_on_drains(&drains, against);
    }

    /// A budget may keep the rest of a node's pods while one has no node. Nothing ends that unless another node can go.
    fn blocked_drain<'d>(&self, drains: &'d [Drain]) -> Option<&'d (DrainedWorkload, Recovery)> {
        let is_blocked = |(index, recoveries): &Drain| {
            let member = &self.facts.members[*index];
            let has_pods = member
                .node
                .is_some_and(|node| self.facts.survey.pods_on(node.meta.name()).any(|it| !it.belongs_to_node));
            member.step() < Step::Verifying
                && has_pods
                && !recoveries.iter().any(|(_, it)| matches!(it, Recovery::Waiting(_)))
        };
        let mut recoveries = drains.iter().flat_map(|(_, recoveries)| recoveries);
        recoveries
            .find(|(_, recovery)| matches!(recovery, Recovery::Obstructed(..)))
            .filter(|_| drains.iter().all(is_blocked))
    }

    /// `against` is the evidence against the template, which keeps every proven node.
    fn decide_on_drains(&mut self, drains: &[Drain], against: Option<String>) {
        let members = self.facts.members;
        // A node that ran nothing shows nothing, so it waits for the first evidence from those that are drained with it.
        let is_undecided = |(index, recoveries): &&Drain| {
            let is_draining = [Step::Due, Step::Draining].contains(&members[*index].step());
            let lacks_evidence = |(workload, _): &&(DrainedWorkload, Recovery)| !self.works_on_new_node(&workload.id);
            recoveries.iter().filter(lacks_evidence).any(|(_, it)| is_draining || matches!(it, Recovery::Waiting(_)))
        };
        let undecided: Vec<_> = drains.iter().filter(is_undecided).map(|(index, _)| *index).collect();
        let worst = |recoveries: &[(DrainedWorkload, Recovery)]| recoveries.iter().map(|(_, it)| it).max().cloned();
        let can_go = |(index, recoveries): &Drain| {
            members[*index].step() >= Step::Verifying
                && worst(recoveries)
                    .is_none_or(|it| matches!(it, Recovery::Recovered | Recovery::Obstructed(Obstruction::KeptNode, _)))
                && !self.facts.canaries.contains(index)
        };
        let has_other_way = drains.iter().any(can_go);
        let mut may_go_first = if has_other_way { 0 } else { self.missing_nodes().min(self.facts.bounds.unavailable) };

        for (index, recoveries) in drains {
            let (index, member) = (*index, &members[*index]);
            let recovery = worst(recoveries).unwrap_or(Recovery::Recovered);
            if member.step() < Step::Verifying {
                let (now, is_unrecovered) = (self.now, against.is_some() || recovery != Recovery::Recovered);
                let drain = &mut self.status(index).drain;
                drain.unrecovered_time = is_unrecovered.then(|| drain.unrecovered_time.unwrap_or(now));
                continue;
            }
            let step_time = member.machine.removal().map(|removal| removal.step_time).unwrap_or_default();
            let awaits_others = undecided.iter().any(|other| *other != index) && !self.has_run_out(step_time, self.now);
            let is_canary = self.facts.canaries.contains(&index);
            let is_lost_anyway = member.machine.meta.deleted.is_some() && self.is_halted(self.facts.target);
            let awaited = match &recovery {
                _ if !member.is_working() || member.trust == Trust::Failed => None,
                Recovery::Unschedulable(..) if is_lost_anyway => None,
                _ if against.is_some() && member.trust == Trust::Proven => against.clone(),
                _ if self.is_halted(self.facts.target) && !is_lost_anyway => Some("the rollout has halted".to_owned()),
                // A deploy or an HPA does not make a canary start again.
                Recovery::Waiting(_) if is_canary && member.step() == Step::Recovered => None,
                Recovery::Waiting(message) | Recovery::Unschedulable(message) => Some(message.clone()),
                _ if awaits_others => Some("waiting for the workloads of the other drained nodes".to_owned()),
                Recovery::Obstructed(Obstruction::NoRoom, message) if may_go_first == 0 => Some(message.clone()),
                Recovery::Obstructed(Obstruction::NoRoom, _) => {
                    may_go_first -= 1;
                    None
                }
                Recovery::Obstructed(Obstruction::KeptNode, _) | Recovery::Recovered => None,
            };
            self.conclude(index, awaited, is_canary, recoveries);
        }
    }

    /// Gives a drained member its next step. `awaited` says why it may not go yet.
    fn conclude(
        &mut self,
        index: usize,
        awaited: Option<String>,
        is_canary: bool,
        recoveries: &[(DrainedWorkload, Recovery)],
    ) {
        let (now, node) = (self.now, self.facts.members[index].node.map_or("", |node| node.meta.name()));
        let lacks_evidence = self.verdict.rollout.template == Template::Untried
            && recoveries.iter().any(|(workload, _)| self.facts.survey.pods_of(&workload.id).next().is_some());
        let healthy = Cause::new(Reason::WorkloadsHealthy, "");
        let (step, report) = match &awaited {
            Some(message) => (Step::Verifying, Some(Cause::new(Reason::WaitingForWorkloads, message))),
            None if is_canary && lacks_evidence => {
                let message = format!(
                    "none of the pods of Node {node} has run on a new node, so the canary shows nothing; run one there, \
                     or go on with `drover rollout resume`"
                );
                (Step::Verifying, Some(Cause::new(Reason::Canary, message)))
            }
            None if is_canary => (
                Step::Recovered,
                Some(Cause::new(Reason::Canary, format!("watching the workloads that have left Node {node}"))),
            ),
            None => (Step::Terminating, None),
        };
        let recovered = report.clone().filter(|_| awaited.is_some()).unwrap_or(healthy);
        self.set_condition(index, condition::WORKLOADS_RECOVERED, awaited.is_none(), recovered);
        report.into_iter().for_each(|report| self.set_condition(index, condition::TERMINATED, false, report));
        self.status(index).disruption.iter_mut().for_each(|removal| removal.enter(step, now));
        if step == Step::Terminating {
            self.status(index).drain.workloads.clear();
            for (workload, _) in recoveries.iter().filter(|(_, recovery)| *recovery != Recovery::Recovered) {
                let awaited = &mut self.watch.awaited;
                if awaited.len() < MOST_AWAITED && awaited.iter().all(|known| known.id != workload.id) {
                    awaited.push(workload.clone());
                }
            }
        }
    }
}

impl Recovery {
    fn message(&self) -> &str {
        match self {
            Self::Recovered => "",
            Self::Obstructed(_, message) | Self::Waiting(message) | Self::Unschedulable(message) => message,
        }
    }
}

fn describe_waiting(id: &WorkloadRef, pod: &Pod) -> String {
    match pod.is_serving() {
        true => format!("waiting for the new pods of {id} to stay Ready"),
        false => format!("{id} has yet to work on a new node: {}", pod.describe()),
    }
}
