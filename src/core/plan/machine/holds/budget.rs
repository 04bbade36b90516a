//! A node whose drain would be blocked gives up its turn once, before it is cordoned.

use super::{Asked, Cause, Decision, Node, Step};
use crate::{
    api::reason::Reason,
    plan::{
        machine::requests::{RefusalKind, Removal, Request},
        pods::{Pod, Treatment},
    },
};

pub(super) fn hold(decision: &mut Decision, node: &Node) -> Asked<Option<Cause>> {
    let (machine, name) = (decision.before, node.meta.name());
    let may_yield = machine.status.pool.deferred_time.is_none() && machine.meta.deleted.is_none();
    if !may_yield || decision.step() >= Step::Draining || node.unschedulable || decision.skips_eviction(node) {
        return Ok(None);
    }
    let pods = decision.pods_on(name)?.iter();
    let mut to_evict = pods.filter(|pod| decision.treatment(pod, node) == Treatment::Evict);
    let outcome = |pod: &Pod| decision.inputs.answers.outcome(pod, Removal::Probe);
    if to_evict.clone().any(|pod| outcome(pod).is_none()) {
        return Err(Request::RemovePods(to_evict.map(|pod| (pod.clone(), Removal::Probe)).collect()));
    }
    Ok(to_evict.find_map(|pod| {
        let why = &outcome(pod)?.as_ref().err().filter(|it| it.kind != RefusalKind::NotTried)?.why;
        let message = format!(
            "Node {name} is drained after the other outdated nodes, because pod {} cannot be evicted now: {why}",
            pod.key
        );
        Some(Cause::new(Reason::DrainDeferred, message))
    }))
}
