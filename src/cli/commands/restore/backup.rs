//! The pools, sets and Machines in the files that are given to `drover restore`.

use std::collections::BTreeMap;

use anyhow::anyhow;

use crate::{
    api::object::{Key, Object, object_name},
    commands::manifest::{Manifest, decode, is_kind},
    plan::restore::backup::{Backup, Saved},
};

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
            saved.insert(object.meta().key.clone(), Saved::new(object, stored));
        }
    }
    Ok(saved.into_values().collect())
}

pub fn read(manifests: &[Manifest]) -> anyhow::Result<Backup> {
    let backup =
        Backup { deployments: read_all(manifests)?, sets: read_all(manifests)?, machines: read_all(manifests)? };
    let deployments = backup.deployments.iter().map(|it| (&it.object.meta, &it.object.spec));
    let sets = backup.sets.iter().map(|it| (&it.object.meta, &it.object.spec));
    match deployments.chain(sets).find(|(_, spec)| spec.is_unreadable) {
        Some((meta, spec)) => Err(anyhow!("{}: {}", meta.key, spec.problems)),
        None => Ok(backup),
    }
}
