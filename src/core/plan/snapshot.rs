//! The Kubernetes objects that decisions read, and how they relate.

use std::sync::Arc;

use super::{
    certificates::CertificateRequest,
    inventory::MOST_FILTER_VALUES,
    launch::record::Record,
    request::cloud_provider_sign,
    store::{Index, Indexed, Store},
    token::Token,
};
use crate::api::{
    deployment::MachineDeployment,
    instance_spec::AccountSpec,
    machine::Machine,
    machine_set::{MachineSet, PoolSpec},
    names::label,
    node::{Node, Readiness},
    object::{Key, Meta},
};

#[derive(Clone, Default)]
pub struct Snapshot {
    pub deployments: Store<MachineDeployment>,
    pub sets: Store<MachineSet>,
    pub machines: Store<Machine>,
    pub nodes: Store<Node>,
    pub records: Store<Record>,
    pub tokens: Store<Token>,
    pub requests: Store<CertificateRequest>,
}

/// A kind that the snapshot holds.
pub trait Cached: Indexed {
    fn store(snapshot: &Snapshot) -> &Store<Self>;
    fn store_mut(snapshot: &mut Snapshot) -> &mut Store<Self>;
}

macro_rules! cached {
    ($($kind:ty => $field:ident),*) => {$(
        impl Cached for $kind {
            fn store(snapshot: &Snapshot) -> &Store<Self> {
                &snapshot.$field
            }

            fn store_mut(snapshot: &mut Snapshot) -> &mut Store<Self> {
                &mut snapshot.$field
            }
        }
    )*};
}

cached!(
    MachineDeployment => deployments, MachineSet => sets, Machine => machines, Node => nodes, Record => records,
    Token => tokens, CertificateRequest => requests
);

fn if_ownerless(meta: &Meta) -> Option<Index> {
    meta.controller().is_none().then(|| Index::Ownerless(meta.key.namespace.clone()))
}

impl Indexed for MachineDeployment {}

impl Indexed for MachineSet {
    fn indexes(&self) -> Vec<Index> {
        let owner = self.meta.controller().map(|owner| Index::Owner(owner.uid.clone()));
        owner.into_iter().chain(if_ownerless(&self.meta)).collect()
    }
}

impl Indexed for Machine {
    fn indexes(&self) -> Vec<Index> {
        let node_name = self.node_name().or_else(|| Some(&self.status.instance.as_ref()?.node_name));
        let indexes = [
            Some(Index::Owner(self.launch_owner().to_owned())),
            if_ownerless(&self.meta),
            self.instance_id().map(|id| Index::Instance(id.to_owned())),
            self.token_id().map(|id| Index::Token(id.to_owned())),
            node_name.map(|name| Index::NodeName(name.to_owned())),
        ];
        indexes.into_iter().flatten().collect()
    }
}

impl Indexed for Node {
    fn indexes(&self) -> Vec<Index> {
        let instance = self.instance_id().map(|id| Index::Instance(id.to_owned()));
        let zone = self.zone().map(|zone| Index::Zone(zone.to_owned()));
        let unreachable = (self.readiness == Readiness::Unreachable).then_some(Index::Unreachable);
        [instance, zone, unreachable, cloud_provider_sign(self)].into_iter().flatten().collect()
    }
}

impl Snapshot {
    pub fn node_named(&self, name: &str) -> Option<&Arc<Node>> {
        self.nodes.get(&Key::new("", name))
    }

