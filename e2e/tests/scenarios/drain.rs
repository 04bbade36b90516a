//! Draining respects disruption budgets, and says which one it is waiting for.

use anyhow::{Result, ensure};
use drover_e2e::Lab;
use drover_e2e::bounds::Bounds;
use drover_e2e::cluster::{MACHINES, NODES, Object, PODS};
use drover_e2e::drover::Drover;
use drover_e2e::pool::Pool;
use drover_e2e::wait::throughout;
use serde_json::json;

use crate::common::{A_WHILE, BUDGETS, NEW, run_agent_on_every_node, run_workload, workload_is_whole};

#[tokio::test]
async fn a_budget_blocks_a_drain_until_it_allows_it() -> Result<()> {
    let lab = Lab::builder().scheduler().start().await?;
    let drover = lab.drover().start().await?;
    let bounds = Bounds::watch(&lab, "web");
    lab.create(&Pool::new("web", 1)).await?;
    let machine = lab.settled("web").await?.remove(0);
    let node = machine.text("/status/nodeRef/name");
    run_workload(&lab, "shop", 1, 1).await?;
    let pod = lab.cluster.list(PODS, "app=shop").await?.remove(0);
    let agent = run_agent_on_every_node(&lab).await?;

    lab.set_kubelet("web", NEW).await?;
    lab.explains("web", &[&format!("default/{}", pod.name()), "budget", "default/shop"]).await?;
    let cordoned = lab.cluster.get(NODES, node).await?;
    assert_eq!(cordoned["spec"]["unschedulable"], true);
    assert!(cordoned["metadata"]["labels"]["node.kubernetes.io/exclude-from-external-load-balancers"].is_null());
    throughout("the pods and the instance stay", A_WHILE, async || {
        for name in [pod.name(), &agent] {
            ensure!(!lab.cluster.get(PODS, name).await?.is_deleting(), "{name} is going");
        }
        let draining = lab.cluster.get(MACHINES, machine.name()).await?;
        ensure!(draining["status"]["phase"] == "Deleting" && draining.condition("Drained")?["status"] == "False");
        ensure!(lab.aws.instance(machine.instance_id())?.is_live());
        Ok(())
    })
    .await?;

    // A second pod, on the new node, lets the first one go.
    lab.cluster.kubectl("scale deployment/shop --namespace=default --replicas=2").await?;
    lab.settled("web").await?;
    workload_is_whole(&lab, "shop", 2).await?;
    bounds.take().within(2, 1)?;
    assert!(lab.cluster.list(PODS, "app=shop").await?.iter().all(|pod| pod["spec"]["nodeName"] != node));
    let calls = lab.cluster.drover_writes()?;
    let on_pods: Vec<_> = calls.iter().filter(|call| call.resource == "pods").collect();
    assert!(on_pods.iter().any(|call| call.status == 429) && on_pods.iter().any(|call| call.status / 100 == 2));
    assert!(on_pods.iter().all(|call| call.uri.contains(&format!("{}/eviction", pod.name()))), "{on_pods:?}");

    a_timeout_overrides_the_budget(&lab, drover).await?;
    lab.finish()
}

async fn a_timeout_overrides_the_budget(lab: &Lab, drover: Drover) -> Result<()> {
    lab.cluster.patch(BUDGETS, "shop", json!({"spec": {"minAvailable": 2}})).await?;
    lab.scale("web", 0).await?;
    lab.explains("web", &["budget", "default/shop"]).await?;
    drover.stop().await?;
    let _impatient = lab.drover().flag("--skip-eviction-after=1s").start().await?;
    lab.settled("web").await?;
    Ok(())
}
