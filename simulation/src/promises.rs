//! The design's promises, checked against the truth at every effect. The arithmetic here is not the planner's.
//!
//! A controller cannot act on what it has not heard. So a bound is judged against every spec since the one in
//! the deciding cache, and a node that has died unseen still counts as available. What the same process did
//! itself is no excuse, however stale its watches are.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use crate::{
    admin::{Admin, pool_key},
    api::{
        deployment::MachineDeployment,
        machine::Machine,
        names::annotation,
        node::Node,
        reason::Reason,
        status::condition,
        time::{Time, minutes, seconds},
    },
    plan::{
        instance::State,
        launch::record::Claim,
        snapshot::Snapshot,
        store::Index,
        token::Token,
        write::{Change, Write},
    },
    process::JOIN_TIMEOUT,
    world::World,
};

/// What a pool's planner could see.
#[derive(Default)]
pub struct Belief {
    /// An index into [`Ledger::wishes`].
    wish: usize,
    /// Machine UIDs.
    available: BTreeSet<String>,
    /// Machines of another template remained, or ones that a rollout was removing.
    is_mid_rollout: bool,
}

fn is_in_pool(machine: &Machine) -> bool {
    machine.meta.labels.contains_key("pool")
}

fn is_available(objects: &Snapshot, machine: &Machine, min_ready: u64, now: Time) -> bool {
    let mut nodes = objects.nodes_with_instance(machine.instance_id().unwrap_or_default());
    is_in_pool(machine)
        && !machine.is_leaving()
        && nodes.any(|node| node.is_ready() && now >= node.since + seconds(min_ready))
}

impl Belief {
    pub fn of(cache: &Snapshot, now: Time) -> Self {
        let Some(pool) = cache.deployments.get(&pool_key()) else { return Self::default() };
        let available = cache.machines.all().filter(|it| is_available(cache, it, pool.spec.min_ready().as_secs(), now));
        let in_pool = || cache.machines.all().filter(|it| is_in_pool(it) && !it.is_released());
        let is_rolled = |machine: &Arc<Machine>| machine.status.pool.retired == Some(Reason::Rollout);
        let is_old = |it: &Arc<Machine>| {
            !it.is_leaving()
                && it.has_joined()
                && it.status.conditions.holds(condition::READY)
                && it.meta.annotation(annotation::REPLACE).is_none()
                && it.meta.annotation(annotation::INTERRUPTED).is_none()
                && !it.spec.launches_like(&pool.spec.template.spec)
        };
        Self {
            is_mid_rollout: !pool.paused && in_pool().any(|it| is_rolled(it) || is_old(it)),
            wish: pool.meta.generation as usize - 1,
            available: available.map(|it| it.meta.uid.clone()).collect(),
        }
    }
}

struct Origin {
    wish: usize,
    /// Two leaders were acting, and each may have filled the same gap.
    is_contested: bool,
    is_mid_rollout: bool,
    was_scaled_down: bool,
}

#[derive(Default)]
pub struct Ledger {
    /// Every spec that the admin has applied.
    pub wishes: Vec<Admin>,
    /// Until when a second leader has acted, or its writes may still be unseen.
    pub contested_until: Time,
    pub writes: u64,
    /// Of the pool's Machines, by name.
    origins: BTreeMap<String, Origin>,
    /// Machine UIDs, with the process that removed each.
    removed_by: BTreeMap<String, usize>,
    /// The UIDs of Machines that are dead, doomed or deleted by hand.
    excused: BTreeSet<String>,
    /// Machine names by UID, for every Machine that has had an instance.
    launched_for: BTreeMap<String, String>,
}

impl Ledger {
    pub fn excuse(&mut self, machine: &Machine) {
        self.excused.insert(machine.meta.uid.clone());
    }
}

impl Admin {
    fn resolve(&self, amount: &str, round_up: bool) -> usize {
        match amount.strip_suffix('%').map(|percent| percent.parse::<usize>().expect("a percentage") * self.replicas) {
            Some(hundredths) => (hundredths + if round_up { 99 } else { 0 }) / 100,
            None => amount.parse().expect("a count"),
        }
    }

