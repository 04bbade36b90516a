//! Capacity reservations, placement groups, tenancy, and a spot pool's mix of capacity.

use anyhow::Result;
use drover_e2e::Lab;
use drover_e2e::aws::{CapacityReservation, ZONES};
use drover_e2e::pool::Pool;
use serde_json::{Value, json};

use crate::common::launched;
use crate::doctor::{faults, include};

const RESERVATION: &str = "cr-0123456789abcdef0";

#[tokio::test]
async fn a_full_reservation_or_placement_group_holds_up_only_its_own_pool() -> Result<()> {
    let lab = Lab::start().await?;
    lab.aws.configure(|account| {
        let reservation =
            CapacityReservation { id: RESERVATION, zone: ZONES[0], instance_type: "m5.large", size: 2, block: None };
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
