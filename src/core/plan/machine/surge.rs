//! `drover/surge-workloads`: a drain leaves each Deployment a Ready pod.

use std::{collections::BTreeSet, time::Duration};

use super::{
    Asked, Decision,
    requests::{Deployment, Request},
};
use crate::{
    api::{
        node::Node,
        reason::Reason,
        status::Cause,
        time::{minutes, seconds},
    },
    plan::{
        Event,
        pods::{Pod, Treatment},
    },
};

/// How long a Deployment may take to create a pod, or the scheduler to find it a node.
const SUCCESSOR_COMES_WITHIN: Duration = seconds(30);
/// How long a successor may take to become Ready in a pool that has no health gate.
const SUCCESSOR_STARTS_WITHIN: Duration = minutes(5);

/// A pod that the drain leaves for now, and what it waits for.
pub(super) type Kept<'a> = (&'a Pod, String);

impl<'a> Decision<'a> {
    pub(super) fn surge_workloads(&mut self, node: &Node, gate: Option<Duration>) -> Asked<Vec<Kept<'a>>> {
        let pods = self.pods_on(node.meta.name())?.iter();
        let to_evict = pods.filter(|pod| pod.is_serving() && self.treatment(pod, node) == Treatment::Evict);
        let owners: BTreeSet<_> =
            to_evict.filter(|pod| pod.is_owned_by(&["ReplicaSet"])).filter_map(|pod| pod.owner.clone()).collect();
        let answers = self.inputs.answers;
        if owners.iter().any(|owner| !answers.deployments.contains_key(&owner.uid)) {
            return Err(Request::DeploymentsOf(owners.into_iter().collect()));
        }
        let mut kept = Vec::new();
        for deployment in owners.iter().filter_map(|owner| answers.deployments[&owner.uid].as_ref()) {
            if let Some(last) = self.last_pod(deployment).filter(|pod| pod.node == node.meta.name()) {
                kept.extend(self.await_successor(deployment, last, gate)?.map(|awaited| (last, awaited)));
            }
        }
        Ok(kept)
    }

    /// The pod that must stay, if every Ready one is on a node that is being drained. Each of those drains picks the same.
    fn last_pod(&self, deployment: &'a Deployment) -> Option<&'a Pod> {
        let is_drained = |pod: &&Pod| {
            self.snapshot
                .machines_with_node_name(&pod.node)
                .any(|it| it.is_deleting_or_retired() || it.is_drained_for_update())
        };
        let serving = deployment.pods.iter().map(|pod| &**pod).filter(|pod| pod.is_serving());
        let is_safe = serving.clone().any(|pod| !is_drained(&pod) && pod.is_stable(self.context.now));
        serving.filter(is_drained).max_by_key(|pod| &pod.key).filter(|_| !is_safe)
    }

    /// What the Deployment's last pod waits for. `None` if no successor can start while it runs.
    fn await_successor(
        &mut self,
        deployment: &Deployment,
        last: &Pod,
        gate: Option<Duration>,
    ) -> Asked<Option<String>> {
        let (now, began) = (self.context.now, self.drain_began());
        if !last.claims.is_empty() {
            let volumes = self.inputs.answers.volumes.as_deref().ok_or(Request::Volumes)?;
            if volumes.of(last).any(|volume| volume.is_for_one_node) {
                return Ok(None);
            }
        }
        let others =
            || deployment.pods.iter().map(|pod| &**pod).filter(|pod| pod.uid != last.uid && pod.deleted.is_none());
        let this_drain = format!("{} at {began}", self.machine.meta.name());
        let is_restarted = deployment.restarted_for.as_ref() == Some(&this_drain);
        if deployment.replicas == 1 && !is_restarted && others().next().is_none() {
            let can_restart = deployment.can_surge && deployment.revision == last.revision;
            return if can_restart { Err(Request::Restart(deployment.key.clone(), this_drain)) } else { Ok(None) };
        }
        // The gate gets the time to halt the rollout first, so that a bad template costs no Ready pod.
        let patience = gate.map_or(SUCCESSOR_STARTS_WITHIN, |gate| 2 * gate + minutes(1));
        let pool = self.snapshot.deployment_of(&self.machine);
        let is_node_coming = pool.is_some_and(|pool| pool.status.awaits_node());
        let may_start = |pod: &&Pod| match pod.why_unschedulable {
            Some(_) if !is_node_coming => now < pod.created + SUCCESSOR_COMES_WITHIN,
            _ => pod.is_serving() || now < pod.created + pod.declared_start + patience,
        };
        let last_change = self.machine.status.drain.last_eviction_time.unwrap_or(began);
        Ok(match (others().find(may_start), others().next()) {
            (Some(successor), _) => Some(successor.describe()),
            (None, None) if now < last_change + SUCCESSOR_COMES_WITHIN => {
                Some("no new pod has been created".to_owned())
            }
            (None, stuck) => {
                let why = stuck.map_or_else(|| "none was created".to_owned(), Pod::describe);
                let message = format!(
                    "evicting pod {}, the last Ready one of Deployment {}, because no successor starts: {why}",
                    last.key, deployment.key
                );
                self.plan.events.push(Event::Warning(Cause::new(Reason::Evicted, message)));
                None
            }
        })
    }
}
