//! Whose work a task is.

use super::{
    snapshot::Snapshot,
    store::Index,
    wake::{Task, pool_of_set},
};

/// The UID of the pool, MachineSet or lone Machine that the task is about. The queues keep a lane for each.
pub fn of<'a>(task: &'a Task, snapshot: &'a Snapshot) -> Option<&'a str> {
    match task {
        Task::Machine(key) => snapshot.machines.get(key).map(|machine| machine.launch_owner()),
        Task::Launcher(owner) => Some(owner),
        Task::Token(key) => owner_by(snapshot, &Index::Token(snapshot.tokens.get(key)?.id().to_owned())),
        Task::Csr(key) | Task::ServingCsr(key) => owner_by(snapshot, &snapshot.requests.get(key)?.requester()?),
        Task::Deployment(key) | Task::Capacity(key) => Some(&snapshot.deployments.get(key)?.meta.uid),
        Task::LoneSet(key) | Task::Spares(key) => Some(&snapshot.sets.get(key)?.meta.uid),
    }
}

/// The task of the pool that this task works for.
pub fn pool_of(task: &Task, snapshot: &Snapshot) -> Option<Task> {
    match task {
        Task::Deployment(key) | Task::Capacity(key) => Some(Task::Deployment(key.clone())),
        Task::LoneSet(_) => Some(task.clone()),
        _ => {
            let owner = of(task, snapshot)?;
            snapshot.sets.all().find(|set| set.meta.uid == owner).map(|set| pool_of_set(set))
        }
    }
}

/// Until a launch's Machines are bound, only the launch record says which owner a token belongs to.
fn owner_by<'a>(snapshot: &'a Snapshot, index: &Index) -> Option<&'a str> {
    let of_machine = snapshot.machines.by(index).next().map(|machine| machine.launch_owner());
    of_machine.or_else(|| Some(snapshot.records.by(index).next()?.owner_uid()))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::api::{
        fixtures::{decode, machine_spec},
        object::Key,
    };

    fn with_machine(status: Value) -> Snapshot {
        let mut snapshot = Snapshot::default();
        let metadata = json!({"namespace": "pools", "name": "one", "uid": "owner"});
        snapshot
            .machines
            .replace(decode(&json!({"metadata": metadata, "spec": machine_spec(json!({})), "status": status})));
        snapshot
    }

    #[test]
    fn a_request_waits_with_the_machines_of_its_token_or_node() {
        let mut snapshot = with_machine(json!({"instance": {"tokenID": "abcdef", "nodeName": "ip-1"}}));
        let key = Key::new("", "csr");
        let lanes = ["system:bootstrap:abcdef", "system:node:ip-1", "system:node:other"].map(|user| {
            snapshot.requests.replace(decode(&json!({"metadata": {"name": key.name}, "spec": {"username": user}})));
            of(&Task::Csr(key.clone()), &snapshot).unwrap_or_default().to_owned()
        });
        assert_eq!(lanes, ["owner", "owner", ""]);
    }
}
