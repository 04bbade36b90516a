//! The Machines that must stay for cluster-autoscaler's sake.

use std::time::Duration;

use super::{
    DisruptionCause::{self, *},
    Effect, Hold, Pool, Scope,
};
use crate::{
    api::{names::annotation, reason::Reason, status::Cause, time::minutes},
    plan::pool::autoscaler::Restoration,
};

const FAILURE_SHOWN_FOR: Duration = minutes(5);

pub(super) const WHEN_MARKED: &[DisruptionCause] = &[
    Interruption,
    ScaleDown,
    Failure,
    Requested,
    Repair,
    Rollout,
    InPlaceUpdate,
    Maintenance,
    ZoneEvacuation,
    MaxAge,
    CapacityType,
];

/// If the Machine went now, the lower `replicas` would take another. One for which `replicas` was restored goes at once.
pub(super) fn marked(pool: &mut Pool) -> Vec<Hold> {
    let restoration = Restoration::of(pool.meta).unwrap_or_default();
    let is_in_the_way = pool.members.iter().any(|member| member.machine.is_outdated());
    let marked = pool.members.iter().enumerate().filter(|(_, it)| pool.spec.policy.is_autoscaled && it.is_marked());
    let holds = marked.filter(|(_, member)| !restoration.names(member)).map(|(index, member)| {
        let (name, mark) = (member.name(), annotation::DELETE_MACHINE);
        let message = format!("Machine {name} stays until replicas is lowered, or its annotation {mark} is removed");
        Hold::new(
            Scope::Member(index),
            Effect::Wait,
            is_in_the_way.then(|| Cause::new(Reason::MarkedByAutoscaler, message)),
        )
    });
    holds.collect()
}

/// The autoscaler turns to another pool only if it sees a launch fail.
pub(super) fn failed(pool: &mut Pool) -> Vec<Hold> {
    let members =
        pool.members.iter().enumerate().filter(|(_, it)| pool.spec.policy.is_autoscaled && !it.machine.has_joined());
    let shown = members.filter(|(_, member)| {
        let status = &member.machine.status;
        let failed_at = status.last_updated.filter(|_| member.machine.has_failed() && !status.pool.scale_down_disabled);
        failed_at.is_some_and(|time| !pool.plan.requeue.reached(time + FAILURE_SHOWN_FOR, pool.context.now))
    });
    shown.map(|(index, _)| Hold::new(Scope::Member(index), Effect::Postpone, None)).collect()
}
