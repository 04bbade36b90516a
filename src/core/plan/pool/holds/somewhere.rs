//! A node stays while its data or one of its pods has nowhere to go.

use super::{Effect, Hold, Pool, Scope};
use crate::plan::gate::somewhere::Obstacle;

pub(super) fn unread_pods(pool: &mut Pool) -> Vec<Hold> {
    let failure = pool.inputs.survey.and_then(Result::err);
    let scopes = [Scope::Rolled, Scope::Where(|member| member.machine.has_joined())];
    scopes.into_iter().filter_map(|scope| Some(Hold::new(scope, Effect::KeepNode, failure?.clone()))).collect()
}

pub(super) fn local_volumes(pool: &mut Pool) -> Vec<Hold> {
    let Some(destinations) = &pool.destinations else { return Vec::new() };
    let members = pool.members.iter().enumerate().filter(|(_, it)| it.is_present());
    let held = members.filter_map(|(index, member)| Some((index, destinations.local_volume(member.machine)?)));
    held.map(|(index, why)| Hold::new(Scope::Member(index), Effect::Wait, why)).collect()
}

/// A pod that is tied to its node waits for it.
pub(super) fn pods_after_update(pool: &mut Pool) -> Vec<Hold> {
    let mut holds = if pool.members.iter().any(|it| it.destination.is_some()) { pods(pool) } else { Vec::new() };
    holds.retain(|hold| matches!(hold.scope, Scope::Rolled));
    holds
}

pub(super) fn pods(pool: &mut Pool) -> Vec<Hold> {
    let is_checked = pool.gate().is_some() && !pool.rollout.forced;
    let Some(destinations) = pool.destinations.as_ref().filter(|_| is_checked) else { return Vec::new() };
    let is_evacuated = |zone| pool.spec.policy.evacuates(zone);
    let members =
        pool.members.iter().enumerate().filter(|(_, it)| it.is_present() && !it.zone().is_some_and(is_evacuated));
    let held = members.filter_map(|(index, member)| match destinations.pods_without_place(member.machine).next()? {
        Obstacle::Template(why) if member.set != pool.params.target => {
            Some(Hold::new(Scope::Rolled, Effect::KeepNode, why))
        }
        Obstacle::Template(why) | Obstacle::Node(why) => Some(Hold::new(Scope::Member(index), Effect::Wait, why)),
    });
    held.collect()
}
