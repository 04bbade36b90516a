//! Making and adopting a pool's sets and Machines.
//!
//! Names are derived, not random: a create that is repeated after a lost reply, or by a second leader,
//! meets its own first result instead of adding another.

use std::{sync::Arc, time::Duration};

use sha2::{Digest, Sha256};

use crate::{
    api::{
        deployment::MachineDeployment,
        labels,
        machine::Machine,
        machine_set::{MachineSet, PoolSpec},
        names::{annotation, finalizer, is_kubelet_setting, label},
        node_spec::Template,
        object::{Key, Meta, Object, StringMap},
        policy::{InPlace, Policy},
        status::{MachinePoolStatus, MachineStatus, SetStatus, condition, phase},
        time::{Time, minutes},
    },
    plan::{
        machine::{binding, summarize},
        saved_lookups::SavedLookups,
        snapshot::Snapshot,
        store::Index,
        write::{self, Write},
    },
};

/// No vowels and no digits that look like them, so that no name spells a word.
const ALPHABET: &[u8] = b"bcdfghjklmnpqrstvwxz2456789";
const EMPTY_SET_GOES_WITHIN: Duration = minutes(2);

fn digest(seed: &str, number: u64) -> [u8; 32] {
    Sha256::digest(format!("{seed} {number}")).into()
}

fn spelled(digest: &[u8]) -> String {
    digest.iter().map(|byte| char::from(ALPHABET[usize::from(*byte) % ALPHABET.len()])).collect()
}

fn child_key(parent: &Key, digest: &[u8]) -> Key {
    let suffix = spelled(digest);
    let stem: String = parent.name.chars().take(252 - suffix.len()).collect();
    Key::new(&parent.namespace, format!("{}-{suffix}", stem.trim_end_matches('.')))
}

/// The deployment's template as a set carries it.
pub fn set_template(deployment: &MachineDeployment, hash: Option<&String>) -> Template {
    let template = &deployment.spec.template;
    let mut labels = template.labels.clone();
    labels.extend(hash.map(|hash| (label::TEMPLATE_HASH.to_owned(), hash.clone())));
    Template { labels, annotations: template.annotations.clone(), spec: template.spec.for_child() }
}

/// The value of the annotation that says which template a set was given.
pub fn template_digest(deployment: &MachineDeployment) -> String {
    let [a, b, c, d, e, f, g, h, ..] = digest(&deployment.spec.template.fingerprint(), 0);
    format!("{:016x}", u64::from_be_bytes([a, b, c, d, e, f, g, h]))
}

/// The names that a set for the deployment's template may have, each with its hash label.
pub fn set_keys(deployment: &MachineDeployment) -> impl Iterator<Item = (Key, String)> {
    let fingerprint = deployment.spec.template.fingerprint();
    (0..).map(move |number| {
        let [a, b, c, d, rest @ ..] = digest(&fingerprint, number);
        (child_key(&deployment.meta.key, &rest[..10]), u32::from_be_bytes([a, b, c, d]).to_string())
    })
}

/// A new, empty set for the deployment's template, with the revision after that of `newest`. `None` while an empty set
/// that is being deleted still has the name.
pub fn new_set(
    snapshot: &Snapshot,
    deployment: &MachineDeployment,
    newest: Option<&MachineSet>,
    now: Time,
) -> Option<MachineSet> {
    // If this plan took the next name and a later plan took this one, one template would get two sets.
    let is_vanishing = |set: &Arc<MachineSet>| {
        set.meta.deleted.is_some_and(|deleted| now < deleted + EMPTY_SET_GOES_WITHIN)
            && snapshot.machines_owned_by(&set.meta.uid).next().is_none()
    };
    let mut names = set_keys(deployment).map(|(key, hash)| (snapshot.sets.get(&key), key, hash));
    let (None, key, hash) = names.find(|(holder, ..)| holder.is_none_or(is_vanishing))? else { return None };
    let template = set_template(deployment, Some(&hash));
    let mut selector = deployment.spec.selector.clone();
    selector.match_labels.get_or_insert_default().insert(label::TEMPLATE_HASH.to_owned(), hash);
    let mut meta = Meta {
        key,
        labels: template.labels.clone(),
        finalizers: vec![finalizer::FOREGROUND.to_owned()],
        owners: vec![deployment.as_controller()],
        ..Meta::default()
    };
    meta.annotate(annotation::REVISION, newest.map_or(0, MachineSet::revision) + 1);
    meta.annotate(annotation::TEMPLATE_DIGEST, template_digest(deployment));
    if let Some(newest) = newest {
        SavedLookups::of(&newest.meta).for_successor().store(&mut meta);
        if let Some(replicas) = newest.meta.annotation(annotation::DESIRED_REPLICAS) {
            meta.annotate(annotation::DESIRED_REPLICAS, replicas);
        }
    }
    let spec = PoolSpec { replicas: Some(0), selector, template, policy: Policy::default(), ..deployment.spec.clone() };
    Some(MachineSet { meta, spec, delete_policy: None, status: SetStatus::default() })
}

/// The names for a set's next Machines, each with the value that the set's name counter has once that name is used.
pub fn machine_keys<'a>(snapshot: &'a Snapshot, set: &'a MachineSet) -> impl Iterator<Item = (Key, u64)> + 'a {
    let used = set.number(annotation::NAMES_USED).unwrap_or(0);
    let keys = (used..).map(|number| (child_key(&set.meta.key, &digest(&set.meta.uid, number)[..5]), number + 1));
    keys.filter(|(key, _)| snapshot.machines.get(key).is_none())
}

