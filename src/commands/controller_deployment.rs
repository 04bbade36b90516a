//! A controller's Deployment, drover's or upstream's. It stays JSON, so that an edit loses no field.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::json::{items, text};
use crate::api::{
    config_var::{Sensitive, SourceKind},
    instance_spec::Identity,
    names::{SYSTEM_NAMESPACE, annotation},
    object::Key,
};

pub const KEY_VARIABLES: [&str; 3] = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"];
pub const ROLE_VARIABLES: [&str; 2] = ["AWS_ROLE_ARN", "AWS_WEB_IDENTITY_TOKEN_FILE"];

/// The entries of Secrets and ConfigMaps.
pub type Sources = BTreeMap<(SourceKind, Key), BTreeMap<String, Sensitive>>;

/// It has no `Debug`, as its flags and variables may hold passwords.
#[derive(Clone, PartialEq)]
pub struct Workload(pub Value);

pub struct Flag {
    pub name: String,
    /// `true` for a bare flag.
    pub value: String,
    /// How it is spelt: one word or two.
    words: Vec<String>,
}

pub struct Variable {
    /// The entry for a container's `env` that gives the same value.
    pub definition: Value,
    /// `None` if what it refers to is missing.
    pub value: Option<Sensitive>,
}

/// Reads flags with one dash or two. Words before the first flag are left out.
pub fn flags<'a>(words: impl IntoIterator<Item = &'a str>) -> Vec<Flag> {
    let mut flags: Vec<Flag> = Vec::new();
    for word in words {
        if word.starts_with('-') {
            let flag = word.trim_start_matches('-');
            let (name, value) = flag.split_once('=').unwrap_or((flag, "true"));
            flags.push(Flag { name: name.to_owned(), value: value.to_owned(), words: vec![word.to_owned()] });
        } else if let Some(flag) = flags.last_mut() {
            word.clone_into(&mut flag.value);
            flag.words.push(word.to_owned());
        }
    }
    flags
}

/// Replaces the list's entry with this name, or adds or removes it.
fn set_named(owner: &mut Value, list: &str, name: &str, entry: Option<Value>) {
    let mut entries = items(&owner[list]).to_vec();
    match (entries.iter().position(|known| known["name"] == name), entry) {
        (Some(index), Some(entry)) => entries[index] = entry,
        (Some(index), None) => drop(entries.remove(index)),
        (None, Some(entry)) => entries.push(entry),
        (None, None) => return,
    }
    owner[list] = entries.into();
}

pub fn from_secret(variable: &str, secret: &str, key: &str) -> Value {
    json!({ "name": variable, "valueFrom": { "secretKeyRef": { "name": secret, "key": key } } })
}

impl Workload {
    pub fn name(&self) -> &str {
        text(&self.0["metadata"]["name"])
    }

    pub fn replicas(&self) -> u64 {
        self.0["spec"]["replicas"].as_u64().unwrap_or(1)
    }

    fn pod(&self) -> &Value {
        &self.0["spec"]["template"]["spec"]
    }

    /// The container named like the Deployment, else the first: the API server admits no pod without one.
    fn main_container(&self) -> usize {
        items(&self.pod()["containers"]).iter().position(|container| container["name"] == self.name()).unwrap_or(0)
    }

    pub fn container(&self) -> &Value {
        &self.pod()["containers"][self.main_container()]
    }

    pub fn container_mut(&mut self) -> &mut Value {
        let index = self.main_container();
        &mut self.0["spec"]["template"]["spec"]["containers"][index]
    }

    /// Whether the pod is one of this Deployment's, and may still be running.
    pub fn runs(&self, pod: &Value) -> bool {
        let selector = self.0["spec"]["selector"]["matchLabels"].as_object();
        let is_selected =
            selector.is_some_and(|labels| labels.iter().all(|(key, value)| pod["metadata"]["labels"][key] == *value));
        is_selected && !matches!(text(&pod["status"]["phase"]), "Succeeded" | "Failed")
    }

