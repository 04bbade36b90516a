//! The causes that a Machine shows by itself, and that therefore also apply to one without a pool.

use crate::{
    api::{machine::Machine, names::annotation},
    plan::snapshot::Snapshot,
};

pub(super) fn quarantine(_: &Snapshot, machine: &Machine) -> Option<String> {
    machine.meta.annotations.get(annotation::QUARANTINE).cloned()
}

pub(super) fn interruption(_: &Snapshot, machine: &Machine) -> Option<String> {
    machine.meta.annotation(annotation::INTERRUPTED).map(str::to_owned)
}

pub(super) fn failure(_: &Snapshot, machine: &Machine) -> Option<String> {
    machine.failure().map(|failure| failure.message)
}

pub(super) fn pool_deleted(snapshot: &Snapshot, machine: &Machine) -> Option<String> {
    let has_gone = || machine.set_key().is_some() && !snapshot.has_pool(machine);
    (machine.meta.deleted.is_some() && has_gone()).then(|| "its pool or its MachineSet was deleted".to_owned())
}

pub(super) fn machine_deleted(_: &Snapshot, machine: &Machine) -> Option<String> {
    machine.meta.deleted.map(|_| "its Machine was deleted".to_owned())
}
