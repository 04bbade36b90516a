//! Mistakes that must terminate nothing, and `drover restore`, which recovers from them.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use drover_e2e::cluster::{DEPLOYMENTS, Kind, MACHINES, NODES, Object, SETS};
use drover_e2e::pool::Pool;
use drover_e2e::wait::throughout;
use drover_e2e::{Lab, tools};
use serde_json::json;

use crate::common::{A_WHILE, NEW, annotate, names};

const CRDS: &str = "machinedeployments.cluster.k8s.io machinesets.cluster.k8s.io machines.cluster.k8s.io";
const INSTALL: &str = "drover install --image drover:1 --no-wait";

fn protected(pool: Pool) -> Pool {
    pool.with(json!({"metadata": {"annotations": {"drover/protect": "true"}}}))
}

/// The instances that are running, how many there have ever been, and the Nodes that take pods.
#[derive(Debug, PartialEq)]
struct Fleet(BTreeSet<String>, usize, BTreeSet<String>);

async fn fleet(lab: &Lab) -> Result<Fleet> {
    let (instances, mut nodes) = (lab.aws.instances(), lab.cluster.list(NODES, "").await?);
    nodes.retain(|node| node["spec"]["unschedulable"] != true);
    Ok(Fleet(
        instances.iter().filter(|it| it.is_live()).map(|it| it.id.clone()).collect(),
        instances.len(),
        names(&nodes),
    ))
}

async fn stays(lab: &Lab, before: &Fleet) -> Result<()> {
    throughout("the fleet is as it was", A_WHILE, async || {
        let now = fleet(lab).await?;
        ensure!(now == *before, "{now:?} is not {before:?}");
        Ok(())
    })
    .await
}

#[tokio::test]
async fn deleting_the_crds_terminates_nothing_and_the_manifests_bring_the_pools_back() -> Result<()> {
    let lab = Lab::start().await?;
    let (shell, drover) = (lab.shell()?, lab.drover().start().await?);
    lab.cluster.apply(include_str!("../../../manifests/protect.yaml")).await?;
    let pools = [protected(Pool::new("web", 3)), Pool::new("web-batch", 1), Pool::new("spare", 1)];
    for pool in &pools {
        lab.create(pool).await?;
    }
    lab.write("pools.json", json!(pools.iter().map(Pool::deployment).collect::<Vec<_>>()).to_string())?;
    let machines = names(&lab.settled("web").await?);
    lab.settled("web-batch").await?;

    // An abandoned instance has the tags of its pool, and another cluster's can have the same pool's name.
    let abandoned = lab.settled("spare").await?.remove(0);
    annotate(&lab, MACHINES, abandoned.name(), "drover/abandon-instance", "true").await?;
    lab.cluster.kubectl(&format!("delete machine {}", abandoned.name())).await?;
    let foreign = lab.until("spare has a new node", async || {
        let machines = lab.machines("spare").await?;
        ensure!(machines.len() == 1 && machines[0].is("Ready"), "{machines:?}");
        Ok(machines[0].clone())
    });
    let foreign = foreign.await?;
    let before = fleet(&lab).await?;

    shell.expect(&format!("kubectl delete crd {CRDS}"), 0, &[]).await?;
    stays(&lab, &before).await?;
    lab.until("/healthz says what is missing", async || {
        let failure = drover.probe("/healthz").await.err().map(|error| error.to_string()).unwrap_or_default();
        ensure!(failure.contains("503") && failure.contains("install the CRDs"), "{failure}");
        Ok(())
    })
    .await?;
    shell.expect("drover restore -f pools.json --yes", 1, &["run `drover install` first"]).await?;
    drover.stop().await?;

    let retag =
        [("ResourceId.1", foreign.instance_id()), ("Tag.1.Key", "drover/cluster-uid"), ("Tag.1.Value", "other")];
    lab.aws.ec2("CreateTags", &retag).await?;
    lab.cluster.delete(NODES, foreign.text("/status/nodeRef/name")).await?;
    let before = fleet(&lab).await?;
    shell.expect(INSTALL, 0, &["created"]).await?;
    let _drover = lab.drover().start().await?;
    shell.expect("drover restore -f pools.json", 1, &["create Machine kube-system/web-", "nobody answered"]).await?;
    assert!(lab.cluster.list(DEPLOYMENTS, "").await?.is_empty());
    lab.write(
        "pools.json",
        json!([pools[0].deployment(), pools[1].deployment(), Pool::new("spare", 0).deployment()]).to_string(),
    )?;
    let said = ["were abandoned", abandoned.instance_id(), "Restored."];
    let restored = shell.on_terminal("drover restore -f pools.json", "y", 0, &said).await?;
    assert!(!restored.stdout.contains(foreign.instance_id()), "{restored:?}");
    assert_eq!(names(&lab.settled("web").await?), machines);
    lab.settled("web-batch").await?;
    assert!(lab.machines("spare").await?.is_empty());
    shell.expect("drover restore -f pools.json --yes", 0, &["nothing to restore"]).await?;
    stays(&lab, &before).await?;

    lab.set_kubelet("web", NEW).await?;
    assert!(names(&lab.settled("web").await?).is_disjoint(&machines), "the restored pool rolls as any other");
    lab.finish()
}