    pub fn flags(&self) -> Vec<Flag> {
        let container = self.container();
        flags(items(&container["command"]).iter().chain(items(&container["args"])).map(text))
    }

    pub fn flag(&self, name: &str) -> Option<String> {
        self.flags().into_iter().rfind(|flag| flag.name == name).map(|flag| flag.value)
    }

    /// Puts these flags in the place of any with their names.
    pub fn set_flags(&mut self, words: &[String]) {
        let given = flags(words.iter().map(String::as_str));
        let arguments = || items(&self.container()["args"]).iter().map(text);
        let mut result: Vec<_> = arguments().take_while(|word| !word.starts_with('-')).map(str::to_owned).collect();
        let present = flags(arguments());
        let mut placed = Vec::new();
        for name in present.iter().chain(&given).map(|flag| &flag.name) {
            if !placed.contains(&name) {
                let source = if given.iter().any(|flag| flag.name == *name) { &given } else { &present };
                result.extend(source.iter().filter(|flag| flag.name == *name).flat_map(|flag| flag.words.clone()));
                placed.push(name);
            }
        }
        self.container_mut()["args"] = result.into();
    }

    pub fn set_variable(&mut self, name: &str, definition: Option<Value>) {
        set_named(self.container_mut(), "env", name, definition);
    }

    /// Mounts a volume, given as its source and its folder, or removes it.
    pub fn set_volume(&mut self, name: &str, volume: Option<(Value, &str)>) {
        let (mut source, folder) = volume.unzip();
        if let Some(source) = &mut source {
            source["name"] = name.into();
        }
        let mount = folder.map(|folder| json!({ "name": name, "mountPath": folder, "readOnly": true }));
        set_named(&mut self.0["spec"]["template"]["spec"], "volumes", name, source);
        set_named(self.container_mut(), "volumeMounts", name, mount);
    }

    /// The Secrets and ConfigMaps that its variables and volumes come from.
    pub fn sources(&self) -> Vec<(SourceKind, Key)> {
        let references = items(&self.container()["env"]).iter().map(|variable| &variable["valueFrom"]);
        let holders = references.chain(items(&self.container()["envFrom"])).chain(items(&self.pod()["volumes"]));
        holders.filter_map(source_in).map(|(source, _)| source).collect()
    }

    pub fn variables(&self, sources: &Sources) -> BTreeMap<String, Variable> {
        let mut variables = BTreeMap::new();
        for bulk in items(&self.container()["envFrom"]) {
            let Some((source, _)) = source_in(bulk) else { continue };
            let field = if source.0 == SourceKind::Secret { "secretKeyRef" } else { "configMapKeyRef" };
            for (key, value) in sources.get(&source).into_iter().flatten() {
                let name = format!("{}{key}", text(&bulk["prefix"]));
                let definition = json!({ "name": name, "valueFrom": { field: { "name": source.1.name, "key": key } } });
                variables.insert(name, Variable { definition, value: Some(value.clone()) });
            }
        }
        for definition in items(&self.container()["env"]) {
            let value = match source_in(&definition["valueFrom"]) {
                Some((source, reference)) => {
                    let found = sources.get(&source).and_then(|entries| entries.get(text(&reference["key"]))).cloned();
                    found.or_else(|| (reference["optional"] == true).then(Sensitive::default))
                }
                None => Some(Sensitive::new(text(&definition["value"]))),
            };
            variables.insert(text(&definition["name"]).to_owned(), Variable { definition: definition.clone(), value });
        }
        variables
    }

    /// A variable's value, unless that is missing or blank.
    pub fn variable(&self, name: &str, sources: &Sources) -> Option<Sensitive> {
        let value = self.variables(sources).remove(name)?.value?;
        let value = value.expose().trim();
        (!value.is_empty()).then(|| Sensitive::new(value))
    }

