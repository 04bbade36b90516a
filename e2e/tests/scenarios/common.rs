//! Steps that several scenarios share.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, ensure};
use drover_e2e::Lab;
use drover_e2e::aws::{AwsError, Instance, Offering, SUBNETS, Shortage, ZONES};
use drover_e2e::cluster::{DEPLOYMENTS, Kind, NODES, Object, PODS};
use drover_e2e::pool::Pool;
use serde_json::{Value, json};

pub const OLD: &str = "1.33.4";
pub const NEW: &str = "1.34.3";

/// How long a test watches for something that must not happen. drover reacts in milliseconds.
pub const A_WHILE: Duration = Duration::from_secs(3);

pub const BUDGETS: Kind = Kind("/apis/policy/v1/namespaces/default/poddisruptionbudgets");
pub const WORKLOADS: Kind = Kind("/apis/apps/v1/namespaces/default/deployments");

pub fn names(objects: &[Value]) -> BTreeSet<String> {
    objects.iter().map(|object| object.name().to_owned()).collect()
}

pub fn kubelet(machine: &Value) -> &str {
    machine.text("/spec/versions/kubelet")
}

pub fn no_capacity() -> Shortage {
    Shortage::Refuse(AwsError::new("InsufficientInstanceCapacity", "We currently do not have sufficient capacity."))
}

pub fn of_type(instance_type: &str) -> Offering {
    Offering { instance_type: Some(instance_type.into()), ..Offering::default() }
}

pub fn over_zones(name: &str, replicas: u32) -> Pool {
    Pool::new(name, replicas).aws(json!({"subnetId": null, "availabilityZone": null, "subnetIds": SUBNETS}))
}

/// Waits until the pool has settled, and counts its instances in each zone.
pub async fn by_zone(lab: &Lab, pool: &str) -> Result<[usize; 3]> {
    lab.settled(pool).await?;
    Ok(ZONES.map(|zone| lab.instances(pool).iter().filter(|instance| instance.zone == zone).count()))
}

/// Waits until the pool has settled without any of `gone`.
pub async fn replaced(lab: &Lab, pool: &str, gone: &[Value]) -> Result<()> {
    lab.until(&format!("{pool} has let go of {:?}", names(gone)), async || {
        ensure!(names(&lab.machines(pool).await?).is_disjoint(&names(gone)));
        Ok(())
    })
    .await?;
    lab.settled(pool).await.map(drop)
}

/// Waits until the pool has just `count` instances.
pub async fn launched(lab: &Lab, pool: &str, count: usize) -> Result<Vec<Instance>> {
    lab.until(&format!("{pool} has {count} instances"), async || {
        let instances = lab.instances(pool);
        ensure!(instances.len() == count, "it has {instances:?}");
        Ok(instances)
    })
    .await
}

/// Waits until drover has reported on the pool's latest spec.
pub async fn observed(lab: &Lab, pool: &str) -> Result<Value> {
    lab.until(&format!("drover has seen the change to {pool}"), async || {
        let pool = lab.cluster.get(DEPLOYMENTS, pool).await?;
        ensure!(pool["status"]["observedGeneration"] == pool["metadata"]["generation"], "{}", pool["status"]);
        Ok(pool)
    })
    .await
}

/// Creates a Deployment and its disruption budget, both called `name`, and waits until the budget counts every pod.
pub async fn run_workload(lab: &Lab, name: &str, replicas: u64, min_available: u64) -> Result<()> {
    let selector = json!({"matchLabels": {"app": name}});
    let script = format!("trap exit TERM; echo {name} is serving; sleep 100000 & wait");
    let spread = json!({"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "ScheduleAnyway", "labelSelector": selector});
    let pod = json!({
        "containers": [{"name": "app", "image": "registry.invalid/app:1", "command": ["sh", "-c", script]}],
        "topologySpreadConstraints": [spread],
    });
    let template = json!({"metadata": {"labels": {"app": name}}, "spec": pod});
    let workload = json!({"replicas": replicas, "selector": selector, "template": template});
    lab.cluster.create(WORKLOADS, &json!({"metadata": {"name": name}, "spec": workload})).await?;
    let budget = json!({"minAvailable": min_available, "selector": selector});
    lab.cluster.create(BUDGETS, &json!({"metadata": {"name": name}, "spec": budget})).await?;
    workload_is_whole(lab, name, replicas).await
}

pub async fn workload_is_whole(lab: &Lab, name: &str, replicas: u64) -> Result<()> {
    lab.until(&format!("{name} has {replicas} healthy pods"), async || {
        let budget = lab.cluster.get(BUDGETS, name).await?;
        ensure!(budget.count("/status/currentHealthy") == replicas, "{}", budget["status"]);
        Ok(())
    })
    .await
}

/// A `value` of `null` removes the annotation.
pub async fn annotate(lab: &Lab, kind: Kind, name: &str, key: &str, value: impl Into<Value>) -> Result<()> {
    lab.cluster.patch(kind, name, json!({"metadata": {"annotations": {key: value.into()}}})).await.map(drop)
}

/// How many instances the pool has had, terminated ones included.
pub fn ever_launched(lab: &Lab, pool: &str) -> usize {
    lab.aws.instances().iter().filter(|instance| instance.tag("pool") == Some(pool)).count()
}

/// Creates the DaemonSet `agent`, and returns the name of one of its pods.
pub async fn run_agent_on_every_node(lab: &Lab) -> Result<String> {
    let pod = json!({"containers": [{"name": "agent", "image": "registry.invalid/agent:1"}]});
    let template = json!({"metadata": {"labels": {"app": "agent"}}, "spec": pod});
    let spec = json!({"selector": {"matchLabels": {"app": "agent"}}, "template": template});
    let daemon_sets = Kind("/apis/apps/v1/namespaces/default/daemonsets");
    lab.cluster.create(daemon_sets, &json!({"metadata": {"name": "agent"}, "spec": spec})).await?;
    lab.until("the agent runs", async || {
        let pods = lab.cluster.list(PODS, "app=agent").await?;
        ensure!(
            pods.len() == lab.cluster.list(NODES, "").await?.len() && pods.iter().all(|pod| pod.is("Ready")),
            "{pods:?}"
        );
        Ok(pods[0].name().to_owned())
    })
    .await
}
