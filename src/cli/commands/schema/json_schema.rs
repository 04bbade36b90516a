//! `manifests/schema.json`: the CRDs' schemas, with the types of the provider spec and of the annotations added.

use serde_json::{Map, Value, json};

use crate::api::{policy, pool_annotations::Syntax};
use crate::{
    api::{crd, deployment::MachineDeployment, labels::TAINT_EFFECTS, names, object::Object, provider_fields},
    commands::{generated::keep_current, reference, validate},
};

fn schema() -> Value {
    let mut definitions = Map::new();
    let kinds = crd::KINDS.map(|kind| kind.name);
    let is = |key: &str, value: &str| json!({ "properties": { key: { "const": value } }, "required": [key] });
    let mut by_kind = Vec::new();
    for (kind, definition) in kinds.into_iter().zip(crd::definitions()) {
        definitions.insert(kind.to_owned(), of_kind(kind, &definition));
        by_kind.push(json!({ "if": is("kind", kind), "then": link(kind) }));
    }
    definitions.insert("providerSpec".to_owned(), with_references(provider_fields::schema::typed()));
    definitions.insert("reference".to_owned(), reference_to_value());
    json!({
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "drover",
        "description": "MachineDeployments, MachineSets and Machines. Objects of other API groups are not checked.",
        "if": is("apiVersion", names::API_VERSION),
        "then": { "properties": { "kind": { "enum": kinds } }, "allOf": by_kind },
        "definitions": definitions,
    })
}

fn link(definition: &str) -> Value {
    json!({ "$ref": format!("#/definitions/{definition}") })
}

fn of_kind(kind: &str, definition: &Value) -> Value {
    let mut schema = definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"].clone();
    schema["properties"]["apiVersion"] = json!({ "const": names::API_VERSION });
    schema["properties"]["kind"] = json!({ "const": kind });
    schema["properties"]["metadata"] = validate::metadata_schema();
    schema["properties"]["status"] = json!({ "description": "drover writes it." });
    from_open_api(&mut schema);
    if kind == MachineDeployment::KIND.name {
        schema["properties"]["metadata"]["properties"]["annotations"] = pool_annotations();
    }
    let is_machine = schema.pointer("/properties/spec/properties/template").is_none();
    let machine_spec =
        if is_machine { "/properties/spec" } else { "/properties/spec/properties/template/properties/spec" };
    let fields = &mut schema.pointer_mut(machine_spec).unwrap()["properties"];
    let value = &mut fields["providerSpec"]["properties"]["value"];
    *value = json!({ "description": value["description"], "allOf": [link("providerSpec")] });
    for keyword in ["properties", "additionalProperties"] {
        fields["providerConfig"][keyword] = fields["providerSpec"][keyword].clone();
    }
    // The CRDs accept any effect, because they must accept all that upstream has stored.
    fields["taints"]["items"]["properties"]["effect"]["enum"] = json!(TAINT_EFFECTS);
    schema
}

/// Replaces the keywords that only Kubernetes knows, and refuses the fields that the API server would drop.
fn from_open_api(schema: &mut Value) {
    let Value::Object(keywords) = schema else { return };
    if keywords.contains_key("x-kubernetes-int-or-string") {
        keywords.insert("type".to_owned(), json!(["integer", "string"]));
        keywords.insert("pattern".to_owned(), "^[0-9]+%$".into());
    }
    if keywords.contains_key("properties") && !keywords.contains_key("x-kubernetes-preserve-unknown-fields") {
        keywords.insert("additionalProperties".to_owned(), false.into());
    }
    if let (Some(_), Some(Value::String(name))) = (keywords.remove("nullable"), keywords.get("type")) {
        keywords.insert("type".to_owned(), json!([name, "null"]));
    }
    keywords.retain(|keyword, _| !keyword.starts_with("x-kubernetes-") && keyword != "format");
    for (keyword, value) in keywords {
        match (keyword.as_str(), value) {
            ("properties", Value::Object(properties)) => properties.values_mut().for_each(from_open_api),
            ("items" | "additionalProperties", inner) => from_open_api(inner),
            _ => {}
        }
    }
}

fn pool_annotations() -> Value {
    let describe = |(key, syntax): (&str, Syntax)| {
        let mut schema = json!({ "type": "string", "description": reference::meaning_of(key) });
        match (syntax, syntax.pattern()) {
            (Syntax::Flag | Syntax::Choice(_), _) => schema["enum"] = json!(syntax.examples()),
            (_, Some(pattern)) => (schema["pattern"], schema["examples"]) = (json!(pattern), json!(syntax.examples())),
            (_, None) => {}
        }
        (key.to_owned(), schema)
    };
    let known: Map<_, _> = policy::known().map(describe).collect();
    let is_foreign = json!({ "not": { "pattern": super::admission_policy::OWN_ANNOTATION } });
    json!({
        "type": "object",
        "description": "The pool's policy is in the annotations that start with drover/.",
        "propertyNames": { "anyOf": [is_foreign, { "enum": known.keys().collect::<Vec<_>>() }] },
        "additionalProperties": { "type": "string" },
        "properties": known,
    })
}

/// Lets each single value of the provider spec be a reference instead.
fn with_references(mut schema: Value) -> Value {
    if let Some(Value::Object(properties)) = schema.get_mut("properties") {
        properties.values_mut().for_each(|field| *field = with_references(field.take()));
    } else if let Some(item) = schema.get_mut("items") {
        *item = with_references(item.take());
    } else if ["string", "boolean", "integer"].iter().any(|name| schema["type"] == *name) {
        // A price or a version is often written without quotes.
        if schema["type"] == "string" && schema.get("enum").is_none() {
            schema["type"] = json!(["string", "number"]);
        }
        let keywords = schema.as_object_mut().unwrap();
        let mut outer: Map<_, _> =
            ["description", "default"].iter().filter_map(|it| keywords.remove_entry(*it)).collect();
        outer.insert("anyOf".to_owned(), json!([schema, link("reference")]));
        return outer.into();
    }
    schema
}

fn reference_to_value() -> Value {
    let text = |description: &str| json!({ "type": "string", "description": description });
    let key_in = |kind: &str| {
        json!({
            "type": "object",
            "description": format!("Takes the value from a {kind}."),
            "required": ["name", "key"],
            "additionalProperties": false,
            "properties": {
                "name": text(&format!("The {kind}'s name.")),
                "key": text("The key that holds the value."),
                "namespace": text(&format!("The {kind}'s namespace. Default: the pool's.")),
            },
        })
    };
    json!({
        "type": "object",
        "additionalProperties": false,
        "properties": {
            "value": { "type": ["string", "number", "boolean"], "description": "The value itself." },
            "secretKeyRef": key_in("Secret"),
            "configMapKeyRef": key_in("ConfigMap"),
        },
    })
}

#[test]
fn the_shipped_schema_is_current() {
    keep_current("manifests/schema.json", &format!("{:#}\n", schema()));
}