    /// Fills in what a spec leaves to the controller's environment. An `Identity` cannot hold temporary keys.
    pub fn lend_credentials(&self, identity: &mut Identity, sources: &Sources) {
        let variable = |name: &str| self.variable(name, sources);
        if identity.keys.is_none() && variable("AWS_SESSION_TOKEN").is_none() {
            identity.keys = variable("AWS_ACCESS_KEY_ID").zip(variable("AWS_SECRET_ACCESS_KEY"));
        }
        if identity.role_arn.is_none() {
            identity.role_arn = variable("AWS_ASSUME_ROLE_ARN").map(|arn| arn.expose().to_owned());
        }
        if identity.external_id.is_none() {
            identity.external_id = variable("AWS_ASSUME_ROLE_EXTERNAL_ID");
        }
    }

    /// The content of a file in its container, if a Secret or ConfigMap supplies that.
    pub fn file<'a>(&self, path: &str, sources: &'a Sources) -> Option<&'a Sensitive> {
        items(&self.container()["volumeMounts"]).iter().find_map(|mount| {
            let below = std::path::Path::new(path).strip_prefix(text(&mount["mountPath"])).ok()?.to_str()?;
            let name = if below.is_empty() { text(&mount["subPath"]) } else { below };
            let volume = items(&self.pod()["volumes"]).iter().find(|volume| volume["name"] == mount["name"])?;
            let (source, reference) = source_in(volume)?;
            let renamed = items(&reference["items"]).iter().find(|item| item["path"] == name);
            sources.get(&source)?.get(renamed.map_or(name, |item| text(&item["key"])))
        })
    }

    /// How many replicas it had when drover stopped it, if it is still stopped.
    pub fn stopped_replicas(&self) -> Option<u64> {
        let noted = text(&self.0["metadata"]["annotations"][annotation::STOPPED_REPLICAS]);
        noted.parse().ok().filter(|_| self.replicas() == 0)
    }

    pub fn stop(&mut self) {
        if self.replicas() > 0 {
            self.0["metadata"]["annotations"][annotation::STOPPED_REPLICAS] = self.replicas().to_string().into();
            self.0["spec"]["replicas"] = 0.into();
        }
    }

    pub fn start(&mut self) {
        if self.replicas() == 0 {
            self.0["spec"]["replicas"] = self.stopped_replicas().unwrap_or(1).into();
            if let Some(annotations) = self.0.pointer_mut("/metadata/annotations").and_then(Value::as_object_mut) {
                annotations.remove(annotation::STOPPED_REPLICAS);
            }
        }
    }

    /// What keeps the latest version from running in full, if anything does.
    pub fn unreadiness(&self, pods: &[Value]) -> Option<String> {
        let (status, wanted) = (&self.0["status"], self.replicas());
        let count = |field: &str| status[field].as_u64().unwrap_or(0);
        let is_observed = status["observedGeneration"] == self.0["metadata"]["generation"];
        if is_observed && ["replicas", "updatedReplicas", "availableReplicas"].map(count) == [wanted; 3] {
            return None;
        }
        let refusal = items(&status["conditions"]).iter().find(|condition| condition["type"] == "ReplicaFailure");
        let trouble = refusal.map(|condition| text(&condition["message"]).to_owned());
        let trouble = trouble.or_else(|| pods.iter().filter(|pod| self.runs(pod)).find_map(pod_trouble));
        let old = count("replicas").saturating_sub(count("updatedReplicas"));
        let ready = count("availableReplicas").saturating_sub(old);
        let which = if old > 0 { "new pods" } else { "pods" };
        Some(trouble.unwrap_or_else(|| format!("{ready} of {wanted} {which} are ready")))
    }
}

/// The Secret or ConfigMap that a volume, an `envFrom` entry or a `valueFrom` names, and the reference itself.
fn source_in(holder: &Value) -> Option<((SourceKind, Key), &Value)> {
    let secrets = ["secretKeyRef", "secretRef", "secret"].map(|field| (SourceKind::Secret, field));
    let maps = ["configMapKeyRef", "configMapRef", "configMap"].map(|field| (SourceKind::ConfigMap, field));
    secrets.into_iter().chain(maps).find_map(|(kind, field)| {
        let reference = holder.get(field)?;
        let name = reference.get("name").or(reference.get("secretName"))?;
        Some(((kind, Key::new(SYSTEM_NAMESPACE, text(name))), reference))
    })
}

