//! What fails on proven nodes too, and so is no evidence against a template.

use std::{collections::BTreeSet, time::Duration};

use sha2::{Digest, Sha256};

use super::{Gate, Trust, record::Baseline, symptoms::Symptom};
use crate::{
    api::{policy::InPlace, status::WorkloadRef, time::seconds},
    plan::pods::{Pod, STABLE_AFTER},
};

/// An annotation has room for only so many.
const MOST_BASELINES: usize = 300;
const MOST_NODES: usize = 50;
const MOST_REVISIONS: usize = 3000;

fn digest(id: &WorkloadRef, revision: &str) -> String {
    let [a, b, c, d, ..]: [u8; 32] = Sha256::digest(format!("{id} {revision}")).into();
    format!("{:x}", u32::from_be_bytes([a, b, c, d]))
}

impl Baseline {
    /// Whether the pod's revision fails by itself, and no less often, or the pod failed on its node before.
    pub(super) fn explains(&self, pod: &Pod, symptom: Option<Symptom>) -> bool {
        let lasts = self.failing_revisions.get(&pod.revision);
        lasts.is_some_and(|lasts| symptom.map_or(*lasts == 0, |it| 4 * it.lasted >= seconds(*lasts)))
            || self.failing_on.contains(&pod.node)
    }
}

impl<'a> Gate<'a> {
    pub(super) fn baseline(&self, id: &WorkloadRef) -> Baseline {
        self.watch.baselines.iter().find(|it| it.workload == *id).cloned().unwrap_or_default()
    }

    pub(super) fn baseline_mut(&mut self, id: &WorkloadRef) -> &mut Baseline {
        let baselines = &mut self.watch.baselines;
        let index = baselines.iter().position(|it| it.workload == *id).unwrap_or_else(|| {
            baselines.push(Baseline { workload: id.clone(), ..Baseline::default() });
            baselines.len() - 1
        });
        &mut baselines[index]
    }

    /// How many of the pods that a sick workload had are not there. A StatefulSet makes none after one that fails.
    pub(super) fn missing_pods(&self, id: &WorkloadRef, baseline: &Baseline) -> usize {
        let survey = self.facts.survey;
        let existing = survey.by_workload.get(id).map_or(0, Vec::len);
        baseline.pods.min(survey.replicas.get(id).copied().unwrap_or(0)).saturating_sub(existing)
    }

    /// The workload's pods, each with its symptom.
    pub(super) fn examine(&self, id: &WorkloadRef) -> Vec<(&'a Pod, Option<Symptom>)> {
        let pods = self.facts.survey.pods_of(id);
        pods.clone().map(|pod| (pod, self.symptom(pod, pods.clone()))).collect()
    }

    /// Whether the pod's revision has worked on a proven node, for longer than it did here.
    pub(super) fn is_known_to_work(&self, id: &WorkloadRef, pod: &Pod, symptom: Option<Symptom>) -> bool {
        self.has_worked(id, &pod.revision, self.quiet_after(symptom.map(|it| it.lasted).unwrap_or_default()))
    }

    pub(super) fn has_worked(&self, id: &WorkloadRef, revision: &str, long_enough: Duration) -> bool {
        let works = |it: &Pod| {
            let has_lasted = it.ready_since.is_some_and(|since| self.now >= since + long_enough);
            it.revision == revision && has_lasted && self.trust(it) == Some(Trust::Proven)
        };
        self.watch.revisions.contains(&digest(id, revision))
            || self.moving.get(id).is_some_and(|moving| moving.revisions.contains(revision))
            || self.baseline(id).failing_revisions.get(revision).is_some_and(|lasts| *lasts > 0)
            || self.facts.survey.pods_of(id).any(works)
    }

