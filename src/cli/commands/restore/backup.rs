//! The pools, sets and Machines in the files that are given to `drover restore`.

use std::collections::BTreeMap;

use anyhow::anyhow;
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
    commands::{
        manifest::{Manifest, decode, is_kind},
        target::object_name,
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

fn read_all<K: Object>(manifests: &[Manifest]) -> anyhow::Result<Vec<Saved<K>>> {
    // Of two objects with one name, the later wins, as it does with `kubectl apply`.
    let mut saved = BTreeMap::new();
    for file in manifests {
        for stored in file.objects.iter().filter(|object| is_kind::<K>(object)) {
            let explain =
                |why: String| anyhow!("{}: {} {}: {why}", file.source, K::KIND.name, stored["metadata"]["name"]);
            let object: K = decode(stored).map_err(|problem| explain(problem.to_string()))?;
            let Key { namespace, name } = &object.meta().key;
            for (field, text) in [("name", name), ("namespace", namespace)] {
                object_name(text).map_err(|why| explain(format!("metadata.{field}: {why}")))?;
            }
            let mut annotations = stored["metadata"]["annotations"].as_object().cloned().unwrap_or_default();
            annotations.remove(annotation::RESTORING);
            let metadata = json!({ "name": name, "namespace": namespace, "labels": object.meta().labels, "annotations": annotations });
            let manifest = json!({ "apiVersion": K::KIND.api_version, "kind": K::KIND.name, "metadata": metadata, "spec": stored["spec"] });
            saved.insert(object.meta().key.clone(), Saved { object, manifest });
        }
    }
    Ok(saved.into_values().collect())
}

impl Backup {
    pub fn read(manifests: &[Manifest]) -> anyhow::Result<Self> {
        let backup =
            Self { deployments: read_all(manifests)?, sets: read_all(manifests)?, machines: read_all(manifests)? };
        let deployments = backup.deployments.iter().map(|it| (&it.object.meta, &it.object.spec));
        let sets = backup.sets.iter().map(|it| (&it.object.meta, &it.object.spec));
        match deployments.chain(sets).find(|(_, spec)| spec.is_unreadable) {
            Some((meta, spec)) => Err(anyhow!("{}: {}", meta.key, spec.problems)),
            None => Ok(backup),
        }
    }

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
