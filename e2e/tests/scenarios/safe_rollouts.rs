//! What keeps a rollout from becoming an outage, and the changes that need no rollout.

use anyhow::{Result, ensure};
use drover_e2e::Lab;
use drover_e2e::aws::tags_of;
use drover_e2e::cluster::{DEPLOYMENTS, NODES, Object};
use drover_e2e::pool::Pool;
use drover_e2e::wait::throughout;
use serde_json::{Value, json};

use crate::common::{A_WHILE, OLD, annotate, names, observed};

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
    a_protected_pool_cannot_be_deleted(&lab).await?;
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
