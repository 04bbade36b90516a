//! An object as the API server sends it.
//!
//! A listing or a watch carries the objects of every pool. So a spec or status that cannot be decoded fails neither: the
//! object keeps its metadata and as much of the rest as can be read, and says which field is at fault.

use std::{collections::BTreeMap, fmt};

use k8s_openapi::{
    ByteString,
    apimachinery::pkg::apis::meta::v1::{self, OwnerReference},
};
use kube_core::ObjectMeta;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, value::RawValue};

use super::{object::Meta, problem::shortened, time::Time};

/// No field that drover reads is nested more deeply than this.
const DEEPEST_FIELD: usize = 16;

/// It lacks the fields that `Spec` and `Status` leave out.
#[derive(Clone, Default, Deserialize)]
#[serde(from = "Parts", bound = "Spec: Default + DeserializeOwned, Status: Default + DeserializeOwned")]
pub struct Wire<Spec, Status> {
    pub metadata: ObjectMeta,
    pub spec: Spec,
    pub status: Status,
    pub data: BTreeMap<String, ByteString>,
    undecodable: Option<Box<str>>,
}

impl<Spec, Status> Wire<Spec, Status> {
    pub fn take_meta(&mut self) -> Meta {
        Meta { undecodable: self.undecodable.take(), ..std::mem::take(&mut self.metadata).into() }
    }
}

impl<Spec, Status> fmt::Debug for Wire<Spec, Status> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Wire").field("name", &self.metadata.name).finish_non_exhaustive()
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Parts {
    metadata: Metadata,
    spec: Option<Box<RawValue>>,
    status: Option<Box<RawValue>>,
    data: BTreeMap<String, ByteString>,
}

/// It leaves out `managedFields`, which is often half of an object, and costly to parse.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata {
    name: Option<String>,
    namespace: Option<String>,
    uid: Option<String>,
    resource_version: Option<String>,
    generation: Option<i64>,
    creation_timestamp: Option<Time>,
    deletion_timestamp: Option<Time>,
    labels: Option<BTreeMap<String, String>>,
    annotations: Option<BTreeMap<String, String>>,
    finalizers: Option<Vec<String>>,
    owner_references: Option<Vec<OwnerReference>>,
}

impl From<Metadata> for ObjectMeta {
    fn from(metadata: Metadata) -> Self {
        Self {
            name: metadata.name,
            namespace: metadata.namespace,
            uid: metadata.uid,
            resource_version: metadata.resource_version,
            generation: metadata.generation,
            creation_timestamp: metadata.creation_timestamp.map(|time| v1::Time(time.into())),
            deletion_timestamp: metadata.deletion_timestamp.map(|time| v1::Time(time.into())),
            labels: metadata.labels,
            annotations: metadata.annotations,
            finalizers: metadata.finalizers,
            owner_references: metadata.owner_references,
            ..Self::default()
        }
    }
}

impl<Spec: Default + DeserializeOwned, Status: Default + DeserializeOwned> From<Parts> for Wire<Spec, Status> {
    fn from(parts: Parts) -> Self {
        let mut undecodable = None;
        let spec = decode_part("spec", parts.spec.as_deref(), &mut undecodable);
        let status = decode_part("status", parts.status.as_deref(), &mut undecodable);
        Self { metadata: parts.metadata.into(), spec, status, data: parts.data, undecodable }
    }
}

fn decode_part<T: Default + DeserializeOwned>(name: &str, raw: Option<&RawValue>, fault: &mut Option<Box<str>>) -> T {
    let Some(raw) = raw else { return T::default() };
    serde_json::from_str(raw.get()).unwrap_or_else(|_| {
        // Only the path is kept, because the parser's message can quote a value.
        let error = serde_path_to_error::deserialize::<_, T>(&mut serde_json::Deserializer::from_str(raw.get())).err();
        let path = error.map(|error| error.path().to_string()).unwrap_or_default();
        fault.get_or_insert(shortened(&format!("{name}.{path}"), 120).into());
        T::deserialize(without_deep_values(raw, DEEPEST_FIELD)).unwrap_or_default()
    })
}

/// With this, a Machine that has one endlessly nested value still knows its instance and its credentials.
fn without_deep_values(raw: &RawValue, levels: usize) -> Value {
    let Some(levels) = levels.checked_sub(1) else { return Value::Null };
    if let Ok(fields) = serde_json::from_str::<BTreeMap<String, &RawValue>>(raw.get()) {
        return fields.into_iter().map(|(key, value)| (key, without_deep_values(value, levels))).collect();
    }
    match serde_json::from_str::<Vec<&RawValue>>(raw.get()) {
        Ok(items) => items.into_iter().map(|item| without_deep_values(item, levels)).collect(),
        Err(_) => serde_json::from_str(raw.get()).unwrap_or_default(),
    }
}
