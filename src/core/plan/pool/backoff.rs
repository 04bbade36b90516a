//! Backs off from a set whose Machines keep failing before they join.

use super::member::Member;
use crate::{
    api::{
        machine_set::MachineSet,
        status::Failure,
        time::{Time, minutes, seconds},
    },
    plan::doubling,
};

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
