//! What every Kubernetes object that drover reads has in common.

use std::{collections::BTreeMap, fmt};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube_core::ObjectMeta;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

pub use super::wire::Wire;
use super::{
    names,
    problem::{Problem, shortened},
    time::Time,
};

/// Labels, annotations or tags.
pub type StringMap = BTreeMap<String, String>;

/// An object's namespace and name. The namespace is empty for a cluster-wide kind.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Key {
    pub namespace: String,
    pub name: String,
}

impl Key {
    pub fn new(namespace: impl Into<String>, name: impl Into<String>) -> Self {
        Self { namespace: namespace.into(), name: name.into() }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.namespace.is_empty() { f.write_str(&self.name) } else { write!(f, "{}/{}", self.namespace, self.name) }
    }
}

/// A resource version. Any two compare equal, so that objects are equal when their content is.
#[derive(Clone, Copy, Debug, Default)]
pub struct ResourceVersion(pub u64);

impl PartialEq for ResourceVersion {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Meta {
    pub key: Key,
    pub uid: String,
    pub version: ResourceVersion,
    pub generation: i64,
    pub created: Time,
    pub deleted: Option<Time>,
    pub labels: StringMap,
    pub annotations: StringMap,
    pub finalizers: Vec<String>,
    pub owners: Vec<OwnerReference>,
    /// The path of a field that could not be decoded. The rest of the object is then only partly known.
    pub undecodable: Option<Box<str>>,
}

impl From<ObjectMeta> for Meta {
    fn from(meta: ObjectMeta) -> Self {
        let mut annotations = meta.annotations.unwrap_or_default();
        // This annotation is large, the controller never reads it, and it can repeat AWS keys that are in the spec.
        annotations.remove("kubectl.kubernetes.io/last-applied-configuration");
        Self {
            key: Key::new(meta.namespace.unwrap_or_default(), meta.name.unwrap_or_default()),
            uid: meta.uid.unwrap_or_default(),
            version: ResourceVersion(meta.resource_version.and_then(|text| text.parse().ok()).unwrap_or(0)),
            generation: meta.generation.unwrap_or(0),
            created: meta.creation_timestamp.map(|time| time.0.into()).unwrap_or_default(),
            deleted: meta.deletion_timestamp.map(|time| time.0.into()),
            labels: meta.labels.unwrap_or_default(),
            annotations,
            finalizers: trimmed(meta.finalizers.unwrap_or_default()),
            owners: trimmed(meta.owner_references.unwrap_or_default()),
            undecodable: None,
        }
    }
}

/// A parsed list has room for four items, and thousands are kept.
pub(super) fn trimmed<T>(mut list: Vec<T>) -> Vec<T> {
    // Moved, not shrunk in place, which would leave a gap that little else fits.
    let mut exact = Vec::with_capacity(list.len());
    exact.append(&mut list);
    exact
}

impl Meta {
    pub fn name(&self) -> &str {
        &self.key.name
    }

    /// An annotation's value, unless it is absent or empty.
    pub fn annotation(&self, name: &str) -> Option<&str> {
        self.annotations.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    pub fn annotate(&mut self, name: &str, value: impl ToString) {
        self.annotations.insert(name.to_owned(), value.to_string());
    }

    pub fn has_finalizer(&self, name: &str) -> bool {
        self.finalizers.iter().any(|finalizer| finalizer == name)
    }

    pub fn add_finalizer(&mut self, name: &str) {
        if !self.has_finalizer(name) {
            self.finalizers.push(name.to_owned());
        }
    }

    pub fn decoding_problem(&self) -> Option<Problem> {
        let field = self.undecodable.as_deref()?;
        Some(Problem::new(
            field,
            "cannot be decoded, because it is nested too deeply or has the wrong type; correct it",
        ))
    }

    pub fn controller(&self) -> Option<&OwnerReference> {
        self.owners.iter().find(|owner| owner.controller == Some(true))
    }

    /// The controlling owner, if it is one of drover's objects of kind `K`.
    pub fn controller_of_kind<K: Object>(&self) -> Option<&OwnerReference> {
        self.controller().filter(|owner| owner.kind == K::KIND.name && owner.api_version == names::API_VERSION)
    }

    fn document(&self) -> Value {
        json!({
            "name": self.key.name,
            "namespace": self.key.namespace,
            "labels": self.labels,
            "annotations": self.annotations,
            "finalizers": self.finalizers,
            "ownerReferences": self.owners,
        })
    }
}

/// Where the API server keeps a kind.
#[derive(Clone, Copy, Debug)]
pub struct Kind {
    pub api_version: &'static str,
    pub name: &'static str,
    pub plural: &'static str,
}

/// drover's typed view of a kind. Decoding never fails, so one bad object cannot break a watch.
pub trait Object: Clone + PartialEq + Send + Sync + 'static {
    const KIND: Kind;
    const HAS_STATUS_SUBRESOURCE: bool = false;
    type Spec: Clone + Default + DeserializeOwned + Send + Sync + 'static;
    type Status: Clone + Default + DeserializeOwned + Send + Sync + 'static;

