//! `spec.paused`, and a spec that cannot be used. The pool's status reports both by itself.

use super::{DisruptionCause, Effect, Hold, Pool, Scope};
use crate::plan::pool::State;

pub(super) fn of_rollouts(pool: &mut Pool) -> Vec<Hold> {
    Vec::from_iter((pool.params.state != State::Rolling).then(|| Hold::new(Scope::Rolled, Effect::Postpone, None)))
}

pub(super) fn of_repairs(pool: &mut Pool) -> Vec<Hold> {
    let not_begun = Scope::Where(|member| !DisruptionCause::Repair.is_stored_on(member));
    Vec::from_iter((pool.params.state == State::Invalid).then(|| Hold::new(not_begun, Effect::Postpone, None)))
}
