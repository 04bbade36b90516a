//! The owner of a namespace gains no node and no Secret through drover.

use anyhow::{Result, ensure};
use drover_e2e::Lab;
use drover_e2e::pool::Pool;
use drover_e2e::shell::Shell;
use serde_json::json;

const REFUSED: &[&str] = &["only an author of pools may", "--clusterrole=drover:author --user=owner"];

fn pool_in(namespace: &str) -> Pool {
    Pool::new("web", 1).with(json!({"metadata": {"namespace": namespace}}))
}

async fn has_instances(lab: &Lab, count: usize) -> Result<()> {
    lab.until(&format!("{count} instances run"), async || {
        ensure!(lab.aws.count_instances(|instance| instance.is_live()) == count);
        Ok(())
    })
    .await
}

#[tokio::test]
async fn only_an_author_decides_what_is_launched() -> Result<()> {
    let lab = Lab::start().await?;
    let shell = lab.shell()?;
    let drover = lab.drover().start().await?;
    let pool = pool_in("team");
    lab.write("pool.json", pool.deployment().to_string())?;
    lab.write("set.json", pool.lone_set().to_string())?;
    lab.write("machine.json", pool.lone_machine().to_string())?;
    let tenant = "kubectl create namespace team
        kubectl -n team create rolebinding owner --clusterrole=cluster-admin --user=owner";
    shell.expect(tenant, 0, &[]).await?;
    for file in ["pool", "set", "machine"] {
        let create = format!("kubectl --as owner -n team create --dry-run=server -f {file}.json");
        lab.until("the owner is refused", async || shell.expect(&create, 1, REFUSED).await).await?;
    }

    shell.expect("kubectl apply -f pool.json && drover rollout status web -n team", 0, &[]).await?;
    the_owner_may_operate_the_pool_and_not_steer_it(&shell).await?;
    has_instances(&lab, 2).await?;

    shell
        .expect("kubectl -n kube-system create rolebinding team --clusterrole=drover:author --user=owner", 0, &[])
        .await?;
    let create = "kubectl --as owner -n team create --dry-run=server -f machine.json";
    lab.until("the grant is in force", async || shell.expect(create, 0, &[]).await).await?;

    // Without the policy, as before Kubernetes 1.30, a new namespace is served neither at once nor after a restart.
    shell.expect("kubectl delete validatingadmissionpolicybinding drover-authors", 0, &[]).await?;
    drover.stop().await?;
    let drover = lab.drover().start().await?;
    lab.until("the namespaces are recorded", async || lab.cluster.kubectl("get secret drover-namespaces").await)
        .await?;
    lab.write("late.json", pool_in("default").deployment().to_string())?;
    shell.expect("kubectl apply -f late.json", 0, &[]).await?;
    let expected = ["drover serves only kube-system, team", "whoever may write a pool in team can get a node"];
    shell.expect("drover doctor -n default", 1, &expected).await?;
    // The policy has not checked that pool, so its return does not change this.
    lab.cluster.apply(include_str!("../../../manifests/authors.yaml")).await?;
    drover.stop().await?;
    let drover = lab.drover().start().await?;
    shell.expect("kubectl -n team scale md web --replicas=3", 0, &[]).await?;
    has_instances(&lab, 3).await?;
    assert_eq!(shell.expect("kubectl -n default get ms,ma -o name", 0, &[]).await?.stdout, "");

    shell.expect("kubectl -n default delete md web", 0, &[]).await?;
    drover.stop().await?;
    let _drover = lab.drover().start().await?;
    let has_ended = async || shell.expect("kubectl get secret drover-namespaces", 1, &["NotFound"]).await;
    lab.until("the limit has ended", has_ended).await?;

    // The garbage collector is no author either.
    shell.expect("kubectl --as owner -n team delete md web --cascade=orphan", 0, &[]).await?;
    shell.expect("kubectl --as owner -n team delete ms --all --cascade=foreground", 0, &[]).await?;
    has_instances(&lab, 0).await?;
    lab.finish()
}

async fn the_owner_may_operate_the_pool_and_not_steer_it(shell: &Shell<'_>) -> Result<()> {
    let name_of = async |kind: &str| {
        anyhow::Ok(shell.expect(&format!("kubectl -n team get {kind} -o name"), 0, &[]).await?.stdout.trim().to_owned())
    };
    let (set, machine) = (name_of("ms").await?, name_of("ma").await?);
    let command = json!({"providerSpec": {"value": {"operatingSystemSpec": {"preJoinCommands": ["id"]}}}});
    let annotation = |key: &str| json!({"metadata": {"annotations": {key: "i-0123456789abcdef0"}}});
    let owner = json!({"apiVersion": "cluster.k8s.io/v1alpha1", "kind": "MachineSet", "name": "other", "uid": "1"});
    for (object, patch) in [
        ("md/web", json!({"spec": {"template": {"spec": command}}})),
        (&set, json!({"spec": {"template": {"spec": command}}})),
        (&set, json!({"metadata": {"annotations": {"drover/pinned": "{}"}}})),
        (&format!("{set} --subresource=status"), json!({"status": {"replicas": 9}})),
        (&machine, json!({"spec": {"metadata": {"labels": {"node-role.kubernetes.io/control-plane": ""}}}})),
        (&machine, annotation("drover/provider-id")),
        (&machine, json!({"metadata": {"annotations": {"drover/managed": null}}})),
        (&machine, annotation("v1.kubelet-config.machine-controller.kubermatic.io/MaxPods")),
        (&machine, json!({"status": {"nodeRef": {"name": "control-plane"}}})),
        (&machine, json!({"metadata": {"ownerReferences": [owner]}})),
    ] {
        shell
            .expect(&format!("kubectl --as owner -n team patch {object} --type=merge -p '{patch}'"), 1, REFUSED)
            .await?;
    }
    // cluster-autoscaler marks a Machine by a full update, and then scales.
    let operate = format!(
        r#"kubectl -n team get {machine} -o json | kubectl annotate --local -f - -o json cluster.k8s.io/delete-machine=now |
            kubectl --as owner replace --dry-run=server -f - &&
        kubectl --as owner apply -f pool.json &&
        kubectl --as owner -n team annotate md web drover/delete-policy=Oldest note=mine &&
        kubectl --as owner -n team patch md web --type=merge -p '{{"spec": {{"minReadySeconds": 1}}}}' &&
        kubectl --as owner -n team scale md web --replicas=2"#
    );
    shell.expect(&operate, 0, &[]).await.map(drop)
}
