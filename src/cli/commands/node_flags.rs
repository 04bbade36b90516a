//! Flags that set defaults for every node. A pool's `operatingSystemSpec` overrides them field by field.

use std::{fs, path::PathBuf};

use anyhow::{Context, anyhow};

use crate::{
    api::{
        joining::{Joining, eks_cluster_name},
        kubelet_settings::feature_gate,
        problem::quoted,
        system::{
            NodeEnvironment, environment,
            registry::{self, RegistryMirror},
            runtime::Release,
        },
    },
    userdata::NodeDefaults,
};

// The values are checked in `defaults` and not by clap, whose errors quote the value and could show a password.
#[derive(Clone, Default, clap::Args)]
#[command(next_help_heading = "Node defaults")]
pub struct NodeFlags {
    /// The name of the EKS cluster; nodes then join by their IAM role, from EKS's images
    #[arg(long, value_name = "NAME", value_parser = eks_cluster_name)]
    eks_cluster: Option<String>,

    /// Proxy for a node's downloads, containerd and kubelet
    #[arg(long, value_name = "URL", env = "DROVER_NODE_HTTP_PROXY", hide_env_values = true)]
    node_http_proxy: Option<String>,

    /// Hosts, domains and ranges that nodes reach without the proxy, separated by commas
    #[arg(long, value_name = "HOSTS")]
    node_no_proxy: Option<String>,

    /// Mirrors of Docker Hub, separated by commas
    #[arg(long, value_name = "URLS", value_delimiter = ',')]
    node_registry_mirrors: Vec<String>,

    /// Mirror of one registry; may be repeated
    #[arg(long, value_name = "REGISTRY=URL")]
    node_containerd_registry_mirrors: Vec<String>,

    /// Registries that nodes may reach by plain HTTP or with an unverified certificate, separated by commas
    #[arg(long, value_name = "HOSTS", value_delimiter = ',')]
    node_insecure_registries: Vec<String>,

    /// Docker config.json with the logins that nodes use to pull images
    #[arg(long, value_name = "FILE")]
    node_registry_credentials_file: Option<PathBuf>,

    /// Image for pod sandboxes [default: containerd's own]
    #[arg(long, value_name = "IMAGE")]
    node_pause_image: Option<String>,

    /// Kubelet feature gates, separated by commas
    #[arg(long, value_name = "GATE=BOOL", value_delimiter = ',')]
    node_kubelet_feature_gates: Vec<String>,

    /// Release of containerd that nodes download, unless it does not suit their kubelet [default: depends on the system]
    #[arg(long, value_name = "VERSION")]
    node_default_containerd_version: Option<String>,

    /// Release of runc that nodes download [default: depends on the system]
    #[arg(long, value_name = "VERSION")]
    node_default_runc_version: Option<String>,

    /// Nodes fetch https://HOST/PATH from URL/HOST/PATH instead
    #[arg(long, value_name = "URL", env = "DROVER_NODE_DOWNLOAD_MIRROR", hide_env_values = true)]
    node_download_mirror: Option<String>,

    /// PEM file with more certificate authorities for nodes to trust
    #[arg(long, value_name = "FILE")]
    node_extra_ca_file: Option<PathBuf>,
}

impl std::fmt::Debug for NodeFlags {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        // The URLs may hold passwords.
        f.debug_struct("NodeFlags").finish_non_exhaustive()
    }
}

type Parser<T> = fn(&str) -> Result<T, String>;

impl NodeFlags {
    /// Checks all but the content of the files.
    pub fn check(self) -> anyhow::Result<NodeDefaults> {
        self.refuse_beside_eks()?;
        Self { node_registry_credentials_file: None, node_extra_ca_file: None, ..self }.defaults()
    }

    fn refuse_beside_eks(&self) -> anyhow::Result<()> {
        let is_set = |value: &Option<String>| value.as_ref().is_some_and(|value| !value.trim().is_empty());
        let flags = [
            ("node-default-containerd-version", is_set(&self.node_default_containerd_version)),
            ("node-default-runc-version", is_set(&self.node_default_runc_version)),
            ("node-download-mirror", is_set(&self.node_download_mirror)),
            ("node-registry-credentials-file", self.node_registry_credentials_file.is_some()),
        ];
        match flags.into_iter().find(|(_, is_set)| *is_set && self.eks_cluster.is_some()) {
            Some((flag, _)) => Err(anyhow!("--{flag} does not work with --eks-cluster; remove it")),
            None => Ok(()),
        }
    }

