//! What the API server would refuse, by the CRDs' own schemas.

use std::sync::LazyLock;

use serde_json::{Map, Value, json};

use crate::api::{
    crd,
    problem::{Problems, nearest, shortened},
};

static DEFINITIONS: LazyLock<[Value; 3]> = LazyLock::new(crd::definitions);

pub fn kinds() -> impl Iterator<Item = &'static str> {
    DEFINITIONS.iter().filter_map(|definition| definition["spec"]["names"]["kind"].as_str())
}

/// Reports each value that does not fit the schema, and converts or removes it, so that the rest can still be decoded.
pub fn conform(object: &mut Value, problems: &mut Problems) {
    let Some(definition) = DEFINITIONS.iter().find(|it| it["spec"]["names"]["kind"] == object["kind"]) else { return };
    let mut schema = definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"].clone();
    // A CRD's schema does not describe apiVersion and kind, and the API server ignores a status in a manifest.
    for key in ["apiVersion", "kind", "status"] {
        schema["properties"][key] = json!({});
    }
    schema["properties"]["metadata"] = metadata_schema();
    fit(object, &schema, "", problems);
}

pub fn metadata_schema() -> Value {
    let text = json!({"type": "string"});
    let map = json!({"type": "object", "additionalProperties": text});
    json!({"type": "object", "properties": {
        "name": text, "generateName": text, "namespace": text, "labels": map, "annotations": map,
        "finalizers": {"type": "array", "items": text}, "ownerReferences": {"type": "array"},
        "uid": text, "resourceVersion": text, "generation": {"type": "integer"}, "selfLink": {}, "managedFields": {},
        "creationTimestamp": {}, "deletionTimestamp": {}, "deletionGracePeriodSeconds": {},
    }})
}

/// Whether the value can stay.
fn fit(value: &mut Value, schema: &Value, path: &str, problems: &mut Problems) -> bool {
    let fault = match (schema["type"].as_str(), &mut *value) {
        (_, Value::Null) => return false,
        (Some("object"), Value::Object(fields)) => {
            fit_fields(fields, schema, path, problems);
            None
        }
        (Some("array"), Value::Array(items)) => {
            let mut paths = (0..).map(|index| format!("{path}[{index}]"));
            items.retain_mut(|item| fit(item, &schema["items"], &paths.next().unwrap_or_default(), problems));
            None
        }
        (Some("string"), Value::Number(_) | Value::Bool(_)) => {
            let fix = if path.ends_with(".kubelet") {
                r#"write all three numbers, such as 1.34.3, or on EKS "1.34" in quotes"#
            } else {
                "put it in quotes"
            };
            problems.add(path, format!("must be text; {fix}"));
            *value = value.to_string().into();
            None
        }
        (Some("string"), Value::String(text)) => {
            schema["enum"].as_array().filter(|words| !words.iter().any(|word| word == text.as_str())).map(|words| {
                let words: Vec<_> = words.iter().filter_map(Value::as_str).filter(|word| !word.is_empty()).collect();
                format!("is not supported; use {}", words.join(" or "))
            })
        }
        (Some("integer"), _) => {
            let bound = |name: &str| schema[name].as_f64();
            let (least, most) = (bound("minimum").unwrap_or(0.0), bound("maximum").unwrap_or(i32::MAX.into()));
            let fits = value.is_i64() && value.as_f64().is_some_and(|number| (least..=most).contains(&number));
            let quotes = if value.is_string() { ", without quotes" } else { "" };
            (!fits).then(|| format!("must be a whole number from {least} to {most}{quotes}"))
        }
        (Some("boolean"), Value::Bool(_)) => None,
        (Some("boolean"), _) => Some("must be true or false, without quotes".to_owned()),
        (Some("object"), _) => Some("must be a map of fields; check its indentation".to_owned()),
        (Some("array"), _) => Some("must be a list; start each item with a dash".to_owned()),
        (Some("string"), _) => Some("must be text, not a map or list; check its indentation".to_owned()),
        (_, other) if schema["x-kubernetes-int-or-string"] == true && !other.is_string() && !other.is_i64() => {
            Some("must be a whole number, or a percentage such as \"25%\"".to_owned())
        }
        _ => None,
    };
    fault.map(|message| problems.add(path, message)).is_none()
}

fn fit_fields(fields: &mut Map<String, Value>, schema: &Value, path: &str, problems: &mut Problems) {
    let below = |key: &str| if path.is_empty() { key.to_owned() } else { format!("{path}.{key}") };
    for key in schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str) {
        if fields.get(key).is_none_or(Value::is_null) {
            problems.add(below(key), "is required; add it");
        }
    }
    fields.retain(|key, value| match (schema["properties"].get(key), schema.get("additionalProperties")) {
        (Some(inner), _) => fit(value, inner, &below(key), problems),
        (None, Some(inner)) => fit(value, inner, &format!("{path}[{key}]"), problems),
        (None, None) if schema["x-kubernetes-preserve-unknown-fields"] == true => true,
        (None, None) => {
            let known = schema["properties"].as_object().into_iter().flat_map(Map::keys).map(String::as_str);
            let fix = nearest(key, known)
                .map_or_else(|| "remove it, or check its indentation".to_owned(), |it| format!("did you mean {it}?"));
            problems.add(below(&shortened(key, 64)), format!("unknown field; {fix}"));
            false
        }
    });
}
