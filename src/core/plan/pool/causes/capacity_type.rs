//! A spot pool restores its `onDemandBase`, or returns its fallback nodes to spot.

use std::{collections::BTreeSet, time::Duration};

use super::{DisruptionCause, Found, Lifecycle, Member, Method, Pool};
use crate::{
    api::status::LaunchRequirement,
    plan::pool::{State, member::Health},
};

pub(super) fn find(pool: &mut Pool) -> Found {
    if pool.params.state != State::Rolling || pool.deployment.is_none() {
        return Found::new();
    }
    let (target, base) = (pool.params.target, pool.on_demand_base());
    let is_replacing = pool.members.iter().any(|it| it.is_present() && (it.set != target || it.is_due()));
    let mut due = due_for_base(pool);
    if let Some(after) = pool.return_to_spot() {
        let succeeded = predecessors(pool, |it| it.requirement().is_some_and(|it| it.spot) && !it.awaits_spot());
        let has_begun = |it: &Member| is_being_drained(it) || succeeded.contains(it.name());
        due.extend(indexes(pool, |it| has_begun(it) && better_instance(it, &base).is_some()));
        if !is_replacing && pool.base_shortfall(target) == 0 {
            due.extend(due_for_spot(pool, &base, after));
        }
    }
    // The replacement may never come, so it must be available first.
    if pool.wanted_spot.is_some() {
        pool.params.bounds.unavailable = 0;
    }
    let message = "its pool needed another capacity type or instance type";
    BTreeSet::from_iter(due).into_iter().map(|index| (index, Method::Roll, message.to_owned())).collect()
}

/// The members of the current set that pass the test.
fn indexes(pool: &Pool, test: impl Fn(&Member) -> bool) -> Vec<usize> {
    let passes = |member: &Member| member.set == pool.params.target && test(member);
    (0..pool.members.len()).filter(|index| passes(&pool.members[*index])).collect()
}

/// Such a member stays due, or the pool would take it back.
fn is_being_drained(member: &Member) -> bool {
    member.was_rolled() && DisruptionCause::CapacityType.is_stored_on(member)
}

/// The names of the members that Machines of this kind were made to replace.
fn predecessors<'a>(pool: &Pool<'a>, is_of_kind: impl Fn(&Member) -> bool) -> BTreeSet<&'a str> {
    let successors =
        pool.members_of(pool.params.target).filter(|it| it.lifecycle == Lifecycle::Active && is_of_kind(it));
    successors.filter_map(|it| Some(it.machine.status.pool.predecessor.as_ref()?.name.as_str())).collect()
}

/// The spot members that must make room for the base. The pool needs that only after a scale-down has taken a marked
/// on-demand Machine, since otherwise its next new Machines fill the base.
fn due_for_base(pool: &Pool) -> Vec<usize> {
    let shortfall = pool.base_shortfall(pool.params.target);
    let to_come = pool.params.replicas.saturating_sub(indexes(pool, |it| it.is_staying()).len());
    let mut due = indexes(pool, |it| !it.is_on_demand() && it.is_staying());
    due.truncate(shortfall.saturating_sub(to_come));
    let succeeded = predecessors(pool, |member| member.is_for_base());
    let is_needed = |it: &Member| shortfall > 0 || succeeded.contains(it.name());
    due.extend(indexes(pool, |it| !it.is_on_demand() && is_being_drained(it) && is_needed(it)));
    due
}

/// The spot instance that would be better than the member's, if there is one.
fn better_instance(member: &Member, base: &BTreeSet<&str>) -> Option<LaunchRequirement> {
    let (spec, is_on_demand) = (&member.machine.spec.provider.instance, member.is_on_demand());
    let can_improve = if is_on_demand { !base.contains(member.name()) } else { member.fell_back(base) };
    let (zone, instance_type) =
        (member.zone().map(str::to_owned), spec.preferred_type.clone().filter(|_| !is_on_demand));
    (spec.spot.is_some() && can_improve).then_some(LaunchRequirement { spot: true, zone, instance_type })
}

/// The fallback members that the pool tries to replace now. They all need the same kind of instance, which becomes the
/// pool's [`Pool::wanted_spot`].
fn due_for_spot(pool: &mut Pool, base: &BTreeSet<&str>, after: Duration) -> Vec<usize> {
    let (now, requeue) = (pool.context.now, &mut pool.plan.requeue);
    let refusals = &mut pool.edited[pool.params.target].status.spot_refusal_times;
    refusals.retain(|_, time| now < *time + after);
    for member in pool.members.iter().filter(|it| it.awaits_spot() && it.health == Health::LaunchRefused) {
        refusals.entry(member.requirement().and_then(|it| it.zone.clone()).unwrap_or_default()).or_insert(now);
    }
    let mut candidates = Vec::new();
    for (index, member) in pool.members.iter().enumerate().filter(|(_, it)| it.is_staying() && it.machine.has_joined())
    {
        let Some(better) = better_instance(member, base) else { continue };
        let refused_at = member.zone().and_then(|zone| refusals.get(zone)).copied().unwrap_or_default();
        if requeue.reached(member.machine.started_at().max(refused_at) + after, now) {
            candidates.push((index, better));
        }
    }
    // On-demand nodes cost the most, so they go before those that only have another type.
    let first = candidates.iter().map(|(_, better)| better).min_by_key(|it| (it.instance_type.is_some(), &it.zone));
    pool.wanted_spot = first.cloned();
    candidates.into_iter().filter(|(_, it)| Some(it) == pool.wanted_spot.as_ref()).map(|(index, _)| index).collect()
}
