//! Single nodes: finding, replacing, quarantining and repairing one, and learning afterwards why it went.

use anyhow::{Result, ensure};
use drover_e2e::Lab;
use drover_e2e::cluster::{Kind, MACHINES, NODES, Object};
use drover_e2e::pool::Pool;
use drover_e2e::shell::Shell;
use drover_e2e::wait::throughout;
use serde_json::{Value, json};

use crate::common::{A_WHILE, NEW, replaced, run_workload, workload_is_whole};

fn node_of(machine: &Value) -> &str {
    machine.text("/status/nodeRef/name")
}

#[tokio::test]
async fn every_removal_of_a_node_is_on_record_with_its_cause() -> Result<()> {
    let lab = Lab::builder().scheduler().start().await?;
    let shell = lab.shell()?;
    let drover = lab.drover().flag("--terminate-orphans").flag("--orphan-min-age=0").start().await?;
    lab.create(&Pool::new("web", 1)).await?;
    let first = lab.settled("web").await?.remove(0);
    let (node, instance) = (node_of(&first), first.instance_id());
    assert_eq!(lab.cluster.get(NODES, node).await?.text("/metadata/labels/drover~1pool"), "web");
    shell
        .expect(&format!("drover status {instance} -n default -o wide"), 0, &[first.name(), node, "on-demand"])
        .await?;
    run_workload(&lab, "shop", 1, 0).await?;

    shell.expect(&format!("drover node replace node/{node} --reason 'slow disk'"), 0, &[first.name()]).await?;
    replaced(&lab, "web", std::slice::from_ref(&first)).await?;
    workload_is_whole(&lab, "shop", 1).await?;
    let events = lab.cluster.list(Kind("/api/v1/events"), "").await?;
    for (kind, reason) in [("Machine", "NodeAdded"), ("Node", "Cordoned"), ("Pod", "Evicted")] {
        let is_it = |it: &&Value| {
            it["involvedObject"]["kind"] == kind
                && it["reason"] == reason
                && it.text("/message").contains(if kind == "Node" { first.name() } else { node })
        };
        assert_eq!(events.iter().filter(is_it).count(), 1, "{reason} in {events:#?}");
    }

    let suspect = a_quarantined_node_is_kept_and_leaves_the_pool_complete(&lab, &shell).await?;
    let rolled = lab.settled("web").await?;
    lab.set_kubelet("web", NEW).await?;
    replaced(&lab, "web", &rolled).await?;
    let last = lab.settled("web").await?.remove(0);
    lab.delete_everything().await?;

    let expected = [(&first, "Requested"), (&suspect, "Quarantine"), (&rolled[0], "Rollout"), (&last, "PoolDeleted")];
    let expected = expected.map(|(machine, cause)| [node_of(machine), machine.instance_id(), cause].join(" "));
    lab.until("the history has all four", async || {
        let history = shell.json("drover node history web -o json", 0).await?;
        let row = |it: &Value| ["/node", "/instance", "/cause"].map(|key| it.text(key)).join(" ");
        ensure!(history.items("/removals").iter().map(row).eq(expected.clone()), "{history:#}");
        Ok(())
    })
    .await?;
    shell.expect(&format!("drover node history {node} --since 7d"), 0, &["Requested", "slow disk"]).await?;
    shell.expect("drover node history web -n default", 0, &["try -n with kube-system"]).await?;
    let log = drover.log();
    let ends: Vec<_> = log.lines().filter(|line| line.contains("NodeRemoved") && line.contains(instance)).collect();
    let fields = [
        r#""pool":"web""#,
        &format!(r#""node":"{node}""#),
        r#""image":"ami-"#,
        "age_seconds",
        r#""cause":"Requested""#,
    ];
    assert!(ends.len() == 1 && fields.iter().all(|field| ends[0].contains(field)), "{ends:?}");
    lab.finish()
}

async fn a_quarantined_node_is_kept_and_leaves_the_pool_complete(lab: &Lab, shell: &Shell<'_>) -> Result<Value> {
    let suspect = lab.settled("web").await?.remove(0);
    let (node, instance) = (node_of(&suspect), suspect.instance_id());
    shell.expect(&format!("drover node release {node}"), 1, &["is not quarantined"]).await?;
    crate::common::annotate(lab, NODES, node, "kubermatic.io/skip-eviction", "true").await?;
    for _ in 0..2 {
        shell
            .expect(&format!("drover node quarantine {instance} --reason 'odd traffic'"), 0, &["keeps running"])
            .await?;
    }
    lab.until("the node is drained and replaced", async || {
        shell.expect(&format!("drover status {node}"), 0, &["quarantined: odd traffic"]).await?;
        ensure!(lab.machines("web").await?.len() == 1 && lab.instances("web").len() == 2);
        lab.complete("web").await
    })
    .await?;
    workload_is_whole(lab, "shop", 1).await?;
    throughout("it stays, cordoned and with its Machine", A_WHILE, async || {
        ensure!(
            lab.aws.instance(instance)?.is_live()
                && lab.cluster.get(NODES, node).await?["spec"]["unschedulable"] == true
        );
        lab.cluster.get(MACHINES, suspect.name()).await.map(drop)
    })
    .await?;
    let pods = lab.cluster.list(drover_e2e::cluster::PODS, "app=shop").await?;
    assert!(pods.iter().all(|pod| pod["spec"]["nodeName"] != node));
    assert_eq!(lab.aws.instance(instance)?.tag("drover/abandoned"), Some("true"));
    shell.expect("drover migrate --back", 1, &["would terminate the quarantined"]).await?;
    shell.expect(&format!("drover node release {instance}"), 0, &["will be terminated"]).await?;
    Ok(suspect)
}

#[tokio::test]
async fn repair_acts_on_a_named_condition_unless_many_nodes_have_it() -> Result<()> {
    let lab = Lab::start().await?;
    let shell = lab.shell()?;
    let _drover = lab.drover().start().await?;
    let policy = json!({"drover/repair-after": "2s", "drover/repair-conditions": "KernelDeadlock, StorageReady=False"});
    lab.create(&Pool::new("web", 3)).await?;
    let machines = lab.settled("web").await?;
    let report = async |machine: &Value, kind: &str, status: &str| {
        let patch = json!({"status": {"conditions": [{"type": kind, "status": status}]}});
        shell
            .expect(&format!("kubectl patch node {} --subresource=status -p '{patch}'", node_of(machine)), 0, &[])
            .await
    };
    report(&machines[0], "KernelDeadlock", "True").await?;
    report(&machines[1], "StorageReady", "False").await?;
    report(&machines[2], "ReadonlyFilesystem", "True").await?;
    lab.cluster.patch(drover_e2e::cluster::DEPLOYMENTS, "web", json!({"metadata": {"annotations": policy}})).await?;
    lab.explains("web", &["RepairStopped", "2 of 3 nodes"]).await?;
    assert_eq!(lab.instances("web").len(), 3);

    report(&machines[1], "StorageReady", "True").await?;
    replaced(&lab, "web", &machines[..1]).await?;
    assert_eq!(crate::common::ever_launched(&lab, "web"), 4);
    let history = async || shell.expect("drover node history web", 0, &["Repair", "KernelDeadlock=True for 2s"]).await;
    lab.until("the history names the condition", history).await?;

    let is_new = |machine: &&Value| machines.iter().all(|old| old.name() != machine.name());
    for replacement in lab.machines("web").await?.iter().filter(is_new) {
        report(replacement, "KernelDeadlock", "True").await?;
    }
    lab.explains("web", &["RepairStopped", "from its start"]).await?;
    lab.finish()
}
