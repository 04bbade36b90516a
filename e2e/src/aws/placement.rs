//! Capacity reservations and placement groups, which moto lacks.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::ec2::Ec2;
use super::instance::Instance;
use super::wire::{AwsError, Params, Reply};

pub(super) const RESERVATION: &str = "CapacityReservationSpecification.CapacityReservationTarget.CapacityReservationId";
pub(super) const MARKET: &str = "InstanceMarketOptions.MarketType";
pub(super) const GROUP: &str = "Placement.GroupName";
const SPREAD_INSTANCES_PER_ZONE: usize = 7;

#[derive(Clone, Debug)]
pub struct CapacityReservation {
    pub id: &'static str,
    pub zone: &'static str,
    pub instance_type: &'static str,
    pub size: usize,
    /// When it starts and ends, if it is a Capacity Block.
    pub block: Option<(Timestamp, Timestamp)>,
}

impl CapacityReservation {
    fn state(&self) -> &'static str {
        if self.block.is_some_and(|(start, _)| Timestamp::now() < start) { "scheduled" } else { "active" }
    }
}

impl Ec2 {
    fn count_live(&self, is_counted: impl Fn(&Instance) -> bool) -> usize {
        self.instances.lock().iter().filter(|instance| instance.is_live() && is_counted(instance)).count()
    }

    /// The reservation, and how many more instances it takes.
    fn capacity_reservation(&self, id: &str) -> Result<(CapacityReservation, usize), AwsError> {
        let found = self.settings.lock().capacity_reservations.iter().find(|it| it.id == id).cloned();
        let found = found
            .ok_or_else(|| AwsError::new("InvalidCapacityReservationId.NotFound", format!("There is no {id}.")))?;
        let room = found.size.saturating_sub(self.count_live(|it| it.request.get(RESERVATION) == Some(id)));
        Ok((found, room))
    }

    /// How many instances the launch's reservation and placement group have room for. It is never zero.
    pub(super) fn room_for(&self, zone: &str, request: &Params) -> Result<usize, AwsError> {
        let mut room = usize::MAX;
        if let Some(id) = request.get(RESERVATION) {
            let reservation;
            (reservation, room) = self.capacity_reservation(id)?;
            if reservation.zone != zone || request.get("InstanceType") != Some(reservation.instance_type) {
                return Err(AwsError::new("InvalidParameterValue", format!("The launch does not match {id}.")));
            }
            if request.get(MARKET) != reservation.block.map(|_| "capacity-block") || reservation.state() != "active" {
                return Err(AwsError::new("InvalidParameterValue", format!("The market type does not suit {id}.")));
            }
            if room == 0 {
                return Err(AwsError::new("ReservationCapacityExceeded", format!("{id} is full.")));
            }
        }
        if let Some(name) = request.get(GROUP) {
            let group = self.settings.lock().placement_groups.iter().find(|(known, _)| *known == name).copied();
            let (_, strategy) = group
                .ok_or_else(|| AwsError::new("InvalidPlacementGroup.Unknown", format!("There is no group {name}.")))?;
            if strategy == "spread" {
                let members = self.count_live(|it| it.zone == zone && it.request.get(GROUP) == Some(name));
                room = room.min(SPREAD_INSTANCES_PER_ZONE.saturating_sub(members));
            }
        }
        if room == 0 {
            Err(AwsError::new("InsufficientInstanceCapacity", "The placement group is full."))
        } else {
            Ok(room)
        }
    }

    pub(super) fn describe_capacity_reservation(&self, params: &Params) -> Reply {
        let (found, room) = self.capacity_reservation(params.get("CapacityReservationId.1").unwrap_or_default())?;
        let described = json!({
            "capacityReservationId": found.id, "state": found.state(), "availabilityZone": found.zone,
            "instanceType": found.instance_type, "tenancy": "default", "availableInstanceCount": room,
            "reservationType": found.block.map_or("default", |_| "capacity-block"),
            "startDate": found.block.map(|(start, _)| start.to_string()), "endDate": found.block.map(|(_, end)| end.to_string()),
        });
        Ok(json!({"capacityReservationSet": [described]}))
    }

    /// The only filter that the lab knows is the one by name.
    pub(super) fn describe_placement_groups(&self, params: &Params) -> Value {
        let (names, groups) = (params.list("Filter.1.Value"), self.settings.lock().placement_groups.clone());
        let found = groups.into_iter().filter(|(name, _)| names.contains(name));
        json!({"placementGroupSet": found.map(|(name, strategy)| json!({"groupName": name, "strategy": strategy})).collect::<Value>()})
    }
}
