//! What a new node needs to know about the cluster.

pub mod network;

use std::net::IpAddr;

use base64::{Engine, engine::general_purpose::STANDARD};
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Service, ServiceSpec};
use kube::config::Kubeconfig;
use serde::de::IgnoredAny;

use super::{
    http::{ApiError, Http, path},
    read,
};
use crate::{
    api::{
        builtin::{CONFIG_MAP, NAMESPACE, SERVICE},
        cluster_network::ClusterNetwork,
        names::SYSTEM_NAMESPACE,
        object::{Key, Wire},
        reason::Reason,
        status::Cause,
    },
    plan::eks::EksCluster,
    userdata::ClusterAccess,
};

/// Values from flags, which are used instead of what the cluster publishes.
#[derive(Clone, Debug, Default)]
pub struct Overrides {
    pub api_server: Option<String>,
    pub ca_pem: Option<String>,
    pub dns: Vec<IpAddr>,
}

impl Overrides {
    fn or_those_of(&self, cluster: &EksCluster) -> Self {
        Self {
            api_server: self.api_server.clone().or_else(|| Some(cluster.endpoint.clone())),
            ca_pem: Some(cluster.ca_pem.clone()),
            dns: if self.dns.is_empty() { Vec::from_iter(cluster.dns_address()) } else { self.dns.clone() },
        }
    }
}

pub async fn cluster_uid(http: &Http) -> Result<String, ApiError> {
    let namespace: Namespace = http.get(&path(NAMESPACE, &Key::new("", SYSTEM_NAMESPACE))).await?;
    Ok(namespace.metadata.uid.unwrap_or_default())
}

/// Why the wanted value could not be read from an object.
#[derive(thiserror::Error, Debug)]
enum ReadError {
    #[error(transparent)]
    Api(#[from] ApiError),
    #[error("{0}")]
    Invalid(&'static str),
}

const ABSENT: ReadError = ReadError::Invalid("it does not exist");

pub struct DiscoveryError {
    pub cause: Cause,
    /// Set if the request failed, in which case the object itself may be correct.
    pub read_error: Option<ApiError>,
}

impl ReadError {
    fn explained(self, reason: Reason, need: &str, fix: &str) -> DiscoveryError {
        let cause = Cause::new(reason, format!("{need}, but {self}; {fix}"));
        match self {
            Self::Api(error) => DiscoveryError { cause, read_error: Some(error) },
            Self::Invalid(_) => DiscoveryError { cause, read_error: None },
        }
    }
}

/// EKS publishes in its own API what other clusters publish in objects.
pub async fn access(
    http: &Http,
    overrides: &Overrides,
    eks: Option<&EksCluster>,
) -> Result<ClusterAccess, DiscoveryError> {
    let overrides = &eks.map_or_else(|| overrides.clone(), |cluster| overrides.or_those_of(cluster));
    let (api_server, ca_pem) = match (overrides.api_server.clone(), overrides.ca_pem.clone()) {
        (Some(api_server), Some(ca_pem)) => (api_server, ca_pem),
        (api_server, ca_pem) => {
            let published = cluster_info(http).await.map_err(|error| {
                error.explained(
                    Reason::ClusterInfoMissing,
                    "nodes find the API server by ConfigMap kube-public/cluster-info",
                    "correct it, or start drover with --node-api-server and --node-ca-file, or on EKS with --eks-cluster",
                )
            })?;
            (api_server.unwrap_or(published.0), ca_pem.unwrap_or(published.1))
        }
    };
    let dns = match overrides.dns.is_empty() {
        false => overrides.dns.clone(),
        true => dns_addresses(http).await.map_err(|error| {
            error.explained(
                Reason::ClusterDNSMissing,
                "nodes find the cluster's DNS by Service kube-system/kube-dns",
                "install the cluster's DNS, or start drover with --node-cluster-dns",
            )
        })?,
    };
    Ok(ClusterAccess {
        api_server,
        ca_pem,
        dns,
        network: network(http).await?,
        service_addresses: Vec::new(),
        sts_host: String::new(),
        service_cidr: eks.map(|cluster| cluster.service_cidr.clone()).unwrap_or_default(),
        ca_created_at: eks.and_then(EksCluster::ca_created_at),
    })
}

pub async fn network(http: &Http) -> Result<ClusterNetwork, DiscoveryError> {
    network::read(http).await.map_err(|error| {
        ReadError::Api(error).explained(
            Reason::KubernetesRefused,
            "new nodes follow the settings of the cluster's CNI and DNS",
            "run `drover install`, or apply manifests/rbac.yaml",
        )
    })
}

/// The addresses of the Service `kubernetes`.
pub async fn service_addresses(http: &Http) -> Result<Vec<IpAddr>, ApiError> {
    let addresses = |service: Wire<ServiceSpec, IgnoredAny>| cluster_ips(service.spec);
    Ok(read::list(http, SERVICE, "default", "metadata.name=kubernetes", addresses).await?.concat())
}

fn cluster_ips(spec: ServiceSpec) -> Vec<IpAddr> {
    spec.cluster_ips.unwrap_or_default().iter().filter_map(|address| address.parse().ok()).collect()
}

async fn cluster_info(http: &Http) -> Result<(String, String), ReadError> {
    let found = http.find::<ConfigMap>(CONFIG_MAP, &Key::new("kube-public", "cluster-info")).await;
    let config_map = found?.ok_or(ABSENT)?;
    let read = || {
        let cluster =
            Kubeconfig::from_yaml(config_map.data?.get("kubeconfig")?).ok()?.clusters.into_iter().next()?.cluster?;
        let ca_pem = String::from_utf8(STANDARD.decode(cluster.certificate_authority_data?.trim()).ok()?).ok()?;
        Some((cluster.server?, ca_pem))
    };
    read().ok_or(ReadError::Invalid("its kubeconfig has no cluster with a server and certificate-authority-data"))
}

async fn dns_addresses(http: &Http) -> Result<Vec<IpAddr>, ReadError> {
    let found = http.find::<Service>(SERVICE, &Key::new(SYSTEM_NAMESPACE, "kube-dns")).await;
    let addresses = cluster_ips(found?.ok_or(ABSENT)?.spec.unwrap_or_default());
    if addresses.is_empty() { Err(ReadError::Invalid("it has no cluster IP")) } else { Ok(addresses) }
}
