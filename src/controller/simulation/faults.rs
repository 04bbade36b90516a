//! What goes wrong, and the random choice of it.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use serde_json::{Value, json};
use tokio::time::Instant;

use super::{
    admin::PoolConfig,
    api_server::{Backup, Request, Resource, Verb},
    ec2::{ZONES, notices::OPEN_EVENT},
    kubelets::{self, POD_NAMESPACE},
    object::KubeObject,
    world::World,
};
use crate::{
    api::{object::Key, time::seconds},
    plan::instance::State,
};

pub const LONGEST_STALL: u64 = 45;
pub const SICK_POOL: &str = "sick";

/// The requests that a policy may refuse. The pool's own status stays writable, or it could not report that.
pub const REFUSABLE: [(Verb, Resource); 14] = [
    (Verb::Delete, Resource::Secret),
    (Verb::Create, Resource::Secret),
    (Verb::Create, Resource::Machine),
    (Verb::Patch, Resource::Machine),
    (Verb::Delete, Resource::Machine),
    (Verb::Create, Resource::MachineSet),
    (Verb::Patch, Resource::MachineSet),
    (Verb::Patch, Resource::Node),
    (Verb::Delete, Resource::Node),
    (Verb::Patch, Resource::Csr),
    (Verb::Create, Resource::Pod),
    (Verb::List, Resource::Pod),
    (Verb::List, Resource::Service),
    (Verb::Get, Resource::Crd),
];

/// A fault that ends by itself.
pub struct Temporary<T>(Option<(T, Instant)>);

impl<T> Default for Temporary<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T> Temporary<T> {
    pub fn new(fault: T, length: Duration) -> Self {
        Self(Some((fault, Instant::now() + length)))
    }

    pub fn get(&self) -> Option<&T> {
        self.0.as_ref().filter(|(_, end)| Instant::now() < *end).map(|(fault, _)| fault)
    }

    pub fn remaining(&self) -> Duration {
        self.0.as_ref().map_or(Duration::ZERO, |(_, end)| end.duration_since(Instant::now()))
    }

