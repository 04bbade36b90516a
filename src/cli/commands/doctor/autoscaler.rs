//! Whether cluster-autoscaler knows the pools' start-up taints.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::Pod;

use super::{ClusterState, cluster::ASK_AS_ADMIN, finding::Finding, pool::Pool};
use crate::{api::builtin::POD, kube::read, plan::listed};

const CHECK: &str = "autoscaler";
/// The autoscaler takes a taint with this prefix for a start-up taint by itself.
const OWN_PREFIX: &str = "startup-taint.cluster-autoscaler.kubernetes.io/";

/// From 1.36, the autoscaler reads the taints in the template, and no annotation can hide one from it.
pub async fn check(cluster_state: &ClusterState, pools: &[Pool<'_>]) -> Option<Finding> {
    let autoscaled = pools.iter().map(|pool| pool.spec).filter(|spec| spec.policy.is_autoscaled);
    let taints =
        autoscaled.flat_map(|spec| spec.template.spec.taints.iter().filter(|it| spec.policy.is_startup_taint(&it.key)));
    let keys: BTreeSet<_> = taints.map(|taint| &taint.key).filter(|key| !key.starts_with(OWN_PREFIX)).collect();
    keys.first()?;
    let flags = match read::list(&cluster_state.http, POD, "", "status.phase=Running", flags_of_autoscaler).await {
        Ok(flags) => flags.concat(),
        Err(error) => return Some(Finding::skipped(CHECK, error, ASK_AS_ADMIN)),
    };
    let is_known =
        |key: &String| ["startup", "ignore"].iter().any(|name| flags.contains(&format!("-{name}-taint={key}=")));
    let unknown: Vec<_> = keys.iter().filter(|key| !is_known(key)).collect();
    if unknown.is_empty() {
        return Some(Finding::ok(CHECK, format!("it knows the start-up taint {}", listed(keys))));
    }
    let message =
        format!("cluster-autoscaler 1.36 and later cannot scale a pool with the taint {} from zero", listed(&unknown));
    let wanted: Vec<_> = unknown.iter().map(|key| format!("--startup-taint={key}")).collect();
    Some(Finding::warning(CHECK, message, format!("give it {}", wanted.join(" "))))
}

/// Each word is followed by `=`, so that a flag reads the same whether or not its value is a word of its own.
fn flags_of_autoscaler(pod: Pod) -> String {
    let mut containers = pod.spec.unwrap_or_default().containers;
    containers.retain(|it| it.image.as_ref().is_some_and(|image| image.contains("cluster-autoscaler")));
    let words = containers.into_iter().flat_map(|it| it.command.into_iter().chain(it.args).flatten());
    words.map(|word| word + "=").collect()
}
