//! Rolling updates: their bounds, their history, and edits in the middle of one.

use std::time::Duration;

use anyhow::{Result, ensure};
use drover_e2e::Lab;
use drover_e2e::bounds::Bounds;
use drover_e2e::cluster::{DEPLOYMENTS, MACHINES, Object, SETS};
use drover_e2e::nodes::Hold;
use drover_e2e::pool::Pool;
use drover_e2e::wait::throughout;
use serde_json::{Value, json};

use crate::common::{A_WHILE, NEW, OLD, kubelet, launched, names, observed};

const REVISION: &str = "/metadata/annotations/machinedeployment.clusters.k8s.io~1revision";

#[tokio::test]
async fn bounds_pauses_and_history_are_respected() -> Result<()> {
    let lab = Lab::start().await?;
    let _drover = lab.drover().start().await?;
    let bounds = Bounds::watch(&lab, "web");
    lab.create(&Pool::new("web", 5).rolling_update("25%", "25%")).await?;
    lab.settled("web").await?;
    let first_set = lab.sets("web").await?.remove(0);

    // With five replicas, 25% allows two extra instances and one unavailable node. While no new node joins, the rollout
    // stops at those bounds.
    lab.light_nodes().set(|nodes| nodes.hold = Hold::All);
    lab.set_kubelet("web", NEW).await?;
    lab.until("the rollout has used up its bounds", async || {
        let machines = lab.machines("web").await?;
        let count = |version| machines.iter().filter(|machine| kubelet(machine) == version).count();
        ensure!((count(OLD), count(NEW), lab.instances("web").len()) == (4, 3, 7), "{:?}", lab.instances("web"));
        Ok(())
    })
    .await?;
    lab.light_nodes().set(|nodes| nodes.hold = Hold::None);
    lab.settled("web").await?;
    bounds.take().within(7, 4)?;

    a_paused_pool_scales_and_does_not_roll(&lab).await?;

    // Going back, this time with no surge.
    bounds.take();
    let no_surge = json!({"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}});
    lab.edit("web", json!({"paused": false, "strategy": no_surge})).await?;
    lab.settled("web").await?;
    bounds.take().within(2, 1)?;
    let reused = lab.cluster.get(SETS, first_set.name()).await?;
    assert_eq!(reused["metadata"]["uid"], first_set["metadata"]["uid"]);
    assert_eq!((reused.count("/spec/replicas"), reused.text(REVISION)), (2, "3"));
    assert_eq!(lab.cluster.get(DEPLOYMENTS, "web").await?.text(REVISION), "3");

    lab.set_kubelet("web", "1.34.0").await?;
    lab.settled("web").await?;
    revisions_become(&lab, &["3", "4"]).await?;
    lab.edit("web", json!({"revisionHistoryLimit": 0})).await?;
    revisions_become(&lab, &["4"]).await?;
    lab.finish()
}

/// Leaves the pool paused, with two Machines of the new kubelet and a template with the old one.
async fn a_paused_pool_scales_and_does_not_roll(lab: &Lab) -> Result<()> {
    let before = names(&lab.machines("web").await?);
    lab.edit("web", json!({"paused": true})).await?;
    lab.set_kubelet("web", OLD).await?;
    observed(lab, "web").await?;
    throughout("a paused pool keeps its Machines", A_WHILE, async || {
        ensure!(names(&lab.running("web", 5).await?) == before);
        Ok(())
    })
    .await?;
    lab.scale("web", 2).await?;
    let left = lab.until("the paused pool has shrunk", async || lab.running("web", 2).await).await?;
    assert!(names(&left).is_subset(&before));
    Ok(())
}

async fn revisions_become(lab: &Lab, wanted: &[&str]) -> Result<()> {
    lab.until(&format!("the revisions are {wanted:?}"), async || {
        let sets = lab.sets("web").await?;
        let mut revisions: Vec<_> = sets.iter().map(|set| set.text(REVISION)).collect();
        revisions.sort();
        ensure!(revisions == wanted, "they are {revisions:?}");
        Ok(())
    })
    .await
}

#[tokio::test]
async fn one_plan_covers_all_sets_in_mid_rollout() -> Result<()> {
    let lab = Lab::start().await?;
    let _drover = lab.drover().start().await?;
    lab.create(&Pool::new("web", 4)).await?;
    let old = lab.settled("web").await?;
    lab.light_nodes().set(|nodes| nodes.hold = Hold::Version(NEW.into()));
    lab.set_kubelet("web", NEW).await?;
    launched(&lab, "web", 5).await?;

    // A scale-up goes to the new set.
    lab.scale("web", 5).await?;
    launched(&lab, "web", 6).await?;
    assert_eq!(names(&of_version(&lab, OLD).await?), names(&old));

    // A scale-down takes the marked Machine, although it is healthy and others are not.
    let mark = json!({"metadata": {"annotations": {"cluster.k8s.io/delete-machine": "2026-01-01T00:00:00Z"}}});
    lab.cluster.patch(MACHINES, old[1].name(), mark).await?;
    lab.scale("web", 4).await?;
    let mut survivors = names(&old);
    survivors.remove(old[1].name());
    lab.until("the marked Machine is gone, and no other old one", async || {
        let left = names(&of_version(&lab, OLD).await?);
        ensure!(left == survivors && lab.instances("web").len() == 5, "{left:?}");
        Ok(())
    })
    .await?;

    // Going back keeps the nodes that never left.
    lab.set_kubelet("web", OLD).await?;
    let machines = lab.settled("web").await?;
    assert!(survivors.is_subset(&names(&machines)));

    an_unhealthy_machine_goes_first(&lab, &machines).await?;
    a_node_must_stay_ready_for_min_ready_seconds(&lab).await?;
    lab.delete_everything().await?;
    lab.finish()
}

async fn of_version(lab: &Lab, version: &str) -> Result<Vec<Value>> {
    Ok(lab.machines("web").await?.into_iter().filter(|machine| kubelet(machine) == version).collect())
}

async fn an_unhealthy_machine_goes_first(lab: &Lab, machines: &[Value]) -> Result<()> {
    let sick = &machines[2];
    lab.light_nodes().set(|nodes| nodes.not_ready = [sick.instance_id().to_owned()].into());
    lab.until("the pool counts one node fewer", async || {
        let pool = lab.cluster.get(DEPLOYMENTS, "web").await?;
        ensure!(pool["status"]["availableReplicas"] == 3 && !pool.is("Available"), "{}", pool["status"]);
        Ok(())
    })
    .await?;
    lab.scale("web", 3).await?;
    let left = names(&lab.settled("web").await?);
    assert!(!left.contains(sick.name()) && left.is_subset(&names(machines)));
    Ok(())
}

async fn a_node_must_stay_ready_for_min_ready_seconds(lab: &Lab) -> Result<()> {
    const WAIT: Duration = Duration::from_secs(5);
    lab.create(&Pool::new("careful", 1).spec(json!({"minReadySeconds": WAIT.as_secs()}))).await?;
    let old = lab.settled("careful").await?.remove(0);
    lab.set_kubelet("careful", "1.34.0").await?;
    let deleted = lab
        .until("the old Machine is deleted", async || {
            let machines = lab.machines("careful").await?;
            ensure!(machines.iter().all(|machine| machine.name() != old.name() || machine.is_deleting()));
            Ok(jiff::Timestamp::now())
        })
        .await?;
    lab.settled("careful").await?;
    let node = lab.nodes("careful").await?.remove(0);
    let ready: jiff::Timestamp = node.condition("Ready")?.text("/lastTransitionTime").parse()?;
    assert!(deleted >= ready + WAIT, "the new node was ready at {ready}, and the old one went at {deleted}");
    Ok(())
}
