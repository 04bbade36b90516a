//! The node's script, which is put together from the parts in `node/`, and the settings that it reads.

use std::collections::BTreeSet;

use super::{Boot, kubelet, templates, versions};
use crate::api::{
    host::{CloudProvider, HostnameType},
    problem::Problem,
    system::{
        NodeEnvironment,
        OperatingSystem::{Amzn2, Amzn2023, Debian, Flatcar, Rhel, RockyLinux, Ubuntu},
        Subscription, SubscriptionLogin,
        runtime::Release,
    },
};

/// Shell variables and their values.
type Settings = Vec<(&'static str, String)>;

/// The script that userdata writes. It has only the parts that this node uses, because userdata is limited to 16 KiB.
pub fn bootstrap(boot: &Boot, environment: &NodeEnvironment) -> String {
    let spec = boot.system_spec;
    let has_commands = !(spec.pre_join_commands.is_empty() && spec.post_join_commands.is_empty());
    let optional = [
        (spec.subscription.is_some(), include_str!("node/subscription.sh")),
        (boot.ca_public_key.is_some(), include_str!("node/ssh_ca.sh")),
        ([Amzn2023, Debian, Flatcar].contains(&boot.system), include_str!("node/interfaces.sh")),
        (has_commands, include_str!("node/commands.sh")),
        (spec.dist_upgrade_on_boot && boot.system != Flatcar, include_str!("node/upgrade.sh")),
        (environment.download_mirror.is_some(), include_str!("node/mirror.sh")),
        (spec.uses_instance_store || !boot.mounts.is_empty(), include_str!("node/disks.sh")),
        (!boot.mounts.is_empty(), include_str!("node/volumes.sh")),
        (spec.uses_instance_store, include_str!("node/instance_store.sh")),
    ];
    let mut parts = installing_parts(boot);
    parts.extend(optional.into_iter().filter_map(|(is_used, part)| is_used.then_some(part)));
    parts.extend([
        include_str!("node/identity.sh"),
        include_str!("node/start.sh"),
        include_str!("node/watch.sh"),
        include_str!("node/main.sh"),
    ]);
    let lines = parts.into_iter().flat_map(str::lines).map(str::trim_start);
    let code = lines.filter(|line| !line.is_empty() && !line.starts_with('#'));
    std::iter::once("#!/bin/bash").chain(code).flat_map(|line| [line, "\n"]).collect()
}

/// A script that installs a node's software in an image. It has nothing of the cluster, and none of the pool's commands.
pub fn prepare(boot: &Boot, environment: &NodeEnvironment) -> Result<String, Problem> {
    let mut settings = software_settings(boot, environment)?;
    settings.push(("EXTRA_CA", environment.ca_certificates.concat()));
    let mut script = format!(
        "#!/bin/bash\n# Prepares an image of {} for kubelet {}. Run it as root.\n{}",
        boot.system.name(),
        boot.kubelet,
        assignments(settings)?
    );
    if let Some(proxy) = &environment.http_proxy {
        let proxy = proxy.expose().to_owned();
        let direct = environment.no_proxy.join(",");
        script += &assignments(vec![("http_proxy", proxy.clone()), ("https_proxy", proxy), ("no_proxy", direct)])?;
        script += "export http_proxy https_proxy no_proxy\n";
    }
    for part in installing_parts(boot).into_iter().chain([include_str!("node/prepare.sh")]) {
        script += part.trim_start_matches("#!/bin/bash");
    }
    Ok(script)
}

fn installing_parts(boot: &Boot) -> Vec<&'static str> {
    let of_system = match boot.system {
        Ubuntu | Debian => include_str!("node/apt.sh"),
        Amzn2023 | Amzn2 | RockyLinux | Rhel => include_str!("node/rpm.sh"),
        Flatcar => include_str!("node/flatcar.sh"),
    };
    vec![include_str!("node/common.sh"), of_system, include_str!("node/software.sh")]
}

pub fn cloud_provider_name(provider: CloudProvider) -> &'static str {
    match provider {
        CloudProvider::None => "none",
        CloudProvider::InTree => "aws",
        CloudProvider::External => "external",
    }
}

/// The file with the settings of [`bootstrap`].
pub fn node_env(boot: &Boot, environment: &NodeEnvironment) -> Result<String, Problem> {
    let domain = match boot.region {
        "us-east-1" => "ec2.internal".to_owned(),
        region => format!("{region}.compute.internal"),
    };
    let hostname_type = match boot.hostname_type {
        HostnameType::IpName => "ip-name",
        HostnameType::ResourceName => "resource-name",
    };
    let mut settings = software_settings(boot, environment)?;
    settings.extend([
        ("CLOUD_PROVIDER", cloud_provider_name(boot.cloud_provider).to_owned()),
        ("API_SERVER", boot.cluster.api_server.trim_end_matches('/').to_owned()),
        ("HOSTNAME_TYPE", hostname_type.to_owned()),
        ("NODE_DOMAIN", domain),
        ("NODE_ADDRESSES", kubelet::node_ip_families(boot).to_owned()),
    ]);
    if boot.system_spec.uses_instance_store {
        settings.push(("INSTANCE_STORE", "RAID0".to_owned()));
    }
    if !boot.mounts.is_empty() {
        let lines = boot.mounts.iter().map(|mount| format!("{} {} {}", mount.device, mount.file_system, mount.path));
        settings.push(("MOUNTS", lines.collect::<Vec<_>>().join("\n")));
    }
    settings.extend(boot.system_spec.subscription.iter().flat_map(subscription_settings));
    assignments(settings)
}

