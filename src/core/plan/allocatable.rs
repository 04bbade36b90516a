//! An estimate of what a node will have left for pods, before any such node exists.

use serde_json::Value;

use super::capacity::Shape;
use crate::api::{
    node::quantity,
    provider::ProviderSpec,
    volume::{Disk, KUBELET_PATH},
};

const MIB: f64 = 1024.0 * 1024.0;

/// The share of EC2's figures that the kubelet sees. Firmware and the kernel take some memory, and partitions and the
/// file system some of the disk. The estimate is low on purpose, since a high one launches nodes that no pod fits on.
const VISIBLE: f64 = 0.925;

#[derive(Debug, PartialEq)]
pub struct Allocatable {
    pub millicores: f64,
    pub memory_mib: f64,
    pub disk_mib: f64,
}

impl Allocatable {
    /// `config` is the kubelet's. Each amount is a whole number of at least 1, because the autoscaler takes zero for a
    /// missing annotation.
    pub fn of(shape: &Shape, provider: &ProviderSpec, config: &Value) -> Self {
        let setting = |map: &str, key: &str, total: f64| {
            config[map][key].as_str().and_then(|text| amount(text, total)).unwrap_or(0.0)
        };
        let unreserved = |total: f64, resource: &str| {
            total - setting("kubeReserved", resource, total) - setting("systemReserved", resource, total)
        };
        let memory = shape.memory_mib as f64 * MIB * VISIBLE;
        let disk = kubelet_disk_bytes(shape, provider) * VISIBLE;
        let memory = unreserved(memory, "memory") - setting("evictionHard", "memory.available", memory);
        let disk = unreserved(disk, "ephemeral-storage") - setting("evictionHard", "nodefs.available", disk);
        Self {
            millicores: (unreserved(shape.size.cpus.into(), "cpu") * 1000.0).round().max(1.0),
            memory_mib: (memory / MIB).floor().max(1.0),
            disk_mib: (disk / MIB).floor().max(1.0),
        }
    }
}

/// The size of the disk that holds the kubelet's folder, which is the pods' ephemeral storage.
fn kubelet_disk_bytes(shape: &Shape, provider: &ProviderSpec) -> f64 {
    if provider.system_spec.uses_instance_store && shape.nvme_store_gb > 0 {
        return shape.nvme_store_gb as f64 * 1e9;
    }
    let spec = &provider.instance;
    let mount = spec.mounts.iter().find(|mount| mount.path == KUBELET_PATH);
    let volume = mount.and_then(|mount| spec.extra_volumes.iter().find(|volume| volume.device == mount.device));
    let gib = match volume.map(|volume| &volume.disk) {
        Some(Disk::Ebs(ebs)) => ebs.gib,
        _ => spec.root_volume.gib,
    };
    f64::from(gib) * 1024.0 * MIB
}

/// A Kubernetes quantity, or a percentage of `total`.
fn amount(text: &str, total: f64) -> Option<f64> {
    match text.strip_suffix('%') {
        Some(percent) => Some(percent.parse::<f64>().ok()? * total / 100.0),
        None => quantity(text),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{
        api::{
            fixtures::{machine_spec, overlaid},
            kubelet_settings::KubeletSettings,
            names::KUBELET_CONFIG_PREFIX,
            node_spec::NodeSpec,
        },
        userdata::kubelet_config::{InstanceSize, of_pool},
    };

    fn allocatable(settings: &[(&str, &str)]) -> String {
        allocatable_with(settings, json!({}))
    }

    /// For a type like a t3.medium that has an instance store of 100 GB, with a root volume of 50 GiB.
    fn allocatable_with(settings: &[(&str, &str)], provider: Value) -> String {
        let shape = Shape {
            size: InstanceSize { cpus: 2, network_interfaces: 3, ipv4_addresses_per_interface: 6 },
            memory_mib: 4096,
            nvme_store_gb: 100,
            ..Shape::default()
        };
        let annotations =
            settings.iter().map(|(key, value)| (format!("{KUBELET_CONFIG_PREFIX}{key}"), (*value).into()));
        let settings = KubeletSettings::read(&annotations.collect()).unwrap();
        let spec = machine_spec(json!({"diskSize": 50}));
        let spec = NodeSpec::read(overlaid(spec, json!({"providerSpec": {"value": provider}})), "pools");
        let config = of_pool(&settings, &spec.provider.system_spec, shape.size, None, &Default::default());
        let left = Allocatable::of(&shape, &spec.provider, &config);
        format!("{}m {}Mi {}Mi", left.millicores, left.memory_mib, left.disk_mib)
    }

    #[test]
    fn it_follows_the_kubelets_config_and_its_disk() {
        let with_system = |spec| allocatable_with(&[], json!({"operatingSystemSpec": spec}));
        assert_eq!(with_system(json!({"maxPods": "auto", "reservedResources": "auto"})), "1930m 3246Mi 41600Mi");
        assert_eq!(with_system(json!({"kubeletConfig": {"kubeReserved": {"cpu": "1"}}})), "800m 3288Mi 40576Mi");
        assert_eq!(with_system(json!({"instanceStorePolicy": "RAID0"})), "1600m 3288Mi 77345Mi");
        let volumes = json!([{"deviceName": "/dev/sdf", "diskSize": 100, "mountPath": "/var/lib/kubelet"}]);
        let with_volume = allocatable_with(&[], json!({"cloudProviderSpec": {"extraVolumes": volumes}}));
        assert_eq!(with_volume, "1600m 3288Mi 83200Mi");
    }

    #[test]
    fn reservations_and_eviction_thresholds_are_taken_off() {
        assert_eq!(allocatable(&[]), "1600m 3288Mi 40576Mi");
        assert_eq!(allocatable(&[("KubeReserved", "cpu=0.5,memory=1Gi")]), "1300m 2464Mi 40576Mi");
        assert_eq!(allocatable(&[("SystemReserved", "memory=1e9,ephemeral-storage=2G")]), "1600m 2535Mi 39692Mi");
        assert_eq!(
            allocatable(&[("EvictionHard", "memory.available<5%,nodefs.available<1Gi")]),
            "1600m 3199Mi 44288Mi"
        );
        assert_eq!(allocatable(&[("KubeReserved", "cpu=8,memory=1Ti,ephemeral-storage=1E")]), "1m 1Mi 1Mi");
    }
}
