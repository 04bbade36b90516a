//! Whether a running add-on needs the node's role, which a pool's metadata hop limit keeps from it.

use super::{ClusterState, cluster::ASK_AS_ADMIN, finding::Finding, pool::Pool};
use crate::{commands::node_role, plan::listed};

const CHECK: &str = "node-role";

pub async fn check(cluster_state: &ClusterState, pools: &[Pool<'_>]) -> Finding {
    let add_ons = match node_role::dependents(&cluster_state.http).await {
        Ok(Some(add_ons)) => add_ons,
        Ok(None) => return Finding::ok(CHECK, "no running add-on is known to need the node's role"),
        Err(error) => return Finding::skipped(CHECK, error, ASK_AS_ADMIN),
    };
    let default = cluster_state.node_defaults().hop_limit();
    let is_closed = |pool: &&Pool| {
        let spec = &pool.spec.template.spec;
        spec.hop_limit().unwrap_or(default) == 1 && spec.provider.instance.require_imdsv2 != Some(false)
    };
    match listed(pools.iter().filter(is_closed).map(|pool| pool.meta.name())) {
        closed if closed.is_empty() => Finding::ok(CHECK, format!("a hop limit above 1 is needed by {add_ons}")),
        closed => {
            let message = format!("a hop limit of 1 keeps the node's role from {add_ons}, on new nodes of {closed}");
            Finding::warning(CHECK, message, node_role::FIX)
        }
    }
}
