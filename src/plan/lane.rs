//! Where a task waits for its turn, so that a pool's thousand Machines do not hold up another pool's one.

use super::{snapshot::Snapshot, wake::Task};
use crate::api::object::Key;

/// The UID of the MachineSet or lone Machine that the task is about. It is empty if there is none.
pub fn of(task: &Task, snapshot: &Snapshot) -> String {
    let owner = match task {
        Task::Machine(key) => snapshot.machines.get(key).map(|machine| machine.launch_owner()),
        Task::Csr(key) | Task::ServingCsr(key) => owner_of_request(snapshot, key),
        _ => None,
    };
    owner.unwrap_or_default().to_owned()
}

/// Until a launch's Machines are bound, only the launch record says which owner a token belongs to.
fn owner_of_request<'a>(snapshot: &'a Snapshot, key: &Key) -> Option<&'a str> {
    let requester = snapshot.requests.get(key)?.requester()?;
    let of_machine = snapshot.machines.by(&requester).next().map(|machine| machine.launch_owner());
    of_machine.or_else(|| Some(snapshot.records.by(&requester).next()?.owner_uid()))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::api::tests::{decode, machine_spec};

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
            of(&Task::Csr(key.clone()), &snapshot)
        });
        assert_eq!(lanes, ["owner", "owner", ""]);
    }
}
