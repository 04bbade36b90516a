//! How a single pod shows that it fails.

use std::time::Duration;

use super::Gate;
use crate::{
    api::time::{Time, seconds},
    plan::pods::{Pod, STABLE_AFTER},
};

/// The least time that a pod gets to become Ready, besides the start-up time that it declares.
pub(super) const STARTS_WITHIN: Duration = seconds(30);

#[derive(Clone, Copy)]
pub(super) struct Symptom {
    /// When it last showed.
    pub time: Time,
    /// How long the pod had worked before.
    pub lasted: Duration,
    /// When it is over if the pod stays Ready. `None` while the pod is not Ready.
    pub until: Option<Time>,
}

impl Gate<'_> {
    /// A pod that failed after some time must work for twice as long, or a fault that recurs would be missed.
    pub(super) fn quiet_after(&self, lasted: Duration) -> Duration {
        (2 * lasted.min(self.facts.duration)).max(STABLE_AFTER)
    }

    /// The pods of its workload that have one of its volumes on another node.
    pub(super) fn volume_holders(&self, pod: &Pod) -> impl Iterator<Item = &Pod> {
        let siblings = pod
            .workload
            .as_ref()
            .filter(|_| !pod.claims.is_empty())
            .and_then(|id| self.facts.survey.by_workload.get(id));
        let shares_claim =
            |it: &&Pod| it.bound.is_some() && it.node != pod.node && it.claims.iter().any(|it| pod.claims.contains(it));
        siblings.into_iter().flatten().map(|it| &**it).filter(shares_claim)
    }

    /// `siblings` are the pods of its workload.
    pub(super) fn symptom<'p>(&self, pod: &Pod, siblings: impl Iterator<Item = &'p Pod>) -> Option<Symptom> {
        let now = self.now;
        if let Some(ready_since) = pod.ready_since {
            let crash = pod.last_crash?;
            let until = ready_since.max(crash.time) + self.quiet_after(crash.lasted);
            return (now < until).then_some(Symptom { time: crash.time, lasted: crash.lasted, until: Some(until) });
        }
        self.trust(pod)?;
        // The clock of a pod that waits for its image or its volume starts with its container.
        if pod.started.is_none()
            && pod.last_crash.is_none()
            && (pod.is_pulling || self.volume_holders(pod).next().is_some())
        {
            return None;
        }
        let start_times = siblings.filter_map(|it| Some(it.ready_since?.since(it.started?)));
        let usual = start_times.min().unwrap_or_default().min(self.facts.duration);
        let is_late =
            now >= pod.started.or(pod.bound).unwrap_or(pod.created) + pod.declared_start + STARTS_WITHIN.max(2 * usual);
        let was_ready_for = pod.unready_since.zip(pod.started).map(|(lost, started)| lost.since(started));
        let (time, lasted) = match (pod.last_crash, was_ready_for.filter(|it| *it > seconds(1))) {
            (_, Some(lasted)) => (now, lasted.min(self.facts.duration / 2)),
            (Some(crash), None) if pod.started.is_some() && !is_late => (crash.time, crash.lasted),
            (Some(crash), None) => (now, crash.lasted),
            (None, None) if is_late => (now, Duration::ZERO),
            (None, None) => return None,
        };
        Some(Symptom { time, lasted, until: None })
    }
}
