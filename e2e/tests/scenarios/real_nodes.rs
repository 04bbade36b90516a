//! The userdata that drover sends, booted by real systemd, cloud-init, containerd and kubelets.

use std::time::Duration;

use anyhow::{Result, ensure};
use drover_e2e::Lab;
use drover_e2e::bounds::Bounds;
use drover_e2e::cluster::{CSRS, DEPLOYMENTS, Object, PODS};
use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube_runtime::{reflector, watcher};
use serde_json::json;

use crate::common::{NEW, OLD, WORKLOADS, annotate, names, run_workload, workload_is_whole};
use crate::health_gate::has_stepped_back;

/// Several boots in a row, on a host that is busy with other labs.
pub const BOOT_PATIENCE: Duration = Duration::from_secs(480);

#[tokio::test]
#[ignore = "needs root and hack/node-image"]
async fn a_kubelet_upgrade_replaces_every_node_and_keeps_the_budget() -> Result<()> {
    let lab = Lab::builder().real_nodes().scheduler().start().await?;
    let _drover = lab.drover().start().await?;
    let bounds = Bounds::watch(&lab, "web");
    let commands =
        json!({"preJoinCommands": ["echo before >>/root/order"], "postJoinCommands": ["echo after >>/root/order"]});
    let pool = lab.real_pool("web", 3).kubelet(OLD).provider_spec(json!({"operatingSystemSpec": commands}));
    lab.create(&pool).await?;
    lab.until_within("three nodes have booted", BOOT_PATIENCE, async || lab.complete("web").await).await?;
    let old = lab.settled("web").await?;
    run_workload(&lab, "shop", 3, 2).await?;
    the_bootstrap_is_safe_to_run_again(&lab, old[0].instance_id()).await?;

    let upgrade = async {
        lab.set_kubelet("web", NEW).await?;
        lab.until_within("every node is replaced", BOOT_PATIENCE, async || lab.complete("web").await).await?;
        workload_is_whole(&lab, "shop", 3).await?;
        lab.settled("web").await
    };
    let new = tokio::select! {
        new = upgrade => new?,
        Err(breach) = keep_watch_on_budget(&lab, 2) => return Err(breach),
    };
    assert!(names(&new).is_disjoint(&names(&old)));
    bounds.take().within(4, 3)?;

    let pods = lab.cluster.list(PODS, "app=shop").await?;
    assert_eq!(pods.len(), 3, "an instance was terminated before its kubelet had removed the evicted pod");
    for pod in pods {
        let logs = async || lab.cluster.kubectl(&format!("logs --namespace=default {}", pod.name())).await;
        assert_eq!(lab.until("kubectl logs works", logs).await?, "shop is serving\n");
    }
    let requests = lab.cluster.list(CSRS, "").await?;
    let serving = requests.iter().filter(|csr| csr["spec"]["signerName"] == "kubernetes.io/kubelet-serving");
    let approvals = lab.cluster.drover_writes()?;
    let by_drover = |name: &str| approvals.iter().any(|call| call.uri.contains(&format!("{name}/approval")));
    assert!(serving.filter(|csr| csr.is("Approved") && by_drover(csr.name())).count() >= 6);

    lab.cluster.kubectl("delete pdb/shop deployment/shop --namespace=default").await?;
    lab.delete_everything().await?;
    lab.finish()
}

/// Follows every change to a pod, and returns only if fewer than `least` are ready on live instances.
async fn keep_watch_on_budget(lab: &Lab, least: usize) -> Result<()> {
    let (pods, writer) = reflector::store();
    let api = Api::<Pod>::namespaced(lab.cluster.client.clone(), "default");
    let mut events = reflector(writer, watcher(api, watcher::Config::default())).boxed();
    while let Some(event) = events.try_next().await? {
        if matches!(event, watcher::Event::Init | watcher::Event::InitApply(_)) {
            continue;
        }
        let instances = lab.instances("web");
        let pods = pods.state().into_iter().map(serde_json::to_value).collect::<Result<Vec<_>, _>>()?;
        let serving = pods.iter().filter(|pod| {
            let alive = instances.iter().any(|instance| instance.private_dns_name == pod.text("/spec/nodeName"));
            alive && pod.is("Ready") && !pod.is_deleting()
        });
        ensure!(serving.count() >= least, "the workload fell below its budget: {pods:?}");
    }
    anyhow::bail!("the watch ended")
}

