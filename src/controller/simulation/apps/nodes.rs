//! Nodes as the scheduler sees them, and what their kubelets report.

use serde_json::{Value, json};

use super::{UNFIT_IMAGE, UNFIT_VERSION};
use crate::{
    api::time::{Time, seconds},
    process::now,
    simulation::{
        api_server::Resource,
        clusters::generator::{Fault, GPU, HOSTNAME, NODE_MILLICORES, POOLS, ZONE},
        object::KubeObject,
        world::World,
    },
};

const GPUS_PER_NODE: u64 = 8;

#[derive(Clone, Debug)]
pub struct Host {
    pub pool: Option<usize>,
    pub zone: String,
    /// Whether it has the bad template.
    pub is_unfit: bool,
    pub has_label: bool,
    pub gpus: u64,
    pub is_ready: bool,
    pub is_cordoned: bool,
    /// The effects of its taints.
    pub refuses_pods: bool,
    pub evicts_pods: bool,
    pub is_avoided: bool,
    /// Since when it has had the condition of [`Fault::Condition`].
    pub faulty_since: Option<Time>,
}

impl World {
    /// What the instance's kubelet registers its Node with, besides its name.
    pub fn node_details(&self, instance: &str) -> Value {
        let machine = self.api.all(Resource::Machine).find(|machine| machine.instance_id() == Some(instance));
        let current = machine.map_or(&Value::Null, |machine| &machine["spec"]);
        let spec = self.kubelets[instance].launch_spec.as_ref().unwrap_or(current);
        let (described, version) = (&self.ec2.instances[instance].described, self.kubelets[instance].version.as_str());
        let has_gpus = version != UNFIT_VERSION || self.apps.fault != Some(Fault::Gpu);
        let mut labels = spec["metadata"]["labels"].clone();
        (labels[HOSTNAME], labels[ZONE]) = (described.private_dns_name.as_str().into(), described.zone.as_str().into());
        let gpus = GPUS_PER_NODE * u64::from(has_gpus);
        let allocatable = json!({"cpu": format!("{NODE_MILLICORES}m"), GPU: gpus.to_string()});
        json!({
            "metadata": {"labels": labels},
            "spec": {"taints": spec.items("/taints")},
            "status": {"allocatable": allocatable, "nodeInfo": {"kubeletVersion": format!("v{version}")}},
        })
    }

    pub(super) fn read_nodes(&mut self) {
        self.apps.hosts.clear();
        for node in self.api.list(Resource::Node) {
            let has_effect = |effect| node.items("/spec/taints").iter().any(|taint| taint["effect"] == effect);
            let id = node.instance_id().unwrap_or_default();
            let is_unfit = node.text("/status/nodeInfo/kubeletVersion").strip_prefix('v') == Some(UNFIT_VERSION)
                || self.ec2.instances.get(id).is_some_and(|it| it.described.image == UNFIT_IMAGE);
            let condition = match self.apps.fault {
                Some(Fault::Condition(kind, after)) if is_unfit => {
                    self.kubelets.get(id).map(|kubelet| (kind, kubelet.version_since + seconds(after)))
                }
                _ => None,
            };
            let condition = condition.filter(|(_, since)| now() >= *since);
            if let Some((kind, since)) = condition.filter(|(kind, _)| node.condition(kind).is_null()) {
                let conditions =
                    json!([node.condition("Ready"), {"type": kind, "status": "True", "lastTransitionTime": since}]);
                self.api
                    .patch(Resource::Node, &node.key(), "status", &json!({"status": {"conditions": conditions}}))
                    .unwrap();
            }
            let host = Host {
                pool: POOLS.iter().position(|pool| node.label("role") == Some(pool)),
                zone: node.label(ZONE).unwrap_or_default().to_owned(),
                is_unfit,
                has_label: node.label("tier") == Some("0"),
                gpus: node["status"]["allocatable"][GPU].as_str().map_or(0, |count| count.parse().unwrap()),
                is_ready: node.is_ready(),
                is_cordoned: node["spec"]["unschedulable"] == true,
                refuses_pods: has_effect("NoExecute")
                    || condition.is_some_and(|(kind, _)| kind == "NetworkUnavailable"),
                evicts_pods: has_effect("NoExecute"),
                is_avoided: has_effect("PreferNoSchedule"),
                faulty_since: condition.map(|(_, since)| since),
            };
            self.apps.hosts.insert(node.name().to_owned(), host);
        }
    }

    pub(super) fn report_attached_volumes(&mut self) {
        if self.apps.volumes.is_empty() {
            return;
        }
        for node in self.api.list(Resource::Node) {
            let here = self.apps.all.iter().flat_map(|app| &app.pods).filter(|pod| pod.node() == Some(node.name()));
            let is_attached =
                here.filter_map(|pod| self.apps.volumes.get(pod.claim.as_ref()?)).any(|(key, _)| *key == ZONE);
            if is_attached == node.items("/status/volumesAttached").is_empty() {
                let volumes = is_attached.then(|| json!([{"name": "volume"}]));
                self.api
                    .patch(Resource::Node, &node.key(), "status", &json!({"status": {"volumesAttached": volumes}}))
                    .unwrap();
            }
        }
    }
}
