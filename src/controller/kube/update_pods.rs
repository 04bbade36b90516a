//! The pods that run an update on its node, and the Secret from which they take their script.
//!
//! A pod runs the node's own `nsenter` and Bash, so any image that the node can pull will do. The Node owns the Secret and
//! the Secret owns the pods, so nothing outlives the node.

use std::time::Duration;

use http::Method;
use k8s_openapi::api::core::v1::{ContainerStatus, Event, Pod, PodStatus};
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::{
    http::{ApiError, Http, path},
    read,
};
use crate::{
    api::{
        builtin::{EVENT, POD, SECRET},
        config_var::Sensitive,
        names::SYSTEM_NAMESPACE,
        object::{Key, Kind, Meta, Wire},
        system::OperatingSystem,
    },
    plan::machine::update::{Phase, PodState, UpdatePod},
    process::now,
    userdata::update::VARIABLE,
};

/// The Secret's annotation that names the pods' image.
const IMAGE: &str = "image";
const STARTS_WITHIN: Duration = Duration::from_secs(20);

fn secret_key(id: &str) -> Key {
    Key::new(SYSTEM_NAMESPACE, format!("drover-update-{id}"))
}

fn pod_key(pod: &UpdatePod) -> Key {
    let phase = if pod.phase == Phase::Stage { "stage" } else { "switch" };
    Key::new(SYSTEM_NAMESPACE, format!("drover-update-{}-{phase}", pod.id))
}

/// `None` if the pod does not exist.
pub async fn state(http: &Http, pod: &UpdatePod) -> Result<Option<PodState>, ApiError> {
    let key = pod_key(pod);
    let listed = read::list(http, POD, &key.namespace, &format!("metadata.name={}", key.name), |pod: Pod| pod).await?;
    let Some(Pod { metadata, status, .. }) = listed.into_iter().next() else { return Ok(None) };
    let (meta, status) = (Meta::from(metadata), status.unwrap_or_default());
    let has_started = containers_of(&status).any(|it| it.container_id.is_some());
    let state = state_of(status);
    match state {
        PodState::Rejected { .. } => delete(http, POD, &key).await?,
        PodState::Unfinished(None) if !has_started && now() >= meta.created + STARTS_WITHIN => {
            return Ok(Some(PodState::Unfinished(latest_warning(http, &meta).await?)));
        }
        _ => {}
    }
    Ok(Some(state))
}

/// Only its Events say why a pod gets no sandbox.
async fn latest_warning(http: &Http, pod: &Meta) -> Result<Option<String>, ApiError> {
    let selector = format!("involvedObject.uid={},type=Warning", pod.uid);
    let events =
        read::list(http, EVENT, &pod.key.namespace, &selector, |it: Event| (it.last_timestamp, it.message)).await?;
    Ok(events.into_iter().max().and_then(|(_, message)| message))
}

fn containers_of(status: &PodStatus) -> impl Iterator<Item = &ContainerStatus> {
    status.init_container_statuses.iter().chain(&status.container_statuses).flatten()
}

fn state_of(status: PodStatus) -> PodState {
    let containers = || containers_of(&status);
    // A container that was killed, as by a reboot, has no verdict. Its successor will have one.
    let error = |it: &ContainerStatus| {
        let run = [&it.state, &it.last_state].into_iter().find_map(|state| state.as_ref()?.terminated.clone())?;
        (1..=128)
            .contains(&run.exit_code)
            .then(|| PodState::Exited { code: run.exit_code, output: run.message.unwrap_or_default() })
    };
    let obstacle = |it: &ContainerStatus| {
        let waiting = it.state.as_ref()?.waiting.clone()?;
        let reason = waiting.reason.filter(|it| it.contains("Err") || it.contains("Image"))?;
        Some(format!("{reason}: {}", waiting.message.unwrap_or_default()))
    };
    // The kubelet reports the phase only after it has stopped the pod's sandbox, which takes a second or two.
    let exit_code = |it: &ContainerStatus| Some(it.state.as_ref()?.terminated.as_ref()?.exit_code);
    let has_succeeded = status.container_statuses.iter().flatten().any(|it| exit_code(it) == Some(0));
    match status.phase.as_deref() {
        _ if has_succeeded => PodState::Exited { code: 0, output: String::new() },
        Some("Failed") => PodState::Rejected {
            reason: status.reason.clone().unwrap_or_default(),
            message: status.message.clone().unwrap_or_default(),
        },
        _ => containers().find_map(error).unwrap_or_else(|| PodState::Unfinished(containers().find_map(obstacle))),
    }
}

