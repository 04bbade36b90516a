//! Reads pods. They are listed when a decision asks, and never watched.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use k8s_openapi::{
    api::{
        core::v1::{NodeAffinity, Toleration, TopologySpreadConstraint},
        policy::v1::PodDisruptionBudget,
    },
    apimachinery::pkg::apis::meta::v1::OwnerReference,
};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::{
    http::{ApiError, Http},
    read,
};
use crate::{
    api::{
        builtin::{BUDGET, POD},
        names::{annotation, taint},
        node::Resources,
        object::{Key, Meta, StringMap, Wire},
        policy::protected_until,
        problem::shortened,
        status::{Conditions, WorkloadRef, condition},
        time::{Time, seconds},
    },
    plan::pods::{Crash, Pod, PodOwner, needs::Needs},
};

/// The priority of the class `system-cluster-critical`. That of `system-node-critical` is higher.
const CRITICAL_PRIORITY: i64 = 2_000_000_000;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct PodSpec {
    node_name: String,
    node_selector: StringMap,
    affinity: Affinity,
    tolerations: Vec<Toleration>,
    topology_spread_constraints: Vec<TopologySpreadConstraint>,
    priority: i64,
    restart_policy: String,
    termination_grace_period_seconds: u64,
    volumes: Vec<Volume>,
    init_containers: Vec<Container>,
    containers: Vec<Container>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Affinity {
    node_affinity: Option<NodeAffinity>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Volume {
    name: String,
    host_path: Option<IgnoredAny>,
    empty_dir: Option<Value>,
    ephemeral: Option<IgnoredAny>,
    persistent_volume_claim: Option<Value>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    image: String,
    resources: Requirements,
    /// An init container that has one goes on running.
    restart_policy: Option<IgnoredAny>,
    startup_probe: Option<Probe>,
    readiness_probe: Option<Probe>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Requirements {
    requests: Resources,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Probe {
    initial_delay_seconds: u32,
    period_seconds: u32,
    failure_threshold: u32,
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
#[serde(default, rename_all = "camelCase")]
struct ContainerStatus {
    restart_count: u32,
    state: State,
    last_state: State,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct State {
    waiting: Option<Run>,
    running: Option<Run>,
    terminated: Option<Run>,
}

/// The message is left out, because it can quote the container's output.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Run {
    reason: String,
    exit_code: Option<i32>,
    started_at: Option<Time>,
    finished_at: Option<Time>,
}

impl PodSpec {
    pub(super) fn needs(self) -> Needs {
        let (sidecars, before): (Vec<_>, Vec<_>) =
            self.init_containers.iter().partition(|it| it.restart_policy.is_some());
        let together: Resources =
            self.containers.iter().chain(sidecars).flat_map(|it| it.resources.requests.iter()).collect();
        let mut most: BTreeMap<_, _> = together.iter().collect();
        for (name, amount) in before.into_iter().flat_map(|it| it.resources.requests.iter()) {
            most.insert(name, amount.max(most.get(name).copied().unwrap_or(0)));
        }
        let required =
            self.affinity.node_affinity.and_then(|it| it.required_during_scheduling_ignored_during_execution);
        Needs {
            requests: most.into_iter().collect(),
            selector: self.node_selector,
            affinity: required.map(|required| required.node_selector_terms),
            tolerations: self.tolerations,
        }
    }

    /// The DaemonSet controller ties each of its pods to a Node by an affinity for the Node's name.
    fn node(&self, is_daemon: bool) -> Option<&String> {
        let by_affinity = || {
            let required = &self
                .affinity
                .node_affinity
                .as_ref()
                .filter(|_| is_daemon)?
                .required_during_scheduling_ignored_during_execution;
            required.as_ref()?.node_selector_terms.first()?.match_fields.as_ref()?.first()?.values.as_ref()?.first()
        };
        Some(&self.node_name).filter(|name| !name.is_empty()).or_else(by_affinity)
    }

    fn declared_start(&self) -> Duration {
        let of_container = |it: &Container| {
            let startup = it.startup_probe.iter().map(|probe| {
                u64::from(probe.initial_delay_seconds)
                    + u64::from(probe.period_seconds) * u64::from(probe.failure_threshold)
            });
            startup.chain(it.readiness_probe.iter().map(|probe| probe.initial_delay_seconds.into())).max()
        };
        seconds(self.containers.iter().chain(&self.init_containers).filter_map(of_container).max().unwrap_or(0))
    }
}

impl PodStatus {
    fn all_containers(&self) -> impl Iterator<Item = &ContainerStatus> {
        self.init_container_statuses.iter().chain(&self.container_statuses)
    }

    fn why_not_ready(&self) -> &str {
        let runs = self.all_containers().filter_map(|it| it.state.waiting.as_ref().or(it.state.terminated.as_ref()));
        let of_condition =
            || self.conditions.0.iter().filter(|it| !it.holds()).map(|it| it.reason.as_str()).find(|it| !it.is_empty());
        runs.map(|run| run.reason.as_str())
            .find(|reason| *reason != "Completed")
            .or_else(of_condition)
            .unwrap_or(&self.phase)
    }

    fn started(&self) -> Option<Time> {
        let starts = self.container_statuses.iter().map(|it| it.state.running.as_ref()?.started_at);
        starts.collect::<Option<Vec<_>>>()?.into_iter().max()
    }

    /// The kubelet forgets a container's last state when it removes the container, and the count then still tells.
    fn last_crash(&self, created: Time) -> Option<Crash> {
        let crashes = self.all_containers().filter_map(|it| {
            let failed = it.state.terminated.as_ref().filter(|run| run.exit_code != Some(0));
            let Some(run) = failed.or(it.last_state.terminated.as_ref()) else {
                return (it.restart_count > 0).then_some(Crash { time: created, ..Crash::default() });
            };
            let time = run.finished_at.unwrap_or(created);
            // A container that could not be started has the epoch as its start.
            let lasted = run.started_at.filter(|started| *started >= created).map(|started| time.since(started));
            Some(Crash { time, lasted: lasted.unwrap_or_default(), exit_code: run.exit_code })
        });
        crashes.max_by_key(|crash| crash.time)
    }
}

/// A kind of another API group is named with that group, because it may have the name of a built-in one.
pub(super) fn workload(owner: &OwnerReference, namespace: &str) -> WorkloadRef {
    let kind = match owner.api_version.split_once('/') {
        Some((group, _)) if group != "apps" => format!("{}.{group}", owner.kind),
        _ => owner.kind.clone(),
    };
    WorkloadRef { kind, namespace: namespace.to_owned(), name: owner.name.clone() }
}

pub(super) fn digest(text: &str) -> String {
    Sha256::digest(text)[..5].iter().map(|byte| format!("{byte:02x}")).collect()
}

fn decode(wire: Wire<PodSpec, PodStatus>) -> Pod {
    let (meta, spec, status) = (Meta::from(wire.metadata), wire.spec, wire.status);
    let tolerates = |it: &Toleration| {
        ["", taint::UNSCHEDULABLE].contains(&it.key.as_deref().unwrap_or_default())
            && ["", "NoSchedule"].contains(&it.effect.as_deref().unwrap_or_default())
    };
    let is_on_disk =
        |it: &Volume| it.host_path.is_some() || it.empty_dir.as_ref().is_some_and(|dir| dir["medium"] != "Memory");
    let claim = |it: &Volume| match &it.persistent_volume_claim {
        Some(claim) => claim["claimName"].as_str().map(str::to_owned),
        None => it.ephemeral.as_ref().map(|_| format!("{}-{}", meta.name(), it.name)),
    };
    let ready = status.conditions.get(condition::READY).filter(|it| it.holds());
    let owner = meta.controller();
    let is_daemon = owner.is_some_and(|it| it.kind == "DaemonSet");
    let belongs_to_node = is_daemon || meta.annotations.contains_key(annotation::MIRROR_POD);
    let images = || digest(&spec.containers.iter().map(|it| it.image.as_str()).collect::<Vec<_>>().join(" "));
    let unscheduled =
        status.conditions.get("PodScheduled").filter(|it| !it.holds() && it.reason.as_str() == "Unschedulable");
    Pod {
        workload: owner.map(|owner| workload(owner, &meta.key.namespace)),
        revision: meta.labels.get("controller-revision-hash").cloned().unwrap_or_else(images),
        is_followed: owner.is_some()
            && !belongs_to_node
            && !["Never", "OnFailure"].contains(&spec.restart_policy.as_str()),
        bound: (!spec.node_name.is_empty()).then(|| status.start_time.unwrap_or(meta.created)),
        started: status.started(),
        declared_start: spec.declared_start(),
        is_pulling: false,
        last_crash: status.last_crash(meta.created),
        why_unschedulable: unscheduled.filter(|_| spec.node_name.is_empty()).map(|it| shortened(&it.message, 300)),
        unready_since: status.conditions.since(condition::READY, false),
        has_hard_spread: spec.topology_spread_constraints.iter().any(|it| it.when_unsatisfiable == "DoNotSchedule"),
        owner: owner.map(|it| PodOwner {
            kind: it.kind.clone(),
            key: Key::new(&meta.key.namespace, &it.name),
            uid: it.uid.clone(),
        }),
        node: spec.node(is_daemon).cloned().unwrap_or_default(),
        grace_period: seconds(spec.termination_grace_period_seconds),
        ready_since: ready.map(|it| it.last_transition_time.unwrap_or(meta.created)),
        why_not_ready: shortened(status.why_not_ready(), 100),
        belongs_to_node,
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
        // The affinity of a DaemonSet's pod only names its Node.
        needs: Arc::new(if is_daemon { Needs { affinity: None, ..spec.needs() } } else { spec.needs() }),
    }
}

pub async fn on_node(http: &Http, node: &str) -> Result<Vec<Pod>, ApiError> {
    read::list(http, POD, "", &format!("spec.nodeName={node}"), decode).await
}

/// For listings that may be long. A workload's pods come one after the other, and share one copy of what they need.
pub async fn list(http: &Http, namespace: &str, selector: (&str, &str)) -> Result<Vec<Arc<Pod>>, ApiError> {
    let mut latest = Arc::<Needs>::default();
    let share_needs = |wire| {
        let pod = decode(wire);
        if pod.needs != latest {
            latest = Arc::clone(&pod.needs);
        }
        Arc::new(Pod { needs: Arc::clone(&latest), ..pod })
    };
    read::list_by(http, POD, namespace, selector, share_needs).await
}

pub async fn running(http: &Http) -> Result<Vec<Arc<Pod>>, ApiError> {
    list(http, "", ("fieldSelector", "status.phase=Running")).await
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
