//! Reading and changing objects as the administrator. They are plain JSON, as an outsider sees them.

use anyhow::{Context, Result};
use kube::api::{DeleteParams, GetParams, ListParams, Patch, PatchParams, PostParams};
use kube::core::Request;
use serde_json::Value;

use super::Cluster;
use crate::sandbox::output;

/// The path of a collection.
#[derive(Clone, Copy, Debug)]
pub struct Kind(pub &'static str);

pub const DEPLOYMENTS: Kind = Kind("/apis/cluster.k8s.io/v1alpha1/namespaces/kube-system/machinedeployments");
pub const SETS: Kind = Kind("/apis/cluster.k8s.io/v1alpha1/namespaces/kube-system/machinesets");
pub const MACHINES: Kind = Kind("/apis/cluster.k8s.io/v1alpha1/namespaces/kube-system/machines");
pub const SECRETS: Kind = Kind("/api/v1/namespaces/kube-system/secrets");
pub const EVENTS: Kind = Kind("/api/v1/namespaces/kube-system/events");
pub const LEASES: Kind = Kind("/apis/coordination.k8s.io/v1/namespaces/kube-system/leases");
pub const NODES: Kind = Kind("/api/v1/nodes");
pub const PODS: Kind = Kind("/api/v1/namespaces/default/pods");
pub const CSRS: Kind = Kind("/apis/certificates.k8s.io/v1/certificatesigningrequests");

impl Cluster {
    pub async fn get(&self, kind: Kind, name: &str) -> Result<Value> {
        Ok(self.client.request(Request::new(kind.0).get(name, &GetParams::default())?).await?)
    }

    /// `labels` is a label selector; an empty one selects everything.
    pub async fn list(&self, kind: Kind, labels: &str) -> Result<Vec<Value>> {
        let request = Request::new(kind.0).list(&ListParams::default().labels(labels))?;
        let mut list: Value = self.client.request(request).await?;
        Ok(serde_json::from_value(list["items"].take())?)
    }

    pub async fn create(&self, kind: Kind, object: &Value) -> Result<Value> {
        let request = Request::new(kind.0).create(&PostParams::default(), serde_json::to_vec(object)?)?;
        Ok(self.client.request(request).await?)
    }

    /// Applies a JSON merge patch.
    pub async fn patch(&self, kind: Kind, name: &str, patch: Value) -> Result<Value> {
        let request = Request::new(kind.0).patch(name, &PatchParams::default(), &Patch::Merge(patch))?;
        Ok(self.client.request(request).await?)
    }

    pub async fn delete(&self, kind: Kind, name: &str) -> Result<Value> {
        Ok(self.client.request(Request::new(kind.0).delete(name, &DeleteParams::default())?).await?)
    }

    /// Runs kubectl, whose default namespace is kube-system. `arguments` is split at spaces.
    pub async fn kubectl(&self, arguments: &str) -> Result<String> {
        output(self.kubectl_command(arguments)?, "").await
    }

    pub async fn apply(&self, manifests: &str) -> Result<String> {
        output(self.kubectl_command("apply --filename -")?, manifests).await
    }

    pub(crate) fn kubectl_command(&self, arguments: &str) -> Result<std::process::Command> {
        let mut kubectl = self.sandbox.command(crate::tools::program("kubectl")?);
        kubectl.env("KUBECONFIG", &self.kubeconfig).args(arguments.split_whitespace());
        Ok(kubectl)
    }
}

/// Shorthands for the parts of an object that tests read most.
pub trait Object {
    /// The string at a JSON pointer, or an empty one.
    fn text(&self, pointer: &str) -> &str;
    /// The number at a JSON pointer, or zero, which Kubernetes leaves out.
    fn count(&self, pointer: &str) -> u64;
    /// The list at a JSON pointer, or an empty one.
    fn items(&self, pointer: &str) -> &[Value];

    fn name(&self) -> &str {
        self.text("/metadata/name")
    }

    fn is_deleting(&self) -> bool {
        !self.text("/metadata/deletionTimestamp").is_empty()
    }

    /// The instance of a Machine or a Node.
    fn instance_id(&self) -> &str {
        self.text("/spec/providerID").rsplit('/').next().unwrap_or_default()
    }

    fn condition(&self, kind: &str) -> Result<&Value> {
        let conditions = self.items("/status/conditions");
        let found = conditions.iter().find(|condition| condition["type"] == kind);
        found.with_context(|| format!("{} has no condition {kind}: {}", self.name(), Value::from(conditions)))
    }

    fn is(&self, condition: &str) -> bool {
        self.condition(condition).is_ok_and(|condition| condition["status"] == "True")
    }

    /// The reasons and messages of all conditions, a line each.
    fn explanation(&self) -> String {
        let line = |c: &Value| {
            format!("{}={} {}: {}\n", c.text("/type"), c.text("/status"), c.text("/reason"), c.text("/message"))
        };
        self.items("/status/conditions").iter().map(line).collect()
    }
}

impl Object for Value {
    fn text(&self, pointer: &str) -> &str {
        self.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
    }

    fn count(&self, pointer: &str) -> u64 {
        self.pointer(pointer).and_then(Value::as_u64).unwrap_or_default()
    }

    fn items(&self, pointer: &str) -> &[Value] {
        self.pointer(pointer).and_then(Value::as_array).map_or(&[], Vec::as_slice)
    }
}
