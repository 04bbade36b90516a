//! Policies that replace nodes by themselves: repair, renewal, and backing off from a set that keeps failing.

use std::{collections::BTreeMap, time::Duration};

use super::member::{Health, Member, Standing};
use crate::{
    api::{
        machine_set::MachineSet,
        policy::Policy,
        reason::Reason,
        status::{Cause, Failure, condition, phase},
        time::{Time, minutes, seconds},
    },
    plan::{Context, Recheck, doubling, snapshot::Snapshot, store::Index},
};

/// More than one node and more than this share at once suggests a fault that new nodes would have too.
const MOST_UNHEALTHY_PERCENT: usize = 40;

fn is_widespread(unhealthy: usize, total: usize) -> bool {
    unhealthy > 1 && unhealthy * 100 > total * MOST_UNHEALTHY_PERCENT
}

#[derive(Default)]
pub struct Repairs {
    /// Indexes of members.
    pub due: Vec<usize>,
    pub stopped: Option<Cause>,
}

pub fn repairs(
    snapshot: &Snapshot,
    members: &[Member],
    after: Duration,
    context: &Context,
    recheck: &mut Recheck,
) -> Repairs {
    let is_unhealthy = |member: &Member| member.is_present() && member.health == Health::Unhealthy;
    let is_replacing = members.iter().any(|member| member.standing == Standing::Doomed);
    let in_pool = (
        members.iter().filter(|it| is_unhealthy(it)).count(),
        members.iter().filter(|it| it.is_present() && it.machine.has_joined()).count(),
    );
    let mut in_zones = BTreeMap::new();
    let mut repairs = Repairs::default();
    for (index, member) in
        members.iter().enumerate().filter(|(_, it)| it.standing == Standing::Live && is_unhealthy(it))
    {
        // Replacing a replacement that never worked would only pile instances up.
        let has_never_worked = member.machine.status.phase == phase::PROVISIONING;
        if has_never_worked && is_replacing {
            continue;
        }
        let since = member.machine.status.conditions.since(condition::READY, false);
        if !since.is_some_and(|since| recheck.reached(since.max(context.watching_since) + after, context.now)) {
            continue;
        }
        let zone = member.zone().unwrap_or_default();
        let in_zone = *in_zones.entry(zone).or_insert_with(|| {
            let nodes = snapshot.nodes.by(&Index::Zone(zone.to_owned()));
            nodes.fold((0, 0), |(unhealthy, total), node| (unhealthy + usize::from(!node.is_ready()), total + 1))
        });
        let stop = |place: &str, (unhealthy, total)| {
            let message = format!(
                "repair has stopped: {unhealthy} of {total} nodes in {place} are unhealthy, which suggests a wider \
                 fault; mend that, or delete Machines by hand"
            );
            is_widespread(unhealthy, total).then(|| Cause::new(Reason::RepairStopped, message))
        };
        if let Some(cause) = stop("the pool", in_pool) {
            return Repairs { due: Vec::new(), stopped: Some(cause) };
        }
        match stop(zone, in_zone) {
            None => repairs.due.push(index),
            stopped => {
                // Other pools' Nodes do not wake this one.
                recheck.at(context.now + seconds(30));
                repairs.stopped = stopped;
            }
        }
    }
    repairs
}

/// Marks the members that are past the maximum age. Returns whether they may be replaced now.
pub fn expire(members: &mut [Member], policy: &Policy, now: Time, recheck: &mut Recheck) -> bool {
    let Some(max_age) = policy.max_age else { return false };
    for member in members.iter_mut().filter(|member| member.machine.has_joined()) {
        member.is_expired = recheck.reached(member.machine.born() + max_age, now);
    }
    let closed = policy.maintenance_window.filter(|window| !window.contains(now));
    if let Some(opening) = closed.and_then(|window| window.next_opening(now)) {
        recheck.at(opening);
    }
    closed.is_none()
}

/// What the set's `lastFailure` should be. Machines that were made before a noted failure belong to the same attempt.
pub fn last_failure<'a>(
    set: &MachineSet,
    members: impl Iterator<Item = &'a Member<'a>> + Clone,
    now: Time,
) -> Option<Failure> {
    let noted = set.status.last_failure.as_ref();
    let is_later = |member: &&Member| noted.is_none_or(|noted| member.machine.meta.created > noted.time);
    let mut stillborn =
        members.clone().filter(|it| it.machine.has_failed() && !it.machine.is_leaving() && !it.machine.has_joined());
    if let Some((member, cause)) = stillborn.clone().filter(is_later).find_map(|it| Some((it, it.machine.failure()?))) {
        return Some(Failure {
            machine: member.machine.meta.name().to_owned(),
            reason: cause.reason,
            message: cause.message,
            time: now.max(member.machine.meta.created),
            attempts: noted.map_or(0, |noted| noted.attempts).saturating_add(1),
        });
    }
    let has_recovered =
        members.filter(is_later).any(|member| member.machine.has_joined()) && stillborn.next().is_none();
    noted.filter(|_| !has_recovered).cloned()
}

pub fn next_attempt(failure: &Failure) -> Time {
    failure.time + doubling(seconds(10), minutes(10), failure.attempts.unsigned_abs())
}
