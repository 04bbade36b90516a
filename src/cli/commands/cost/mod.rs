//! `drover cost`: the monthly list price of each pool's nodes.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::bail;
use futures::future::join_all;
use serde::Serialize;
use serde_json::json;

use super::{
    output::{BAD, BOLD, CAUTION, FAINT, Format, PLAIN, headings, paint, short_aws_text, succeed_if, table},
    pool,
    pool_accounts::{PoolAccounts, dollars, monthly},
    target::{Target, Targets, block_on, explained},
};
use crate::{
    api::object::Key,
    kube::{http::Http, read},
    plan::{
        cost::{self, Cost, PricedNode},
        snapshot::Snapshot,
    },
    process::error_chain,
};

#[derive(clap::Args)]
pub struct Args {
    /// Show only this pool
    #[arg(value_parser = pool::name)]
    name: Option<String>,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    targets: Targets,
    /// Show every namespace
    #[arg(short = 'A', long, help_heading = "Cluster")]
    all_namespaces: bool,
}

#[derive(Serialize)]
struct Cluster {
    context: Option<String>,
    error: Option<String>,
    pools: Vec<Pool>,
}

#[derive(Serialize)]
struct Pool {
    #[serde(flatten)]
    key: Key,
    #[serde(flatten)]
    sum: Sum,
}

/// The amounts are US dollars a month, and `None` if they are unknown.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Sum {
    nodes: usize,
    spot_nodes: usize,
    instances: Option<f64>,
    volumes: Option<f64>,
    addresses: Option<f64>,
    total: Option<f64>,
    spot_savings: Option<f64>,
    /// Why amounts are unknown.
    unknown: BTreeSet<String>,
    #[serde(skip)]
    parts: Vec<Cost>,
}

impl Sum {
    fn of(nodes: usize, spot_nodes: usize, parts: Vec<Cost>) -> Self {
        let mut unknown = BTreeSet::new();
        let mut add = |of: fn(&Cost) -> _| {
            cost::sum(parts.iter().map(of))
                .map_err(|why| unknown.insert(short_aws_text(&why).to_owned()))
                .ok()
                .map(monthly)
        };
        let (instances, volumes) = (add(|it| it.instances.clone()), add(|it| it.volumes.clone()));
        let (addresses, spot_savings) = (add(|it| it.addresses.clone()), add(|it| it.spot_savings.clone()));
        let total = add(Cost::total);
        Self { nodes, spot_nodes, instances, volumes, addresses, total, spot_savings, unknown, parts }
    }

    fn row(&self, name: String) -> Vec<String> {
        let amounts = [self.instances, self.volumes, self.addresses, self.total, self.spot_savings];
        let amounts = amounts.map(|amount| amount.map_or_else(|| paint(CAUTION, "unknown"), dollars));
        [name, self.nodes.to_string(), self.spot_nodes.to_string()].into_iter().chain(amounts).collect()
    }
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let accounts = PoolAccounts::default();
    let clusters =
        block_on(async { Ok(join_all(args.targets.each().iter().map(|it| args.read(it, &accounts))).await) })?;
    if let [Cluster { error: Some(error), .. }] = &clusters[..] {
        bail!("{error}");
    }
    let sums = || clusters.iter().flat_map(|cluster| &cluster.pools).map(|pool| &pool.sum);
    let unread = clusters.iter().filter(|it| it.error.is_some()).map(|_| Cost::unknown("a cluster could not be read"));
    let parts = sums().flat_map(|sum| sum.parts.clone()).chain(unread).collect();
    let total = Sum::of(sums().map(|it| it.nodes).sum(), sums().map(|it| it.spot_nodes).sum(), parts);
    args.format.print(&json!({"clusters": clusters, "total": total}), || args.lines(&clusters, &total))?;
    succeed_if(clusters.iter().all(|cluster| cluster.error.is_none()))
}

