//! The kubelet's config file: drover's defaults, with a pool's settings merged over them.

use serde_json::{Value, json};

use super::{
    Boot,
    kubelet::{CA_PATH, FLATCAR_VOLUME_PLUGINS, RUNTIME_ENDPOINT},
    merge::overlay,
    versions,
};
use crate::api::{
    cluster_network::VpcCni,
    host::Taint,
    joining::Joining,
    kubelet_config::{API_VERSION, KIND, too_new},
    kubelet_settings::KubeletSettings,
    problem::Problem,
    system::{MaxPods, OperatingSystem, SystemSpec},
    time::parse_duration,
};

const FIELD: &str = "operatingSystemSpec.kubeletConfig";
pub(super) const KUBELETS_OWN_MAX_PODS: i64 = 110;
pub(super) const CONTAINER_LOG_MAX_SIZE: &str = "100Mi";

/// The suites of TLS 1.2 that have forward secrecy and authenticated encryption. Those of TLS 1.3 cannot be chosen.
const CIPHER_SUITES: [&str; 6] = [
    "TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256",
    "TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384",
    "TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305",
    "TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256",
    "TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384",
    "TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305",
];

/// What the settings with the value `auto` need to know about an instance type.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct InstanceSize {
    pub cpus: i32,
    pub network_interfaces: i32,
    pub ipv4_addresses_per_interface: i32,
}

impl InstanceSize {
    /// Each interface keeps one address for itself, and the VPC CNI's own pod and kube-proxy need none.
    fn vpc_cni_pods(self, cni: Option<&VpcCni>) -> i64 {
        let interfaces =
            i64::from(self.network_interfaces) - i64::from(cni.is_some_and(|it| it.skips_primary_interface));
        interfaces * (i64::from(self.ipv4_addresses_per_interface) - 1) + 2
    }

    /// As on EKS: 6% of the first core, 1% of the second, 0.5% of the next two and 0.25% of the others.
    fn reserved_millicores(self) -> i64 {
        let cores = |from: i64, to: i64| i64::from(self.cpus).clamp(from, to) - from;
        60 * cores(0, 1) + 10 * cores(1, 2) + 5 * cores(2, 4) + 5 * cores(4, i64::MAX) / 2
    }
}

/// The part of the config that follows from a pool's own settings. It has all that decides what a node offers its pods.
/// Each of these overrides those before it: drover's defaults, `auto`, the annotations, `maxPods` and `kubeletConfig`.
pub fn of_pool(
    annotated: &KubeletSettings,
    spec: &SystemSpec,
    size: InstanceSize,
    cni: Option<&VpcCni>,
    joining: &Joining,
) -> Value {
    let mut given = json!({});
    if spec.max_pods == Some(MaxPods::Auto) || (cni.is_some() && size.network_interfaces > 0) {
        given["maxPods"] = size.vpc_cni_pods(cni).into();
    }
    overlay(&mut given, json!(annotated));
    if let Some(MaxPods::Count(count)) = spec.max_pods {
        given["maxPods"] = count.into();
    }
    overlay(&mut given, spec.kubelet_config.clone().into());

    // An image that has its own kubelet reserves by size too.
    let mut config = if spec.reserves_by_size || !joining.installs_software() {
        let memory = given["maxPods"].as_i64().unwrap_or(KUBELETS_OWN_MAX_PODS).saturating_mul(11).saturating_add(255);
        let cpu = size.reserved_millicores();
        json!({"kubeReserved": {"cpu": format!("{cpu}m"), "memory": format!("{memory}Mi"), "ephemeral-storage": "1Gi"}})
    } else {
        // These are upstream's reservations, so that a pool keeps its allocatable size when drover takes it over.
        let reserved = json!({"cpu": "200m", "memory": "200Mi", "ephemeral-storage": "1Gi"});
        json!({"kubeReserved": reserved, "systemReserved": reserved})
    };
    // These are the kubelet's defaults. They are written out because it drops them all once one threshold is set.
    config["evictionHard"] = json!({
        "memory.available": "100Mi",
        "nodefs.available": "10%",
        "nodefs.inodesFree": "5%",
        "imagefs.available": "15%",
    });
    overlay(&mut config, given);
    config
}

pub fn complete(boot: &Boot) -> Result<Value, Problem> {
    let mut config = defaults(boot);
    overlay(&mut config, chosen(boot)?);
    if boot.kubelet.minor >= versions::GRACEFUL_SHUTDOWN {
        add_graceful_shutdown(&mut config)?;
    }
    Ok(config)
}

