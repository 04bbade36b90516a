//! `instanceRequirements`, the spread of spot, Capacity Blocks, and what it all costs.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use drover_e2e::Lab;
use drover_e2e::aws::{AwsError, CapacityReservation, Fault, SUBNETS, ZONES};
use drover_e2e::cluster::{DEPLOYMENTS, Object};
use drover_e2e::pool::Pool;
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::common::{ever_launched, launched};
use crate::doctor::{faults, include};

fn wanting(name: &str, replicas: u32, requirements: Value) -> Pool {
    Pool::new(name, replicas).aws(json!({"instanceType": null, "instanceRequirements": requirements}))
}

/// How many instances of each type and market the pool has.
fn fleet(lab: &Lab, pool: &str) -> String {
    let mut counts = BTreeMap::<_, usize>::new();
    for instance in lab.instances(pool).iter().filter(|it| it.is_live()) {
        let market = if instance.spot_request.is_some() { " spot" } else { "" };
        *counts.entry(format!("{}{market}", instance.request.get("InstanceType").unwrap_or_default())).or_default() +=
            1;
    }
    counts.iter().map(|(kind, count)| format!("{count} {kind}")).collect::<Vec<_>>().join(", ")
}

#[tokio::test]
async fn requirements_choose_cheap_types_and_only_the_nodes_that_no_longer_fit_are_replaced() -> Result<()> {
    let lab = Lab::start().await?;
    lab.aws.configure(|account| account.not_offered = vec![(ZONES[0], "m5a.large")]);
    let (shell, _drover) = (lab.shell()?, lab.drover().start().await?);
    let sized = json!({"cpu": 2, "memory": "8Gi", "families": ["m5", "m5a", "m6i", "m6a", "m7i"]});
    let mixed = json!({"isSpotInstance": true, "spotInstanceConfig": {"onDemandPercent": 25}});
    let pool = wanting("web", 8, sized).aws(mixed).rolling_update("50%", 0);
    let write = |pool: &Pool| lab.write("web.yaml", pool.deployment().to_string());
    write(&pool)?;

    // 2 × 0.10 + 2 × (0.03 + 0.04 + 0.05) = 0.44 an hour is 321.20 a month, and the disks are 8 × 50 × 0.08 = 32.
    let types = "m5.large, m6a.large, m6i.large, m7i.large";
    shell.expect("drover plan -f web.yaml", 0, &[&format!("Instance types: {types}\n"), "+$353 a month"]).await?;
    shell.expect("drover doctor -f web.yaml || true", 0, &[types]).await?;
    shell.expect("kubectl apply -f web.yaml && drover rollout status web", 0, &[]).await?;
    let spread = "2 m5.large spot, 2 m6a.large, 2 m6a.large spot, 2 m6i.large spot";
    assert_eq!(fleet(&lab, "web"), spread);
    assert_eq!(shell.json("drover cost web -o json", 0).await?["total"]["total"], 353.2);

    write(&pool.clone().aws(json!({"instanceRequirements": {"memory": "7Gi"}})))?;
    shell.expect("drover plan -f web.yaml", 1, &["is left by memory: 7Gi"]).await?;
    include(&faults(&shell, "-f web.yaml").await?, &[("web error instance-types", "memory: 7Gi")])?;

    write(&Pool::new("typo", 1).aws(json!({"instanceType": "m5.lrage"})))?;
    shell.expect("drover plan -f web.yaml", 1, &["error: eu-central-1 has no instance type m5.lrage"]).await?;

    let wider = pool.aws(json!({"instanceRequirements": {"cpu": "2-4", "memory": "8Gi-16Gi"}}));
    write(&wider)?;
    shell.expect("drover plan -f web.yaml", 0, &["touches no node", "m6i.xlarge", "+$0 a month"]).await?;
    shell.expect("kubectl apply -f web.yaml && drover rollout status web", 0, &[]).await?;
    assert_eq!((fleet(&lab, "web").as_str(), ever_launched(&lab, "web")), (spread, 8));

    // Two nodes go from 0.03 to 0.06 an hour.
    write(&wider.aws(json!({"instanceRequirements": {"exclude": ["m5"]}})))?;
    shell.expect("drover plan -f web.yaml", 0, &["replaces 2 nodes", "no longer fit", "+$44 a month"]).await?;
    shell.expect("kubectl apply -f web.yaml && drover rollout status web", 0, &[]).await?;
    lab.settled("web").await?;
    assert_eq!(fleet(&lab, "web"), "2 m6a.large, 2 m6a.large spot, 2 m6i.large spot, 2 m7i.large spot");
    assert_eq!(ever_launched(&lab, "web"), 10);

    let bounds = json!({"metadata": {"annotations": {
        "cluster.k8s.io/cluster-api-autoscaler-node-group-min-size": "0",
        "cluster.k8s.io/cluster-api-autoscaler-node-group-max-size": "10",
    }}});
    let taint = json!({"taints": [{"key": "ebs.csi.aws.com/agent-not-ready", "effect": "NoExecute"}]});
    let scaled = wanting("scaled", 0, json!({"cpu": "2-4", "families": ["m6i"]})).with(bounds).machine_spec(taint);
    write(&scaled)?;
    shell.expect("drover plan -f web.yaml", 0, &["With 0 to 10 nodes, the pool costs $0 to $989"]).await?;
    lab.create(&scaled).await?;
    lab.until("the autoscaler is told the smallest type's capacity", async || {
        let pool = lab.cluster.get(DEPLOYMENTS, "scaled").await?;
        let of = |name| {
            pool["metadata"]["annotations"][format!("capacity.cluster-autoscaler.kubernetes.io/{name}")].to_string()
        };
        ensure!(of("cpu") == r#""1600m""# && !of("labels").contains("instance-type"), "{}", pool["metadata"]);
        Ok(())
    })
    .await?;
    let advice = "--startup-taint=ebs.csi.aws.com/agent-not-ready";
    shell.expect("drover doctor scaled || true", 0, &[advice]).await?;
    lab.finish()
}

#[tokio::test]
async fn costs_match_the_sums_worked_out_by_hand_and_are_unknown_without_prices() -> Result<()> {
    let lab = Lab::start().await?;
    let (shell, drover) = (lab.shell()?, lab.drover().start().await?);
    let disks = json!({
        "diskSize": 100, "diskIops": 4000, "diskThroughput": 250, "assignPublicIP": true,
        "extraVolumes": [{"deviceName": "/dev/sdf", "diskType": "io2", "diskSize": 200, "diskIops": 70_000}],
    });
    lab.create(&Pool::new("disks", 2).aws(disks)).await?;
    let zones = json!({"subnetId": null, "availabilityZone": null, "subnetIds": SUBNETS, "isSpotInstance": true});
    lab.create(&Pool::new("spot", 3).aws(zones).provider_spec(json!({"operatingSystem": "rhel"}))).await?;
    for pool in ["disks", "spot"] {
        lab.settled(pool).await?;
    }
    let cost = shell.json("drover cost -o json", 0).await?;
    let amounts = |pool: usize| {
        ["instances", "volumes", "addresses", "total", "spotSavings"]
            .map(|it| cost["clusters"][0]["pools"][pool][it].clone())
    };
    // A gp3 disk is 8 + 1,000 × 0.005 + 125 × 0.04 = 18, and an io2 one 25 + 32,000 × (0.06 + 0.04) + 6,000 × 0.03 = 3,405.
    assert_eq!(amounts(0), [73.0, 6846.0, 7.3, 6926.3, 0.0]);
    // RHEL is 0.050, 0.051 and 0.052 an hour in the three zones, and 0.08 on demand.
    assert_eq!(amounts(1), [111.69, 12.0, 0.0, 123.69, 63.51]);
    shell
        .expect("drover cost --context lab --context nope", 1, &["lab: disks", "$6,926", "unknown", "no context nope"])
        .await?;
    lab.until("the metric shows the cost", async || {
        let hourly = drover.metric("drover_deployment_hourly_cost_dollars", r#"name="spot""#).await?;
        ensure!((hourly * 730.0 - 123.69).abs() < 0.01, "{hourly}");
        Ok(())
    })
    .await?;

    let _refusal = lab.aws.inject("GetProducts", Fault::Refuse(AwsError::new("AccessDeniedException", "not for you")));
    let cost = shell.json("drover cost disks -o json", 0).await?;
    assert!(cost["total"]["total"].is_null() && cost.text("/total/unknown/0").contains("not for you"), "{cost}");
    let unpriced = wanting("unpriced", 1, json!({"cpu": 2, "families": ["m7a"]}));
    lab.write("unpriced.yaml", unpriced.deployment().to_string())?;
    shell.expect("drover plan -f unpriced.yaml", 0, &["Cost: unknown (", "not for you"]).await?;
    lab.create(&unpriced).await?;
    launched(&lab, "unpriced", 1).await?;
    lab.finish()
}

#[tokio::test]
async fn a_capacity_block_says_when_it_starts_and_a_full_reservation_is_followed_by_on_demand() -> Result<()> {
    const BLOCK: &str = "cr-0b10c";
    let lab = Lab::start().await?;
    let (shell, _drover) = (lab.shell()?, lab.drover().start().await?);
    let starts_in = |hours: i64| {
        let start = Timestamp::from_second(Timestamp::now().as_second()).unwrap() + SignedDuration::from_hours(hours);
        let plain =
            CapacityReservation { id: "cr-0a", zone: ZONES[0], instance_type: "m5.large", size: 1, block: None };
        let block = Some((start, start + SignedDuration::from_hours(24)));
        let block = CapacityReservation { id: BLOCK, instance_type: "p4d.24xlarge", block, ..plain };
        lab.aws.configure(|account| account.capacity_reservations = vec![plain, block]);
        start
    };
    let start = starts_in(1);
    let in_block = json!({"capacityReservationId": BLOCK, "instanceType": "p4d.24xlarge", "efaInterfaces": 4, "assignPublicIP": false});
    lab.create(&Pool::new("training", 1).aws(in_block)).await?;
    lab.explains("training", &[&format!("Capacity Block {BLOCK} starts at {start}")]).await?;
    starts_in(-1);

    let reserved =
        json!({"capacityReservationId": "cr-0a", "instanceType": "m5.large", "capacityReservationFallback": true});
    lab.create(&Pool::new("reserved", 3).aws(reserved)).await?;
    let is_reserved = |it: &&drover_e2e::aws::Instance| it.request.0.values().any(|value| value == "cr-0a");
    assert_eq!(launched(&lab, "reserved", 3).await?.iter().filter(is_reserved).count(), 1);

    let request = launched(&lab, "training", 1).await?.remove(0).request;
    let kinds: Vec<_> = request.structs("NetworkInterface").iter().map(|it| it.0["InterfaceType"].clone()).collect();
    assert_eq!(kinds, ["efa", "efa-only", "efa-only", "efa-only"]);
    assert_eq!(request.get("NetworkInterface.4.NetworkCardIndex"), Some("3"));
    lab.settled("training").await?;
    shell.expect("drover cost training", 0, &["unknown", "paid for in advance"]).await?;
    lab.finish()
}
