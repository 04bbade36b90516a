//! The manifests of the test pool and its pod.

use serde_json::{Value, json};

use crate::{
    api::{
        deployment::MachineDeployment,
        host::Taint,
        names::{API_VERSION, annotation, is_kubelet_setting, label},
        object::Object,
    },
    commands::json::slot,
};

pub const NAME: &str = "drover-selftest";
/// What the pod writes to its log.
pub const GREETING: &str = "drover-selftest is running";

fn taints(deployment: &MachineDeployment) -> Vec<Taint> {
    let (key, value, effect) = (label::SELFTEST.to_owned(), "true".to_owned(), "NoSchedule".to_owned());
    let mut taints = deployment.spec.template.spec.taints.clone();
    taints.push(Taint { key, value, effect, time_added: None });
    taints
}

/// A pool of one node from the template of `source`, with none of the policies that would hold its rollout back.
pub fn pool(source: &Value, deployment: &MachineDeployment) -> Value {
    let labels = json!({label::SELFTEST: "true"});
    let mut annotations = deployment.meta.annotations.clone();
    let affects_nodes = |key: &str| [annotation::ALLOW_NEWER_KUBELET, annotation::STARTUP_TAINTS].contains(&key);
    annotations.retain(|key, _| is_kubelet_setting(key) || affects_nodes(key));
    // A pod that will not stop must not keep the instances running, and no load balancer sends them traffic.
    annotations.insert(annotation::DRAIN_TIMEOUT.to_owned(), "2m".to_owned());
    annotations.insert(annotation::TERMINATION_DELAY.to_owned(), "0s".to_owned());

    let mut template = json!({"metadata": {"labels": labels}, "spec": source["spec"]["template"]["spec"]});
    let mut machine_annotations = deployment.spec.template.annotations.clone();
    machine_annotations.retain(|key, _| is_kubelet_setting(key));
    template["metadata"]["annotations"] = json!(machine_annotations);
    for key in [label::SELFTEST, label::EXCLUDE_FROM_LOAD_BALANCERS] {
        *slot(&mut template, &["spec", "metadata", "labels", key]) = "true".into();
    }
    *slot(&mut template, &["spec", "taints"]) = json!(taints(deployment));
    json!({
        "apiVersion": API_VERSION,
        "kind": MachineDeployment::KIND.name,
        "metadata": {"namespace": deployment.meta.key.namespace, "name": NAME, "labels": labels, "annotations": annotations},
        "spec": {"replicas": 1, "selector": {"matchLabels": labels}, "template": template},
    })
}

/// It meets the `restricted` Pod Security Standard, so that any namespace admits it.
pub fn pod(deployment: &MachineDeployment, image: &str) -> Value {
    let labels = json!({label::SELFTEST: "true"});
    let tolerate = |taint: &Taint| json!({"key": taint.key, "operator": "Exists"});
    let resources = json!({"cpu": "50m", "memory": "32Mi"});
    let container = json!({
        "name": "selftest",
        "image": image,
        "command": ["sh", "-c", format!("trap exit TERM; echo {GREETING}; sleep 3600 & wait")],
        "resources": {"requests": resources, "limits": resources},
        "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
    });
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"namespace": deployment.meta.key.namespace, "name": NAME, "labels": labels},
        "spec": {
            "containers": [container],
            "nodeSelector": labels,
            "tolerations": taints(deployment).iter().map(tolerate).collect::<Vec<_>>(),
            "automountServiceAccountToken": false,
            "securityContext": {"runAsNonRoot": true, "runAsUser": 65534, "seccompProfile": {"type": "RuntimeDefault"}},
        },
    })
}
