//! The Deployment of a controller, drover's or upstream's: what it is configured with, and edits of that.

mod environment;
pub mod flags;
mod installation;
#[cfg(test)]
mod tests;

use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{Container, PodSpec},
};
use serde::Deserialize;
use serde_json::{Value, json};

pub use self::environment::{KEY_VARIABLES, ROLE_VARIABLES, Sources, from_secret, plain_variable};
use self::flags::Flag;
pub use self::installation::Installation;
use super::json::{items, text};
use crate::api::{
    fields::go_bool,
    joining::Joining,
    names::{SYSTEM_NAMESPACE, annotation},
    upstream,
};

/// It has no `Debug`, because its flags and variables may hold passwords.
#[derive(Clone, Default)]
pub struct ControllerDeployment {
    deployment: Deployment,
    /// The object as it was read. A newer API server has fields that `Deployment` lacks, and they must not be lost.
    stored: Value,
}

impl ControllerDeployment {
    pub fn decode(stored: Value) -> anyhow::Result<Self> {
        // The parser's own message could quote a password.
        let deployment = serde_path_to_error::deserialize(&stored).map_err(|error| {
            anyhow::anyhow!("cannot read {} of Deployment {}", error.path(), stored["metadata"]["name"])
        })?;
        Ok(Self { deployment, stored })
    }

    /// The object as it was read, with the edits that were made since.
    pub fn to_json(&self) -> Value {
        let unedited = Deployment::deserialize(&self.stored).unwrap_or_default();
        apply_edits("", &self.stored, &json!(unedited), &json!(self.deployment))
    }

    pub fn name(&self) -> &str {
        self.deployment.metadata.name.as_deref().unwrap_or_default()
    }

    pub fn has_label(&self, key: &str) -> bool {
        self.deployment.metadata.labels.as_ref().is_some_and(|labels| labels.contains_key(key))
    }

    pub fn helm_release(&self) -> Option<&str> {
        self.deployment.metadata.annotations.as_ref()?.get("meta.helm.sh/release-name").map(String::as_str)
    }

    pub fn replicas(&self) -> i32 {
        self.deployment.spec.as_ref().and_then(|spec| spec.replicas).unwrap_or(1)
    }

    pub fn available_replicas(&self) -> i32 {
        self.deployment.status.as_ref().and_then(|status| status.available_replicas).unwrap_or(0)
    }

    fn pod(&self) -> Option<&PodSpec> {
        self.deployment.spec.as_ref()?.template.spec.as_ref()
    }

    fn pod_mut(&mut self) -> &mut PodSpec {
        self.deployment.spec.get_or_insert_default().template.spec.get_or_insert_default()
    }

    /// The controller's container is the one that is named like the Deployment, or else the first.
    fn container_index(&self) -> usize {
        self.pod().and_then(|pod| pod.containers.iter().position(|it| it.name == self.name())).unwrap_or(0)
    }

    fn container(&self) -> Option<&Container> {
        self.pod()?.containers.get(self.container_index())
    }

    fn container_mut(&mut self) -> &mut Container {
        let index = self.container_index();
        let containers = &mut self.pod_mut().containers;
        if containers.is_empty() {
            containers.push(Container::default());
        }
        &mut containers[index]
    }

    pub fn service_account(&self) -> Option<&str> {
        self.pod()?.service_account_name.as_deref().filter(|name| !name.is_empty())
    }

    pub fn is_on_host_network(&self) -> bool {
        self.pod().is_some_and(|pod| pod.host_network == Some(true))
    }

    pub fn image(&self) -> &str {
        self.container().and_then(|container| container.image.as_deref()).unwrap_or_default()
    }

    pub fn set_image(&mut self, image: &str) {
        self.container_mut().image = Some(image.to_owned());
    }

    /// The file name of the container's command.
    pub fn program(&self) -> Option<&str> {
        self.container()?.command.as_ref()?.first()?.rsplit('/').next()
    }

    pub fn flags(&self) -> Vec<Flag> {
        let Some(container) = self.container() else { return Vec::new() };
        flags::parse(container.command.iter().chain(&container.args).flatten().map(String::as_str))
    }

    pub fn flag(&self, name: &str) -> Option<String> {
        self.flags().into_iter().rfind(|flag| flag.name == name).map(|flag| flag.value)
    }

    pub fn joining(&self) -> Joining {
        Joining::of(self.flag("eks-cluster"))
    }

    /// Fails if it has one of upstream's flags with which `drover run` refuses to start.
    pub fn check_limits(&self) -> Result<(), String> {
        upstream::LIMITING_FLAGS.into_iter().try_for_each(|name| {
            upstream::check_limit(name, &self.flag(name).unwrap_or_default())
                .map_err(|why| format!("Deployment {} has the flag -{name}, which is refused: {why}", self.name()))
        })
    }

    /// It is empty if drover watches every namespace.
    pub fn watched_namespaces(&self) -> Vec<String> {
        flags::watched_namespaces(&self.flags()).unwrap_or_default()
    }

    /// The namespace of its Lease, or `None` if leader election is off.
    pub fn lease_namespace(&self) -> Option<String> {
        let is_elected = self.flag("enable-leader-election").and_then(|value| go_bool(&value)).unwrap_or(true);
        let namespace = self.flag("leader-election-namespace").filter(|value| !value.is_empty());
        is_elected.then(|| namespace.unwrap_or_else(|| SYSTEM_NAMESPACE.to_owned()))
    }

