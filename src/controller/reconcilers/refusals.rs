//! The tasks whose requests the API server keeps refusing, so that their pools can say so.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use super::{Shared, queue::Outcome};
use crate::{
    api::status::Cause,
    plan::{owner, wake::Task},
};

/// A pool shows another task's refusal only after this many in a row, so that one which passes at once causes no write.
const SHOWN_AFTER: u32 = 3;

struct Refusal {
    pool: Task,
    cause: Cause,
    /// How many more refusals it takes before the pool shows this one.
    hidden_for: u32,
}

/// A refusal stays until its task succeeds. Otherwise a pool's status would alternate between healthy and refused, and
/// each change would wake the pool again.
#[derive(Default)]
pub struct Refusals(Mutex<BTreeMap<Task, Refusal>>);

impl Refusals {
    /// The refusal that the pool's status must show. The pool's own task sorts first, and so takes precedence.
    pub fn of_pool(&self, pool: &Task) -> Option<Cause> {
        let refusals = self.0.lock();
        refusals.values().find(|it| it.pool == *pool && it.hidden_for == 0).map(|it| it.cause.clone())
    }
}

/// Takes in the outcome of a reconcile, and wakes the task's pool if that must start or stop showing a refusal.
pub fn record(shared: &Shared, task: Task, outcome: &Outcome) {
    let error = match outcome {
        Err(error) => error,
        Ok(_) => {
            let ended = shared.refusals.0.lock().remove(&task);
            return ended.into_iter().filter(|it| it.hidden_for == 0).for_each(|it| (shared.wake)(it.pool));
        }
    };
    let Some(cause) = error.persistent_cause() else { return };
    let Some(pool) = shared.cache.read(|snapshot| owner::pool_of(&task, snapshot)) else { return };
    let (cause, threshold) = match &task {
        _ if task == pool => (cause, 1),
        Task::Machine(key) => (Cause::new(cause.reason.clone(), format!("Machine {}: {cause}", key.name)), SHOWN_AFTER),
        _ => (cause, SHOWN_AFTER),
    };
    let mut refusals = shared.refusals.0.lock();
    let hidden_for = refusals.get(&task).map_or(threshold, |earlier| earlier.hidden_for);
    if hidden_for == 1 {
        (shared.wake)(pool.clone());
    }
    refusals.insert(task, Refusal { pool, cause, hidden_for: hidden_for.saturating_sub(1) });
}
