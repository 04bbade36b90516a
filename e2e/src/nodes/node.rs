//! The Node that a light node registers.

use anyhow::Result;
use serde_json::{Value, json};

use super::userdata::{Registration, UserData};
use crate::aws::Instance;
use crate::cluster::Object;

pub const UNINITIALIZED: &str = "node.cloudprovider.kubernetes.io/uninitialized";

pub(super) fn now() -> String {
    format!("{:.0}", jiff::Timestamp::now())
}

fn condition(kind: &str, status: &str, reason: &str) -> Value {
    json!({"type": kind, "status": status, "reason": reason, "lastHeartbeatTime": now(), "lastTransitionTime": now()})
}

pub(super) fn readiness(ready: bool) -> Value {
    if ready { condition("Ready", "True", "KubeletReady") } else { condition("Ready", "False", "KubeletNotReady") }
}

pub(super) fn document(instance: &Instance, user_data: &UserData, ready: bool) -> Result<Value> {
    let name = &instance.private_dns_name;
    let Registration { cloud_provider, max_pods, mut taints, more } = user_data.registration()?;
    if cloud_provider == "external" {
        taints.push(json!({"key": UNINITIALIZED, "value": "true", "effect": "NoSchedule"}));
    }
    let architecture = if instance.details["architecture"] == "arm64" { "arm64" } else { "amd64" };
    let mut labels =
        json!({"kubernetes.io/hostname": name, "kubernetes.io/os": "linux", "kubernetes.io/arch": architecture});
    // Only a cloud provider knows these.
    if cloud_provider != "none" {
        labels["node.kubernetes.io/instance-type"] = instance.details["instanceType"].clone();
        labels["topology.kubernetes.io/region"] = instance.region.as_str().into();
        labels["topology.kubernetes.io/zone"] = instance.zone.as_str().into();
    }
    let pods = max_pods.unwrap_or(110).to_string();
    let resources = json!({"cpu": "2", "memory": "4Gi", "pods": pods});
    let mut node = json!({
        "metadata": {"name": name, "labels": labels},
        "spec": {"providerID": instance.provider_id(), "taints": taints},
        "status": {
            "capacity": resources,
            "allocatable": resources,
            "addresses": [
                {"type": "InternalIP", "address": instance.private_address},
                {"type": "Hostname", "address": name},
            ],
            "nodeInfo": {
                "kubeletVersion": format!("v{}", user_data.kubelet_on(instance)?),
                "architecture": architecture,
                "operatingSystem": "linux",
                "osImage": "light node",
            },
            "conditions": [readiness(ready)],
        },
    });
    json_patch::merge(&mut node, &more);
    Ok(node)
}

/// Adds what a kubelet, a cloud controller and a CSI driver put on a Node that has run pods for a while.
pub(super) fn fill_out(node: &mut Value, instance: &Instance) {
    let labels = &node["metadata"]["labels"];
    let pressures = ["MemoryPressure", "DiskPressure", "PIDPressure"].map(|kind| {
        let mut pressure = condition(kind, "False", &format!("KubeletHasNo{kind}"));
        pressure["message"] = format!("the kubelet reports no {kind}").into();
        pressure
    });
    let conditions: Vec<_> = pressures.iter().chain(node.items("/status/conditions")).collect();
    let image = |n: u64| {
        let name = format!("{}.registry.example.com/platform/workload-{n}", instance.region);
        json!({"names": [format!("{name}@sha256:{n:064x}"), format!("{name}:v1.{n}.0")], "sizeBytes": 9_000_000 * n})
    };
    let resources = json!({"ephemeral-storage": "50620216Ki", "hugepages-1Gi": "0", "hugepages-2Mi": "0"});
    let handler = |name| json!({"name": name, "features": {"recursiveReadOnlyMounts": true, "userNamespaces": true}});
    let more = json!({
        "metadata": {
            "labels": {
                "beta.kubernetes.io/arch": labels["kubernetes.io/arch"],
                "beta.kubernetes.io/os": "linux",
                "beta.kubernetes.io/instance-type": instance.details["instanceType"],
                "failure-domain.beta.kubernetes.io/region": instance.region,
                "failure-domain.beta.kubernetes.io/zone": instance.zone,
                "topology.ebs.csi.aws.com/zone": instance.zone,
            },
            "annotations": {
                "alpha.kubernetes.io/provided-node-ip": instance.private_address,
                "csi.volume.kubernetes.io/nodeid": json!({"ebs.csi.aws.com": instance.id}).to_string(),
                "volumes.kubernetes.io/controller-managed-attach-detach": "true",
            },
        },
        "status": {
            "capacity": resources,
            "allocatable": resources,
            "conditions": conditions,
            "daemonEndpoints": {"kubeletEndpoint": {"Port": 10250}},
            "images": (1..=25).map(image).collect::<Value>(),
            "runtimeHandlers": [handler(""), handler("runc")],
            "nodeInfo": {
                "bootID": format!("{:0>36}", instance.id),
                "machineID": format!("{:0>32}", instance.id),
                "systemUUID": format!("{:0>36}", instance.id),
                "containerRuntimeVersion": "containerd://2.1.4",
                "kernelVersion": "6.14.0-1011-aws",
            },
        },
    });
    json_patch::merge(node, &more);
}
