//! Input that must not crash or stall drover. The simulation has the slow and failing calls.

use anyhow::{Result, ensure};
use drover_e2e::Lab;
use drover_e2e::cluster::NODES;
use drover_e2e::pool::Pool;
use serde_json::json;

/// Templates that the engine's own count of steps does not stop: two overflow the stack, and one compares for ever.
const HOSTILE_TEMPLATES: [&str; 3] = [
    "{% set n = namespace() %}{% set n.x = n %}{{ n }}",
    "{% set n = namespace(x=[]) %}{% for _ in range(20000) %}{% set n.x = [n.x] %}{% endfor %}{{ n.x }}",
    "{% set n = namespace(x=1, y=1) %}{% for _ in range(60) %}{% set n.x = [n.x, n.x] %}{% set n.y = [n.y, n.y] %}\
     {% endfor %}{{ n.x == n.y }}",
];

#[tokio::test]
async fn odd_objects_and_hostile_templates_stop_no_other_pool() -> Result<()> {
    let lab = Lab::start().await?;
    let shell = lab.shell()?;
    let nested = (0..130).fold(json!([]), |inner, _| json!([inner]));
    lab.cluster.apply(&Pool::new("nested", 1).provider_spec(json!({"deep": nested})).deployment().to_string()).await?;
    let condition = json!({"type": "Ready", "status": "True", "lastTransitionTime": "9999-12-31T23:59:59Z"});
    lab.cluster.create(NODES, &json!({"metadata": {"name": "odd"}, "status": {"conditions": [condition]}})).await?;
    let with_template = |name: &str, template: &str| {
        Pool::new(name, 1).provider_spec(json!({"operatingSystemSpec": {"userdataTemplate": template}}))
    };
    for (index, template) in HOSTILE_TEMPLATES.into_iter().enumerate() {
        let pool = with_template(&format!("hostile-{index}"), template);
        lab.write("pool.json", pool.deployment().to_string())?;
        shell.expect("drover validate -f pool.json", 1, &["userdataTemplate", "simplify it"]).await?;
        lab.create(&pool).await?;
    }

    let drover = lab.drover().start().await?;
    lab.create(&with_template("web", "{{ defaultUserdata }}")).await?;
    lab.settled("web").await?;
    for index in 0..HOSTILE_TEMPLATES.len() {
        lab.explains(&format!("hostile-{index}"), &["InvalidSpec", "userdataTemplate", "simplify it"]).await?;
    }
    shell.expect("drover status", 0, &["nested", "providerSpec.value.deep[0]", "cannot be decoded"]).await?;
    ensure!(drover.log().lines().any(|line| line.contains("cannot decode") && line.contains("kube-system/nested")));
    assert_eq!(lab.aws.instances().len(), 1);
    drover.probe("/healthz").await?;

    shell.expect("truncate -s 100M large.yaml; drover validate -f large.yaml", 1, &["larger than 64 MiB"]).await?;
    shell.expect("drover restore -f - < /dev/zero", 1, &["standard input is larger than 64 MiB"]).await?;
    lab.finish()
}

#[tokio::test]
async fn watch_namespace_keeps_other_namespaces_out_and_survives_the_loss_of_one() -> Result<()> {
    let lab = Lab::start().await?;
    let shell = lab.shell()?;
    let install = "drover install --image drover:1 --no-wait -- --watch-namespace=team,spare";
    shell.expect(install, 1, &["namespace spare does not exist"]).await?;
    shell.expect("for name in team spare; do kubectl create namespace $name; done", 0, &[]).await?;
    shell.expect(install, 0, &["deleted      ClusterRoleBinding drover:pools"]).await?;
    let may = |what: &str| format!("kubectl auth can-i --as system:serviceaccount:kube-system:drover {what}");
    for (what, status) in [("get secrets -n team", 0), ("get secrets -n default", 1), ("list machines -n default", 1)] {
        lab.until("the RBAC matches", async || shell.expect(&may(what), status, &[]).await).await?;
    }

    let drover = lab.drover().flag("--watch-namespace=team,spare").start().await?;
    let create = async |namespace: &str, pool: Pool| {
        lab.cluster.apply(&pool.with(json!({"metadata": {"namespace": namespace}})).deployment().to_string()).await
    };
    shell.expect("kubectl create secret generic admin --from-literal=type=t3.medium", 0, &[]).await?;
    let reference = json!({"secretKeyRef": {"namespace": "kube-system", "name": "admin", "key": "type"}});
    create("default", Pool::new("outside", 1)).await?;
    create("team", Pool::new("curious", 1).aws(json!({"instanceType": reference}))).await?;
    create("team", Pool::new("web", 1)).await?;
    shell.expect("drover rollout status web -n team", 0, &["is complete"]).await?;
    let refusal =
        async || shell.expect("drover status curious -n team", 0, &["not in drover's --watch-namespace"]).await;
    lab.until("the reference is refused", refusal).await?;
    assert_eq!((lab.instances("outside").len(), lab.instances("curious").len()), (0, 0));
    shell
        .expect("drover doctor", 1, &["does not watch namespace default", "not in drover's --watch-namespace"])
        .await?;
    let limit = |namespaces: &str| format!("drover install --no-wait -- --watch-namespace={namespaces}");
    shell.expect(&limit("team"), 1, &["leaves default/outside without a controller"]).await?;
    shell.expect(&limit("team,default"), 1, &["which team/curious refers to"]).await?;

    create("spare", Pool::new("other", 0)).await?;
    shell.expect("kubectl delete rolebinding drover:pools -n team", 0, &[]).await?;
    lab.until("drover leaves that namespace alone", async || {
        anyhow::ensure!(drover.log().contains("may not read this namespace"));
        drover.probe("/readyz").await
    })
    .await?;
    shell
        .expect("kubectl scale md/other -n spare --replicas=1; drover rollout status other -n spare", 0, &["1 of 1"])
        .await?;
    // The search for orphans would report the other namespace's instance in its second pass.
    drover_e2e::wait::throughout(
        "the unreadable pool's instance is no orphan",
        std::time::Duration::from_secs(35),
        async || {
            anyhow::ensure!(drover.metric("drover_orphaned_instances", "").await? == 0.0);
            drover.probe("/healthz").await.map(drop)
        },
    )
    .await?;

    shell.expect("drover install --no-wait -- --watch-namespace=", 0, &["deleted      RoleBinding spare/"]).await?;
    lab.until("the RBAC is wide again", async || shell.expect(&may("get secrets -n default"), 0, &[]).await).await?;

    // An interrupted uninstall leaves bindings that no Deployment names any more. The budget is the admin's own.
    let leftovers = "kubectl create rolebinding drover:pools -n spare --clusterrole=drover:pools --user=someone
        kubectl create poddisruptionbudget drover --selector=app=drover --min-available=1";
    shell.expect(leftovers, 0, &[]).await?;
    let preview = "drover uninstall --leave-machines --dry-run";
    let shown = shell.expect(preview, 0, &["would delete RoleBinding spare/drover:pools"]).await?.stdout;
    assert!(!shown.contains("PodDisruptionBudget"), "{shown}");
    lab.finish_refused(&["machinedeployments", "machinesets", "machines"])
}
