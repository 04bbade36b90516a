//! The form in which provider specs are compared, so that another spelling of the same spec replaces no node.
//!
//! The defaults here are frozen: changing one would make a settled pool look outdated after an upgrade of drover.

use serde_json::{Map, Value};

use super::{fields::go_bool, names::tag};

/// Lower-case keys with the value that an absent key has. `false`, `0` and empty values need no entry.
const DEFAULTS: [(&str, &str); 9] = [
    ("assignpublicip", "true"),
    ("sourcedestcheck", "true"),
    ("disktype", "standard"),
    ("disksize", "50"),
    ("ipfamily", "IPv4"),
    ("provisioningutility", "ignition"),
    ("interruptionbehavior", "stop"),
    ("httpputresponsehoplimit", "3"),
    ("maxprice", "0.000000"),
];

const UNORDERED_LISTS: [&str; 3] = ["securitygroupids", "subnetids", "sshpublickeys"];

/// The normal form of `providerSpec.value`, and apart from it the tags that can change on a running instance.
pub fn provider_spec(value: &Value, namespace: &str) -> (Value, Value) {
    let mut normal = Normaliser { namespace, defaults: &DEFAULTS }.value("", value).unwrap_or(Value::Null);
    let Some(Value::Object(cloud)) = normal.get_mut("cloudproviderspec") else { return (normal, Value::Null) };
    let Some(Value::Object(tags)) = cloud.remove("tags") else { return (normal, Value::Null) };
    let (cluster, other): (Map<_, _>, Map<_, _>) =
        tags.into_iter().partition(|(key, _)| tag::cluster_id(key, "").is_some());
    if !cluster.is_empty() {
        cloud.insert("tags".to_owned(), cluster.into());
    }
    (normal, if other.is_empty() { Value::Null } else { other.into() })
}

#[derive(Clone, Copy)]
struct Normaliser<'a> {
    namespace: &'a str,
    defaults: &'a [(&'a str, &'a str)],
}

impl Normaliser<'_> {
    /// `None` if the value means the same as an absent one.
    fn value(self, key: &str, value: &Value) -> Option<Value> {
        match value {
            Value::Object(entries) if key == "tags" => {
                let tags = entries.iter().map(|(name, value)| (name.clone(), text(value).into()));
                (!entries.is_empty()).then(|| Value::Object(tags.collect()))
            }
            Value::Object(entries) => self.object(key, entries),
            Value::Array(items) => self.list(key, items),
            scalar => self.scalar(key, text(scalar)),
        }
    }

    fn scalar(self, key: &str, text: String) -> Option<Value> {
        let default = self.defaults.iter().find(|(name, _)| *name == key).map(|(_, default)| *default);
        let is_default = match default {
            Some("true") => go_bool(&text) == Some(true),
            Some(default) => text == default || text == "0",
            // An extra volume that says false differs from one that follows the root volume.
            None if self.defaults.is_empty() => false,
            None => text == "false" || text == "0",
        };
        (!text.is_empty() && !is_default).then_some(Value::String(text))
    }

    fn list(self, key: &str, items: &[Value]) -> Option<Value> {
        let inner = Self { defaults: &[], ..self };
        let mut items: Vec<_> = items.iter().filter_map(|item| inner.value("", item)).collect();
        if UNORDERED_LISTS.contains(&key) {
            items.sort_by_cached_key(Value::to_string);
        }
        (!items.is_empty()).then_some(Value::Array(items))
    }

    fn object(self, key: &str, entries: &Map<String, Value>) -> Option<Value> {
        let mut normal = Map::new();
        for (name, value) in entries {
            let name = name.to_ascii_lowercase();
            // `{value: x}` is another way to write `x`, so it has the defaults of the field around it.
            if let Some(value) = self.value(if name == "value" { key } else { &name }, value) {
                normal.insert(name, value);
            }
        }
        if key.ends_with("keyref") && normal.get("namespace").and_then(Value::as_str) == Some(self.namespace) {
            normal.remove("namespace");
        }
        if normal.len() == 1 && normal.contains_key("value") {
            return normal.remove("value");
        }
        (!normal.is_empty()).then_some(Value::Object(normal))
    }
}

fn text(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}
