//! The pools, sets and Machines that are to be restored.

use serde_json::{Value, json};

use crate::{
    api::{
        deployment::MachineDeployment,
        instance_spec::AccountSpec,
        machine::Machine,
        machine_set::MachineSet,
        names::annotation,
        object::{Key, Object},
    },
    plan::snapshot::Snapshot,
};

/// An object of the files.
pub struct Saved<K> {
    pub object: K,
    /// What creates it again. The old owner references are left out, or the garbage collector would delete it.
    pub manifest: Value,
}

#[derive(Default)]
pub struct Backup {
    pub deployments: Vec<Saved<MachineDeployment>>,
    pub sets: Vec<Saved<MachineSet>>,
    pub machines: Vec<Saved<Machine>>,
}

impl<K: Object> Saved<K> {
    /// `stored` is what `object` was decoded from.
    pub fn new(object: K, stored: &Value) -> Self {
        let Key { namespace, name } = &object.meta().key;
        let mut annotations = stored["metadata"]["annotations"].as_object().cloned().unwrap_or_default();
        annotations.remove(annotation::RESTORING);
        let metadata =
            json!({ "name": name, "namespace": namespace, "labels": object.meta().labels, "annotations": annotations });
        let manifest = json!({ "apiVersion": K::KIND.api_version, "kind": K::KIND.name, "metadata": metadata, "spec": stored["spec"] });
        Self { object, manifest }
    }
}

impl Backup {
    pub fn is_empty(&self) -> bool {
        self.deployments.is_empty() && self.sets.is_empty() && self.machines.is_empty()
    }

    pub fn deployment_keys(&self) -> impl Iterator<Item = &Key> {
        self.deployments.iter().map(|saved| &saved.object.meta.key)
    }

    /// The accounts that can hold the instances, each with an object that uses it. A deployment's empty sets do not
    /// count, because the admin may have revoked their keys.
    pub fn accounts(&self, snapshot: &Snapshot) -> Vec<(AccountSpec, Key)> {
        let in_cluster = self.deployment_keys().filter_map(|key| snapshot.deployments.get(key)).map(|it| &**it);
        let deployments = self.deployments.iter().map(|it| &it.object).chain(in_cluster);
        let lone_sets = self.sets.iter().map(|it| &it.object).filter(|set| set.deployment_key().is_none());
        let templates = deployments.map(|it| (&it.spec, &it.meta)).chain(lone_sets.map(|it| (&it.spec, &it.meta)));
        let machines = self.machines.iter().map(|it| (&it.object.spec, &it.object.meta));
        let mut accounts: Vec<(AccountSpec, Key)> = Vec::new();
        for (spec, meta) in templates.map(|(pool, meta)| (&pool.template.spec, meta)).chain(machines) {
            if accounts.iter().all(|(known, _)| *known != spec.provider.account) {
                accounts.push((spec.provider.account.clone(), meta.key.clone()));
            }
        }
        accounts
    }
}
