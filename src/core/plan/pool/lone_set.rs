//! A MachineSet that no deployment owns.

use std::{collections::BTreeSet, sync::Arc};

use super::{Pool, PoolInputs, PoolPlan, ScaleParams, State, children, invalid, report, restoring};
use crate::{
    api::{deployment::Bounds, machine_set::MachineSet, names::annotation},
    plan::{Context, skew, snapshot::Snapshot, write},
};

pub fn plan(snapshot: &Snapshot, set: &Arc<MachineSet>, inputs: PoolInputs, context: &Context) -> PoolPlan {
    if set.deployment_key().is_some() {
        return PoolPlan::default();
    }
    let refused = inputs.refused;
    let skew = || {
        skew::blocked_by(
            &set.spec.template.spec,
            set.spec.policy.allow_newer_kubelet,
            &context.server,
            context.joining(),
        )
    };
    let invalid = invalid(&set.spec).or_else(skew);
    let is_empty = snapshot.machines_owned_by(&set.meta.uid).next().is_none();
    let is_copy = is_empty && !set.status.proven && set.number(annotation::NAMES_USED).is_some();
    let restoring = restoring::awaited(snapshot, &set.meta, &[set], is_copy);
    let is_held = set.spec.is_unreadable || restoring.is_some();
    let may_act = refused.is_none_or(|it| !it.is_fresh) && set.meta.deleted.is_none() && !is_held;
    let written = set.spec.replicas.and_then(|replicas| usize::try_from(replicas).ok());
    let (replicas, state) = (written.unwrap_or(0), if invalid.is_some() { State::Invalid } else { State::Rolling });
    // A lone set never rolls out, so no surge limit applies.
    let bounds = Bounds { surge: usize::MAX, unavailable: 0 };
    let params = ScaleParams { replicas, former_replicas: replicas, bounds, target: 0, state, may_act };
    let mut pool = Pool::new(snapshot, context, inputs, None, vec![set], params);
    pool.assess();
    if may_act {
        let adoptions = if invalid.is_none() { children::adopt_machines(snapshot, &pool.sets) } else { Vec::new() };
        if let Some(plan) = PoolPlan::adopting(adoptions, pool.read_pool.clone()).or_else(|| pool.take_back()) {
            return plan;
        }
        if written.is_none() {
            let present = super::Counts::of(pool.members.iter()).present;
            let size = if set.status.observed_generation > 0 { present } else { present.max(1) };
            return PoolPlan::only(write::edit(set, |set| set.spec.replicas = Some(size)));
        }
        pool.scale();
        pool.edited[0].spec.replicas = set.spec.replicas;
        pool.edited[0].meta.annotations.remove(annotation::RESTORING);
    }
    let held_by = report::most_severe(pool.reported_holds());
    let events = pool.report_on_set(0, refused.map(|it| it.cause.clone()).or(restoring).or(invalid).or(held_by));
    pool.plan.events.extend(events);
    pool.finish([], &BTreeSet::new())
}
