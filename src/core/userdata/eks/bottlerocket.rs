//! Bottlerocket, whose userdata is a TOML document of settings. A key that it does not know stops the boot.

use std::collections::BTreeMap;

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Map, Value, json};

use super::{check_boot, kubelet_settings, refusals, system_field};
use crate::{
    api::{
        config_var::Sensitive,
        host::Architecture,
        problem::{Problem, Problems},
        provider::ProviderSpec,
        provider_fields::{cloud, os, top_level},
        system::NodeEnvironment,
        version::KubeVersion,
        volume::INSTANCE_STORE_PATHS,
    },
    userdata::{
        Boot,
        document::{Document, gzip},
        family::Accelerator,
        files, kubelet,
        merge::overlay,
    },
};

/// The volume for images and pods. The root volume has only the system.
pub const DATA_DEVICE: &str = "/dev/xvdb";

/// The sections of `settings` whose names are long enough for a typing mistake to be certain.
const SECTIONS: [&str; 14] = [
    "autoscaling",
    "bootstrap-commands",
    "bootstrap-containers",
    "cloudformation",
    "container-registry",
    "container-runtime",
    "host-containers",
    "kernel",
    "kubelet-device-plugins",
    "kubernetes",
    "metrics",
    "network",
    "oci-defaults",
    "updates",
];

/// The fields of a KubeletConfiguration that have a key of the same type in `settings.kubernetes`.
const KUBELET_KEYS: [(&str, &str); 33] = [
    ("allowedUnsafeSysctls", "allowed-unsafe-sysctls"),
    ("clusterDNS", "cluster-dns-ip"),
    ("clusterDomain", "cluster-domain"),
    ("containerLogMaxFiles", "container-log-max-files"),
    ("containerLogMaxSize", "container-log-max-size"),
    ("cpuCFSQuota", "cpu-cfs-quota-enforced"),
    ("cpuManagerPolicy", "cpu-manager-policy"),
    ("cpuManagerReconcilePeriod", "cpu-manager-reconcile-period"),
    ("eventBurst", "event-burst"),
    ("eventRecordQPS", "event-qps"),
    ("evictionHard", "eviction-hard"),
    ("evictionMaxPodGracePeriod", "eviction-max-pod-grace-period"),
    ("evictionSoft", "eviction-soft"),
    ("evictionSoftGracePeriod", "eviction-soft-grace-period"),
    ("imageGCHighThresholdPercent", "image-gc-high-threshold-percent"),
    ("imageGCLowThresholdPercent", "image-gc-low-threshold-percent"),
    ("imageMaximumGCAge", "image-maximum-gc-age"),
    ("imageMinimumGCAge", "image-minimum-gc-age"),
    ("kubeAPIBurst", "kube-api-burst"),
    ("kubeAPIQPS", "kube-api-qps"),
    ("kubeReserved", "kube-reserved"),
    ("maxPods", "max-pods"),
    ("memoryManagerPolicy", "memory-manager-policy"),
    ("podPidsLimit", "pod-pids-limit"),
    ("registryBurst", "registry-burst"),
    ("registryPullQPS", "registry-qps"),
    ("reservedSystemCPUs", "reserved-cpus"),
    ("seccompDefault", "seccomp-default"),
    ("shutdownGracePeriod", "shutdown-grace-period"),
    ("shutdownGracePeriodCriticalPods", "shutdown-grace-period-for-critical-pods"),
    ("systemReserved", "system-reserved"),
    ("topologyManagerPolicy", "topology-manager-policy"),
    ("topologyManagerScope", "topology-manager-scope"),
];

pub fn image_parameter(kubelet: &KubeVersion, architecture: Architecture, accelerator: Accelerator) -> String {
    // The standard variant has Neuron's driver.
    let variant = if accelerator == Accelerator::Nvidia { "-nvidia" } else { "" };
    let (minor, architecture) = (kubelet.minor, architecture.ec2_name());
    format!("/aws/service/bottlerocket/aws-k8s-1.{minor}{variant}/{architecture}/latest/image_id")
}

