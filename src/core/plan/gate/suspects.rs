//! Evidence against a template: it holds the rollout at once, and halts it if it lasts for the gate's duration.

use std::time::Duration;

use super::{
    Gate, Trust,
    record::{Halt, Suspect},
    symptoms::Symptom,
};
use crate::{
    api::{
        reason::Reason,
        status::{Cause, WorkloadRef},
        time::{format_duration, seconds},
    },
    plan::pods::Pod,
};

/// An annotation has room for only so many, and one is enough to hold a rollout.
const MOST_SUSPECTS: usize = 50;

/// What this survey shows against one set's template.
pub(super) struct Fault {
    pub subject: WorkloadRef,
    pub set: usize,
    pub symptom: Symptom,
    pub unknown_revision: Option<String>,
    pub message: String,
}

impl Gate<'_> {
    /// The workload's failing pods on the pool's unproven nodes, unless it has no more of those than before.
    pub(super) fn failing_pods(&self, id: &WorkloadRef) -> Vec<(&Pod, Symptom)> {
        let (mut pods, baseline) = (self.examine(id), self.baseline(id));
        pods.retain(|(pod, symptom)| {
            (symptom.is_some() || pod.why_unschedulable.is_some()) && !self.is_explained(id, &baseline, pod, *symptom)
        });
        let is_on_trial = |pod: &Pod| self.member_with(pod).is_some() && self.trust(pod).is_some_and(|it| it != Trust::Proven);
        let on_trial = pods.iter().filter_map(|(pod, symptom)| Some((*pod, symptom.filter(|_| is_on_trial(pod))?)));
        on_trial.filter(|_| pods.len() > baseline.unready).collect()
    }

    fn faults_of_pods(&self) -> Vec<Fault> {
        let mut faults = Vec::new();
        for id in self.facts.survey.by_workload.keys() {
            for (pod, symptom) in self.failing_pods(id) {
                let unknown_revision = (!self.is_known_to_work(id, &pod.revision)).then(|| pod.revision.clone());
                // A DaemonSet's pod cannot be tried on another node. Its node does not count while the pod is not Ready.
                let can_be_judged = unknown_revision.is_none() || !id.is_daemon_set();
                let Some(member) = self.member_with(pod).filter(|_| can_be_judged) else { continue };
                let message = format!("{id} is not healthy: {}", pod.describe());
                faults.push(Fault { subject: id.clone(), set: member.set, symptom, unknown_revision, message });
            }
        }
        faults
    }

    pub(super) fn note_suspects(&mut self) {
        let (now, sets) = (self.now, self.facts.sets);
        let mut faults = self.faults_of_pods();
        faults.extend(self.faults_of_nodes());
        // The fault that says most comes first.
        faults.sort_by_key(|it| (it.unknown_revision.is_some(), it.symptom.until.is_some()));
        let mut suspects = std::mem::take(&mut self.watch.suspects);
        let is_about = |suspect: &Suspect, fault: &Fault| suspect.subject == fault.subject && suspect.set == sets[fault.set].meta.name();
        for fault in &faults {
            if !suspects.iter().any(|suspect| is_about(suspect, fault)) && suspects.len() < MOST_SUSPECTS {
                let (subject, set) = (fault.subject.clone(), sets[fault.set].meta.name().to_owned());
                let unknown_revision = fault.unknown_revision.clone();
                suspects.push(Suspect { subject, set, since: now, unknown_revision, ..Suspect::default() });
            }
        }
        for suspect in &mut suspects {
            let own: Vec<_> = faults.iter().filter(|fault| is_about(suspect, fault)).collect();
            self.update(suspect, &own);
            let lasting = own.iter().find(|it| self.is_halted(it.set) || self.has_run_out(suspect.since, it.symptom.time));
            if let Some(fault) = lasting {
                self.halt(fault.set, &fault.subject, &fault.message, suspect.unknown_revision.clone());
            }
        }
        let is_open = |it: &Suspect| {
            let set = sets.iter().position(|set| set.meta.name() == it.set);
            it.until.is_none_or(|until| now < until) && set.is_some_and(|set| !self.is_halted(set))
        };
        suspects.retain(is_open);
        if let Some(suspect) = suspects.iter().find(|it| it.set == sets[self.facts.target].meta.name()) {
            let message = match (suspect.until, faults.iter().find(|fault| is_about(suspect, fault))) {
                (None, Some(fault)) => fault.message.clone(),
                (until, _) => format!("{} has failed on a new node, and is watched until {}", suspect.subject, until.unwrap_or(now)),
            };
            self.verdict.doubt = Some(Cause::new(Reason::WaitingForWorkloads, message));
        }
        self.watch.suspects = suspects;
    }

    fn update(&self, suspect: &mut Suspect, faults: &[&Fault]) {
        let quiet = faults.iter().map(|it| self.quiet_after(it.symptom.lasted)).max().unwrap_or(Duration::ZERO);
        suspect.quiet_seconds = suspect.quiet_seconds.max(quiet.as_secs());
        if let Some(fault) = faults.first().filter(|_| suspect.unknown_revision.is_some()) {
            suspect.unknown_revision.clone_from(&fault.unknown_revision);
        }
        let ends = faults.iter().map(|it| it.symptom.until).collect::<Option<Vec<_>>>();
        suspect.until = ends.map(|ends| {
            let planned = suspect.until.unwrap_or(self.now + seconds(suspect.quiet_seconds));
            ends.into_iter().fold(planned, Ord::max)
        });
    }

    pub(super) fn halt_of(&self, set: usize) -> Option<Halt> {
        self.verdict.halts.get(&set).cloned().unwrap_or_else(|| Halt::of(&self.facts.sets[set]))
    }

    pub(super) fn is_halted(&self, set: usize) -> bool {
        self.halt_of(set).is_some()
    }

    /// Halts the set's rollout, or adds to what has failed in it.
    pub(super) fn halt(&mut self, set: usize, subject: &WorkloadRef, fault: &str, unknown_revision: Option<String>) {
        let message = format!("after {}, {fault}", format_duration(self.facts.duration));
        let known = self.halt_of(set);
        let mut halt = known.clone().unwrap_or_else(|| {
            let drained = self.members().find_map(|(_, member)| member.machine.removal().filter(|_| member.was_rolled()));
            let cause = drained.map(|removal| removal.cause.clone()).unwrap_or_default();
            let (message, unknown_revision) = (message.clone(), unknown_revision.clone());
            Halt { time: self.now, message, cause, subjects: Vec::new(), unknown_revision }
        });
        if !halt.subjects.contains(subject) && halt.subjects.len() < MOST_SUSPECTS {
            halt.subjects.push(subject.clone());
            if unknown_revision.is_none() && halt.unknown_revision.take().is_some() {
                halt.message = message;
            }
        }
        if known.as_ref() != Some(&halt) {
            self.verdict.halts.insert(set, Some(halt));
        }
    }
}
