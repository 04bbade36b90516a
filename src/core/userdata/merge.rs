//! Merges an admin's settings over drover's.

use serde_json::{Value, json};

/// Merges maps key by key, and replaces any other value. A null or an empty map changes nothing.
pub fn overlay(base: &mut Value, settings: Value) {
    match settings {
        Value::Null => {}
        Value::Object(settings) => {
            let is_set = |value: &Value| !value.is_null() && value.as_object().is_none_or(|map| !map.is_empty());
            for (key, value) in settings.into_iter().filter(|(_, value)| is_set(value)) {
                if !base.is_object() {
                    *base = json!({});
                }
                overlay(&mut base[key], value);
            }
        }
        value => *base = value,
    }
}
