//! Handing a cluster from upstream to drover, and back. Each plan follows from the cluster as it is,
//! so a migration that was cut short goes on where it stopped.

pub mod back;
mod carry;
pub mod forward;
mod kubeone;
mod outlook;
pub mod templates;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::{
    api::{
        builtin::{DEPLOYMENT, MUTATING_WEBHOOKS},
        config_var::SourceKind,
        deployment::MachineDeployment,
        instance_spec::Identity,
        machine::Machine,
        machine_set::MachineSet,
        names::{self, SYSTEM_NAMESPACE, label, tag},
        node_spec::Template,
        object::{Key, Kind, StringMap, merge_patch},
        time::{Time, seconds},
    },
    commands::{
        controller_deployment::{ControllerDeployment, Sources},
        controllers::Controllers,
        json::{items, key_of, text},
    },
    plan::{instance::Instance, snapshot::Snapshot, store::Index},
};

impl Controllers {
    /// The Secrets and ConfigMaps that a plan may read.
    pub fn sources(&self) -> Vec<(SourceKind, Key)> {
        let logins = self.upstream().filter_map(|it| carry::login_source(&it.flag(carry::REGISTRY_LOGINS)?));
        let own = [names::MIGRATED_SECRET, names::MIGRATED_KEYS_SECRET];
        let own = own.map(|name| (SourceKind::Secret, Key::new(SYSTEM_NAMESPACE, name)));
        self.upstream().chain(&self.drover).flat_map(ControllerDeployment::sources).chain(logins).chain(own).collect()
    }

    /// Fills in the keys and role that the controllers use, so that EC2 shows us what it shows them.
    pub fn complete(&self, identity: &mut Identity, sources: &Sources) {
        for deployment in self.drover.iter().chain(&self.machine_controller) {
            deployment.fill_in_credentials(identity, sources);
        }
    }
}

/// Everything that a migration is decided from.
#[derive(Default)]
pub struct Observation {
    pub now: Time,
    pub controllers: Controllers,
    pub pods: Vec<Value>,
    pub webhooks: Vec<Value>,
    /// `null` if there is none.
    pub lease: Value,
    pub sources: Sources,
    pub snapshot: Snapshot,
    /// For each Machine that drover would manage: its account, or why EC2 could not be asked.
    pub accounts: BTreeMap<Key, Result<Identity, String>>,
    /// Read only on the way back.
    pub documents: templates::Documents,
    /// Live instances with a `Machine-UID` tag or drover's own, by id.
    instances: BTreeMap<String, Instance>,
    ids_by_machine_uid: BTreeMap<String, Vec<String>>,
}

impl Observation {
    pub fn add_instance(&mut self, instance: Instance) {
        if !instance.state.is_ending() && !self.instances.contains_key(&instance.id) {
            let uid = instance.tag(tag::MACHINE_UID).unwrap_or_default().to_owned();
            self.ids_by_machine_uid.entry(uid).or_default().push(instance.id.clone());
            self.instances.insert(instance.id.clone(), instance);
        }
    }

    fn tagged_for(&self, machine_uid: &str) -> impl Iterator<Item = &Instance> + use<'_> {
        self.ids_by_machine_uid.get(machine_uid).into_iter().flatten().filter_map(|id| self.instances.get(id))
    }

    /// The Machines for which EC2 has answered. Each other account becomes a blocker.
    fn reachable_machines(&self, plan: &mut Plan) -> Vec<(&Machine, &Identity)> {
        let mut machines = Vec::new();
        for machine in self.snapshot.machines.all() {
            match self.accounts.get(&machine.meta.key) {
                Some(Ok(identity)) => machines.push((&**machine, identity)),
                Some(Err(why)) => plan.block(Some("ec2"), format!("cannot ask EC2 about some Machines: {why}")),
                None => {}
            }
        }
        machines
    }

    pub fn lease_holder(&self) -> Option<&str> {
        let spec = &self.lease["spec"];
        let renewed: Time = serde_json::from_value(spec["renewTime"].clone()).ok()?;
        // Allow twice the duration, because the holder's clock may differ from this machine's.
        let lasts = seconds(spec["leaseDurationSeconds"].as_u64().unwrap_or(15) * 2);
        Some(text(&spec["holderIdentity"])).filter(|holder| !holder.is_empty() && self.now < renewed + lasts)
    }

    pub fn drover_leads(&self) -> bool {
        self.lease_holder().is_some_and(|holder| holder.starts_with(names::LEASE_HOLDER_PREFIX))
    }

    /// Why machine-controller is not acting on the Machines, or `None` if it is.
    pub fn why_upstream_is_idle(&self) -> Option<String> {
        let controller = self.controllers.machine_controller.as_ref().filter(|it| it.replicas() > 0);
        let Some(controller) = controller else { return Some("it has no replicas".to_owned()) };
        let why_not_ready = controller.why_not_ready(&self.pods);
        if !controller.takes_the_lease() {
            return why_not_ready;
        }
        let leads = self.lease_holder().is_some() && !self.drover_leads();
        (!leads).then(|| why_not_ready.unwrap_or_else(|| "it has not taken the Lease".to_owned()))
    }

    fn sets_of(&self, deployment_uid: &str) -> impl Iterator<Item = &MachineSet> + use<'_> {
        let sets = self.snapshot.sets.by(&Index::Owner(deployment_uid.to_owned()));
        sets.map(|set| &**set).filter(|set| set.meta.deleted.is_none())
    }

    /// The MachineSet that drover would treat as current for this template.
    fn current_set(&self, deployment_uid: &str, template: &Template) -> Option<&MachineSet> {
        let alike = self.sets_of(deployment_uid).filter(|set| set.spec.template.means_the_same_as(template));
        alike.max_by_key(|set| (set.revision(), set.meta.created))
    }

    /// How many of the pool's Machines a rollout has yet to replace.
    fn outdated_machines(&self, deployment: &MachineDeployment) -> usize {
        let uid = &deployment.meta.uid;
        let current = self.current_set(uid, &deployment.spec.template).map(|set| &set.meta.uid);
        let old_sets = self.sets_of(uid).filter(|set| Some(&set.meta.uid) != current);
        let machines = old_sets.flat_map(|set| self.snapshot.machines_owned_by(&set.meta.uid));
        machines.filter(|machine| !machine.is_deleting_or_retired()).count()
    }

    fn await_stop(&self, deployment: &ControllerDeployment) -> Option<MigrationStep> {
        let is_running = self.pods.iter().any(|pod| deployment.runs(pod));
        is_running.then(|| MigrationStep::wait(format!("the pods of Deployment {} to end", deployment.name())))
    }

    /// Switches upstream's webhooks for drover's kinds off or on. Off, they select a label that nothing has.
    fn switch_webhooks(&self, on: bool) -> Vec<MigrationStep> {
        let nothing = selects_nothing();
        let switch = |before: &Value| {
            let mut after = before.clone();
            let webhooks = after["webhooks"].as_array_mut()?;
            for webhook in webhooks.iter_mut().filter(|webhook| is_upstreams(webhook)) {
                if is_off(webhook) == on {
                    let mut rules = items(&webhook["objectSelector"]["matchExpressions"]).to_vec();
                    rules.retain(|rule| *rule != nothing);
                    rules.extend((!on).then(|| nothing.clone()));
                    webhook["objectSelector"]["matchExpressions"] = rules.into();
                }
            }
            let name = key_of(before).name;
            let description = format!("switch {} the webhook {name}", if on { "on" } else { "off" });
            MigrationStep::edit(description, MUTATING_WEBHOOKS, before, &after)
        };
        self.webhooks.iter().filter_map(switch).collect()
    }
}