fn assignments(settings: Settings) -> Result<String, Problem> {
    let assign = |(name, value): (&str, String)| match templates::shell(&value) {
        Some(value) => Ok(format!("{name}={value}\n")),
        None => Err(Problem::new("userdata", format!("the value for {name} holds a NUL character; remove it"))),
    };
    settings.into_iter().map(assign).collect()
}

/// What a node installs, and from where.
fn software_settings(boot: &Boot, environment: &NodeEnvironment) -> Result<Settings, Problem> {
    let checksum = if boot.kubelet.minor >= versions::SHA256_CHECKSUMS { "sha256" } else { "sha1" };
    let mut settings = vec![
        ("SYSTEM", boot.system.name().to_owned()),
        ("KUBELET_VERSION", boot.kubelet.to_string()),
        ("KUBELET_CHECKSUM", checksum.to_owned()),
        ("CNI_VERSION", versions::CNI_PLUGINS.to_owned()),
        ("DIST_UPGRADE", boot.system_spec.dist_upgrade_on_boot.to_string()),
        ("UNATTENDED_UPGRADES", boot.system_spec.unattended_upgrades.to_string()),
        ("EXTRA_PACKAGES", disk_packages(boot).join(" ")),
    ];
    if !versions::has_in_tree_provider(boot.kubelet) {
        settings.push(("ECR_PROVIDER_VERSION", versions::ECR_PROVIDER.to_owned()));
    }
    settings.extend(runtime_settings(boot, environment)?);
    settings.extend(environment.download_mirror.iter().map(|mirror| ("DOWNLOAD_MIRROR", mirror.expose().to_owned())));
    Ok(settings)
}

/// These have the same names on every system.
fn disk_packages(boot: &Boot) -> Vec<&'static str> {
    let mut packages = BTreeSet::new();
    if boot.system_spec.uses_instance_store {
        packages.extend(["e2fsprogs", "mdadm"]);
    }
    for mount in boot.mounts {
        packages.extend(["nvme-cli", if mount.file_system == "xfs" { "xfsprogs" } else { "e2fsprogs" }]);
    }
    packages.into_iter().collect()
}

fn runtime_settings(boot: &Boot, environment: &NodeEnvironment) -> Result<Settings, Problem> {
    let (spec, containerd) = (boot.system_spec, versions::containerd(boot.kubelet));
    let suitable = &containerd.suitable;
    if let Some(release) = spec.containerd_version.filter(|release| !suitable.contains(release)) {
        let fix = format!("choose one from {} and below {}", suitable.start, suitable.end);
        let message = format!("containerd {release} does not work with kubelet {}; {fix}", boot.kubelet);
        return Err(Problem::new("operatingSystemSpec.containerdVersion", message));
    }
    // The flag is for all pools, and some of them may have a kubelet that its release does not suit.
    let chosen_containerd = spec.containerd_version.or(boot.defaults.containerd.filter(|it| suitable.contains(it)));
    let chosen_runc = spec.runc_version.or(boot.defaults.runc);
    let containerd_source = match boot.system {
        _ if chosen_containerd.is_some() => "download",
        // Debian's packages lack fixes for container escapes. The other systems backport theirs.
        Debian => "download",
        Ubuntu | Amzn2023 | Amzn2 => "package",
        RockyLinux | Rhel | Flatcar => "image",
    };
    let mut settings = vec![
        ("CONTAINERD_SOURCE", containerd_source.to_owned()),
        ("CONTAINERD_LEAST", suitable.start.to_string()),
        ("CONTAINERD_BELOW", suitable.end.to_string()),
        ("CONTAINERD_VERSION", chosen_containerd.unwrap_or(containerd.release).to_string()),
        ("RUNC_SOURCE", if chosen_runc.is_some() { "download" } else { "containerd" }.to_owned()),
        ("RUNC_VERSION", chosen_runc.unwrap_or(versions::RUNC).to_string()),
    ];
    if environment.download_mirror.is_some() {
        let unless_chosen =
            |earlier: Release, chosen: Option<_>| chosen.map_or_else(|| earlier.to_string(), |_| String::new());
        settings.push(("EARLIER_CONTAINERD", unless_chosen(containerd.earlier, chosen_containerd)));
        settings.push(("EARLIER_RUNC", unless_chosen(versions::EARLIER_RUNC, chosen_runc)));
    }
    Ok(settings)
}

fn subscription_settings(subscription: &Subscription) -> Settings {
    let mut settings = match &subscription.login {
        SubscriptionLogin::ActivationKey(key) => vec![("RHSM_ACTIVATION_KEY", key.expose().to_owned())],
        SubscriptionLogin::Password { user, password, auto_attach } => vec![
            ("RHSM_USER", user.expose().to_owned()),
            ("RHSM_PASSWORD", password.expose().to_owned()),
            ("RHSM_AUTO_ATTACH", auto_attach.to_string()),
        ],
    };
    settings.extend(subscription.organization.clone().map(|name| ("RHSM_ORGANIZATION", name)));
    settings.extend(subscription.satellite.clone().map(|host| ("RHSM_SATELLITE", host)));
    settings
}
