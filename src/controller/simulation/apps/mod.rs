//! The cluster's workloads, with the parts of Kubernetes that run them: their controllers, the scheduler and the kubelet.
//! The lab compares a sample of the outcomes with those of the real ones.

mod controllers;
mod nodes;
mod runtime;
mod scheduler;

use std::collections::{BTreeMap, BTreeSet};

pub use nodes::Host;
pub use runtime::Stage;
use serde_json::json;

use super::{
    api_server::Resource,
    clusters::generator::{Failing, Fault, Kind, NAMESPACE, Workload},
    object::KubeObject,
    world::World,
};
use crate::{
    api::{
        object::Key,
        time::{Time, seconds},
    },
    process::now,
};

/// A node of this version becomes Ready, and has [`Apps::fault`].
pub const UNFIT_VERSION: &str = "1.34.0";
/// So does a node of this image.
pub const UNFIT_IMAGE: &str = "ami-unfit";
/// The name of the one workload that most scenarios need.
pub const APP: &str = "shop";

pub struct Apps {
    pub all: Vec<App>,
    /// By the Node's name.
    pub hosts: BTreeMap<String, Host>,
    /// What is wrong with the nodes of [`UNFIT_VERSION`].
    pub fault: Option<Fault>,
    /// Whether the fault leaves the first image of each workload alone.
    pub spares_first_image: bool,
    /// The label and the value that each bound claim's volume needs, by the claim's name.
    pub volumes: BTreeMap<String, (&'static str, String)>,
    pods_created: usize,
}

impl Default for Apps {
    fn default() -> Self {
        let fault = Some(Fault::Pods(Failing::AtOnce, None));
        Self {
            all: Vec::new(),
            hosts: BTreeMap::new(),
            fault,
            spares_first_image: false,
            volumes: BTreeMap::new(),
            pods_created: 0,
        }
    }
}

pub struct App {
    pub spec: Workload,
    /// Its replicas before any HPA changed them.
    pub first_replicas: usize,
    /// Oldest first.
    pub revisions: Vec<Revision>,
    pub pods: Vec<Pod>,
    /// The Nodes from which a Ready pod was removed.
    pub evicted_from: BTreeSet<String>,
    /// Every pod that starts from this time on crashes, whichever node it is on.
    pub broken_since: Option<Time>,
    restarted_for: String,
}

#[derive(Clone, Copy, Default)]
pub struct Revision {
    /// A restart keeps the image.
    image: usize,
    pub is_broken: bool,
    /// The `replicas` of a Deployment's ReplicaSet.
    size: usize,
}

#[derive(Clone)]
pub struct Pod {
    pub name: String,
    ordinal: usize,
    pub revision: usize,
    /// The Node that it is bound to, and since when.
    pub place: Option<(String, Time)>,
    /// The only Node for a DaemonSet's pod.
    meant_for: Option<String>,
    pub claim: Option<String>,
    pub is_sick: bool,
    pub stage: Stage,
    /// When its first container started.
    pub started: Option<Time>,
    pub deleted: Option<Time>,
}

impl Pod {
    pub fn node(&self) -> Option<&str> {
        self.place.as_ref().map(|(node, _)| node.as_str())
    }

    pub fn key(&self) -> Key {
        Key::new(NAMESPACE, &self.name)
    }

    pub fn is_serving(&self) -> bool {
        matches!(self.stage, Stage::Ready { .. }) && self.deleted.is_none()
    }
}

impl App {
    /// The pods that are not stopping.
    pub fn live(&self) -> impl Iterator<Item = &Pod> + Clone {
        self.pods.iter().filter(|pod| pod.deleted.is_none())
    }

    pub fn serving(&self) -> usize {
        self.live().filter(|pod| pod.is_serving()).count()
    }

    /// Whether its pods have successors that can run elsewhere.
    pub fn is_replicated(&self) -> bool {
        ![Kind::DaemonSet, Kind::Job].contains(&self.spec.kind)
    }
}

impl World {
    /// Starts the Deployment [`APP`] on the pool's nodes.
    pub fn start_workload(&mut self, replicas: usize, has_budget: bool) {
        let name = APP.to_owned();
        self.start_app(Workload { name, replicas, has_budget, pool: Some(0), start_seconds: 5, ..Workload::default() });
    }

    pub fn is_workload_whole(&self) -> bool {
        self.apps.all.iter().all(|app| app.serving() == app.spec.replicas)
    }

    /// Deletes every pod, so that the scheduler spreads the new ones evenly.
    pub fn spread_workload(&mut self) {
        for pod in self.apps.all.iter().flat_map(|app| &app.pods) {
            _ = self.api.delete(Resource::Pod, &pod.key(), &json!({"gracePeriodSeconds": 0}));
        }
    }

    /// A kubelet that has restarted may report its pods as unready until it has probed them.
    pub fn probe_pods_again(&mut self, node: &str) {
        if self.rng.percent(50) {
            return;
        }
        for app in &mut self.apps.all {
            for pod in app.pods.iter_mut().filter(|pod| pod.node() == Some(node) && pod.is_serving()) {
                let stored = self.api.get(Resource::Pod, &pod.key()).cloned().unwrap_or_default();
                let Stage::Ready { runs, .. } = pod.stage else { continue };
                pod.stage = Stage::Running { runs, since: now() + seconds(3) - seconds(app.spec.start_seconds) };
                let unready = json!([{"type": "Ready", "status": "False", "lastTransitionTime": now()}]);
                _ = self.api.patch(Resource::Pod, &stored.key(), "status", &json!({"status": {"conditions": unready}}));
            }
        }
    }

    pub fn run_apps(&mut self) {
        if self.apps.all.is_empty() {
            return;
        }
        self.read_nodes();
        for app in 0..self.apps.all.len() {
            self.stop_pods(app);
            self.control(app);
        }
        for app in 0..self.apps.all.len() {
            for pod in 0..self.apps.all[app].pods.len() {
                self.schedule(app, pod);
                self.run_containers(app, pod);
            }
        }
        self.report_attached_volumes();
    }

    /// Notices deletions, and ends the pods that have stopped, have lost their Node or are tainted off it.
    fn stop_pods(&mut self, index: usize) {
        let (app, hosts, api) = (&mut self.apps.all[index], &self.apps.hosts, &mut self.api);
        app.pods.retain_mut(|pod| {
            let Some(stored) = api.get(Resource::Pod, &pod.key()) else { return false };
            if stored.is_deleting() && pod.deleted.is_none() {
                app.evicted_from.extend(pod.node().filter(|_| pod.is_serving()).map(str::to_owned));
                pod.deleted = Some(now());
            }
            let is_running = matches!(pod.stage, Stage::Running { .. } | Stage::Ready { .. });
            let stop = seconds(if is_running { app.spec.stop_seconds } else { 0 });
            let is_lost = pod.node().or(pod.meant_for.as_deref()).is_some_and(|node| {
                hosts.get(node).is_none_or(|host| host.evicts_pods && !app.spec.tolerates_everything)
            });
            let has_ended = is_lost || pod.deleted.is_some_and(|deleted| now() >= deleted + stop);
            if has_ended {
                api.delete(Resource::Pod, &pod.key(), &json!({"gracePeriodSeconds": 0})).unwrap();
            }
            !has_ended
        });
    }
}