pub fn check(provider: &ProviderSpec) -> Problems {
    const NO_SHELL: &str = "it has no shell; use bootstrap-containers in operatingSystemSpec.settings";
    const NO_SSH: &str = "it has no SSH server; use keyName with host-containers.admin in operatingSystemSpec.settings";
    let (spec, instance, mut refuse) = (&provider.system_spec, &provider.instance, refusals(provider, "bottlerocket"));
    refuse.system_field(!spec.pre_join_commands.is_empty(), os::PRE_JOIN_COMMANDS.name, NO_SHELL);
    refuse.system_field(!spec.post_join_commands.is_empty(), os::POST_JOIN_COMMANDS.name, NO_SHELL);
    let why = "it has no such setting; remove it";
    refuse.system_field(!spec.environment.insecure_registries.is_empty(), os::INSECURE_REGISTRIES.name, why);
    refuse.system_field(spec.environment.pause_image.is_some(), os::PAUSE_IMAGE.name, why);
    let why = "it writes that file itself; use container-runtime in operatingSystemSpec.settings";
    refuse.system_field(spec.containerd_config.is_some(), os::CONTAINERD_CONFIG.name, why);
    refuse.field(!provider.ssh_public_keys.is_empty(), top_level::SSH_PUBLIC_KEYS.name.to_owned(), NO_SSH);
    refuse.field(provider.ca_public_key.is_some(), top_level::CA_PUBLIC_KEY.name.to_owned(), NO_SSH);
    let volumes = format!("{}.{}", top_level::CLOUD_PROVIDER_SPEC.name, cloud::EXTRA_VOLUMES.name);
    refuse.field(!instance.mounts.is_empty(), volumes.clone(), "it mounts no extra volume; remove mountPath");
    let why = format!("{DATA_DEVICE} is its data volume; set diskSize, or use another deviceName");
    refuse.field(instance.extra_volumes.iter().any(|volume| volume.device == DATA_DEVICE), volumes, &why);
    for key in spec.settings.keys().filter(|key| *key == os::SETTINGS.name || key.contains('.')) {
        let message = "is no section of Bottlerocket's; write one map for each level, as in {kernel: {lockdown: none}}";
        refuse.problems.add(system_field(&format!("{}.{key}", os::SETTINGS.name)), message);
    }
    // A later release may have more sections, so only a name that is nearly a known one is refused.
    for key in spec.settings.keys().filter(|key| !SECTIONS.contains(&key.as_str())) {
        if let Some(known) = SECTIONS.iter().find(|known| strsim::damerau_levenshtein(known, key) == 1) {
            let field = system_field(&format!("{}.{key}", os::SETTINGS.name));
            refuse.problems.add(field, format!("is no section of Bottlerocket's; did you mean {known}?"));
        }
    }
    let sysctls = spec.settings.get("kernel").and_then(|kernel| kernel["sysctl"].as_object());
    for (name, _) in sysctls.into_iter().flatten().filter(|(_, value)| value.is_number()) {
        let field = system_field(&format!("{}.kernel.sysctl.{name}", os::SETTINGS.name));
        refuse.problems.add(field, "must be text; put it in quotes");
    }
    refuse.problems
}

pub fn render(boot: &Boot) -> Result<Document, Problem> {
    let environment = boot.environment();
    check_boot(boot, &environment)?;
    let mut settings = json!({"kubernetes": kubernetes(boot)?});
    overlay(&mut settings, network_and_disks(boot, &environment));

    let given = Value::Object(boot.system_spec.settings.clone());
    if let Some(path) = set_by_both(&settings, &given) {
        let instead = KUBELET_KEYS.iter().find(|(_, key)| path.split('.').nth(1) == Some(key));
        let fix = instead.map_or("remove it".to_owned(), |(name, _)| format!("use kubeletConfig.{name}"));
        let field = system_field(&format!("{}.{path}", os::SETTINGS.name));
        return Err(Problem::new(field, format!("is set by drover; {fix}")));
    }
    overlay(&mut settings, given);
    let unusable =
        |_| Problem::new(system_field(os::SETTINGS.name), "has a value that TOML lacks, such as null; remove it");
    let text = toml::to_string(&json!({"settings": settings})).map_err(unusable)?;
    Ok(Document { bytes: gzip(&text), text: Sensitive::new(text) })
}

