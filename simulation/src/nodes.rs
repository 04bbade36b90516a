//! Kubelets, the node controller, and workloads.

use std::collections::BTreeMap;

use crate::{
    api::{
        node::{Node, Readiness},
        object::{Key, Meta},
        time::{Time, seconds},
    },
    dice::Dice,
    plan::{
        instance::{Instance, State},
        launch::record::Launch,
        machine::drain::DrainReport,
        token::Token,
    },
    world::World,
};

/// A kubelet of this version never registers.
pub const BROKEN_VERSION: &str = "1.33.9";

pub struct Kubelet {
    pub name: String,
    /// `None` if it never will.
    pub boots_at: Option<Time>,
    pub registered_at: Option<Time>,
    pub is_sick: bool,
    pub has_pods: bool,
    /// A disruption budget refuses evictions.
    pub is_guarded: bool,
}

/// By instance id, until the instance has ended.
#[derive(Default)]
pub struct Nodes(pub BTreeMap<String, Kubelet>);

impl Nodes {
    pub fn boot(&mut self, instance: &Instance, launch: &Launch, dice: &mut Dice) {
        let boots_at = instance.launched_at + seconds(6 + dice.up_to(25));
        let kubelet = Kubelet {
            name: instance.private_dns_name.clone(),
            boots_at: Some(boots_at).filter(|_| launch.request.userdata.expose() != BROKEN_VERSION),
            registered_at: None,
            is_sick: false,
            has_pods: false,
            is_guarded: false,
        };
        self.0.insert(instance.id.clone(), kubelet);
    }

    pub fn next_boot(&self, now: Time) -> Option<Time> {
        self.0.values().filter_map(|kubelet| kubelet.boots_at).filter(|time| *time > now).min()
    }

    /// One round of evictions.
    pub fn drain(&mut self, node: &Node) -> DrainReport {
        let mut report = DrainReport::default();
        let pod = Key::new("shop", "api");
        match node.instance_id().and_then(|id| self.0.get_mut(id)).filter(|kubelet| kubelet.has_pods) {
            Some(kubelet) if kubelet.is_guarded => report.refused.push((pod, "disruption budget shop/api".to_owned())),
            Some(kubelet) => {
                kubelet.has_pods = false;
                report.terminating.push(pod);
            }
            None => {}
        }
        report
    }
}

impl World {
    /// Lets each kubelet do what is due. Returns whether any Node changed.
    pub fn run_kubelets(&mut self) -> bool {
        let mut has_changed = false;
        if !self.is_api_away() {
            for id in self.nodes.0.keys().cloned().collect::<Vec<_>>() {
                has_changed |= self.register(&id) || self.report_health(&id);
            }
        }
        has_changed
    }

    fn register(&mut self, id: &str) -> bool {
        let (kubelet, life, objects) = (&self.nodes.0[id], &self.ec2.lives[id], &self.cluster.objects);
        let is_up =
            kubelet.boots_at.is_some_and(|time| time <= self.now) && life.state_at(self.now) == Some(State::Running);
        if kubelet.registered_at.is_some() || !is_up {
            return false;
        }
        // What the certificate approver demands.
        let has_token = objects.tokens.get(&Token::key(&life.token_id)).is_some_and(|token| self.now < token.expires);
        let is_expected = objects.machines_with_instance(id).any(|machine| machine.awaits_join());
        if !has_token || !is_expected || objects.node_named(&kubelet.name).is_some() {
            return false;
        }
        let node = Node {
            meta: Meta { key: Key::new("", &kubelet.name), ..Meta::default() },
            provider_id: life.instance.provider_id(),
            readiness: Readiness::Ready,
            since: self.now,
            ..Node::default()
        };
        self.log("registered", format!("{} on {id}", node.meta.name()));
        self.cluster.put(node, self.now);
        self.nodes.0.entry(id.to_owned()).and_modify(|kubelet| kubelet.registered_at = Some(self.now));
        true
    }

    fn report_health(&mut self, id: &str) -> bool {
        let (life, objects, now) = (&self.ec2.lives[id], &self.cluster.objects, self.now);
        let Some(kubelet) = self.nodes.0.get_mut(id) else { return false };
        let is_ready = !kubelet.is_sick && life.state_at(now) == Some(State::Running);
        let node = objects.nodes_with_instance(id).next().cloned();
        // The scheduler places pods once the Node has its labels, and until it is cordoned.
        let is_labelled =
            || objects.machines_with_instance(id).any(|machine| machine.has_joined() && !machine.is_leaving());
        kubelet.has_pods |= is_ready && node.as_ref().is_some_and(|node| !node.unschedulable) && is_labelled();
        if !life.is_alive(now) {
            self.nodes.0.remove(id);
        }
        let Some(node) = node.filter(|node| node.is_ready() != is_ready) else { return false };
        self.cluster.edit(&node.meta.key, now, |node: &mut Node| {
            (node.readiness, node.since) = (if is_ready { Readiness::Ready } else { Readiness::Unreachable }, now);
        });
        true
    }
}
