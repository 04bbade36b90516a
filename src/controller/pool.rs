//! The loop for MachineDeployments and lone MachineSets.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;

use super::{
    Shared,
    queue::{Outcome, Reconciled},
};
use crate::{
    api::{object::Key, status::Cause, time::seconds},
    cluster::http::ApiError,
    plan::{
        Context, Recheck,
        pool::{Obstacle, PoolPlan},
        snapshot::Snapshot,
        wake::Wakes,
    },
};

/// Remembered between passes, or a pool's status would flip between clean and refused, waking it each time.
#[derive(Default)]
pub struct Obstacles(Mutex<HashMap<(&'static str, Key), Cause>>);

type Planner<K> = fn(&Snapshot, &Arc<K>, Option<&Obstacle>, &Context) -> PoolPlan;

/// A change of the API server's version sends no event.
const RESYNC: Duration = seconds(30);

pub async fn reconcile<K: Wakes>(shared: &Shared, key: &Key, planner: Planner<K>) -> Reconciled {
    let mut rest = Duration::ZERO;
    let outcome = plan_and_apply(shared, key, planner, &mut rest).await;
    Reconciled { outcome, rest }
}

/// Sets `rest` as soon as there is a plan, because the pool must also rest after a write has failed.
async fn plan_and_apply<K: Wakes>(shared: &Shared, key: &Key, planner: Planner<K>, rest: &mut Duration) -> Outcome {
    shared.cache.settle_doubts().await?;
    let context = shared.context();
    let decide = |obstacle: Option<&Obstacle>| {
        shared.cache.read(|snapshot| {
            K::store(snapshot).get(key).map(|pool| (Arc::clone(pool), planner(snapshot, pool, obstacle, &context)))
        })
    };
    let id = (K::KIND.name, key.clone());
    let standing = shared.obstacles.0.lock().remove(&id).map(|cause| Obstacle { cause, is_fresh: false });
    let Some((mut pool, mut plan)) = decide(standing.as_ref()) else { return Ok(Recheck::default()) };

    if let Some(read) = &plan.live_read {
        shared.cache.read_live(read).await?;
        let again = decide(standing.as_ref()).filter(|(same, _)| same.meta().generation == pool.meta().generation);
        let Some(again) = again else { return Ok(Recheck(Some(context.now))) };
        (pool, plan) = again;
    }

    *rest = plan.rest;
    let mut recheck = plan.recheck;
    recheck.at(context.now + RESYNC);
    let outcome = carry_out(shared, &pool, plan).await;
    match (&outcome, standing) {
        (Ok(()), None) => {}
        (Ok(()), Some(_)) => recheck.at(context.now),
        (Err(error), standing) => {
            if let Some(cause) = error.lasting_cause().or(standing.map(|it| it.cause)) {
                shared.obstacles.0.lock().insert(id, cause.clone());
                if let Some((pool, report)) = decide(Some(&Obstacle { cause, is_fresh: true })) {
                    carry_out(shared, &pool, report).await?;
                }
            }
        }
    }
    outcome.map(|()| recheck)
}

async fn carry_out<K: Wakes>(shared: &Shared, pool: &Arc<K>, plan: PoolPlan) -> Result<(), ApiError> {
    if let Some(read) = &plan.precondition {
        shared.cache.read_live(read).await?;
        if shared.cache.get::<K>(&pool.meta().key).as_ref() != Some(pool) {
            // The change has queued the pool again, so it gets a new plan.
            return Ok(());
        }
    }
    let mut notes = plan.notes;
    for stage in plan.stages {
        shared.cache.apply_all(stage).await?;
        // The first stage holds what the notes tell of. A later one may fail, and the next plan would not tell it again.
        shared.events.tell(&**pool, notes.drain(..));
    }
    Ok(())
}
