//! Reads the objects that configure the cluster's CNI and DNS.

use futures::future::try_join_all;
use serde_json::Value;

use crate::api::{
    builtin::{CONFIG_MAP, DAEMON_SET, IP_POOL},
    cluster_network::{self, ClusterNetwork, VpcCni},
    names::SYSTEM_NAMESPACE,
    object::Key,
};
use crate::kube::{
    http::{ApiError, Http},
    read::{self, or_none},
};

/// The namespace and name of each CNI's ConfigMap. Other namespaces do not count, because their owners could otherwise
/// turn the source/destination check off for every pool.
pub const CNI_CONFIGS: &[(&str, &str)] = &[
    (SYSTEM_NAMESPACE, "cilium-config"),
    ("cilium", "cilium-config"),
    (SYSTEM_NAMESPACE, "kube-flannel-cfg"),
    ("kube-flannel", "kube-flannel-cfg"),
    (SYSTEM_NAMESPACE, "canal-config"),
];
/// The first of these that has a domain decides.
const DOMAIN_CONFIGS: &[(&str, &str)] =
    &[(SYSTEM_NAMESPACE, "kubelet-config"), (SYSTEM_NAMESPACE, "kubeadm-config"), (SYSTEM_NAMESPACE, "coredns")];

pub async fn read(http: &Http) -> Result<ClusterNetwork, ApiError> {
    let aws_node = Key::new(SYSTEM_NAMESPACE, "aws-node");
    let calico = async { or_none(read::list(http, IP_POOL, "", "", |pool: Value| pool).await) };
    let (daemon_set, ip_pools, of_cni, of_domain) = tokio::try_join!(
        http.find::<Value>(DAEMON_SET, &aws_node),
        calico,
        config_maps(http, CNI_CONFIGS),
        config_maps(http, DOMAIN_CONFIGS),
    )?;
    let by_calico = || ip_pools.iter().find_map(cluster_network::unencapsulated_in);
    Ok(ClusterNetwork {
        domain: of_domain.iter().find_map(cluster_network::domain_in),
        vpc_cni: daemon_set.as_ref().and_then(VpcCni::of),
        unencapsulated: of_cni.iter().find_map(cluster_network::unencapsulated_by).or_else(by_calico),
    })
}

/// Those that exist, in the given order.
async fn config_maps(http: &Http, places: &[(&str, &str)]) -> Result<Vec<Value>, ApiError> {
    let keys: Vec<_> = places.iter().map(|(namespace, name)| Key::new(*namespace, *name)).collect();
    let found = try_join_all(keys.iter().map(|key| http.find::<Value>(CONFIG_MAP, key))).await?;
    Ok(found.into_iter().flatten().collect())
}