    pub fn defaults(&self) -> anyhow::Result<NodeDefaults> {
        let mut registry_mirrors = each("node-registry-mirrors", &self.node_registry_mirrors, RegistryMirror::parse)?;
        let others = &self.node_containerd_registry_mirrors;
        registry_mirrors.extend(each("node-containerd-registry-mirrors", others, RegistryMirror::parse)?);
        let credentials = self.node_registry_credentials_file.as_ref();
        let environment = NodeEnvironment {
            http_proxy: each("node-http-proxy", &self.node_http_proxy, environment::proxy_url)?.pop(),
            no_proxy: each("node-no-proxy", &self.node_no_proxy, environment::no_proxy)?.concat(),
            ca_certificates: file("node-extra-ca-file", self.node_extra_ca_file.as_ref(), environment::certificates)?,
            registry_mirrors,
            insecure_registries: each("node-insecure-registries", &self.node_insecure_registries, registry::host)?,
            registry_credentials: file("node-registry-credentials-file", credentials, registry::logins)?,
            pause_image: each("node-pause-image", &self.node_pause_image, registry::image)?.pop(),
            download_mirror: each("node-download-mirror", &self.node_download_mirror, environment::mirror_url)?.pop(),
        };
        let gates = each("node-kubelet-feature-gates", &self.node_kubelet_feature_gates, |pair| {
            let (name, value) =
                pair.split_once('=').ok_or_else(|| format!("{} has no value; write GATE=true", quoted(pair)))?;
            feature_gate(name.trim(), value.trim())
        })?;
        let release = |flag, value: &Option<String>| each(flag, value, Release::parse).map(|mut all| all.pop());
        self.refuse_beside_eks()?;
        Ok(NodeDefaults {
            joining: Joining::of(self.eks_cluster.clone()),
            environment,
            feature_gates: gates.into_iter().collect(),
            containerd: release("node-default-containerd-version", &self.node_default_containerd_version)?,
            runc: release("node-default-runc-version", &self.node_default_runc_version)?,
            metadata_hop_limit: None,
        })
    }
}

/// Parses a flag's values. An empty one is unset, as in manifests written for upstream.
fn each<'a, T>(flag: &str, values: impl IntoIterator<Item = &'a String>, parse: Parser<T>) -> anyhow::Result<Vec<T>> {
    let values = values.into_iter().map(|value| value.trim()).filter(|value| !value.is_empty());
    values.map(|value| parse(value).map_err(|why| anyhow!("--{flag}: {why}"))).collect()
}

fn file<T>(flag: &str, path: Option<&PathBuf>, parse: Parser<Vec<T>>) -> anyhow::Result<Vec<T>> {
    let Some(path) = path else { return Ok(Vec::new()) };
    let text = fs::read_to_string(path).with_context(|| format!("--{flag}: cannot read {}", path.display()))?;
    parse(&text).map_err(|why| anyhow!("--{flag}: {}: {why}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(clap::Parser)]
    struct Command {
        #[command(flatten)]
        flags: NodeFlags,
    }

    fn defaults(arguments: &[&str]) -> anyhow::Result<NodeDefaults> {
        <Command as clap::Parser>::parse_from(["drover"].iter().chain(arguments)).flags.defaults()
    }

    #[test]
    fn takes_upstreams_spellings_and_empty_values() {
        let defaults = defaults(&[
            "--node-registry-mirrors=https://a,https://b",
            "--node-containerd-registry-mirrors=quay.io=https://c",
            "--node-kubelet-feature-gates=A=true, B=false",
            "--node-http-proxy=",
        ])
        .unwrap();
        let registries: Vec<_> = defaults.environment.registry_mirrors.iter().map(|m| m.registry.as_str()).collect();
        assert_eq!(registries, ["docker.io", "docker.io", "quay.io"]);
        assert_eq!(defaults.feature_gates, [("A".to_owned(), true), ("B".to_owned(), false)].into());
        assert_eq!(defaults.environment.http_proxy, None);
    }

    #[test]
    fn an_error_names_the_flag_and_no_password() {
        for argument in
            ["--node-http-proxy=ftp://me:hunter2@p", "--node-kubelet-feature-gates=A", "--node-extra-ca-file=/no/such"]
        {
            let error = format!("{:#}", defaults(&[argument]).unwrap_err());
            assert!(error.starts_with(argument.split('=').next().unwrap()) && !error.contains("hunter2"), "{error}");
        }
    }
}
