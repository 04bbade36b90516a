//! The reconciler for MachineDeployments and lone MachineSets.

use std::{sync::Arc, time::Duration};

use super::{
    Shared,
    queue::{Outcome, Reconciled},
};
use crate::{
    api::{object::Key, time::seconds},
    kube::http::ApiError,
    plan::{
        Context, RequeueAt,
        pool::{PoolPlan, RefusedWrite},
        snapshot::Snapshot,
        wake::{Task, Wakes},
    },
};

type Planner<K> = fn(&Snapshot, &Arc<K>, Option<&RefusedWrite>, &Context) -> PoolPlan;

/// Pools are reconciled this often, because an upgrade of the API server can unblock one without any watch event.
const RESYNC: Duration = seconds(30);

pub async fn reconcile<K: Wakes>(shared: &Shared, task: &Task, key: &Key, planner: Planner<K>) -> Reconciled {
    let mut rest = Duration::ZERO;
    let outcome = plan_and_apply(shared, task, key, planner, &mut rest).await;
    Reconciled { outcome, rest }
}

/// Sets `rest` as soon as there is a plan, because the pool must also rest after a write has failed.
async fn plan_and_apply<K: Wakes>(
    shared: &Shared,
    task: &Task,
    key: &Key,
    planner: Planner<K>,
    rest: &mut Duration,
) -> Outcome {
    shared.cache.confirm_writes().await?;
    let context = shared.context();
    let decide = |refused: Option<&RefusedWrite>| {
        shared.cache.read(|snapshot| {
            K::store(snapshot).get(key).map(|pool| (Arc::clone(pool), planner(snapshot, pool, refused, &context)))
        })
    };
    let earlier = shared.refusals.of_pool(task).map(|cause| RefusedWrite { cause, is_fresh: false });
    let Some((mut pool, mut plan)) = decide(earlier.as_ref()) else { return Ok(RequeueAt::default()) };

    if let Some(read) = &plan.live_read {
        shared.cache.read_live(read).await?;
        let again = decide(earlier.as_ref()).filter(|(same, _)| same.meta().generation == pool.meta().generation);
        let Some(again) = again else { return Ok(RequeueAt(Some(context.now))) };
        (pool, plan) = again;
    }

    *rest = plan.rest;
    let mut requeue = plan.requeue;
    requeue.at(context.now + RESYNC);
    let outcome = apply(shared, &pool, plan).await;
    // The failed write may have come before the one to the pool's status, so the status is written by itself.
    if let Err(error) = &outcome
        && let Some(cause) = error.persistent_cause().or(earlier.map(|it| it.cause))
        && let Some((pool, report)) = decide(Some(&RefusedWrite { cause, is_fresh: true }))
    {
        apply(shared, &pool, report).await?;
    }
    outcome.map(|()| requeue)
}

async fn apply<K: Wakes>(shared: &Shared, pool: &Arc<K>, plan: PoolPlan) -> Result<(), ApiError> {
    if let Some(read) = &plan.precondition {
        shared.cache.read_live(read).await?;
        if shared.cache.get::<K>(&pool.meta().key).as_ref() != Some(pool) {
            // The change has queued the pool again, so it gets a new plan.
            return Ok(());
        }
    }
    let mut events = plan.events;
    for stage in plan.stages {
        shared.cache.apply_all(stage).await?;
        // The Events describe the first stage. They are recorded now because a later stage may fail, and the next plan
        // would not repeat them.
        shared.events.record(&**pool, events.drain(..));
    }
    Ok(())
}