    fn ceiling(&self) -> usize {
        self.replicas + self.resolve(self.strategy.0, true)
    }

    fn floor(&self) -> usize {
        let least = usize::from(self.ceiling() == self.replicas);
        self.replicas.saturating_sub(self.resolve(self.strategy.1, false).max(least))
    }
}

impl World {
    pub fn check_launch(&mut self, claims: &[Claim]) {
        for claim in claims {
            let is_first = self.ledger.launched_for.insert(claim.uid.clone(), claim.key.name.clone()).is_none();
            self.require(is_first, || format!("one instance per Machine: {} got a second", claim.key.name));
        }
        let ledger = &self.ledger;
        let Some(wish) = claims.iter().filter_map(|claim| Some(ledger.origins.get(&claim.key.name)?.wish)).min() else {
            return;
        };
        let alive = self
            .ec2
            .lives
            .values()
            .filter(|life| life.is_alive(self.now) && !ledger.excused.contains(&life.machine_uid));
        let origins = alive.filter_map(|life| ledger.origins.get(&ledger.launched_for[&life.machine_uid]));
        // A plain scale-up does not wait for the drains of an earlier scale-down.
        let is_rollout =
            claims.iter().all(|claim| ledger.origins.get(&claim.key.name).is_some_and(|it| it.is_mid_rollout));
        let count = origins.filter(|origin| !origin.is_contested && (is_rollout || !origin.was_scaled_down)).count();
        let ceiling = ledger.wishes[wish..].iter().map(Admin::ceiling).max().unwrap_or(0);
        self.require(count <= ceiling, || format!("bounds hold: {count} instances, and at most {ceiling} are allowed"));
    }

    pub fn check_termination(&mut self, id: &str) {
        let objects = &self.cluster.objects;
        let life = &self.ec2.lives[id];
        let is_wanted = objects.machines.all().any(|it| it.meta.uid == life.machine_uid && it.meta.deleted.is_none());
        let is_running = life.state_at(self.now) == Some(State::Running);
        let has_pods = is_running && self.nodes.0.get(id).is_some_and(|kubelet| kubelet.has_pods);
        self.require(!is_wanted, || format!("no surprises: {id} was terminated while its Machine wanted it"));
        self.require(!has_pods, || format!("a drain comes first: {id} was terminated with pods on it"));
    }

    /// Called just before a write that the API server admits.
    pub fn check_write(&mut self, process: usize, write: &Write, belief: &Belief) {
        self.ledger.writes += 1;
        self.log("write", format!("by {process}: {}", describe(write)));
        match write {
            Write::Machine(change) => self.check_machine(process, change, belief),
            Write::Node(Change::Delete(node)) => self.check_node_deletion(node),
            Write::Token(Change::Delete(token)) => self.check_token_deletion(token),
            Write::Deployment(Change::Update { before, after }) => {
                let rest =
                    MachineDeployment { meta: before.meta.clone(), status: before.status.clone(), ..(**after).clone() };
                self.require(rest == **before, || {
                    "no surprises: the controller changed the deployment's spec".to_owned()
                });
            }
            _ => {}
        }
    }

    fn check_machine(&mut self, process: usize, change: &Change<Machine>, belief: &Belief) {
        let machine = change.subject();
        let is_contested = self.now <= self.ledger.contested_until;
        match change {
            Change::Create(_) if is_in_pool(machine) => {
                self.ledger.origins.insert(
                    machine.meta.name().to_owned(),
                    Origin {
                        wish: belief.wish,
                        is_contested,
                        is_mid_rollout: belief.is_mid_rollout,
                        was_scaled_down: false,
                    },
                );
            }
            Change::Update { before, after } if after.has_failed() && !before.has_failed() => self.check_failure(after),
            Change::Update { before, after } if after.is_leaving() && !before.is_leaving() => {
                self.check_removal(process, after, belief)
            }
            Change::Update { after, .. } if after.meta.annotation(annotation::REPLACE).is_some() => {
                let is_known = self.ledger.excused.contains(&after.meta.uid);
                self.require(is_known || self.admin.repairs, || {
                    "no surprises: a repair that nobody turned on".to_owned()
                });
                self.ledger.excuse(after);
            }
            Change::Delete(_) | Change::DeleteIfUnchanged(_) if !machine.is_leaving() => {
                let is_excused = self.ledger.excused.contains(&machine.meta.uid);
                self.require(is_excused, || format!("no surprises: {} was deleted for no cause", machine.meta.name()));
                if !machine.has_failed() && machine.meta.annotation(annotation::INTERRUPTED).is_none() {
                    self.check_removal(process, machine, belief);
                }
                self.ledger.removed_by.insert(machine.meta.uid.clone(), process);
            }
            _ => {}
        }
    }

