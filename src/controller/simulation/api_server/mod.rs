//! An API server in memory. The tests in `contract` hold it to the behaviour of the real one.

mod contract;
mod garbage_collector;
mod http;
mod watch;

use std::{
    collections::BTreeMap,
    sync::{Arc, LazyLock},
};

pub use http::{Request, Verb};
use serde_json::{Value, json};
pub use watch::Next;

use super::object::KubeObject;
use crate::{
    api::{crd, object::Key, time::seconds},
    process::now,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::EnumString)]
pub enum Resource {
    #[strum(serialize = "machinedeployments")]
    MachineDeployment,
    #[strum(serialize = "machinesets")]
    MachineSet,
    #[strum(serialize = "machines")]
    Machine,
    #[strum(serialize = "nodes")]
    Node,
    #[strum(serialize = "secrets")]
    Secret,
    #[strum(serialize = "certificatesigningrequests")]
    Csr,
    #[strum(serialize = "pods")]
    Pod,
    #[strum(serialize = "poddisruptionbudgets")]
    DisruptionBudget,
    #[strum(serialize = "deployments")]
    Deployment,
    #[strum(serialize = "statefulsets")]
    StatefulSet,
    #[strum(serialize = "replicasets")]
    ReplicaSet,
    #[strum(serialize = "daemonsets")]
    DaemonSet,
    #[strum(serialize = "ippools")]
    IpPool,
    #[strum(serialize = "volumeattachments")]
    VolumeAttachment,
    #[strum(serialize = "persistentvolumes")]
    Volume,
    #[strum(serialize = "leases")]
    Lease,
    #[strum(serialize = "events")]
    Event,
    #[strum(serialize = "configmaps")]
    ConfigMap,
    #[strum(serialize = "services")]
    Service,
    #[strum(serialize = "namespaces")]
    Namespace,
    #[strum(serialize = "customresourcedefinitions")]
    Crd,
    #[strum(serialize = "validatingadmissionpolicies")]
    AdmissionPolicy,
    #[strum(serialize = "validatingadmissionpolicybindings")]
    AdmissionPolicyBinding,
}

impl Resource {
    pub fn is_custom(self) -> bool {
        matches!(self, Self::MachineDeployment | Self::MachineSet | Self::Machine)
    }

    fn has_status_subresource(self) -> bool {
        matches!(self, Self::MachineDeployment | Self::MachineSet | Self::Node | Self::Csr | Self::Pod)
    }
}

static DEFAULT_STATUSES: LazyLock<BTreeMap<Resource, Value>> = LazyLock::new(|| {
    let default = |crd: Value| {
        let status = &crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["status"];
        (crd.text("/spec/names/plural").parse().unwrap(), status["default"].clone())
    };
    crd::definitions().map(default).into()
});

/// An error response, as the `Status` object in its body.
#[derive(Clone, Debug)]
pub struct Failure(pub Value);

impl Failure {
    pub fn new(code: u16, reason: &str, message: impl Into<String>) -> Self {
        let message = message.into();
        Self(
            json!({"kind": "Status", "apiVersion": "v1", "status": "Failure", "code": code, "reason": reason, "message": message}),
        )
    }

    fn not_found(key: &Key) -> Self {
        Self::new(404, "NotFound", format!("{key} not found"))
    }

    fn conflict(key: &Key) -> Self {
        Self::new(409, "Conflict", format!("{key} has been modified"))
    }
}

pub type Stored = Result<Arc<Value>, Failure>;

/// One write. A deletion has no `after`, and a creation has no `before`.
#[derive(Clone)]
pub struct Change {
    pub resource: Resource,
    pub before: Option<Arc<Value>>,
    pub after: Option<Arc<Value>>,
}

/// What etcd holds.
#[derive(Clone, Default)]
pub struct Backup {
    objects: BTreeMap<Resource, BTreeMap<Key, Arc<Value>>>,
    version: u64,
}

#[derive(Default)]
pub struct ApiServer {
    data: Backup,
    uids_used: u64,
    history: watch::History,
    /// The remaining objects of each paged listing, by its `continue` token.
    listings: BTreeMap<String, (u64, Vec<Arc<Value>>)>,
    /// A page holds no more than this, whatever limit the client asks for.
    pub largest_page: Option<usize>,
    /// The writes that the simulation has not yet checked.
    pub unchecked: Vec<Change>,
}

impl ApiServer {
    pub fn version(&self) -> u64 {
        self.data.version
    }

    pub fn get(&self, resource: Resource, key: &Key) -> Option<&Arc<Value>> {
        self.data.objects.get(&resource)?.get(key)
    }