fn kubernetes(boot: &Boot) -> Result<Value, Problem> {
    let mut taints = BTreeMap::<_, Vec<_>>::new();
    for taint in boot.taints {
        taints.entry(&taint.key).or_default().push(format!("{}:{}", taint.value, taint.effect));
    }
    let mut settings = json!({
        "api-server": boot.cluster.api_server,
        "cluster-certificate": STANDARD.encode(&boot.cluster.ca_pem),
        "cluster-name": boot.defaults.joining.eks_cluster(),
    });
    let labels: BTreeMap<_, _> = kubelet::own_labels(boot).collect();
    overlay(&mut settings, json!({"node-labels": labels, "node-taints": taints}));
    let config = kubelet_settings(boot)?;
    for (name, value) in config.as_object().into_iter().flatten() {
        let refuse = |name: &str| {
            let field = system_field(&format!("{}.{name}", os::KUBELET_CONFIG.name));
            let fix = "remove it and any annotation or flag that sets it, or use a key in operatingSystemSpec.settings";
            Problem::new(field, format!("does not work with bottlerocket; {fix}"))
        };
        let mut signals = value.as_object().into_iter().flat_map(Map::keys);
        if let Some(signal) = signals.find(|signal| signal.starts_with("containerfs.")) {
            return Err(refuse(&format!("{name}.{signal}")));
        }
        match KUBELET_KEYS.iter().find(|(field, _)| field == name) {
            Some((_, key)) => settings[key] = value.clone(),
            None if ["apiVersion", "kind"].contains(&name.as_str()) => {}
            None => return Err(refuse(name)),
        }
    }
    Ok(settings)
}

fn network_and_disks(boot: &Boot, environment: &NodeEnvironment) -> Value {
    let mut settings = json!({});
    if let Some(proxy) = &environment.http_proxy {
        let direct = files::reached_directly(boot, &environment.no_proxy);
        settings["network"] = json!({"https-proxy": proxy.expose(), "no-proxy": direct});
    }
    if !environment.ca_certificates.is_empty() {
        let data = STANDARD.encode(environment.ca_certificates.concat());
        settings["pki"]["drover"] = json!({"data": data, "trusted": true});
    }
    let mut mirrors = BTreeMap::<_, Vec<_>>::new();
    for mirror in &environment.registry_mirrors {
        mirrors.entry(&mirror.registry).or_default().push(&mirror.url);
    }
    if !mirrors.is_empty() {
        let entries = mirrors.iter().map(|(registry, urls)| json!({"registry": registry, "endpoint": urls}));
        settings["container-registry"]["mirrors"] = entries.collect();
    }
    if boot.system_spec.uses_instance_store {
        let bind = [&["apiclient", "ephemeral-storage", "bind", "--dirs"][..], &INSTANCE_STORE_PATHS].concat();
        let commands = json!([["apiclient", "ephemeral-storage", "init"], bind]);
        settings["bootstrap-commands"]["000-instance-store"] =
            json!({"commands": commands, "essential": true, "mode": "always"});
    }
    settings
}

/// The path of a value that both documents have. Maps are merged, so only their entries count.
fn set_by_both(one: &Value, other: &Value) -> Option<String> {
    other.as_object()?.iter().find_map(|(key, value)| match one.get(key)? {
        own if own.is_object() && value.is_object() => Some(format!("{key}.{}", set_by_both(own, value)?)),
        _ => Some(key.clone()),
    })
}
