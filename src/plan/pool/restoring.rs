//! `drover restore` creates a pool before its Machines. The pool is not scaled until the cache shows all of them.

use std::sync::Arc;

use crate::{
    api::{machine_set::MachineSet, names::annotation, object::Meta, reason::Reason, status::Cause},
    plan::{counted, snapshot::Snapshot},
};

/// Why the pool must wait, if it must. A value that is not a number holds the pool until somebody removes it.
pub(super) fn awaited(snapshot: &Snapshot, pool: &Meta, sets: &[&Arc<MachineSet>]) -> Option<Cause> {
    let expected = pool.annotation(annotation::RESTORING)?.parse().unwrap_or(usize::MAX);
    let machines = sets.iter().flat_map(|set| snapshot.machines_owned_by(&set.meta.uid));
    let restored = machines.filter(|machine| machine.instance_id().is_some() && machine.meta.deleted.is_none()).count();
    let message = || {
        format!(
            "waiting for `drover restore`, which has restored {} so far; if that command has ended, run it again or \
             remove the annotation {}",
            counted(restored, "Machine"),
            annotation::RESTORING
        )
    };
    (restored < expected).then(|| Cause::new(Reason::Restoring, message()))
}
