//! Keeps the metric of each pool's cost up to date.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::future::join_all;

use super::Shared;
use crate::{
    api::{deployment::MachineDeployment, object::Key},
    plan::{
        cost::{self, Cost, PricedNode},
        prices::{Hourly, Prices},
        spares,
    },
    process::metrics::{METRICS, labels},
};

const MEASURE_EVERY: Duration = Duration::from_secs(30);

pub async fn watch(shared: Arc<Shared>) {
    let mut reported = BTreeMap::<Key, String>::new();
    loop {
        tokio::time::sleep(MEASURE_EVERY).await;
        let pools: Vec<_> = shared.cache.read(|snapshot| snapshot.deployments.all().cloned().collect());
        let costs = join_all(pools.iter().map(|pool| hourly_cost(&shared, pool))).await;
        let former = std::mem::take(&mut reported);
        METRICS.deployment_cost.clear();
        for (key, cost) in pools.iter().map(|pool| &pool.meta.key).zip(costs) {
            match cost {
                Ok(dollars) => {
                    let pool = labels([("namespace", &key.namespace), ("name", &key.name)]);
                    METRICS.deployment_cost.get_or_create(&pool).set(dollars);
                }
                Err(why) => {
                    if former.get(key) != Some(&why) {
                        tracing::info!(pool = %key, why, "the pool's cost is unknown");
                    }
                    reported.insert(key.clone(), why);
                }
            }
        }
    }
}

/// In a rollout, the sets of one pool may be in different regions or accounts.
async fn hourly_cost(shared: &Shared, pool: &MachineDeployment) -> Hourly {
    let sets: Vec<_> = shared.cache.read(|snapshot| snapshot.sets_of(pool).cloned().collect());
    let mut total = 0.0;
    for set in sets {
        let (mut nodes, mut account): (Vec<_>, _) = shared.cache.read(|snapshot| {
            let machines = || snapshot.machines_owned_by(&set.meta.uid);
            let account = machines().find_map(|machine| shared.accounts.of_machine(&machine.meta.key));
            (machines().filter_map(|machine| PricedNode::of(machine)).collect(), account)
        });
        if account.is_none() && spares::has_any(&set) {
            account = shared.account(&set.spec.template.spec.provider.account, None).await.ok();
        }
        nodes.extend(PricedNode::spares_of(&set));
        let prices = match account {
            Some(account) => account.ec2.prices(&cost::items(&nodes)).await,
            None if nodes.is_empty() => Prices::default(),
            None => return Err("drover has no credentials for its account".to_owned()),
        };
        total += Cost::of(&nodes, &prices).total()?;
    }
    Ok(total)
}
