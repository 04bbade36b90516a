//! The start and the end of each node, with its cause, and the bounded record of the ends.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use super::snapshot::Snapshot;
use crate::api::{
    machine::Machine,
    names::label,
    problem::shortened,
    reason::Reason,
    status::Cause,
    time::{Time, format_duration, minutes},
};

const KEPT_FOR: Duration = minutes(90 * 24 * 60);
const MOST_PER_POOL: usize = 1000;
const MOST_IN_ALL: usize = 3000;

/// One node's start or end. Stored entries have this form, so a member may be added and never renamed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Entry {
    pub time: Time,
    pub namespace: String,
    /// It is empty for a lone Machine.
    pub pool: String,
    pub machine: String,
    /// It is empty if no Node ever registered.
    pub node: String,
    pub instance: String,
    pub image: String,
    /// The time since the instance's launch.
    pub age_seconds: u64,
    pub cause: String,
    pub message: String,
}

#[derive(Clone, Debug)]
pub enum NodeChange {
    Added(Entry),
    Removed(Entry),
}

impl NodeChange {
    pub fn added(snapshot: &Snapshot, machine: &Machine, now: Time) -> Self {
        let (cause, message) = match machine.status.pool.predecessor.as_ref().filter(|it| !it.name.is_empty()) {
            Some(predecessor) => ("Replacement", format!("it replaces Machine {}", predecessor.name)),
            None if machine.set_key().is_some() => ("ScaleUp", "its pool needed another node".to_owned()),
            None => ("MachineCreated", "its Machine was created".to_owned()),
        };
        Self::Added(Entry::new(snapshot, machine, cause, &message, now))
    }

    pub fn removed(snapshot: &Snapshot, machine: &Machine, now: Time) -> Option<Self> {
        let removal = machine.removal()?;
        Some(Self::Removed(Entry::new(snapshot, machine, &removal.cause, &removal.message, now)))
    }

    pub fn entry(&self) -> &Entry {
        let (Self::Added(entry) | Self::Removed(entry)) = self;
        entry
    }

    /// The reason and the message of its Event.
    pub fn cause(&self) -> Cause {
        let Entry { pool, machine, node, instance, image, age_seconds, cause, message, .. } = self.entry();
        let (reason, verb) = match self {
            Self::Added(_) => (Reason::NodeAdded, "joined"),
            Self::Removed(_) => (Reason::NodeRemoved, "was removed"),
        };
        let subject = if node.is_empty() { "an instance without a Node".to_owned() } else { format!("Node {node}") };
        let age = format_duration(Duration::from_secs(*age_seconds));
        let pool = if pool.is_empty() { String::new() } else { format!("pool {pool}, ") };
        let details = format!("{pool}Machine {machine}, instance {instance}, image {image}, age {age}");
        Cause::new(reason, format!("{subject} {verb} ({cause}): {message}; {details}"))
    }
}

impl Entry {
    fn new(snapshot: &Snapshot, machine: &Machine, cause: &str, message: &str, now: Time) -> Self {
        Self {
            time: now,
            namespace: machine.meta.key.namespace.clone(),
            pool: pool_name(snapshot, machine).unwrap_or_default(),
            machine: machine.meta.name().to_owned(),
            node: machine.node_name().unwrap_or_default().to_owned(),
            instance: machine.instance_id().unwrap_or_default().to_owned(),
            image: machine.status.instance.as_ref().map(|instance| instance.image.clone()).unwrap_or_default(),
            age_seconds: now.since(machine.started_at()).as_secs(),
            cause: cause.to_owned(),
            message: shortened(message, 200),
        }
    }
}

/// The Node's label serves for a Machine whose set is gone, or that is quarantined.
fn pool_name(snapshot: &Snapshot, machine: &Machine) -> Option<String> {
    snapshot.pool_name_of(machine).or_else(|| snapshot.node_of(machine)?.meta.labels.get(label::POOL).cloned())
}

/// Adds `new` to the record, which is oldest first, and drops what is beyond the limits.
pub fn append(mut record: Vec<Entry>, new: &[Entry], now: Time) -> Vec<Entry> {
    // A write whose reply was lost is repeated, so the record may have these entries already.
    record.retain(|entry| !new.iter().any(|other| other.instance == entry.instance));
    record.extend_from_slice(new);
    let mut counts = BTreeMap::<_, usize>::new();
    let is_within_share = |entry: &Entry| {
        let count = counts.entry((entry.namespace.clone(), entry.pool.clone())).or_default();
        *count += 1;
        *count <= MOST_PER_POOL
    };
    let recent = record.into_iter().rev().filter(|entry| now.since(entry.time) <= KEPT_FOR);
    let mut kept: Vec<_> = recent.filter(is_within_share).take(MOST_IN_ALL).collect();
    kept.reverse();
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Time = Time(100 * 86_400);

    #[test]
    fn the_record_is_bounded_and_a_busy_pool_does_not_push_another_out() {
        let entry = |pool: &str, number: usize, time| Entry {
            pool: pool.to_owned(),
            instance: format!("i-{pool}{number}"),
            time,
            ..Entry::default()
        };
        let many = |pool: &'static str| (0..1500).map(move |number| entry(pool, number, NOW));
        let quiet = entry("quiet", 1, NOW - minutes(60));
        let record = append(vec![entry("expired", 0, Time(0)), quiet.clone()], &Vec::from_iter(many("busy")), NOW);
        assert_eq!((record.len(), &record[0], record[1].instance.as_str()), (1001, &quiet, "i-busy500"));
        assert_eq!(append(record.clone(), &record[1000..], NOW), record);
        assert_eq!(append(record, &Vec::from_iter(["a", "b", "c"].into_iter().flat_map(many)), NOW).len(), MOST_IN_ALL);
    }
}
