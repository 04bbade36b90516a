//! Whether the cluster's CRDs would store all that this version reads and writes.

use serde_json::Value;

use crate::commands::json::{items, text};

/// The fields of the `shipped` CRD that the `live` one would silently drop.
pub fn pruned_fields(shipped: &Value, live: &Value) -> Vec<String> {
    let version = &shipped["spec"]["versions"][0];
    let mut pruned = Vec::new();
    if let Some(served) = items(&live["spec"]["versions"]).iter().find(|it| it["name"] == version["name"]) {
        let [wanted, present] = [version, served].map(|it| &it["schema"]["openAPIV3Schema"]);
        compare(wanted, present, text(&shipped["spec"]["names"]["kind"]), &mut pruned);
    }
    pruned
}

fn compare(wanted: &Value, present: &Value, path: &str, pruned: &mut Vec<String>) {
    let keeps_all = present["x-kubernetes-preserve-unknown-fields"] == true;
    for (name, field) in wanted["properties"].as_object().into_iter().flatten() {
        let is_built_in = !path.contains('.') && ["apiVersion", "kind", "metadata"].contains(&name.as_str());
        match present["properties"].get(name) {
            Some(stored) => compare(field, stored, &format!("{path}.{name}"), pruned),
            None if keeps_all || is_built_in => {}
            None => pruned.push(format!("{path}.{name}")),
        }
    }
    if let Some((item, stored)) = wanted.get("items").zip(present.get("items")) {
        compare(item, stored, path, pruned);
    }
}
