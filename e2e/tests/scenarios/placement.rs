//! Capacity reservations, placement groups, tenancy, and a spot pool's mix of capacity.

use anyhow::{Result, ensure};
use drover_e2e::Lab;
use drover_e2e::aws::{AwsError, CapacityReservation, Offering, Shortage, ZONES};
use drover_e2e::cluster::{DEPLOYMENTS, EVENTS, Object};
use drover_e2e::pool::Pool;
use serde_json::{Value, json};

use crate::common::{annotate, launched, of_type};
use crate::doctor::{faults, include};

const RESERVATION: &str = "cr-0123456789abcdef0";

#[tokio::test]
async fn a_full_reservation_or_placement_group_holds_up_only_its_own_pool() -> Result<()> {
    let lab = Lab::start().await?;
    lab.aws.configure(|account| {
        let reservation = CapacityReservation { id: RESERVATION, zone: ZONES[0], instance_type: "m5.large", size: 2 };
        (account.capacity_reservations, account.placement_groups) = (vec![reservation], vec![("apart", "spread")]);
    });
    let (shell, _drover) = (lab.shell()?, lab.drover().start().await?);
    let reserved = json!({"capacityReservationId": RESERVATION, "instanceType": "m5.large"});
    lab.create(&Pool::new("reserved", 3).aws(reserved)).await?;
    lab.create(&Pool::new("apart", 8).aws(json!({"placementGroup": "apart"}))).await?;
    lab.explains("reserved", &["InsufficientCapacity", "ReservationCapacityExceeded"]).await?;
    lab.explains("apart", &["InsufficientCapacity", "placement group is full"]).await?;
    launched(&lab, "reserved", 2).await?;
    launched(&lab, "apart", 7).await?;

    // This pool would take its fallback type if it shared the placement group's refusal.
    lab.create(&Pool::new("plain", 1).aws(json!({"fallbackInstanceTypes": ["t3.large"]}))).await?;
    assert_eq!(launched(&lab, "plain", 1).await?[0].request.get("InstanceType"), Some("t3.medium"));
    lab.create(&Pool::new("dedicated", 1).aws(json!({"tenancy": "dedicated"}))).await?;
    assert_eq!(launched(&lab, "dedicated", 1).await?[0].request.get("Placement.Tenancy"), Some("dedicated"));

    let pools: [(&str, Value); 4] = [
        ("unreserved", json!({"capacityReservationId": "cr-0dead"})),
        ("mismatched", json!({"capacityReservationId": RESERVATION})),
        ("ungrouped", json!({"placementGroup": "nowhere"})),
        ("hosted", json!({"tenancy": "host", "instanceType": "m5.large"})),
    ];
    lab.write(
        "pools.json",
        json!(pools.map(|(name, fields)| Pool::new(name, 1).aws(fields).deployment())).to_string(),
    )?;
    let expected = [
        ("unreserved error capacity-reservation", "does not exist"),
        ("mismatched error capacity-reservation", "is for m5.large"),
        ("ungrouped error placement-group", "nowhere"),
        ("hosted error tenancy", "no Dedicated Host"),
    ];
    include(&faults(&shell, "-f pools.json").await?, &expected)?;
    let host =
        [("AvailabilityZone", ZONES[0]), ("InstanceType", "m5.large"), ("Quantity", "1"), ("AutoPlacement", "on")];
    lab.aws.ec2("AllocateHosts", &host).await?;
    let found = faults(&shell, "-f pools.json").await?;
    assert!(!found.iter().any(|fault| fault.contains(" tenancy")), "{found:#?}");
    let expected =
        [("reserved warning capacity-reservation", "room for 0"), ("apart warning placement-group", "takes 7")];
    include(&faults(&shell, "").await?, &expected)?;
    lab.finish()
}

/// Waits until the pool has settled with this many spot and on-demand Nodes, and this many fallbacks.
async fn has_mix(lab: &Lab, spot: usize, on_demand: usize, fallbacks: u64) -> Result<()> {
    lab.until(&format!("{spot} nodes are spot and {on_demand} on demand"), async || {
        let (pool, nodes) = (lab.complete("mixed").await?, lab.nodes("mixed").await?);
        let count =
            |kind| nodes.iter().filter(|node| node["metadata"]["labels"]["drover/capacity-type"] == kind).count();
        ensure!([count("spot"), count("on-demand")] == [spot, on_demand], "{nodes:?}");
        ensure!(pool.count("/status/fallbackReplicas") == fallbacks, "{}", pool["status"]);
        Ok(())
    })
    .await
}

#[tokio::test]
async fn fallback_nodes_are_shown_and_return_to_spot_while_the_base_stays() -> Result<()> {
    let lab = Lab::start().await?;
    let refusal = Shortage::Refuse(AwsError::new("InsufficientInstanceCapacity", "There is no spot capacity."));
    let shortage = lab.aws.run_short(Offering { spot: Some(true), ..of_type("t3.medium") }, refusal);
    let drover = lab.drover().start().await?;
    let spot = json!({"isSpotInstance": true, "spotInstanceConfig": {"fallbackToOnDemand": true, "onDemandBase": 1}});
    lab.create(&Pool::new("mixed", 3).aws(spot)).await?;
    has_mix(&lab, 0, 3, 2).await?;
    lab.explains("mixed", &["FallbackCapacity", "2 nodes fell back to on-demand t3.medium"]).await?;
    lab.until("an Event and a metric show it", async || {
        ensure!(lab.cluster.list(EVENTS, "").await?.iter().any(|event| event["reason"] == "FallbackCapacity"));
        ensure!(drover.metric("drover_deployment_fallback_replicas", "mixed").await? == 2.0);
        Ok(())
    })
    .await?;

    shortage.lift();
    annotate(&lab, DEPLOYMENTS, "mixed", "drover/return-to-spot", "5s").await?;
    has_mix(&lab, 2, 1, 0).await?;
    lab.scale("mixed", 1).await?;
    has_mix(&lab, 0, 1, 0).await?;
    lab.finish()
}