    fn check_failure(&mut self, machine: &Machine) {
        self.ledger.excuse(machine);
        let id = machine.instance_id().unwrap_or_default();
        let life = self.ec2.lives.get(id);
        let is_dead =
            life.is_some_and(|life| !matches!(life.state_at(self.now), Some(State::Pending | State::Running)));
        // A Node that has only just registered may not have reached the cache.
        let registered_at = self.nodes.0.get(id).and_then(|kubelet| kubelet.registered_at);
        let has_joined = registered_at.is_some_and(|time| self.now > time.max(self.api_away_until) + minutes(2));
        let is_overdue = life.is_some_and(|life| self.now >= life.instance.launched_at + JOIN_TIMEOUT) && !has_joined;
        self.require(is_dead || is_overdue, || {
            format!("doubt destroys nothing: {} failed while {id} was well", machine.meta.name())
        });
    }

    fn check_removal(&mut self, process: usize, machine: &Machine, belief: &Belief) {
        if !is_in_pool(machine) {
            return;
        }
        let (name, ledger, objects) = (machine.meta.name(), &self.ledger, &self.cluster.objects);
        let wishes = &ledger.wishes[belief.wish..];
        let why = machine.status.pool.retired.as_ref().map(Reason::as_str);
        let version = machine.spec.kubelet.as_ref().map(ToString::to_string).unwrap_or_default();
        let differs = |wish: &Admin| {
            wish.version != version
                || (!wish.in_place && machine.spec.labels.get("tier") != Some(&wish.tier.to_string()))
        };
        let is_asked_for =
            why != Some("Rollout") || wishes.iter().any(|wish| !wish.paused && (wish.renews || differs(wish)));

        let is_contested = self.now <= ledger.contested_until;
        let unseen = belief
            .available
            .iter()
            .filter(|uid| ledger.removed_by.get(*uid).is_none_or(|by| *by != process && is_contested));
        let actual = objects
            .machines
            .all()
            .filter(|it| is_available(objects, it, self.admin.min_ready, self.now))
            .map(|it| &it.meta.uid);
        let left = unseen.chain(actual).filter(|uid| **uid != machine.meta.uid).collect::<BTreeSet<_>>().len();
        let floor = wishes.iter().map(Admin::floor).min().unwrap_or(0);
        let is_demanded = why == Some("ScaleDown") && machine.meta.annotation(annotation::DELETE_MACHINE).is_some();
        let holds = left >= floor || is_demanded || !belief.available.contains(&machine.meta.uid);

        self.ledger
            .origins
            .entry(name.to_owned())
            .and_modify(|origin| origin.was_scaled_down = why == Some("ScaleDown"));
        self.require(is_asked_for, || format!("no surprises: {name} was rolled though its template is current"));
        self.require(holds, || format!("bounds hold: removing {name} leaves {left} available, and {floor} are needed"));
        self.ledger.removed_by.insert(machine.meta.uid.clone(), process);
    }

    fn check_node_deletion(&mut self, node: &Node) {
        let is_alive = node.instance_id().is_some_and(|id| self.ec2.lives[id].is_alive(self.now));
        self.require(!is_alive, || {
            format!("doubt destroys nothing: Node {} was deleted while its instance lived", node.meta.name())
        });
    }

    fn check_token_deletion(&mut self, token: &Token) {
        let is_needed =
            self.cluster.objects.machines.by(&Index::Token(token.id().to_owned())).any(|it| it.awaits_join());
        // Another leader may be binding its instances at this moment. They then time out and are replaced.
        let is_contested = self.now <= self.ledger.contested_until;
        self.require(!is_needed || is_contested, || {
            format!("a token lives until its instances have joined: {} did not", token.id())
        });
    }

