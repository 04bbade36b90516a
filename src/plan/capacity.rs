//! The annotations that tell cluster-autoscaler what a node of an empty pool would be like.

use std::sync::Arc;

use super::write::{self, Write};
use crate::api::{
    deployment::MachineDeployment,
    host::{Architecture, Taint},
    kubelet_settings::KubeletSettings,
    names::{annotation, label},
    object::StringMap,
};

/// What EC2 says about a pool's preferred instance type and its place.
#[derive(Clone, Debug, PartialEq)]
pub struct Shape {
    pub instance_type: String,
    pub architecture: Architecture,
    pub cpus: i32,
    pub memory_mib: i64,
    pub nvidia_gpus: i32,
    pub region: String,
    /// `None` if the pool spans zones, or if its subnet is yet to be chosen.
    pub zone: Option<String>,
    pub disk_gib: i32,
}

pub fn is_wanted(deployment: &MachineDeployment) -> bool {
    deployment.spec.policy.is_autoscaled && deployment.spec.problems.0.is_empty() && deployment.meta.deleted.is_none()
}

fn capacity(deployment: &MachineDeployment, shape: &Shape) -> StringMap {
    let template = &deployment.spec.template;
    let mut labels = template.spec.labels.clone();
    let known = [
        ("kubernetes.io/arch", Some(shape.architecture.go_name())),
        (label::INSTANCE_TYPE[0], Some(shape.instance_type.as_str())),
        ("topology.kubernetes.io/region", Some(shape.region.as_str())),
        ("topology.kubernetes.io/zone", shape.zone.as_deref()),
    ];
    labels.extend(known.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?.to_owned()))));
    let labels: Vec<_> = labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
    let taints: Vec<_> = template.spec.taints.iter().map(Taint::to_string).collect();
    let max_pods = [&template.annotations, &deployment.meta.annotations]
        .into_iter()
        .find_map(|annotations| KubeletSettings::read(annotations).ok()?.max_pods);
    let has_gpus = shape.nvidia_gpus > 0;
    let values = [
        ("cpu", Some(shape.cpus.to_string())),
        ("memory", Some(format!("{}Mi", shape.memory_mib))),
        ("ephemeral-disk", Some(format!("{}Gi", shape.disk_gib))),
        ("maxPods", max_pods.map(|count| count.to_string())),
        ("gpu-type", has_gpus.then(|| "nvidia.com/gpu".to_owned())),
        ("gpu-count", has_gpus.then(|| shape.nvidia_gpus.to_string())),
        ("labels", Some(labels.join(","))),
        ("taints", (!taints.is_empty()).then(|| taints.join(","))),
    ];
    values.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))).collect()
}

/// Sets the annotations that are absent or still as drover last set them. The others are the admin's.
pub fn fill(deployment: &Arc<MachineDeployment>, shape: &Shape) -> Option<Write> {
    let mut filled = capacity(deployment, shape);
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
