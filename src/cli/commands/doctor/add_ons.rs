//! Whether a running add-on needs the node's role, which a pool's metadata hop limit keeps from it.

use super::{ClusterState, cluster::ASK_AS_ADMIN, finding::Finding, pool::Pool};
use crate::{commands::node_role, plan::listed};

const CHECK: &str = "node-role";

pub async fn check(cluster_state: &ClusterState, pools: &[Pool<'_>]) -> Vec<Finding> {
    let found = match node_role::dependents(&cluster_state.http).await {
        Ok(found) => found,
        Err(error) => return vec![Finding::skipped(CHECK, error, ASK_AS_ADMIN)],
    };
    let on_control_plane = found.on_control_plane.map(|add_ons| {
        let message = format!("the control plane's role is used from the pod network by {add_ons}");
        Finding::warning(
            CHECK,
            message,
            "give each its own IAM role before you lower the control plane's hop limit to 1",
        )
    });
    let on_workers = found.on_workers.map(|add_ons| check_pools(cluster_state, pools, &add_ons));
    let findings: Vec<_> = on_workers.into_iter().chain(on_control_plane).collect();
    if findings.is_empty() {
        vec![Finding::ok(CHECK, "no running add-on is known to need the node's role")]
    } else {
        findings
    }
}

fn check_pools(cluster_state: &ClusterState, pools: &[Pool<'_>], add_ons: &str) -> Finding {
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
