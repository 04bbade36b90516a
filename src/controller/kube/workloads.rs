//! Reads the workloads that own pods, and restarts Deployments.

use http::Method;
use k8s_openapi::{
    api::apps::v1::DeploymentStrategy,
    apimachinery::pkg::{apis::meta::v1::LabelSelector, util::intstr::IntOrString},
};
use kube::core::Selector;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::json;

use super::{
    http::{ApiError, Http, path},
    pods, read,
};
use crate::{
    api::{
        builtin::{DEPLOYMENT, POD, REPLICA_SET, STATEFUL_SET},
        names::annotation,
        object::{Key, Kind, Meta, StringMap, Wire},
        status::WorkloadRef,
    },
    plan::machine::{pods::PodOwner, requests::Workload},
};

/// The fields that Deployments, ReplicaSets and StatefulSets share, and a Deployment's strategy.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    replicas: usize,
    selector: LabelSelector,
    template: Template,
    strategy: Option<DeploymentStrategy>,
    paused: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Template {
    metadata: TemplateMetadata,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct TemplateMetadata {
    annotations: StringMap,
}

impl Spec {
    fn can_surge(&self) -> bool {
        let max_surge = self.strategy.as_ref().and_then(|it| it.rolling_update.as_ref()?.max_surge.as_ref());
        let is_zero = |amount: &IntOrString| [IntOrString::Int(0), IntOrString::String("0%".into())].contains(amount);
        !self.paused && max_surge.is_some_and(|amount| !is_zero(amount))
    }
}

fn kind_named(name: &str) -> Option<Kind> {
    [DEPLOYMENT, REPLICA_SET, STATEFUL_SET].into_iter().find(|kind| kind.name == name)
}

/// The Deployment of a ReplicaSet that has one, and otherwise the owner itself. `None` if the owner is gone.
pub async fn of_owner(http: &Http, owner: &PodOwner) -> Result<Option<WorkloadRef>, ApiError> {
    let named = |kind: &str, name: &str| WorkloadRef {
        kind: kind.to_owned(),
        namespace: owner.key.namespace.clone(),
        name: name.to_owned(),
    };
    if owner.kind != REPLICA_SET.name {
        return Ok(Some(named(&owner.kind, &owner.key.name)));
    }
    let set = http.find::<Wire<IgnoredAny, IgnoredAny>>(REPLICA_SET, &owner.key).await?;
    Ok(set.map(|set| match Meta::from(set.metadata).controller() {
        Some(parent) if parent.kind == DEPLOYMENT.name && parent.api_version == DEPLOYMENT.api_version => {
            named(&parent.kind, &parent.name)
        }
        _ => named(&owner.kind, &owner.key.name),
    }))
}

/// `None` if it is gone or going. The pods are counted here, because a workload's status lags behind an eviction.
pub async fn read(http: &Http, id: &WorkloadRef) -> Result<Option<Workload>, ApiError> {
    let Some(kind) = kind_named(&id.kind) else { return Ok(None) };
    let found = http.find::<Wire<Spec, IgnoredAny>>(kind, &Key::new(&id.namespace, &id.name)).await?;
    let Some(Wire { spec, .. }) = found.filter(|it| it.metadata.deletion_timestamp.is_none()) else { return Ok(None) };
    let Ok(selector) = Selector::try_from(spec.selector.clone()) else { return Ok(None) };
    let mut pods =
        read::list_by(http, POD, &id.namespace, ("labelSelector", &selector.to_string()), pods::decode).await?;
    // A Job's pods, for instance, may have the same labels.
    pods.retain(|pod| pod.is_owned_by(&[if kind.name == DEPLOYMENT.name { REPLICA_SET.name } else { kind.name }]));
    let can_surge = spec.can_surge();
    let restarted_for = spec.template.metadata.annotations.get(annotation::RESTARTED_FOR).cloned();
    Ok(Some(Workload { id: id.clone(), replicas: spec.replicas, pods, can_surge, restarted_for }))
}

pub async fn restart(http: &Http, deployment: &Key, why: &str) -> Result<(), ApiError> {
    let patch = json!({"spec": {"template": {"metadata": {"annotations": {annotation::RESTARTED_FOR: why}}}}});
    http.write::<IgnoredAny>(Method::PATCH, DEPLOYMENT, &path(DEPLOYMENT, deployment), &patch).await.map(drop)
}
