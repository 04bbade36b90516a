//! The tasks that are due. Lanes take turns, so a pool's thousand Machines do not hold up another pool's one.

use std::collections::{HashMap, HashSet, VecDeque};

use crate::plan::{lane::Lane, wake::Task};

const DEFERRED_TURN_EVERY: usize = 50;
/// Changes that come together share a write of their pool's status.
const TASKS_PER_TURN: usize = 8;

#[derive(Default)]
pub struct Lanes {
    /// The lanes that have tasks, in the order of their turns.
    turns: VecDeque<String>,
    lanes: HashMap<String, VecDeque<Task>>,
    /// Tasks that can wait. They run when no other is due, and get a few turns meanwhile.
    deferred: VecDeque<Task>,
    starts: usize,
    starts_in_turn: usize,
    waiting: HashSet<Task>,
    /// Each with whether it has been woken since it started.
    running: HashMap<Task, bool>,
}

impl Lanes {
    pub fn running(&self) -> usize {
        self.running.len()
    }

    pub fn push(&mut self, task: Task, lane_of: impl FnOnce(&Task) -> Lane) {
        if let Some(was_woken) = self.running.get_mut(&task) {
            *was_woken = true;
        } else if self.waiting.insert(task.clone()) {
            let name = match lane_of(&task) {
                Lane::Deferred => return self.deferred.push_back(task),
                Lane::Owner(uid) => uid,
                Lane::Common => String::new(),
            };
            let lane = self.lanes.entry(name.clone()).or_default();
            if lane.is_empty() {
                self.turns.push_back(name);
            }
            lane.push_back(task);
        }
    }

    /// The next task, which counts as running until [`Lanes::finish`].
    pub fn start(&mut self) -> Option<Task> {
        let is_turn_of_deferred =
            self.starts % DEFERRED_TURN_EVERY == DEFERRED_TURN_EVERY - 1 && !self.deferred.is_empty();
        let task =
            if is_turn_of_deferred { None } else { self.next_in_turn() }.or_else(|| self.deferred.pop_front())?;
        self.starts = self.starts.wrapping_add(1);
        self.waiting.remove(&task);
        self.running.insert(task.clone(), false);
        Some(task)
    }

    fn next_in_turn(&mut self) -> Option<Task> {
        let name = self.turns.pop_front()?;
        let lane = self.lanes.get_mut(&name)?;
        let task = lane.pop_front()?;
        self.starts_in_turn = if lane.is_empty() { 0 } else { (self.starts_in_turn + 1) % TASKS_PER_TURN };
        if lane.is_empty() {
            self.lanes.remove(&name);
        } else if self.starts_in_turn == 0 {
            self.turns.push_back(name);
        } else {
            self.turns.push_front(name);
        }
        Some(task)
    }

    /// Returns whether the task was woken while it ran, and so must be pushed again.
    pub fn finish(&mut self, task: &Task) -> bool {
        self.running.remove(task) == Some(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::object::Key;

    fn machine(name: &str) -> Task {
        Task::Machine(Key::new("pools", name))
    }

    #[test]
    fn a_small_pool_does_not_wait_for_a_large_one() {
        let mut lanes = Lanes::default();
        let large: Vec<_> = (0..20).map(|number| machine(&format!("large-{number}"))).collect();
        for task in large.iter().chain(&large) {
            lanes.push(task.clone(), |_| Lane::Owner("large".into()));
        }
        lanes.push(machine("small"), |_| Lane::Owner("small".into()));
        let order: Vec<_> = std::iter::from_fn(|| lanes.start()).collect();
        assert_eq!(order, [&large[..8], &[machine("small")], &large[8..]].concat());
    }

    #[test]
    fn a_task_that_is_woken_while_it_runs_runs_once_more_afterwards() {
        let (mut lanes, task) = (Lanes::default(), machine("one"));
        lanes.push(task.clone(), |_| Lane::Common);
        lanes.start();
        lanes.push(task.clone(), |_| Lane::Common);
        lanes.push(task.clone(), |_| Lane::Common);
        assert_eq!(lanes.start(), None);
        assert!(lanes.finish(&task));
        lanes.push(task.clone(), |_| Lane::Common);
        assert_eq!(lanes.start().as_ref(), Some(&task));
        assert!(!lanes.finish(&task));
        assert_eq!((lanes.start(), lanes.running()), (None, 0));
    }

    #[test]
    fn tasks_that_can_wait_go_last_and_do_not_starve() {
        let mut lanes = Lanes::default();
        for number in 0..63 {
            lanes.push(machine(&format!("pool-{number}")), |_| if number < 3 { Lane::Deferred } else { Lane::Common });
        }
        let order: Vec<_> = std::iter::from_fn(|| lanes.start()).collect();
        let place = |name| order.iter().position(|task| *task == machine(name));
        assert_eq!(["pool-0", "pool-1", "pool-2"].map(place), [49, 61, 62].map(Some));
    }
}
