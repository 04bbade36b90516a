//! Which queue gives way to which. Giving way costs a queue little while the API server answers quickly, and leaves
//! most of a slow one to the others.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

/// Bridges the pauses between a busy queue's tasks.
const LINGER: Duration = Duration::from_secs(1);
const LONGEST_REST: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Default)]
enum Activity {
    #[default]
    None,
    Busy,
    CalmSince(Instant),
}

#[derive(Default)]
pub struct Precedence {
    own: Arc<Mutex<Activity>>,
    ahead: Vec<Arc<Mutex<Activity>>>,
}

impl Precedence {
    pub fn give_way_to(&mut self, other: &Self) {
        self.ahead.push(Arc::clone(&other.own));
    }

    pub fn note(&self, is_busy: bool, now: Instant) {
        let mut own = self.own.lock();
        match (is_busy, *own) {
            (true, _) => *own = Activity::Busy,
            (false, Activity::Busy) => *own = Activity::CalmSince(now),
            (false, _) => {}
        }
    }

    pub fn gives_way(&self, now: Instant) -> bool {
        self.ahead.iter().any(|activity| match *activity.lock() {
            Activity::None => false,
            Activity::Busy => true,
            Activity::CalmSince(since) => now < since + LINGER,
        })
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
    fn a_queue_gives_way_only_while_the_other_is_busy_or_has_just_been() {
        let (first, mut second, start) = (Precedence::default(), Precedence::default(), Instant::now());
        second.give_way_to(&first);
        second.note(true, start);
        assert_eq!([&first, &second].map(|queue| queue.gives_way(start)), [false, false]);

        first.note(true, start);
        let end = start + 100 * LINGER;
        assert!(second.gives_way(end));
        first.note(false, end);
        first.note(false, end + LINGER / 2);
        assert_eq!([end + LINGER / 2, end + LINGER].map(|time| second.gives_way(time)), [true, false]);
    }
}