#[tokio::test]
async fn a_backup_restores_the_pools_after_drover_was_removed_with_its_crds() -> Result<()> {
    let lab = Lab::start().await?;
    let (shell, drover) = (lab.shell()?, lab.drover().start().await?);
    lab.create(&Pool::new("web", 2)).await?;
    lab.cluster.create(MACHINES, &Pool::new("lone", 1).lone_machine()).await?;
    lab.settled("web").await?;
    lab.until("the lone Machine runs", async || lab.running("lone", 1).await).await?;
    shell
        .expect("kubectl get md,ms,ma -o yaml > backup.yaml; kubectl get md,ms,ma -o json > backup.json", 0, &[])
        .await?;
    lab.scale("web", 3).await?;
    let machines = names(&lab.settled("web").await?);
    let before = fleet(&lab).await?;
    drover.stop().await?;

    let base = tools::checkout().join("manifests");
    shell.expect(&format!("kubectl delete -k {} --ignore-not-found --wait=false", base.display()), 0, &[]).await?;
    shell.expect(INSTALL, 0, &["Every instance and Node stays", "drover restore"]).await?;
    shell.expect("drover restore -f backup.json --dry-run", 0, &["gets 3 replicas instead of 2", "dry run"]).await?;
    shell.expect("drover restore -f backup.yaml --yes", 0, &["Restored."]).await?;
    lab.renew_drover_token().await?;
    let drover = lab.drover().start().await?;
    assert_eq!(names(&lab.settled("web").await?), machines);
    lab.until("the lone Machine runs", async || lab.running("lone", 1).await).await?;
    stays(&lab, &before).await?;

    // This time drover comes back while the deletion is still waiting for its finalizers.
    drover.stop().await?;
    shell.expect(&format!("kubectl delete crd {CRDS} --wait=false"), 0, &[]).await?;
    let drover = lab.drover().start().await?;
    shell.expect(&format!("kubectl delete crd {CRDS} --ignore-not-found"), 0, &[]).await?;
    stays(&lab, &before).await?;
    drover.stop().await?;
    lab.finish()
}

#[tokio::test]
async fn neither_an_applied_backup_nor_a_missing_permission_terminates_a_node() -> Result<()> {
    const ROLES: Kind = Kind("/apis/rbac.authorization.k8s.io/v1/clusterroles");
    let lab = Lab::start().await?;
    let (shell, drover) = (lab.shell()?, lab.drover().start().await?);
    lab.create(&Pool::new("web", 2)).await?;
    let machines = lab.settled("web").await?;
    lab.until("the instances are tagged", async || {
        ensure!(lab.aws.instances().iter().all(|instance| instance.tag("Machine-UID").is_some()));
        Ok(())
    })
    .await?;
    let before = fleet(&lab).await?;
    drover.stop().await?;

    // With no controller, the status still says Complete after each of these edits.
    let status = "drover rollout status web --watch=false";
    shell.expect(status, 0, &["is complete"]).await?;
    annotate(&lab, DEPLOYMENTS, "web", "drover/max-age", "30d").await?;
    shell.expect(status, 1, &["has not seen"]).await?;
    annotate(&lab, DEPLOYMENTS, "web", "drover/max-age", json!(null)).await?;
    annotate(&lab, MACHINES, machines[0].name(), "drover/replace", "true").await?;
    shell.expect(status, 1, &[machines[0].name(), "has yet to be replaced"]).await?;
    annotate(&lab, MACHINES, machines[0].name(), "drover/replace", json!(null)).await?;

    let lose = r#"kubectl get md,ms,ma -o yaml > backup.yaml
        kubectl get md,ms,ma -o name | xargs kubectl patch --type=merge -p '{"metadata":{"finalizers":null}}'
        kubectl delete ma,ms,md --all --ignore-not-found"#;
    shell.expect(&format!("{lose}; kubectl apply -f backup.yaml"), 0, &[]).await?;
    shell.expect("drover restore -f backup.yaml --yes", 1, &["has no MachineSet"]).await?;
    let _drover = lab.drover().start().await?;
    lab.explains("web", &["AppliedFromBackup", "drover restore"]).await?;
    lab.until("the garbage collector is done", async || {
        ensure!(lab.cluster.list(SETS, "").await?.is_empty() && lab.cluster.list(MACHINES, "").await?.is_empty());
        Ok(())
    })
    .await?;
    assert_eq!(fleet(&lab).await?, before);
    shell.expect("drover restore -f backup.yaml --yes", 0, &["Restored."]).await?;
    assert_eq!(names(&lab.settled("web").await?), names(&machines));
    assert_eq!(fleet(&lab).await?, before);

    let mut rules = lab.cluster.get(ROLES, "drover").await?.items("/rules").to_vec();
    rules.retain(|rule| rule.text("/resources/0") != "customresourcedefinitions");
    lab.cluster.patch(ROLES, "drover", json!({"rules": rules})).await?;
    lab.scale("web", 0).await?;
    lab.explains("web", &["cannot get resource", "customresourcedefinitions", "drover install"]).await?;
    assert_eq!(fleet(&lab).await?.0, before.0);
    lab.finish_refused(&["customresourcedefinitions"])
}

