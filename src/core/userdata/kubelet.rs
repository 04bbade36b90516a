//! The kubelet's flags and units.

use minijinja::{context, value::Serde};

use super::{Boot, VERSION_FIELD, files::File, kubelet_config, templates, versions};
use crate::api::{
    host::{CloudProvider, IpFamily, Taint},
    instance_spec::partition,
    labels,
    names::KUBELET_CONFIG_PREFIX,
    problem::{Problem, Problems, annotation_field},
    system::{NodeEnvironment, OperatingSystem},
};

pub const CONFIG_PATH: &str = "/etc/kubernetes/kubelet.yaml";
pub const BOOTSTRAP_KUBECONFIG_PATH: &str = "/etc/kubernetes/bootstrap-kubelet.conf";
pub const CA_PATH: &str = "/etc/kubernetes/pki/ca.crt";
const CLOUD_CONFIG_PATH: &str = "/etc/kubernetes/cloud-config";
const CREDENTIAL_PROVIDERS_PATH: &str = "/etc/kubernetes/credential-providers.yaml";
pub const RUNTIME_ENDPOINT: &str = "unix:///run/containerd/containerd.sock";
/// The default is below `/usr`, which Flatcar mounts read-only.
pub const FLATCAR_VOLUME_PLUGINS: &str = "/var/lib/kubelet/volumeplugins";

pub fn files(boot: &Boot, environment: &NodeEnvironment) -> Result<Vec<File>, Problem> {
    check(boot)?;
    let unit = templates::render(
        include_str!("templates/kubelet.service.j2"),
        context! { flags => Serde(flags(boot, environment)) },
    )?;
    let kubeconfig = templates::render(
        include_str!("templates/bootstrap-kubelet.conf.j2"),
        context! { server => boot.cluster.api_server.as_str(), token => boot.token.expose() },
    )?;
    let mut files = vec![
        File::unit("kubelet.service", unit),
        File::unit("kubelet-healthcheck.service", include_str!("templates/kubelet-healthcheck.service")),
        // The file is written as JSON, which is valid YAML and quotes every string.
        File::new(CONFIG_PATH, format!("{:#}\n", kubelet_config::complete(boot)?)).origin("kubeletConfig"),
        File::new(BOOTSTRAP_KUBECONFIG_PATH, kubeconfig).private(),
        File::new(CA_PATH, &boot.cluster.ca_pem).origin("the cluster's CA"),
    ];
    if !versions::has_in_tree_provider(boot.kubelet) {
        let patterns = context! { patterns => Serde(ecr_patterns(boot.region)) };
        let providers = templates::render(include_str!("templates/credential-providers.yaml.j2"), patterns)?;
        files.push(File::new(CREDENTIAL_PROVIDERS_PATH, providers));
    }
    if let (CloudProvider::InTree, Some(config)) = (boot.cloud_provider, boot.cloud_config) {
        let file = File::new(CLOUD_CONFIG_PATH, config.expose()).origin("overwriteCloudConfig");
        files.push(file.withheld_if(boot.is_from_secret(config)));
    }
    Ok(files)
}

/// The registries of the region's partition. A role's credentials are valid in no other.
fn ecr_patterns(region: &str) -> Vec<String> {
    let (domain, dual_stack_domain) = match partition(region) {
        "aws-cn" => ("amazonaws.com.cn", Some("on.amazonwebservices.com.cn")),
        "aws-eusc" => ("amazonaws.eu", None),
        "aws-iso" => ("c2s.ic.gov", None),
        "aws-iso-b" => ("sc2s.sgov.gov", None),
        "aws-iso-e" => ("cloud.adc-e.uk", None),
        "aws-iso-f" => ("csp.hci.ic.gov", None),
        _ => ("amazonaws.com", Some("on.aws")),
    };
    let hosts = [("dkr.", Some(domain)), ("dkr-", dual_stack_domain)];
    let of_host = |(prefix, domain): (&str, Option<&str>)| {
        ["ecr", "ecr-fips"].map(|service| Some(format!("{prefix}{service}.*.{}", domain?)))
    };
    hosts.into_iter().flat_map(of_host).flatten().collect()
}

/// Refuses what would stop this kubelet at start.
pub fn check(boot: &Boot) -> Result<(), Problem> {
    let kubelet = boot.kubelet;
    if boot.cloud_provider == CloudProvider::InTree && !versions::has_in_tree_provider(kubelet) {
        let advice = "run the AWS cloud controller and pass --node-external-cloud-provider";
        return Err(Problem::new(VERSION_FIELD, format!("kubelet {kubelet} has no in-tree AWS provider; {advice}")));
    }
    if boot.kubelet_settings.image_maximum_gc_age.is_some() && kubelet.minor < versions::IMAGE_MAXIMUM_GC_AGE {
        return Err(Problem::new(
            annotation_field(&format!("{KUBELET_CONFIG_PREFIX}ImageMaximumGCAge")),
            format!("needs kubelet 1.{} or later; remove it for {kubelet}", versions::IMAGE_MAXIMUM_GC_AGE),
        ));
    }
    let mut problems = Problems::default();
    labels::check_taints(boot.taints, &mut problems);
    problems.0.into_iter().next().map_or(Ok(()), Err)
}