    /// What is still amiss, once the faults have ended.
    pub fn unsettled(&self) -> Option<String> {
        let objects = &self.cluster.objects;
        let is_up = |machine: &&Arc<Machine>| {
            let is_running =
                machine.instance_id().is_some_and(|id| self.ec2.lives[id].state_at(self.now) == Some(State::Running));
            is_running && !machine.is_leaving() && machine.status.conditions.holds(condition::READY)
        };
        if let Some(machine) = objects.machines.all().find(|machine| !is_up(machine)) {
            return Some(format!("Machine {} is not up: {:?}", machine.meta.name(), machine.status));
        }
        let (machines, instances) =
            (objects.machines.all().count(), self.ec2.lives.values().filter(|it| it.is_alive(self.now)).count());
        let (nodes, secrets) =
            (objects.nodes.all().count(), objects.tokens.all().count() + objects.records.all().count());
        if (instances, nodes, secrets) != (machines, machines, 0) || !self.ec2.late_requests.is_empty() {
            return Some(format!(
                "nothing leaks: {machines} Machines have {instances} instances, {nodes} Nodes and {secrets} Secrets"
            ));
        }
        let wanted = if self.admin.is_deleted { 0 } else { self.admin.replicas };
        let is_current = |machine: &&Arc<Machine>| {
            let has_label = |node: &Arc<Node>| {
                node.meta.labels.get("tier") == Some(&self.admin.tier.to_string()) && node.taints.is_empty()
            };
            machine.spec.kubelet == self.admin.version.parse().ok() && objects.node_of(machine).is_some_and(has_label)
        };
        let in_pool = || objects.machines.all().filter(|machine| is_in_pool(machine));
        let progress = objects.deployments.get(&pool_key()).map(|it| it.status.conditions.get(condition::PROGRESSING));
        let says_so = progress.is_none_or(|progress| progress.is_some_and(|it| it.reason == Reason::Complete));
        let is_lone_set_full = objects
            .sets
            .all()
            .filter(|set| set.deployment_key().is_none())
            .all(|set| set.status.available_replicas == 2);
        let counts = (in_pool().count(), in_pool().filter(is_current).count());
        let is_settled = counts == (wanted, wanted)
            && says_so
            && is_lone_set_full
            && objects.sets.all().filter(|it| it.deployment_key().is_some()).count() <= 2;
        (!is_settled)
            .then(|| format!("{wanted} Machines are wanted; (all, current) are {counts:?}; the pool says {progress:?}"))
    }
}

fn describe(write: &Write) -> String {
    fn verb<K: crate::cluster::Modelled>(change: &Change<K>) -> String {
        let verb = match change {
            Change::Create(_) => "create",
            Change::Update { .. } => "update",
            Change::Delete(_) | Change::DeleteIfUnchanged(_) => "delete",
        };
        format!("{verb} {} {}", K::KIND.name, change.subject().meta().name())
    }
    match write {
        Write::Deployment(change) => {
            let progress = change.subject().status.conditions.get(condition::PROGRESSING);
            format!("{}: {}", verb(change), progress.map_or("", |it| &it.message))
        }
        Write::Set(change) => format!("{}: replicas {:?}", verb(change), change.subject().spec.replicas),
        Write::Machine(change) => {
            let (machine, status) = (change.subject(), &change.subject().status);
            let waiting = crate::plan::machine::waiting_for(machine).unwrap_or_default().reason;
            let retired = status.pool.retired.as_ref().map(Reason::as_str).unwrap_or_default();
            format!("{}: {} {} {waiting} {retired}", verb(change), status.phase, machine.instance_id().unwrap_or("-"))
        }
        Write::Node(change) => verb(change),
        Write::Record(change) => {
            let launches: Vec<_> =
                change.subject().launches.iter().map(|it| format!("{} (send {})", it.client_token, it.sends)).collect();
            format!("{}: {}", verb(change), launches.join(", "))
        }
        Write::Token(change) => verb(change),
    }
}