    pub fn all(&self, resource: Resource) -> impl Iterator<Item = &Arc<Value>> + Clone {
        self.data.objects.get(&resource).into_iter().flat_map(BTreeMap::values)
    }

    /// The same as [`Self::all`], for a caller that goes on to write.
    pub fn list(&self, resource: Resource) -> Vec<Arc<Value>> {
        self.all(resource).cloned().collect()
    }

    pub fn create(&mut self, resource: Resource, mut object: Value) -> Stored {
        self.uids_used += 1;
        if let Some(prefix) = object["metadata"]["generateName"].as_str() {
            object["metadata"]["name"] = format!("{prefix}{}", self.uids_used).into();
        }
        if self.get(resource, &object.key()).is_some() {
            return Err(Failure::new(409, "AlreadyExists", format!("{} already exists", object.key())));
        }
        let metadata = &mut object["metadata"];
        (metadata["uid"], metadata["creationTimestamp"]) = (format!("uid-{}", self.uids_used).into(), json!(now()));
        if resource.is_custom() {
            metadata["generation"] = 1.into();
        }
        // A kubelet registers its Node with a status.
        if resource.has_status_subresource() && resource != Resource::Node {
            copy_field(&mut object, &Value::Null, "status");
        }
        if object["status"].is_null()
            && let Some(default) = DEFAULT_STATUSES.get(&resource)
        {
            object["status"] = default.clone();
        }
        drop_empty_metadata(&mut object);
        Ok(self.store(resource, object))
    }

    /// Stores an object with its UID, times and status, as another API server had it.
    pub fn load(&mut self, resource: Resource, object: Value) {
        self.store(resource, object);
    }

    /// Applies a JSON merge patch. A `subresource` that is not empty changes only the status.
    pub fn patch(&mut self, resource: Resource, key: &Key, subresource: &str, patch: &Value) -> Stored {
        let mut object = Value::clone(self.get(resource, key).ok_or_else(|| Failure::not_found(key))?);
        json_patch::merge(&mut object, patch);
        self.update(resource, key, subresource, object)
    }

    pub fn update(&mut self, resource: Resource, key: &Key, subresource: &str, mut object: Value) -> Stored {
        let before = Arc::clone(self.get(resource, key).ok_or_else(|| Failure::not_found(key))?);
        let required_version = object.text("/metadata/resourceVersion");
        if !required_version.is_empty() && required_version != before.text("/metadata/resourceVersion") {
            return Err(Failure::conflict(key));
        }
        if !subresource.is_empty() {
            let sent = std::mem::replace(&mut object, Value::clone(&before));
            copy_field(&mut object, &sent, "status");
        } else if resource.has_status_subresource() {
            copy_field(&mut object, &before, "status");
        }
        for field in ["uid", "resourceVersion", "generation", "creationTimestamp", "deletionTimestamp"] {
            copy_field(&mut object["metadata"], &before["metadata"], field);
        }
        drop_empty_metadata(&mut object);

        let old_finalizers = before.items("/metadata/finalizers");
        if before.is_deleting() && object.items("/metadata/finalizers").iter().any(|it| !old_finalizers.contains(it)) {
            return Err(Failure::new(422, "Invalid", "no new finalizers can be added if the object is being deleted"));
        }
        if object == *before {
            return Ok(before);
        }
        if before.is_deleting() && resource != Resource::Pod && object.items("/metadata/finalizers").is_empty() {
            self.remove(resource, key);
            return Ok(Arc::new(object));
        }
        let status_counts = !resource.has_status_subresource() && object["status"] != before["status"];
        if object["spec"] != before["spec"] || status_counts {
            raise_generation(&mut object);
        }
        Ok(self.store(resource, object))
    }

    /// `options` is a `DeleteOptions`. The result is the object if it stays for now.
    pub fn delete(&mut self, resource: Resource, key: &Key, options: &Value) -> Result<Option<Arc<Value>>, Failure> {
        let before = Arc::clone(self.get(resource, key).ok_or_else(|| Failure::not_found(key))?);
        for field in ["uid", "resourceVersion"] {
            let required = &options["preconditions"][field];
            if !required.is_null() && *required != before["metadata"][field] {
                return Err(Failure::conflict(key));
            }
        }
        let mut finalizers = before.items("/metadata/finalizers").to_vec();
        if let Some(policy) = options["propagationPolicy"].as_str() {
            finalizers.retain(|name| name != "foregroundDeletion" && name != "orphan");
            finalizers.extend((policy == "Orphan").then(|| json!("orphan")));
            finalizers.extend((policy == "Foreground").then(|| json!("foregroundDeletion")));
        }
        // A pod stays until its kubelet has stopped it and deletes it with no grace period.
        let has_grace_period = resource == Resource::Pod && options["gracePeriodSeconds"] != 0;
        if finalizers.is_empty() && !has_grace_period {
            self.remove(resource, key);
            return Ok(None);
        }
        let mut object = Value::clone(&before);
        object["metadata"]["finalizers"] = finalizers.into();
        if !before.is_deleting() {
            let grace_period = before["spec"]["terminationGracePeriodSeconds"].as_u64().unwrap_or(30);
            object["metadata"]["deletionTimestamp"] =
                json!(now() + seconds(if has_grace_period { grace_period } else { 0 }));
            raise_generation(&mut object);
        }
        drop_empty_metadata(&mut object);
        Ok(Some(if object == *before { before } else { self.store(resource, object) }))
    }

