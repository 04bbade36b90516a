//! Policies that replace nodes by themselves: repair, renewal, and backing off from a set that keeps failing.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use super::member::{Health, Lifecycle, Member};
use crate::{
    api::{
        machine_set::MachineSet,
        names::annotation,
        node::Node,
        policy::{Policy, RepairCondition},
        reason::Reason,
        status::{Cause, Failure, condition, phase},
        time::{Time, format_duration, minutes, seconds},
    },
    plan::{Context, RequeueAt, doubling, snapshot::Snapshot, store::Index},
};

/// Repair stops when several nodes, and more than this share, are unhealthy at once. That suggests a fault which new
/// nodes would have too.
const MOST_UNHEALTHY_PERCENT: usize = 40;

/// A monitoring agent has reported on a new node within this time.
const FIRST_REPORT_WITHIN: Duration = minutes(10);

fn is_widespread(unhealthy: usize, total: usize) -> bool {
    unhealthy > 1 && unhealthy * 100 > total * MOST_UNHEALTHY_PERCENT
}

#[derive(Default)]
pub struct Repairs {
    /// The index of each member to replace, and why.
    pub due: Vec<(usize, String)>,
    pub stopped: Option<Cause>,
}

pub fn repairs(
    snapshot: &Snapshot,
    members: &[Member],
    (after, faults): (Duration, &[RepairCondition]),
    context: &Context,
    requeue: &mut RequeueAt,
) -> Repairs {
    let is_unhealthy = |member: &Member| {
        let has_fault = member.machine.has_joined() && earliest_fault(member, faults).is_some();
        member.is_present() && (member.health == Health::Unhealthy || has_fault)
    };
    let is_replacing = members.iter().any(|member| member.lifecycle == Lifecycle::PendingReplacement);
    let in_pool = (
        members.iter().filter(|it| is_unhealthy(it)).count(),
        members.iter().filter(|it| it.is_present() && it.machine.has_joined()).count(),
    );
    let mut in_zones = BTreeMap::new();
    let mut repairs = Repairs::default();
    for (index, member) in
        members.iter().enumerate().filter(|(_, it)| it.lifecycle == Lifecycle::Active && is_unhealthy(it))
    {
        // Replacing a replacement that never worked would only pile instances up.
        let has_never_worked = member.machine.status.phase == phase::PROVISIONING;
        if has_never_worked && is_replacing {
            continue;
        }
        let Some((since, symptom)) = earliest_symptom(member, faults) else { continue };
        if !requeue.reached(since.max(context.watching_since) + after, context.now) {
            continue;
        }
        if !member.machine.status.conditions.holds(condition::REPLACEABLE) {
            continue;
        }
        if has_inherited_fault(member, faults) {
            let message = format!(
                "repair has stopped: Machine {} replaced a node and has had {symptom} from its start, so another \
                 replacement would have it too; check the image and the annotation {}",
                member.machine.meta.name(),
                annotation::REPAIR_CONDITIONS
            );
            repairs.stopped = Some(Cause::new(Reason::RepairStopped, message));
            continue;
        }
        let zone = member.zone().unwrap_or_default();
        let in_zone = *in_zones.entry(zone).or_insert_with(|| {
            // A quarantined or abandoned Node keeps its fault, and says nothing about the zone.
            let is_in_service = |node: &&Arc<Node>| node.meta.annotation(annotation::ABANDONED) != Some("true");
            let nodes = snapshot.nodes.by(&Index::Zone(zone.to_owned())).filter(is_in_service);
            let is_sick = |node: &Node| !node.is_ready() || node.fault(faults).is_some();
            nodes.fold((0, 0), |(unhealthy, total), node| (unhealthy + usize::from(is_sick(node)), total + 1))
        });
        let stop = |place: &str, (unhealthy, total)| {
            let message = format!(
                "repair has stopped: {unhealthy} of {total} nodes in {place} are unhealthy, which suggests a wider \
                 fault; fix that fault, move out of a failed zone with `drover zone evacuate`, or replace single nodes \
                 with `drover node replace`"
            );
            is_widespread(unhealthy, total).then(|| Cause::new(Reason::RepairStopped, message))
        };
        if let Some(cause) = stop("the pool", in_pool) {
            return Repairs { due: Vec::new(), stopped: Some(cause) };
        }
        match stop(zone, in_zone) {
            None => repairs.due.push((index, format!("{symptom} for {}", format_duration(after)))),
            stopped => {
                // The zone's count includes other pools' Nodes, whose changes do not wake this pool.
                requeue.at(context.now + seconds(30));
                repairs.stopped = stopped;
            }
        }
    }
    repairs
}

