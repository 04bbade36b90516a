//! The node's script, which is put together from the parts in `node/`, and the settings that it reads.

use std::collections::BTreeSet;

use super::{Boot, kubelet, software::Software, templates};
use crate::api::{
    config_var::Sensitive,
    host::{CloudProvider, HostnameType},
    problem::Problem,
    system::{
        NodeEnvironment,
        OperatingSystem::{Amzn2, Amzn2023, Bottlerocket, Debian, Flatcar, Rhel, RockyLinux, Ubuntu},
        SubscriptionLogin,
    },
};

/// Shell variables and their values.
type Settings = Vec<(&'static str, String)>;

/// The script that userdata writes. It has only the parts that this node uses, because userdata is limited to 16 KiB.
pub fn bootstrap(boot: &Boot) -> String {
    script_of(&bootstrap_parts(boot))
}

/// The script of a spare has one more part, and asks for no certificate.
pub fn for_spare(boot: &Boot, is_beside_nodeadm: bool) -> String {
    let mut parts = if is_beside_nodeadm { nodeadm_parts(boot) } else { bootstrap_parts(boot) };
    parts.retain(|part| *part != include_str!("node/certificate.sh"));
    parts.insert(parts.len() - 1, include_str!("node/spare.sh"));
    script_of(&parts)
}

fn script_of(parts: &[&str]) -> String {
    format!("#!/bin/bash\n{}", code_of(parts))
}

fn bootstrap_parts(boot: &Boot) -> Vec<&'static str> {
    let spec = boot.system_spec;
    let has_commands = !(spec.pre_join_commands.is_empty() && spec.post_join_commands.is_empty());
    let optional = [
        (spec.subscription.is_some(), include_str!("node/subscription.sh")),
        (boot.ca_public_key.is_some(), include_str!("node/ssh_ca.sh")),
        ([Amzn2023, Amzn2, Debian, Flatcar].contains(&boot.system), include_str!("node/interfaces.sh")),
        (has_commands, include_str!("node/commands.sh")),
        (boot.system != Flatcar, include_str!("node/resume.sh")),
        (spec.dist_upgrade_on_boot && boot.system != Flatcar, include_str!("node/upgrade.sh")),
        (spec.uses_instance_store || !boot.mounts.is_empty(), include_str!("node/disks.sh")),
        (!boot.mounts.is_empty(), include_str!("node/volumes.sh")),
        (spec.uses_instance_store, include_str!("node/instance_store.sh")),
    ];
    let mut parts = installing_parts(boot);
    parts.extend(optional.into_iter().filter_map(|(is_used, part)| is_used.then_some(part)));
    parts.extend([
        include_str!("node/identity.sh"),
        include_str!("node/certificate.sh"),
        include_str!("node/start.sh"),
        include_str!("node/watch.sh"),
        include_str!("node/main.sh"),
    ]);
    parts
}

/// The script for EKS's image. It does what nodeadm has no setting for, and reports why the kubelet does not register.
pub fn beside_nodeadm(boot: &Boot) -> String {
    script_of(&nodeadm_parts(boot))
}

fn nodeadm_parts(boot: &Boot) -> Vec<&'static str> {
    let mut parts =
        vec![include_str!("node/common.sh"), include_str!("node/commands.sh"), include_str!("node/watch.sh")];
    parts.extend(boot.ca_public_key.map(|_| include_str!("node/ssh_ca.sh")));
    if !boot.mounts.is_empty() {
        parts.extend([include_str!("node/disks.sh"), include_str!("node/volumes.sh")]);
    }
    parts.extend([include_str!("node/resume.sh"), include_str!("node/nodeadm.sh")]);
    parts
}

/// The file with the settings of [`beside_nodeadm`].
pub fn nodeadm_env(boot: &Boot) -> Result<String, Problem> {
    assignments([("SYSTEM", boot.system.name().to_owned())].into_iter().chain(mounts_setting(boot)).collect())
}

fn mounts_setting(boot: &Boot) -> Option<(&'static str, String)> {
    let lines = boot.mounts.iter().map(|mount| format!("{} {} {}", mount.device, mount.file_system, mount.path));
    (!boot.mounts.is_empty()).then(|| ("MOUNTS", lines.collect::<Vec<_>>().join("\n")))
}

/// The functions of an update, which installs and starts the software with those of [`bootstrap`].
pub fn update() -> String {
    code_of(&[
        include_str!("node/common.sh"),
        include_str!("node/software.sh"),
        include_str!("node/certificate.sh"),
        include_str!("node/start.sh"),
        include_str!("node/watch.sh"),
        include_str!("node/update.sh"),
    ])
}

