//! The loop for Machines.

use std::{sync::Arc, time::Duration};

use super::{Shared, queue::Outcome};
use crate::{
    api::{
        machine::Machine,
        node::Node,
        object::Key,
        reason::Reason,
        status::Cause,
        time::{minutes, seconds},
    },
    cluster::{drain::drain, http::ApiError},
    controller::account::Account,
    plan::{
        Recheck,
        inventory::Interest,
        machine::{self, MachinePlan, Outside, Step, drain::DrainReport},
    },
    process::{metrics::METRICS, now},
    userdata::diagnosis::diagnose,
};

/// Referenced Secrets are not watched, so changed keys are found by looking again.
const RESYNC: Duration = minutes(5);
const RETRY_ACCOUNT: Duration = seconds(10);

/// What a round of steps has brought that the next decision needs.
enum News {
    None,
    Console,
    Node,
    Drain(DrainReport),
    Obstacle(Cause, Option<ApiError>),
}

pub async fn reconcile(shared: &Shared, key: &Key) -> Outcome {
    let found = shared
        .cache
        .read(|snapshot| snapshot.machines.get(key).map(|it| (Arc::clone(it), machine::interest(snapshot, it))));
    let Some((first_seen, interest)) = found else {
        shared.accounts.watch(key, None);
        return Ok(Recheck::default());
    };
    let needs_account = interest != Interest::default();
    let account = match needs_account {
        true => shared.account(&first_seen.spec.provider.account, first_seen.zone()).await?,
        false => Err(Cause::default()),
    };
    shared.accounts.watch(key, account.as_ref().ok().map(|account| (account, interest.clone())));
    let launch_problem = shared.launchers.problem(&first_seen);

    let mut news = News::None;
    let mut has_read_node = false;
    loop {
        has_read_node |= matches!(news, News::Node);
        let context = shared.context();
        let decided = shared.cache.read(|snapshot| {
            // If it now needs something else of the inventory, that change has queued it again.
            let current = snapshot
                .machines
                .get(key)
                .filter(|it| it.meta.uid == first_seen.meta.uid && machine::interest(snapshot, it) == interest)?;
            let inventory = account.as_ref().map(|account| account.inventory.lock());
            let outside = Outside {
                inventory: inventory.as_deref().map_err(|cause| *cause),
                launch_problem: launch_problem.as_ref(),
                has_read_node,
                drain: if let News::Drain(report) = &news { Some(report) } else { None },
                obstacle: if let News::Obstacle(cause, _) = &news { Some(cause) } else { None },
            };
            Some((Arc::clone(current), machine::decide(snapshot, current, outside, &context)))
        });
        let Some((current, MachinePlan { steps, notes, mut recheck })) = decided else {
            return Ok(Recheck(Some(now())));
        };

        let was_obstructed = matches!(news, News::Obstacle(..));
        // Most passes have no step, and need not make room for an AWS call.
        let taken =
            if steps.is_empty() { Ok(News::None) } else { Box::pin(take(shared, account.as_ref().ok(), steps)).await };
        let brought = match taken {
            Ok(brought) => brought,
            Err(error) => News::Obstacle(
                error.lasting_cause().filter(|_| !was_obstructed).ok_or_else(|| error.clone())?,
                Some(error),
            ),
        };
        if !matches!(brought, News::Obstacle(..)) {
            shared.events.tell(&*current, notes);
        }
        if !matches!(brought, News::None) {
            news = brought;
            continue;
        }
        if let News::Obstacle(_, Some(error)) = news {
            return Err(error);
        }
        if !first_seen.has_joined()
            && first_seen.token_id().is_some()
            && shared.cache.get::<Machine>(key).is_some_and(|it| it.has_joined())
        {
            METRICS.join_seconds.observe(context.now.since(first_seen.meta.created).as_secs_f64());
        }
        if let Some(deleted) = current.meta.deleted.filter(|_| shared.cache.get::<Machine>(key).is_none()) {
            METRICS.upstream.leave_seconds.observe(context.now.since(deleted).as_secs_f64());
        }
        let is_stuck = was_obstructed || (needs_account && account.is_err());
        recheck.at(context.now + if is_stuck { RETRY_ACCOUNT } else { RESYNC });
        return Ok(recheck);
    }
}

async fn take(shared: &Shared, account: Option<&Arc<Account>>, steps: Vec<Step>) -> Result<News, ApiError> {
    let mut news = News::None;
    for step in steps {
        match (step, account) {
            (Step::Write(write), _) => shared.cache.apply(write).await?,
            (Step::Drain { node, began }, _) => news = News::Drain(drain(&shared.cache.http, &node, began).await?),
            (Step::ReadNode(key), _) => news = shared.cache.refresh::<Node>(&key).await.map(|()| News::Node)?,
            // A decision asks nothing of EC2 without an inventory.
            (_, None) => break,
            (Step::CancelSpotRequest { request, instance, launched_at }, Some(account)) => {
                if let Err(failure) = account.ec2.cancel_spot_request(&request, &instance, launched_at).await {
                    return Ok(News::Obstacle(failure.cause, None));
                }
            }
            (Step::ReadConsole(id), Some(account)) => {
                let finding = match account.ec2.console(&id).await {
                    Ok(text) => diagnose(&text).map(|found| Cause::new(found.reason, found.message)),
                    Err(failure) => {
                        Some(Cause::new(Reason::NodeLate, format!("cannot read its console: {}", failure.cause)))
                    }
                };
                account.inventory.lock().note_console(&id, finding, now());
                news = News::Console;
            }
            (Step::Terminate(id), Some(account)) => account.request(|inventory| inventory.request_termination(&id)),
            (Step::Adjust(id, change), Some(account)) => {
                account.request(|inventory| inventory.request_adjustment(&id, change))
            }
            (Step::Refresh(id), Some(account)) => account.request(|inventory| inventory.refresh(&id)),
        }
    }
    Ok(news)
}
