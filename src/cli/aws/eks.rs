//! From EKS's description of a cluster to drover's.

use aws_sdk_eks::types::Cluster;
use base64::{Engine, engine::general_purpose::STANDARD};

use super::convert::text;
use crate::plan::eks::EksCluster;

pub fn cluster(found: &Cluster) -> EksCluster {
    let (network, vpc) = (found.kubernetes_network_config(), found.resources_vpc_config());
    let ca = found.certificate_authority().and_then(|authority| STANDARD.decode(authority.data()?).ok());
    let mode = found.access_config().and_then(|access| access.authentication_mode());
    EksCluster {
        endpoint: text(found.endpoint()),
        ca_pem: String::from_utf8_lossy(&ca.unwrap_or_default()).into_owned(),
        service_cidr: text(network.and_then(|it| it.service_ipv6_cidr().or(it.service_ipv4_cidr()))),
        vpc: text(vpc.and_then(|it| it.vpc_id())),
        subnets: vpc.map(|it| it.subnet_ids().to_vec()).unwrap_or_default(),
        security_group: vpc.and_then(|it| it.cluster_security_group_id.clone()),
        authentication_mode: mode.map_or("CONFIG_MAP", |mode| mode.as_str()).to_owned(),
    }
}
