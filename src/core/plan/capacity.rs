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
    joining::Joining,
    kubelet_settings::KubeletSettings,
    names::{annotation, label},
    node_spec::NodeSpec,
    object::StringMap,
    reason::Reason,
    status::Cause,
};
use crate::userdata::{
    family::Accelerator,
    kubelet_config::{self, InstanceSize},
};

/// What EC2 says about an instance type.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Shape {
    pub instance_type: String,
    pub architecture: Architecture,
    pub size: InstanceSize,
    pub memory_mib: i64,
    pub nvidia_gpus: i32,
    pub is_current: bool,
    pub class: TypeClass,
    pub efa_interfaces: i32,
    /// The size of all its NVMe instance store volumes, in gigabytes.
    pub nvme_store_gb: i64,
}

impl Shape {
    pub fn accelerator(&self) -> Accelerator {
        match self.nvidia_gpus {
            1.. => Accelerator::Nvidia,
            _ if ["inf", "trn"].iter().any(|family| self.instance_type.starts_with(family)) => Accelerator::Neuron,
            _ => Accelerator::None,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum TypeClass {
    #[default]
    Ordinary,
    Burstable,
    Accelerated,
    Metal,
}

/// What a pool's next node may be.
#[derive(Clone, Debug, PartialEq)]
pub struct NextNode {
    /// The types among which the pool chooses freely, which leaves out its fallback types.
    pub shapes: Vec<Shape>,
    pub region: String,
    /// `None` if the pool spans zones, or if its subnet is yet to be chosen.
    pub zone: Option<String>,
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

fn labels(pool: &str, spec: &NodeSpec, next: &NextNode) -> String {
    let mut labels = spec.labels.clone();
    let known = [
        ("kubernetes.io/arch", next.shapes.first().map(|shape| shape.architecture.go_name())),
        (
            label::INSTANCE_TYPE[0],
            next.shapes.first().filter(|_| next.shapes.len() == 1).map(|it| it.instance_type.as_str()),
        ),
        (label::REGION, Some(next.region.as_str())),
        (label::ZONE[0], next.zone.as_deref()),
        (label::ZONE[1], next.zone.as_deref()),
    ];
    labels.extend(known.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?.to_owned()))));
    // The first nodes of a pool are its on-demand base.
    let is_spot = spec.provider.instance.spot.is_some() && spec.provider.instance.mix.on_demand_among(1) == 0;
    for (key, value) in own_labels(spec.provider.system, Some(pool), is_spot) {
        labels.entry(key).or_insert(value);
    }
    labels.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(",")
}

/// Each amount is the least that any of the types has, so that a pod fits on whichever is launched.
fn capacity(deployment: &MachineDeployment, next: &NextNode, network: &ClusterNetwork, joining: &Joining) -> StringMap {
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
    let config_of = |shape: &Shape| {
        kubelet_config::of_pool(&settings, &provider.system_spec, shape.size, network.vpc_cni_on(&node_labels), joining)
    };
    let configs: Vec<_> = next.shapes.iter().map(config_of).collect();
    // The autoscaler offers pods all of what it calls capacity.
    let all: Vec<_> =
        next.shapes.iter().zip(&configs).map(|(it, config)| Allocatable::of(it, provider, config)).collect();
    let least =
        |amount: fn(&Allocatable) -> f64, unit| Some(format!("{}{unit}", all.iter().map(amount).reduce(f64::min)?));
    let gpus = next.shapes.iter().map(|shape| shape.nvidia_gpus).min().filter(|count| *count > 0);
    let max_pods = configs.iter().filter_map(|config| config["maxPods"].as_u64()).min();
    let values = [
        ("cpu", least(|it| it.millicores, "m")),
        ("memory", least(|it| it.memory_mib, "Mi")),
        ("ephemeral-disk", least(|it| it.disk_mib, "Mi")),
        ("maxPods", max_pods.map(|count| count.to_string())),
        ("gpu-type", gpus.map(|_| "nvidia.com/gpu".to_owned())),
        ("gpu-count", gpus.map(|count| count.to_string())),
        ("labels", Some(labels(deployment.meta.name(), &template.spec, next))),
        ("taints", (!taints.is_empty()).then(|| taints.join(","))),
    ];
    values.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))).collect()
}

/// Sets the annotations that are absent or still as drover last set them. The others are the admin's.
pub fn fill(
    deployment: &Arc<MachineDeployment>,
    next: &NextNode,
    network: &ClusterNetwork,
    joining: &Joining,
) -> Option<Write> {
    let mut filled = capacity(deployment, next, network, joining);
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
