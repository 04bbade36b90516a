//! The tasks that are due. Lanes take turns, so a pool's thousand Machines do not hold up another pool's one.

use std::collections::{HashMap, HashSet, VecDeque};

use crate::plan::wake::Task;

#[derive(Default)]
pub struct Lanes {
    /// The lanes that have tasks, in the order of their turns.
    turns: VecDeque<String>,
    lanes: HashMap<String, VecDeque<Task>>,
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

    pub fn push(&mut self, task: Task) {
        if let Some(was_woken) = self.running.get_mut(&task) {
            *was_woken = true;
        } else if self.waiting.insert(task.clone()) {
            let lane = self.lanes.entry(lane_of(&task).to_owned()).or_default();
            if lane.is_empty() {
                self.turns.push_back(lane_of(&task).to_owned());
            }
            lane.push_back(task);
        }
    }

    /// The next task, which counts as running until [`Lanes::finish`].
    pub fn start(&mut self) -> Option<Task> {
        let name = self.turns.pop_front()?;
        let lane = self.lanes.get_mut(&name)?;
        let task = lane.pop_front()?;
        if lane.is_empty() {
            self.lanes.remove(&name);
        } else {
            self.turns.push_back(name);
        }
        self.waiting.remove(&task);
        self.running.insert(task.clone(), false);
        Some(task)
    }

    pub fn finish(&mut self, task: &Task) {
        if self.running.remove(task) == Some(true) {
            self.push(task.clone());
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
        for name in ["large-a", "large-b", "large-c", "large-a", "small-a"] {
            lanes.push(machine(name));
        }
        let order: Vec<_> = std::iter::from_fn(|| lanes.start()).collect();
        assert_eq!(order, ["large-a", "small-a", "large-b", "large-c"].map(machine));
    }

    #[test]
    fn a_task_that_is_woken_while_it_runs_runs_once_more_afterwards() {
        let (mut lanes, task) = (Lanes::default(), machine("one"));
        lanes.push(task.clone());
        lanes.start();
        lanes.push(task.clone());
        lanes.push(task.clone());
        assert_eq!(lanes.start(), None);
        lanes.finish(&task);
        assert_eq!(lanes.start().as_ref(), Some(&task));
        lanes.finish(&task);
        assert_eq!((lanes.start(), lanes.running()), (None, 0));
    }
}
