//! A drained node goes once its pods have recovered, or once it is itself what keeps them from doing so.

use std::{cell::LazyCell, time::Duration};

use super::{
    Gate, Trust,
    record::Template,
    recovery::{Obstruction, Recovery, describe_waiting},
};
use crate::{
    api::{
        disruption::Step,
        reason::Reason,
        status::{Cause, DrainedWorkload, condition},
        time::minutes,
    },
    plan::{
        machine::{terminating, update},
        pods::Pod,
        pool::member::Member,
    },
};

/// An annotation has room for only so many.
const MOST_AWAITED: usize = 300;
/// A pod that has been without a node for the gate's duration once is not left so for as long again.
const PATIENCE_ON_RETRY: Duration = minutes(1);

/// The index of a member that is being rolled, with its workloads.
type Drain = (usize, Vec<(DrainedWorkload, Recovery)>);

impl Gate<'_> {
    pub(super) fn verify_drains(&mut self) {
        let mut drains = Vec::new();
        for (index, member) in self.members().filter(|(_, it)| it.step() < Step::Terminating) {
            let mut workloads =
                if member.step() > Step::Held { member.machine.status.drain.workloads.clone() } else { Vec::new() };
            let mut arrived = if member.trust == Trust::New && !member.is_in_rollout() {
                Vec::new()
            } else {
                self.workloads_on(member)
            };
            arrived.retain(|new| workloads.iter().all(|known| known.id != new.id));
            workloads.append(&mut arrived);
            if !member.is_in_rollout() {
                self.verdict.followed.insert(index, workloads);
                continue;
            }
            let has_nothing_to_show =
                member.machine.update_step().is_some_and(|step| step < Step::Verifying && step != Step::Draining);
            if has_nothing_to_show || member.update_failure().is_some() || self.was_updated_since_survey(member) {
                self.status(index).drain.workloads = workloads;
                continue;
            }
            let recoveries: Vec<_> = workloads.iter().map(|it| (it.clone(), self.recovery(it, Some(member)))).collect();
            self.status(index).drain.workloads = workloads;
            drains.push((index, recoveries));
        }
        let mut awaited: Vec<_> = self.watch.awaited.iter().map(|it| (it.clone(), self.recovery(it, None))).collect();
        awaited.retain(|(_, recovery)| *recovery != Recovery::Recovered);
        self.watch.awaited = awaited.iter().map(|(workload, _)| workload.clone()).collect();
        // The nodes of a template that was given up may be what these wait for, and they are the next to go.
        if self.has_abandoned_nodes() {
            awaited.clear();
        }

        let all = || drains.iter().flat_map(|(_, recoveries)| recoveries).chain(&awaited);
        let unschedulable = all().find(|(_, recovery)| matches!(recovery, Recovery::Unschedulable(_)));
        let stuck = unschedulable.or_else(|| self.blocked_drain(&drains));
        self.watch.unschedulable_since = stuck.map(|_| self.watch.unschedulable_since.unwrap_or(self.now));
        let is_overdue = |since| {
            self.has_run_out(since, self.now)
                || (self.verdict.rollout.retries > 0 && self.now >= since + PATIENCE_ON_RETRY)
        };
        if let Some((workload, recovery)) = stuck.filter(|_| self.watch.unschedulable_since.is_some_and(is_overdue)) {
            self.halt_for_unschedulable(&workload.id, recovery.message());
        }
        let message = |(_, recovery): &(DrainedWorkload, Recovery)| recovery.message().to_owned();
        self.verdict.wait =
            unschedulable.or(awaited.first()).map(|it| Cause::new(Reason::WaitingForWorkloads, message(it)));
        let against =
            self.verdict.unconfirmed.as_ref().map(|cause| cause.message.clone()).or(unschedulable.map(message));
        self.decide_on_drains(&drains, against);
        self.decide_on_switches();
    }

    /// A node gets the new template only while no workload is failing on a new node, or is on one for the first time.
    fn decide_on_switches(&mut self) {
        let (now, is_halted) = (self.now, self.is_halted(self.facts.target));
        let is_prepared =
            |it: &Member| it.machine.disruption().is_some_and(|it| it.step == Step::Prepared && it.step_time <= now);
        let first_pod = LazyCell::new(|| self.first_pod_on_new_node());
        // The first pod on a new node may depend on one that has no node until this update is over.
        let lacks_node = |it: &DrainedWorkload| {
            self.facts
                .survey
                .pods_of(&it.id)
                .any(|pod| pod.why_unschedulable.is_some() && pod.created >= self.watch.since)
        };
        let awaited = |member: &Member| match &self.verdict.unconfirmed {
            _ if !member.is_working() => Some("its Node is not Ready".to_owned()),
            Some(cause) => Some(cause.message.clone()),
            None if member.machine.status.drain.workloads.iter().any(lacks_node) => None,
            None => first_pod.clone(),
        };
        let prepared = self.members().filter(|(_, it)| is_prepared(it) && !is_halted);
        for (index, awaited) in prepared.map(|(index, member)| (index, awaited(member))).collect::<Vec<_>>() {
            match awaited {
                Some(why) => {
                    self.set_condition(index, condition::UPDATED, false, Cause::new(Reason::WaitingForWorkloads, why))
                }
                None => self.status(index).disruption.iter_mut().for_each(|update| update.enter(Step::Updating, now)),
            }
        }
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

    /// Describes a pod that is starting on a new node, and is the first of its workload there. It may have come from a node
    /// whose record a restore has dropped.
    fn first_pod_on_new_node(&self) -> Option<String> {
        let mut followed = self.facts.survey.by_workload.keys().filter(|id| !id.is_daemon_set());
        followed.find_map(|id| {
            let (baseline, evidence) = (self.baseline(id), self.evidence(id));
            // A busy cluster always has some deploy at work, so only a rollout that is being retried waits for every revision.
            let is_first = |pod: &Pod| match self.verdict.rollout.retries {
                0 => evidence.is_empty(),
                _ => !evidence.contains(pod.revision.as_str()),
            };
            let (pod, _) = self.examine(id).into_iter().find(|(pod, symptom)| {
                let is_starting = is_first(pod) && symptom.is_none() && self.volume_holders(pod).next().is_none();
                is_starting && self.trust(pod) == Some(Trust::New) && !baseline.explains(pod, None)
            })?;
            Some(describe_waiting(id, pod))
        })
    }

    /// `against` is the evidence against the template, which keeps every proven node.
    fn decide_on_drains(&mut self, drains: &[Drain], against: Option<String>) {
        let members = self.facts.members;
        // A node that ran nothing shows nothing, so it waits for the first evidence from those that are drained with it.
        // Its room may be what a blocked drain needs, so the wait has an end.
        let patience = |(index, recoveries): &Drain| {
            let is_draining = [Step::Due, Step::Draining].contains(&members[*index].step());
            let lacking = recoveries.iter().filter(|(workload, _)| !self.works_on_new_node(&workload.id));
            let longer = lacking.filter_map(|(_, recovery)| match recovery {
                Recovery::Waiting(_) => Some(2 * self.facts.duration),
                _ => is_draining.then_some(Duration::ZERO),
            });
            longer.max().map(|longer| (*index, longer))
        };
        let undecided: Vec<_> = drains.iter().filter_map(patience).collect();
        let first_pod = self.first_pod_on_new_node();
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
            let step_time = member.machine.disruption().map(|removal| removal.step_time).unwrap_or_default();
            let mut others = undecided.iter().filter(|(other, _)| *other != index);
            let awaits_others = others.any(|(_, patience)| !self.has_run_out(step_time + *patience, self.now));
            let is_canary = self.facts.canaries.contains(&index);
            let is_lost_anyway = member.machine.meta.deleted.is_some() && self.is_halted(self.facts.target);
            let awaited = match &recovery {
                _ if member.is_updating() => self.awaited_by_update(member, &recovery, &against, is_canary),
                _ if !member.is_working() || member.trust == Trust::Failed => None,
                Recovery::Unschedulable(..) if is_lost_anyway => None,
                _ if against.is_some() && member.trust == Trust::Proven => against.clone(),
                _ if self.is_halted(self.facts.target) && !is_lost_anyway => Some("the rollout has halted".to_owned()),
                // A deploy or an HPA does not make a canary start again.
                Recovery::Waiting(_) if is_canary && member.step() == Step::Recovered => None,
                Recovery::Waiting(message) | Recovery::Unschedulable(message) => Some(message.clone()),
                _ if awaits_others => Some("waiting for the workloads of the other drained nodes".to_owned()),
                _ if first_pod.is_some() && member.trust == Trust::Proven && !is_canary => first_pod.clone(),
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

    /// A node that has been updated is in service again, so it keeps no pod from anywhere.
    fn awaited_by_update(
        &self,
        member: &Member,
        recovery: &Recovery,
        against: &Option<String>,
        is_canary: bool,
    ) -> Option<String> {
        match recovery {
            _ if !member.is_working() => Some("its Node is not Ready".to_owned()),
            _ if against.is_some() => against.clone(),
            Recovery::Waiting(_) if is_canary && member.step() == Step::Recovered => None,
            Recovery::Waiting(message) | Recovery::Unschedulable(message) => Some(message.clone()),
            Recovery::Obstructed(..) | Recovery::Recovered => {
                self.first_pod_on_new_node().filter(|_| member.step() != Step::Recovered)
            }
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
        let is_updated = self.facts.members[index].is_updating();
        // The drain of the next node brings pods to this one, so the next node is the canary.
        let has_pods =
            |it: &Member| it.node.is_some_and(|it| self.facts.survey.followed_on(it.meta.name()).next().is_some());
        let is_next_better = is_updated
            && self.verdict.rollout.template == Template::Untried
            && self.members().any(|(_, it)| it.set != self.facts.target && has_pods(it));
        let is_canary = is_canary && !is_next_better;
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
            None if is_canary && is_updated => {
                (Step::Recovered, Some(Cause::new(Reason::Canary, format!("watching the workloads of Node {node}"))))
            }
            None if is_canary => (
                Step::Recovered,
                Some(Cause::new(Reason::Canary, format!("watching the workloads that have left Node {node}"))),
            ),
            None => (Step::Terminating, self.facts.members[index].machine.instance_id().map(terminating)),
        };
        let recovered = report.clone().filter(|_| awaited.is_some()).unwrap_or(healthy);
        self.set_condition(index, condition::WORKLOADS_RECOVERED, awaited.is_none(), recovered);
        let kind = if is_updated { condition::UPDATED } else { condition::TERMINATED };
        report.into_iter().for_each(|report| self.set_condition(index, kind, false, report));
        if let Some(removal) = &mut self.status(index).disruption {
            removal.enter(step, now);
            // This saves the Machine's reconciler a write before the deletion.
            removal.committed |= step == Step::Terminating;
        }
        if step == Step::Terminating {
            self.status(index).drain.workloads.clear();
            if is_updated {
                update::end(self.status(index));
            }
            for (workload, _) in recoveries.iter().filter(|(_, recovery)| *recovery != Recovery::Recovered) {
                let awaited = &mut self.watch.awaited;
                if awaited.len() < MOST_AWAITED && awaited.iter().all(|known| known.id != workload.id) {
                    awaited.push(workload.clone());
                }
            }
        }
    }
}
