//! JSON schemas of `providerSpec.value`, made from the table.

use schemars::{Schema, SchemaGenerator, json_schema};
use serde_json::{Map, Value, json};

use super::{Field, Section, top_level, types::Shape};

/// The schema with types, choices, limits, defaults and descriptions at every level.
///
/// It describes the documented way to write a spec. The reader accepts more: keys and choices in any case, numbers and
/// booleans as text, and references in place of values.
pub fn typed() -> Value {
    of_shape(&Shape::Object(top_level::FIELDS))
}

/// The schema in the CRDs, which must accept all that the reader does. So it names and describes fields without types.
pub fn for_crd(_: &mut SchemaGenerator) -> Schema {
    let typed = typed();
    let mut properties = untyped_properties(&typed);
    let (cloud, system) = (top_level::CLOUD_PROVIDER_SPEC.name, top_level::OPERATING_SYSTEM_SPEC.name);
    for name in [cloud, system] {
        properties[name]["properties"] = untyped_properties(&typed["properties"][name]);
    }
    properties[cloud]["type"] = "object".into();
    json_schema!({
        "type": "object",
        "nullable": true,
        "x-kubernetes-preserve-unknown-fields": true,
        "properties": properties,
    })
}

fn untyped_properties(typed: &Value) -> Value {
    let untyped = |field: &Value| json!({ "description": field["description"], "nullable": true, "x-kubernetes-preserve-unknown-fields": true });
    let properties = typed["properties"].as_object().into_iter().flatten();
    properties.map(|(name, field)| (name.clone(), untyped(field))).collect()
}

fn of_shape(shape: &Shape) -> Value {
    match shape {
        Shape::Text => json!({ "type": "string" }),
        Shape::Amount => json!({ "type": ["integer", "string"] }),
        Shape::Flag => json!({ "type": "boolean" }),
        Shape::Number(range) => json!({ "type": "integer", "minimum": range.start(), "maximum": range.end() }),
        Shape::Choice(words) => json!({ "type": "string", "enum": words }),
        Shape::List { item, limit: None, .. } => json!({ "type": "array", "items": of_shape(item) }),
        Shape::List { item, limit, .. } => json!({ "type": "array", "items": of_shape(item), "maxItems": limit }),
        Shape::Object(section) => of_section(section),
        Shape::Tags { limit } => {
            json!({ "type": "object", "additionalProperties": { "type": "string" }, "maxProperties": limit })
        }
        Shape::Document => json!({ "type": "object" }),
        Shape::Unused => json!({}),
    }
}

fn of_section(section: Section) -> Value {
    let properties: Map<_, _> = section.iter().map(|field| (field.name.to_owned(), of_field(field))).collect();
    let required: Vec<_> = section.iter().filter(|field| field.required.is_some()).map(|field| field.name).collect();
    json!({ "type": "object", "properties": properties, "required": required, "additionalProperties": false })
}

fn of_field(field: &Field) -> Value {
    let shape = field.shape();
    let mut schema = of_shape(&shape);
    schema["description"] = description(field).into();
    if let Some(default) = field.default {
        schema["default"] = match shape {
            Shape::Flag | Shape::Number(_) => default.parse().unwrap_or_default(),
            _ => default.into(),
        };
    }
    schema
}

fn description(field: &Field) -> String {
    let mut text = field.doc.trim().to_owned();
    if field.required.is_some() {
        text += " Required.";
    }
    if field.default.is_some() && !text.contains("{default}") {
        text += " Default {default}.";
    }
    text = fill_placeholders(text, "", field);
    for inner in field.shape().inner_fields() {
        text = fill_placeholders(text, &format!("{}.", inner.name), inner);
    }
    text
}

fn fill_placeholders(mut text: String, prefix: &str, field: &Field) -> String {
    if let Some(default) = field.default {
        text = text.replace(&format!("{{{prefix}default}}"), default);
    }
    if let Shape::Choice(words) = field.shape() {
        text = text.replace(&format!("{{{prefix}choices}}"), &alternatives(&words));
    }
    text
}

/// The words as in "a, b or c".
fn alternatives(words: &[&str]) -> String {
    match words {
        [others @ .., last] if !others.is_empty() => format!("{} or {last}", others.join(", ")),
        _ => words.concat(),
    }
}
