//! Turns what 0.1.0 and 0.2.0 stored about the removal of a node into `status.disruption`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    disruption::{Disruption, Method, Step},
    names::annotation,
    object::Meta,
    reason::Reason,
    status::{MachineStatus, condition},
};

/// The API server drops a stored field that the schema lacks, so the schema keeps these. drover never writes them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct EarlierFields {
    /// Superseded by status.disruption.
    #[serde(skip_serializing_if = "Option::is_none")]
    outdated: Option<bool>,
    /// Superseded by status.disruption.
    #[serde(skip_serializing_if = "Option::is_none")]
    retired: Option<Reason>,
    /// Superseded by status.disruption.
    #[serde(skip_serializing_if = "Option::is_none")]
    repaired: Option<bool>,
    /// Superseded by status.disruption.
    #[serde(skip_serializing_if = "Option::is_none")]
    replaced_by: Option<String>,
    /// Superseded by status.disruption.
    #[serde(skip_serializing_if = "Option::is_none")]
    canary: Option<bool>,
}

/// Returns whether the status had anything to convert.
pub(super) fn migrate(meta: &Meta, status: &mut MachineStatus) -> bool {
    let earlier = std::mem::take(&mut status.pool.earlier);
    let was_hooked = status.drain.was_hooked.take().is_some();
    let has_earlier_fields = earlier != EarlierFields::default() || was_hooked;
    if let Some(drained) = status.conditions.get(condition::DRAINED).filter(|_| status.disruption.is_none()) {
        // 0.1.0 did not store when a drain began.
        let is_under_way = [Reason::Draining, Reason::DrainBlocked, Reason::PodStuck].contains(&drained.reason);
        status.drain.start_time = status.drain.start_time.or(drained.last_transition_time.filter(|_| is_under_way));
        status.drain.timed_out = drained.reason == Reason::DrainTimedOut;
    }
    let has_earlier_fields = has_earlier_fields || (status.disruption.is_none() && status.drain.start_time.is_some());
    let Some((cause, message, method)) = cause_of(meta, &earlier).filter(|_| status.disruption.is_none()) else {
        return has_earlier_fields;
    };
    let is_deleted = meta.deleted.is_some();
    let conditions = &status.conditions;
    let [drained, recovered] = [condition::DRAINED, condition::WORKLOADS_RECOVERED].map(|kind| conditions.get(kind));
    let is_gated = earlier.retired == Some(Reason::Rollout) && (!is_deleted || was_hooked);
    let step = match drained {
        _ if earlier.retired.is_none() && !is_deleted => Step::Waiting,
        Some(it) if it.holds() && !is_gated => Step::Terminating,
        Some(it) if it.holds() && recovered.is_none_or(|it| it.holds()) => Step::Recovered,
        Some(it) if it.holds() => Step::Verifying,
        _ if status.drain.start_time.is_some() => Step::Draining,
        // A drain that was held back is examined again.
        _ => Step::Due,
    };
    let changes = drained.into_iter().chain(recovered).filter_map(|it| it.last_transition_time);
    let since = changes.max().or(meta.deleted).unwrap_or(meta.created);
    status.disruption = Some(Box::new(Disruption {
        rollout: is_gated.then(|| earlier.replaced_by.unwrap_or_default()),
        canary: earlier.canary.is_some(),
        committed: is_deleted,
        ..Disruption::new(cause, message, method, step, since)
    }));
    status.drain.unrecovered_time = conditions.since(condition::WORKLOADS_RECOVERED, false);
    true
}

/// Those releases did not store why a node was outdated. Its pool corrects `Rollout` unless the Machine is being deleted.
fn cause_of<'a>(meta: &'a Meta, earlier: &EarlierFields) -> Option<(&'static str, &'a str, Method)> {
    let replacement = meta.annotation(annotation::REPLACE).filter(|why| *why != "false");
    match (&earlier.retired, replacement) {
        _ if let Some(why) = meta.annotation(annotation::QUARANTINE_RELEASED) => {
            Some(("Quarantine", why, Method::AtOnce))
        }
        (Some(Reason::ScaleDown), _) => {
            Some(("ScaleDown", "the pool had more Machines than it needed", Method::Shrink))
        }
        (None, Some(why)) if earlier.repaired.is_some() => Some(("Repair", why, Method::ReplaceFirst)),
        (None, Some(why)) if earlier.outdated.is_some() => Some(("Requested", why, Method::ReplaceFirst)),
        (None, _) if earlier.outdated.is_none() || meta.deleted.is_some() => None,
        _ => Some(("Rollout", "it was outdated", Method::Roll)),
    }
}
