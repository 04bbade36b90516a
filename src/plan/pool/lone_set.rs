//! A MachineSet that no deployment owns.

use std::{collections::BTreeSet, sync::Arc};

use super::{Course, Obstacle, Pool, PoolPlan, children, invalid};
use crate::{
    api::{deployment::Bounds, machine_set::MachineSet},
    plan::{Context, live_read::LiveRead, skew, snapshot::Snapshot, write},
};

pub fn plan(snapshot: &Snapshot, set: &Arc<MachineSet>, obstacle: Option<&Obstacle>, context: &Context) -> PoolPlan {
    if set.deployment_key().is_some() {
        return PoolPlan::default();
    }
    let mut pool = Pool::new(snapshot, context, &set.meta, LiveRead::Set(set.meta.key.clone()), &set.spec, vec![set]);
    let skew = || skew::obstacle(&set.spec.template.spec, set.spec.policy.allow_newer_kubelet, &context.server);
    let invalid = invalid(&set.spec).or_else(skew);
    if obstacle.is_none_or(|it| !it.is_fresh) && set.meta.deleted.is_none() && !set.spec.is_unreadable {
        let adoptions = if invalid.is_none() { children::adopt_machines(snapshot, &pool.sets) } else { Vec::new() };
        if let Some(plan) = PoolPlan::adopting(adoptions, pool.read_pool.clone()) {
            return plan;
        }
        let Some(replicas) = set.spec.replicas.and_then(|replicas| usize::try_from(replicas).ok()) else {
            let present = super::Counts::of(pool.members.iter()).present;
            let size = if set.status.observed_generation > 0 { present } else { present.max(1) };
            return PoolPlan::only(write::edit(set, |set| set.spec.replicas = Some(size)));
        };
        // With no rollout there is nothing to bound.
        let bounds = Bounds { surge: usize::MAX, unavailable: 0 };
        let may_heal = invalid.is_none();
        pool.steer(&Course { replicas, former_replicas: replicas, bounds, target: 0, is_rolling: false, may_heal });
        pool.edited[0].spec.replicas = set.spec.replicas;
    }
    let hindrance = pool.hindrance.take();
    let notes = pool.report_on_set(0, obstacle.map(|it| it.cause.clone()).or(invalid).or(hindrance));
    pool.plan.notes.extend(notes);
    pool.finish([], &BTreeSet::new())
}