    pub fn is_active(&self) -> bool {
        self.get().is_some()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outage {
    ApiServer,
    Etcd,
}

#[derive(Clone, Copy, Debug)]
pub enum Ec2Outage {
    Throttling,
    Unauthorized,
    InternalError,
    Unreachable,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hang {
    Evictions,
    MachineCreations,
    ConsoleReads,
    Terminations,
}

/// A validating webhook or an RBAC rule that refuses one kind of drover's requests.
#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub refuses: (Verb, Resource),
    pub code: u16,
}

/// The default is that nothing is wrong.
#[derive(Default)]
pub struct Faults {
    /// Whether new faults and edits arise by chance.
    pub are_random: bool,
    /// Of a hundred requests, how many fail on the way there, and how many on the way back.
    pub loss_percent: usize,

    pub api_outage: Temporary<Outage>,
    pub policy: Temporary<Policy>,
    /// A webhook adds a label to each new MachineSet and Machine.
    pub labels_objects: bool,
    /// A webhook adds a label to the template of each new MachineSet.
    pub alters_templates: bool,
    /// The scheduler binds this pod to the next Node that is cordoned, just before the cordon.
    pub late_pod: Option<Value>,
    pub backup: Option<(Backup, PoolConfig)>,
    /// Every request takes two seconds.
    pub is_slow: bool,
    /// These calls get no answer if they are about the pool [`SICK_POOL`].
    pub hangs: Option<Hang>,

    pub ec2_outage: Temporary<Ec2Outage>,
    pub sts_outage: Temporary<()>,
    /// IAM does not allow this one of the calls that ask for notices.
    pub denied_action: Option<&'static str>,
    /// The longest that a read of EC2 may be behind.
    pub read_lag: Duration,
    /// The zones that have only so many instances left.
    pub capacity: BTreeMap<&'static str, usize>,
    /// EC2 refuses every launch in the zone, or of the instance type or capacity type, with this name.
    pub refused_offering: Temporary<String>,
    /// EC2 refuses a whole launch that would bring the account above this many instances.
    pub quota: Temporary<usize>,
    /// EC2 fails every call that might concern an instance in this zone.
    pub silent_zone: Temporary<&'static str>,
    /// No kubelet in this zone reaches the API server.
    pub unreachable_zone: Temporary<&'static str>,
    pub protected_instances: BTreeSet<String>,
    /// Listings by tag fail, while look-ups by id work.
    pub fails_listings: bool,
    pub refuses_starts: bool,
    /// A reply has status 200 and lacks some or all of its instances.
    pub cuts_next_launch_reply: bool,
    pub cut_descriptions: Temporary<()>,
    /// The next listing panics, as a bug in the controller would.
    pub panics_next_listing: bool,
}

impl Faults {
    pub fn is_api_usable(&self) -> bool {
        !self.api_outage.is_active()
    }
}

impl World {
    /// Runs before each of the controller's writes, so that edits and faults can fall between any two of them.
    pub fn maybe_interfere(&mut self, process: usize, request: &Request) {
        if !self.faults.are_random {
            return;
        }
        let follows_spec_patch =
            request.subresource == "status" && self.audit.last_spec_patch == Some(request.key.clone());
        if follows_spec_patch {
            self.maybe_crash(process, "crash between the spec and the status", 3);
        }
        match self.rng.below(200) {
            0 => self.admin_acts(),
            1 => self.disturb(),
            2..10 => self.tick(),
            _ => {}
        }
    }

    pub fn maybe_crash(&mut self, process: usize, what: &'static str, percent: usize) {
        if self.faults.are_random && self.rng.percent(percent) {
            self.processes[process].crash();
            self.log(what, process);
        }
    }

    /// Starts one random fault of the cluster, of EC2 or of an instance.
    pub fn disturb(&mut self) {
        let length = self.rng.seconds(1, 200);
        match self.rng.below(27) {
            0 => {
                self.faults.read_lag = seconds(self.rng.one_of(&[0, 20, 300]));
                self.log("EC2 reads lag", self.faults.read_lag.as_secs());
            }
            1 => {
                use Ec2Outage::*;
                let outage = self.rng.one_of(&[Throttling, Unauthorized, InternalError, Unreachable]);
                self.faults.ec2_outage = Temporary::new(outage, length);
                self.log("EC2 fails", format_args!("with {outage:?} for {length:?}"));
            }
            2 | 3 => {
                let zone = self.rng.one_of(&ZONES);
                if self.faults.capacity.remove(zone).is_none() {
                    self.faults.capacity.insert(zone, self.rng.below(3));
                }
                self.log("capacity changes", format!("{:?}", self.faults.capacity));
            }
            4 => {
                self.faults.loss_percent = self.rng.one_of(&[0, 2, 10]);
                self.log("messages are lost", format!("{}%", self.faults.loss_percent));
            }
            5 => self.cut_ec2_replies(),
            6 => {
                let name = self.rng.one_of(&[ZONES[0], ZONES[1], ZONES[2], "t3.large", "spot"]);
                self.faults.refused_offering = Temporary::new(name.to_owned(), length);
                self.log("EC2 refuses launches", format_args!("of {name} for {length:?}"));
            }
            7 => {
                let quota = self.rng.below(8);
                self.faults.quota = Temporary::new(quota, length);
                self.log("quota is lowered", format_args!("to {quota} for {length:?}"));
            }
            8 => {
                let zone = self.rng.one_of(&ZONES);
                self.faults.silent_zone = Temporary::new(zone, length);
                self.log("EC2 loses a zone", format_args!("{zone} for {length:?}"));
                if self.rng.percent(50) {
                    self.faults.unreachable_zone = Temporary::new(zone, 3 * length);
                    self.log("zone outage", zone);
                }
            }
            9..16 if self.faults.is_api_usable() => self.disturb_cluster(length),
            _ => {
                if let Some(id) = self.rng.pick(self.kubelets.keys()).cloned() {
                    self.disturb_instance(&id);
                }
            }
        }
    }

    /// This happens once in a schedule, since no controller can see through the same wrong answer given every time.
    pub fn cut_ec2_replies(&mut self) {
        if !self.counts.contains_key("malformed EC2 replies") {
            self.log("malformed EC2 replies", "");
            self.faults.cuts_next_launch_reply = true;
            self.faults.cut_descriptions = Temporary::new((), seconds(40));
        }
    }

    fn disturb_cluster(&mut self, length: Duration) {
        match self.rng.below(12) {
            0 | 1 => self.start_outage(Outage::ApiServer, length),
            2 => self.start_outage(Outage::Etcd, length),
            3 | 4 => self.restart_api_server(),
            5..8 => {
                let policy = Policy { refuses: self.rng.one_of(&REFUSABLE), code: self.rng.one_of(&[403, 422]) };
                self.faults.policy = Temporary::new(policy, length);
                self.log("policy added", format_args!("{policy:?} for {length:?}"));
            }
            8 => self.delete_keys(),
            9 => {
                self.ec2.revoked_keys.insert(self.current_key());
                self.log("keys rotated", "");
                self.apply_keys();
            }
            _ => match self.faults.backup.take() {
                Some(backup) => self.restore_etcd(backup),
                None => self.back_up_etcd(),
            },
        }
    }

    pub fn start_outage(&mut self, outage: Outage, length: Duration) {
        self.log(if outage == Outage::Etcd { "etcd down" } else { "API server down" }, format_args!("for {length:?}"));
        self.faults.api_outage = Temporary::new(outage, length);
        self.audit.note_outage(length);
        if outage == Outage::ApiServer {
            self.restart_api_server();
        }
    }

    fn restart_api_server(&mut self) {
        self.log("watches closed", "");
        self.api.restart();
        self.processes.iter_mut().for_each(|process| process.watched_versions.clear());
    }

    pub fn back_up_etcd(&mut self) {
        self.log("etcd backed up", "");
        self.faults.backup = Some((self.api.backup(), self.pool.clone()));
    }

    /// The admin applies the latest manifests again as soon as the API server is back.
    pub fn restore_etcd(&mut self, (backup, pool): (Backup, PoolConfig)) {
        let downtime = self.rng.seconds(30, 60);
        self.start_outage(Outage::ApiServer, downtime);
        self.log("etcd restored", "");
        self.note_outside_changes();
        self.api.restore(backup);
        self.audit.applied.push((Instant::now(), pool));
        self.note_restore(downtime);
        self.apply_keys();
        self.apply_pool();
    }

    fn disturb_instance(&mut self, id: &str) {
        let (instance, kubelet) = (self.ec2.instances.get_mut(id).unwrap(), self.kubelets.get_mut(id).unwrap());
        let what = match self.rng.below(10) {
            8 if instance.described.is_spot && instance.state() == State::Running => {
                self.warn_spot_instance(id);
                "spot warning"
            }
            8 | 9 => {
                self.schedule_maintenance(id);
                "maintenance scheduled"
            }
            0 | 1 if instance.described.is_spot => {
                instance.enter(State::Stopped);
                "spot instance stopped"
            }
            0 | 1 => {
                instance.enter(State::ShuttingDown);
                "instance killed"
            }
            2 | 3 => {
                kubelet.is_unreachable = !kubelet.is_unreachable;
                "kubelet's health flips"
            }
            4 => {
                self.faults.protected_instances.insert(id.to_owned());
                "instance protected"
            }
            _ if !self.faults.is_api_usable() => return,
            5 => {
                self.toggle_budget(id);
                "budget flips"
            }
            6 => {
                self.misuse_token(id);
                "token misused"
            }
            _ => {
                self.set_volumes(id, json!([{"name": "data"}]));
                "volume attached"
            }
        };
        self.log(what, id);
    }

    pub fn schedule_maintenance(&mut self, instance: &str) {
        self.ec2.notices.events.insert(instance.to_owned(), OPEN_EVENT.to_owned());
        // A lone set has no rollout, and so no bounds.
        let uid = &self.ec2.instances[instance].machine_uid;
        if !self.pool_machines().any(|machine| machine.uid() == uid) {
            self.exempt_machine_of(instance);
        }
    }

    pub fn toggle_budget(&mut self, instance: &str) {
        let key = Key::new(POD_NAMESPACE, instance);
        if self.api.delete(Resource::DisruptionBudget, &key, &Value::Null).is_err() {
            let spec = json!({"maxUnavailable": 0, "selector": {"matchLabels": {"app": instance}}});
            self.apply(Resource::DisruptionBudget, json!({"metadata": key, "spec": spec}));
        }
    }

    /// Somebody who has read an instance's userdata asks for a certificate in the name of any node.
    pub fn misuse_token(&mut self, instance: &str) {
        let token_id = self.kubelets[instance].token_id.clone();
        let prefers_own_launch = self.rng.percent(60);
        let victims = self.kubelets.iter().filter(|(_, it)| (it.token_id == token_id) == prefers_own_launch);
        let victim = self.rng.pick(victims).map(|(id, kubelet)| (id.clone(), kubelet.node_name.clone()));
        let (victim, node) = victim.unwrap_or_else(|| ("i-999".to_owned(), "control-plane".to_owned()));
        let user = format!("system:bootstrap:{token_id}");
        let mut request = kubelets::csr(&format!("{instance}.as.{node}"), &user, &node, None);
        request["metadata"]["annotations"] = match self.rng.below(3) {
            // They are on a sibling of the victim, and sign as that.
            0 if victim != instance => kubelets::proof_for(&request, instance),
            // They copy the proof from another request of the victim's.
            1 => kubelets::proof_for(&kubelets::csr("", &user, "another-key", None), &victim),
            _ => json!({}),
        };
        if self.is_token_valid(&token_id) {
            _ = self.api.create(Resource::Csr, request);
        }
    }

    pub fn set_volumes(&mut self, instance: &str, volumes: Value) {
        if let Some(key) = self.node_of(instance).map(|node| node.key()) {
            self.api.patch(Resource::Node, &key, "status", &json!({"status": {"volumesAttached": volumes}})).unwrap();
        }
    }

    pub fn end_faults(&mut self) {
        self.log("faults end", "");
        self.faults = Faults::default();
        self.ec2.notices.impaired.clear();
        self.apply_keys();
        for process in &mut self.processes {
            process.partition = Temporary::default();
        }
        for id in self.kubelets.keys().cloned().collect::<Vec<_>>() {
            self.kubelets.get_mut(&id).unwrap().is_unreachable = false;
            self.set_volumes(&id, Value::Null);
            _ = self.api.delete(Resource::DisruptionBudget, &Key::new(POD_NAMESPACE, id), &Value::Null);
        }
    }
}