impl Args {
    async fn read(&self, target: &Target, accounts: &PoolAccounts) -> Cluster {
        let read = async {
            let (http, namespace) = target.connect().await?;
            let namespace = if self.all_namespaces { "" } else { &namespace };
            let mut pools = nodes_by_pool(&read::pools(&http, namespace).await.map_err(explained)?);
            pools.retain(|key, _| self.name.as_ref().is_none_or(|name| *name == key.name));
            if let Some(name) = self.name.as_ref().filter(|_| pools.is_empty()) {
                bail!("there is no pool {name} in this namespace; `drover cost -A` lists every pool");
            }
            Ok(join_all(pools.into_iter().map(|(key, sets)| price(&http, accounts, key, sets))).await)
        };
        let (pools, error) = match read.await {
            Ok(pools) => (pools, None),
            Err(error) => (Vec::new(), Some(error_chain(error.as_ref()))),
        };
        Cluster { context: target.cluster.context.clone(), error, pools }
    }

    fn lines(&self, clusters: &[Cluster], total: &Sum) -> Vec<String> {
        let mut rows =
            vec![headings(&["NAME", "NODES", "SPOT", "INSTANCES", "VOLUMES", "ADDRESSES", "TOTAL", "SPOT SAVES"])];
        let (mut errors, mut unknown) = (Vec::new(), BTreeSet::new());
        for Cluster { context, error, pools } in clusters {
            let context =
                context.as_ref().filter(|_| clusters.len() > 1).map(|it| format!("{it}: ")).unwrap_or_default();
            errors.extend(
                error.iter().map(|error| format!("{} {}", paint(BAD, "error:"), paint(PLAIN, context.clone() + error))),
            );
            for Pool { key, sum } in pools {
                let name = if self.all_namespaces { key.to_string() } else { key.name.clone() };
                rows.push(sum.row(paint(PLAIN, format!("{context}{name}"))));
                unknown.extend(&sum.unknown);
            }
        }
        if rows.len() == 1 && errors.is_empty() {
            return vec!["There is no pool here. `drover cost -A` looks in every namespace.".to_owned()];
        }
        if rows.len() > 2 {
            rows.push(total.row(paint(BOLD, "Total")));
        }
        let note = paint(FAINT, "These are list prices in US dollars a month, for the nodes that run now.");
        let unknown = unknown.into_iter().map(|why| format!("{} {}", paint(CAUTION, "unknown:"), paint(PLAIN, why)));
        table(&rows).into_iter().chain([note]).chain(unknown).chain(errors).collect()
    }
}

/// The nodes of each pool, by the UID of their set. A standalone Machine is a pool of its own.
fn nodes_by_pool(snapshot: &Snapshot) -> BTreeMap<Key, BTreeMap<String, Vec<PricedNode>>> {
    let mut pools: BTreeMap<_, BTreeMap<_, Vec<_>>> =
        snapshot.deployments.all().map(|pool| (pool.meta.key.clone(), BTreeMap::new())).collect();
    for machine in snapshot.machines.all() {
        let name = snapshot.pool_name_of(machine).unwrap_or_else(|| machine.meta.name().to_owned());
        let sets = pools.entry(Key::new(&machine.meta.key.namespace, name)).or_default();
        sets.entry(machine.launch_owner().to_owned()).or_default().extend(PricedNode::of(machine));
    }
    for set in snapshot.sets.all().filter(|set| crate::plan::spares::has_any(set)) {
        let sets = pools.entry(set.deployment_key().unwrap_or_else(|| set.meta.key.clone())).or_default();
        sets.entry(set.meta.uid.clone()).or_default().extend(PricedNode::spares_of(set));
    }
    pools
}

async fn price(http: &Http, accounts: &PoolAccounts, key: Key, sets: BTreeMap<String, Vec<PricedNode>>) -> Pool {
    let mut parts = Vec::new();
    for (nodes, first) in sets.values().filter_map(|nodes| Some((nodes, nodes.first()?))) {
        let prices =
            accounts.with(http, &first.spec.provider.account, async |ec2| Ok(ec2.prices(&cost::items(nodes)).await));
        parts.push(prices.await.map_or_else(|why| Cost::unknown(&why), |prices| Cost::of(nodes, &prices)));
    }
    let nodes = || sets.values().flatten().filter(|node| !node.is_spare);
    Pool { key, sum: Sum::of(nodes().count(), nodes().filter(|node| node.is_spot).count(), parts) }
}
