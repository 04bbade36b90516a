//! A pool whose nodes run without their Machines is not scaled until `drover restore` or `drover adopt` has made those.

use std::{collections::BTreeSet, sync::Arc};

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
    plan::{listed, snapshot::Snapshot, takeover},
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

/// A pool is held before its Machines are created, and the cache must show all of them. A value that cannot be read holds
/// the pool until somebody removes it.
fn unrestored_machines(snapshot: &Snapshot, pool: &Meta, sets: &[&Arc<MachineSet>]) -> Option<Cause> {
    let written = pool.annotation(annotation::RESTORING)?;
    let machines = sets.iter().flat_map(|set| snapshot.machines_owned_by(&set.meta.uid));
    let bound: BTreeSet<_> = machines.filter_map(|machine| machine.instance_id()).collect();
    let awaited = match (takeover::awaited_instances(pool), written.parse::<usize>()) {
        (Some(instances), _) => Some(listed(instances.difference(&bound))).filter(|ids| !ids.is_empty())?,
        // 0.2.0 stored how many Machines the pool would have.
        (None, Ok(count)) if bound.len() >= count => return None,
        (None, _) => "its instances".to_owned(),
    };
    let message = format!(
        "waiting for `drover restore` or `drover adopt` to create the Machines of {awaited}; if that command has ended, \
         run it again or remove the annotation {}",
        annotation::RESTORING
    );
    Some(Cause::new(Reason::Restoring, message))
}
