//! How less urgent work gives way. That costs it little while the API server answers quickly, and leaves most of a
//! slow one to the rest.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

/// A queue that has had work for this long stops giving way until it is empty, or a long rollout would starve it.
pub const PATIENCE: Duration = Duration::from_secs(60);
const LONGEST_LINGER: Duration = Duration::from_secs(1);
const LONGEST_REST: Duration = Duration::from_millis(500);

/// One kind of work, for which others may give way.
#[derive(Clone, Default)]
pub struct Activity(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    spells: usize,
    lingers_until: Option<Instant>,
}

/// Keeps its activity busy until it is dropped.
pub struct Spell {
    activity: Activity,
    began: Instant,
}

impl Activity {
    pub fn begin(&self) -> Spell {
        self.0.lock().spells += 1;
        Spell { activity: self.clone(), began: Instant::now() }
    }

    pub fn is_busy(&self, now: Instant) -> bool {
        let state = self.0.lock();
        state.spells > 0 || state.lingers_until.is_some_and(|until| now < until)
    }
}

impl Drop for Spell {
    /// It lingers for as long as it lasted, which bridges the pauses of work that mostly waits for the API server.
    fn drop(&mut self) {
        let until = Instant::now() + self.began.elapsed().min(LONGEST_LINGER);
        let mut state = self.activity.0.lock();
        state.spells -= 1;
        state.lingers_until = state.lingers_until.max(Some(until));
    }
}

/// For a queue that gives way. One approval makes a node and the controller manager send ten more requests.
pub fn rest_after(task_took: Duration) -> Duration {
    task_took.saturating_mul(2).min(LONGEST_REST)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_activity_is_busy_during_any_spell_and_briefly_after_a_long_one() {
        let (activity, start) = (Activity::default(), Instant::now());
        assert!(!activity.is_busy(start));

        let (mut long, short) = (activity.begin(), activity.begin());
        drop(short);
        assert!(activity.is_busy(Instant::now() + 100 * LONGEST_LINGER));
        long.began -= 2 * LONGEST_LINGER;
        let before_end = Instant::now();
        drop(long);
        assert!(activity.is_busy(before_end + LONGEST_LINGER / 2));
        assert!(!activity.is_busy(Instant::now() + LONGEST_LINGER));
    }
}
