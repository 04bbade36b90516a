//! What the two families on EKS share. Their images have the kubelet, and the nodes join by their IAM role.

pub mod bottlerocket;
pub mod nodeadm;

use serde_json::{Value, json};

use super::{Boot, kubelet, kubelet_config, merge::overlay};
use crate::api::{
    cluster_network::DEFAULT_DOMAIN,
    host::IpFamily,
    problem::{Problem, Problems},
    provider::ProviderSpec,
    provider_fields::{cloud, os, top_level},
    system::NodeEnvironment,
};

const IN_THE_IMAGE: &str = "the image decides the node's software; remove it, and roll to a newer image instead";
const READABLE: &str = "whoever can read the instance's userdata could read it";

/// Refuses the fields that are set and that a family cannot express.
struct Refusals<'a> {
    family: &'a str,
    problems: Problems,
}

impl Refusals<'_> {
    fn field(&mut self, is_set: bool, path: String, why: &str) {
        if is_set {
            self.problems.add(path, format!("does not work with {}: {why}", self.family));
        }
    }

    fn system_field(&mut self, is_set: bool, name: &str, why: &str) {
        self.field(is_set, system_field(name), why);
    }
}

fn system_field(name: &str) -> String {
    format!("{}.{name}", top_level::OPERATING_SYSTEM_SPEC.name)
}

/// The fields that neither family can express.
fn refusals<'a>(provider: &ProviderSpec, family: &'a str) -> Refusals<'a> {
    let (spec, mut refuse) = (&provider.system_spec, Refusals { family, problems: Problems::default() });
    let environment = &spec.environment;
    refuse.system_field(spec.containerd_version.is_some(), os::CONTAINERD_VERSION.name, IN_THE_IMAGE);
    refuse.system_field(spec.runc_version.is_some(), os::RUNC_VERSION.name, IN_THE_IMAGE);
    refuse.system_field(spec.dist_upgrade_on_boot, os::DIST_UPGRADE_ON_BOOT.name, IN_THE_IMAGE);
    refuse.system_field(spec.unattended_upgrades, os::UNATTENDED_UPGRADES.name, IN_THE_IMAGE);
    let why = "the node downloads no software; remove it";
    refuse.system_field(environment.download_mirror.is_some(), os::DOWNLOAD_MIRROR.name, why);
    let why = "the userdata must have the image's own format; remove it";
    refuse.system_field(provider.has_userdata_template, os::USERDATA_TEMPLATE.name, why);
    let why = format!("{READABLE}; use imagePullSecrets or ECR");
    refuse.system_field(!environment.registry_credentials.is_empty(), os::REGISTRY_CREDENTIALS.name, &why);
    let why = "EKS runs the cloud controller; remove it";
    refuse.field(provider.cloud_config.is_some(), top_level::OVERWRITE_CLOUD_CONFIG.name.to_owned(), why);
    if !provider.instance.has_profile {
        let field = format!("{}.{}", top_level::CLOUD_PROVIDER_SPEC.name, cloud::INSTANCE_PROFILE.name);
        refuse.problems.add(field, "is required on EKS, where a node joins by its IAM role; name one");
    }
    refuse
}

/// Refuses what only the values of references, or the cluster, can show. No file can be withheld here, because drover
/// approves no certificate with which to hand it over.
fn check_boot(boot: &Boot, environment: &NodeEnvironment) -> Result<(), Problem> {
    kubelet::check(boot)?;
    let spec = boot.system_spec;
    let has_secret = |texts: &[_]| texts.iter().any(|text| boot.is_from_secret(text));
    let secrets = [
        (os::HTTP_PROXY.name, environment.http_proxy.as_ref().is_some_and(|url| boot.is_secret_url(url))),
        (os::CONTAINERD_CONFIG.name, has_secret(spec.containerd_config.as_slice())),
        (os::PRE_JOIN_COMMANDS.name, has_secret(&spec.pre_join_commands)),
        (os::POST_JOIN_COMMANDS.name, has_secret(&spec.post_join_commands)),
    ];
    if let Some((name, _)) = secrets.into_iter().find(|(_, is_secret)| *is_secret) {
        let message = format!("has a login or comes from a Secret, and on EKS {READABLE}; give it without a secret");
        return Err(Problem::new(system_field(name), message));
    }
    if boot.cluster.service_cidr.contains(':') && boot.ip_family == IpFamily::V4 {
        return Err(Problem::new("network.ipFamily", "is IPv4, and the cluster uses IPv6; set it to IPv6+IPv4"));
    }
    Ok(())
}

/// The kubelet's settings that override the image's, with the names of a KubeletConfiguration.
fn kubelet_settings(boot: &Boot) -> Result<Value, Problem> {
    let mut config = json!({
        "clusterDNS": boot.cluster.dns,
        "clusterDomain": boot.cluster.network.domain.as_deref().unwrap_or(DEFAULT_DOMAIN),
        "containerLogMaxSize": kubelet_config::CONTAINER_LOG_MAX_SIZE,
        // The images would limit the pods to the VPC CNI's addresses even where those do not run out.
        "maxPods": kubelet_config::KUBELETS_OWN_MAX_PODS,
    });
    overlay(&mut config, kubelet_config::chosen(boot)?);
    // The kubelet does not start if the period for critical pods is longer than the whole, and the image sets both.
    if config.as_object().is_some_and(|it| it.keys().any(|key| key.starts_with("shutdownGracePeriod"))) {
        kubelet_config::add_graceful_shutdown(&mut config)?;
    }
    Ok(config)
}