    pub fn machines_with_instance(&self, id: &str) -> impl Iterator<Item = &Arc<Machine>> + use<'_> {
        self.machines.by(&Index::Instance(id.to_owned()))
    }

    pub fn nodes_with_instance(&self, id: &str) -> impl Iterator<Item = &Arc<Node>> + use<'_> {
        self.nodes.by(&Index::Instance(id.to_owned()))
    }

    /// The Machines that are, or will be, known by this Node name.
    pub fn machines_with_node_name(&self, name: &str) -> impl Iterator<Item = &Arc<Machine>> + use<'_> {
        self.machines.by(&Index::NodeName(name.to_owned()))
    }

    /// The Machines of a set, or a lone Machine by its own UID.
    pub fn machines_owned_by(&self, uid: &str) -> impl Iterator<Item = &Arc<Machine>> + use<'_> {
        self.machines.by(&Index::Owner(uid.to_owned()))
    }

    pub fn set_of(&self, machine: &Machine) -> Option<&Arc<MachineSet>> {
        self.sets.get(&machine.set_key()?).filter(|set| set.meta.uid == machine.launch_owner())
    }

    /// Whether the Machine names an owner that does not exist, so that the garbage collector deletes it.
    pub fn has_lost_its_set(&self, machine: &Machine) -> bool {
        machine.set_key().is_some() && self.set_of(machine).is_none()
    }

    /// Whether the Machine has a set that is not being deleted.
    pub fn has_pool(&self, machine: &Machine) -> bool {
        self.set_of(machine).is_some_and(|set| set.meta.deleted.is_none())
    }

    pub fn deployment_of(&self, machine: &Machine) -> Option<&Arc<MachineDeployment>> {
        self.deployments.get(&self.set_of(machine)?.deployment_key()?)
    }

    /// The name of the Machine's deployment, else that of its lone set.
    pub fn pool_name_of(&self, machine: &Machine) -> Option<String> {
        let set = self.set_of(machine)?;
        Some(set.deployment_key().unwrap_or_else(|| set.meta.key.clone()).name)
    }

    /// The spec of the Machine's deployment, else that of its lone set.
    pub fn pool_spec_of(&self, machine: &Machine) -> Option<&PoolSpec> {
        self.deployment_of(machine).map(|deployment| &deployment.spec).or_else(|| Some(&self.set_of(machine)?.spec))
    }

    /// The sets that no deployment owns.
    pub fn lone_sets(&self) -> impl Iterator<Item = &Arc<MachineSet>> {
        self.sets.all().filter(|set| set.deployment_key().is_none())
    }

    pub fn sets_of(&self, deployment: &MachineDeployment) -> impl Iterator<Item = &Arc<MachineSet>> + use<'_> {
        self.sets.by(&Index::Owner(deployment.meta.uid.clone()))
    }

    pub fn latest_set_of(&self, deployment: &MachineDeployment) -> Option<&Arc<MachineSet>> {
        self.sets_of(deployment).max_by_key(|set| set.revision())
    }

    pub fn machines_of(&self, deployment: &MachineDeployment) -> impl Iterator<Item = &Arc<Machine>> + use<'_> {
        self.sets_of(deployment).flat_map(|set| self.machines_owned_by(&set.meta.uid))
    }

    pub fn node_of(&self, machine: &Machine) -> Option<&Arc<Node>> {
        let instance = machine.status.instance.as_ref();
        let name = machine.node_name().or(instance.map(|instance| instance.node_name.as_str()));
        let named = name.and_then(|name| self.node_named(name));
        let id = machine.instance_id();
        if id.is_some() && named.is_some_and(|node| node.instance_id() == id) {
            return named;
        }
        // A kubelet can set any provider id, so a Node is not matched by id if its name belongs to another Machine.
        let is_anothers = |node: &Node| {
            self.machines_with_node_name(node.meta.name())
                .any(|other| other.instance_id() != id && !other.is_deleting_or_retired())
        };
        let by_id = id.and_then(|id| self.nodes_with_instance(id).find(|node| !is_anothers(node)));
        // Upstream's Nodes may have no AWS provider id, and its Machines have none until they are adopted.
        let is_inherited = instance.is_none_or(|instance| instance.launch.is_none());
        let is_ours = |node: &&Arc<Node>| {
            let owner = node.meta.labels.get(label::OWNED_BY);
            let has_no_rival = node.instance_id().is_none() || (id.is_none() && owner.is_some());
            has_no_rival && owner.map_or(is_inherited, |uid| *uid == machine.meta.uid)
        };
        by_id.or(named.filter(is_ours))
    }

    /// The Machines that a change of this Node may concern.
    pub fn machines_related_to(&self, node: &Node) -> impl Iterator<Item = &Arc<Machine>> + use<'_> {
        let by_id = self.machines_with_instance(node.instance_id().unwrap_or_default());
        by_id.chain(self.machines_with_node_name(node.meta.name()))
    }

    /// The instances of the workers or of the control plane, up to as many as one call to EC2 can ask about.
    pub fn some_instances(&self, of_control_plane: bool) -> Vec<String> {
        let nodes = self.nodes.all().filter(|node| node.is_control_plane() == of_control_plane);
        nodes.filter_map(|node| node.instance_id()).take(MOST_FILTER_VALUES).map(str::to_owned).collect()
    }

    /// Whether a Machine or an open launch has these credentials.
    pub fn uses_account(&self, spec: &AccountSpec) -> bool {
        self.machines.all().any(|machine| machine.spec.provider.account == *spec)
            || self.records.all().flat_map(|record| &record.launches).any(|launch| launch.account == *spec)
            || self
                .sets
                .all()
                .any(|set| super::spares::has_any(set) && set.spec.template.spec.provider.account == *spec)
    }

    /// Whether an instance may have been launched for the Machine and not yet be bound to it.
    pub fn is_in_open_launch(&self, machine: &Machine) -> bool {
        self.records.by(&Index::MachineUid(machine.meta.uid.clone())).next().is_some()
            || self.records.get(&Record::key(machine.launch_owner())).is_some_and(|record| record.unreadable.is_some())
    }
}
