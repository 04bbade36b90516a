//! cluster-autoscaler 1.34 with its Cluster API provider. It knows nothing of rollouts, and takes every Machine for one
//! of the pool's `replicas`.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use serde_json::Value;

use super::{api_server::Resource, object::KubeObject, world::World};
use crate::{
    api::{
        names::annotation,
        object::Key,
        time::{Time, minutes, seconds},
    },
    process::now,
};

const SCAN_INTERVAL: Duration = seconds(10);
/// As in the defaults of both, this is shorter than drover's join timeout.
const MAX_NODE_PROVISION_TIME: Duration = minutes(4);
const SCALE_DOWN_UNNEEDED_TIME: Duration = minutes(1);

pub struct Autoscaler {
    /// How many nodes the pods fill.
    pub busy_nodes: usize,
    next_scan: Time,
    /// By Machine UID.
    unneeded_since: BTreeMap<String, Time>,
    /// The Machines of a removal that have yet to be marked.
    to_remove: VecDeque<Key>,
    /// It is counted down from the start of the removal, whatever `replicas` has become since.
    size: usize,
    /// A Machine has been marked, and `replicas` has not been lowered for it yet.
    must_lower: bool,
}

impl Autoscaler {
    pub fn new(busy_nodes: usize) -> Self {
        Self {
            busy_nodes,
            next_scan: now(),
            unneeded_since: BTreeMap::new(),
            to_remove: VecDeque::new(),
            size: 0,
            must_lower: false,
        }
    }
}

impl World {
    pub fn run_autoscaler(&mut self) {
        let Some(mut autoscaler) = self.autoscaler.take() else { return };
        if autoscaler.to_remove.is_empty() && !autoscaler.must_lower && now() >= autoscaler.next_scan {
            autoscaler.next_scan = now() + SCAN_INTERVAL;
            self.scan(&mut autoscaler);
        }
        // Several requests may be made before the controller hears of the first.
        for _ in 0..=self.rng.below(4) {
            self.make_next_request(&mut autoscaler);
        }
        self.check_busy_nodes(autoscaler.busy_nodes);
        self.autoscaler = Some(autoscaler);
    }

    fn make_next_request(&mut self, autoscaler: &mut Autoscaler) {
        if std::mem::take(&mut autoscaler.must_lower) {
            autoscaler.size -= 1;
            return self.edit_pool(|pool| pool.replicas = autoscaler.size);
        }
        let machine = autoscaler.to_remove.pop_front().and_then(|key| self.api.get(Resource::Machine, &key).cloned());
        if let Some(machine) = machine.filter(|machine| !machine.is_deleting()) {
            self.log("autoscaler marks", machine.name());
            self.annotate(&machine, annotation::DELETE_MACHINE, Some("now"));
            autoscaler.must_lower = true;
        }
    }

    fn scan(&mut self, autoscaler: &mut Autoscaler) {
        let is_not_coming = |machine: &&Arc<Value>| {
            let is_overdue = machine.time("/metadata/creationTimestamp").unwrap() + MAX_NODE_PROVISION_TIME <= now();
            !machine.has_joined() && (is_overdue || !machine.text("/status/failureMessage").is_empty())
        };
        let mut unwanted: Vec<_> = self.pool_machines().filter(is_not_coming).cloned().collect();
        if unwanted.is_empty() {
            unwanted = self.long_unneeded(autoscaler);
        }
        unwanted.retain(|machine| !machine.is_deleting());
        // The pool's minimum is zero, and a removal that would go below it is refused whole.
        if unwanted.len() <= self.pool.replicas {
            (autoscaler.to_remove, autoscaler.size) =
                (unwanted.iter().map(|it| it.key()).collect(), self.pool.replicas);
        }
    }

    /// The pods are on the oldest nodes, so the newest are the empty ones.
    fn long_unneeded(&self, autoscaler: &mut Autoscaler) -> Vec<Arc<Value>> {
        let node_of = |machine: &Value| self.node_of(machine.instance_id()?).filter(|node| node.is_ready());
        let mut running: Vec<_> = self.pool_machines().filter(|machine| node_of(machine).is_some()).collect();
        running.sort_by_key(|machine| machine.time("/metadata/creationTimestamp"));
        let may_go = |machine: &&Arc<Value>| {
            node_of(machine).is_some_and(|node| node.annotation(annotation::SCALE_DOWN_DISABLED) != Some("true"))
        };
        let unneeded: Vec<_> = running.into_iter().skip(autoscaler.busy_nodes).filter(may_go).cloned().collect();
        let since = |machine: &Value| autoscaler.unneeded_since.get(machine.uid()).copied().unwrap_or_else(now);
        autoscaler.unneeded_since = unneeded.iter().map(|it| (it.uid().to_owned(), since(it))).collect();
        let is_due = |it: &Arc<Value>| autoscaler.unneeded_since[it.uid()] + SCALE_DOWN_UNNEEDED_TIME <= now();
        unneeded.into_iter().filter(is_due).collect()
    }
}