pub async fn find_secret(http: &Http, id: &str) -> Result<Option<Meta>, ApiError> {
    Ok(http.find::<Wire<IgnoredAny, IgnoredAny>>(SECRET, &secret_key(id)).await?.map(|it| it.metadata.into()))
}

pub async fn create_secret(http: &Http, pod: &UpdatePod, script: &Sensitive, image: &str) -> Result<Meta, ApiError> {
    let mut secret = json!({"metadata": metadata(&secret_key(&pod.id), "Node", &pod.node.meta), "immutable": true});
    secret["metadata"]["annotations"] = json!({IMAGE: image});
    secret["stringData"] = json!({"script": script.expose()});
    Ok(create::<Wire<IgnoredAny, IgnoredAny>>(http, SECRET, &secret).await?.metadata.into())
}

pub async fn create_pod(http: &Http, pod: &UpdatePod, secret: &Meta) -> Result<(), ApiError> {
    let is_arm = pod.node.meta.labels.get("kubernetes.io/arch").is_some_and(|arch| arch == "arm64");
    let is_debian = matches!(pod.wanted.spec.provider.system, Some(OperatingSystem::Debian | OperatingSystem::Ubuntu));
    // These hold `nsenter` and its libraries.
    let folders = if is_arm && is_debian { &["usr", "lib"][..] } else { &["usr", "lib", "lib64"] };
    let mounts = folders.iter().map(|name| json!({"name": name, "mountPath": format!("/{name}"), "readOnly": true}));
    let volumes = folders.iter().map(|name| json!({"name": name, "hostPath": {"path": format!("/{name}")}}));
    let container = |phase: &str| {
        let run = format!(r#"eval "$(base64 -d <<<"${VARIABLE}" | gzip -d)""#);
        let is_drained = matches!(pod.phase, Phase::Switch { is_drained: true }).to_string();
        json!({
            "name": phase,
            "image": secret.annotation(IMAGE),
            "imagePullPolicy": "IfNotPresent",
            "command": ["/usr/bin/nsenter", "--target=1", "--mount", "--uts", "--ipc", "/bin/bash", "-c", run, "bash"],
            "args": [phase, is_drained],
            "env": [
                {"name": "PATH", "value": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"},
                {"name": VARIABLE, "valueFrom": {"secretKeyRef": {"name": secret.name(), "key": "script"}}},
            ],
            "securityContext": {"privileged": true, "runAsUser": 0, "runAsGroup": 0},
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": mounts.clone().collect::<Vec<_>>(),
        })
    };
    // The second container can start only under the new kubelet and runtime, which is how the node tests them.
    let (first, last) = match pod.phase {
        Phase::Stage => (None, container("stage")),
        Phase::Switch { .. } => (Some(container("switch")), container("confirm")),
    };
    let spec = json!({
        "nodeName": pod.node.meta.name(),
        "initContainers": Vec::from_iter(first),
        "containers": [last],
        "volumes": volumes.collect::<Vec<_>>(),
        "restartPolicy": "OnFailure",
        "hostPID": true,
        "hostNetwork": true,
        "dnsPolicy": "Default",
        "automountServiceAccountToken": false,
        "enableServiceLinks": false,
        "terminationGracePeriodSeconds": 1,
        "tolerations": [{"operator": "Exists"}],
    });
    let pod = json!({"metadata": metadata(&pod_key(pod), "Secret", secret), "spec": spec});
    create::<IgnoredAny>(http, POD, &pod).await.map(drop)
}

pub async fn delete_update(http: &Http, id: &str) -> Result<(), ApiError> {
    delete(http, SECRET, &secret_key(id)).await
}

fn metadata(key: &Key, owner_kind: &str, owner: &Meta) -> Value {
    json!({
        "namespace": key.namespace,
        "name": key.name,
        "labels": {"app.kubernetes.io/name": "drover-update"},
        "ownerReferences": [{"apiVersion": "v1", "kind": owner_kind, "name": owner.name(), "uid": owner.uid}],
    })
}

async fn create<T: serde::de::DeserializeOwned>(http: &Http, kind: Kind, object: &Value) -> Result<T, ApiError> {
    http.write(Method::POST, kind, &path(kind, &Key::new(SYSTEM_NAMESPACE, "")), object).await
}

async fn delete(http: &Http, kind: Kind, key: &Key) -> Result<(), ApiError> {
    let options = json!({"propagationPolicy": "Background"});
    match http.write::<IgnoredAny>(Method::DELETE, kind, &path(kind, key), &options).await {
        Err(error) if error.code() != Some(404) => Err(error),
        _ => Ok(()),
    }
}
