//! The tasks that are due. Lanes take turns, so a pool's thousand Machines do not hold up another pool's one.

use std::collections::{HashMap, HashSet, VecDeque};

use crate::plan::wake::Task;

/// A lane starts this many tasks in a row, so that their changes share one write of their pool's status.
const TASKS_PER_TURN: usize = 8;

#[derive(Default)]
pub struct Lanes {
    /// The lanes that have tasks, in the order of their turns.
    turns: VecDeque<String>,
    lanes: HashMap<String, VecDeque<Task>>,
    starts_in_turn: usize,
    waiting: HashSet<Task>,
    /// The tasks that are running or resting, each with whether it has been woken since it started.
    running: HashMap<Task, bool>,
}

impl Lanes {
    pub fn push(&mut self, task: Task, lane_of: impl FnOnce(&Task) -> String) {
        if let Some(was_woken) = self.running.get_mut(&task) {
            *was_woken = true;
        } else if self.waiting.insert(task.clone()) {
            let name = lane_of(&task);
            let lane = self.lanes.entry(name.clone()).or_default();
            if lane.is_empty() {
                self.turns.push_back(name);
            }
            lane.push_back(task);
        }
    }

    /// The next task, which counts as running until [`Lanes::finish`].
    pub fn start(&mut self) -> Option<Task> {
        let task = self.next_in_turn()?;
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

    /// Lets the task run again. If it was woken since it started, it goes to the back of its lane.
    pub fn finish(&mut self, task: Task, lane_of: impl FnOnce(&Task) -> String) {
        if self.running.remove(&task) == Some(true) {
            self.push(task, lane_of);
        }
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
            lanes.push(task.clone(), |_| "large".into());
        }
        lanes.push(machine("small"), |_| "small".into());
        let order: Vec<_> = std::iter::from_fn(|| lanes.start()).collect();
        assert_eq!(order, [&large[..8], &[machine("small")], &large[8..]].concat());
    }

    #[test]
    fn a_task_that_is_woken_while_it_runs_runs_once_more_afterwards() {
        let (mut lanes, task) = (Lanes::default(), machine("one"));
        lanes.push(task.clone(), |_| String::new());
        lanes.start();
        lanes.push(task.clone(), |_| String::new());
        lanes.push(task.clone(), |_| String::new());
        assert_eq!(lanes.start(), None);
        lanes.finish(task.clone(), |_| String::new());
        assert_eq!(lanes.start().as_ref(), Some(&task));
        lanes.finish(task, |_| String::new());
        assert_eq!((lanes.start(), lanes.running.len()), (None, 0));
    }
}