/// What the controller's flags and the pool ask for.
pub(super) fn chosen(boot: &Boot) -> Result<Value, Problem> {
    if let Some((path, since)) = too_new(&boot.system_spec.kubelet_config.clone().into(), boot.kubelet).first() {
        let message = format!("needs kubelet 1.{since} or later; remove it for {}", boot.kubelet);
        return Err(Problem::new(format!("{FIELD}.{path}"), message));
    }
    if boot.system_spec.max_pods == Some(MaxPods::Auto) && boot.size.network_interfaces == 0 {
        let message = "EC2 does not say how many addresses the instance type has; set a number";
        return Err(Problem::new("operatingSystemSpec.maxPods", message));
    }
    let mut config = json!({});
    overlay(&mut config, json!({"featureGates": boot.defaults.feature_gates}));
    let cni = boot.cluster.network.vpc_cni_on(boot.labels);
    overlay(&mut config, of_pool(boot.kubelet_settings, boot.system_spec, boot.size, cni, &boot.defaults.joining));
    Ok(config)
}

/// The value of `registerWithTaints`.
pub(super) fn taints(boot: &Boot) -> Value {
    boot.taints.iter().map(|taint| json!(Taint { time_added: None, ..taint.clone() })).collect()
}

fn defaults(boot: &Boot) -> Value {
    let minor = boot.kubelet.minor;
    let mut config = json!({
        "apiVersion": API_VERSION,
        "kind": KIND,
        "authentication": {
            "anonymous": {"enabled": false},
            "webhook": {"enabled": true},
            "x509": {"clientCAFile": CA_PATH},
        },
        "authorization": {"mode": "Webhook"},
        "cgroupDriver": "systemd",
        "clusterDNS": boot.cluster.dns,
        "clusterDomain": boot.cluster.network.domain(),
        "containerLogMaxSize": CONTAINER_LOG_MAX_SIZE,
        "protectKernelDefaults": true,
        "resolvConf": "/etc/kubernetes/resolv.conf",
        "rotateCertificates": true,
        "serializeImagePulls": false,
        "serverTLSBootstrap": true,
        "staticPodPath": "/etc/kubernetes/manifests",
        "tlsCipherSuites": CIPHER_SUITES,
    });
    if minor >= versions::TAINTS_IN_CONFIG && !boot.taints.is_empty() {
        config["registerWithTaints"] = taints(boot);
    }
    if minor >= versions::RUNTIME_ENDPOINT_IN_CONFIG {
        config["containerRuntimeEndpoint"] = json!(RUNTIME_ENDPOINT);
    }
    if minor >= versions::VOLUME_PLUGIN_DIR_IN_CONFIG && boot.system == OperatingSystem::Flatcar {
        config["volumePluginDir"] = json!(FLATCAR_VOLUME_PLUGINS);
    }
    if minor >= versions::CGROUP_V1_DEPRECATED {
        config["failCgroupV1"] = json!(false);
    }
    config
}

/// The period is 30 seconds because the drop-in that unattended-upgrades gives logind allows no more.
pub(super) fn add_graceful_shutdown(config: &mut Value) -> Result<(), Problem> {
    const WHOLE: &str = "shutdownGracePeriod";
    const CRITICAL: &str = "shutdownGracePeriodCriticalPods";
    // Indexing a shared reference adds no key. The kubelet refuses to start with a period beside any of these.
    let given = &*config;
    let gates = &given["featureGates"];
    let is_gated_off = gates.get("GracefulNodeShutdown").or(gates.get("AllBeta")).is_some_and(|on| *on == false);
    if is_gated_off || given.get("shutdownGracePeriodByPodPriority").is_some() {
        return Ok(());
    }
    let length = |period: &Value| parse_duration(period.as_str()?).ok();
    let whole = given.get(WHOLE).cloned().unwrap_or(json!("30s"));
    let is_short = length(&whole).is_some_and(|whole| whole.as_secs() <= 10);
    let critical = given.get(CRITICAL).cloned().unwrap_or(json!(if is_short { "0s" } else { "10s" }));
    if length(&critical).zip(length(&whole)).is_some_and(|(critical, whole)| critical > whole) {
        let message = format!("is part of {WHOLE}, which is {whole}; shorten this period, or lengthen the total");
        return Err(Problem::new(format!("{FIELD}.{CRITICAL}"), message));
    }
    (config[WHOLE], config[CRITICAL]) = (whole, critical);
    Ok(())
}