fn pod_trouble(pod: &Value) -> Option<String> {
    let status = &pod["status"];
    let conditions = items(&status["conditions"]).iter();
    let unscheduled = conditions.filter(|condition| condition["reason"] == "Unschedulable");
    let containers = items(&status["containerStatuses"]).iter().filter(|container| container["ready"] != true);
    let states = containers.flat_map(|it| [&it["lastState"]["terminated"], &it["state"]["waiting"]]);
    let state = unscheduled.chain(states).find(|state| state["message"].is_string())?;
    let last_line = text(&state["message"]).trim().lines().next_back().unwrap_or_default();
    Some(format!("pod {}: {}: {last_line}", text(&pod["metadata"]["name"]), text(&state["reason"])))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_arguments(arguments: &[&str]) -> Workload {
        Workload(json!({"spec": {"template": {"spec": {"containers": [{"args": arguments}]}}}}))
    }

    #[test]
    fn a_flag_is_replaced_in_its_place_however_it_is_spelt() {
        let mut workload = with_arguments(&["run", "-a", "1", "--b", "--m=x", "--m=y"]);
        workload.set_flags(&["--c=3", "--m=z", "--a=2"].map(String::from));
        assert_eq!(workload.container()["args"], json!(["run", "--a=2", "--b", "--m=z", "--c=3"]));
        assert_eq!(workload.flag("b").as_deref(), Some("true"));
    }

    #[test]
    fn only_what_a_spec_leaves_open_is_lent() {
        let lent = |names: &[&str]| {
            let env: Vec<_> = names.iter().map(|name| json!({"name": name, "value": "lent"})).collect();
            let workload = Workload(json!({"spec": {"template": {"spec": {"containers": [{"env": env}]}}}}));
            let role_arn = Some("own".to_owned());
            let mut identity = Identity { region: String::new(), keys: None, role_arn, external_id: None };
            workload.lend_credentials(&mut identity, &Sources::new());
            identity
        };
        let identity = lent(&["AWS_ASSUME_ROLE_ARN", "AWS_ASSUME_ROLE_EXTERNAL_ID"]);
        assert_eq!(identity.role_arn.as_deref(), Some("own"));
        assert_eq!(identity.external_id, Some(Sensitive::new("lent")));
        assert!(lent(&["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]).keys.is_some());
        assert!(lent(&["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"]).keys.is_none());
    }

    #[test]
    fn starting_undoes_stopping() {
        let mut workload = Workload(json!({"metadata": {"annotations": {}}, "spec": {"replicas": 3}}));
        let before = workload.clone();
        workload.stop();
        workload.stop();
        assert_eq!((workload.replicas(), workload.stopped_replicas()), (0, Some(3)));
        workload.start();
        assert!(workload == before);
    }

    #[test]
    fn a_pod_that_cannot_start_explains_the_wait() {
        let mut workload = Workload(json!({"spec": {"replicas": 2, "selector": {"matchLabels": {"app": "a"}}}}));
        let waiting = json!({"waiting": {"reason": "ErrImagePull", "message": "no such image"}});
        let status = json!({"containerStatuses": [{"state": waiting}]});
        let pod = |app| json!({"metadata": {"name": "p", "labels": {"app": app}}, "status": status});
        assert_eq!(workload.unreadiness(&[pod("a")]).unwrap(), "pod p: ErrImagePull: no such image");
        assert_eq!(workload.unreadiness(&[pod("b")]).unwrap(), "0 of 2 pods are ready");
        workload.0["status"] = json!({"replicas": 3, "updatedReplicas": 1, "availableReplicas": 2});
        assert_eq!(workload.unreadiness(&[]).unwrap(), "0 of 2 new pods are ready");
    }
}
