//! A node's userdata: the templates, the table of kubelet versions, and the diagnosis of a failed boot.
//!
//! [`files`] lists what goes on the node's disk. That list is the same for every operating system, except for the
//! parts of the [`script`]. [`document`] wraps it for cloud-init or Ignition, unless an admin gives a [`custom_template`].
//! The files that hold passwords are [`withheld`] from it. An [`update`] brings the same files to a running node.
//!
//! That is the setup script's [`family`] of systems. The two families in [`eks`] have the kubelet in their images.

mod containerd;
pub mod custom_template;
pub mod diagnosis;
mod document;
mod eks;
pub mod family;
mod files;
mod kubelet;
pub mod kubelet_config;
mod merge;
mod script;
pub mod software;
pub mod spare;
mod templates;
#[cfg(test)]
mod tests;
pub mod update;
pub mod versions;
pub mod withheld;

use std::{cmp::Reverse, collections::BTreeMap, net::IpAddr};

use serde::{Deserialize, Serialize};

use self::{
    document::{Document, gzip},
    files::{File, Withholding},
    kubelet_config::InstanceSize,
    withheld::Withheld,
};
use crate::api::{
    cluster_network::ClusterNetwork,
    config_var::Sensitive,
    host::{CloudProvider, HostnameType, IpFamily, Taint},
    joining::{Family, Joining},
    kubelet_settings::KubeletSettings,
    object::StringMap,
    problem::Problem,
    provider_fields::metadata_options,
    system::{NodeEnvironment, OperatingSystem, SystemSpec, runtime::Release},
    time::Time,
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
    pub network: ClusterNetwork,
    /// The addresses of the Service `kubernetes`. They are looked up only for nodes that have a proxy.
    pub service_addresses: Vec<IpAddr>,
    /// The host to which drover sends a node's proof of identity. The node signs for it, and never connects to it.
    pub sts_host: String,
    /// The range of Service addresses, which only EKS tells.
    pub service_cidr: String,
    /// When the newest CA became valid, if EKS rotates them.
    pub ca_created_at: Option<Time>,
}

/// The controller's defaults for every pool.
#[derive(Clone, Debug, Default)]
pub struct NodeDefaults {
    pub joining: Joining,
    pub environment: NodeEnvironment,
    pub feature_gates: BTreeMap<String, bool>,
    pub containerd: Option<Release>,
    pub runc: Option<Release>,
    pub metadata_hop_limit: Option<i32>,
}

impl NodeDefaults {
    /// The metadata hop limit of a pool that writes none.
    pub fn hop_limit(&self) -> i32 {
        self.metadata_hop_limit.or(metadata_options::HOP_LIMIT.default_value()).unwrap_or(1)
    }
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
    /// The texts that the spec has taken from Secrets.
    pub from_secrets: &'a [Sensitive],
    pub cluster: &'a ClusterAccess,
    pub token: &'a Sensitive,
    pub expand_template: ExpandTemplate,
}

impl Boot<'_> {
    fn family(&self) -> Result<Family, Problem> {
        self.defaults.joining.family(self.system)
    }

    fn environment(&self) -> NodeEnvironment {
        self.system_spec.environment.or(&self.defaults.environment)
    }

    /// Reading a field may trim its text or add a scheme to it, so the two need not be equal.
    fn is_from_secret(&self, text: &Sensitive) -> bool {
        let secrets = self.from_secrets.iter().map(|secret| secret.expose().trim().trim_end_matches('/'));
        secrets.filter(|secret| !secret.is_empty()).any(|secret| text.expose().contains(secret))
    }

    fn is_secret_url(&self, url: &Sensitive) -> bool {
        url.expose().contains('@') || self.is_from_secret(url)
    }
}

/// Gives the output of an admin's template for these variables, or says what is wrong with it.
pub type ExpandTemplate = fn(&str, &serde_json::Value) -> Result<String, String>;

#[derive(Clone, Debug, PartialEq)]
pub struct Userdata {
    pub document: Document,
    /// `None` if the node needs no token.
    pub admission: Option<Admission>,
    pub withheld_paths: Vec<String>,
}

/// What the instances of a launch must show for their first certificate, and what they get with it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Admission {
    /// It is false for an admin's template that joins in its own way.
    pub requires_proof: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub withheld: Option<Withheld>,
}

impl Admission {
    pub fn is_by_token_alone(&self) -> bool {
        *self == Self::default()
    }
}

