//! `drover/repair-after` and `drover/repair-conditions`

use super::{DisruptionCause, Found, Member, Method, Pool};
use crate::{
    api::{
        policy::RepairCondition,
        status::{condition, phase},
        time::{Time, format_duration},
    },
    plan::pool::member::Health,
};

/// Without a surge there may be no room for a replacement beside the node, as in a full capacity reservation.
pub(super) fn find(pool: &mut Pool) -> Found {
    let (policy, context) = (&pool.spec.policy, pool.context);
    let method = if pool.params.bounds.surge == 0 { Method::AtOnce } else { Method::ReplaceFirst };
    let is_replacing =
        pool.members.iter().any(|it| !it.machine.is_deleting_or_retired() && DisruptionCause::Repair.is_stored_on(it));
    pool.each(|member, requeue| {
        let (since, symptom) = symptom(member, &policy.repair_conditions)?;
        // A repair that has begun lasts for as long as the node is unhealthy, also across a restart of drover.
        if let Some(stored) = &member.machine.status.disruption
            && DisruptionCause::Repair.is_stored_on(member)
        {
            return Some((method, stored.message.clone()));
        }
        // Replacing a replacement that never worked would only pile instances up.
        let after =
            policy.repair_after().filter(|_| !(is_replacing && member.machine.status.phase == phase::PROVISIONING))?;
        let is_due = requeue.reached(since.max(context.watching_since) + after, context.now);
        is_due.then(|| (method, format!("{symptom} for {}", format_duration(after))))
    })
}

/// Since when the member has been unhealthy, and how that shows.
pub fn symptom(member: &Member, faults: &[RepairCondition]) -> Option<(Time, String)> {
    let not_ready = member.machine.status.conditions.since(condition::READY, false);
    let not_ready =
        not_ready.filter(|_| member.health == Health::Unhealthy).map(|since| (since, "unhealthy".to_owned()));
    not_ready.into_iter().chain(fault(member, faults)).min()
}

/// The same for what can be wrong with a Node that is Ready: one of the repair conditions, or EC2's status checks.
pub fn fault(member: &Member, faults: &[RepairCondition]) -> Option<(Time, String)> {
    let fault = member.node.and_then(|node| node.fault(faults));
    let fault = fault.map(|it| (it.since, format!("{}={}", it.kind, if it.holds { "True" } else { "False" })));
    let impaired = member.machine.status.conditions.since(condition::STATUS_CHECKS_PASSED, false);
    let faults = fault.into_iter().chain(impaired.map(|since| (since, "a failed status check".to_owned())));
    faults.min().filter(|_| member.machine.has_joined())
}