    /// Of disruption budgets, it knows only those that select by labels and have `maxUnavailable: 0` or a number as
    /// `minAvailable`.
    fn evict(&mut self, key: &Key, eviction: &Value) -> Result<(), Failure> {
        let pod = self.get(Resource::Pod, key).ok_or_else(|| Failure::not_found(key))?;
        let protects_pod = |budget: &&Arc<Value>| {
            let covers = |pod: &Value| {
                let mut labels = budget["spec"]["selector"]["matchLabels"].as_object().into_iter().flatten();
                budget.key().namespace == pod.key().namespace
                    && labels.all(|(name, value)| pod.label(name) == value.as_str())
            };
            let others = self.all(Resource::Pod).filter(|it| covers(it) && it.uid() != pod.uid());
            let healthy = others.filter(|it| it.is_ready() && !it.is_deleting()).count() as u64;
            let is_short = budget["spec"]["minAvailable"].as_u64().is_some_and(|least| healthy < least);
            covers(pod) && (budget["spec"]["maxUnavailable"] == 0 || is_short)
        };
        let is_running = !pod.is_deleting() && pod["status"]["phase"] != "Pending";
        if let Some(budget) = self.all(Resource::DisruptionBudget).find(protects_pod).filter(|_| is_running) {
            let mut failure = Failure::new(429, "TooManyRequests", "Cannot evict pod");
            let message = format!("The disruption budget {} needs 1 healthy pods and has 1 currently", budget.name());
            failure.0["details"] = json!({"causes": [{"reason": "DisruptionBudget", "message": message}]});
            return Err(failure);
        }
        if !eviction.items("/deleteOptions/dryRun").is_empty() {
            return Ok(());
        }
        self.delete(Resource::Pod, key, &eviction["deleteOptions"]).map(drop)
    }

    fn store(&mut self, resource: Resource, mut object: Value) -> Arc<Value> {
        self.data.version += 1;
        object["metadata"]["resourceVersion"] = self.data.version.to_string().into();
        let object = Arc::new(object);
        let before = self.data.objects.entry(resource).or_default().insert(object.key(), Arc::clone(&object));
        self.publish(Change { resource, before, after: Some(Arc::clone(&object)) });
        object
    }

    fn remove(&mut self, resource: Resource, key: &Key) {
        self.data.version += 1;
        let before = self.data.objects.entry(resource).or_default().remove(key);
        self.publish(Change { resource, before, after: None });
    }

    fn publish(&mut self, change: Change) {
        self.history.add(self.data.version, &change);
        self.unchecked.push(change);
    }

    /// Closes every watch and forgets the past changes, as a restart of the API server does.
    pub fn restart(&mut self) {
        self.history.reset(self.data.version);
        self.listings.clear();
    }

    pub fn backup(&self) -> Backup {
        self.data.clone()
    }

    /// Drops every pool, set and Machine, as if their CRDs had been removed from etcd.
    pub fn lose_custom_objects(&mut self) {
        self.data.objects.retain(|resource, _| !resource.is_custom());
        self.restart();
    }

    /// Resource versions go back too, as they do unless `etcdutl snapshot restore` is told to raise them.
    pub fn restore(&mut self, backup: Backup) {
        self.data = backup;
        self.restart();
    }
}

/// Makes `target` have the field as `source` has it, or lack it.
fn copy_field(target: &mut Value, source: &Value, field: &str) {
    match source.get(field) {
        Some(value) => target[field] = value.clone(),
        None => drop(target.as_object_mut().and_then(|fields| fields.remove(field))),
    }
}

fn drop_empty_metadata(object: &mut Value) {
    let is_empty = |value: &Value| match value {
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
        other => other.is_null() || other == "",
    };
    if let Some(metadata) = object["metadata"].as_object_mut() {
        metadata.retain(|_, value| !is_empty(value));
    }
}

fn raise_generation(object: &mut Value) {
    if let Some(generation) = object["metadata"]["generation"].as_i64() {
        object["metadata"]["generation"] = (generation + 1).into();
    }
}
