//! The start and the end of each node, with its cause, and the bounded record of the ends.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use super::snapshot::Snapshot;
use crate::api::{
    machine::Machine,
    names::{annotation, label},
    problem::shortened,
    reason::Reason,
    status::Cause,
    time::{Time, format_duration, minutes},
};

const KEPT_FOR: Duration = minutes(90 * 24 * 60);
const MOST_PER_POOL: usize = 1000;
const MOST_IN_ALL: usize = 3000;

/// Why a node was removed. The names are part of drover's interface, and `docs/runbooks.md` explains each.
#[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr, strum::VariantArray)]
pub enum RemovalCause {
    Rollout,
    ScaleDown,
    MaxAge,
    ZoneEvacuation,
    Maintenance,
    CapacityType,
    Repair,
    Requested,
    Quarantine,
    Interruption,
    Failure,
    PoolDeleted,
    MachineDeleted,
}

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
        let (cause, message) = match &machine.status.pool.predecessor {
            Some(predecessor) => ("Replacement", format!("it replaces Machine {}", predecessor.name)),
            None if machine.set_key().is_some() => ("ScaleUp", "its pool needed another node".to_owned()),
            None => ("MachineCreated", "its Machine was created".to_owned()),
        };
        Self::Added(Entry::new(snapshot, machine, cause, &message, now))
    }

    pub fn removed(snapshot: &Snapshot, machine: &Machine, now: Time) -> Self {
        let (cause, message) = why_removed(snapshot, machine, now);
        Self::Removed(Entry::new(snapshot, machine, cause.into(), &message, now))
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

/// Why a Machine that is being deleted, or is about to be, has to go.
pub fn why_removed(snapshot: &Snapshot, machine: &Machine, now: Time) -> (RemovalCause, String) {
    let (pool, note) = (&machine.status.pool, |key| machine.meta.annotation(key));
    let set = snapshot.set_of(machine);
    let policy = snapshot.pool_spec_of(machine).map(|spec| &spec.policy);
    let is_rolled = pool.retired == Some(Reason::Rollout);
    let newer_set = pool.replaced_by.as_ref().filter(|name| machine.set_key().is_none_or(|own| own.name != **name));
    let evacuated_zone = machine.zone().filter(|zone| policy.is_some_and(|policy| policy.evacuates(zone)));
    let passed_age = policy.and_then(|policy| policy.max_age).filter(|age| now >= machine.started_at() + *age);

    if let Some(why) = note(annotation::QUARANTINE_RELEASED) {
        (RemovalCause::Quarantine, why.to_owned())
    } else if let Some(notice) = note(annotation::INTERRUPTED) {
        (RemovalCause::Interruption, notice.to_owned())
    } else if let Some(failure) = machine.failure() {
        (RemovalCause::Failure, failure.message)
    } else if pool.retired == Some(Reason::ScaleDown) {
        let is_marked = note(annotation::DELETE_MACHINE).is_some();
        let why = if is_marked {
            "it was marked for deletion, as cluster-autoscaler does"
        } else {
            "the pool had more Machines than it needed"
        };
        (RemovalCause::ScaleDown, why.to_owned())
    } else if let Some(set) = newer_set.filter(|_| is_rolled) {
        (RemovalCause::Rollout, format!("the template changed to that of MachineSet {set}"))
    } else if let Some(why) = note(annotation::REPLACE).filter(|why| *why != "false") {
        let cause = if pool.repaired { RemovalCause::Repair } else { RemovalCause::Requested };
        (cause, if why == "true" { "an admin asked for its replacement" } else { why }.to_owned())
    } else if let Some(notice) = note(annotation::SCHEDULED_MAINTENANCE) {
        (RemovalCause::Maintenance, notice.to_owned())
    } else if let Some(zone) = evacuated_zone {
        (RemovalCause::ZoneEvacuation, format!("its zone {zone} is evacuated"))
    } else if let Some(age) = passed_age.filter(|_| is_rolled) {
        (RemovalCause::MaxAge, format!("it was older than {}", format_duration(age)))
    } else if is_rolled && pool.replaced_by.is_some() {
        (RemovalCause::CapacityType, "its pool needed another capacity type or instance type".to_owned())
    } else if is_rolled {
        // The first release did not record which set replaced a Machine.
        (RemovalCause::Rollout, "it was outdated".to_owned())
    } else if machine.set_key().is_some() && set.is_none_or(|set| set.meta.deleted.is_some()) {
        (RemovalCause::PoolDeleted, "its pool or its MachineSet was deleted".to_owned())
    } else {
        (RemovalCause::MachineDeleted, "its Machine was deleted".to_owned())
    }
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
    use serde_json::{Value, json};

    use super::*;
    use crate::api::{fixtures::decode, names::API_VERSION};

    const NOW: Time = Time(100 * 86_400);

    #[test]
    fn each_way_to_remove_a_node_has_its_cause() {
        let cause = |policy: Value, annotations: Value, status: Value| {
            let mut snapshot = Snapshot::default();
            snapshot.sets.replace(decode(&json!({"metadata": {"name": "own", "uid": "own", "annotations": policy}})));
            let owner = json!({"apiVersion": API_VERSION, "kind": "MachineSet", "name": "own", "uid": "own", "controller": true});
            let metadata = json!({"annotations": annotations, "ownerReferences": [owner]});
            let machine = json!({"metadata": metadata, "spec": {"providerID": "aws:///zone-1a/i-1"}, "status": status});
            why_removed(&snapshot, &decode(&machine), NOW).0
        };
        let none = || json!({});
        let rolled_by = |set: &str| json!({"pool": {"retired": "Rollout", "replacedBy": set}});
        let max_age = || json!({annotation::MAX_AGE: "30d"});
        let replace = || json!({annotation::REPLACE: "true"});
        for (expected, policy, annotations, status) in [
            (RemovalCause::Rollout, max_age(), none(), rolled_by("newer")),
            (RemovalCause::MaxAge, max_age(), none(), rolled_by("own")),
            (RemovalCause::CapacityType, none(), none(), rolled_by("own")),
            (RemovalCause::ZoneEvacuation, json!({annotation::EVACUATE_ZONES: "zone-1a"}), none(), rolled_by("own")),
            (RemovalCause::Maintenance, none(), json!({annotation::SCHEDULED_MAINTENANCE: "a"}), rolled_by("own")),
            (RemovalCause::ScaleDown, none(), none(), json!({"pool": {"retired": "ScaleDown"}})),
            (RemovalCause::Requested, none(), replace(), none()),
            (RemovalCause::Repair, none(), replace(), json!({"pool": {"repaired": true}})),
            (RemovalCause::Failure, none(), none(), json!({"failureReason": "InstanceTerminated"})),
            (RemovalCause::Interruption, none(), json!({annotation::INTERRUPTED: "a"}), json!({"failureReason": "A"})),
            (RemovalCause::MachineDeleted, max_age(), json!({annotation::REPLACE: "false"}), none()),
        ] {
            assert_eq!(cause(policy, annotations, status), expected);
        }
    }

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
