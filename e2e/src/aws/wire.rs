//! EC2's query protocol: form parameters in, XML out. Within the lab, a reply is JSON.

use std::collections::BTreeMap;
use std::fmt::{self, Write};

use axum::http::StatusCode;
use roxmltree::{Document, Node};
use serde_json::{Value, json};

pub type Tags = BTreeMap<String, String>;
pub(super) type Reply = Result<Value, AwsError>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Params(pub BTreeMap<String, String>);

impl Params {
    pub fn new(pairs: &[(&str, &str)]) -> Self {
        Self(pairs.iter().map(|&(name, value)| (name.into(), value.into())).collect())
    }

    pub(super) fn parse(form: &[u8]) -> Self {
        Self(form_urlencoded::parse(form).into_owned().collect())
    }

    pub(super) fn encode(&self) -> String {
        form_urlencoded::Serializer::new(String::new()).extend_pairs(&self.0).finish()
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub(super) fn set(&mut self, name: impl Into<String>, value: impl ToString) {
        self.0.insert(name.into(), value.to_string());
    }

    pub(super) fn set_list(&mut self, name: &str, values: &[impl AsRef<str>]) {
        (1..).zip(values).for_each(|(n, value)| self.set(format!("{name}.{n}"), value.as_ref()));
    }

    /// `name.1`, `name.2` and so on.
    pub fn list(&self, name: &str) -> Vec<&str> {
        (1..).map_while(|n| self.get(&format!("{name}.{n}"))).collect()
    }

    /// `name.1.*`, `name.2.*` and so on, each without its prefix.
    pub fn structs(&self, name: &str) -> Vec<Params> {
        let member = |n: usize| {
            let prefix = format!("{name}.{n}.");
            let fields = self.0.range(prefix.clone()..);
            let fields = fields.map_while(|(key, value)| Some((key.strip_prefix(&prefix)?.into(), value.clone())));
            Some(Self(fields.collect())).filter(|member| !member.0.is_empty())
        };
        (1..).map_while(member).collect()
    }

    pub(super) fn tags(&self) -> Tags {
        let text = |tag: &Params, field| tag.get(field).unwrap_or_default().to_owned();
        self.structs("Tag").iter().map(|tag| (text(tag, "Key"), text(tag, "Value"))).collect()
    }

    /// The tags that a launch asks for on one type of resource.
    pub fn tags_for(&self, resource_type: &str) -> Tags {
        let specifications = self.structs("TagSpecification");
        specifications.iter().filter(|s| s.get("ResourceType") == Some(resource_type)).flat_map(Params::tags).collect()
    }
}

#[derive(Clone, Debug)]
pub struct AwsError {
    pub code: String,
    pub message: String,
}

impl AwsError {
    pub fn new(code: &str, message: impl Into<String>) -> Self {
        Self { code: code.into(), message: message.into() }
    }

    pub(super) fn status(&self) -> StatusCode {
        match self.code.as_str() {
            "RequestLimitExceeded" | "Unavailable" | "ServiceUnavailable" => StatusCode::SERVICE_UNAVAILABLE,
            "InternalError" | "InsufficientInstanceCapacity" => StatusCode::INTERNAL_SERVER_ERROR,
            "AuthFailure" => StatusCode::UNAUTHORIZED,
            "UnauthorizedOperation" | "AccessDenied" => StatusCode::FORBIDDEN,
            "DryRunOperation" => StatusCode::PRECONDITION_FAILED,
            _ => StatusCode::BAD_REQUEST,
        }
    }

    pub(super) fn to_xml(&self) -> String {
        to_xml("Response", &json!({"Errors": {"Error": {"Code": self.code, "Message": self.message}}}))
    }
}

impl fmt::Display for AwsError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}: {}", self.code, self.message)
    }
}

impl std::error::Error for AwsError {}

pub(super) fn parse_reply(xml: &str) -> Reply {
    let garbled = |_| AwsError::new("InternalError", format!("moto answered {xml:.200}"));
    let document = Document::parse(xml).map_err(garbled)?;
    let text = |name| document.descendants().find(|node| node.has_tag_name(name)).and_then(|node| node.text());
    match document.root_element().tag_name().name() {
        "Response" | "ErrorResponse" => {
            Err(AwsError::new(text("Code").unwrap_or("InternalError"), text("Message").unwrap_or_default()))
        }
        _ => Ok(to_json(document.root_element())),
    }
}

/// Elements called `item` make a list, other elements an object, and everything else is a string.
fn to_json(node: Node) -> Value {
    let children = node.children().filter(Node::is_element);
    match node.first_element_child() {
        None => node.text().unwrap_or_default().into(),
        Some(first) if first.has_tag_name("item") => children.map(to_json).collect(),
        Some(_) => children.map(|child| (child.tag_name().name(), to_json(child))).collect(),
    }
}

pub(super) fn to_xml(root: &str, content: &Value) -> String {
    let mut xml = String::from(r#"<?xml version="1.0" encoding="UTF-8"?>"#);
    write_element(&mut xml, root, content).expect("a String takes any text");
    xml
}

fn write_element(xml: &mut String, name: &str, content: &Value) -> fmt::Result {
    if content.is_null() {
        return Ok(());
    }
    write!(xml, "<{name}>")?;
    match content {
        Value::Array(items) => items.iter().try_for_each(|item| write_element(xml, "item", item))?,
        Value::Object(fields) => fields.iter().try_for_each(|(name, field)| write_element(xml, name, field))?,
        Value::String(text) => xml.push_str(&text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")),
        scalar => write!(xml, "{scalar}")?,
    }
    write!(xml, "</{name}>")
}

pub(super) fn tag_set(tags: &Tags) -> Value {
    tags.iter().map(|(key, value)| json!({"key": key, "value": value})).collect()
}

/// The tags of a resource in a reply.
pub fn tags_of(resource: &Value) -> Tags {
    use crate::cluster::Object;
    resource.items("/tagSet").iter().map(|tag| (tag.text("/key").into(), tag.text("/value").into())).collect()
}
