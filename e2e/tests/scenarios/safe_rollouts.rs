//! What keeps a rollout from becoming an outage, and the changes that need no rollout.

use anyhow::{Result, ensure};
use drover_e2e::Lab;
use drover_e2e::aws::tags_of;
use drover_e2e::cluster::{DEPLOYMENTS, MACHINES, NODES, Object};
use drover_e2e::nodes::Hold;
use drover_e2e::pool::Pool;
use drover_e2e::wait::throughout;
use serde_json::{Value, json};

use crate::common::{A_WHILE, NEW, OLD, annotate, names, observed, run_workload};

#[tokio::test]
async fn a_rollout_that_cannot_work_leaves_the_old_nodes_serving() -> Result<()> {
    let lab = Lab::builder().scheduler().start().await?;
    let _drover = lab.drover().start().await?;
    lab.create(&Pool::new("web", 2)).await?;
    let originals = names(&lab.settled("web").await?);

    going_back_from_a_version_that_never_joins(&lab).await?;
    assert_eq!(names(&lab.settled("web").await?), originals, "going back replaced a node");
    a_kubelet_newer_than_the_api_server_is_held(&lab).await?;
    hooks_hold_a_machine(&lab).await?;
    a_pools_own_timeout_ends_a_drain(&lab).await?;
    a_protected_pool_cannot_be_deleted(&lab).await?;
    lab.finish()
}

async fn outdated_taints(lab: &Lab, wanted: usize) -> Result<()> {
    lab.until(&format!("{wanted} Nodes are tainted as outdated"), async || {
        let taint = json!({"key": "drover/outdated", "effect": "PreferNoSchedule"});
        let count = lab.nodes("web").await?.iter().filter(|node| node.items("/spec/taints").contains(&taint)).count();
        ensure!(count == wanted, "{count} are");
        Ok(())
    })
    .await
}

async fn going_back_from_a_version_that_never_joins(lab: &Lab) -> Result<()> {
    lab.light_nodes().set(|nodes| nodes.hold = Hold::Version(NEW.into()));
    lab.edit("web", json!({"progressDeadlineSeconds": 2})).await?;
    lab.set_kubelet("web", NEW).await?;
    lab.explains("web", &["Progressing=False ProgressDeadlineExceeded", "Available=True", "register"]).await?;
    outdated_taints(lab, 2).await?;

    lab.set_kubelet("web", OLD).await?;
    outdated_taints(lab, 0).await?;
    lab.light_nodes().set(|nodes| nodes.hold = Hold::None);
    lab.edit("web", json!({"progressDeadlineSeconds": null})).await
}

async fn a_kubelet_newer_than_the_api_server_is_held(lab: &Lab) -> Result<()> {
    let launched = lab.aws.instances().len();
    lab.set_kubelet("web", "1.35.0").await?;
    lab.explains("web", &["KubeletTooNew", "1.35.0", "1.34", "drover/allow-newer-kubelet"]).await?;
    assert_eq!(lab.aws.instances().len(), launched);
    annotate(lab, DEPLOYMENTS, "web", "drover/allow-newer-kubelet", "true").await?;
    lab.settled("web").await.map(drop)
}

async fn hooks_hold_a_machine(lab: &Lab) -> Result<()> {
    let machine = lab.machines("web").await?.remove(0);
    let is_cordoned = async || {
        anyhow::Ok(lab.cluster.get(NODES, machine.text("/status/nodeRef/name")).await?["spec"]["unschedulable"] == true)
    };
    let hooks = ["pre-drain.hook.drover/backup", "pre-terminate.hook.drover/audit"];
    for hook in hooks {
        annotate(lab, MACHINES, machine.name(), hook, "").await?;
    }
    lab.cluster.delete(MACHINES, machine.name()).await?;
    for (hook, is_drained) in hooks.into_iter().zip([false, true]) {
        lab.explains("web", &["HookPending", hook]).await?;
        assert_eq!(is_cordoned().await?, is_drained, "held by {hook}");
        assert!(lab.aws.instance(machine.instance_id())?.is_live());
        annotate(lab, MACHINES, machine.name(), hook, Value::Null).await?;
    }
    lab.settled("web").await.map(drop)
}

async fn a_pools_own_timeout_ends_a_drain(lab: &Lab) -> Result<()> {
    run_workload(lab, "shop", 1, 1).await?;
    lab.scale("web", 0).await?;
    lab.explains("web", &["cannot evict", "default/shop"]).await?;
    annotate(lab, DEPLOYMENTS, "web", "drover/drain-timeout", "1s").await?;
    lab.settled("web").await.map(drop)
}

