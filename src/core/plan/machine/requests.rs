//! What a Machine's decision asks of the API server about pods and workloads, and the answers.
//!
//! Pods are not cached. A decision that needs some returns a [`Request`], and is made again with the answer. The answers
//! last for one reconcile.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    accident::Accident,
    update::{Phase, PodState, UpdatePod},
};
use crate::{
    api::object::Key,
    plan::pods::{Pod, PodOwner, volumes::Volumes},
};

#[derive(Clone, Debug)]
pub enum Request {
    /// The pods of the Node with this name.
    PodsOn(String),
    /// The Deployments that these ReplicaSets belong to.
    DeploymentsOf(Vec<PodOwner>),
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
    /// The cluster's bound PersistentVolumes.
    Volumes,
    /// The state of this pod, which is created if it does not exist.
    RunUpdate(UpdatePod),
    /// Delete the Secret and the pods of the update with this id.
    DeleteUpdate(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Removal {
    /// Ask whether an eviction would be allowed.
    DryRun,
    /// A dry run for which a recent answer about another pod of its ReplicaSet will do.
    Probe,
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

#[derive(Clone, Debug, Default)]
pub struct Deployment {
    pub key: Key,
    /// The revision of its template.
    pub revision: String,
    pub replicas: usize,
    pub pods: Vec<Arc<Pod>>,
    /// Whether its strategy has a new pod Ready before it stops the only old one.
    pub can_surge: bool,
    /// The value of the annotation with which drover last restarted it.
    pub restarted_for: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Answers {
    /// By the Node's name.
    pub pods: BTreeMap<String, Vec<Pod>>,
    /// By the ReplicaSet's UID. `None` if that has no Deployment.
    pub deployments: BTreeMap<String, Option<Deployment>>,
    /// By the pod's UID and the kind of removal that was tried.
    pub removals: BTreeMap<(String, Removal), Result<(), Refusal>>,
    pub has_node_ports: Option<bool>,
    pub has_attachments: Option<bool>,
    pub volumes: Option<Arc<Volumes>>,
    pub update_pod: Option<(Phase, PodState)>,
    pub has_deleted_update: bool,
    /// The inner value is `None` if the Machine's deletion is no accident.
    pub accident: Option<Option<Accident>>,
}

impl Answers {
    pub fn outcome(&self, pod: &Pod, removal: Removal) -> Option<&Result<(), Refusal>> {
        self.removals.get(&(pod.uid.clone(), removal))
    }
}
