//! Reads Kubernetes objects as JSON. The simulation does not use drover's own decoding, because it checks drover.

use serde_json::Value;

use crate::{
    api::{object::Key, time::Time},
    process::now,
};

pub trait KubeObject {
    /// The text at a JSON pointer, or an empty one.
    fn text(&self, pointer: &str) -> &str;
    fn items(&self, pointer: &str) -> &[Value];
    fn json(&self) -> &Value;

    fn name(&self) -> &str {
        self.json()["metadata"]["name"].as_str().unwrap_or_default()
    }

    fn uid(&self) -> &str {
        self.json()["metadata"]["uid"].as_str().unwrap_or_default()
    }

    fn key(&self) -> Key {
        Key::new(self.json()["metadata"]["namespace"].as_str().unwrap_or_default(), self.name())
    }

    fn label(&self, name: &str) -> Option<&str> {
        self.json()["metadata"]["labels"][name].as_str()
    }

    fn annotation(&self, name: &str) -> Option<&str> {
        self.json()["metadata"]["annotations"][name].as_str()
    }

    fn is_deleting(&self) -> bool {
        !self.json()["metadata"]["deletionTimestamp"].is_null()
    }

    fn has_finalizer(&self, name: &str) -> bool {
        self.items("/metadata/finalizers").iter().any(|finalizer| finalizer == name)
    }

    fn owner_uid(&self) -> Option<&str> {
        self.json()["metadata"]["ownerReferences"][0]["uid"].as_str()
    }

    fn time(&self, pointer: &str) -> Option<Time> {
        self.text(pointer).parse::<jiff::Timestamp>().ok().map(Time::from)
    }

    /// The condition of this type, or `null`.
    fn condition(&self, kind: &str) -> &Value {
        let mut conditions = self.json()["status"]["conditions"].as_array().into_iter().flatten();
        conditions.find(|condition| condition["type"] == kind).unwrap_or(&Value::Null)
    }

    /// Whether a pod that names a grace period is within that.
    fn is_stopping(&self) -> bool {
        let has_grace_period = !self.json()["spec"]["terminationGracePeriodSeconds"].is_null();
        has_grace_period && self.time("/metadata/deletionTimestamp").is_some_and(|end| now() < end)
    }

    fn is_ready(&self) -> bool {
        self.condition("Ready")["status"] == "True"
    }

    /// The instance of a Machine or a Node.
    fn instance_id(&self) -> Option<&str> {
        self.json()["spec"]["providerID"].as_str()?.rsplit('/').next()
    }

    /// Whether a Machine has a Node on record.
    fn has_joined(&self) -> bool {
        !self.json()["status"]["nodeRef"].is_null()
    }

    /// Whether a Machine has failed for good.
    fn has_failed(&self) -> bool {
        !self.json()["status"]["failureReason"].is_null()
    }

    /// Why its pool is removing a Machine.
    fn removed_for(&self) -> Option<&str> {
        let disruption = &self.json()["status"]["disruption"];
        disruption["cause"].as_str().filter(|_| disruption["step"] != "Waiting")
    }

    /// Whether a rollout or a scale-down is removing a Machine, which must then keep to the pool's bounds.
    fn retired_for(&self) -> Option<&str> {
        match self.removed_for().and(self.json()["status"]["disruption"]["method"].as_str())? {
            "Roll" => Some("Rollout"),
            "Shrink" => Some("ScaleDown"),
            _ => None,
        }
    }

    fn is_leaving(&self) -> bool {
        self.is_deleting() || self.removed_for().is_some()
    }

    /// Whether a Machine has an instance that has yet to register its Node.
    fn awaits_join(&self) -> bool {
        self.instance_id().is_some() && !self.has_joined() && !self.is_leaving() && !self.has_failed()
    }
}

impl KubeObject for Value {
    fn text(&self, pointer: &str) -> &str {
        at(self, pointer).as_str().unwrap_or_default()
    }

    fn items(&self, pointer: &str) -> &[Value] {
        at(self, pointer).as_array().map_or(&[], Vec::as_slice)
    }

    fn json(&self) -> &Value {
        self
    }
}

fn at<'a>(value: &'a Value, pointer: &str) -> &'a Value {
    pointer.split('/').skip(1).fold(value, |value, field| &value[field])
}