    fn decode(wire: Wire<Self::Spec, Self::Status>) -> Self;
    fn meta(&self) -> &Meta;

    /// The top-level fields that drover may write, other than `metadata`.
    fn body(&self) -> Value {
        json!({})
    }

    fn document(&self) -> Value {
        let mut document = self.body();
        document["apiVersion"] = Self::KIND.api_version.into();
        document["kind"] = Self::KIND.name.into();
        document["metadata"] = self.meta().document();
        document
    }

    /// What the API server holds, and so what a patch must start from. It differs if decoding has converted something.
    fn stored_document(&self) -> Value {
        self.document()
    }

    fn as_controller(&self) -> OwnerReference {
        OwnerReference {
            api_version: Self::KIND.api_version.to_owned(),
            kind: Self::KIND.name.to_owned(),
            name: self.meta().name().to_owned(),
            uid: self.meta().uid.clone(),
            controller: Some(true),
            block_owner_deletion: Some(true),
        }
    }
}

/// Reads one part of an object. Absent and `null` give the default.
pub fn typed<T: DeserializeOwned + Default>(value: &Value) -> Result<T, Problem> {
    if value.is_null() {
        return Ok(T::default());
    }
    serde_path_to_error::deserialize(value)
        .map_err(|error| Problem::new(error.path().to_string(), shortened(&error.inner().to_string(), 200)))
}

/// The JSON merge patch that turns `before` into `after`, or `None` if they are equal.
pub fn merge_patch(before: &Value, after: &Value) -> Option<Value> {
    let (Value::Object(old), Value::Object(new)) = (before, after) else {
        return (before != after).then(|| after.clone());
    };
    let removed = old.keys().filter(|key| !new.contains_key(*key)).map(|key| (key.clone(), Value::Null));
    let changed = new.iter().filter_map(|(key, value)| {
        merge_patch(old.get(key).unwrap_or(&Value::Null), value).map(|patch| (key.clone(), patch))
    });
    let patch: Map<_, _> = removed.chain(changed).collect();
    (!patch.is_empty()).then_some(Value::Object(patch))
}

/// A name goes into a URL's path, where `/` or `?` would address something else.
pub fn object_name(text: &str) -> Result<String, String> {
    let is_valid = text.len() <= 253
        && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || "-.".contains(c));
    if is_valid { Ok(text.to_owned()) } else { Err("a name has only lower-case letters, digits, - and .".to_owned()) }
}

/// A short hash of the value's JSON. Objects store such hashes, so it must stay the same in every release.
pub fn digest(value: &impl Serialize) -> String {
    Sha256::digest(json!(value).to_string())[..8].iter().map(|byte| format!("{byte:02x}")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_merge_patch_holds_only_what_changed() {
        let before = json!({"a": {"keep": 1, "drop": 2, "edit": 3}, "list": [1]});
        let after = json!({"a": {"keep": 1, "edit": 4, "add": ""}, "list": [1, 2]});
        let expected = json!({"a": {"drop": null, "edit": 4, "add": ""}, "list": [1, 2]});
        assert_eq!(merge_patch(&before, &after), Some(expected));
        assert_eq!(merge_patch(&after, &after), None);
    }
}
