//! `drover zone`, while EC2 fails calls about the zone and its nodes are down.

use anyhow::{Result, ensure};
use drover_e2e::Lab;
use drover_e2e::aws::{SUBNETS, ZONES};
use drover_e2e::cluster::{DEPLOYMENTS, Kind, Object};
use drover_e2e::pool::Pool;
use drover_e2e::wait::throughout;
use serde_json::json;

use crate::common::{A_WHILE, by_zone, ever_launched, over_zones};

async fn bind_volume(lab: &Lab, name: &str, zone: &str) -> Result<()> {
    let in_zone = json!({"key": "topology.kubernetes.io/zone", "operator": "In", "values": [zone]});
    let spec = json!({
        "capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteOnce"], "csi": {"driver": "ebs.csi.aws.com", "volumeHandle": name},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [in_zone]}]}},
    });
    let volumes = Kind("/api/v1/persistentvolumes");
    lab.cluster.create(volumes, &json!({"metadata": {"name": name}, "spec": spec})).await?;
    let claim =
        json!({"volumeName": name, "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    let claims = Kind("/api/v1/namespaces/default/persistentvolumeclaims");
    lab.cluster.create(claims, &json!({"metadata": {"name": name}, "spec": claim})).await?;
    lab.until("the volume is bound", async || {
        ensure!(lab.cluster.get(volumes, name).await?["status"]["phase"] == "Bound");
        Ok(())
    })
    .await
}

#[tokio::test]
async fn every_pool_that_can_leaves_a_failed_zone_and_restoring_it_rolls_nothing() -> Result<()> {
    let lab = Lab::start().await?;
    let (shell, _drover) = (lab.shell()?, lab.drover().start().await?);
    lab.create(&over_zones("spread", 6)).await?;
    lab.create(&Pool::new("pinned", 1)).await?;
    lab.create(&Pool::new("elsewhere", 1).aws(json!({"subnetId": SUBNETS[1], "availabilityZone": null}))).await?;
    for pool in ["spread", "pinned", "elsewhere"] {
        lab.settled(pool).await?;
    }
    bind_volume(&lab, "orders", ZONES[0]).await?;
    bind_volume(&lab, "invoices", ZONES[1]).await?;
    let (failed, others): (Vec<_>, Vec<_>) = lab.instances("spread").into_iter().partition(|it| it.zone == ZONES[0]);
    lab.aws.configure(|region| region.failed_zone = Some(ZONES[0]));
    lab.light_nodes().set(|nodes| nodes.not_ready.extend(failed.iter().map(|instance| instance.id.clone())));
    lab.explains("spread", &["NodeNotReady"]).await?;

    let evacuate = format!("drover zone evacuate {}", ZONES[0]);
    let plan =
        ["kube-system/spread: replace 2 nodes", "kube-system/pinned has no subnet in another zone", "default/orders"];
    let ran = shell.expect(&format!("{evacuate} --dry-run"), 0, &plan).await?;
    assert!(!ran.stdout.contains("invoices") && !ran.stdout.contains("elsewhere"), "{ran:?}");
    shell.expect(&evacuate, 1, &["nothing was changed"]).await?;
    shell.expect("drover zone evacuate euc1-az2", 2, &["eu-central-1a"]).await?;
    shell.expect("drover zone evacuate us-east-1a", 1, &["no pool is in the region"]).await?;
    assert_eq!(ever_launched(&lab, "spread"), 6);

    shell.expect(&format!("{evacuate} --yes"), 0, &plan).await?;
    lab.until("the pool has all its nodes in the other zones", async || {
        let status = &lab.cluster.get(DEPLOYMENTS, "spread").await?["status"];
        ensure!(status.count("/availableReplicas") == 6, "{status}");
        Ok(())
    })
    .await?;
    shell.expect(&format!("{evacuate} --yes"), 0, &["No pool needs a change"]).await?;
    lab.aws.configure(|region| region.failed_zone = None);
    lab.light_nodes().set(|nodes| nodes.not_ready.clear());
    assert_eq!(by_zone(&lab, "spread").await?, [0, 3, 3]);
    for instance in others {
        assert!(lab.aws.instance(&instance.id)?.is_live(), "{instance:?} was in a zone that works");
    }

    shell.expect(&format!("drover zone restore {} --yes", ZONES[0]), 0, &["kube-system/spread"]).await?;
    throughout("no node is replaced", A_WHILE, async || {
        ensure!(["spread", "pinned", "elsewhere"].map(|pool| ever_launched(&lab, pool)) == [8, 1, 1]);
        Ok(())
    })
    .await?;
    lab.scale("spread", 7).await?;
    assert_eq!(by_zone(&lab, "spread").await?, [1, 3, 3]);
    lab.finish()
}