#[tokio::test]
async fn after_an_old_snapshot_a_restore_swaps_the_ended_instances_for_the_running_ones() -> Result<()> {
    let lab = Lab::start().await?;
    let (shell, drover) = (lab.shell()?, lab.drover().start().await?);
    let pool = Pool::new("web", 2);
    lab.create(&pool).await?;
    let mut stale = lab.settled("web").await?.remove(0);
    lab.cluster.kubectl(&format!("delete machine {}", stale.name())).await?;
    let newer =
        lab.settled("web").await?.into_iter().max_by_key(|it| it.text("/status/instance/launchedAt").to_owned());
    let newer = newer.expect("a Machine");
    drover.stop().await?;

    // The snapshot has the Machine that has gone since, and lacks the one that replaced it.
    stale["metadata"]["resourceVersion"].take();
    lab.cluster.create(MACHINES, &stale).await?;
    lab.cluster.patch(MACHINES, newer.name(), json!({"metadata": {"finalizers": null}})).await?;
    lab.cluster.delete(MACHINES, newer.name()).await?;
    let before = fleet(&lab).await?;

    lab.write("web.json", pool.deployment().to_string())?;
    shell.expect("drover restore -f web.json --yes", 0, &["whose instance has ended", newer.instance_id()]).await?;
    let _drover = lab.drover().start().await?;
    lab.settled("web").await?;
    assert!(lab.cluster.get(DEPLOYMENTS, "web").await?["metadata"]["annotations"]["drover/restoring"].is_null());
    stays(&lab, &before).await?;
    lab.finish()
}

#[tokio::test]
async fn deleting_a_namespace_keeps_the_protected_nodes_and_ends_the_others_without_their_secret() -> Result<()> {
    let lab = Lab::start().await?;
    let (shell, _drover) = (lab.shell()?, lab.drover().start().await?);
    lab.cluster.apply(include_str!("../../../manifests/protect.yaml")).await?;
    let key = |name| json!({"secretKeyRef": {"name": "keys", "key": name}});
    let in_team = |pool: Pool| {
        pool.with(json!({"metadata": {"namespace": "team"}}))
            .aws(json!({"accessKeyId": key("id"), "secretAccessKey": key("secret")}))
    };
    let pools = [protected(Pool::new("kept", 1)), protected(Pool::new("unwanted", 1)), Pool::new("plain", 1)]
        .map(|pool| in_team(pool).deployment());
    lab.write("pools.json", json!({"apiVersion": "v1", "kind": "List", "items": pools}).to_string())?;
    lab.write("kept.json", pools[0].to_string())?;
    let create_namespace = "kubectl create namespace team
        kubectl -n team create secret generic keys --from-literal=id=team --from-literal=secret=not-a-secret";
    let wait = "kubectl -n team wait md --all --for=condition=Ready --timeout=100s";
    shell.expect(&format!("{create_namespace}; kubectl apply -f pools.json; {wait}"), 0, &[]).await?;

    shell.expect("kubectl delete namespace team --wait=false", 0, &[]).await?;
    lab.until("only the protected pool's Machines are left, and say why", async || {
        let reasons =
            "kubectl -n team get ma -o jsonpath='{.items[*].status.conditions[?(@.type==\"Stalled\")].reason}'";
        let ran = shell.run(reasons).await?;
        ensure!(ran.stdout == "NamespaceDeleted NamespaceDeleted", "{ran:?}");
        Ok(())
    })
    .await?;
    let before = fleet(&lab).await?;
    assert_eq!((lab.instances("kept").len(), lab.instances("plain").len(), before.2.len()), (1, 0, 2));
    stays(&lab, &before).await?;

    // The steps of docs/runbooks.md keep one pool's node, and end the other's.
    let kept = lab.instances("kept").remove(0).id;
    let let_go = r#"kubectl -n team get ma -l pool=kept -o name |
            xargs kubectl -n team patch --type=merge -p '{"metadata":{"finalizers":null}}'
        kubectl -n team annotate ma -l pool=unwanted drover/protect=false
        kubectl -n team annotate md --all drover/protect-
        kubectl wait --for=delete namespace/team --timeout=110s"#;
    shell.expect(let_go, 0, &[]).await?;
    shell.expect(&format!("{create_namespace}; drover restore -f kept.json --yes; {wait}"), 0, &[&kept]).await?;
    assert_eq!((fleet(&lab).await?.0, lab.aws.instances().len()), ([kept].into(), 3));
    // The namespace refuses new objects, which is no fault of the RBAC.
    lab.finish_refused(&["events", "machines", "machinesets"])
}