/// The same `boot` always gives the same bytes, as a launch that is sent again must be identical.
pub fn render(boot: &Boot) -> Result<Userdata, Problem> {
    versions::check(boot.kubelet).map_err(|why| Problem::new(VERSION_FIELD, why))?;
    let (document, files) = match boot.family()? {
        Family::SetupScript => return render_withholding(boot, Withholding::Passwords),
        Family::Nodeadm => eks::nodeadm::render(boot)?,
        Family::Bottlerocket => (eks::bottlerocket::render(boot)?, Vec::new()),
    };
    if document.bytes.len() > MAX_BYTES {
        return Err(too_large(boot, &files, document.bytes.len()));
    }
    Ok(Userdata { document, admission: None, withheld_paths: Vec::new() })
}

fn render_withholding(boot: &Boot, withholding: Withholding) -> Result<Userdata, Problem> {
    let (withheld, files): (Vec<_>, Vec<_>) =
        files::all(boot, withholding)?.into_iter().partition(|file| file.is_withheld);
    let built_in = match boot.system {
        OperatingSystem::Flatcar => document::ignition(boot, &files),
        _ => document::cloud_config(boot, &files)?,
    };
    let document = match &boot.system_spec.userdata_template {
        Some(template) => custom_template::render(template, boot, &files, &built_in)?,
        None => built_in,
    };
    let requires_proof = document.text.expose().contains(files::SCRIPT_PATH);
    if document.bytes.len() > MAX_BYTES {
        return match withholding {
            Withholding::Passwords if requires_proof => render_withholding(boot, Withholding::AllThatCanWait),
            _ => Err(too_large(boot, &files, document.bytes.len())),
        };
    }
    let admission = Some(Admission { requires_proof, withheld: Withheld::pack(&withheld)? });
    Ok(Userdata { document, admission, withheld_paths: withheld.into_iter().map(|file| file.path).collect() })
}

/// A script that installs this node's software in an image, so that a node from that image downloads nothing.
pub fn prepare_script(boot: &Boot) -> Result<Sensitive, Problem> {
    versions::check(boot.kubelet).map_err(|why| Problem::new(VERSION_FIELD, why))?;
    if boot.family()? != Family::SetupScript {
        return Err(Problem::new("operatingSystem", "the images for EKS have the node's software; prepare none"));
    }
    script::prepare(boot, &boot.environment()).map(Sensitive::new)
}

fn too_large(boot: &Boot, files: &[File], size: usize) -> Problem {
    let keys = boot.ssh_public_keys.iter().map(|key| ("sshPublicKeys", key.as_str()));
    let template = boot.system_spec.userdata_template.iter().map(|text| ("userdataTemplate", text.expose()));
    let settings = serde_json::json!(boot.system_spec.settings).to_string();
    let settings = (!boot.system_spec.settings.is_empty()).then_some(("settings", settings.as_str()));
    let largest = largest_parts(
        keys.chain(template).chain(settings).chain(files.iter().map(|it| (it.origin, it.content.as_str()))),
    );
    Problem::new("userdata", format!("is {size} bytes, and EC2 takes at most {MAX_BYTES}. {largest}"))
}

/// Advice on which of these settings to shorten, given the texts that come from each.
fn largest_parts<'a>(texts: impl Iterator<Item = (&'static str, &'a str)>) -> String {
    let mut by_origin = BTreeMap::<_, String>::new();
    for (origin, text) in texts {
        by_origin.entry(origin).or_default().push_str(text);
    }
    let mut parts: Vec<_> = by_origin.into_iter().map(|(origin, text)| (origin, gzip(&text).len())).collect();
    parts.sort_by_key(|(_, size)| Reverse(*size));
    let largest: Vec<_> = parts.iter().take(4).map(|(origin, size)| format!("{origin} {size}")).collect();
    format!(
        "The largest parts, in compressed bytes: {}. Shorten one, or put it in the image or in a file that a command \
         downloads",
        largest.join(", ")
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
    if system == OperatingSystem::Amzn2 {
        let is_deprecated = kubelet.minor >= versions::CGROUP_V1_DEPRECATED;
        let also = if is_deprecated { ", and this kubelet may refuse its cgroup v1" } else { "" };
        warnings.push(format!("amzn2 has had no security updates since 30 June 2026{also}; use amzn2023"));
    }
    if kubelet.minor > versions::NEWEST {
        warnings.push(format!(
            "kubelet {kubelet} is newer than this drover knows, so it is set up like 1.{}; try it on one node first",
            versions::NEWEST
        ));
    }
    warnings
}
