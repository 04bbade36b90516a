//! Reads the workloads that own pods, and restarts Deployments.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use http::Method;
use k8s_openapi::{
    api::apps::v1::DeploymentStrategy,
    apimachinery::pkg::{apis::meta::v1::LabelSelector, util::intstr::IntOrString},
};
use kube::core::Selector;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Value, json};

use super::{
    http::{ApiError, Http, path},
    pods, read,
};
use crate::{
    api::{
        builtin::{DAEMON_SET, DEPLOYMENT, REPLICA_SET, STATEFUL_SET},
        names::annotation,
        object::{Key, Kind, Meta, Wire},
        status::WorkloadRef,
    },
    plan::{
        machine::requests::Deployment,
        pods::{Pod, PodOwner, needs::Needs},
    },
};

/// The annotations of a pod template that only restart its pods.
const RESTART_ANNOTATIONS: [&str; 2] = ["kubectl.kubernetes.io/restartedAt", annotation::RESTARTED_FOR];

/// The fields that the controllers of `apps/v1` share, and a Deployment's strategy.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Spec {
    pub replicas: usize,
    selector: LabelSelector,
    template: Value,
    strategy: Option<DeploymentStrategy>,
    paused: bool,
}

impl Spec {
    /// For one replica, a percentage of `maxUnavailable` rounds down to zero.
    fn can_surge(&self) -> bool {
        let Some(update) = self.strategy.as_ref().and_then(|it| it.rolling_update.as_ref()) else { return false };
        let number = |amount: &Option<IntOrString>| match amount {
            Some(IntOrString::Int(count)) => i64::from(*count) * 100,
            Some(IntOrString::String(percent)) => percent.trim_end_matches('%').parse().unwrap_or(0),
            None => 25,
        };
        !self.paused && number(&update.max_surge) > 0 && number(&update.max_unavailable) < 100
    }

    /// It is the same for a Deployment and its latest ReplicaSet, and after a restart.
    fn revision(&self) -> String {
        let metadata = &self.template["metadata"];
        let entries = |field: &str, ignored: &[&str]| {
            let entries = metadata[field].as_object().into_iter().flatten();
            entries
                .filter(|(key, _)| !ignored.contains(&key.as_str()))
                .map(|(key, value)| (key.clone(), value.clone()))
                .collect::<BTreeMap<_, _>>()
        };
        let meaning = json!([
            entries("labels", &["pod-template-hash"]),
            entries("annotations", &RESTART_ANNOTATIONS),
            self.template["spec"]
        ]);
        pods::digest(&meaning.to_string())
    }

    pub fn needs(&self) -> Needs {
        pods::PodSpec::deserialize(&self.template["spec"]).unwrap_or_default().needs()
    }
}

/// `None` if it is gone or going, or of a kind that drover may not read.
pub async fn spec(http: &Http, id: &WorkloadRef) -> Result<Option<Spec>, ApiError> {
    let Some(kind) = kind_of(id) else { return Ok(None) };
    let found = http.find::<Wire<Spec, IgnoredAny>>(kind, &id.key()).await?;
    Ok(found.filter(|it| it.metadata.deletion_timestamp.is_none()).map(|it| it.spec))
}

pub fn kind_of(id: &WorkloadRef) -> Option<Kind> {
    [DEPLOYMENT, REPLICA_SET, STATEFUL_SET, DAEMON_SET].into_iter().find(|kind| kind.name == id.kind)
}

/// The workload and the revision of each ReplicaSet that has been read, by its UID. Neither changes.
#[derive(Clone, Default)]
pub struct ReplicaSets(BTreeMap<String, (WorkloadRef, String)>);

impl ReplicaSets {
    /// Gives the pods of ReplicaSets their workloads and revisions, if `is_wanted` holds for one pod of the set.
    pub async fn resolve(
        &mut self,
        http: &Http,
        pods: &mut [Arc<Pod>],
        is_wanted: impl Fn(&Pod) -> bool,
    ) -> Result<(), ApiError> {
        let wanted = pods.iter().filter(|pod| pod.is_owned_by(&[REPLICA_SET.name]) && is_wanted(pod));
        let unread: BTreeSet<_> =
            wanted.filter_map(|pod| pod.owner.clone()).filter(|it| !self.0.contains_key(&it.uid)).collect();
        let read = |owner: PodOwner| async move {
            let set = http.find::<Wire<Spec, IgnoredAny>>(REPLICA_SET, &owner.key).await?;
            Ok(set.map(|set| {
                let meta = Meta::from(set.metadata);
                let parent = meta.controller().map(|parent| pods::workload(parent, &owner.key.namespace));
                let Key { namespace, name } = owner.key;
                let itself = WorkloadRef { kind: REPLICA_SET.name.to_owned(), namespace, name };
                (owner.uid, (parent.unwrap_or(itself), set.spec.revision()))
            }))
        };
        self.0.extend(read::all(unread, read).await?.into_iter().flatten());
        for pod in pods {
            if let Some((workload, revision)) = pod.owner.as_ref().and_then(|owner| self.0.get(&owner.uid)) {
                let pod = Arc::make_mut(pod);
                (pod.workload, pod.revision) = (Some(workload.clone()), revision.clone());
            }
        }
        Ok(())
    }
}

/// The Deployment of a ReplicaSet. Its pods are counted here, because its status lags behind an eviction.
pub async fn deployment_of(http: &Http, owner: PodOwner) -> Result<Option<Deployment>, ApiError> {
    let (mut sets, mut sample) = (ReplicaSets::default(), [Arc::new(Pod { owner: Some(owner), ..Pod::default() })]);
    sets.resolve(http, &mut sample, |_| true).await?;
    let Some(id) = sample[0].workload.clone() else { return Ok(None) };
    let Some(spec) = spec(http, &id).await?.filter(|_| id.kind == DEPLOYMENT.name) else { return Ok(None) };
    let Ok(selector) = Selector::try_from(spec.selector.clone()) else { return Ok(None) };
    let mut pods = pods::list(http, &id.namespace, ("labelSelector", &selector.to_string())).await?;
    // The pods of other workloads may have the same labels.
    sets.resolve(http, &mut pods, |_| true).await?;
    pods.retain(|pod| pod.workload.as_ref() == Some(&id) && !pod.is_finished);
    let restarted_for = spec.template["metadata"]["annotations"][annotation::RESTARTED_FOR].as_str().map(str::to_owned);
    let (revision, can_surge) = (spec.revision(), spec.can_surge());
    Ok(Some(Deployment { key: id.key(), revision, replicas: spec.replicas, pods, can_surge, restarted_for }))
}

pub async fn restart(http: &Http, deployment: &Key, why: &str) -> Result<(), ApiError> {
    let patch = json!({"spec": {"template": {"metadata": {"annotations": {annotation::RESTARTED_FOR: why}}}}});
    http.write::<IgnoredAny>(Method::PATCH, DEPLOYMENT, &path(DEPLOYMENT, deployment), &patch).await.map(drop)
}
