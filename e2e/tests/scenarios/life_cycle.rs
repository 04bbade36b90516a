//! Each of the three kinds from creation to deletion.

use anyhow::{Result, ensure};
use drover_e2e::Lab;
use drover_e2e::aws::State;
use drover_e2e::bounds::Bounds;
use drover_e2e::cluster::{DEPLOYMENTS, MACHINES, Object, SETS};
use drover_e2e::pool::Pool;
use serde_json::{Value, json};

use crate::common::{NEW, names};

#[tokio::test]
async fn a_pool_scales_rolls_and_leaves_nothing_behind() -> Result<()> {
    let lab = Lab::start().await?;
    let _drover = lab.drover().start().await?;
    let bounds = Bounds::watch(&lab, "web");

    lab.create(&Pool::new("web", 3)).await?;
    let three = names(&lab.settled("web").await?);
    lab.cluster.kubectl("scale md/web --replicas=6").await?;
    let six = names(&lab.settled("web").await?);
    lab.cluster.kubectl("scale md/web --replicas=4").await?;
    let four = names(&lab.settled("web").await?);
    assert!(three.is_subset(&six) && four.is_subset(&six));
    assert_eq!((six.len(), four.len()), (6, 4));
    bounds.take().within(6, 4)?;

    lab.set_kubelet("web", NEW).await?;
    assert!(names(&lab.settled("web").await?).is_disjoint(&four));
    bounds.take().within(5, 4)?;

    lab.scale("web", 0).await?;
    lab.settled("web").await?;
    lab.scale("web", 2).await?;
    lab.settled("web").await?;
    bounds.take().within(2, 0)?;

    lab.cluster.kubectl("delete md/web").await?;
    lab.nothing_is_left().await?;
    assert_eq!(lab.aws.instances().len(), 6 + 4 + 2, "an instance was launched for nothing");
    lab.finish()
}

#[tokio::test]
async fn a_lone_set_and_a_lone_machine_work_too() -> Result<()> {
    let lab = Lab::start().await?;
    let _drover = lab.drover().start().await?;
    a_set_follows_its_delete_policy(&lab).await?;
    a_set_replaces_what_it_loses(&lab).await?;
    a_lone_machine_has_one_instance_for_life(&lab).await?;
    a_pool_without_replicas_starts_at_the_autoscalers_minimum(&lab).await?;
    lab.delete_everything().await?;
    lab.finish()
}

async fn running(lab: &Lab, pool: &str, count: u64) -> Result<Vec<Value>> {
    lab.until(&format!("{pool} has {count} running Machines"), async || lab.running(pool, count).await).await
}

async fn a_set_follows_its_delete_policy(lab: &Lab) -> Result<()> {
    lab.cluster.create(SETS, &Pool::new("set", 0).lone_set()).await?;
    let mut by_age: Vec<String> = vec![];
    for count in 1..=3 {
        lab.cluster.kubectl(&format!("scale ms/set --replicas={count}")).await?;
        let newcomers: Vec<_> =
            names(&running(lab, "set", count).await?).into_iter().filter(|n| !by_age.contains(n)).collect();
        by_age.extend(newcomers);
        // Creation times have whole seconds.
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    }
    for (policy, kept) in [("Newest", &by_age[..2]), ("Oldest", &by_age[1..2])] {
        lab.cluster.patch(SETS, "set", json!({"spec": {"deletePolicy": policy, "replicas": kept.len()}})).await?;
        assert_eq!(names(&running(lab, "set", kept.len() as u64).await?), kept.iter().cloned().collect(), "{policy}");
    }
    lab.until("the set reports on itself", async || {
        let set = lab.cluster.get(SETS, "set").await?;
        ensure!(set.is("Available") && set["status"]["availableReplicas"] == 1, "{}", set["status"]);
        Ok(())
    })
    .await
}

async fn a_set_replaces_what_it_loses(lab: &Lab) -> Result<()> {
    let before = running(lab, "set", 1).await?.remove(0);
    lab.cluster.delete(MACHINES, before.name()).await?;
    assert_ne!(running(lab, "set", 1).await?[0].instance_id(), before.instance_id());
    Ok(())
}

async fn a_lone_machine_has_one_instance_for_life(lab: &Lab) -> Result<()> {
    lab.cluster.create(MACHINES, &Pool::new("solo", 1).lone_machine()).await?;
    let machine = running(lab, "solo", 1).await?.remove(0);
    lab.aws.end_instance(machine.instance_id(), State::Terminated, "Server.InternalError: the host failed").await?;
    lab.until("the Machine has failed", async || {
        let machine = lab.cluster.get(MACHINES, "solo").await?;
        ensure!(machine["status"]["phase"] == "Failed", "{}", machine["status"]);
        ensure!(machine.text("/status/failureMessage").contains("the host failed"), "{}", machine["status"]);
        Ok(())
    })
    .await?;
    assert!(lab.instances("solo").is_empty());
    Ok(())
}

async fn a_pool_without_replicas_starts_at_the_autoscalers_minimum(lab: &Lab) -> Result<()> {
    let annotations = json!({"cluster.k8s.io/cluster-api-autoscaler-node-group-min-size": "2"});
    let pool = Pool::new("auto", 0).spec(json!({"replicas": null}));
    lab.create(&pool.with(json!({"metadata": {"annotations": annotations}}))).await?;
    running(lab, "auto", 2).await?;
    assert_eq!(lab.cluster.get(DEPLOYMENTS, "auto").await?["spec"]["replicas"], 2);
    Ok(())
}
