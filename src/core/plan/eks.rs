//! An EKS cluster, as far as its nodes need to know it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use x509_parser::pem::Pem;

use crate::api::time::Time;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct EksCluster {
    pub endpoint: String,
    /// While EKS rotates the CA, this has both certificates.
    pub ca_pem: String,
    pub service_cidr: String,
    pub vpc: String,
    pub subnets: Vec<String>,
    pub security_group: Option<String>,
    /// `API`, `API_AND_CONFIG_MAP` or `CONFIG_MAP`.
    pub authentication_mode: String,
}

impl EksCluster {
    /// EKS gives its DNS the tenth address of the service range, whether or not the add-on is installed yet.
    pub fn dns_address(&self) -> Option<IpAddr> {
        Some(match self.service_cidr.split_once('/')?.0.parse().ok()? {
            IpAddr::V4(start) => Ipv4Addr::from(u32::from(start).checked_add(10)?).into(),
            IpAddr::V6(start) => Ipv6Addr::from(u128::from(start).checked_add(10)?).into(),
        })
    }

    /// When the newest of its CAs became valid.
    pub fn ca_created_at(&self) -> Option<Time> {
        let blocks = Pem::iter_from_buffer(self.ca_pem.as_bytes()).map_while(Result::ok);
        blocks.filter_map(|pem| Some(Time(pem.parse_x509().ok()?.validity().not_before.timestamp()))).max()
    }
}
