//! An estimate of what a node will have left for pods, before any such node exists.

use std::collections::BTreeMap;

use super::capacity::Shape;
use crate::api::kubelet_settings::KubeletSettings;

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
    /// The defaults are those of the kubelet's config file in the userdata. Each amount is a whole number of at least
    /// 1, because the autoscaler takes zero for a missing annotation.
    pub fn of(shape: &Shape, settings: &KubeletSettings) -> Self {
        let setting = |map: &BTreeMap<String, String>, key: &str, default: &str, total: f64| {
            amount(map.get(key).map_or(default, String::as_str), total).unwrap_or(0.0)
        };
        let unreserved = |total: f64, resource: &str, default: &str| {
            let reserved = [&settings.kube_reserved, &settings.system_reserved];
            total - reserved.map(|map| setting(map, resource, default, total)).iter().sum::<f64>()
        };
        let threshold =
            |total: f64, signal: &str, default: &str| setting(&settings.eviction_hard, signal, default, total);
        let memory = f64::from(i32::try_from(shape.memory_mib).unwrap_or(i32::MAX)) * MIB * VISIBLE;
        let disk = f64::from(shape.disk_gib) * 1024.0 * MIB * VISIBLE;
        let memory = unreserved(memory, "memory", "200Mi") - threshold(memory, "memory.available", "100Mi");
        let disk = unreserved(disk, "ephemeral-storage", "1Gi") - threshold(disk, "nodefs.available", "10%");
        Self {
            millicores: (unreserved(shape.cpus.into(), "cpu", "200m") * 1000.0).round().max(1.0),
            memory_mib: (memory / MIB).floor().max(1.0),
            disk_mib: (disk / MIB).floor().max(1.0),
        }
    }
}

/// A Kubernetes quantity, or a percentage of `total`.
fn amount(text: &str, total: f64) -> Option<f64> {
    let powers = ["k", "M", "G", "T", "P", "E"].into_iter().zip(["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]).zip(1..);
    let units = powers.flat_map(|((decimal, binary), n)| [(decimal, 1000_f64.powi(n)), (binary, 1024_f64.powi(n))]);
    let mut units = units.chain([("m", 0.001), ("%", total / 100.0), ("", 1.0)]);
    units.find_map(|(suffix, factor)| Some(text.strip_suffix(suffix)?.parse::<f64>().ok()? * factor))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::{host::Architecture, names::KUBELET_CONFIG_PREFIX};

    /// For a t3.medium with a root volume of 50 GiB.
    fn allocatable(settings: &[(&str, &str)]) -> String {
        let shape = Shape {
            instance_type: String::new(),
            architecture: Architecture::Amd64,
            cpus: 2,
            memory_mib: 4096,
            nvidia_gpus: 0,
            region: String::new(),
            zone: None,
            disk_gib: 50,
        };
        let annotations =
            settings.iter().map(|(key, value)| (format!("{KUBELET_CONFIG_PREFIX}{key}"), (*value).into()));
        let left = Allocatable::of(&shape, &KubeletSettings::read(&annotations.collect()).unwrap());
        format!("{}m {}Mi {}Mi", left.millicores, left.memory_mib, left.disk_mib)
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