async fn the_bootstrap_is_safe_to_run_again(lab: &Lab, instance: &str) -> Result<()> {
    let node = async |script| lab.real_nodes().run(instance, script).await;
    lab.until("the bootstrap has finished", async || node("test -e /var/lib/drover/readiness").await).await?;
    let state = "systemctl show --value --property=MainPID kubelet containerd; cat /root/order";
    let before = node(state).await?;
    assert!(before.ends_with("before\nafter\n"), "{before}");

    let again = node("bash /opt/drover/bin/drover-node bootstrap").await?;
    assert!(again.contains("drover: done"), "{again}");
    assert_eq!(node(state).await?, before, "a second run restarted a service or repeated a command");

    // Without its record of finished stages the bootstrap repeats them all, and the node must survive that too.
    let from_scratch = node("rm -r /var/lib/drover /run/drover; bash /opt/drover/bin/drover-node bootstrap").await?;
    assert!(from_scratch.contains("stage kubelet") && from_scratch.contains("drover: done"), "{from_scratch}");
    workload_is_whole(lab, "shop", 3).await?;
    lab.settled("web").await.map(drop)
}

#[tokio::test]
#[ignore = "needs root and hack/node-image"]
async fn a_template_that_breaks_the_application_is_stepped_back_and_a_single_replica_stays_ready() -> Result<()> {
    let lab = Lab::builder().real_nodes().scheduler().start().await?;
    let _drover = lab.drover().start().await?;
    let template = |command: &str| json!({"operatingSystemSpec": {"preJoinCommands": [command]}});
    let policy = json!({"drover/health-gate": "30s", "drover/surge-workloads": "true"});
    let pool = lab.real_pool("web", 1).kubelet(OLD).with(json!({"metadata": {"annotations": policy}}));
    lab.create(&pool.provider_spec(template("mkdir /srv/shop"))).await?;
    lab.until_within("the node has booted", BOOT_PATIENCE, async || lab.complete("web").await).await?;
    let old = names(&lab.settled("web").await?);
    run_workload(&lab, "shop", 1, 1).await?;
    let volume = json!({"name": "data", "hostPath": {"path": "/srv/shop", "type": "Directory"}});
    let mut pod = lab.cluster.get(WORKLOADS, "shop").await?["spec"]["template"]["spec"].take();
    (pod["volumes"], pod["containers"][0]["volumeMounts"]) =
        (json!([volume]), json!([{"name": "data", "mountPath": "/data"}]));
    lab.cluster.patch(WORKLOADS, "shop", json!({"spec": {"template": {"spec": pod}}})).await?;
    lab.cluster.kubectl("rollout status deployment/shop --namespace=default --timeout=120s").await?;

    let rollouts = async {
        let roll_to = async |kubelet: &str, command: &str| {
            let spec = json!({"versions": {"kubelet": kubelet}, "providerSpec": {"value": template(command)}});
            lab.edit("web", json!({"template": {"spec": spec}})).await
        };
        roll_to(NEW, "true").await?;
        lab.until_within("the rollout has stepped back", BOOT_PATIENCE, async || {
            has_stepped_back(&lab, "web", &old).await
        })
        .await?;
        lab.explains("web", &["WorkloadUnhealthy", "Deployment default/shop"]).await?;
        lab.cluster.kubectl("rollout status deployment/shop --namespace=default --timeout=120s").await?;

        // A real pod may take longer than that to start on a busy host.
        annotate(&lab, DEPLOYMENTS, "web", "drover/health-gate", "5m").await?;
        roll_to(NEW, "mkdir /srv/shop").await?;
        lab.until_within("the node is replaced", BOOT_PATIENCE, async || lab.complete("web").await).await?;
        lab.settled("web").await
    };
    tokio::select! {
        new = rollouts => assert!(names(&new?).is_disjoint(&old)),
        Err(breach) = keep_watch_on_budget(&lab, 1) => return Err(breach),
    }
    lab.finish()
}
