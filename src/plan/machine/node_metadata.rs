//! The labels, annotations and taints that a Machine gives its Node.

use serde::{Deserialize, Serialize};

use crate::api::{
    host::Taint,
    machine::Machine,
    names::{annotation, label, taint},
    node::Node,
    object::StringMap,
};

/// What the spec said when it was last applied, kept on the Node. Only differences from it are applied
/// later, so that an admin's edit stays, and so does the removal of a start-up taint.
#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Applied {
    #[serde(skip_serializing_if = "StringMap::is_empty")]
    labels: StringMap,
    #[serde(skip_serializing_if = "StringMap::is_empty")]
    annotations: StringMap,
    /// Values by `key:effect`.
    #[serde(skip_serializing_if = "StringMap::is_empty")]
    taints: StringMap,
}

fn taint_map(taints: &[Taint]) -> StringMap {
    taints.iter().map(|taint| (format!("{}:{}", taint.key, taint.effect), taint.value.clone())).collect()
}

fn merge(actual: &mut StringMap, applied: Option<&StringMap>, wanted: &StringMap, enforce: bool) {
    for (key, value) in applied.into_iter().flatten().filter(|(key, _)| !wanted.contains_key(*key)) {
        if enforce || actual.get(key) == Some(value) {
            actual.remove(key);
        }
    }
    for (key, value) in wanted {
        let is_due = applied.map_or(!actual.contains_key(key), |applied| applied.get(key) != Some(value));
        if enforce || is_due {
            actual.insert(key.clone(), value.clone());
        }
    }
}

pub fn synced(node: &Node, machine: &Machine) -> Node {
    let mut node = node.clone();
    let mut taints = taint_map(&node.taints);
    // An invalid spec is not applied: decoding may have dropped some of its entries, and the API server may refuse
    // others.
    if machine.spec.problems.0.is_empty() {
        apply_spec(&mut node, &mut taints, machine);
    }
    let labels = &mut node.meta.labels;
    labels.insert(label::OWNED_BY.to_owned(), machine.meta.uid.clone());
    if let Some(system) = machine.spec.provider.system {
        labels.entry(label::OPERATING_SYSTEM.to_owned()).or_insert_with(|| system.name().to_owned());
    }
    if machine.status.instance.as_ref().is_some_and(|instance| instance.spot) {
        labels.entry(label::SPOT.to_owned()).or_insert_with(|| label::SPOT_VALUE.to_owned());
    }
    node.meta.annotate(annotation::MACHINE, &machine.meta.key);

    let outdated = format!("{}:PreferNoSchedule", taint::OUTDATED);
    if machine.status.pool.outdated {
        taints.entry(outdated).or_default();
    } else {
        taints.remove(&outdated);
    }
    // Taints that stay keep their position and their `timeAdded`, so that an unchanged Node is not written.
    node.taints.retain(|taint| {
        let key = format!("{}:{}", taint.key, taint.effect);
        taints.get(&key) == Some(&taint.value) && taints.remove(&key).is_some()
    });
    node.taints.extend(taints.into_iter().filter_map(|(name, value)| {
        let (key, effect) = name.rsplit_once(':')?;
        Some(Taint { key: key.to_owned(), value, effect: effect.to_owned(), time_added: None })
    }));
    node
}

fn apply_spec(node: &mut Node, taints: &mut StringMap, machine: &Machine) {
    let spec = &machine.spec;
    let wanted =
        Applied { labels: spec.labels.clone(), annotations: spec.annotations.clone(), taints: taint_map(&spec.taints) };
    let applied: Option<Applied> =
        node.meta.annotation(annotation::APPLIED_METADATA).and_then(|text| serde_json::from_str(text).ok());
    let enforce = machine.policy().reconcile_node_metadata;
    merge(&mut node.meta.labels, applied.as_ref().map(|it| &it.labels), &wanted.labels, enforce);
    merge(&mut node.meta.annotations, applied.as_ref().map(|it| &it.annotations), &wanted.annotations, enforce);
    merge(taints, applied.as_ref().map(|it| &it.taints), &wanted.taints, enforce);
    if applied.as_ref() != Some(&wanted) {
        node.meta.annotate(annotation::APPLIED_METADATA, serde_json::json!(wanted));
    }
}
