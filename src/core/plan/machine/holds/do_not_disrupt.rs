//! `drover/do-not-disrupt` and `karpenter.sh/do-not-disrupt`

use super::{Asked, Cause, Decision, Node};
use crate::api::reason::Reason;

/// The hold lasts for no longer than the drain timeout, and the drain then has the whole timeout again.
pub(super) fn hold(decision: &mut Decision, node: &Node) -> Asked<Option<Cause>> {
    let (context, name) = (decision.context, node.meta.name());
    let holder = match decision.pods_on(name)?.iter().find(|pod| pod.is_protected(context.now)) {
        _ if node.is_protected(context.now) => "it".to_owned(),
        Some(pod) => format!("pod {}", pod.key),
        None => return Ok(None),
    };
    let since = *decision.machine.status.drain.held_time.get_or_insert(context.now);
    let end = decision.drain_timeout().map(|timeout| since.max(context.watching_since) + timeout);
    if end.is_some_and(|end| decision.plan.requeue.reached(end, context.now)) {
        return Ok(None);
    }
    let until = end.map(|end| format!(" until {end}")).unwrap_or_default();
    let message = format!("{holder} is annotated do-not-disrupt, so Node {name} is not drained{until}");
    Ok(Some(Cause::new(Reason::DoNotDisrupt, message)))
}
