//! `drover/rollout-window` and `drover/maintenance-window`

use super::{Effect, Hold, Pool, Scope};
use crate::api::{reason::Reason, status::Cause, time::Time, window::Window};

fn opening(pool: &mut Pool, window: Option<&Window>) -> Option<Time> {
    window?.closed_until(pool.context.now).inspect(|time| pool.plan.requeue.at(*time))
}

pub(super) fn for_rollouts(pool: &mut Pool) -> Vec<Hold> {
    let policy = &pool.spec.policy;
    // Nobody has asked for a newer image at this moment, so any window that the pool has applies.
    let window =
        policy.rollout_window.as_ref().or(policy.maintenance_window.as_ref().filter(|_| pool.rollout.new_image));
    let window = window.filter(|_| pool.is_changing_template() && !pool.is_renewing() && !pool.is_urgent());
    let why = |time| Cause::new(Reason::OutsideRolloutWindow, format!("the rollout window opens at {time}"));
    Vec::from_iter(opening(pool, window).map(|time| Hold::new(Scope::Rolled, Effect::Wait, why(time))))
}

pub(super) fn for_renewals(pool: &mut Pool) -> Vec<Hold> {
    let window = pool.spec.policy.maintenance_window.as_ref();
    Vec::from_iter(opening(pool, window).map(|_| Hold::new(Scope::Rolled, Effect::Postpone, None)))
}