fn selects_nothing() -> Value {
    json!({ "key": label::WEBHOOK_OFF, "operator": "Exists" })
}

fn is_off(webhook: &Value) -> bool {
    items(&webhook["objectSelector"]["matchExpressions"]).contains(&selects_nothing())
}

fn is_upstreams(webhook: &Value) -> bool {
    let covers_us = |rule: &Value| items(&rule["apiGroups"]).iter().any(|group| group == names::GROUP);
    let is_theirs = is_named(webhook, "machine-controller") || is_named(webhook, "operating-system-manager");
    is_theirs && items(&webhook["rules"]).iter().any(covers_us)
}

fn is_named(webhook: &Value, program: &str) -> bool {
    [&webhook["name"], &webhook["clientConfig"]["service"]["name"]].iter().any(|name| text(name).contains(program))
}

pub enum Effect {
    Create(Kind, Value),
    /// A JSON merge patch.
    Patch(Kind, Key, Value),
    /// Unlike a patch, this can store a `null`.
    Replace(Kind, Value),
    Tag(Identity, String, StringMap),
}

/// A step with no effects is a wait.
pub struct MigrationStep {
    pub description: String,
    pub effects: Vec<Effect>,
}

impl MigrationStep {
    fn wait(what: String) -> Self {
        Self { description: format!("wait for {what}"), effects: Vec::new() }
    }

    fn unless_empty(description: String, effects: Vec<Effect>) -> Option<Self> {
        (!effects.is_empty()).then_some(Self { description, effects })
    }

    fn edit(description: String, kind: Kind, before: &Value, after: &Value) -> Option<Self> {
        let mut patch = merge_patch(before, after)?;
        patch["metadata"]["resourceVersion"] = before["metadata"]["resourceVersion"].clone();
        Some(Self { description, effects: vec![Effect::Patch(kind, key_of(before), patch)] })
    }

    fn scale(deployment: &ControllerDeployment, on: bool) -> Option<Self> {
        let mut after = deployment.clone();
        if on {
            after.start()
        } else {
            after.stop()
        }
        let description = format!("{} Deployment {}", if on { "start" } else { "stop" }, deployment.name());
        Self::edit(description, DEPLOYMENT, &deployment.to_json(), &after.to_json())
    }
}

/// Something that stops the migration until the admin fixes or accepts it.
#[derive(Debug, PartialEq)]
pub struct Blocker {
    /// The name by which `--accept` passes over it, if it may be passed over.
    pub name: Option<String>,
    pub description: String,
}

#[derive(Default)]
pub struct Plan {
    /// Whether drover or upstream has replicas.
    pub has_running_controller: bool,
    /// What is there, and what will be different afterwards.
    pub findings: Vec<String>,
    pub blockers: Vec<Blocker>,
    /// Only the first step is applied. The plan is then made again.
    pub steps: Vec<MigrationStep>,
}

impl Plan {
    fn new(controllers: &Controllers) -> Self {
        Self {
            has_running_controller: controllers.drover_is_running() || controllers.upstream_is_running(),
            ..Self::default()
        }
    }

    fn block(&mut self, name: Option<&str>, description: String) {
        let blocker = Blocker { name: name.map(str::to_owned), description };
        if !self.blockers.contains(&blocker) {
            self.blockers.push(blocker);
        }
    }
}
