//! A node's userdata: the templates, the table of kubelet versions, and the diagnosis of a failed boot.
//!
//! [`files`] lists what goes on the node's disk. That list is the same for every operating system, except for the
//! parts of the [`script`]. [`document`] wraps it for cloud-init or Ignition, unless an admin gives a [`custom_template`].

mod containerd;
pub mod custom_template;
pub mod diagnosis;
mod document;
mod files;
mod kubelet;
pub mod kubelet_config;
mod merge;
mod script;
mod templates;
#[cfg(test)]
mod tests;
pub mod versions;

use std::{cmp::Reverse, collections::BTreeMap, net::IpAddr};

use self::{document::gzip, files::File, kubelet_config::InstanceSize};
use crate::api::{
    config_var::Sensitive,
    host::{CloudProvider, HostnameType, IpFamily, Taint},
    kubelet_settings::KubeletSettings,
    object::StringMap,
    problem::Problem,
    system::{NodeEnvironment, OperatingSystem, SystemSpec, runtime::Release},
    version::KubeVersion,
    volume::Mount,
};

/// EC2's limit, before base64.
pub const MAX_BYTES: usize = 16 * 1024;

const VERSION_FIELD: &str = "versions.kubelet";

/// How a node finds its cluster.
#[derive(Clone, Debug)]
pub struct ClusterAccess {
    pub api_server: String,
    pub ca_pem: String,
    pub dns: Vec<IpAddr>,
    /// The addresses of the Service `kubernetes`. They are looked up only for nodes that have a proxy.
    pub service_addresses: Vec<IpAddr>,
}

/// The controller's defaults for every pool.
#[derive(Clone, Debug, Default)]
pub struct NodeDefaults {
    pub environment: NodeEnvironment,
    pub feature_gates: BTreeMap<String, bool>,
    pub containerd: Option<Release>,
    pub runc: Option<Release>,
}

/// Everything that the userdata of one launch depends on.
#[derive(Clone, Copy, Debug)]
pub struct Boot<'a> {
    pub system: OperatingSystem,
    pub system_spec: &'a SystemSpec,
    pub defaults: &'a NodeDefaults,
    pub kubelet: &'a KubeVersion,
    pub kubelet_settings: &'a KubeletSettings,
    pub cloud_provider: CloudProvider,
    pub region: &'a str,
    pub size: InstanceSize,
    pub mounts: &'a [Mount],
    pub hostname_type: HostnameType,
    pub ip_family: IpFamily,
    pub ssh_public_keys: &'a [String],
    pub ca_public_key: Option<&'a str>,
    /// `overwriteCloudConfig`. Only the in-tree provider reads it.
    pub cloud_config: Option<&'a Sensitive>,
    /// The Node's labels. The kubelet registers with those that it may set.
    pub labels: &'a StringMap,
    pub taints: &'a [Taint],
    pub cluster: &'a ClusterAccess,
    pub token: &'a Sensitive,
    pub expand_template: ExpandTemplate,
}

impl Boot<'_> {
    fn environment(&self) -> NodeEnvironment {
        self.system_spec.environment.or(&self.defaults.environment)
    }
}

/// Gives the output of an admin's template for these variables, or says what is wrong with it.
pub type ExpandTemplate = fn(&str, &serde_json::Value) -> Result<String, String>;

#[derive(Clone, PartialEq, Eq)]
pub struct Userdata {
    /// The document, for people to read.
    pub text: Sensitive,
    /// What EC2 gets, before base64.
    pub bytes: Vec<u8>,
}

impl std::fmt::Debug for Userdata {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "<{} bytes of userdata>", self.bytes.len())
    }
}

/// The same `boot` always gives the same bytes, as a launch that is sent again must be identical.
pub fn render(boot: &Boot) -> Result<Userdata, Problem> {
    versions::check(boot.kubelet).map_err(|why| Problem::new(VERSION_FIELD, why))?;
    let files = files::all(boot)?;
    let built_in = match boot.system {
        OperatingSystem::Flatcar => document::ignition(boot, &files),
        _ => document::cloud_config(boot, &files)?,
    };
    let userdata = match &boot.system_spec.userdata_template {
        Some(template) => custom_template::render(template, boot, &files, &built_in)?,
        None => built_in,
    };
    if userdata.bytes.len() > MAX_BYTES {
        return Err(too_large(boot, &files, userdata.bytes.len()));
    }
    Ok(userdata)
}

/// A script that installs this node's software in an image, so that a node from that image downloads nothing.
pub fn prepare_script(boot: &Boot) -> Result<Sensitive, Problem> {
    versions::check(boot.kubelet).map_err(|why| Problem::new(VERSION_FIELD, why))?;
    script::prepare(boot, &boot.environment()).map(Sensitive::new)
}

fn too_large(boot: &Boot, files: &[File], size: usize) -> Problem {
    let mut texts = BTreeMap::from([("sshPublicKeys", boot.ssh_public_keys.join("\n"))]);
    texts.extend(boot.system_spec.userdata_template.iter().map(|text| ("userdataTemplate", text.expose().to_owned())));
    for file in files {
        texts.entry(file.origin).or_default().push_str(&file.content);
    }
    texts.retain(|_, text| !text.is_empty());
    let mut parts: Vec<_> = texts.into_iter().map(|(origin, text)| (origin, gzip(&text).len())).collect();
    parts.sort_by_key(|(_, size)| Reverse(*size));
    let largest: Vec<_> = parts.iter().take(4).map(|(origin, size)| format!("{origin} {size}")).collect();
    Problem::new(
        "userdata",
        format!(
            "is {size} bytes, and EC2 takes at most {MAX_BYTES}. The largest parts, in compressed bytes: {}. Shorten \
             one, or put it in the image or in a file that a command downloads",
            largest.join(", ")
        ),
    )
}

/// Warnings about a system and a kubelet version that may not work together.
pub fn warnings(system: OperatingSystem, kubelet: &KubeVersion) -> Vec<String> {
    let mut warnings = Vec::new();
    if system != OperatingSystem::Amzn2 && kubelet.minor < versions::CGROUP_V2 {
        warnings.push(format!(
            "kubelet {kubelet} needs cgroup v1, and current {} images boot with cgroup v2; \
             use kubelet 1.{} or later, or an ami with cgroup v1",
            system.name(),
            versions::CGROUP_V2
        ));
    }
    if system == OperatingSystem::Amzn2 && kubelet.minor >= versions::CGROUP_V1_DEPRECATED {
        warnings.push(format!("amzn2 boots with cgroup v1, which kubelet {kubelet} has deprecated; use amzn2023"));
    }
    warnings
}
