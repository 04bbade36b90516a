//! The reconciler that launches for one MachineSet or lone Machine. It first advances the open launches, and then
//! records the next one.

mod open;
mod prepared;
mod settle;
pub mod spares;

use std::collections::{BTreeMap, HashMap};

use parking_lot::Mutex;

use super::{Shared, queue::Outcome};
use crate::{
    api::{machine::Machine, object::Key, status::Cause},
    plan::{Event, RequeueAt, launch::Launcher, wake::Task},
};

#[derive(Default)]
struct Memory {
    launcher: Launcher,
    prepared: Option<prepared::Prepared>,
}

#[derive(Default)]
pub struct Launchers {
    /// These two maps are keyed by the owner's UID.
    memories: Mutex<HashMap<String, Memory>>,
    problems: Mutex<HashMap<String, BTreeMap<String, Cause>>>,
    spares: Mutex<HashMap<Key, spares::Memory>>,
}

impl Launchers {
    /// Why the Machine's launch is held up. `None` if it only waits for its turn.
    pub fn problem(&self, machine: &Machine) -> Option<Cause> {
        self.problems.lock().get(machine.launch_owner())?.get(&machine.meta.uid).cloned()
    }
}

pub async fn reconcile(shared: &Shared, owner: &str) -> Outcome {
    let mut memory = shared.launchers.memories.lock().remove(owner).unwrap_or_default();
    let mut requeue = RequeueAt::default();
    let mut outcome = settle::open_launches(shared, owner, &mut memory, &mut requeue).await;
    if outcome.is_ok() {
        outcome = open::next_launch(shared, owner, &mut memory, &mut requeue).await;
    }
    let has_work = publish_problems(shared, owner, &mut memory.launcher);
    if has_work || !memory.launcher.is_empty() {
        shared.launchers.memories.lock().insert(owner.to_owned(), memory);
    }
    outcome.map(|()| requeue)
}

/// Stores why each Machine's launch is held up, and wakes those whose cause has changed. Returns whether any still
/// awaits its launch.
fn publish_problems(shared: &Shared, owner: &str, launcher: &mut Launcher) -> bool {
    shared.cache.read(|snapshot| {
        launcher.prune(snapshot, owner);
        let causes = launcher.causes(snapshot, owner);
        let mut problems = shared.launchers.problems.lock();
        let former = problems.remove(owner).unwrap_or_default();
        for machine in
            snapshot.machines_owned_by(owner).filter(|it| causes.get(&it.meta.uid) != former.get(&it.meta.uid))
        {
            (shared.wake)(Task::Machine(machine.meta.key.clone()));
        }
        if !causes.is_empty() {
            problems.insert(owner.to_owned(), causes);
        }
        snapshot.machines_owned_by(owner).any(|machine| machine.awaits_launch())
    })
}

/// Puts an Event on the set, or on the Machine if it is a lone one.
fn record_event(shared: &Shared, owner: &str, event: Event) {
    shared.cache.read(|snapshot| {
        let Some(machine) = snapshot.machines_owned_by(owner).next() else { return };
        match snapshot.set_of(machine) {
            Some(set) => shared.events.record(&**set, [event]),
            None => shared.events.record(&**machine, [event]),
        }
    });
}
