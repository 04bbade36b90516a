//! Which node a rollout drains, how that can be stopped, and what happens between the drain and the termination.

use anyhow::{Context, Result, ensure};
use drover_e2e::Lab;
use drover_e2e::aws::State;
use drover_e2e::cluster::{EVENTS, Kind, MACHINES, NODES, Object, PODS};
use drover_e2e::pool::Pool;
use drover_e2e::wait::throughout;
use serde_json::{Value, json};

use crate::common::{A_WHILE, BUDGETS, WORKLOADS, annotate, run_workload};

const EXCLUDED: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

async fn pod_of(lab: &Lab, app: &str) -> Result<Value> {
    lab.cluster.list(PODS, &format!("app={app}")).await?.pop().context("no pod")
}

async fn stays(lab: &Lab, pod: &Value) -> Result<()> {
    throughout("the pod stays", A_WHILE, async || {
        ensure!(!lab.cluster.get(PODS, pod.name()).await?.is_deleting());
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_single_replica_moves_without_a_gap_once_the_start_up_taint_is_lifted() -> Result<()> {
    let lab = Lab::builder().scheduler().start().await?;
    let _drover = lab.drover().start().await?;
    let policy = json!({"drover/surge-workloads": "true", "drover/termination-delay": "5s", "drover/node-metadata": "Reconcile"});
    lab.create(&Pool::new("web", 1).with(json!({"metadata": {"annotations": policy}}))).await?;
    let old = lab.settled("web").await?.remove(0);
    let old_node = old.text("/status/nodeRef/name");
    run_workload(&lab, "shop", 1, 1).await?;
    let pod = pod_of(&lab, "shop").await?;

    let taint = "ebs.csi.aws.com/agent-not-ready";
    lab.edit("web", json!({"template": {"spec": {"taints": [{"key": taint, "effect": "NoExecute"}]}}})).await?;
    lab.explains("web", &["start-up taint", taint]).await?;
    stays(&lab, &pod).await?;
    assert_ne!(lab.cluster.get(NODES, old_node).await?["spec"]["unschedulable"], true);
    let new_node = lab.nodes("web").await?.into_iter().find(|node| node.name() != old_node).context("no new Node")?;
    lab.cluster.kubectl(&format!("taint node {} {taint}-", new_node.name())).await?;

    lab.explains("web", &["leaving the load balancers"]).await?;
    assert!(lab.cluster.get(NODES, old_node).await?["metadata"]["labels"][EXCLUDED].is_string());
    assert!(lab.aws.instance(old.instance_id())?.is_live());
    lab.settled("web").await?;
    let moved = pod_of(&lab, "shop").await?;
    assert!(moved.is("Ready") && moved.text("/spec/nodeName") == new_node.name());
    // The budget allows no eviction of the only Ready pod, so the drain can have ended only by the restart.
    let spec = &lab.cluster.get(WORKLOADS, "shop").await?["spec"];
    assert!(spec["template"]["metadata"]["annotations"]["drover/restarted-for"].is_string());
    assert_eq!(spec["replicas"], 1);
    lab.finish()
}

#[tokio::test]
async fn critical_pods_go_last_and_the_instance_outlasts_its_traffic_and_its_volumes() -> Result<()> {
    const ATTACHMENTS: Kind = Kind("/apis/storage.k8s.io/v1/volumeattachments");
    let lab = Lab::builder().scheduler().start().await?;
    let _drover = lab.drover().start().await?;
    lab.create(&Pool::new("web", 1)).await?;
    let machine = lab.settled("web").await?.remove(0);
    let node = machine.text("/status/nodeRef/name");
    lab.cluster.kubectl("create service nodeport shop --tcp=80 --namespace=default").await?;
    run_workload(&lab, "shop", 1, 1).await?;
    let spec = json!({
        "nodeName": node, "priorityClassName": "system-cluster-critical",
        "containers": [{"name": "dns", "image": "registry.invalid/dns:1"}],
        "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}],
    });
    let critical = lab.cluster.create(PODS, &json!({"metadata": {"name": "dns"}, "spec": spec})).await?;
    let spec = json!({"attacher": "ebs.csi.aws.com", "nodeName": node, "source": {"persistentVolumeName": "data"}});
    lab.cluster.create(ATTACHMENTS, &json!({"metadata": {"name": "data"}, "spec": spec})).await?;

    lab.scale("web", 0).await?;
    lab.explains("web", &["cannot evict pod default/shop"]).await?;
    stays(&lab, &critical).await?;
    lab.cluster.patch(BUDGETS, "shop", json!({"spec": {"minAvailable": 0}})).await?;
    lab.explains("web", &["leaving the load balancers"]).await?;
    assert!(lab.cluster.get(PODS, "dns").await.is_err());
    lab.explains("web", &["waiting for volumes"]).await?;
    assert!(lab.aws.instance(machine.instance_id())?.is_live());
    lab.cluster.delete(ATTACHMENTS, "data").await?;
    lab.settled("web").await?;
    lab.finish()
}

#[tokio::test]
async fn no_pod_or_volume_is_overlooked_when_a_node_goes() -> Result<()> {
    let lab = Lab::builder().scheduler().start().await?;
    let _drover = lab.drover().start().await?;
    let timeout = json!({"metadata": {"annotations": {"drover/drain-timeout": "10m"}}});
    lab.create(&Pool::new("web", 1).with(timeout)).await?;
    let machine = lab.settled("web").await?.remove(0);
    let node = machine.text("/status/nodeRef/name");
    run_workload(&lab, "shop", 1, 1).await?;
    run_workload(&lab, "sticky", 1, 0).await?;
    let comes_back = json!({"nodeSelector": {"kubernetes.io/hostname": node}, "tolerations": [{"operator": "Exists"}]});
    lab.cluster.patch(WORKLOADS, "sticky", json!({"spec": {"template": {"spec": comes_back}}})).await?;
    lab.cluster.kubectl("rollout status deployment/sticky --namespace=default --timeout=120s").await?;
    let blocked = pod_of(&lab, "shop").await?;
    let hook = "pre-terminate.hook.drover/test";
    annotate(&lab, MACHINES, machine.name(), hook, "").await?;

    lab.cluster.delete(MACHINES, machine.name()).await?;
    lab.explains("web", &[blocked.name(), "the drain times out at"]).await?;
    lab.cluster.delete(BUDGETS, "shop").await?;
    lab.explains("web", &["HookPending"]).await?;

    let spec = json!({"nodeName": node, "containers": [{"name": "app", "image": "registry.invalid/app:1"}]});
    lab.cluster.create(PODS, &json!({"metadata": {"name": "late"}, "spec": spec})).await?;
    annotate(&lab, MACHINES, machine.name(), hook, Value::Null).await?;
    let machine = lab.settled("web").await?.remove(0);
    assert!(lab.cluster.drover_writes()?.iter().any(|call| call.uri.contains("/pods/late/eviction")));
    let events = lab.cluster.list(EVENTS, "").await?;
    assert!(
        events.iter().any(|it| it["reason"] == "PodsLeftOnNode" && it.text("/message").contains("default/sticky-"))
    );

    let node = machine.text("/status/nodeRef/name");
    let attach = async |volumes: Value| {
        let patch = json!({"status": {"volumesAttached": volumes}});
        lab.cluster.kubectl(&format!("patch node {node} --subresource=status --type=merge --patch={patch}")).await
    };
    attach(json!([{"name": "kubernetes.io/csi/ebs.csi.aws.com^vol-1", "devicePath": ""}])).await?;
    lab.aws.end_instance(machine.instance_id(), State::Terminated, "Server.InternalError").await?;
    lab.until("the dead Node is out of service", async || {
        let node = lab.cluster.get(NODES, node).await?;
        ensure!(node.items("/spec/taints").iter().any(|taint| taint["key"] == "node.kubernetes.io/out-of-service"));
        Ok(())
    })
    .await?;
    attach(Value::Null).await?;
    lab.settled("web").await?;
    lab.finish()
}
