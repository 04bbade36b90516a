//! Which instances a restore may take, and whose they were.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    api::{
        instance_spec::AccountSpec,
        machine::Machine,
        names::{annotation, label, tag},
        node::Node,
        object::Key,
        time::Time,
    },
    plan::{instance::Instance, inventory::VISIBILITY_LAG, snapshot::Snapshot},
};

/// What EC2 has listed with one spec's credentials.
pub struct Listing {
    account: AccountSpec,
    by_id: BTreeMap<String, Instance>,
}

impl Listing {
    pub fn new(account: AccountSpec, instances: Vec<Instance>) -> Self {
        Self { account, by_id: instances.into_iter().map(|instance| (instance.id.clone(), instance)).collect() }
    }
}

pub struct Fleet {
    pub cluster_uid: String,
    pub listings: Vec<Listing>,
}

/// An instance of this cluster that has not ended and that no Machine claims.
#[derive(Clone, Copy)]
pub struct Unclaimed<'a> {
    pub instance: &'a Instance,
    pub node: Option<&'a Node>,
}

impl Unclaimed<'_> {
    pub fn is_abandoned(&self) -> bool {
        self.instance.tag(tag::ABANDONED) == Some("true")
            || self.node.is_some_and(|node| node.meta.annotation(annotation::ABANDONED) == Some("true"))
    }

    /// The Machine that its Node last belonged to.
    pub fn former_machine(&self) -> Option<Key> {
        parse_key(self.node?.meta.annotation(annotation::MACHINE)?)
    }

    /// The MachineSet or lone Machine that drover launched it for.
    pub fn launched_for(&self) -> Option<Key> {
        parse_key(self.instance.tag(tag::OWNER)?)
    }

    /// Upstream does not tag an instance with its set, but a Machine is named after that.
    pub fn former_set(&self) -> Option<Key> {
        self.launched_for().or_else(|| named_after(&self.former_machine()?))
    }
}

fn parse_key(text: &str) -> Option<Key> {
    text.split_once('/').map(|(namespace, name)| Key::new(namespace, name))
}

/// The set that a Machine is named after, or the deployment that a set is.
pub fn named_after(child: &Key) -> Option<Key> {
    child.name.rsplit_once('-').map(|(parent, _)| Key::new(&child.namespace, parent))
}

impl Fleet {
    fn listing(&self, account: &AccountSpec) -> Option<&Listing> {
        self.listings.iter().find(|listing| listing.account == *account)
    }

    /// Whether a Machine with these credentials could manage the instance.
    pub fn is_visible_to(&self, account: &AccountSpec, id: &str) -> bool {
        self.listing(account).is_some_and(|listing| listing.by_id.contains_key(id))
    }

    pub fn unclaimed<'a>(&'a self, snapshot: &'a Snapshot) -> BTreeMap<&'a str, Unclaimed<'a>> {
        let launches = snapshot.records.all().flat_map(|record| &record.launches);
        let open: BTreeSet<_> = launches.map(|launch| launch.client_token.as_str()).collect();
        let machine_uids: BTreeSet<_> = snapshot.machines.all().map(|machine| machine.meta.uid.as_str()).collect();
        // Upstream's Nodes may have no AWS provider id.
        let unidentified = snapshot.nodes.all().filter(|node| node.instance_id().is_none());
        let by_machine_uid: BTreeMap<_, _> =
            unidentified.filter_map(|node| Some((node.meta.labels.get(label::OWNED_BY)?.as_str(), node))).collect();

        let instances = self.listings.iter().flat_map(|listing| listing.by_id.values());
        let take = |instance: &'a Instance| {
            let machine_uid = instance.tag(tag::MACHINE_UID).unwrap_or_default();
            let node = snapshot.nodes_with_instance(&instance.id).next().or(by_machine_uid.get(machine_uid).copied());
            // A cluster that was rebuilt from a backup has a new UID, and only a Ready Node shows that it is the same one.
            let is_ours = match instance.cluster_uid() {
                Some(uid) => uid == self.cluster_uid || node.is_some_and(|node| node.is_ready()),
                None => node.is_some(),
            };
            let is_claimed = snapshot.machines_with_instance(&instance.id).next().is_some()
                || machine_uids.contains(machine_uid)
                || open.contains(instance.client_token.as_str());
            let unclaimed = Unclaimed { instance, node: node.map(|node| &**node) };
            (is_ours && !is_claimed && !instance.state.is_ending()).then_some((instance.id.as_str(), unclaimed))
        };
        instances.filter_map(take).collect()
    }

    /// Whether the Machine's instance has certainly ended. EC2 forgets an instance after an hour, but an answer without it
    /// counts only if it shows, by other instances of this cluster, that the credentials are for the right account.
    pub fn has_ended(&self, machine: &Machine, now: Time) -> bool {
        let Some((id, listing)) = machine.instance_id().zip(self.listing(&machine.spec.provider.account)) else {
            return false;
        };
        let is_right_account = || listing.by_id.values().any(|it| it.cluster_uid() == Some(&self.cluster_uid));
        match listing.by_id.get(id) {
            Some(instance) => instance.state.is_ending(),
            None => now >= machine.started_at() + VISIBILITY_LAG && is_right_account(),
        }
    }
}
