//! A pool whose nodes run without their Machines is not scaled until `drover restore` has given them back.

use std::sync::Arc;

use crate::{
    api::{
        machine::Machine,
        machine_set::MachineSet,
        names::{annotation, label},
        node::Node,
        object::Meta,
        reason::Reason,
        status::Cause,
    },
    plan::{counted, listed, snapshot::Snapshot},
};

/// Why the pool must wait, if it must. `is_copy` says that the pool has made nothing yet, and already has the annotations
/// that a controller writes.
pub(super) fn awaited(snapshot: &Snapshot, pool: &Meta, sets: &[&Arc<MachineSet>], is_copy: bool) -> Option<Cause> {
    unrestored_machines(snapshot, pool, sets).or_else(|| is_copy.then(|| former_nodes(snapshot, pool))?)
}

/// A pool that was applied from a backup would launch a second node for each of those that it had.
fn former_nodes(snapshot: &Snapshot, pool: &Meta) -> Option<Cause> {
    let prefix = format!("{}/", pool.key.namespace);
    let is_unclaimed = |node: &&Arc<Node>| {
        // A Machine of the former pool came with the backup, or is lost and still cached, unless it is removing its Node.
        let is_removing_it = |it: &Machine| it.meta.created < node.meta.created && it.meta.deleted.is_some();
        let claims_it = |it: &Arc<Machine>| !is_of_former_pool(snapshot, pool, it) || is_removing_it(it);
        node.meta.labels.get(label::POOL) == Some(&pool.key.name)
            && node.meta.annotation(annotation::MACHINE).is_some_and(|machine| machine.starts_with(&prefix))
            && node.meta.annotation(annotation::ABANDONED) != Some("true")
            && node.is_ready()
            && !snapshot.machines_related_to(node).any(claims_it)
    };
    let names = listed(snapshot.nodes.all().filter(is_unclaimed).map(|node| node.meta.name()));
    (!names.is_empty()).then(|| {
        let message = format!(
            "the pool was applied from a backup, and its Nodes {names} run without Machines; run `drover restore -f` \
             with that file, or annotate the Nodes {}=true to launch new ones",
            annotation::ABANDONED
        );
        Cause::new(Reason::AppliedFromBackup, message)
    })
}

fn is_of_former_pool(snapshot: &Snapshot, pool: &Meta, machine: &Machine) -> bool {
    let owner = snapshot.set_of(machine).and_then(|set| set.meta.controller());
    snapshot.has_lost_its_set(machine) || owner.is_some_and(|it| it.name == pool.name() && it.uid != pool.uid)
}

/// `drover restore` creates a pool before its Machines, and the cache must show all of them. A value that is not a number
/// holds the pool until somebody removes it.
fn unrestored_machines(snapshot: &Snapshot, pool: &Meta, sets: &[&Arc<MachineSet>]) -> Option<Cause> {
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
