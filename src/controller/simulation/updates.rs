//! What a node does with the pods of an update in place. The lab runs the real script.

use std::{collections::BTreeMap, io::Read, sync::Arc};

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Value, json};

use super::{
    api_server::Resource,
    kubelets::BROKEN_VERSION,
    object::KubeObject,
    world::{NAMESPACE, World},
};
use crate::{
    api::{object::Key, time::Time},
    process::now,
};

/// No mirror has a kubelet of this version.
pub const MISSING_VERSION: &str = "1.33.99";

/// By the name of the pod.
#[derive(Default)]
pub struct Updates(BTreeMap<String, Run>);

#[derive(Clone)]
struct Run {
    instance: String,
    version: String,
    is_switch: bool,
    ends_at: Time,
    has_ended: bool,
}

pub fn is_of_update(object: &Value) -> bool {
    object.label("app.kubernetes.io/name") == Some("drover-update")
}

fn minor(version: &str) -> Option<&str> {
    version.split('.').nth(1)
}

impl World {
    pub fn run_updates(&mut self) {
        let pods: Vec<_> = self.api.all(Resource::Pod).filter(|pod| is_of_update(pod)).cloned().collect();
        for pod in &pods {
            let node = self.api.get(Resource::Node, &Key::new("", pod.text("/spec/nodeName")));
            let instance = node.and_then(|node| node.instance_id()).map(str::to_owned);
            let secret = Key::new(NAMESPACE, pod["metadata"]["ownerReferences"][0].text("/name"));
            match (instance, self.api.get(Resource::Secret, &secret).cloned()) {
                (Some(instance), Some(secret)) if !pod.is_deleting() => self.run_update_pod(pod, &instance, &secret),
                _ => _ = self.api.delete(Resource::Pod, &pod.key(), &json!({"gracePeriodSeconds": 0})),
            }
        }
        // A switch that has begun ends whatever happens to its pod.
        let due: Vec<_> = self.updates.0.values_mut().filter(|it| !it.has_ended && now() >= it.ends_at).collect();
        let ended = due.into_iter().filter_map(|run| {
            run.has_ended = true;
            run.is_switch.then(|| run.clone())
        });
        ended.collect::<Vec<_>>().into_iter().for_each(|run| self.end_switch(&run));
        let has_lost_its_node = |secret: &&Arc<Value>| {
            is_of_update(secret) && self.api.all(Resource::Node).all(|node| Some(node.uid()) != secret.owner_uid())
        };
        for secret in self.api.all(Resource::Secret).filter(has_lost_its_node).cloned().collect::<Vec<_>>() {
            self.api.delete(Resource::Secret, &secret.key(), &Value::Null).unwrap();
        }
    }

    fn run_update_pod(&mut self, pod: &Value, instance: &str, secret: &Value) {
        if !self.is_reachable(instance) || !pod["status"]["containerStatuses"].is_null() {
            return;
        }
        let Some(run) = self.updates.0.get(pod.name()) else { return self.start_update_pod(pod, instance, secret) };
        let failure = match run.version.as_str() {
            _ if !run.has_ended => return,
            MISSING_VERSION => {
                Some((1, "drover: failed download kubelet (try 5)\ndrover: | 404\ndrover: failed script: status 1"))
            }
            BROKEN_VERSION if run.is_switch => Some((3, "drover: failed kubelet: it keeps exiting")),
            _ => None,
        };
        let (code, message) = failure.unwrap_or_default();
        let container = json!({"state": {"terminated": {"exitCode": code, "message": message}}});
        let status =
            json!({"phase": if code == 0 { "Succeeded" } else { "Running" }, "containerStatuses": [container]});
        self.api.patch(Resource::Pod, &pod.key(), "status", &json!({"status": status})).unwrap();
    }

    fn start_update_pod(&mut self, pod: &Value, instance: &str, secret: &Value) {
        let (packed, mut script) = (STANDARD.decode(secret.text("/stringData/script")).unwrap(), String::new());
        flate2::read::GzDecoder::new(&packed[..]).read_to_string(&mut script).unwrap();
        let version = script.lines().find_map(|line| line.strip_prefix("KUBELET_VERSION=")).unwrap().to_owned();
        let is_switch = pod.name().ends_with("-switch");
        if is_switch {
            self.check_switch(instance, &version);
            // The API server may or may not hear that the kubelet is away.
            self.kubelets.get_mut(instance).unwrap().is_restarting = self.rng.percent(50);
            // In an evacuated zone, a node that is not Ready is taken to be dead, and so is exempt from maxSurge.
            if !self.pool.evacuated.is_empty() {
                self.audit.exempt(&self.machine_of(instance));
            }
            self.log("update switches", format_args!("{instance} to {version}"));
        }
        let (instance, ends_at) = (instance.to_owned(), now() + self.rng.seconds(1, 8));
        self.updates.0.insert(pod.name().to_owned(), Run { instance, version, is_switch, ends_at, has_ended: false });
    }

    /// A minor version needs an empty node, and no node is changed unless its Machine says so.
    fn check_switch(&mut self, instance: &str, version: &str) {
        let machine = self.api.all(Resource::Machine).find(|it| it.instance_id() == Some(instance)).cloned();
        let machine = machine.unwrap_or_default();
        let is_excused = self.count("etcd restored") > 0
            || machine.text("/status/disruption/method") != "Update" && machine.is_leaving();
        let is_stored = machine.text("/status/disruption/step") == "Updating";
        self.require(is_stored || is_excused, || format!("{instance} was updated, and its Machine does not say so"));
        let node = self.kubelets[instance].node_name.clone();
        let must_go = |pod: &&Arc<Value>| {
            let stays =
                is_of_update(pod) || pod.is_deleting() || pod["metadata"]["ownerReferences"][0]["kind"] == "DaemonSet";
            let tolerates_cordon = pod.items("/spec/tolerations").iter().any(|it| it["key"].is_null());
            pod.text("/spec/nodeName") == node && !stays && !tolerates_cordon
        };
        let left = self.api.all(Resource::Pod).find(must_go).map(|pod| pod.name().to_owned());
        let is_safe = left.is_none()
            || minor(version) == minor(&self.kubelets[instance].version)
            || machine["status"]["drain"]["timedOut"] == true;
        self.require(is_safe || is_excused, || format!("{instance} got kubelet {version} under pod {}", left.unwrap()));
    }

    fn end_switch(&mut self, run: &Run) {
        let Some(kubelet) = self.kubelets.get_mut(&run.instance) else { return };
        kubelet.is_restarting = false;
        if run.version == BROKEN_VERSION {
            return self.log("update goes back", &run.instance);
        }
        (kubelet.version, kubelet.version_since) = (run.version.clone(), now());
        self.log("node is updated", format_args!("{} to {}", run.instance, run.version));
        let Some(node) = self.node_of(&run.instance).cloned() else { return };
        let mut status = self.node_details(&run.instance)["status"].take();
        status["conditions"] = json!([node.condition("Ready")]);
        self.api.patch(Resource::Node, &node.key(), "status", &json!({"status": status})).unwrap();
        self.probe_pods_again(node.name());
    }
}
