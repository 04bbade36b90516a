//! Shorthands for Kubernetes objects that are kept as JSON.

use serde_json::{Value, json};

use crate::api::object::Key;

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub fn key_of(object: &Value) -> Key {
    Key::new(text(&object["metadata"]["namespace"]), text(&object["metadata"]["name"]))
}

/// The value at this path, for writing. Missing maps along the path are created.
pub fn slot<'a>(object: &'a mut Value, path: &[&str]) -> &'a mut Value {
    path.iter().fold(object, |place, key| {
        if !place.is_object() {
            *place = json!({});
        }
        &mut place[*key]
    })
}
