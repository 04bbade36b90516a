//! `drover/roll-after`

use std::{collections::BTreeSet, time::Duration};

use super::{Effect, Hold, Pool, Scope};
use crate::{
    api::{
        deployment::MachineDeployment, names::annotation, object::Key, problem::annotation_field, reason::Reason,
        status::Cause, time::seconds,
    },
    plan::snapshot::Snapshot,
};

/// One commit may change several pools, which reach the cluster a few seconds apart and in any order.
const CHANGES_ARRIVE_WITHIN: Duration = seconds(30);

pub(super) fn hold(pool: &mut Pool) -> Vec<Hold> {
    let why = what_it_waits_for(pool).map(|message| Cause::new(Reason::WaitingForPool, message));
    Vec::from_iter(why.map(|why| Hold::new(Scope::Rolled, Effect::Wait, why)))
}

fn what_it_waits_for(pool: &mut Pool) -> Option<String> {
    let deployment = pool.deployment.filter(|_| pool.is_changing_template() && !pool.is_renewing())?;
    let earlier = earlier_pools(pool.snapshot, deployment).ok().filter(|pools| !pools.is_empty())?;
    // A pool's status has a rollout until its last new nodes are available too.
    if let Some(other) = earlier.iter().find(|other| !other.is_observed() || other.status.rollout.is_some()) {
        return Some(format!("waiting for the rollout of pool {}", other.meta.name()));
    }
    let (now, revision) = (pool.context.now, pool.edited[pool.params.target].revision().try_into());
    let rollout = deployment.status.rollout.as_ref().filter(|rollout| Ok(rollout.revision) == revision);
    let start = rollout.map_or(now, |rollout| rollout.start_time) + CHANGES_ARRIVE_WITHIN;
    let message = format!("waiting until {start}, in case the pools in drover/roll-after are changed too");
    (!pool.plan.requeue.reached(start, now)).then_some(message)
}

/// The pools that must finish before this one, directly or by way of others.
pub fn earlier_pools<'a>(
    snapshot: &'a Snapshot,
    deployment: &MachineDeployment,
) -> Result<Vec<&'a MachineDeployment>, Cause> {
    let invalid =
        |why: String| Cause::new(Reason::InvalidSpec, format!("{}: {why}", annotation_field(annotation::ROLL_AFTER)));
    let (mut earlier, mut seen) = (Vec::new(), BTreeSet::new());
    let mut to_visit: Vec<_> =
        deployment.spec.policy.roll_after.iter().map(|name| (deployment.meta.name(), name)).collect();
    while let Some((named_by, name)) = to_visit.pop() {
        if name == deployment.meta.name() {
            return Err(invalid(format!(
                "makes a cycle, because {named_by} rolls after {name}; remove one of the names"
            )));
        }
        match snapshot.deployments.get(&Key::new(&deployment.meta.key.namespace, name)) {
            Some(pool) if seen.insert(name) => {
                to_visit.extend(pool.spec.policy.roll_after.iter().map(|name| (pool.meta.name(), name)));
                earlier.push(&**pool);
            }
            None if named_by == deployment.meta.name() => {
                return Err(invalid(format!(
                    "this namespace has no MachineDeployment {name}; correct or remove the name"
                )));
            }
            _ => {}
        }
    }
    Ok(earlier)
}
