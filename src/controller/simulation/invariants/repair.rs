//! Repair replaces only a node that has been unhealthy for long enough, and that holds nothing which somebody wants.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use serde_json::Value;
use tokio::time::Instant;

use crate::{
    api::time::{Time, minutes},
    plan::instance::State,
    process::now,
    simulation::{admin::is_in_pool, api_server::Resource, object::KubeObject, world::World},
};

const DEFAULT_REPAIR_AFTER: Duration = minutes(15);
/// A Machine also counts as not Ready while a policy refuses the writes to its Node, which lasts no longer than this.
const LONGEST_REFUSAL: Duration = minutes(4);

/// By instance id, when its latest illness began and whether that still lasts.
#[derive(Default)]
pub struct Illnesses(BTreeMap<String, (Time, bool)>);

impl World {
    pub fn sample_health(&mut self) {
        let ready = self.api.all(Resource::Node).filter(|node| node.is_ready());
        let ready = ready.filter(|node| node.condition("KernelDeadlock")["status"] != "True");
        let ready: BTreeSet<_> = ready.filter_map(|node| node.instance_id()).collect();
        for id in self.kubelets.keys() {
            let is_ill = !ready.contains(id.as_str()) || self.ec2.notices.impaired.contains(id);
            let has_joined = self.kubelets[id].registered_at.is_some();
            match self.audit.illnesses.0.get_mut(id) {
                Some((_, lasts)) if *lasts || !is_ill => *lasts = is_ill,
                _ if is_ill && has_joined => _ = self.audit.illnesses.0.insert(id.clone(), (now(), true)),
                _ => {}
            }
        }
    }

    pub fn exempt_machine_of(&mut self, instance: &str) {
        self.audit.exempt.insert(self.ec2.instances[instance].machine_uid.clone());
    }

    pub(super) fn check_repair(&mut self, machine: &Value, informed_until: Instant) {
        let (name, id) = (machine.name(), machine.instance_id().unwrap_or_default());
        let was_asked_for = is_in_pool(machine) && self.audit.applied_since(informed_until).any(|pool| pool.has_repair);
        let ill_since = self.audit.illnesses.0.get(id).map(|(since, _)| *since);
        let is_due = ill_since.is_some_and(|since| self.has_run_down(since - LONGEST_REFUSAL, DEFAULT_REPAIR_AFTER));
        let was_ill = ill_since.is_some() || self.audit.has_refused_a_request || !machine.is_ready();
        self.require((was_asked_for && was_ill) || is_due, || {
            format!("{name} is repaired, and is ill since {ill_since:?}")
        });

        let instance = &self.ec2.instances[id];
        let by_person = instance.described.state_reason.as_ref().is_some_and(|(code, _)| code.starts_with("Client."));
        let was_stopped = instance.state() == State::Stopped && by_person;
        let has_volume = self.api.all(Resource::Volume).any(|volume| volume.name() == id);
        self.require(!was_stopped || was_asked_for, || format!("{name} is repaired, and somebody stopped it"));
        self.require(!has_volume, || format!("{name} is repaired, and holds a local volume"));
    }
}
