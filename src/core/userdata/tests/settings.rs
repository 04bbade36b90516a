//! How a pool's settings for the kubelet and containerd combine with drover's.

use OperatingSystem::{Debian, Ubuntu};

use super::*;

fn kubelet_config(spec: Value) -> Value {
    Pool::new(Ubuntu, "1.34.3").with(spec).disk().kubelet_config()
}

fn problem(kubelet: &str, spec: Value) -> String {
    Pool::new(Ubuntu, kubelet).with(spec).render().unwrap_err().to_string()
}

#[test]
fn kubelet_config_is_merged_over_the_defaults_and_the_annotations() {
    let own =
        json!({"maxPods": 33, "kubeReserved": {"cpu": "1"}, "serializeImagePulls": true, "clusterDNS": ["10.0.0.2"]});
    let config =
        Pool::elaborate(Ubuntu, "1.34.3").with(json!({"kubeletConfig": own, "maxPods": 44})).disk().kubelet_config();
    assert_eq!(config["kubeReserved"], json!({"cpu": "1", "memory": "1Gi", "ephemeral-storage": "1Gi"}));
    for key in ["maxPods", "serializeImagePulls", "clusterDNS"] {
        assert_eq!(config[key], own[key]);
    }
    assert_eq!(config["tlsCipherSuites"].as_array().unwrap().len(), 6);
    let error = problem("1.26.0", json!({"kubeletConfig": {"maxParallelImagePulls": 3}}));
    assert!(error.contains("kubeletConfig.maxParallelImagePulls: needs kubelet 1.27"), "{error}");
}

#[test]
fn auto_gives_what_eks_does() {
    // A t3.medium, an m5.2xlarge and an m5.24xlarge.
    for (cpus, network_interfaces, ipv4_addresses_per_interface, pods, cpu, memory) in
        [(2, 3, 6, 17, "70m", "442Mi"), (8, 4, 15, 58, "90m", "893Mi"), (96, 15, 50, 737, "310m", "8362Mi")]
    {
        let size = InstanceSize { cpus, network_interfaces, ipv4_addresses_per_interface };
        let pool = Pool { size, ..Pool::new(Ubuntu, "1.34.3") };
        let config = pool.with(json!({"maxPods": "auto", "reservedResources": "auto"})).disk().kubelet_config();
        assert_eq!(config["kubeReserved"], json!({"cpu": cpu, "memory": memory, "ephemeral-storage": "1Gi"}));
        assert_eq!((&config["maxPods"], config.get("systemReserved")), (&json!(pods), None));
    }
    assert_eq!(kubelet_config(json!({"reservedResources": "auto"}))["kubeReserved"]["memory"], "1465Mi");
    let unknown = Pool { size: InstanceSize::default(), ..Pool::new(Ubuntu, "1.34.3") };
    assert!(unknown.with(json!({"maxPods": "auto"})).render().unwrap_err().field.ends_with("maxPods"));
}

#[test]
fn graceful_shutdown_is_on_unless_the_kubelet_would_refuse_it() {
    let periods = |config: Value| json!([config["shutdownGracePeriod"], config["shutdownGracePeriodCriticalPods"]]);
    for (own, expected) in [
        (json!({}), json!(["30s", "10s"])),
        (json!({"shutdownGracePeriod": "2m"}), json!(["2m", "10s"])),
        (json!({"shutdownGracePeriod": "0s"}), json!(["0s", "0s"])),
        (json!({"featureGates": {"GracefulNodeShutdown": false}}), json!([null, null])),
        (json!({"shutdownGracePeriodByPodPriority": [{"priority": 0}]}), json!([null, null])),
    ] {
        assert_eq!(periods(kubelet_config(json!({"kubeletConfig": own}))), expected);
    }
    assert_eq!(periods(Pool::new(Ubuntu, "1.20.0").disk().kubelet_config()), json!([null, null]));
    assert!(
        problem("1.34.3", json!({"kubeletConfig": {"shutdownGracePeriodCriticalPods": "1m"}})).contains("shorten this")
    );
}

#[test]
fn containerd_config_adds_a_runtime_and_keeps_the_rest() {
    let own = r#"[plugins."io.containerd.grpc.v1.cri".containerd]
        default_runtime_name = "nvidia"
        runtimes.nvidia = {runtime_type = "io.containerd.runc.v2", options.BinaryName = "/usr/bin/nvidia-container-runtime"}"#;
    let disk = Pool::new(Ubuntu, "1.34.3").with(json!({"containerdConfig": own})).disk();
    let config: Value = toml::from_str(disk.read("/etc/containerd/config.toml")).unwrap();
    let merged = &config["plugins"]["io.containerd.grpc.v1.cri"]["containerd"];
    assert_eq!(merged["default_runtime_name"], "nvidia");
    assert_eq!(merged["runtimes"]["nvidia"]["options"]["BinaryName"], "/usr/bin/nvidia-container-runtime");
    assert_eq!(merged["runtimes"]["runc"]["options"]["SystemdCgroup"], true);
}

#[test]
fn a_containerd_that_does_not_suit_the_kubelet_is_an_error_in_a_pool_and_is_passed_over_in_the_flag() {
    assert!(problem("1.36.0", json!({"containerdVersion": "1.7.36"})).contains("choose one from 2.2.0"));
    for (kubelet, expected) in [("1.22.0", "1.7.36"), ("1.34.3", "2.3.9")] {
        let mut pool = Pool::new(Debian, kubelet);
        pool.defaults.containerd = Some(Release(2, 3, 9));
        assert!(pool.disk().read(files::SETTINGS_PATH).contains(&format!("\ncontainerd {expected} ")));
    }
}
