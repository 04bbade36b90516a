//! One reading of the pods and volumes that concern a pool.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use crate::{
    api::{status::WorkloadRef, time::Time},
    plan::pods::{Pod, needs::Needs, volumes::Volumes},
};

#[derive(Clone, Debug, Default)]
pub struct SurveyRequest {
    /// The names of the Nodes whose pods are wanted.
    pub nodes: BTreeSet<String>,
    /// When each of those Nodes was last updated in place.
    pub updated: BTreeMap<String, Time>,
    /// Whether the other pods of those pods' workloads are wanted too.
    pub follows_workloads: bool,
    /// Further workloads, whose specs are wanted too.
    pub workloads: BTreeSet<WorkloadRef>,
    /// How old an earlier survey may be. Zero means that the plan must not be carried out without a new one.
    pub max_age: Duration,
}

#[derive(Debug, Default)]
pub struct Survey {
    /// When the reading began.
    pub time: Time,
    pub follows_workloads: bool,
    pub updated: BTreeMap<String, Time>,
    /// It has an entry for each Node that was asked about.
    pub by_node: BTreeMap<String, Vec<Arc<Pod>>>,
    /// The workloads whose pods are followed, and the DaemonSets with their pods on the pool's nodes.
    pub by_workload: BTreeMap<WorkloadRef, Vec<Arc<Pod>>>,
    /// It lacks the workloads of other controllers, which drover cannot read. One that is gone has zero.
    pub replicas: BTreeMap<WorkloadRef, usize>,
    /// What each DaemonSet needs of a Node.
    pub daemon_sets: BTreeMap<WorkloadRef, Needs>,
    pub volumes: Arc<Volumes>,
}

impl Survey {
    /// Keeps those of `pods` that the request asks for.
    pub fn of(request: &SurveyRequest, pods: Vec<Arc<Pod>>, time: Time) -> Self {
        let is_in_pool = |pod: &Pod| request.nodes.contains(&pod.node);
        let in_pool = pods.iter().filter(|pod| is_in_pool(pod) && (pod.is_followed || pod.is_daemon()));
        let workloads = in_pool.filter_map(|pod| pod.workload.as_ref()).chain(&request.workloads);
        let mut survey = Self {
            time,
            follows_workloads: request.follows_workloads,
            updated: request.updated.clone(),
            by_node: request.nodes.iter().map(|name| (name.clone(), Vec::new())).collect(),
            by_workload: workloads.filter(|_| request.follows_workloads).map(|id| (id.clone(), Vec::new())).collect(),
            ..Self::default()
        };
        let since_update = |pod: Arc<Pod>| match request.updated.get(&pod.node) {
            Some(time) => Arc::new(Arc::unwrap_or_clone(pod).started_again_at(*time)),
            None => pod,
        };
        for pod in pods.into_iter().filter(|pod| !pod.is_finished).map(since_update) {
            let is_wanted = pod.is_followed || is_in_pool(&pod);
            let of_workload = pod.workload.as_ref().and_then(|id| survey.by_workload.get_mut(id)).filter(|_| is_wanted);
            of_workload
                .into_iter()
                .chain(survey.by_node.get_mut(&pod.node))
                .for_each(|pods| pods.push(Arc::clone(&pod)));
        }
        survey
    }

    /// The pods on the Node that are not stopping.
    pub fn pods_on(&self, node: &str) -> impl Iterator<Item = &Pod> + Clone + use<'_> {
        self.by_node.get(node).into_iter().flatten().map(|pod| &**pod).filter(|pod| pod.deleted.is_none())
    }

    pub fn followed_on(&self, node: &str) -> impl Iterator<Item = &Pod> + Clone + use<'_> {
        self.pods_on(node).filter(|pod| pod.is_followed)
    }

    pub fn is_stopping(&self, id: &WorkloadRef) -> bool {
        self.by_workload.get(id).into_iter().flatten().any(|pod| pod.deleted.is_some())
    }

    /// The workload's pods that are not stopping.
    pub fn pods_of(&self, id: &WorkloadRef) -> impl Iterator<Item = &Pod> + Clone + use<'_> {
        self.by_workload.get(id).into_iter().flatten().map(|pod| &**pod).filter(|pod| pod.deleted.is_none())
    }
}
