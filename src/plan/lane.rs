//! Where a task waits for its turn, so that a pool's thousand Machines do not hold up another pool's one.

use super::{snapshot::Snapshot, wake::Task};
use crate::api::{machine::Machine, object::Key, reason::Reason, status::condition};

#[derive(Debug, PartialEq)]
pub enum Lane {
    /// By the UID of a set or lone Machine.
    Owner(String),
    Common,
    /// Other tasks go first.
    Deferred,
}

impl Lane {
    pub fn of(task: &Task, snapshot: &Snapshot) -> Self {
        let owner = match task {
            Task::Machine(key) => match snapshot.machines.get(key) {
                Some(machine) if is_terminating(machine) => return Self::Deferred,
                machine => machine.map(|machine| machine.launch_owner()),
            },
            Task::Request(key) | Task::ServingRequest(key) => owner_of_request(snapshot, key),
            _ => None,
        };
        owner.map_or(Self::Common, |uid| Self::Owner(uid.to_owned()))
    }
}

/// Tidying up after a terminated instance saves no money and frees no pod.
fn is_terminating(machine: &Machine) -> bool {
    machine.status.conditions.get(condition::TERMINATED).is_some_and(|it| it.reason == Reason::Terminating)
}

/// Until its launch is bound, only the record knows a token.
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
            Lane::of(&Task::Request(key.clone()), &snapshot)
        });
        assert_eq!(lanes, [Lane::Owner("owner".into()), Lane::Owner("owner".into()), Lane::Common]);
    }

    #[test]
    fn a_machine_goes_last_once_its_instance_is_terminating() {
        let lanes = [Reason::Draining, Reason::Terminating].map(|reason| {
            let conditions = [json!({"type": condition::TERMINATED, "status": "False", "reason": reason})];
            Lane::of(&Task::Machine(Key::new("pools", "one")), &with_machine(json!({"conditions": conditions})))
        });
        assert_eq!(lanes, [Lane::Owner("owner".into()), Lane::Deferred]);
    }
}