/// Whether a replacement has had one of the faults since it joined. Replacing such nodes would never end.
fn has_inherited_fault(member: &Member, faults: &[RepairCondition]) -> bool {
    let is_from_start = |node: &Arc<Node>| {
        earliest_fault(member, faults).is_some_and(|(since, _)| since < node.meta.created + FIRST_REPORT_WITHIN)
    };
    member.health != Health::Unhealthy
        && member.machine.status.pool.predecessor.is_some()
        && member.node.is_some_and(is_from_start)
}

/// Since when the member has been unhealthy, and how that shows.
fn earliest_symptom(member: &Member, faults: &[RepairCondition]) -> Option<(Time, String)> {
    let not_ready = member.machine.status.conditions.since(condition::READY, false);
    let not_ready =
        not_ready.filter(|_| member.health == Health::Unhealthy).map(|since| (since, "unhealthy".to_owned()));
    not_ready.into_iter().chain(earliest_fault(member, faults)).min()
}

/// The same for what can be wrong with a Node that is Ready: one of the repair conditions, or EC2's status checks.
fn earliest_fault(member: &Member, faults: &[RepairCondition]) -> Option<(Time, String)> {
    let fault = member.node.and_then(|node| node.fault(faults));
    let fault = fault.map(|it| (it.since, format!("{}={}", it.kind, if it.holds { "True" } else { "False" })));
    let impaired = member.machine.status.conditions.since(condition::STATUS_CHECKS_PASSED, false);
    fault.into_iter().chain(impaired.map(|since| (since, "a failed status check".to_owned()))).min()
}

/// Marks the members that are past the maximum age, and whether the maintenance window lets them be replaced now.
pub fn expire(members: &mut [Member], policy: &Policy, now: Time, requeue: &mut RequeueAt) {
    let Some(max_age) = policy.max_age else { return };
    let opening = policy.maintenance_window.as_ref().and_then(|window| window.closed_until(now));
    opening.into_iter().for_each(|time| requeue.at(time));
    for member in members.iter_mut().filter(|member| member.machine.has_joined()) {
        let is_too_old = requeue.reached(member.machine.started_at() + max_age, now);
        member.is_expired |= is_too_old;
        member.is_due |= is_too_old && opening.is_none();
    }
}

/// What the set's `lastFailure` should be. Machines that were made before a recorded failure belong to the same attempt.
pub fn last_failure<'a>(
    set: &MachineSet,
    members: impl Iterator<Item = &'a Member<'a>> + Clone,
    now: Time,
) -> Option<Failure> {
    let recorded = set.status.last_failure.as_ref();
    let is_later = |member: &&Member| recorded.is_none_or(|recorded| member.machine.meta.created > recorded.time);
    let mut never_joined = members
        .clone()
        .filter(|it| it.machine.has_failed() && !it.machine.is_deleting_or_retired() && !it.machine.has_joined());
    if let Some((member, cause)) =
        never_joined.clone().filter(is_later).find_map(|it| Some((it, it.machine.failure()?)))
    {
        return Some(Failure {
            machine: member.machine.meta.name().to_owned(),
            reason: cause.reason,
            message: cause.message,
            time: now.max(member.machine.meta.created),
            attempts: recorded.map_or(0, |recorded| recorded.attempts).saturating_add(1),
        });
    }
    let has_recovered =
        members.filter(is_later).any(|member| member.machine.has_joined()) && never_joined.next().is_none();
    recorded.filter(|_| !has_recovered).cloned()
}

pub fn next_attempt(failure: &Failure) -> Time {
    failure.time + doubling(seconds(10), minutes(10), failure.attempts.unsigned_abs())
}
