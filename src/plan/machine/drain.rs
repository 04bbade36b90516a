//! Which pods a drain evicts and which it waits for.

use crate::{
    api::{
        node::Readiness,
        object::Key,
        reason::Reason,
        status::Cause,
        time::{Time, minutes},
    },
    plan::counted,
};

const OVERDUE_AFTER: std::time::Duration = minutes(3);

#[derive(Clone, Debug, Default)]
pub struct Pod {
    pub key: Key,
    pub uid: String,
    /// When its grace period ends, once it has been evicted or deleted.
    pub deleted: Option<Time>,
    /// A DaemonSet's or a static pod: it belongs to the Node, and would come straight back.
    pub belongs_to_node: bool,
    pub is_finished: bool,
    /// It could be scheduled on the cordoned Node again.
    pub tolerates_cordon: bool,
    pub created: Time,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Treatment {
    Evict,
    Await,
    /// The pod is long past its grace period. The drain still waits for it, and reports it.
    Overdue,
    Ignore,
}

pub fn treatment(pod: &Pod, node: &Readiness, drain_began: Time, now: Time) -> Treatment {
    // A pod that tolerates the cordon can be recreated on the same Node, so evicting each new one would never end.
    let came_back = pod.tolerates_cordon && pod.created > drain_began;
    match pod.deleted {
        _ if pod.belongs_to_node || came_back => Treatment::Ignore,
        // A pod that has already finished runs nothing, so there is no need to evict it.
        None if pod.is_finished => Treatment::Ignore,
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

/// The pods that still hold a drain up.
#[derive(Clone, Debug, Default)]
pub struct DrainReport {
    pub terminating: Vec<Key>,
    pub overdue: Vec<Key>,
    /// The pods whose eviction was refused, each with the API server's explanation.
    pub refused: Vec<(Key, String)>,
}

impl DrainReport {
    /// `None` if the Node is drained.
    pub fn cause(&self, node: &str) -> Option<Cause> {
        let others = |count: usize| {
            if count > 1 { format!(" (and {})", counted(count - 1, "other pod")) } else { String::new() }
        };
        if let Some((pod, why)) = self.refused.iter().min() {
            let message = format!("cannot evict pod {pod}{} from Node {node}: {why}", others(self.refused.len()));
            return Some(Cause::new(Reason::DrainBlocked, message));
        }
        if let Some(pod) = self.overdue.iter().min() {
            let message = format!(
                "pod {pod}{} on Node {node} has outlived its grace period; check its finalizers",
                others(self.overdue.len())
            );
            return Some(Cause::new(Reason::PodStuck, message));
        }
        let pod = self.terminating.iter().min()?;
        let message = format!("waiting for pod {pod}{} to leave Node {node}", others(self.terminating.len()));
        Some(Cause::new(Reason::Draining, message))
    }
}