async fn a_protected_pool_cannot_be_deleted(lab: &Lab) -> Result<()> {
    lab.cluster.apply(include_str!("../../../manifests/protect.yaml")).await?;
    annotate(lab, DEPLOYMENTS, "web", "drover/protect", "true").await?;
    lab.until("the policy is in force", async || {
        let outcome = lab.cluster.kubectl("delete md/web --dry-run=server").await;
        ensure!(outcome.as_ref().is_err_and(|error| format!("{error:#}").contains("remove that first")), "{outcome:?}");
        Ok(())
    })
    .await?;
    assert!(lab.cluster.delete(DEPLOYMENTS, "web").await.is_err());
    annotate(lab, DEPLOYMENTS, "web", "drover/protect", Value::Null).await?;
    lab.delete_everything().await
}

#[tokio::test]
async fn metadata_changes_in_place() -> Result<()> {
    let lab = Lab::start().await?;
    let _drover = lab.drover().start().await?;
    let taint = |key| json!([{"key": key, "effect": "NoSchedule"}]);
    let first = json!({"metadata": {"labels": {"tier": "one", "old": ""}}, "taints": taint("first")});
    let pool = Pool::new("web", 2).machine_spec(first).aws(json!({"tags": {"old": "tag"}}));
    lab.create(&pool.with(json!({"metadata": {"annotations": {"drover/inplace": "true"}}}))).await?;
    lab.explains("web", &["InvalidSpec", "did you mean drover/in-place?"]).await?;
    annotate(&lab, DEPLOYMENTS, "web", "drover/in-place", "true").await?;
    annotate(&lab, DEPLOYMENTS, "web", "drover/inplace", Value::Null).await?;
    let originals = names(&lab.settled("web").await?);

    let metadata = json!({"labels": {"tier": "two", "old": null}, "annotations": {"example.com/note": "new"}});
    let provider = json!({"value": {"cloudProviderSpec": {"tags": {"old": null, "team": "shop"}}}});
    let second = json!({"metadata": metadata, "taints": taint("second"), "providerSpec": provider, "versions": {"kubelet": format!("v{OLD}")}});
    lab.edit("web", json!({"template": {"spec": second}})).await?;
    lab.until("the Nodes, instances and volumes have changed", async || {
        for node in lab.nodes("web").await? {
            let labels = &node["metadata"]["labels"];
            ensure!(labels["tier"] == "two" && labels["old"].is_null(), "{labels}");
            ensure!(
                node["metadata"]["annotations"]["example.com/note"] == "new"
                    && node["spec"]["taints"] == taint("second"),
                "{node}"
            );
        }
        let volumes = lab.aws.moto("DescribeVolumes", &[]).await?;
        let of_instances = lab.instances("web").into_iter().map(|instance| instance.tags);
        for tags in of_instances.chain(volumes.items("/volumeSet").iter().map(tags_of)) {
            ensure!(tags.contains_key("team") && !tags.contains_key("old"), "{tags:?}");
        }
        Ok(())
    })
    .await?;
    assert_eq!(names(&lab.settled("web").await?), originals);
    assert_eq!(lab.sets("web").await?.len(), 1);

    only_reconcile_undoes_an_edit_of_a_node(&lab).await?;

    lab.edit("web", json!({"template": {"metadata": {"annotations": {"forceRestart": "1"}}}})).await?;
    assert!(names(&lab.settled("web").await?).is_disjoint(&originals), "forceRestart did not roll");
    lab.finish()
}

async fn only_reconcile_undoes_an_edit_of_a_node(lab: &Lab) -> Result<()> {
    let node = lab.nodes("web").await?.remove(0);
    lab.cluster
        .patch(NODES, node.name(), json!({"metadata": {"labels": {"tier": "mine"}}, "spec": {"taints": null}}))
        .await?;
    let has = async |tier: &str, taints: usize| {
        let node = lab.cluster.get(NODES, node.name()).await?;
        ensure!(node["metadata"]["labels"]["tier"] == tier && node.items("/spec/taints").len() == taints, "{node}");
        Ok(())
    };
    observed(lab, "web").await?;
    throughout("the edit stays", A_WHILE, async || has("mine", 0).await).await?;
    annotate(lab, DEPLOYMENTS, "web", "drover/node-metadata", "Reconcile").await?;
    lab.until("the edit is undone", async || has("two", 1).await).await
}
