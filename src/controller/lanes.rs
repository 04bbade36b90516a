//! The tasks that are due. Lanes take turns, so a pool's thousand Machines do not hold up another pool's one.

use std::collections::{HashMap, HashSet, VecDeque};

use crate::plan::wake::Task;

const DEFERRED_TURN_EVERY: usize = 50;

#[derive(Default)]
pub struct Lanes {
    /// The lanes that have tasks, in the order of their turns.
    turns: VecDeque<String>,
    lanes: HashMap<String, VecDeque<Task>>,
    /// Tasks that can wait. They run when no other is due, and get a few turns meanwhile.
    deferred: VecDeque<Task>,
    starts: usize,
    waiting: HashSet<Task>,
    /// Each with whether it has been woken since it started.
    running: HashMap<Task, bool>,
}

/// A Machine's name is its set's with a suffix. Any other name only changes the order.
fn lane_of(task: &Task) -> &str {
    match task {
        Task::Machine(key) => key.name.rsplit_once('-').map_or("", |(set, _)| set),
        _ => "",
    }
}

impl Lanes {
    pub fn running(&self) -> usize {
        self.running.len()
    }

    pub fn push(&mut self, task: Task, can_wait: bool) {
        if let Some(was_woken) = self.running.get_mut(&task) {
            *was_woken = true;
        } else if self.waiting.insert(task.clone()) {
            if can_wait {
                return self.deferred.push_back(task);
            }
            let lane = self.lanes.entry(lane_of(&task).to_owned()).or_default();
            if lane.is_empty() {
                self.turns.push_back(lane_of(&task).to_owned());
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
        if lane.is_empty() {
            self.lanes.remove(&name);
        } else {
            self.turns.push_back(name);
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
        for name in ["large-a", "large-b", "large-c", "large-a", "small-a"] {
            lanes.push(machine(name), false);
        }
        let order: Vec<_> = std::iter::from_fn(|| lanes.start()).collect();
        assert_eq!(order, ["large-a", "small-a", "large-b", "large-c"].map(machine));
    }

    #[test]
    fn a_task_that_is_woken_while_it_runs_runs_once_more_afterwards() {
        let (mut lanes, task) = (Lanes::default(), machine("one"));
        lanes.push(task.clone(), false);
        lanes.start();
        lanes.push(task.clone(), false);
        lanes.push(task.clone(), false);
        assert_eq!(lanes.start(), None);
        assert!(lanes.finish(&task));
        lanes.push(task.clone(), false);
        assert_eq!(lanes.start().as_ref(), Some(&task));
        assert!(!lanes.finish(&task));
        assert_eq!((lanes.start(), lanes.running()), (None, 0));
    }

    #[test]
    fn tasks_that_can_wait_go_last_and_do_not_starve() {
        let mut lanes = Lanes::default();
        (0..63).for_each(|number| lanes.push(machine(&format!("pool-{number}")), number < 3));
        let order: Vec<_> = std::iter::from_fn(|| lanes.start()).collect();
        let place = |name| order.iter().position(|task| *task == machine(name));
        assert_eq!(["pool-0", "pool-1", "pool-2"].map(place), [49, 61, 62].map(Some));
    }
}
