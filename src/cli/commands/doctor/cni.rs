//! Whether the cluster's CNI sends packets with pods' own addresses, which EC2's source check drops.

use std::collections::BTreeSet;

use serde_json::Value;

use super::finding::Finding;
use crate::{
    api::{
        builtin::CONFIG_MAP,
        cluster_network::{self, ClusterNetwork},
    },
    commands::json::key_of,
    kube::{
        discovery::network,
        http::{ApiError, Http},
        read,
    },
    plan::{instance::Instance, listed},
};

pub const CHECK: &str = "source-check";

#[derive(Default)]
pub struct Cni {
    /// What the controller sees.
    pub network: ClusterNetwork,
    /// Why a CNI needs the check off, by a ConfigMap in any namespace.
    pub unencapsulated_anywhere: Option<String>,
}

impl Cni {
    pub async fn read(http: &Http) -> Result<Self, ApiError> {
        let why = |config: Value| {
            let why = cluster_network::unencapsulated_by(&config)?;
            Some(format!("{why}, by ConfigMap {}, which the controller does not read", key_of(&config)))
        };
        let mut found = Vec::new();
        for name in network::CNI_CONFIGS.iter().map(|(_, name)| name).collect::<BTreeSet<_>>() {
            found.extend(read::list(http, CONFIG_MAP, "", &format!("metadata.name={name}"), why).await?);
        }
        Ok(Self { network: network::read(http).await?, unencapsulated_anywhere: found.into_iter().flatten().next() })
    }

    /// `written` is the pool's `sourceDestCheck`, and `instances` are those that it has.
    pub fn check(&self, written: Option<bool>, instances: &[Instance]) -> Finding {
        let drops = |why: &str, place: &str, fix: &str| {
            Finding::error(CHECK, format!("{why}, so EC2's source check drops traffic between pods{place}"), fix)
        };
        let checking = instances.iter().filter(|it| it.source_dest_check && !it.state.is_ending());
        let checking = listed(checking.map(|instance| &instance.id));
        match (written, &self.network.unencapsulated, &self.unencapsulated_anywhere) {
            (Some(false), ..) => Finding::ok(CHECK, "off"),
            (_, None, None) => Finding::ok(CHECK, "on, and no Calico, Cilium or Flannel setting needs it off"),
            (_, None, Some(why)) => drops(why, "", "set cloudProviderSpec.sourceDestCheck to false"),
            (Some(true), Some(why), _) => drops(why, "", "remove cloudProviderSpec.sourceDestCheck"),
            (None, Some(why), _) if checking.is_empty() => Finding::ok(CHECK, format!("off, because {why}")),
            (None, Some(why), _) => {
                drops(why, &format!(" on {checking}"), "new instances have it off, so run `drover rollout restart`")
            }
        }
    }
}
