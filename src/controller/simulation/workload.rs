//! One replicated application, with the parts of the ReplicaSet controller, the scheduler and the kubelet that run it.

use std::{collections::BTreeMap, sync::Arc};

use serde_json::{Value, json};

use super::{api_server::Resource, kubelets::POD_NAMESPACE, object::KubeObject, world::World};
use crate::{
    api::{names::taint, object::Key, time::seconds},
    process::now,
};

/// A node of this version becomes Ready, and the application crashes on it.
pub const UNFIT_VERSION: &str = "1.34.0";
/// On a node of this version, the application crashes after each half minute and is Ready again soon afterwards.
pub const UNSTABLE_VERSION: &str = "1.34.5";
pub const APP: &str = "shop";

#[derive(Default)]
pub struct Workload {
    /// The name of each replica's current pod.
    pods: Vec<String>,
    pods_created: usize,
    /// For each replica that has lost its Ready pod and has no new one yet, the Node that the pod was on.
    pub lost_on: BTreeMap<usize, String>,
    last_ready_on: BTreeMap<usize, String>,
    pub most_pods_per_node: Option<usize>,
    pub grace_period: Option<u64>,
    /// Each new pod crashes, whichever node it is on.
    pub is_broken: bool,
}

fn has_no_execute_taint(node: &Value) -> bool {
    node.items("/spec/taints").iter().any(|taint| taint["effect"] == "NoExecute")
}

impl World {
    pub fn start_workload(&mut self, replicas: usize, has_budget: bool) {
        let (key, selector) = (Key::new(POD_NAMESPACE, APP), json!({"matchLabels": {"app": APP}}));
        self.apply(
            Resource::ReplicaSet,
            json!({"metadata": key, "spec": {"replicas": replicas, "selector": selector}}),
        );
        if has_budget {
            let spec = json!({"minAvailable": replicas - 1, "selector": selector});
            self.apply(Resource::DisruptionBudget, json!({"metadata": key, "spec": spec}));
        }
        self.workload = Some(Workload { pods: vec![String::new(); replicas], ..Workload::default() });
    }

    pub fn is_workload_whole(&self) -> bool {
        let is_serving = |name| self.app_pod(name).is_some_and(|pod| pod.is_ready() && !pod.is_deleting());
        self.workload.iter().flat_map(|workload| &workload.pods).all(is_serving)
    }

    pub fn serving_pods(&self) -> usize {
        let pods = self.api.all(Resource::Pod).filter(|pod| pod.label("app") == Some(APP));
        pods.filter(|pod| pod.is_ready() && !pod.is_deleting()).count()
    }

    /// Deletes every pod, so that the scheduler spreads the new ones evenly.
    pub fn spread_workload(&mut self) {
        for pod in self.api.list(Resource::Pod).iter().filter(|pod| pod.label("app") == Some(APP)) {
            self.api.delete(Resource::Pod, &pod.key(), &json!({"gracePeriodSeconds": 0})).unwrap();
        }
    }

    fn app_pod(&self, name: &String) -> Option<&Arc<Value>> {
        self.api.get(Resource::Pod, &Key::new(POD_NAMESPACE, name))
    }

    pub fn run_workload(&mut self) {
        let Some(mut workload) = self.workload.take() else { return };
        for replica in 0..workload.pods.len() {
            match self.app_pod(&workload.pods[replica]).cloned() {
                Some(pod) if !pod.is_deleting() && !self.has_lost_node(&pod) && !self.is_tainted_off(&pod) => {
                    if self.advance_pod(&pod, &workload) {
                        workload.lost_on.remove(&replica);
                        workload.last_ready_on.insert(replica, pod.text("/spec/nodeName").to_owned());
                    }
                }
                gone => {
                    if let Some(pod) = gone {
                        self.api.delete(Resource::Pod, &pod.key(), &json!({"gracePeriodSeconds": 0})).unwrap();
                    }
                    workload.lost_on.extend(workload.last_ready_on.remove_entry(&replica));
                    workload.pods_created += 1;
                    workload.pods[replica] = format!("{APP}-{}", workload.pods_created);
                    let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": APP, "uid": APP, "controller": true});
                    let metadata = json!({
                        "namespace": POD_NAMESPACE, "name": workload.pods[replica], "labels": {"app": APP}, "ownerReferences": [owner],
                    });
                    let spec =
                        json!({"nodeName": "", "terminationGracePeriodSeconds": workload.grace_period.unwrap_or(30)});
                    self.api.create(Resource::Pod, json!({"metadata": metadata, "spec": spec})).unwrap();
                }
            }
        }
        self.workload = Some(workload);
    }

    fn has_lost_node(&self, pod: &Value) -> bool {
        let node = pod.text("/spec/nodeName");
        !node.is_empty() && self.api.get(Resource::Node, &Key::new("", node)).is_none()
    }

    /// Kubernetes deletes such a pod without asking its budget.
    fn is_tainted_off(&self, pod: &Value) -> bool {
        let node = self.api.get(Resource::Node, &Key::new("", pod.text("/spec/nodeName")));
        node.is_some_and(|node| has_no_execute_taint(node))
    }

    /// Schedules, starts or crashes the pod. Returns whether it is Ready.
    fn advance_pod(&mut self, pod: &Value, workload: &Workload) -> bool {
        let node = pod.text("/spec/nodeName");
        if node.is_empty() {
            if let Some(node) = self.best_node(workload) {
                self.api.patch(Resource::Pod, &pod.key(), "", &json!({"spec": {"nodeName": node}})).unwrap();
            }
            return false;
        }
        let age = now().since(pod.time("/metadata/creationTimestamp").unwrap());
        let machine = self.api.all(Resource::Machine).find(|it| it.text("/status/instance/nodeName") == node);
        let is_ready = match machine.map(|machine| machine.text("/spec/versions/kubelet")) {
            _ if age < seconds(5) => return false,
            Some(UNFIT_VERSION) => false,
            Some(UNSTABLE_VERSION) => age.as_secs() % 50 < 35,
            _ => pod.is_ready() || !workload.is_broken,
        };
        if !(is_ready && pod.is_ready()) {
            let ready = json!({"type": "Ready", "status": "True", "lastTransitionTime": now()});
            let crashing = json!({"state": {"waiting": {"reason": "CrashLoopBackOff"}}});
            let status = match is_ready {
                true => json!({"conditions": [ready], "containerStatuses": null}),
                false => json!({"conditions": null, "containerStatuses": [crashing]}),
            };
            self.api.patch(Resource::Pod, &pod.key(), "status", &json!({"status": status})).unwrap();
        }
        is_ready
    }

    /// The application selects the pool's nodes.
    fn best_node(&self, workload: &Workload) -> Option<String> {
        let nodes = self
            .api
            .all(Resource::Machine)
            .filter(|machine| machine.label("pool").is_some())
            .filter_map(|machine| self.node_of(machine.instance_id()?))
            .filter(|node| node.is_ready() && node["spec"]["unschedulable"] != true && !has_no_execute_taint(node));
        let score = |node: &&Arc<Value>| {
            let is_outdated = node.items("/spec/taints").iter().any(|it| it["key"] == taint::OUTDATED);
            let is_here =
                |pod: &&Arc<Value>| pod.label("app") == Some(APP) && pod.text("/spec/nodeName") == node.name();
            (is_outdated, self.api.all(Resource::Pod).filter(is_here).count())
        };
        let has_room = |node: &&Arc<Value>| workload.most_pods_per_node.is_none_or(|most| score(node).1 < most);
        nodes.filter(has_room).min_by_key(score).map(|node| node.name().to_owned())
    }
}
