//! What a Machine's decision asks of the API server about pods and workloads, and the answers.
//!
//! Pods are not cached. A decision that needs some returns a [`Request`], and is made again with the answer. The answers
//! last for one reconcile.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    accident::Accident,
    pods::{Pod, PodOwner},
    volumes::BoundVolume,
};
use crate::api::{object::Key, status::WorkloadRef};

#[derive(Clone, Debug)]
pub enum Request {
    /// The pods of the Node with this name. The empty name gives the pods that are not scheduled yet.
    PodsOn(String),
    /// The workloads that these owners of pods belong to.
    WorkloadsOf(Vec<PodOwner>),
    Workloads(Vec<WorkloadRef>),
    RemovePods(Vec<(Pod, Removal)>),
    /// Restart a Deployment as `kubectl rollout restart` does, with this value in its template's annotation.
    Restart(Key, String),
    /// Whether the cluster has a Service that sends traffic to a port of every Node.
    NodePorts,
    /// Whether a volume is still attached to the Node, other than those of these claims.
    Attachments {
        node: String,
        ignored_claims: Vec<Key>,
    },
    /// The cluster's bound PersistentVolumes that only some Nodes can use.
    Volumes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Removal {
    /// Ask whether an eviction would be allowed.
    DryRun,
    Evict,
    /// Delete the pod, which no disruption budget prevents.
    Delete,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Refusal {
    pub kind: RefusalKind,
    pub why: String,
}

/// The kinds that say most come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RefusalKind {
    /// A permission, a policy or a failing webhook is in the way.
    Denied,
    /// The answer was 429, as it is while a disruption budget is used up or the API server is busy.
    NotNow,
    /// The request may have taken effect all the same.
    Unanswered,
    /// The round ended before the pod's turn came.
    NotTried,
}

/// A Deployment, StatefulSet or ReplicaSet as it is now.
#[derive(Clone, Debug, Default)]
pub struct Workload {
    pub id: WorkloadRef,
    pub replicas: usize,
    pub pods: Vec<Pod>,
    /// It is a Deployment whose strategy starts a new pod before it stops an old one.
    pub can_surge: bool,
    /// The value of the annotation with which drover last restarted it.
    pub restarted_for: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Answers {
    /// By the Node's name.
    pub pods: BTreeMap<String, Vec<Pod>>,
    /// By the owner's UID. `None` if the owner is gone.
    pub workload_of: BTreeMap<String, Option<WorkloadRef>>,
    /// `None` if the workload is gone.
    pub workloads: BTreeMap<WorkloadRef, Option<Workload>>,
    /// By the pod's UID and the kind of removal that was tried.
    pub removals: BTreeMap<(String, Removal), Result<(), Refusal>>,
    pub has_node_ports: Option<bool>,
    pub has_attachments: Option<bool>,
    pub volumes: Option<Arc<[BoundVolume]>>,
    /// The inner value is `None` if the Machine's deletion is no accident.
    pub accident: Option<Option<Accident>>,
}

impl Answers {
    pub fn outcome(&self, pod: &Pod, removal: Removal) -> Option<&Result<(), Refusal>> {
        self.removals.get(&(pod.uid.clone(), removal))
    }
}
