//! The fields of the three kinds, from the CRDs.

use serde_json::Value;

use super::markdown::{code, prose, table};
use crate::api::{crd, limits, provider_fields};

pub fn tables() -> [(&'static str, String); 6] {
    let [deployment, set, machine] = crd::definitions()
        .map(|crd| crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"].clone());
    let provider = &machine["properties"]["providerSpec"]["properties"]["value"];
    let typed = |schema, closed| table(["Field", "Type", "Meaning"], rows(schema, "", closed));
    let untyped = |schema, closed| {
        table(["Key", "Meaning"], rows(schema, "", closed).into_iter().map(|[key, _, meaning]| [key, meaning]))
    };
    [
        ("deployment", typed(&deployment, &["selector", "template.metadata", "template.spec"])),
        ("set", typed(&set, &["selector", "template"])),
        ("machine", typed(&machine, &["providerSpec.value"])),
        ("provider", untyped(provider, &["cloudProviderSpec", "operatingSystemSpec"])),
        ("cloud", untyped(&provider["properties"]["cloudProviderSpec"], &[])),
        ("system", untyped(&provider["properties"]["operatingSystemSpec"], &[])),
    ]
}

/// Every field below `schema`, but for those inside the `closed` ones.
fn rows(schema: &Value, parent: &str, closed: &[&str]) -> Vec<[String; 3]> {
    let mut all = Vec::new();
    for (name, field) in schema["properties"].as_object().into_iter().flatten() {
        let path = format!("{parent}{name}");
        let about = field["description"].as_str().unwrap_or_else(|| panic!("give {path} a doc comment"));
        let is_required = schema["required"].as_array().is_some_and(|names| names.contains(&name.as_str().into()));
        all.push([
            code(&path),
            format!("{}{}", kind(field), if is_required { ", required" } else { "" }),
            prose(about),
        ]);
        if !closed.contains(&path.as_str()) {
            all.extend(rows(field, &format!("{path}."), closed));
            all.extend(rows(&field["items"], &format!("{path}[]."), closed));
        }
    }
    all
}

fn kind(field: &Value) -> &str {
    match field["type"].as_str() {
        Some("array") => "list",
        Some("object") => "map",
        Some(other) => other,
        None => "integer or percentage",
    }
}

pub fn limits() -> String {
    let mut rows = vec![[code("replicas"), limits::REPLICAS.to_string()]];
    rows.extend(field_limits(&provider_fields::schema::typed(), ""));
    rows.push(["A Machine's spec".to_owned(), format!("{} KiB", limits::SPEC_BYTES / 1024)]);
    rows.push(["Userdata, compressed".to_owned(), format!("{} KiB", crate::userdata::MAX_BYTES / 1024)]);
    table(["What", "At most"], rows)
}

/// The lists and maps below `schema` that have a largest size, each with that size.
fn field_limits(schema: &Value, parent: &str) -> Vec<[String; 2]> {
    let mut rows = Vec::new();
    for (name, field) in schema["properties"].as_object().into_iter().flatten() {
        let path = format!("{parent}{name}");
        if let Some(limit) = field.get("maxItems").or(field.get("maxProperties")) {
            rows.push([code(&path), limit.to_string()]);
        }
        rows.extend(field_limits(field, &format!("{path}.")));
    }
    rows
}
