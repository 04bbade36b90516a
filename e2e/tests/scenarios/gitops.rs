//! What Helm, `kubectl wait` and Argo CD make of a pool's health.

use anyhow::{Result, ensure};
use drover_e2e::cluster::{DEPLOYMENTS, MACHINES, Object};
use drover_e2e::pool::Pool;
use drover_e2e::shell::Shell;
use drover_e2e::{Lab, tools};
use serde_json::{Value, json};

use crate::common::{NEW, observed};
use crate::install::CRDS;

fn lua_literal(value: &Value) -> String {
    let table = |entries: Vec<String>| format!("{{{}}}", entries.join(","));
    match value {
        Value::Object(fields) => {
            table(fields.iter().map(|(key, it)| format!("[{}]={}", json!(key), lua_literal(it))).collect())
        }
        Value::Array(items) => table(items.iter().map(lua_literal).collect()),
        Value::Null => "nil".to_owned(),
        scalar => scalar.to_string(),
    }
}

/// Runs the shipped health check for the object in a real Lua, as Argo CD would.
async fn argo_health(lab: &Lab, shell: &Shell<'_>, object: &Value) -> Result<String> {
    let patch: Value = serde_saphyr::from_str(include_str!("../../../manifests/argocd-health.yaml"))?;
    let check = patch["data"].text(&format!("/resource.customizations.health.cluster.k8s.io_{}", object.text("/kind")));
    lab.write("health.lua", format!("obj = {}\nio.write((function()\n{check}\nend)().status)", lua_literal(object)))?;
    let lua = tools::cached("validators/lua/usr/bin/lua5.1", "hack/validators")?;
    Ok(shell.expect(&format!("{} health.lua", lua.display()), 0, &[]).await?.stdout)
}

#[tokio::test]
async fn gitops_tools_wait_for_a_pool_and_fail_on_a_stalled_one() -> Result<()> {
    let lab = Lab::start().await?;
    let shell = lab.shell()?;
    let helm = tools::cached("validators/helm", "hack/validators")?;
    shell.expect("mkdir -p chart/templates", 0, &[]).await?;
    lab.write("chart/Chart.yaml", "apiVersion: v2\nname: pools\nversion: 1.0.0\n")?;
    let upgrade = async |pool: &Pool, timeout: &str, status: i32| {
        lab.write("chart/templates/pool.yaml", pool.deployment().to_string())?;
        let apply = format!("HOME=$PWD {} upgrade --install pools ./chart", helm.display());
        shell.expect(&apply, 0, &[]).await?;
        // Helm's wait may begin with the API server's cached copy, so that must have the edit first.
        let edited = lab.cluster.get(DEPLOYMENTS, "web").await?;
        let version = edited.text("/metadata/resourceVersion");
        let query = format!("resourceVersion={version}&resourceVersionMatch=NotOlderThan");
        lab.cluster.kubectl(&format!("get --raw {}?{query}", DEPLOYMENTS.0)).await?;
        shell.expect(&format!("{apply} --wait --timeout {timeout}"), status, &[]).await.map(drop)
    };
    let health = async |kind, name: &str| argo_health(&lab, &shell, &lab.cluster.get(kind, name).await?).await;

    // Nothing is healthy before drover has seen it.
    let pool = Pool::new("web", 2);
    upgrade(&pool, "3s", 1).await?;
    let unseen = lab.cluster.create(MACHINES, &Pool::new("lone", 1).lone_machine()).await?;
    assert_eq!(unseen.condition("Ready")?["status"], "Unknown");
    assert_eq!([health(DEPLOYMENTS, "web").await?, health(MACHINES, "lone").await?], ["Progressing"; 2]);

    let _drover = lab.drover().start().await?;
    upgrade(&pool, "100s", 0).await?;
    lab.running("web", 2).await?;
    shell.expect("kubectl wait md,ms,ma --all --for=condition=Ready --timeout=100s", 0, &[]).await?;
    shell.expect("kubectl wait md,ms,ma --all --for=condition=Reconciling=False --timeout=0", 0, &[]).await?;
    assert_eq!([health(DEPLOYMENTS, "web").await?, health(MACHINES, "lone").await?], ["Healthy"; 2]);

    let pool = pool.kubelet(NEW);
    upgrade(&pool, "100s", 0).await?;
    let machines = lab.running("web", 2).await?;
    ensure!(machines.iter().all(|it| it["spec"]["versions"]["kubelet"] == NEW), "Helm did not wait for the rollout");

    upgrade(&pool.clone().aws(json!({"instanceTyp": "t3.large"})), "5s", 1).await?;
    shell.expect("kubectl wait md/web --for=condition=Stalled --timeout=100s", 0, &[]).await?;
    let stalled = lab.cluster.get(DEPLOYMENTS, "web").await?;
    assert!(
        stalled.condition("Stalled")?["reason"] == "InvalidSpec" && !stalled.is("Ready") && stalled.is("Available")
    );
    assert_eq!(health(DEPLOYMENTS, "web").await?, "Degraded");

    upgrade(&pool.spec(json!({"paused": true})), "100s", 0).await?;
    assert_eq!(argo_health(&lab, &shell, &observed(&lab, "web").await?).await?, "Suspended");

    for crd in lab.cluster.list(CRDS, "").await? {
        let annotations = &crd["metadata"]["annotations"];
        assert_eq!(annotations["helm.sh/resource-policy"], "keep");
        assert_eq!(annotations["kustomize.toolkit.fluxcd.io/prune"], "disabled");
        assert_eq!(annotations["argocd.argoproj.io/sync-options"], "Prune=false,Delete=false");
    }
    lab.finish()
}
