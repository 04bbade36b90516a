//! The annotations that tell cluster-autoscaler what a node of an empty pool would be like.

use std::sync::Arc;

use super::{
    allocatable::Allocatable,
    machine::node_metadata::own_labels,
    write::{self, Write},
};
use crate::api::{
    cluster_network::ClusterNetwork,
    deployment::MachineDeployment,
    host::{Architecture, Taint},
    kubelet_settings::KubeletSettings,
    names::{annotation, label},
    node_spec::NodeSpec,
    object::StringMap,
    reason::Reason,
    status::Cause,
};
use crate::userdata::kubelet_config::{self, InstanceSize};

/// What EC2 says about one of a pool's instance types, and about its place.
#[derive(Clone, Debug, PartialEq)]
pub struct Shape {
    pub instance_type: String,
    pub architecture: Architecture,
    pub size: InstanceSize,
    pub memory_mib: i64,
    pub nvidia_gpus: i32,
    pub region: String,
    /// `None` if the pool spans zones, or if its subnet is yet to be chosen.
    pub zone: Option<String>,
    /// The size of all its NVMe instance store volumes, in gigabytes.
    pub nvme_store_gb: i64,
}

pub fn is_wanted(deployment: &MachineDeployment) -> bool {
    deployment.spec.policy.is_autoscaled && deployment.spec.problems.0.is_empty() && deployment.meta.deleted.is_none()
}

/// The autoscaler takes all the nodes of a pool to be alike, but drover chooses the zone of each new one.
pub fn zone_warning(deployment: &MachineDeployment) -> Option<Cause> {
    // Only EC2 knows the subnets' zones, and the annotation has a zone if they all share it.
    let labels = deployment.meta.annotation(&format!("{}labels", annotation::CAPACITY_PREFIX))?;
    let has_one_zone = labels.split(',').any(|pair| pair.split('=').next() == Some(label::ZONE[0]));
    let has_subnets = deployment.spec.template.spec.provider.instance.may_span_zones();
    let message = "the pool spans zones, so for a pod that needs one zone the autoscaler may add no node, or nodes in \
                   the wrong zones; use one pool for each zone";
    (is_wanted(deployment) && has_subnets && !has_one_zone).then(|| Cause::new(Reason::AutoscaledAcrossZones, message))
}

fn labels(pool: &str, spec: &NodeSpec, shape: &Shape) -> String {
    let mut labels = spec.labels.clone();
    let known = [
        ("kubernetes.io/arch", Some(shape.architecture.go_name())),
        (label::INSTANCE_TYPE[0], Some(shape.instance_type.as_str())),
        (label::REGION, Some(shape.region.as_str())),
        (label::ZONE[0], shape.zone.as_deref()),
        (label::ZONE[1], shape.zone.as_deref()),
    ];
    labels.extend(known.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?.to_owned()))));
    // The first nodes of a pool are its on-demand base.
    let is_spot = spec.provider.instance.spot.is_some() && spec.provider.instance.on_demand_base == 0;
    for (key, value) in own_labels(spec.provider.system, Some(pool), is_spot) {
        labels.entry(key).or_insert(value);
    }
    labels.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(",")
}

fn capacity(deployment: &MachineDeployment, shape: &Shape, network: &ClusterNetwork) -> StringMap {
    let template = &deployment.spec.template;
    // A start-up taint is gone by the time that pods are scheduled, so it must not keep the autoscaler from adding a
    // node.
    let taints = template.spec.taints.iter().filter(|taint| !deployment.spec.policy.is_startup_taint(&taint.key));
    let taints: Vec<_> = taints.map(Taint::to_string).collect();
    let mut annotations = deployment.meta.annotations.clone();
    annotations.extend(template.annotations.clone());
    let settings = KubeletSettings::read(&annotations).unwrap_or_default();
    let provider = &template.spec.provider;
    let mut node_labels = own_labels(provider.system, Some(deployment.meta.name()), provider.instance.spot.is_some());
    node_labels.extend(template.spec.labels.clone());
    let config =
        kubelet_config::of_pool(&settings, &provider.system_spec, shape.size, network.vpc_cni_on(&node_labels));
    // The autoscaler offers pods all of what it calls capacity.
    let allocatable = Allocatable::of(shape, provider, &config);
    let has_gpus = shape.nvidia_gpus > 0;
    let values = [
        ("cpu", Some(format!("{}m", allocatable.millicores))),
        ("memory", Some(format!("{}Mi", allocatable.memory_mib))),
        ("ephemeral-disk", Some(format!("{}Mi", allocatable.disk_mib))),
        ("maxPods", config.get("maxPods").map(ToString::to_string)),
        ("gpu-type", has_gpus.then(|| "nvidia.com/gpu".to_owned())),
        ("gpu-count", has_gpus.then(|| shape.nvidia_gpus.to_string())),
        ("labels", Some(labels(deployment.meta.name(), &template.spec, shape))),
        ("taints", (!taints.is_empty()).then(|| taints.join(","))),
    ];
    values.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))).collect()
}

/// Sets the annotations that are absent or still as drover last set them. The others are the admin's.
pub fn fill(deployment: &Arc<MachineDeployment>, shape: &Shape, network: &ClusterNetwork) -> Option<Write> {
    let mut filled = capacity(deployment, shape, network);
    write::edit(deployment, |deployment| {
        let meta = &mut deployment.meta;
        let key = |name: &str| format!("{}{name}", annotation::CAPACITY_PREFIX);
        let former = meta.annotation(annotation::FILLED_CAPACITY).and_then(|text| serde_json::from_str(text).ok());
        let former: StringMap = former.unwrap_or_default();
        for (name, value) in former {
            if meta.annotations.get(&key(&name)) == Some(&value) {
                meta.annotations.remove(&key(&name));
            }
        }
        filled.retain(|name, _| !meta.annotations.contains_key(&key(name)));
        meta.annotations.extend(filled.iter().map(|(name, value)| (key(name), value.clone())));
        meta.annotate(annotation::FILLED_CAPACITY, serde_json::json!(filled));
    })
}
