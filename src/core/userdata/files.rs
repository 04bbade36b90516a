//! The files that a node gets, in its userdata or with its first certificate.

use minijinja::context;

use super::{Boot, containerd, kubelet, script, templates};
use crate::api::{
    cluster_network::DEFAULT_DOMAIN,
    config_var::Sensitive,
    host::IpFamily,
    problem::Problem,
    system::{NodeEnvironment, environment},
};

pub const SCRIPT_PATH: &str = "/opt/drover/bin/drover-node";
pub const SETTINGS_PATH: &str = "/etc/drover/node.env";
pub const UNIT_DIRECTORY: &str = "/etc/systemd/system/";
pub const BOOTSTRAP_UNIT: &str = "drover-bootstrap.service";

/// The origin of a file that no setting makes larger.
const BUILT_IN: &str = "drover's own files";

/// Which files stay out of the userdata.
#[derive(Clone, Copy, PartialEq)]
pub enum Withholding {
    Passwords,
    /// For a pool whose userdata would otherwise be too large.
    AllThatCanWait,
}

pub struct File {
    pub path: String,
    pub mode: u32,
    pub content: String,
    /// The setting that this file comes from. The error for oversized userdata names it.
    pub origin: &'static str,
    /// Whether it stays out of the userdata, and reaches the node with its first certificate.
    pub is_withheld: bool,
}

impl File {
    pub fn new(path: impl Into<String>, content: impl Into<String>) -> Self {
        Self { path: path.into(), mode: 0o644, content: content.into(), origin: BUILT_IN, is_withheld: false }
    }

    pub fn unit(name: &str, content: impl Into<String>) -> Self {
        Self::new(format!("{UNIT_DIRECTORY}{name}"), content)
    }

    pub fn executable(self) -> Self {
        Self { mode: 0o755, ..self }
    }

    pub fn private(self) -> Self {
        Self { mode: 0o600, ..self }
    }

    pub fn withheld_if(self, is_withheld: bool) -> Self {
        Self { is_withheld, ..self.private() }
    }

    /// Whether a node needs it neither for its network nor to ask for its certificate.
    fn can_wait(&self) -> bool {
        let needed =
            [SCRIPT_PATH, BOOTSTRAP_UNIT, kubelet::BOOTSTRAP_KUBECONFIG_PATH, kubelet::CA_PATH, "/etc/systemd/network"];
        !needed.iter().any(|part| self.path.contains(part))
    }

    pub fn origin(self, origin: &'static str) -> Self {
        Self { origin, ..self }
    }
}

pub fn all(boot: &Boot, withholding: Withholding) -> Result<Vec<File>, Problem> {
    let environment = boot.environment();
    let kernel_settings = context! { ipv6 => boot.ip_family != IpFamily::V4, system => boot.system.name() };
    let mut files = vec![
        File::new(SCRIPT_PATH, script::bootstrap(boot)).executable(),
        File::unit(BOOTSTRAP_UNIT, include_str!("templates/drover-bootstrap.service")),
        File::new("/etc/modules-load.d/kubelet.conf", "overlay\nbr_netfilter\nnf_conntrack\n"),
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
    files.extend(containerd::files(boot.system_spec, &environment)?);
    files.extend(kubelet::files(boot, &environment)?);

    files.extend(proxy(boot, &environment));
    let logins = script::logins_env(boot, &environment)?;
    if !logins.is_empty() {
        files.push(File::new("/etc/drover/logins.env", logins).withheld_if(true));
    }
    files.extend(of_admin(boot, &environment));
    for file in files.iter_mut().filter(|file| withholding == Withholding::AllThatCanWait && file.can_wait()) {
        file.is_withheld = true;
    }
    let has_withheld_files = files.iter().any(|file| file.is_withheld);
    files.insert(0, File::new(SETTINGS_PATH, script::node_env(boot, &environment, has_withheld_files)?).private());
    Ok(files)
}

/// The files with the pool's own certificates, keys and commands.
pub fn of_admin(boot: &Boot, environment: &NodeEnvironment) -> Vec<File> {
    let mut files = Vec::new();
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
            let file = File::new(format!("/etc/drover/{field}/{index}"), command.expose());
            file.withheld_if(boot.is_from_secret(command)).origin(field)
        }));
    }
    files
}

/// Both bash and systemd read this file, so it keeps to the quoting that they share.
pub fn proxy(boot: &Boot, environment: &NodeEnvironment) -> Option<File> {
    let proxy = environment.http_proxy.as_ref()?;
    let line = |(name, value): (String, String)| {
        let value = ["\\", "\"", "$", "`"].iter().fold(value, |text, c| text.replace(c, &format!("\\{c}")));
        format!("{name}=\"{value}\"\n")
    };
    let text: String = proxy_variables(boot, proxy, &environment.no_proxy).into_iter().map(line).collect();
    Some(File::new("/etc/drover/proxy.env", text).withheld_if(boot.is_secret_url(proxy)))
}

pub fn proxy_variables(boot: &Boot, proxy: &Sensitive, no_proxy: &[String]) -> Vec<(String, String)> {
    let direct = reached_directly(boot, no_proxy).join(",");
    let variables = [("http_proxy", proxy.expose()), ("https_proxy", proxy.expose()), ("no_proxy", &direct)];
    let in_both_cases =
        |(name, value): (&str, &str)| [name.to_owned(), name.to_uppercase()].map(|it| (it, value.to_owned()));
    variables.into_iter().flat_map(in_both_cases).collect()
}

/// The hosts that a node reaches without its proxy.
pub fn reached_directly(boot: &Boot, no_proxy: &[String]) -> Vec<String> {
    let api_server = boot.cluster.api_server.parse::<http::Uri>().ok();
    let api_host = api_server.as_ref().and_then(http::Uri::host).map(|host| host.trim_matches(['[', ']']));
    let always = ["localhost", "127.0.0.1", "::1", "169.254.169.254", ".svc", ".cluster.local"];
    let mut direct: Vec<_> = always.into_iter().chain(api_host).map(str::to_owned).collect();
    direct.splice(..0, no_proxy.to_vec());
    // A CNI plugin inherits containerd's environment, and Calico's calls the API server at its Service.
    direct.extend(boot.cluster.service_addresses.iter().map(ToString::to_string));
    let domain = boot.system_spec.kubelet_config.get("clusterDomain").and_then(|domain| domain.as_str());
    let domain = domain.or(boot.cluster.network.domain.as_deref()).filter(|domain| *domain != DEFAULT_DOMAIN);
    direct.extend(domain.and_then(|domain| environment::no_proxy(&format!(".{domain}")).ok()).unwrap_or_default());
    direct
}