/// The families of the addresses for `--node-ip`, in order. With none, the cloud provider alone decides.
pub fn node_ip_families(boot: &Boot) -> &'static str {
    let (primary, all) = match boot.ip_family {
        IpFamily::V4 => ("4", "4"),
        IpFamily::V6 => ("6", "6"),
        IpFamily::V4ThenV6 => ("4", "4 6"),
        IpFamily::V6ThenV4 => ("6", "6 4"),
    };
    let minor = boot.kubelet.minor;
    match boot.cloud_provider {
        CloudProvider::InTree => "",
        // These kubelets accept only one address, and the cloud controller would then drop the other family's.
        CloudProvider::External if all != primary && minor < versions::DUAL_NODE_IPS_WITH_EXTERNAL => "",
        CloudProvider::None if minor < versions::DUAL_NODE_IPS => primary,
        CloudProvider::External | CloudProvider::None => all,
    }
}

/// The settings that the config file cannot hold. systemd fills in the variables from `instance.env`.
/// Labels, taints and the image have been checked, and hold no character that a unit file treats specially.
pub fn flags(boot: &Boot, environment: &NodeEnvironment) -> Vec<String> {
    let minor = boot.kubelet.minor;
    let mut flags = Vec::new();
    let mut flag = |name: &str, value: &str| flags.push(format!("--{name}={value}"));
    flag("config", CONFIG_PATH);
    flag("bootstrap-kubeconfig", BOOTSTRAP_KUBECONFIG_PATH);
    flag("kubeconfig", "/var/lib/kubelet/kubeconfig");
    flag("hostname-override", "${NODE_NAME}");
    flag("provider-id", "${PROVIDER_ID}");
    if !node_ip_families(boot).is_empty() {
        flag("node-ip", "${NODE_IP}");
    }
    match boot.cloud_provider {
        CloudProvider::None => {}
        CloudProvider::External => flag("cloud-provider", "external"),
        CloudProvider::InTree => {
            flag("cloud-provider", "aws");
            if boot.cloud_config.is_some() {
                flag("cloud-config", CLOUD_CONFIG_PATH);
            }
        }
    }

    let labels: Vec<_> = own_labels(boot).map(|(key, value)| format!("{key}={value}")).collect();
    if !labels.is_empty() {
        flag("node-labels", &labels.join(","));
    }
    if minor < versions::TAINTS_IN_CONFIG && !boot.taints.is_empty() {
        flag("register-with-taints", &boot.taints.iter().map(Taint::to_string).collect::<Vec<_>>().join(","));
    }

    if minor < versions::NO_DOCKERSHIM {
        flag("container-runtime", "remote");
    }
    if minor < versions::RUNTIME_ENDPOINT_IN_CONFIG {
        flag("container-runtime-endpoint", RUNTIME_ENDPOINT);
    }
    // This flag keeps the kubelet from garbage-collecting the pause image.
    if let Some(image) = environment.pause_image.as_ref().filter(|_| minor < versions::PAUSE_IMAGE_FROM_RUNTIME) {
        flag("pod-infra-container-image", image);
    }
    if boot.system == OperatingSystem::Flatcar && minor < versions::VOLUME_PLUGIN_DIR_IN_CONFIG {
        flag("volume-plugin-dir", FLATCAR_VOLUME_PLUGINS);
    }
    if !versions::has_in_tree_provider(boot.kubelet) {
        flag("image-credential-provider-config", CREDENTIAL_PROVIDERS_PATH);
        flag("image-credential-provider-bin-dir", "/opt/drover/bin");
    }
    flags
}

/// The labels with which the kubelet registers.
pub fn own_labels<'a>(boot: &Boot<'a>) -> impl Iterator<Item = (&'a String, &'a String)> + use<'a> {
    boot.labels.iter().filter(|(key, value)| labels::is_label(key, value) && kubelet_may_set(key))
}

/// Whether a kubelet may register with this label. Any other would stop the kubelet or its registration, so the
/// controller sets it after the join. The well-known zone and type labels count as others, because the list of those
/// that a kubelet may set differs by version.
fn kubelet_may_set(key: &str) -> bool {
    let domain = key.split_once('/').map_or("", |(domain, _)| domain);
    let is_within =
        |parent: &str| domain.strip_suffix(parent).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'));
    is_within("node.kubernetes.io")
        || is_within("kubelet.kubernetes.io")
        || !(is_within("kubernetes.io") || is_within("k8s.io"))
}