fn code_of(parts: &[&str]) -> String {
    let lines = parts.iter().flat_map(|part| part.lines()).map(str::trim_start);
    lines.filter(|line| !line.is_empty() && !line.starts_with('#')).flat_map(|line| [line, "\n"]).collect()
}

/// A script that installs a node's software in an image. It has nothing of the cluster, and none of the pool's commands.
pub fn prepare(boot: &Boot, environment: &NodeEnvironment) -> Result<String, Problem> {
    let mut settings = software_settings(boot)?;
    settings.extend(mirror_setting(environment.download_mirror.as_ref()));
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
        Flatcar | Bottlerocket => include_str!("node/flatcar.sh"),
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
pub fn node_env(boot: &Boot, environment: &NodeEnvironment, has_withheld_files: bool) -> Result<String, Problem> {
    let domain = match boot.region {
        "us-east-1" => "ec2.internal".to_owned(),
        region => format!("{region}.compute.internal"),
    };
    let hostname_type = match boot.hostname_type {
        HostnameType::IpName => "ip-name",
        HostnameType::ResourceName => "resource-name",
    };
    let mut settings = software_settings(boot)?;
    settings.extend(mirror_setting(environment.download_mirror.as_ref().filter(|url| !boot.is_secret_url(url))));
    settings.extend([
        ("REGION", boot.region.to_owned()),
        ("STS_HOST", boot.cluster.sts_host.clone()),
        ("HAS_WITHHELD_FILES", has_withheld_files.to_string()),
        ("CLOUD_PROVIDER", cloud_provider_name(boot.cloud_provider).to_owned()),
        ("API_SERVER", boot.cluster.api_server.trim_end_matches('/').to_owned()),
        ("HOSTNAME_TYPE", hostname_type.to_owned()),
        ("NODE_DOMAIN", domain),
        ("NODE_ADDRESSES", kubelet::node_ip_families(boot).to_owned()),
    ]);
    if boot.system_spec.uses_instance_store {
        settings.push(("INSTANCE_STORE", "RAID0".to_owned()));
    }
    settings.extend(mounts_setting(boot));
    if let Some(subscription) = &boot.system_spec.subscription {
        settings.extend(subscription.organization.clone().map(|name| ("RHSM_ORGANIZATION", name)));
        settings.extend(subscription.satellite.clone().map(|host| ("RHSM_SATELLITE", host)));
    }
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
fn software_settings(boot: &Boot) -> Result<Settings, Problem> {
    let software = Software::choose(boot.system, boot.system_spec, boot.defaults, boot.kubelet)?;
    let downloads =
        software.downloads.iter().map(|it| format!("{} {} {} {}", it.name, it.version, it.file, it.checksums));
    Ok(vec![
        ("SYSTEM", boot.system.name().to_owned()),
        ("KUBELET_VERSION", boot.kubelet.to_string()),
        ("DIST_UPGRADE", boot.system_spec.dist_upgrade_on_boot.to_string()),
        ("UNATTENDED_UPGRADES", boot.system_spec.unattended_upgrades.to_string()),
        ("EXTRA_PACKAGES", disk_packages(boot).join(" ")),
        ("DOWNLOADS", downloads.collect::<Vec<_>>().join("\n")),
        ("CONTAINERD_SOURCE", software.containerd_source.to_string()),
        ("CONTAINERD_LEAST", software.suitable_containerd.start.to_string()),
        ("CONTAINERD_BELOW", software.suitable_containerd.end.to_string()),
        ("RUNC_SOURCE", software.runc_source.to_string()),
    ])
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

/// The settings that hold a password. They are withheld from the userdata.
pub fn logins_env(boot: &Boot, environment: &NodeEnvironment) -> Result<String, Problem> {
    let mut settings = match boot.system_spec.subscription.as_ref().map(|it| &it.login) {
        None => Settings::new(),
        Some(SubscriptionLogin::ActivationKey(key)) => vec![("RHSM_ACTIVATION_KEY", key.expose().to_owned())],
        Some(SubscriptionLogin::Password { user, password, auto_attach }) => vec![
            ("RHSM_USER", user.expose().to_owned()),
            ("RHSM_PASSWORD", password.expose().to_owned()),
            ("RHSM_AUTO_ATTACH", auto_attach.to_string()),
        ],
    };
    settings.extend(mirror_setting(environment.download_mirror.as_ref().filter(|url| boot.is_secret_url(url))));
    assignments(settings)
}

fn mirror_setting(url: Option<&Sensitive>) -> Option<(&'static str, String)> {
    url.map(|url| ("DOWNLOAD_MIRROR", url.expose().to_owned()))
}
