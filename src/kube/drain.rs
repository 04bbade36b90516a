//! One round of a drain: list the Node's pods and evict those that must go.

use futures::{StreamExt, TryStreamExt, stream};
use http::Method;
use kube::core::Status;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::json;

use super::http::{ApiError, Http, path};
use crate::{
    api::{
        builtin::POD,
        names::{annotation, taint},
        node::Node,
        object::{Key, Meta, Wire},
        time::Time,
    },
    plan::machine::drain::{DrainReport, Pod, Treatment, treatment},
    process::now,
};

const PARALLEL_EVICTIONS: usize = 8;

#[derive(Deserialize)]
struct PodList {
    items: Vec<Wire<PodSpec, PodStatus>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct PodSpec {
    tolerations: Vec<Toleration>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Toleration {
    key: String,
    effect: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct PodStatus {
    phase: String,
}

pub(super) fn decode(wire: Wire<PodSpec, PodStatus>) -> Pod {
    let meta = Meta::from(wire.metadata);
    let tolerates = |it: &Toleration| {
        ["", taint::UNSCHEDULABLE].contains(&it.key.as_str()) && ["", "NoSchedule"].contains(&it.effect.as_str())
    };
    Pod {
        belongs_to_node: meta.annotations.contains_key(annotation::MIRROR_POD)
            || meta.controller().is_some_and(|it| it.kind == "DaemonSet"),
        is_finished: ["Succeeded", "Failed"].contains(&wire.status.phase.as_str()),
        tolerates_cordon: wire.spec.tolerations.iter().any(tolerates),
        created: meta.created,
        deleted: meta.deleted,
        key: meta.key,
        uid: meta.uid,
    }
}

pub async fn drain(http: &Http, node: &Node, began: Time) -> Result<DrainReport, ApiError> {
    let list: PodList =
        http.get(&format!("{}?fieldSelector=spec.nodeName%3D{}", path(POD, &Key::default()), node.meta.name())).await?;
    let mut report = DrainReport::default();
    let mut to_evict = Vec::new();
    for pod in list.items.into_iter().map(decode) {
        match treatment(&pod, &node.readiness, began, now()) {
            Treatment::Evict => to_evict.push(pod),
            Treatment::Await => report.terminating.push(pod.key),
            Treatment::Overdue => report.overdue.push(pod.key),
            Treatment::Ignore => {}
        }
    }
    let evictions = stream::iter(to_evict).map(|pod| evict(http, pod)).buffer_unordered(PARALLEL_EVICTIONS);
    for (pod, refusal) in evictions.try_collect::<Vec<_>>().await? {
        match refusal {
            Some(why) => report.refused.push((pod, why)),
            None => report.terminating.push(pod),
        }
    }
    Ok(report)
}

/// The pod, with the reason if its eviction was refused.
async fn evict(http: &Http, pod: Pod) -> Result<(Key, Option<String>), ApiError> {
    let eviction = json!({
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": pod.key,
        "deleteOptions": { "preconditions": { "uid": pod.uid } },
    });
    let refusal =
        match http.write::<IgnoredAny>(Method::POST, POD, &(path(POD, &pod.key) + "/eviction"), &eviction).await {
            Ok(_) => None,
            // The pod is gone, or was replaced under the same name. The next round of the drain sees which.
            Err(error) if error.is_conflict() => None,
            Err(ApiError::Refused(status)) => Some(explain(&status, &pod.key.namespace)),
            Err(error) => return Err(error),
        };
    Ok((pod.key, refusal))
}

fn explain(status: &Status, namespace: &str) -> String {
    let mut causes = status.details.iter().flat_map(|details| &details.causes);
    let budget = causes.find(|cause| cause.reason == "DisruptionBudget").map(|cause| cause.message.as_str());
    match budget.map(|message| message.strip_prefix("The disruption budget ").ok_or(message)) {
        Some(Ok(rest)) => format!("disruption budget {namespace}/{rest}"),
        Some(Err(message)) => message.to_owned(),
        None => status.message.clone(),
    }
}
