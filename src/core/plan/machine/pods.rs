//! Pods as a drain sees them: which it evicts, and which it waits for.

use std::time::Duration;

use crate::api::{
    node::Readiness,
    object::Key,
    time::{Time, minutes},
};

const OVERDUE_AFTER: Duration = minutes(3);

/// The object that would create a pod again. It is in the pod's namespace.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct PodOwner {
    pub kind: String,
    pub key: Key,
    pub uid: String,
}

#[derive(Clone, Debug, Default)]
pub struct Pod {
    pub key: Key,
    pub uid: String,
    pub resource_version: u64,
    pub owner: Option<PodOwner>,
    /// The Node that it is bound to. A DaemonSet's pod names its Node before it is bound.
    pub node: String,
    pub created: Time,
    /// When its grace period ends, once it has been evicted or deleted.
    pub deleted: Option<Time>,
    pub grace_period: Duration,
    /// Since when it has been Ready, if it is.
    pub ready_since: Option<Time>,
    /// Kubernetes' word for why it is not Ready, such as `CrashLoopBackOff`.
    pub why_not_ready: String,
    /// A DaemonSet's or a static pod: it belongs to the Node, and would come straight back.
    pub belongs_to_node: bool,
    pub is_finished: bool,
    /// It has one of the two `system-…-critical` priority classes.
    pub is_critical: bool,
    /// It could be scheduled on the cordoned Node again.
    pub tolerates_cordon: bool,
    /// Until when it is annotated do-not-disrupt.
    pub protected_until: Option<Time>,
    /// It has an `emptyDir` or `hostPath` volume on the node's disk.
    pub has_local_data: bool,
    /// The names of its PersistentVolumeClaims.
    pub claims: Vec<String>,
}

impl Pod {
    pub fn is_serving(&self) -> bool {
        self.ready_since.is_some() && self.deleted.is_none()
    }

    /// Whether it should be serving, and is not.
    pub fn is_unready(&self) -> bool {
        self.ready_since.is_none() && self.deleted.is_none() && !self.is_finished
    }

    pub fn is_protected(&self, now: Time) -> bool {
        self.protected_until.is_some_and(|end| now < end) && !self.is_finished && self.deleted.is_none()
    }

    pub fn is_owned_by(&self, kinds: &[&str]) -> bool {
        self.owner.as_ref().is_some_and(|owner| kinds.contains(&owner.kind.as_str()))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Treatment {
    Evict,
    Await,
    /// The pod is long past its grace period. The drain still waits for it, and reports it.
    Overdue,
    /// The pod was created on the cordoned Node, so evicting it would only bring another. It ends with the instance, but
    /// only once its disruption budget would allow an eviction.
    CheckBudget,
    Ignore,
}

pub fn treatment(pod: &Pod, node: &Readiness, drain_began: Time, now: Time) -> Treatment {
    match pod.deleted {
        _ if pod.belongs_to_node => Treatment::Ignore,
        // A pod that has already finished runs nothing, so there is no need to evict it.
        None if pod.is_finished => Treatment::Ignore,
        None if pod.tolerates_cordon && pod.created > drain_began => Treatment::CheckBudget,
        // The kubelet is unreachable, so it will never confirm that the pod has stopped.
        Some(grace_ends) if *node == Readiness::Unreachable && now >= grace_ends => Treatment::Ignore,
        Some(grace_ends) if pod.is_finished && now >= grace_ends => Treatment::Ignore,
        Some(grace_ends) if now >= grace_ends + OVERDUE_AFTER => match node {
            Readiness::Ready => Treatment::Overdue,
            // The kubelet still reports, but its runtime may be dead.
            _ => Treatment::Ignore,
        },
        Some(_) => Treatment::Await,
        None => Treatment::Evict,
    }
}
