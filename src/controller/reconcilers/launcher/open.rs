//! Writes the next launch down. Nothing here launches: `settle` does, from the record.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use tokio::{task::block_in_place, time::Instant};

use super::{Memory, record_event};
use crate::{
    api::{machine::Machine, node_spec::NodeSpec, provider::ProviderSpec},
    aws::{Ec2, lookups::LaunchConfigQuery},
    kube::http::ApiError,
    plan::{
        Event, RequeueAt,
        launch::{Secrets, Supply, record::Record, settle::Progress},
        launch_config::ResolvedLaunchConfig,
        prices::{Item, Prices},
        request::{self, LaunchInputs},
        saved_lookups::SavedLookups,
        skew, write,
    },
    process::{now, random, template_process},
    reconcilers::{Shared, account::Account, error::Error},
    userdata::ClusterAccess,
};

/// Machines are gathered while more keep arriving at this pace, up to the longest wait.
const GATHER_STEP: Duration = Duration::from_millis(150);
const LONGEST_GATHER: Duration = Duration::from_millis(1500);
/// The batches of one scale-up share their look-ups.
const LOOKUPS_LAST: Duration = Duration::from_secs(30);
const PRICES_WITHIN: Duration = Duration::from_secs(3);

/// The look-ups for one spec.
pub struct Prepared {
    spec: Arc<NodeSpec>,
    provider: ProviderSpec,
    account: Arc<Account>,
    config: ResolvedLaunchConfig,
    cluster: ClusterAccess,
    at: Instant,
}

pub async fn next_launch(
    shared: &Shared,
    owner: &str,
    memory: &mut Memory,
    requeue: &mut RequeueAt,
) -> Result<(), ApiError> {
    let began = Instant::now();
    let mut gathered = 0;
    let waiting = loop {
        let context = shared.context();
        let group = shared.cache.read(|snapshot| memory.launcher.next_group(snapshot, owner, &context, requeue));
        if group.len() <= gathered
            || group.len() >= shared.settings.launch_batch_size
            || began.elapsed() >= LONGEST_GATHER
        {
            break group;
        }
        gathered = group.len();
        tokio::time::sleep(GATHER_STEP).await;
    };
    let Some(sample) = waiting.first() else { return Ok(()) };
    // The owner is reconciled again at once, because other Machines may be waiting behind these.
    requeue.at(now());
    let cause = match record_launch(shared, owner, &waiting, sample, memory).await {
        Ok(()) => return Ok(()),
        Err(Error::Api(error)) => error.persistent_cause().ok_or(error)?,
        Err(Error::Blocked(cause)) => cause,
    };
    record_event(shared, owner, Event::Warning(cause.clone()));
    memory.launcher.back_off(sample, cause, now());
    Ok(())
}

async fn record_launch(
    shared: &Shared,
    owner: &str,
    waiting: &[Arc<Machine>],
    sample: &Arc<Machine>,
    memory: &mut Memory,
) -> Result<(), Error> {
    let prepared = match memory.prepared.take().filter(|it| it.spec == sample.spec && it.at.elapsed() < LOOKUPS_LAST) {
        Some(prepared) => prepared,
        None => prepare(shared, owner, sample).await?,
    };
    let Prepared { provider, account, config, cluster, .. } = &prepared;
    let context = shared.context();
    // The Machines and the record come from one snapshot, so that the write fails if another launch has claimed these
    // Machines since.
    let planned = shared.cache.read(|snapshot| {
        let (avoided, batch_size) = (&account.inventory.lock().avoided, shared.settings.launch_batch_size);
        let supply =
            Supply { spec: &provider.instance, subnets: &config.subnets, market: &config.market, avoided, batch_size };
        let batch = memory.launcher.next_batch(snapshot, waiting, &supply, context.now)?;
        let external = shared.settings.external_cloud_provider;
        let cloud_provider = request::cloud_provider(snapshot, sample.spec.kubelet.as_ref()?, external);
        Some((batch, cloud_provider, snapshot.pool_name_of(sample), snapshot.records.get(&Record::key(owner)).cloned()))
    });
    let Some((batch, cloud_provider, pool, record)) = planned else { return Ok(()) };
    let defaults = &shared.settings.node_defaults;
    let launch_inputs = LaunchInputs {
        // The other tasks move to a new thread while this one waits for the template's process.
        expand_template: |source, variables| block_in_place(|| template_process::expand(source, variables)),
        spec: &sample.spec,
        provider,
        pool: pool.as_deref(),
        annotations: &sample.meta.annotations,
        defaults,
        cluster,
        cloud_provider,
    };
    let secrets = Secrets::draw(random::below);
    let identity =
        request::identity_tags(&context.cluster_uid, &sample.set_key().unwrap_or_else(|| sample.meta.key.clone()));
    let (request, admission) = launch_inputs.request(config, &batch, identity, &secrets.bootstrap_token())?;
    let launch = secrets.into_launch(&batch, request, admission, config, context.now);

    let (client_token, progress) = (launch.client_token.clone(), Progress::authored(&launch));
    memory.prepared = Some(prepared);
    shared.cache.apply_all(Vec::from_iter(Record::open(record.as_ref(), owner, launch))).await?;
    memory.launcher.progress.insert(client_token, progress);
    Ok(())
}

/// The prices that AWS gives promptly. The others are asked for all the same, for the next launch.
async fn prices_in_time(account: &Arc<Account>, items: BTreeSet<Item>) -> Prices {
    if !items.is_empty() {
        let (account, items) = (Arc::clone(account), items.clone());
        _ = tokio::time::timeout(PRICES_WITHIN, tokio::spawn(async move { account.ec2.prices(&items).await })).await;
    }
    account.ec2.known_prices(&items)
}

async fn prepare(shared: &Shared, owner: &str, sample: &Machine) -> Result<Prepared, Error> {
    let provider = shared.provider(&sample.spec).await?;
    let account = shared.account(&provider.account, None).await?;
    let cluster = shared.cluster_access(&provider, &account).await?;

    let (saved, workers) = shared.cache.read(|snapshot| {
        (snapshot.set_of(sample).map(|set| SavedLookups::of(&set.meta)), snapshot.some_instances(false))
    });
    let cluster_id_flag = shared.settings.cluster_id.as_deref();
    let query = LaunchConfigQuery {
        provider: &provider,
        kubelet: sample.spec.kubelet.as_ref(),
        joining: shared.context.joining(),
        cluster_id_flag,
        saved: &saved.clone().unwrap_or_default(),
        workers: &workers,
    };
    let mut config = account.ec2.resolve_launch_config(&query).await?;
    config.saved_lookups.ca_created_at = cluster.ca_created_at;
    config.market.prices = prices_in_time(&account, Ec2::prices_to_choose_by(&provider.instance, &config)).await;

    shared
        .cache
        .apply_current(|snapshot| {
            write::edit(snapshot.set_of(sample)?, |set| config.saved_lookups.store(&mut set.meta))
        })
        .await?;
    // A set shows these warnings in a condition. A lone Machine gets them as Events instead.
    if saved.is_none() {
        for warning in
            skew::warnings(&sample.spec, &shared.context().server).into_iter().chain(config.saved_lookups.warnings())
        {
            record_event(shared, owner, Event::Warning(warning));
        }
    }
    Ok(Prepared { spec: Arc::clone(&sample.spec), provider, account, config, cluster, at: Instant::now() })
}