/// A new Machine is created with its finalizers and its first status, which saves two writes for each Machine.
pub fn new_machine(
    key: Key,
    set: &MachineSet,
    pool_annotations: &StringMap,
    pool_status: MachinePoolStatus,
    now: Time,
) -> Machine {
    let template = &set.spec.template;
    let meta = Meta {
        key,
        labels: template.labels.clone(),
        annotations: machine_annotations(template, pool_annotations),
        owners: vec![set.as_controller()],
        ..Meta::default()
    };
    let mut status = MachineStatus { phase: phase::PENDING.to_owned(), pool: pool_status, ..MachineStatus::default() };
    status.conditions.set(condition::LAUNCHED, false, binding::waiting_for_launch(), now);
    let spec = template.spec.for_child();
    let mut machine = Machine { meta, spec, instance_name: None, provider_id: None, status, earlier_status: None };
    summarize(&mut machine, now);
    // drover would never remove its finalizers from a Machine that it ignores.
    if !machine.is_ignored() {
        machine.meta.finalizers = vec![finalizer::INSTANCE.to_owned(), finalizer::NODE.to_owned()];
        machine.meta.annotate(annotation::MANAGED, true);
    }
    machine
}

pub fn machine_annotations(template: &Template, of_pool: &StringMap) -> StringMap {
    kubelet_settings(of_pool).chain(&template.annotations).map(|(key, value)| (key.clone(), value.clone())).collect()
}

pub fn kubelet_settings(annotations: &StringMap) -> impl Iterator<Item = (&String, &String)> {
    annotations.iter().filter(|(key, _)| is_kubelet_setting(key))
}

/// The id of an update of the Machine to the set, which begins now.
pub fn update_id(machine: &Machine, set: &str, now: Time) -> String {
    spelled(&digest(&format!("{} {set} {now}", machine.meta.uid), machine.meta.version.0)[..12])
}

fn is_adoptable(meta: &Meta, by: &PoolSpec) -> bool {
    meta.deleted.is_none() && labels::selects(&by.selector, &meta.labels)
}

/// Sets that a deployment made and that have lost their owner, as after `--cascade=orphan` or a restore.
pub fn adopt_sets(snapshot: &Snapshot, deployment: &MachineDeployment) -> Vec<Write> {
    let ownerless = snapshot.sets.by(&Index::Ownerless(deployment.meta.key.namespace.clone()));
    ownerless
        .filter(|set| set.meta.labels.contains_key(label::TEMPLATE_HASH) && is_adoptable(&set.meta, &deployment.spec))
        .filter_map(|set| write::edit(set, |set| set.meta.owners.push(deployment.as_controller())))
        .collect()
}

pub fn adopt_machines(snapshot: &Snapshot, sets: &[&Arc<MachineSet>]) -> Vec<Write> {
    let Some(namespace) = sets.first().map(|set| set.meta.key.namespace.clone()) else { return Vec::new() };
    let adopt = |machine: &Arc<Machine>| {
        let set = sets.iter().find(|set| set.meta.deleted.is_none() && is_adoptable(&machine.meta, &set.spec))?;
        write::edit(machine, |machine| machine.meta.owners.push(set.as_controller()))
    };
    ownerless_machines(snapshot, &namespace).filter_map(adopt).collect()
}

/// Gives a new set the Machines of a deleted set that had the same template under another hash label. The labels differ
/// if the template was changed in place, or if upstream made the deleted set.
pub fn adopt_from_former_set(snapshot: &Snapshot, deployment: &MachineDeployment, set: &MachineSet) -> Vec<Write> {
    // Once the set has made Machines of its own, a Machine without an owner is one that the admin took out of the pool.
    let is_new = set.number(annotation::NAMES_USED).is_none();
    let template = &set.spec.template;
    let Some(hash) = template.labels.get(label::TEMPLATE_HASH).filter(|_| is_new) else { return Vec::new() };
    let contains = |all: &StringMap, part: &StringMap| part.iter().all(|(key, value)| all.get(key) == Some(value));
    let adopt = |machine: &Arc<Machine>| {
        let mut adopted = Machine::clone(machine);
        adopted.meta.labels.insert(label::TEMPLATE_HASH.to_owned(), hash.clone()).filter(|former| former != hash)?;
        adopted.meta.owners.push(set.as_controller());
        let has_template = contains(&adopted.meta.labels, &template.labels)
            && contains(&adopted.meta.annotations, &template.annotations)
            && machine.spec.launches_like(&template.spec)
            && (deployment.spec.policy.in_place != InPlace::Nothing || machine.spec.means_the_same_as(&template.spec));
        write::update(machine, adopted).filter(|_| has_template && machine.meta.deleted.is_none())
    };
    ownerless_machines(snapshot, &set.meta.key.namespace).filter_map(adopt).collect()
}

/// The deployment's Machines whose set has gone. The cache may not show yet that the set released them as it went.
pub fn machines_of_missing_sets(snapshot: &Snapshot, deployment: &MachineDeployment) -> Vec<Key> {
    let has_missing_set = |machine: &&Arc<Machine>| {
        machine.meta.key.namespace == deployment.meta.key.namespace
            && machine.set_key().is_some()
            && snapshot.set_of(machine).is_none()
            && is_adoptable(&machine.meta, &deployment.spec)
    };
    snapshot.machines.all().filter(has_missing_set).map(|machine| machine.meta.key.clone()).collect()
}

fn ownerless_machines<'a>(snapshot: &'a Snapshot, namespace: &str) -> impl Iterator<Item = &'a Arc<Machine>> + use<'a> {
    snapshot.machines.by(&Index::Ownerless(namespace.to_owned())).filter(|machine| !machine.is_ignored())
}
