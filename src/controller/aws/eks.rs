//! Asks EKS how nodes reach their cluster.

use std::time::Duration;

use super::{Ec2, errors::with_policy_advice};
use crate::{
    api::{
        joining::Joining,
        reason::Reason,
        status::Cause,
        time::{Time, seconds},
    },
    plan::eks::EksCluster,
    process::now,
};

/// The pools of an account share the answer for this long.
const ANSWER_LASTS: Duration = seconds(30);

/// The cluster, and when it was described.
pub(super) type KnownCluster = tokio::sync::Mutex<Option<(EksCluster, Time)>>;

impl Ec2 {
    /// `None` if nodes join in another way.
    pub async fn eks_cluster(&self, joining: &Joining) -> Result<Option<EksCluster>, Cause> {
        let Some(name) = joining.eks_cluster() else { return Ok(None) };
        let mut known = self.known_cluster.lock().await;
        if let Some((cluster, _)) = known.as_ref().filter(|(_, time)| now() < *time + ANSWER_LASTS) {
            return Ok(Some(cluster.clone()));
        }
        let unusable = |why: String| Cause::new(Reason::ClusterInfoMissing, format!("EKS cluster {name} {why}"));
        match self.call("DescribeCluster", self.api.describe_eks_cluster(name)).await {
            Ok(Some(cluster)) if cluster.endpoint.is_empty() || cluster.dns_address().is_none() => {
                Err(unusable("has no endpoint or no service range; wait until it is active".to_owned()))
            }
            Ok(Some(cluster)) => Ok(Some(known.insert((cluster, now())).0.clone())),
            Ok(None) => Err(unusable(format!(
                "does not exist in {}; correct --eks-cluster, or the pool's region or credentials",
                self.region
            ))),
            Err(failure) => Err(with_policy_advice(failure, &policy_flag(joining))),
        }
    }
}

pub(super) fn policy_flag(joining: &Joining) -> String {
    format!("--eks-cluster {}", joining.eks_cluster().unwrap_or_default())
}
