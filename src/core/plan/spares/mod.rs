//! Spares: stopped instances that have a node's software and images, and that a launch can start.
//!
//! A spare has no Machine. Its MachineSet lists it in an annotation, and has a finalizer for as long as it has any.

pub mod choice;
pub mod review;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{launch::record::Record, pool::children, snapshot::Snapshot};
use crate::api::{
    machine::Machine,
    machine_set::{MachineSet, PoolSpec},
    names::{annotation, finalizer},
    object::Meta,
    reason::Reason,
    status::{Cause, MachinePoolStatus},
    time::Time,
};

/// Stored as JSON in the `drover/spares` annotation.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spares {
    /// The UID of the set. A copy of the set, as from a backup, must not take the original's instances for its own.
    pub owner: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub instances: Vec<Spare>,
    /// It is stored before the call, so that a crash cannot hide its instances.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub launch: Option<SpareLaunch>,
    /// Why the set lacks spares.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub problem: Option<(Reason, String)>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spare {
    pub id: String,
    pub zone: String,
    pub subnet: String,
    #[serde(rename = "type")]
    pub instance_type: String,
    /// The digest of the request that a launch into its subnet had.
    pub request: String,
    /// The digest of the images that it was to pull.
    pub images: String,
    pub launched_at: Time,
    /// Whether it has finished its setup and stopped.
    #[serde(rename = "ready")]
    pub is_ready: bool,
}

/// A call of RunInstances whose instances have not all been seen.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SpareLaunch {
    pub client_token: String,
    pub count: usize,
    /// The ids of those that have been seen. One may have been terminated since.
    pub seen: Vec<String>,
    /// What each will be, apart from its id.
    pub spare: Spare,
}

impl Spares {
    pub fn of(meta: &Meta) -> Self {
        let stored = meta.annotation(annotation::SPARES).and_then(|text| serde_json::from_str::<Self>(text).ok());
        let none = || Self { owner: meta.uid.clone(), ..Self::default() };
        stored.filter(|spares| spares.owner == meta.uid).unwrap_or_else(none)
    }

    /// `is_wanted` keeps the finalizer while the set has no spare for the moment.
    pub fn store(&self, meta: &mut Meta, is_wanted: bool) {
        let is_empty = self.instances.is_empty() && self.launch.is_none();
        match is_empty && (self.problem.is_none() || !is_wanted) {
            true => drop(meta.annotations.remove(annotation::SPARES)),
            false => meta.annotate(annotation::SPARES, json!(self)),
        }
        if is_empty && !is_wanted {
            meta.finalizers.retain(|name| name != finalizer::SPARES);
        } else if !meta.has_finalizer(finalizer::SPARES) && meta.deleted.is_none() {
            meta.finalizers.push(finalizer::SPARES.to_owned());
        }
    }

    pub fn warning(&self) -> Option<Cause> {
        let (reason, message) = self.problem.as_ref()?;
        Some(Cause::new(reason.clone(), format!("the pool lacks spares: {message}")))
    }
}

/// The metadata and the spec that the admin writes for the set's pool.
pub fn pool_of<'a>(snapshot: &'a Snapshot, set: &'a MachineSet) -> Option<(&'a Meta, &'a PoolSpec)> {
    match set.deployment_key() {
        Some(key) => snapshot.deployments.get(&key).map(|pool| (&pool.meta, &pool.spec)),
        None => Some((&set.meta, &set.spec)),
    }
}

pub fn has_any(set: &MachineSet) -> bool {
    set.meta.has_finalizer(finalizer::SPARES)
}

/// How many spares the set is to have. They move to a new template only when its rollout has ended, because until then
/// the pool may grow with the former one.
pub fn wanted(snapshot: &Snapshot, set: &MachineSet) -> usize {
    let Some((meta, spec)) = pool_of(snapshot, set) else { return 0 };
    let is_in_use = match set.deployment_key().and_then(|key| snapshot.deployments.get(&key)) {
        Some(pool) if !pool.is_observed() || pool.status.rollout.is_some() => has_any(set),
        Some(pool) => snapshot.latest_set_of(pool).is_some_and(|latest| latest.meta.uid == set.meta.uid),
        None => true,
    };
    let is_alive = meta.deleted.is_none() && set.meta.deleted.is_none();
    let is_possible = set.spec.has_valid_template && set.spec.template.spec.provider.why_no_spares().is_none();
    if is_in_use && is_alive && is_possible { spec.policy.warm_replicas } else { 0 }
}

/// A Machine like the one that the set would get next. It is never created.
pub fn next_machine(snapshot: &Snapshot, set: &MachineSet, now: Time) -> Option<Arc<Machine>> {
    let (meta, pool) = pool_of(snapshot, set)?;
    let machine =
        children::new_machine(set.meta.key.clone(), set, &meta.annotations, MachinePoolStatus::default(), now);
    Some(Arc::new(Machine { spec: set.spec.template.spec.with_values_of(&pool.template.spec), ..machine }))
}

/// Whether the instance is a node, or a launch of this owner is making it one. It is then never a spare again.
pub fn is_taken(snapshot: &Snapshot, owner: &str, id: &str) -> bool {
    let launches = snapshot.records.get(&Record::key(owner)).into_iter().flat_map(|record| &record.launches);
    launches.flat_map(|launch| &launch.spares).any(|spare| spare.id == id)
        || snapshot.machines_with_instance(id).next().is_some()
        || snapshot.nodes_with_instance(id).next().is_some()
}
