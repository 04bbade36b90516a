//! The files that userdata puts on a node.

use minijinja::context;

use super::{Boot, containerd, kubelet, templates, versions};
use crate::api::{
    config_var::Sensitive,
    host::{CloudProvider, HostnameType, IpFamily},
    problem::Problem,
    system::{NodeEnvironment, OperatingSystem, Subscription, SubscriptionLogin},
};

pub const SCRIPT_PATH: &str = "/opt/drover/bin/drover-node";
pub const SETTINGS_PATH: &str = "/etc/drover/node.env";
pub const UNIT_DIRECTORY: &str = "/etc/systemd/system/";
pub const BOOTSTRAP_UNIT: &str = "drover-bootstrap.service";

/// The origin of a file that no setting makes larger.
const BUILT_IN: &str = "drover's own files";

pub struct File {
    pub path: String,
    pub mode: u32,
    pub content: String,
    /// The setting that this file comes from. The error for oversized userdata names it.
    pub origin: &'static str,
}

impl File {
    pub fn new(path: impl Into<String>, content: impl Into<String>) -> Self {
        Self { path: path.into(), mode: 0o644, content: content.into(), origin: BUILT_IN }
    }

    pub fn unit(name: &str, content: impl Into<String>) -> Self {
        Self::new(format!("{UNIT_DIRECTORY}{name}"), content)
    }

    pub fn private(self) -> Self {
        Self { mode: 0o600, ..self }
    }

    pub fn origin(self, origin: &'static str) -> Self {
        Self { origin, ..self }
    }
}

pub fn all(boot: &Boot) -> Result<Vec<File>, Problem> {
    let environment = boot.system_spec.environment.or(&boot.defaults.environment);
    let kernel_settings = context! { ipv6 => boot.ip_family != IpFamily::V4, system => boot.system.name() };
    let mut files = vec![
        File::new(SETTINGS_PATH, node_env(boot, &environment)?).private(),
        File { mode: 0o755, ..File::new(SCRIPT_PATH, script(boot.system)) },
        File::unit(BOOTSTRAP_UNIT, include_str!("templates/drover-bootstrap.service")),
        File::new("/etc/modules-load.d/kubelet.conf", "overlay\nbr_netfilter\n"),
        File::new(
            "/etc/sysctl.d/99-kubelet.conf",
            templates::render(include_str!("templates/sysctl.conf.j2"), kernel_settings)?,
        ),
        // Without these, a restart of systemd-networkd drops the CNI's routes and rules,
        // and udev changes the address of a pod's interface after the CNI has noted it.
        File::new(
            "/etc/systemd/networkd.conf.d/drover.conf",
            "[Network]\nManageForeignRoutes=no\nManageForeignRoutingPolicyRules=no\n",
        ),
        File::new("/etc/systemd/network/10-drover-veth.link", "[Match]\nDriver=veth\n[Link]\nMACAddressPolicy=none\n"),
    ];
    files.extend(containerd::files(&environment)?);
    files.extend(kubelet::files(boot, &environment)?);

    if let Some(proxy) = &environment.http_proxy {
        files.push(File::new("/etc/drover/proxy.env", proxy_env(boot, proxy, &environment.no_proxy)).private());
    }
    if !environment.ca_certificates.is_empty() {
        files
            .push(File::new("/etc/drover/extra-ca.pem", environment.ca_certificates.concat()).origin("caCertificates"));
    }
    if let Some(key) = boot.ca_public_key {
        files.push(File::new("/etc/drover/ssh-ca.pub", format!("{key}\n")).origin("caPublicKey"));
    }
    let spec = boot.system_spec;
    for (field, commands) in
        [("preJoinCommands", &spec.pre_join_commands), ("postJoinCommands", &spec.post_join_commands)]
    {
        files.extend(commands.iter().enumerate().map(|(index, command)| {
            File::new(format!("/etc/drover/{field}/{index}"), command.expose()).private().origin(field)
        }));
    }
    Ok(files)
}

/// The shared script with one system's part in it. Comments are removed, because userdata is limited to 16 KiB.
fn script(system: OperatingSystem) -> String {
    use OperatingSystem::{Amzn2, Amzn2023, Debian, Flatcar, Rhel, RockyLinux, Ubuntu};
    let system_part = match system {
        Ubuntu | Debian => include_str!("node/apt.sh"),
        Amzn2023 | Amzn2 | RockyLinux | Rhel => include_str!("node/rpm.sh"),
        Flatcar => include_str!("node/flatcar.sh"),
    };
    let parts = [
        include_str!("node/common.sh"),
        system_part,
        include_str!("node/install.sh"),
        include_str!("node/watch.sh"),
        include_str!("node/main.sh"),
    ];
    let code = parts.into_iter().flat_map(str::lines).filter(|line| !line.trim_start().starts_with('#'));
    std::iter::once("#!/bin/bash").chain(code).flat_map(|line| [line, "\n"]).collect()
}

