//! `drover/warm-replicas`. The simulation has the faults.

use anyhow::{Result, ensure};
use drover_e2e::Lab;
use drover_e2e::aws::{AwsError, Fault, Instance, State};
use drover_e2e::cluster::{DEPLOYMENTS, NODES, Object};
use drover_e2e::nodes::UserData;
use drover_e2e::pool::Pool;
use drover_e2e::shell::Shell;
use serde_json::json;

use crate::common::annotate;
use crate::real_nodes::BOOT_PATIENCE;

const IMAGE: &str = "registry.example.com/big:1";

fn warm(pool: Pool, count: usize) -> Pool {
    pool.with(json!({"metadata": {"annotations": {"drover/warm-replicas": count.to_string()}}}))
        .provider_spec(json!({"operatingSystemSpec": {"prePullImages": [IMAGE]}}))
}

async fn ready_spares(lab: &Lab, shell: &Shell<'_>, count: usize, unlike: &[Instance]) -> Result<Vec<Instance>> {
    lab.until_within("the spares are ready", BOOT_PATIENCE, async || {
        let mut spares = lab.aws.instances();
        spares.retain(|it| it.is_live() && it.tag("drover/warm").is_some());
        ensure!(spares.iter().all(|it| it.state() == State::Stopped && unlike.iter().all(|old| old.id != it.id)));
        let status = shell.run("drover status web").await?.stdout;
        ensure!(spares.len() == count && status.matches(" Warm ").count() == count, "{spares:?}\n{status}");
        Ok(spares)
    })
    .await
}

/// `Lab::settled` would count the spares as leaked instances.
async fn machines_when_complete(lab: &Lab) -> Result<Vec<serde_json::Value>> {
    lab.until("the pool is complete", async || lab.complete("web").await).await?;
    lab.machines("web").await
}

/// A spare has pulled its image and holds no secret, and then becomes a node that downloads nothing.
async fn a_real_spare_becomes_a_node(lab: &Lab, pool: Pool) -> Result<()> {
    let _drover = lab.drover().flag("--join-cluster-timeout=0").start().await?;
    let commands = json!({"preJoinCommands": ["echo >>/root/before", "echo '# edited' >>/etc/drover/node.env"], "postJoinCommands": ["touch /root/after"]});
    lab.create(&warm(pool, 1).provider_spec(json!({"operatingSystemSpec": commands}))).await?;
    let spare = ready_spares(lab, &lab.shell()?, 1, &[]).await?.remove(0);
    let (nodes, disk) = (lab.real_nodes(), lab.real_nodes().changes(&spare.id)?);
    for secret in
        ["etc/kubernetes/bootstrap-kubelet.conf", "etc/drover/client.pem", "var/lib/kubelet/pki", "root/after"]
    {
        assert!(!disk.join(secret).exists(), "{secret}");
    }
    assert!(lab.cluster.list(NODES, "").await?.is_empty());

    nodes.withhold_downloads(&["/"]);
    lab.scale("web", 1).await?;
    lab.until_within("the node has joined", BOOT_PATIENCE, async || lab.complete("web").await).await?;
    assert_eq!(lab.machines("web").await?[0].instance_id(), spare.id);
    let images = nodes.run(&spare.id, "PATH=/opt/drover/bin:$PATH ctr -n k8s.io images list -q").await?;
    assert!(images.contains(IMAGE), "{images}");
    lab.until("the last command has run", async || nodes.run(&spare.id, "test -e /root/after").await).await?;
    assert_eq!(nodes.run(&spare.id, "wc -l </root/before; tail -1 /etc/drover/node.env").await?, "1\n# edited\n");
    Ok(())
}

#[tokio::test]
#[ignore = "needs root and hack/node-image"]
async fn a_real_spare_is_started_with_a_new_token() -> Result<()> {
    let lab = Lab::builder().real_nodes().start().await?;
    a_real_spare_becomes_a_node(&lab, lab.real_pool("web", 0)).await?;
    lab.finish()
}

#[tokio::test]
#[ignore = "needs root and hack/node-image"]
async fn a_real_spare_joins_eks_only_when_it_is_started() -> Result<()> {
    let lab = Lab::builder().eks().real_nodes().start().await?;
    a_real_spare_becomes_a_node(&lab, lab.real_pool("web", 0).on_eks("amzn2023", "1.34")).await?;
    lab.finish()
}

#[tokio::test]
async fn the_commands_know_spares_and_other_images_replace_no_node() -> Result<()> {
    let lab = Lab::start().await?;
    let (_drover, shell) = (lab.drover().start().await?, lab.shell()?);
    lab.write(
        "spot.json",
        warm(Pool::new("spot", 1), 1).aws(json!({"isSpotInstance": true})).deployment().to_string(),
    )?;
    shell.expect("drover validate -f spot.json", 1, &["drover/warm-replicas", "isSpotInstance"]).await?;
    lab.create(&warm(Pool::new("web", 0), 2)).await?;
    let first = ready_spares(&lab, &shell, 2, &[]).await?;
    assert!(UserData::parse(&first[0].user_data)?.token().is_err());
    shell.expect("drover uninstall", 1, &["the spares of MachineSet"]).await?;
    let cost: serde_json::Value = serde_json::from_str(&shell.run("drover cost -o json").await?.stdout)?;
    let total = &cost["total"];
    assert!(total["nodes"] == 0 && total["instances"] == 0.0 && total["volumes"].as_f64() > Some(1.0), "{total}");

    lab.scale("web", 2).await?;
    let machines = machines_when_complete(&lab).await?;
    for spare in &first {
        let node = lab.aws.instance(&spare.id)?;
        assert!(
            node.state() == State::Running
                && node.parts.values().chain([&node.tags]).all(|it| !it.contains_key("drover/warm"))
        );
    }
    let second = ready_spares(&lab, &shell, 2, &first).await?;
    let images = json!({"providerSpec": {"value": {"operatingSystemSpec": {"prePullImages": ["nginx"]}}}});
    lab.edit("web", json!({"template": {"spec": images}})).await?;
    ready_spares(&lab, &shell, 2, &second).await?;
    assert_eq!(crate::common::names(&machines_when_complete(&lab).await?), crate::common::names(&machines));
    let backup = "kubectl get md,ms,ma -o yaml >backup.yaml && drover restore -f backup.yaml --dry-run";
    shell.expect(backup, 0, &["are spares, and get no Machine"]).await?;

    let refusal =
        lab.aws.inject("StartInstances", Fault::Refuse(AwsError::new("InsufficientInstanceCapacity", "none")));
    lab.scale("web", 3).await?;
    machines_when_complete(&lab).await?;
    drop(refusal);
    let secret =
        json!({"providerSpec": {"value": {"operatingSystemSpec": {"httpProxy": "http://me:hunter2@proxy:80"}}}});
    lab.scale("web", 0).await?;
    lab.edit("web", json!({"template": {"spec": secret}})).await?;
    lab.explains("web", &["the pool lacks spares", "a spare holds no secret"]).await?;
    annotate(&lab, DEPLOYMENTS, "web", "drover/warm-replicas", "1").await?;
    lab.delete_everything().await?;
    lab.finish()
}
