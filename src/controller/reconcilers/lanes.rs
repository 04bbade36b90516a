//! The tasks that are due. Each pool has a lane. Lanes take turns, so a pool's thousand Machines do not hold up another
//! pool's one, and each lane has a limit on its running tasks, so a pool whose calls hang holds up only itself.

use std::collections::{HashMap, HashSet, VecDeque};

use crate::plan::wake::Task;

/// A lane starts this many tasks in a row, so that their changes share one write of their pool's status.
const TASKS_PER_TURN: usize = 8;

pub struct Lanes {
    most_running_in_lane: usize,
    /// The lanes that have waiting tasks, in the order of their turns.
    turns: VecDeque<String>,
    lanes: HashMap<String, Lane>,
    starts_in_turn: usize,
    waiting: HashSet<Task>,
    /// The tasks that are running or resting.
    running: HashMap<Task, Running>,
}

#[derive(Default)]
struct Lane {
    waiting: VecDeque<Task>,
    running: usize,
}

struct Running {
    lane: String,
    was_woken: bool,
}

impl Lanes {
    pub fn new(most_running_in_lane: usize) -> Self {
        let (turns, lanes, waiting, running) = Default::default();
        Self { most_running_in_lane, turns, lanes, starts_in_turn: 0, waiting, running }
    }

    pub fn push(&mut self, task: Task, lane_of: impl FnOnce(&Task) -> String) {
        if let Some(running) = self.running.get_mut(&task) {
            running.was_woken = true;
        } else if self.waiting.insert(task.clone()) {
            let name = lane_of(&task);
            let lane = self.lanes.entry(name.clone()).or_default();
            if lane.waiting.is_empty() {
                self.turns.push_back(name);
            }
            lane.waiting.push_back(task);
        }
    }

    /// The next task, which counts as running until [`Lanes::finish`].
    pub fn start(&mut self) -> Option<Task> {
        let has_room = |name| self.lanes.get(name).is_some_and(|lane| lane.running < self.most_running_in_lane);
        let name = self.turns.remove(self.turns.iter().position(has_room)?)?;
        let lane = self.lanes.get_mut(&name)?;
        let task = lane.waiting.pop_front()?;
        lane.running += 1;
        self.starts_in_turn = if lane.waiting.is_empty() { 0 } else { (self.starts_in_turn + 1) % TASKS_PER_TURN };
        if self.starts_in_turn > 0 {
            self.turns.push_front(name.clone());
        } else if !lane.waiting.is_empty() {
            self.turns.push_back(name.clone());
        }
        self.waiting.remove(&task);
        self.running.insert(task.clone(), Running { lane: name, was_woken: false });
        Some(task)
    }

    /// Lets the task run again. If it was woken since it started, it goes to the back of its lane.
    pub fn finish(&mut self, task: Task, lane_of: impl FnOnce(&Task) -> String) {
        let Some(Running { lane: name, was_woken }) = self.running.remove(&task) else { return };
        if let Some(lane) = self.lanes.get_mut(&name) {
            lane.running -= 1;
            if lane.running == 0 && lane.waiting.is_empty() {
                self.lanes.remove(&name);
            }
        }
        if was_woken {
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
        let mut lanes = Lanes::new(100);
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
        let (mut lanes, task) = (Lanes::new(100), machine("one"));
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
