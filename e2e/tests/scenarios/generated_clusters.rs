//! Upgrades clusters from the simulation's generator with the real scheduler and workload controllers. They must end as
//! they do in the simulation, so that its model of Kubernetes cannot drift.
//!
//! `CLUSTERS=n` runs the first n of the sample.

#[expect(dead_code, reason = "the lab plays only a part of what the generator makes")]
#[path = "../../../src/controller/simulation/clusters/generator.rs"]
mod generator;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use drover_e2e::Lab;
use drover_e2e::cluster::{DEPLOYMENTS, Kind, Object};
use drover_e2e::pool::Pool;
use drover_e2e::wait::throughout;
use futures::{StreamExt, stream};
use generator::{Cluster, Fault, LAB_SAMPLE, NAMESPACE, POOLS, Workload};
use serde_json::{Value, json};

use crate::common::{A_WHILE, NEW, OLD, kubelet, observed, over_zones};

const CLUSTERS_IN_CI: usize = 3;
/// A rollout may be tried three more times before it halts.
const ENDS_WITHIN: Duration = Duration::from_secs(420);
/// The new version of the pools other than the first, whose templates are always good.
const GOOD: &str = "1.34.2";
/// The generator gives its workloads these names, in this order.
const APPS: [&str; 4] = ["app0", "app1", "app2", "app3"];
const PODS: Kind = Kind("/api/v1/namespaces/shop/pods");
const BUDGETS: Kind = Kind("/apis/policy/v1/namespaces/shop/poddisruptionbudgets");

#[tokio::test]
async fn generated_clusters_end_as_in_the_simulation() -> Result<()> {
    let count = std::env::var("CLUSTERS").map_or(Ok(CLUSTERS_IN_CI), |count| count.parse())?;
    let upgrades = stream::iter(LAB_SAMPLE).take(count).map(|(seed, reason, old_nodes_left)| async move {
        let cluster = Cluster::generate(seed).for_the_lab();
        upgrade(&cluster, (reason, old_nodes_left)).await.with_context(|| format!("seed {seed}: {cluster:?}"))
    });
    let outcomes: Vec<_> = upgrades.buffer_unordered(CLUSTERS_IN_CI).collect().await;
    let failures: Vec<_> = outcomes.into_iter().filter_map(Result::err).collect();
    ensure!(failures.is_empty(), "{failures:#?}");
    Ok(())
}

async fn upgrade(cluster: &Cluster, expected: (&str, usize)) -> Result<()> {
    let lab = Lab::builder().scheduler().start().await?;
    let _drover = lab.drover().flag("--health-gate=15s").start().await?;
    let pools = || POOLS.into_iter().zip(&cluster.pools);
    for (name, pool) in pools() {
        lab.create(&manifest(name, pool)).await?;
    }
    for (name, _) in pools() {
        lab.settled(name).await?;
    }
    lab.cluster.kubectl(&format!("create namespace {NAMESPACE}")).await?;
    for workload in &cluster.workloads {
        start(&lab, workload).await?;
    }

    if let Some(Fault::Pods(_, Some(app))) = cluster.fault {
        lab.light_nodes().set(|nodes| nodes.crashing = Some((NEW, APPS.get(app).copied().unwrap_or("filler"))));
    }
    let mut spec = json!({"versions": {"kubelet": NEW}});
    match cluster.fault {
        Some(Fault::Label) => spec["metadata"]["labels"]["tier"] = "1".into(),
        Some(Fault::Taint) => spec["taints"] = json!([{"key": "dedicated", "effect": "NoExecute"}]),
        _ => {}
    }
    lab.edit(POOLS[0], json!({"template": {"spec": spec}})).await?;
    for (name, _) in pools().skip(1).filter(|(_, pool)| pool.is_upgraded) {
        lab.set_kubelet(name, GOOD).await?;
    }
    observed(&lab, POOLS[0]).await?;

    let ends_as_expected = async || {
        let pool = lab.cluster.get(DEPLOYMENTS, POOLS[0]).await?;
        let old_nodes_left = lab.machines(POOLS[0]).await?.iter().filter(|machine| kubelet(machine) == OLD).count();
        let ending = (pool.condition("Progressing")?.text("/reason"), old_nodes_left);
        ensure!(ending == expected, "it is at {ending:?}: {}", pool.explanation());
        Ok(())
    };
    lab.until_within(&format!("the pool is at {expected:?}"), ENDS_WITHIN, ends_as_expected).await?;
    throughout("it stays there", A_WHILE, ends_as_expected).await?;
    lab.finish()
}

fn manifest(name: &str, pool: &generator::Pool) -> Pool {
    let amount = |text: &str| text.parse::<u32>().map_or_else(|_| json!(text), Value::from);
    let place = if pool.zones > 1 { over_zones } else { Pool::new };
    place(name, pool.replicas as u32)
        .rolling_update(amount(pool.strategy.0), amount(pool.strategy.1))
        .machine_spec(json!({"metadata": {"labels": {"role": name, "tier": "0"}}}))
        .with(json!({"metadata": {"annotations": {"drover/surge-workloads": pool.surges_workloads.to_string()}}}))
}

/// Waits until the scheduler has dealt with each pod, and then sets a budget that lets one of the Ready ones go.
async fn start(lab: &Lab, workload: &Workload) -> Result<()> {
    let kind = Kind(match workload.kind {
        generator::Kind::Deployment => "/apis/apps/v1/namespaces/shop/deployments",
        generator::Kind::StatefulSet | generator::Kind::Operator => "/apis/apps/v1/namespaces/shop/statefulsets",
        generator::Kind::DaemonSet => "/apis/apps/v1/namespaces/shop/daemonsets",
        generator::Kind::Job => "/apis/batch/v1/namespaces/shop/jobs",
    });
    lab.cluster.create(kind, &workload.manifest()).await?;
    let has_started = async || {
        let pods = lab.cluster.list(PODS, &format!("app={}", workload.name)).await?;
        let ready = pods.iter().filter(|pod| pod.is("Ready")).count();
        let is_refused = |pod: &&Value| pod.condition("PodScheduled").is_ok_and(|it| it["status"] == "False");
        let refused = pods.iter().filter(is_refused).count();
        let has_all = match workload.kind {
            generator::Kind::DaemonSet => !pods.is_empty(),
            generator::Kind::StatefulSet if refused > 0 => true,
            _ => pods.len() == workload.replicas,
        };
        ensure!(has_all && ready + refused == pods.len(), "{ready} of {} are Ready", pods.len());
        Ok(ready)
    };
    let ready = lab.until(&format!("{} has started", workload.name), has_started).await?;
    if workload.has_budget {
        lab.cluster.create(BUDGETS, &workload.budget(ready)).await?;
    }
    Ok(())
}
