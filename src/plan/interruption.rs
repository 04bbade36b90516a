//! What a message from the interruption queue means.

use serde::Deserialize;

#[derive(Debug, PartialEq)]
pub enum Notice {
    /// EC2 is about to take these instances.
    Interruption {
        instances: Vec<String>,
        why: &'static str,
    },
    /// EC2 will stop or reboot these instances in some days.
    Maintenance(Vec<String>),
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
    affected_entities: Vec<Entity>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Entity {
    entity_value: String,
}

/// `None` for any other message. That includes rebalance recommendations, which are only advice and replace no node.
pub fn read(body: &str) -> Option<Notice> {
    let Event { source, kind, detail } = serde_json::from_str(body).ok()?;
    let (instances, why) = match (source.as_str(), kind.as_str()) {
        ("aws.ec2", "EC2 Instance State-change Notification") => return Some(Notice::StateChange(detail.instance)),
        ("aws.ec2", "EC2 Spot Instance Interruption Warning") => {
            (vec![detail.instance], "EC2 is reclaiming the spot instance")
        }
        ("aws.ec2", "EC2 Capacity Reservation Instance Interruption Warning") => {
            (vec![detail.instance], "EC2 is reclaiming the reserved capacity")
        }
        ("aws.health", "AWS Health Event")
            if detail.service == "EC2" && detail.event_type_category == "scheduledChange" =>
        {
            let entities = detail.affected_entities.into_iter().map(|entity| entity.entity_value);
            return Some(Notice::Maintenance(entities.collect()));
        }
        _ => return None,
    };
    Some(Notice::Interruption { instances, why })
}
