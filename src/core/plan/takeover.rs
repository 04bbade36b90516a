//! Gives running instances Machines, for `drover restore` and `drover adopt`.
//!
//! The pool is held first, so that it launches nothing for the Machines that are yet to come. The controller then binds
//! each Machine with `binding::adopt`, as it does one whose instance upstream launched.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::ObjectReference;
use serde_json::Value;

use super::instance::Instance;
use crate::api::{
    machine::{Machine, instance_id_in},
    machine_set::MachineSet,
    names::{annotation, finalizer},
    node::Node,
    object::{Key, Kind, Meta, Object},
    reason::Reason,
    status::{Cause, MachinePoolStatus, MachineStatus, condition, phase},
    time::Time,
};

pub enum Effect {
    /// An owner that the plan also creates has an empty UID.
    Create(Kind, Value),
    Patch(Kind, Key, Value),
    Delete(Kind, Key),
}

pub struct Step<E = Effect> {
    pub description: String,
    pub effect: E,
}

pub struct Plan<E = Effect> {
    pub steps: Vec<Step<E>>,
    /// What the command leaves alone, and what drover will do afterwards.
    pub notes: Vec<String>,
}

impl<E> Default for Plan<E> {
    fn default() -> Self {
        Self { steps: Vec::new(), notes: Vec::new() }
    }
}

impl<E> Plan<E> {
    pub fn step(&mut self, description: String, effect: E) {
        self.steps.push(Step { description, effect });
    }
}

/// The value of `drover/restoring` that holds a pool until these instances have Machines. Without any, it is null.
pub fn hold<'a>(instances: impl IntoIterator<Item = &'a str>) -> Value {
    Some(Vec::from_iter(instances).join(",")).filter(|ids| !ids.is_empty()).into()
}

/// The instances for which the pool is held. `None` if it is not held, or by another kind of value.
pub fn awaited_instances(pool: &Meta) -> Option<BTreeSet<&str>> {
    pool.annotation(annotation::RESTORING)?.split(',').map(instance_id_in).collect()
}

/// The name is the same in every run, so that a repeated create meets its first result.
pub fn machine_key(set: &MachineSet, instance: &Instance) -> Key {
    Key::new(&set.meta.key.namespace, format!("{}-{}", set.meta.name(), instance.id.trim_start_matches("i-")))
}

pub fn create_machine(mut machine: Machine, instance: &Instance, node: Option<&Node>, now: Time) -> Step {
    let meta = &mut machine.meta;
    meta.owners.retain(|owner| owner.kind == MachineSet::KIND.name);
    meta.annotations.retain(|key, _| ![annotation::REPLACE, annotation::PROVIDER_ID].contains(&key.as_str()));
    meta.finalizers = vec![finalizer::INSTANCE.to_owned(), finalizer::NODE.to_owned()];
    meta.annotate(annotation::MANAGED, true);
    machine.provider_id = Some(instance.provider_id());
    // With a Node's name the Machine counts as having joined, so neither the join timeout nor a rollout takes it.
    let name = node.map_or(instance.private_dns_name.as_str(), |node| node.meta.name());
    machine.status = MachineStatus {
        phase: phase::RUNNING.to_owned(),
        node_ref: Some(Box::new(ObjectReference { name: Some(name.to_owned()), ..ObjectReference::default() })),
        pool: MachinePoolStatus { policy: machine.status.pool.policy, ..MachinePoolStatus::default() },
        ..MachineStatus::default()
    };
    let looking = Cause::new(Reason::LookingForInstance, format!("looking for instance {}", instance.id));
    machine.status.conditions.set(condition::READY, false, looking, now);
    Step {
        description: format!("create Machine {} for instance {} and Node {name}", machine.meta.key, instance.id),
        effect: Effect::Create(Machine::KIND, machine.document()),
    }
}
