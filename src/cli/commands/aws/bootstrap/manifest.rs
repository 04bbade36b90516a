//! The MachineDeployment that bootstrap prints.

use serde_json::{Value, json};

use crate::{
    api::{names, version::KubeVersion},
    aws::bootstrap::{Found, Names, Tier},
};

pub fn deployment(names: &Names, found: &Found, instance_type: &str, kubelet: &KubeVersion) -> Value {
    let subnets = found.worker_subnets();
    let mut cloud = json!({
        "region": names.region,
        "vpcId": found.vpc.as_ref().map(|vpc| &vpc.id),
        "subnetIds": subnets.iter().map(|subnet| &subnet.id).collect::<Vec<_>>(),
        "securityGroupIDs": [found.group(Tier::Workers).map(|group| &group.id)],
        "instanceProfile": names.role(),
        "instanceType": instance_type,
        "tags": { names.cluster_tag(): "owned" },
    });
    if found.key.is_some() {
        cloud["keyName"] = names.base().into();
    }
    let labels = json!({"pool": "workers"});
    json!({
        "apiVersion": names::API_VERSION,
        "kind": "MachineDeployment",
        "metadata": {"name": "workers", "namespace": names::SYSTEM_NAMESPACE},
        "spec": {
            "replicas": 2,
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": {
                "providerSpec": {"value": {"cloudProvider": "aws", "cloudProviderSpec": cloud, "operatingSystem": "ubuntu"}},
                "versions": {"kubelet": kubelet.to_string()},
            }},
        },
    })
}
