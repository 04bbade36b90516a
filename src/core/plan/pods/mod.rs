//! Pods as a drain and the health gate see them.

pub mod needs;
pub mod volumes;

use std::{sync::Arc, time::Duration};

use needs::Needs;

use crate::api::{
    node::Readiness,
    object::Key,
    status::WorkloadRef,
    time::{Time, minutes, seconds},
};

/// A container with no readiness probe is Ready for a moment before each crash, so a pod must stay Ready this long.
pub const STABLE_AFTER: Duration = seconds(10);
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
    /// Its controller, or the controller of its ReplicaSet.
    pub workload: Option<WorkloadRef>,
    /// The same for all of the workload's pods that run the same thing.
    pub revision: String,
    /// Whether it gets a successor elsewhere, which a Job's pod, a bare pod and a DaemonSet's pod do not.
    pub is_followed: bool,
    /// The Node that it is bound to. A DaemonSet's pod names its Node before it is bound.
    pub node: String,
    pub created: Time,
    /// When its grace period ends, once it has been evicted or deleted.
    pub deleted: Option<Time>,
    pub grace_period: Duration,
    /// When it got its Node.
    pub bound: Option<Time>,
    /// When the last of its containers started, if they all run.
    pub started: Option<Time>,
    /// How long its probes say that it may take to start.
    pub declared_start: Duration,
    /// Whether the kubelet is pulling one of its images. This is known only of a pod that is late to start.
    pub is_pulling: bool,
    pub last_crash: Option<Crash>,
    /// The scheduler's message, if it has found no Node.
    pub why_unschedulable: Option<String>,
    pub unready_since: Option<Time>,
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
    pub needs: Arc<Needs>,
    /// Whether it has a topology spread with `DoNotSchedule`.
    pub has_hard_spread: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Crash {
    pub time: Time,
    /// How long the container had run.
    pub lasted: Duration,
    pub exit_code: Option<i32>,
}

impl Pod {
    pub fn is_serving(&self) -> bool {
        self.ready_since.is_some() && self.deleted.is_none()
    }

    pub fn is_stable(&self, now: Time) -> bool {
        self.deleted.is_none() && self.ready_since.is_some_and(|since| now >= since + STABLE_AFTER)
    }

    /// What a pod did before its node was updated says nothing of the new software, and a kubelet that restarts reports
    /// its pods as unready until it has probed them again. So the pod counts as having started at the update.
    pub fn started_again_at(self, time: Time) -> Self {
        Self {
            started: self.started.map(|started| started.max(time)),
            ready_since: self.ready_since.map(|since| since.max(time)),
            last_crash: self.last_crash.filter(|crash| crash.time >= time || self.started.is_none()),
            ..self
        }
    }

    pub fn is_daemon(&self) -> bool {
        self.is_owned_by(&["DaemonSet"])
    }

    /// Where it is, and its last state.
    pub fn describe(&self) -> String {
        let exit = self.last_crash.and_then(|crash| crash.exit_code).map(|code| format!(", last exit code {code}"));
        let (key, node, exit) = (&self.key, &self.node, exit.unwrap_or_default());
        match &self.why_unschedulable {
            Some(why) => format!("pod {key} is Unschedulable ({why})"),
            None if self.is_serving() => format!("pod {key} on Node {node} has only just become Ready{exit}"),
            None if node.is_empty() => format!("pod {key} has no Node yet"),
            None => format!("pod {key} on Node {node} is not Ready ({}{exit})", self.why_not_ready),
        }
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