    pub(super) fn note_baselines(&mut self) {
        let survey = self.facts.survey;
        let baselines = survey.by_workload.keys().map(|id| self.measure(id));
        let is_sick = |it: &Baseline| it.unready > 0 || !it.failing_revisions.is_empty() || !it.failing_on.is_empty();
        let mut baselines: Vec<_> = baselines.filter(is_sick).collect();
        baselines.truncate(MOST_BASELINES);
        self.watch.baselines = baselines;

        self.watch.daemon_sets.retain(|id| survey.daemon_sets.contains_key(id));
        for id in survey.by_workload.keys() {
            let has_worked =
                |since| id.is_daemon_set() || since <= self.watch.since || self.has_run_out(since, self.now);
            let working = survey.pods_of(id).filter(|pod| pod.ready_since.is_some_and(has_worked));
            let revisions: BTreeSet<_> =
                working.filter(|pod| self.trust(pod) == Some(Trust::Proven)).map(|pod| &pod.revision).collect();
            if !revisions.is_empty() && survey.daemon_sets.contains_key(id) {
                self.watch.daemon_sets.insert(id.clone());
            }
            if self.watch.revisions.len() < MOST_REVISIONS {
                self.watch.revisions.extend(revisions.into_iter().map(|revision| digest(id, revision)));
            }
        }
    }

    fn measure(&self, id: &WorkloadRef) -> Baseline {
        let (pods, mut baseline) = (self.examine(id), Baseline { workload: id.clone(), ..self.baseline(id) });
        let is_proven = |pod: &Pod| self.trust(pod) == Some(Trust::Proven);
        let keeps_working = |revision: &str, lasted: Duration| {
            let works_longer = |since| self.now.since(since) > (2 * lasted).max(STABLE_AFTER);
            pods.iter().any(|(pod, _)| pod.revision == revision && pod.ready_since.is_some_and(works_longer))
        };
        let has_healed =
            !self.moving.contains_key(id) && !pods.is_empty() && pods.iter().all(|(pod, _)| pod.is_stable(self.now));
        let is_past = |revision: &str| has_healed && pods.iter().all(|(pod, _)| pod.revision != revision);
        baseline
            .failing_revisions
            .retain(|revision, lasts| !is_past(revision) && !keeps_working(revision, seconds(*lasts)));
        // The sick pods that a workload had already do not excuse the rest of it when that fails on new nodes.
        let failing_on_proven =
            pods.iter().filter(|(pod, _)| is_proven(pod)).filter_map(|(pod, it)| Some((*pod, (*it)?)));
        let unexplained: Vec<_> = failing_on_proven.filter(|(pod, it)| !baseline.explains(pod, Some(*it))).collect();
        let is_suspected = |revision: &str| {
            self.watch.suspects.iter().any(|it| it.subject == *id && it.revision == revision && it.has_worked)
        };
        for (pod, symptom) in unexplained.iter().filter(|_| unexplained.len() > baseline.unready) {
            if !is_suspected(&pod.revision) && !keeps_working(&pod.revision, symptom.lasted) {
                let lasts = if symptom.lasted < STABLE_AFTER { 0 } else { symptom.lasted.as_secs() };
                baseline.failing_revisions.entry(pod.revision.clone()).or_insert(lasts);
            }
        }

        let stays_on_its_node = id.is_daemon_set() && self.facts.destinations.policy.in_place == InPlace::All;
        for (pod, _) in unexplained.iter().filter(|_| stays_on_its_node) {
            if !baseline.explains(pod, None) && baseline.failing_on.len() < MOST_NODES {
                baseline.failing_on.insert(pod.node.clone());
            }
        }

        // A pod that is older than the rollout and on none of the nodes from before it had been waiting for a node.
        let was_unready = |(pod, symptom): &&(&Pod, Option<Symptom>)| match is_proven(pod) {
            true => symptom.is_some() && !baseline.explains(pod, *symptom),
            false => pod.created < self.watch.since && pod.bound.is_none_or(|bound| bound > self.watch.since),
        };
        let unready = pods.iter().filter(was_unready).count();
        let failing = pods.iter().filter(was_unready).filter(|(pod, _)| is_proven(pod)).count();
        if unready > baseline.unready {
            baseline.pods = pods.len();
        }
        if self.now == self.watch.since {
            // One pod of a revision that never works may fail for a cause that outlives the revision.
            let is_down = pods.iter().any(|(pod, _)| baseline.explains(pod, None));
            baseline.failing_at_first = failing.max(is_down.into());
        }
        baseline.unready = match id.is_daemon_set() {
            // The sickness of a DaemonSet's pod does not move with it.
            true => 0,
            // Whatever made a pod sick may do so to its successor, also after the workload has looked whole.
            false if has_healed => unready.max(baseline.failing_at_first),
            false => unready.max(baseline.unready).max(baseline.failing_at_first),
        };
        baseline
    }
}
