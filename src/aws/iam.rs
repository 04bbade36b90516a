//! IAM policy documents.

use serde::Serialize;
use serde_json::{Value, json};

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct Policy {
    version: &'static str,
    statement: Vec<Statement>,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct Statement {
    sid: &'static str,
    effect: &'static str,
    #[serde(skip_serializing_if = "Value::is_null")]
    principal: Value,
    action: &'static [&'static str],
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub resource: Vec<String>,
    #[serde(skip_serializing_if = "Value::is_null")]
    condition: Value,
}

impl Policy {
    pub fn new(statement: Vec<Statement>) -> Self {
        Self { version: "2012-10-17", statement }
    }
}

impl Statement {
    pub fn allow(sid: &'static str, action: &'static [&'static str], resource: &[String]) -> Self {
        Self {
            sid,
            effect: "Allow",
            principal: Value::Null,
            action,
            resource: resource.to_vec(),
            condition: Value::Null,
        }
    }

    pub fn for_service(self, service: &str) -> Self {
        Self { principal: json!({ "Service": service }), ..self }
    }

    pub fn when(mut self, operator: &str, key: &str, value: impl Into<Value>) -> Self {
        self.condition[operator][key] = value.into();
        self
    }

    /// Requires the tag with any value, because KubeOne writes `shared` where others write `owned`.
    pub fn with_tag(self, key: &str) -> Self {
        self.when("Null", key, "false")
    }
}