    /// Whether it acts only while it holds the Lease that drover and upstream share.
    pub fn takes_the_lease(&self) -> bool {
        self.lease_namespace().as_deref() == Some(SYSTEM_NAMESPACE)
    }

    /// Puts these flags in the place of any with their names.
    pub fn set_flags(&mut self, words: &[String]) {
        let arguments = self.container_mut().args.get_or_insert_default();
        *arguments = flags::replace(arguments, words);
    }

    /// The `matchLabels` of its selector.
    pub fn pod_labels(&self) -> impl Iterator<Item = (&String, &String)> {
        self.deployment.spec.iter().filter_map(|spec| spec.selector.match_labels.as_ref()).flatten()
    }

    /// Whether the pod is one of this Deployment's, and may still be running.
    pub fn runs(&self, pod: &Value) -> bool {
        let has_label = |(key, value): (&String, &String)| pod["metadata"]["labels"][key] == *value;
        let is_selected = self.pod_labels().next().is_some() && self.pod_labels().all(has_label);
        is_selected && !matches!(text(&pod["status"]["phase"]), "Succeeded" | "Failed")
    }

    /// How many replicas it had when drover stopped it, if it is still stopped.
    pub fn stopped_replicas(&self) -> Option<i32> {
        let recorded = self.deployment.metadata.annotations.as_ref()?.get(annotation::STOPPED_REPLICAS)?;
        recorded.parse().ok().filter(|count| *count >= 0 && self.replicas() == 0)
    }

    pub fn stop(&mut self) {
        let replicas = self.replicas();
        if replicas > 0 {
            let annotations = self.deployment.metadata.annotations.get_or_insert_default();
            annotations.insert(annotation::STOPPED_REPLICAS.to_owned(), replicas.to_string());
            self.deployment.spec.get_or_insert_default().replicas = Some(0);
        }
    }

    pub fn start(&mut self) {
        if self.replicas() == 0 {
            let replicas = self.stopped_replicas().unwrap_or(1);
            self.deployment.spec.get_or_insert_default().replicas = Some(replicas);
            if let Some(annotations) = &mut self.deployment.metadata.annotations {
                annotations.remove(annotation::STOPPED_REPLICAS);
            }
        }
    }

    /// Why not every replica of the latest version is available, or `None` if all are.
    pub fn why_not_ready(&self, pods: &[Value]) -> Option<String> {
        let (status, wanted) = (self.deployment.status.clone().unwrap_or_default(), self.replicas());
        let counts = [status.replicas, status.updated_replicas, status.available_replicas].map(|it| it.unwrap_or(0));
        if status.observed_generation == self.deployment.metadata.generation && counts == [wanted; 3] {
            return None;
        }
        if let Some(failure) = status.conditions.iter().flatten().find(|it| it.type_ == "ReplicaFailure") {
            return Some(failure.message.clone().unwrap_or_default());
        }
        if let Some(error) = pods.iter().filter(|pod| self.runs(pod)).find_map(pod_error) {
            return Some(error);
        }
        let [total, updated, available] = counts;
        let old = total.saturating_sub(updated).max(0);
        let ready = available.saturating_sub(old).max(0);
        Some(format!("{ready} of {wanted} {} are ready", if old > 0 { "new pods" } else { "pods" }))
    }
}

/// Makes in `stored` the changes that lead from `before` to `after`. Those two lack the fields of `stored` that
/// k8s-openapi does not know. `field` is the name under which all three are found.
fn apply_edits(field: &str, stored: &Value, before: &Value, after: &Value) -> Value {
    match (stored, before, after) {
        _ if before == after => stored.clone(),
        (Value::Object(stored_fields), Value::Object(old), Value::Object(new)) => {
            let mut fields = stored_fields.clone();
            fields.retain(|name, _| new.contains_key(name) || !old.contains_key(name));
            for (name, value) in new.iter().filter(|(name, value)| old.get(*name) != Some(value)) {
                fields.insert(name.clone(), apply_edits(name, &stored[name], &before[name], value));
            }
            fields.into()
        }
        // A container is edited in its place in the list.
        (Value::Array(_), Value::Array(_), Value::Array(new)) if field == "containers" => {
            new.iter().enumerate().map(|(index, item)| apply_edits("", &stored[index], &before[index], item)).collect()
        }
        // An entry of any other list, such as a variable or a volume, is either kept or replaced as a whole.
        (Value::Array(_), Value::Array(old), Value::Array(new)) => {
            let as_stored = |item| old.iter().position(|known| known == item).map_or(item, |index| &stored[index]);
            new.iter().map(as_stored).cloned().collect()
        }
        _ => after.clone(),
    }
}

/// Why the pod cannot be scheduled, or what its failing container last said.
fn pod_error(pod: &Value) -> Option<String> {
    let status = &pod["status"];
    let conditions = items(&status["conditions"]).iter();
    let unscheduled = conditions.filter(|condition| condition["reason"] == "Unschedulable");
    let containers = items(&status["containerStatuses"]).iter().filter(|container| container["ready"] != true);
    let states = containers.flat_map(|it| [&it["lastState"]["terminated"], &it["state"]["waiting"]]);
    let state = unscheduled.chain(states).find(|state| state["message"].is_string())?;
    let last_line = text(&state["message"]).trim().lines().next_back().unwrap_or_default();
    Some(format!("pod {}: {}: {last_line}", text(&pod["metadata"]["name"]), text(&state["reason"])))
}
