//! Reads the pods of a pool's nodes and the rest of their workloads.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use serde::Deserialize;

use super::{
    http::{ApiError, Http},
    pods, read,
    workloads::{self, ReplicaSets},
};
use crate::{
    api::{
        builtin::EVENT,
        status::WorkloadRef,
        time::{Time, minutes, seconds},
    },
    plan::{
        gate::survey::{Survey, SurveyRequest},
        pods::{Pod, needs::Needs, volumes::Volumes},
    },
    process::now,
};

/// A pool with at least this share of the cluster's Nodes is read with one listing of all pods.
const LARGE_POOL_IS_ONE_IN: usize = 4;
/// A pod's Events are read if it has had a Node for this long, and no container yet.
const SLOW_PULL: Duration = seconds(20);

/// A change of the nodes that a DaemonSet is meant for is noticed within this time.
const NEEDS_LAST: Duration = seconds(30);
/// A change of a workload's replicas that neither adds nor removes a pod is noticed within this time.
const REPLICAS_LAST: Duration = minutes(5);

/// What earlier surveys have read of the workloads.
#[derive(Clone, Default)]
pub struct KnownWorkloads {
    replica_sets: ReplicaSets,
    specs: BTreeMap<WorkloadRef, KnownSpec>,
}

#[derive(Clone)]
struct KnownSpec {
    read_at: Time,
    replicas: usize,
    /// `None` unless it is a DaemonSet that exists.
    needs: Option<Needs>,
}

pub async fn read(
    http: &Http,
    request: &SurveyRequest,
    cluster_nodes: usize,
    known: &mut KnownWorkloads,
    volumes: Arc<Volumes>,
) -> Result<Survey, ApiError> {
    let (time, KnownWorkloads { replica_sets, specs }) = (now(), known);
    let mut pods = list_pods(http, request, cluster_nodes).await?;
    if !request.follows_workloads {
        return Ok(Survey { volumes, ..Survey::of(request, pods, time) });
    }
    let is_in_pool = |pod: &Pod| request.nodes.contains(&pod.node);
    replica_sets.resolve(http, &mut pods, is_in_pool).await?;
    // A ReplicaSet is named after its controller, which spares reading those of all other workloads.
    let in_pool = pods.iter().filter(|pod| is_in_pool(pod)).filter_map(|pod| pod.workload.as_ref());
    let wanted: BTreeSet<_> = in_pool.chain(&request.workloads).map(WorkloadRef::key).collect();
    let may_be_wanted = |pod: &Pod| {
        let stem = pod.owner.as_ref().and_then(|owner| owner.key.name.rsplit_once('-'));
        stem.is_some_and(|(name, _)| wanted.contains(&crate::api::object::Key::new(&pod.key.namespace, name)))
    };
    replica_sets.resolve(http, &mut pods, may_be_wanted).await?;

    let is_slow = |pod: &&mut Arc<Pod>| {
        let is_creating = ["ContainerCreating", "PodInitializing"].contains(&pod.why_not_ready.as_str());
        let is_wanted = pod.workload.as_ref().is_some_and(|id| wanted.contains(&id.key()));
        is_creating && is_wanted && pod.deleted.is_none() && pod.bound.is_some_and(|bound| time >= bound + SLOW_PULL)
    };
    let mut slow: Vec<_> = pods.iter_mut().filter(is_slow).collect();
    let ids: Vec<_> = slow.iter().map(|pod| (pod.key.namespace.clone(), pod.uid.clone())).collect();
    let pulling = read::all(ids, |(namespace, uid)| async move { is_pulling(http, &namespace, &uid).await }).await?;
    slow.iter_mut().zip(pulling).for_each(|(pod, is_pulling)| Arc::make_mut(pod).is_pulling = is_pulling);

    let mut survey = Survey { volumes, ..Survey::of(request, pods, time) };
    let readable = survey.by_workload.keys().filter(|id| id.is_daemon_set() || request.workloads.contains(id));
    let readable: Vec<_> = readable.filter(|id| workloads::kind_of(id).is_some()).cloned().collect();
    // A workload that has as many pods as it had replicas has not been scaled.
    let is_unscaled = |id: &WorkloadRef, spec: &KnownSpec| {
        !survey.by_workload.contains_key(id) || survey.pods_of(id).count() == spec.replicas
    };
    specs.retain(|id, spec| match id.is_daemon_set() {
        true => time < spec.read_at + NEEDS_LAST,
        false => time < spec.read_at + REPLICAS_LAST && is_unscaled(id, spec),
    });
    let read_spec = |id: WorkloadRef| async move {
        let spec = workloads::spec(http, &id).await?;
        let needs = spec.as_ref().filter(|_| id.is_daemon_set()).map(workloads::Spec::needs);
        Ok((id, KnownSpec { read_at: time, replicas: spec.map_or(0, |spec| spec.replicas), needs }))
    };
    let unknown: Vec<_> = readable.iter().filter(|id| !specs.contains_key(id)).cloned().collect();
    specs.extend(read::all(unknown, read_spec).await?);
    for (id, spec) in readable.into_iter().filter_map(|id| Some((id.clone(), specs.get(&id)?))) {
        match id.is_daemon_set() {
            true => survey.daemon_sets.extend(spec.needs.clone().map(|needs| (id, needs))),
            false => _ = survey.replicas.insert(id, spec.replicas),
        }
    }
    Ok(survey)
}

/// The pods on the request's Nodes and, if workloads are followed, in their namespaces. There may be others too.
async fn list_pods(http: &Http, request: &SurveyRequest, cluster_nodes: usize) -> Result<Vec<Arc<Pod>>, ApiError> {
    let list = |namespace: String, fields: String| async move {
        pods::list(http, &namespace, ("fieldSelector", &fields)).await
    };
    if !request.nodes.is_empty() && request.nodes.len() * LARGE_POOL_IS_ONE_IN >= cluster_nodes {
        return list(String::new(), String::new()).await;
    }
    let on_node = |node: String| list(String::new(), format!("spec.nodeName={node}"));
    let mut pods = read::all(request.nodes.clone(), on_node).await?.concat();
    let followed = pods.iter().filter(|pod| pod.is_followed && request.follows_workloads).map(|pod| &pod.key.namespace);
    let moving = request.workloads.iter().filter(|id| !id.is_daemon_set()).map(|id| &id.namespace);
    let namespaces: BTreeSet<_> = followed.chain(moving).cloned().collect();
    pods.retain(|pod| !namespaces.contains(&pod.key.namespace));
    let in_namespace = |namespace| list(namespace, String::new());
    pods.extend(read::all(namespaces, in_namespace).await?.into_iter().flatten());
    Ok(pods)
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Event {
    #[serde(default)]
    reason: String,
    last_timestamp: Option<String>,
}

/// Only its Events tell a pod that is getting an image from one that cannot get a network or a volume.
async fn is_pulling(http: &Http, namespace: &str, uid: &str) -> Result<bool, ApiError> {
    let events = read::list(http, EVENT, namespace, &format!("involvedObject.uid={uid}"), |event: Event| event).await?;
    let latest = events.into_iter().max_by_key(|it| (it.last_timestamp.clone(), it.reason == "Pulling"));
    Ok(latest.is_some_and(|event| event.reason == "Pulling"))
}
