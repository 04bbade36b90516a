//! A capacity reservation, and when it takes instances.

use std::time::Duration;

use crate::api::{
    reason::Reason,
    status::Cause,
    time::{Time, minutes},
};

/// The nodes of a Capacity Block are drained this long before EC2 begins to terminate them.
const DRAIN_AHEAD: Duration = minutes(10);
/// The families of UltraServers, whose instances EC2 terminates earlier than others.
const ULTRA_SERVERS: [&str; 4] = ["p6e-", "u-p6e-", "trn2u", "trn3"];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reservation {
    pub id: String,
    pub kind: ReservationKind,
    pub state: String,
    pub zone: String,
    pub instance_type: String,
    pub tenancy: String,
    pub available: usize,
    pub start: Option<Time>,
    pub end: Option<Time>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum ReservationKind {
    #[default]
    OnDemand,
    CapacityBlock,
    Interruptible,
}

impl Reservation {
    /// The market type that a launch into it must give.
    pub fn market_type(&self) -> Option<&'static str> {
        match self.kind {
            ReservationKind::OnDemand => None,
            ReservationKind::CapacityBlock => Some("capacity-block"),
            ReservationKind::Interruptible => Some("interruptible-capacity-reservation"),
        }
    }

    /// Whether it is a Capacity Block whose nodes must be drained now.
    pub fn is_ending(&self, now: Time) -> bool {
        let is_ultra_server = ULTRA_SERVERS.iter().any(|family| self.instance_type.starts_with(family));
        let terminated_ahead = minutes(if is_ultra_server { 60 } else { 30 });
        self.kind == ReservationKind::CapacityBlock
            && self.end.is_some_and(|end| now + terminated_ahead + DRAIN_AHEAD >= end)
    }

    /// Why nothing can be launched into it now.
    pub fn why_closed(&self, now: Time) -> Option<Cause> {
        let fix = "name another in cloudProviderSpec.capacityReservationId";
        let why = match (self.state.as_str(), self.start, self.end) {
            ("scheduled", Some(start), _) => format!("starts at {start}; wait for that"),
            ("active", _, Some(end)) if self.is_ending(now) => format!("ends at {end}; extend it, or {fix}"),
            ("active", ..) => return None,
            (state, ..) => format!("is {state}; {fix}"),
        };
        let kind = if self.kind == ReservationKind::CapacityBlock { "Capacity Block" } else { "reservation" };
        Some(Cause::new(Reason::InsufficientCapacity, format!("{kind} {} {why}", self.id)))
    }
}