pub fn cloud_provider_name(provider: CloudProvider) -> &'static str {
    match provider {
        CloudProvider::None => "none",
        CloudProvider::InTree => "aws",
        CloudProvider::External => "external",
    }
}

/// The script's settings.
fn node_env(boot: &Boot, environment: &NodeEnvironment) -> Result<String, Problem> {
    let containerd = versions::containerd(boot.kubelet);
    let version = boot.kubelet.to_string();
    let domain = match boot.region {
        "us-east-1" => "ec2.internal".to_owned(),
        region => format!("{region}.compute.internal"),
    };
    let hostname_type = match boot.hostname_type {
        HostnameType::IpName => "ip-name",
        HostnameType::ResourceName => "resource-name",
    };
    let mut settings = vec![
        ("SYSTEM", boot.system.name()),
        ("KUBELET_VERSION", &version),
        ("KUBELET_CHECKSUM", if boot.kubelet.minor >= versions::SHA256_CHECKSUMS { "sha256" } else { "sha1" }),
        ("CLOUD_PROVIDER", cloud_provider_name(boot.cloud_provider)),
        ("API_SERVER", boot.cluster.api_server.trim_end_matches('/')),
        ("HOSTNAME_TYPE", hostname_type),
        ("NODE_DOMAIN", &domain),
        ("NODE_ADDRESSES", kubelet::node_ip_families(boot)),
        ("DIST_UPGRADE", bool_text(boot.system_spec.dist_upgrade_on_boot)),
        ("UNATTENDED_UPGRADES", bool_text(boot.system_spec.unattended_upgrades)),
        ("CONTAINERD_LEAST", containerd.suitable.start),
        ("CONTAINERD_BELOW", containerd.suitable.end),
        ("CONTAINERD_VERSION", containerd.release),
        ("RUNC_VERSION", versions::RUNC),
        ("CNI_VERSION", versions::CNI_PLUGINS),
    ];
    if !versions::has_in_tree_provider(boot.kubelet) {
        settings.push(("ECR_PROVIDER_VERSION", versions::ECR_PROVIDER));
    }
    settings.extend(environment.download_mirror.iter().map(|mirror| ("DOWNLOAD_MIRROR", mirror.expose())));
    settings.extend(boot.system_spec.subscription.iter().flat_map(subscription_settings));

    let assign = |(name, value): (&str, &str)| match templates::shell(value) {
        Some(value) => Ok(format!("{name}={value}\n")),
        None => Err(Problem::new("userdata", format!("the value for {name} holds a NUL character; remove it"))),
    };
    settings.into_iter().map(assign).collect()
}

fn bool_text(flag: bool) -> &'static str {
    if flag { "true" } else { "false" }
}

fn subscription_settings(subscription: &Subscription) -> Vec<(&'static str, &str)> {
    let mut settings = match &subscription.login {
        SubscriptionLogin::ActivationKey(key) => vec![("RHSM_ACTIVATION_KEY", key.expose())],
        SubscriptionLogin::Password { user, password, auto_attach } => vec![
            ("RHSM_USER", user.expose()),
            ("RHSM_PASSWORD", password.expose()),
            ("RHSM_AUTO_ATTACH", bool_text(*auto_attach)),
        ],
    };
    settings.extend(subscription.organization.as_deref().map(|name| ("RHSM_ORGANIZATION", name)));
    settings.extend(subscription.satellite.as_deref().map(|host| ("RHSM_SATELLITE", host)));
    settings
}

/// Both bash and systemd read this file, so it keeps to the quoting that they share.
fn proxy_env(boot: &Boot, proxy: &Sensitive, no_proxy: &[String]) -> String {
    let api_server = boot.cluster.api_server.parse::<http::Uri>().ok();
    let api_host = api_server.as_ref().and_then(http::Uri::host).map(|host| host.trim_matches(['[', ']']));
    let always = ["localhost", "127.0.0.1", "::1", "169.254.169.254", ".svc", ".cluster.local"];
    let direct: Vec<_> = no_proxy.iter().map(String::as_str).chain(always).chain(api_host).collect();
    let direct = direct.join(",");

    let mut text = String::new();
    for (name, value) in [("http_proxy", proxy.expose()), ("https_proxy", proxy.expose()), ("no_proxy", &direct)] {
        let value = ["\\", "\"", "$", "`"].iter().fold(value.to_owned(), |text, c| text.replace(c, &format!("\\{c}")));
        text += &format!("{name}=\"{value}\"\n{}=\"{value}\"\n", name.to_uppercase());
    }
    text
}
