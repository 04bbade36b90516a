//! The look-ups for one spec, and the requests that are made from them.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use tokio::{task::block_in_place, time::Instant};

use super::record_event;
use crate::{
    api::{
        config_var::Sensitive, host::CloudProvider, machine::Machine, node_spec::NodeSpec, object::digest,
        provider::ProviderSpec, status::Cause,
    },
    aws::{Ec2, lookups::LaunchConfigQuery},
    plan::{
        Event,
        launch::Supply,
        launch_config::{ResolvedLaunchConfig, Subnet},
        placement::{Avoided, Batch, Offering},
        prices::{Item, Prices},
        request::{self, LaunchInputs, LaunchRequest},
        saved_lookups::SavedLookups,
        skew,
        spares::Spare,
        write,
    },
    process::template_process,
    reconcilers::{Shared, account::Account, error::Error},
    userdata::{Admission, ClusterAccess},
};

/// The batches of one scale-up share their look-ups.
const LOOKUPS_LAST: Duration = Duration::from_secs(30);
const PRICES_WITHIN: Duration = Duration::from_secs(3);

pub struct Prepared {
    spec: Arc<NodeSpec>,
    pub provider: ProviderSpec,
    pub account: Arc<Account>,
    pub config: ResolvedLaunchConfig,
    cluster: ClusterAccess,
    at: Instant,
}

impl Prepared {
    /// The known look-ups if they still serve, and otherwise new ones.
    pub async fn for_machine(shared: &Shared, known: Option<Self>, sample: &Machine) -> Result<Self, Error> {
        match known.filter(|it| it.spec == sample.spec && it.at.elapsed() < LOOKUPS_LAST) {
            Some(known) => Ok(known),
            None => prepare(shared, sample.launch_owner(), sample).await,
        }
    }

    pub fn supply<'a>(&'a self, shared: &Shared, avoided: &'a Avoided) -> Supply<'a> {
        let (config, batch_size) = (&self.config, shared.settings.launch_batch_size);
        Supply { spec: &self.provider.instance, subnets: &config.subnets, market: &config.market, avoided, batch_size }
    }

    fn with_inputs<T>(&self, shared: &Shared, sample: &Machine, make: impl FnOnce(&LaunchInputs) -> T) -> T {
        let (cloud_provider, pool) = shared.cache.read(|snapshot| {
            let external = shared.settings.external_cloud_provider;
            let of = |kubelet| request::cloud_provider(snapshot, kubelet, external);
            (sample.spec.kubelet.as_ref().map_or(CloudProvider::None, of), snapshot.pool_name_of(sample))
        });
        make(&LaunchInputs {
            // The other tasks move to a new thread while this one waits for the template's process.
            expand_template: |source, variables| block_in_place(|| template_process::expand(source, variables)),
            spec: &sample.spec,
            provider: &self.provider,
            pool: pool.as_deref(),
            annotations: &sample.meta.annotations,
            defaults: &shared.settings.node_defaults,
            cluster: &self.cluster,
            cloud_provider,
        })
    }

    pub fn request(
        &self,
        shared: &Shared,
        sample: &Machine,
        batch: &Batch,
        token: &Sensitive,
    ) -> Result<(LaunchRequest, Option<Admission>), Cause> {
        let owner = sample.set_key().unwrap_or_else(|| sample.meta.key.clone());
        let identity = request::identity_tags(&shared.context.cluster_uid, &owner);
        self.with_inputs(shared, sample, |inputs| inputs.request(&self.config, batch, identity, token))
    }

    /// The request for spares that pull these images.
    pub fn request_for_spares(
        &self,
        shared: &Shared,
        sample: &Machine,
        batch: &Batch,
        images: &[String],
    ) -> Result<LaunchRequest, Cause> {
        let (request, _) = self.request(shared, sample, batch, &Sensitive::default())?;
        self.with_inputs(shared, sample, |inputs| inputs.for_spares(&self.config, request, images))
    }

    /// The digest of what a launch would ask for, apart from its token. `None` if the spec allows no such launch.
    pub fn digest(&self, shared: &Shared, sample: &Machine, subnet: &Subnet, instance_type: &str) -> Option<String> {
        self.config.market.instance_types.iter().find(|name| *name == instance_type)?;
        let offering = Offering::new(subnet, instance_type, false);
        let batch = Batch { subnet: subnet.clone(), offering, machines: Vec::new() };
        Some(digest(&self.request(shared, sample, &batch, &Sensitive::default()).ok()?))
    }

    /// The digests of the launches that would now take the place of these spares. A spare is current if its own is there.
    pub fn current_digests<'a>(
        &self,
        shared: &Shared,
        sample: &Machine,
        spares: impl Iterator<Item = (&'a Spare, &'a Subnet)>,
    ) -> BTreeSet<String> {
        let distinct: BTreeMap<_, _> =
            spares.map(|(spare, subnet)| ((&subnet.id, &spare.instance_type), subnet)).collect();
        distinct.into_iter().filter_map(|((_, kind), subnet)| self.digest(shared, sample, subnet, kind)).collect()
    }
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
