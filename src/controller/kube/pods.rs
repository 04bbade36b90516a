//! Reads pods. They are listed by Node or by workload when a decision asks, and never cached.

use std::collections::BTreeMap;

use k8s_openapi::api::{
    core::v1::{Affinity, Toleration, Volume},
    policy::v1::PodDisruptionBudget,
};
use serde::Deserialize;
use serde_json::Value;

use super::{
    http::{ApiError, Http},
    read,
};
use crate::{
    api::{
        builtin::{BUDGET, POD},
        names::{annotation, taint},
        object::{Key, Meta, Wire},
        policy::protected_until,
        problem::shortened,
        status::{Conditions, condition},
        time::{Time, seconds},
    },
    plan::machine::pods::{Pod, PodOwner},
};

/// The priority of the class `system-cluster-critical`. That of `system-node-critical` is higher.
const CRITICAL_PRIORITY: i64 = 2_000_000_000;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct PodSpec {
    node_name: String,
    affinity: Option<Box<Affinity>>,
    tolerations: Vec<Toleration>,
    priority: i64,
    termination_grace_period_seconds: u64,
    volumes: Vec<Volume>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct PodStatus {
    phase: String,
    start_time: Option<Time>,
    conditions: Conditions,
    init_container_statuses: Vec<ContainerStatus>,
    container_statuses: Vec<ContainerStatus>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ContainerStatus {
    state: Value,
}

impl PodSpec {
    /// The DaemonSet controller ties each of its pods to a Node by an affinity for the Node's name.
    fn node(&self) -> Option<&String> {
        let by_affinity = || {
            let required =
                &self.affinity.as_ref()?.node_affinity.as_ref()?.required_during_scheduling_ignored_during_execution;
            required.as_ref()?.node_selector_terms.first()?.match_fields.as_ref()?.first()?.values.as_ref()?.first()
        };
        Some(&self.node_name).filter(|name| !name.is_empty()).or_else(by_affinity)
    }
}

impl PodStatus {
    /// Only the reason is taken, because a container's message can quote its output.
    fn why_not_ready(&self) -> &str {
        let states = self.init_container_statuses.iter().chain(&self.container_statuses).map(|it| &it.state);
        let mut reasons =
            states.filter_map(|it| it["waiting"]["reason"].as_str().or(it["terminated"]["reason"].as_str()));
        let of_condition =
            || self.conditions.0.iter().filter(|it| !it.holds()).map(|it| it.reason.as_str()).find(|it| !it.is_empty());
        reasons.find(|reason| *reason != "Completed").or_else(of_condition).unwrap_or(&self.phase)
    }
}

pub(super) fn decode(wire: Wire<PodSpec, PodStatus>) -> Pod {
    let (meta, spec, status) = (Meta::from(wire.metadata), wire.spec, wire.status);
    let tolerates = |it: &Toleration| {
        ["", taint::UNSCHEDULABLE].contains(&it.key.as_deref().unwrap_or_default())
            && ["", "NoSchedule"].contains(&it.effect.as_deref().unwrap_or_default())
    };
    let is_on_disk = |it: &Volume| {
        it.host_path.is_some() || it.empty_dir.as_ref().is_some_and(|dir| dir.medium.as_deref() != Some("Memory"))
    };
    let claim = |it: &Volume| match &it.persistent_volume_claim {
        Some(claim) => Some(claim.claim_name.clone()),
        None => it.ephemeral.as_ref().map(|_| format!("{}-{}", meta.name(), it.name)),
    };
    let ready = status.conditions.get(condition::READY).filter(|it| it.holds());
    let owner = meta.controller();
    Pod {
        owner: owner.map(|it| PodOwner {
            kind: it.kind.clone(),
            key: Key::new(&meta.key.namespace, &it.name),
            uid: it.uid.clone(),
        }),
        node: spec.node().cloned().unwrap_or_default(),
        grace_period: seconds(spec.termination_grace_period_seconds),
        ready_since: ready.map(|it| it.last_transition_time.unwrap_or(meta.created)),
        why_not_ready: shortened(status.why_not_ready(), 100),
        belongs_to_node: meta.annotations.contains_key(annotation::MIRROR_POD)
            || owner.is_some_and(|it| it.kind == "DaemonSet"),
        is_finished: ["Succeeded", "Failed"].contains(&status.phase.as_str()),
        is_critical: spec.priority >= CRITICAL_PRIORITY,
        tolerates_cordon: spec.tolerations.iter().any(tolerates),
        // A duration counts from the pod's start, so it has not run out for a pod that has yet to start.
        protected_until: protected_until(&meta, status.start_time.unwrap_or(Time(i64::MAX))),
        has_local_data: spec.volumes.iter().any(is_on_disk),
        claims: spec.volumes.iter().filter_map(claim).collect(),
        created: meta.created,
        deleted: meta.deleted,
        resource_version: meta.version.0,
        key: meta.key,
        uid: meta.uid,
    }
}

pub async fn on_node(http: &Http, node: &str) -> Result<Vec<Pod>, ApiError> {
    read::list(http, POD, "", &format!("spec.nodeName={node}"), decode).await
}

pub async fn running(http: &Http) -> Result<Vec<Pod>, ApiError> {
    read::list(http, POD, "", "status.phase=Running", decode).await
}

#[derive(Clone, Debug, Default)]
pub struct PlacedPod {
    pub pod: Pod,
    pub labels: BTreeMap<String, String>,
}

/// The disruption budgets, and the pods in their namespaces.
pub async fn with_budgets(http: &Http) -> Result<(Vec<PodDisruptionBudget>, Vec<PlacedPod>), ApiError> {
    let budgets = read::list(http, BUDGET, "", "", |budget: PodDisruptionBudget| budget).await?;
    let mut namespaces: Vec<_> = budgets.iter().filter_map(|budget| budget.metadata.namespace.as_deref()).collect();
    namespaces.dedup();
    let place = |pod: Value| {
        let wire = Wire::deserialize(&pod).ok()?;
        Some(PlacedPod { labels: wire.metadata.labels.clone().unwrap_or_default(), pod: decode(wire) })
    };
    let mut pods = Vec::new();
    for namespace in namespaces {
        // The Eviction API asks no budget about a pod that is not running.
        pods.extend(read::list(http, POD, namespace, "status.phase=Running", place).await?.into_iter().flatten());
    }
    Ok((budgets, pods))
}
