//! EC2's notices about an instance: how they are read from the queue or a poll, and how a Machine records them.

use std::sync::Arc;

use serde::Deserialize;

use super::write::{self, Write};
use crate::api::{
    machine::Machine,
    names::annotation,
    reason::Reason,
    status::{Cause, condition},
    time::Time,
};

/// The status codes that a spot request has from the warning until its instance has stopped or ended.
pub const SPOT_WARNING_CODES: [&str; 8] = [
    "instance-terminated-by-experiment",
    "instance-terminated-by-price",
    "instance-terminated-capacity-oversubscribed",
    "instance-terminated-no-capacity",
    "marked-for-hibernation",
    "marked-for-stop",
    "marked-for-stop-by-experiment",
    "marked-for-termination",
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Notice {
    SpotInterruption,
    ReservationInterruption,
    CapacityBlockEnd,
    /// EC2 will stop or reboot the instance in some days.
    Maintenance,
    /// The maintenance is over or cancelled.
    NoMaintenance,
    /// The instance fails a status check.
    Impaired,
    NotImpaired,
}

impl Notice {
    /// `None` if the notice only withdraws an earlier one.
    pub fn cause(self) -> Option<Cause> {
        let (reason, message) = match self {
            Self::SpotInterruption => (Reason::Interrupted, "EC2 is reclaiming the spot instance"),
            Self::ReservationInterruption => (Reason::Interrupted, "EC2 is reclaiming the reserved capacity"),
            Self::CapacityBlockEnd => (Reason::Interrupted, "the instance's Capacity Block is about to end"),
            Self::Maintenance => (Reason::MaintenanceScheduled, "EC2 has scheduled maintenance for the instance"),
            Self::Impaired => (Reason::InstanceImpaired, "the instance fails EC2's status checks"),
            Self::NoMaintenance | Self::NotImpaired => return None,
        };
        Some(Cause::new(reason, message))
    }

    /// The annotation that holds the notice. A status check has a condition, because repair needs to know since when.
    fn annotation(self) -> Option<&'static str> {
        match self {
            Self::SpotInterruption | Self::ReservationInterruption | Self::CapacityBlockEnd => {
                Some(annotation::INTERRUPTED)
            }
            Self::Maintenance | Self::NoMaintenance => Some(annotation::SCHEDULED_MAINTENANCE),
            Self::Impaired | Self::NotImpaired => None,
        }
    }

    pub fn is_news_to(self, machine: &Machine) -> bool {
        let is_recorded = match self.annotation() {
            Some(key) => machine.meta.annotation(key).is_some(),
            None => machine.status.conditions.get(condition::STATUS_CHECKS_PASSED).is_some(),
        };
        is_recorded != self.cause().is_some()
    }

    pub fn record_on(self, machine: &Arc<Machine>, now: Time) -> Option<Write> {
        let record = |machine: &mut Machine| match (self.annotation(), self.cause()) {
            (Some(key), Some(cause)) => machine.meta.annotate(key, cause),
            (Some(key), None) => _ = machine.meta.annotations.remove(key),
            (None, Some(cause)) => machine.status.conditions.set(condition::STATUS_CHECKS_PASSED, false, cause, now),
            (None, None) => machine.status.conditions.remove(condition::STATUS_CHECKS_PASSED),
        };
        self.is_news_to(machine).then(|| write::edit(machine, record))?
    }
}

/// What DescribeInstanceStatus says about a running instance.
#[derive(Clone, Debug, Default)]
pub struct InstanceHealth {
    /// The descriptions of its scheduled events.
    pub events: Vec<String>,
    pub is_impaired: bool,
}

impl InstanceHealth {
    /// Without any event nothing is said about maintenance, because the queue may know of one before EC2 lists it.
    pub fn notices(&self) -> impl Iterator<Item = Notice> + use<> {
        // EC2 goes on listing an event for some time after it has ended, and says so only in the description.
        let is_open = |event: &String| !event.starts_with("[Completed]") && !event.starts_with("[Cancel");
        let maintenance = if self.events.iter().any(is_open) { Notice::Maintenance } else { Notice::NoMaintenance };
        let checks = if self.is_impaired { Notice::Impaired } else { Notice::NotImpaired };
        (!self.events.is_empty()).then_some(maintenance).into_iter().chain([checks])
    }
}

/// What a message from the queue means.
#[derive(Debug, PartialEq)]
pub enum Message {
    /// Each with the id of its instance.
    Notices(Vec<(String, Notice)>),
    StateChange(String),
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Event {
    source: String,
    #[serde(rename = "detail-type")]
    kind: String,
    detail: Detail,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Detail {
    #[serde(rename = "instance-id")]
    instance: String,
    service: String,
    event_type_category: String,
    status_code: String,
    affected_entities: Vec<Entity>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Entity {
    entity_value: String,
    status: String,
}

/// `None` for any other message. That includes rebalance recommendations, which are only advice and replace no node.
pub fn read(body: &str) -> Option<Message> {
    let Event { source, kind, detail } = serde_json::from_str(body).ok()?;
    let notice = match (source.as_str(), kind.as_str()) {
        ("aws.ec2", "EC2 Instance State-change Notification") => return Some(Message::StateChange(detail.instance)),
        ("aws.ec2", "EC2 Spot Instance Interruption Warning") => Notice::SpotInterruption,
        ("aws.ec2", "EC2 Capacity Reservation Instance Interruption Warning") => Notice::ReservationInterruption,
        ("aws.health", "AWS Health Event")
            if detail.service == "EC2" && detail.event_type_category == "scheduledChange" =>
        {
            let notice = |entity: Entity| {
                let is_over = detail.status_code == "closed" || entity.status == "RESOLVED";
                (entity.entity_value, if is_over { Notice::NoMaintenance } else { Notice::Maintenance })
            };
            return Some(Message::Notices(detail.affected_entities.into_iter().map(notice).collect()));
        }
        _ => return None,
    };
    Some(Message::Notices(vec![(detail.instance, notice)]))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_health_event_that_is_over_withdraws_its_maintenance() {
        for (event, entity, notice) in [
            ("upcoming", "PENDING", Notice::Maintenance),
            ("open", "RESOLVED", Notice::NoMaintenance),
            ("closed", "", Notice::NoMaintenance),
        ] {
            let detail = json!({
                "service": "EC2", "eventTypeCategory": "scheduledChange", "statusCode": event,
                "affectedEntities": [{"entityValue": "i-1", "status": entity}],
            });
            let body = json!({"source": "aws.health", "detail-type": "AWS Health Event", "detail": detail});
            assert_eq!(read(&body.to_string()), Some(Message::Notices(vec![("i-1".to_owned(), notice)])), "{event}");
        }
    }
}
