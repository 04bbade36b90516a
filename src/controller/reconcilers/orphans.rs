//! Reports this cluster's instances that no Machine claims, and terminates them if asked to.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use super::{Shared, error::Error};
use crate::{
    api::{
        instance_spec::AccountSpec,
        names::tag,
        time::{Time, minutes},
    },
    plan::{instance::Instance, inventory::MOST_FILTER_VALUES, orphans},
    process::{metrics::METRICS, now},
    reconcilers::account::Account,
};

const PASS_EVERY: Duration = Duration::from_secs(15);

/// How long a spec's keys are used before their Secret is read again.
const REREAD_KEYS_AFTER: Duration = minutes(5);

/// Keeps a pool's account open, and so listed.
struct OpenAccount {
    spec: AccountSpec,
    _account: Option<Arc<Account>>,
    opened: Time,
}

pub async fn watch(shared: Arc<Shared>) {
    let (mut suspects, mut reported) = (orphans::Suspects::default(), BTreeSet::new());
    let mut open_accounts = Vec::new();
    // An account that no pool uses any more stays open for as long as it shows orphans.
    let mut with_orphans = Vec::new();
    loop {
        tokio::time::sleep(PASS_EVERY).await;
        suspects.begin_pass();
        keep_open(&shared, &mut open_accounts).await;
        shared.cache.read(|snapshot| shared.accounts.forget_credentials_unless(|spec| snapshot.uses_account(spec)));
        let mut allowance = orphans::MOST_PER_PASS;
        let accounts = shared.accounts.sweep().await;
        with_orphans.clear();
        for account in accounts.into_iter().filter(|_| !shared.has_unreadable_namespace) {
            let unwatched = account.inventory.lock().unwatched().cloned().collect();
            let mut found =
                shared.cache.read(|snapshot| orphans::find(snapshot, unwatched, &shared.context.cluster_uid));
            if !found.is_empty() && account.inventory.lock().poll_failure().is_none() {
                with_orphans.push(Arc::clone(&account));
            }
            found.retain(|instance| suspects.confirm(&instance.id));
            // An account without Machines is seldom listed, so each instance is looked up again before it is reported.
            let fresh: Vec<_> = found
                .iter()
                .map(|it| it.id.clone())
                .filter(|id| !reported.contains(id))
                .take(MOST_FILTER_VALUES)
                .collect();
            for instance in account.ec2.instances_by_id(&fresh).await.unwrap_or_default() {
                if instance.state.is_ending() {
                    account.update(|inventory| inventory.record(instance, now()));
                    continue;
                }
                reported.insert(instance.id.clone());
                let owner = instance.tag(tag::OWNER);
                tracing::warn!(instance = instance.id, zone = instance.zone, owner, "no Machine claims this instance");
            }
            if let Some(min_age) = shared.settings.terminate_orphans_after {
                match terminate(&shared, &account, &found, min_age, allowance).await {
                    Ok(count) => allowance -= count,
                    Err(error) => tracing::warn!(%error, "cannot confirm the orphans, so leaving them running"),
                }
            }
        }
        reported.retain(|id| suspects.include(id));
        METRICS.orphans.set(reported.len().try_into().unwrap_or(i64::MAX));
    }
}

/// Opens the accounts that are to be searched, and lets go of the others.
async fn keep_open(shared: &Shared, open: &mut Vec<OpenAccount>) {
    let wanted = shared.cache.read(orphans::accounts_to_search);
    open.retain(|it| wanted.contains(&it.spec) && now() < it.opened + REREAD_KEYS_AFTER);
    for spec in wanted {
        if !open.iter().any(|it| it.spec == spec) {
            // If the keys cannot be read, the pool's Machines report that.
            let account = shared.account(&spec, None).await.ok();
            open.push(OpenAccount { spec, _account: account, opened: now() });
        }
    }
}

/// Decides again from live reads of both EC2 and the cluster. Returns how many instances it tried to terminate.
async fn terminate(
    shared: &Shared,
    account: &Account,
    found: &[Arc<Instance>],
    min_age: Duration,
    most: usize,
) -> Result<usize, Error> {
    let (cache, context) = (&shared.cache, shared.context());
    let mut ids = cache.read(|snapshot| orphans::to_terminate(snapshot, found, min_age, &context));
    ids.truncate(most);
    if ids.is_empty() {
        return Ok(0);
    }
    let mut live = account.ec2.instances_by_id(&ids).await?;
    for read in orphans::LIVE_READS {
        cache.read_live(&read).await?;
    }
    let ids = cache.read(|snapshot| {
        let still = orphans::find(snapshot, live.iter().cloned().map(Arc::new).collect(), &context.cluster_uid);
        orphans::to_terminate(snapshot, &still, min_age, &context)
    });
    live.retain(|instance| ids.contains(&instance.id));
    for (id, outcome) in account.ec2.discard(&live).await {
        match &outcome {
            Ok(_) => tracing::warn!(instance = id, "terminated an orphan"),
            Err(failure) => tracing::warn!(instance = id, error = %failure.cause, "cannot terminate an orphan"),
        }
        account.update(|inventory| inventory.record_termination(&id, outcome.map_err(Into::into), context.now));
    }
    Ok(ids.len().min(most))
}
