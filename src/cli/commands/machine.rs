//! The Machine that a command names: by its own name, by its Node's or by its instance's id.

use super::{pool, target::explained};
use crate::{
    api::{
        machine::Machine,
        object::{Key, Object},
    },
    kube::{http::Http, read},
};

pub fn has_node_or_instance(machine: &Machine, name: &str) -> bool {
    machine.node_name() == Some(name) || machine.instance_id() == Some(name)
}

/// Nodes and instances have no namespace, so this looks in every one, unless the admin may read only `namespace`.
pub async fn of_node_or_instance(http: &Http, namespace: &str, name: &str) -> anyhow::Result<Option<Machine>> {
    let if_named = |wire| Some(Machine::decode(wire)).filter(|machine| has_node_or_instance(machine, name));
    let listed = match read::list(http, Machine::KIND, "", "", if_named).await {
        Err(error) if error.code() == Some(403) => read::list(http, Machine::KIND, namespace, "", if_named).await,
        listed => listed,
    };
    // EC2 reuses addresses, so a Machine that is nearly gone may have had the same Node name.
    Ok(listed.map_err(explained)?.into_iter().flatten().max_by_key(Machine::started_at))
}

pub async fn find(http: &Http, namespace: &str, name: &str) -> anyhow::Result<Machine> {
    let key = Key::new(namespace, name);
    if let Some(wire) = http.find(Machine::KIND, &key).await? {
        return Ok(Machine::decode(wire));
    }
    match of_node_or_instance(http, namespace, name).await? {
        Some(machine) => Ok(machine),
        None => Err(pool::not_found(http, Machine::KIND, &key).await),
    }
}
