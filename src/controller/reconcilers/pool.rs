//! The reconciler for MachineDeployments and lone MachineSets.

use std::{sync::Arc, time::Duration};

use super::{
    Shared, drain_events,
    error::Error,
    launcher::look_ups,
    queue::{Outcome, Reconciled},
    surveys::Latest,
};
use crate::{
    api::{deployment::MachineDeployment, object::Key, time::seconds},
    kube::http::ApiError,
    plan::{
        Context, RequeueAt,
        capacity::Shape,
        gate::survey::SurveyRequest,
        machine::requests::{Answers, Request},
        pool::{PoolInputs, PoolPlan, RefusedWrite, choices},
        snapshot::Snapshot,
        spares,
        wake::{Task, Wakes},
    },
    process::now,
};

type Planner<K> = fn(&Snapshot, &Arc<K>, PoolInputs, &Context) -> PoolPlan;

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
    let earlier = shared.refusals.of_pool(task).map(|cause| RefusedWrite { cause, is_fresh: false });
    let looked_up_at = shared.cache.get::<K>(key).map(|pool| pool.meta().generation);
    let looked_up = look_up_choices(shared, task).await;
    let choices = match &looked_up {
        Ok(instance_types) => Some(Ok(&instance_types[..])),
        Err(Error::Blocked(cause)) => Some(Err(cause)),
        Err(Error::Api(_)) => None,
    };
    let decide = |refused: Option<&RefusedWrite>, latest: Option<&Latest>, is_survey_new| {
        let (survey, context) = (latest.map(|latest| latest.survey.as_ref()), shared.context());
        shared.cache.read(|snapshot| {
            let pool = K::store(snapshot).get(key)?;
            let choices = choices.filter(|_| looked_up_at == Some(pool.meta().generation));
            let inputs = PoolInputs { refused, survey, is_survey_new, choices };
            Some((Arc::clone(pool), planner(snapshot, pool, inputs, &context)))
        })
    };
    let (mut latest, mut is_survey_new, mut read_at_generation) = (shared.surveys.latest(task), false, None);
    let (pool, mut plan) = loop {
        let Some((pool, plan)) = decide(earlier.as_ref(), latest.as_deref(), is_survey_new) else {
            shared.surveys.forget(task);
            shared.progress.forget(task);
            return Ok(RequeueAt::default());
        };
        let is_due = |request: &&SurveyRequest| {
            !is_survey_new && latest.as_ref().is_none_or(|it| it.time_left(request).is_zero())
        };
        match (plan.survey.as_ref().filter(is_due), &plan.live_read, read_at_generation) {
            (_, _, Some(generation)) if generation != pool.meta().generation => return Ok(RequeueAt(Some(now()))),
            (Some(request), ..) => {
                drop(latest);
                (latest, is_survey_new) = (Some(shared.surveys.make(shared, task, request).await), true);
            }
            (None, Some(read), None) => {
                shared.cache.read_live(read).await?;
                read_at_generation = Some(pool.meta().generation);
            }
            _ => break (pool, plan),
        }
    };

    *rest = plan.rest;
    shared.progress.put_off(task, &mut plan);
    let mut requeue = plan.requeue;
    requeue.at(now() + RESYNC);
    match plan.survey.as_ref().zip(latest.as_ref()) {
        Some((request, latest)) => requeue.at(now() + latest.time_left(request) + seconds(1)),
        None => shared.surveys.forget(task),
    }
    let outcome = apply(shared, &pool, plan).await;
    // The failed write may have come before the one to the pool's status, so the status is written by itself.
    if let Err(error) = &outcome
        && let Some(cause) = error.persistent_cause().or(earlier.map(|it| it.cause))
        && let Some((pool, report)) = decide(Some(&RefusedWrite { cause, is_fresh: true }), latest.as_deref(), false)
    {
        apply(shared, &pool, report).await?;
    }
    outcome.map(|()| requeue)
}

/// Makes the look-ups that a change of the pool's choices needs. Returns the region's instance types while the pool must
/// find out which of its nodes meet new requirements.
async fn look_up_choices(shared: &Shared, task: &Task) -> Result<Arc<[Shape]>, Error> {
    let Task::Deployment(key) = task else { return Ok(Arc::default()) };
    let Some(pool) = shared.cache.get::<MachineDeployment>(key) else { return Ok(Arc::default()) };
    let (sample, needs_types) = shared.cache.read(|snapshot| {
        let sample =
            choices::set_to_look_up(snapshot, &pool).and_then(|set| spares::next_machine(snapshot, set, now()));
        (sample, choices::needs_instance_types(snapshot, &pool))
    });
    if let Some(sample) = sample {
        look_ups::for_machine(shared, &sample).await?;
    }
    if !needs_types {
        return Ok(Arc::default());
    }
    Ok(shared.account(&pool.spec.template.spec.provider.account, None).await?.ec2.all_types().await?)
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
    if !plan.pod_removals.is_empty() {
        let (request, mut answers) = (Request::RemovePods(plan.pod_removals.clone()), Answers::default());
        shared.answerer.answer(&shared.cache.http, &pool.meta().uid, request, &mut answers).await?;
        let events = drain_events::of_removals(plan.pod_removals, &answers, |pod| {
            format!("move it off Node {}, whose template has failed in pool {}", pod.node, pool.meta().key)
        });
        events.into_iter().for_each(|(pod, event)| shared.events.record_on(pod, event));
    }
    Ok(())
}
