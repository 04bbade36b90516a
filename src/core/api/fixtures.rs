//! Manifests for the tests of all three crates.

use serde_json::{Value, json};

use super::object::Object;

pub fn decode<K: Object>(manifest: &Value) -> K {
    K::decode(serde_json::from_value(manifest.clone()).unwrap())
}

/// Like a merge patch, but `null` is kept as a value.
pub fn overlaid(mut base: Value, patch: Value) -> Value {
    match patch {
        Value::Object(entries) if base.is_object() => {
            for (key, value) in entries {
                base[&key] = overlaid(base[&key].take(), value);
            }
            base
        }
        other => other,
    }
}

pub fn machine_spec(cloud: Value) -> Value {
    let cloud = overlaid(json!({"region": "eu-central-1", "instanceType": "t3.large"}), cloud);
    let provider = json!({"cloudProvider": "aws", "operatingSystem": "ubuntu", "cloudProviderSpec": cloud});
    json!({"versions": {"kubelet": "1.33.4"}, "providerSpec": {"value": provider}})
}

pub fn deployment(patch: Value) -> Value {
    let template = json!({"metadata": {"labels": {"pool": "web"}}, "spec": machine_spec(json!({}))});
    let spec = json!({"replicas": 3, "selector": {"matchLabels": {"pool": "web"}}, "template": template});
    overlaid(
        json!({"metadata": {"namespace": "pools", "name": "web", "uid": "web", "generation": 1}, "spec": spec}),
        patch,
    )
}
