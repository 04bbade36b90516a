//! Which tasks to wake when an object changes. They are found through indexes, not by scanning the cache.

use std::sync::Arc;

use super::{
    certificates::CertificateRequest,
    launch::record::{Launch, Record},
    snapshot::{Cached, Snapshot},
    spares,
    store::{Changed, Index},
    token::Token,
};
use crate::api::{
    deployment::MachineDeployment,
    machine::Machine,
    machine_set::MachineSet,
    node::Node,
    object::{Key, Meta, Object},
    policy::Policy,
};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Task {
    Deployment(Key),
    LoneSet(Key),
    /// A deployment's annotations for the autoscaler.
    Capacity(Key),
    Machine(Key),
    /// The launches of a set or of a lone Machine, by its UID.
    Launcher(String),
    /// The spares of a set.
    Spares(Key),
    Token(Key),
    /// Any certificate request but one for serving.
    Csr(Key),
    ServingCsr(Key),
}

pub trait Wakes: Cached {
    fn tasks_to_wake(snapshot: &Snapshot, changed: &Changed<Self>) -> Vec<Task>;
}

pub(super) fn pool_of_set(set: &MachineSet) -> Task {
    set.deployment_key().map_or_else(|| Task::LoneSet(set.meta.key.clone()), Task::Deployment)
}

fn machine_and_pool(snapshot: &Snapshot, machine: &Machine) -> impl Iterator<Item = Task> + use<> {
    [Task::Machine(machine.meta.key.clone())].into_iter().chain(snapshot.set_of(machine).map(|set| pool_of_set(set)))
}

fn requests(snapshot: &Snapshot, index: Index) -> impl Iterator<Item = Task> {
    snapshot.requests.by(&index).map(|request| csr_task(request))
}

fn csr_task(request: &CertificateRequest) -> Task {
    let key = request.meta.key.clone();
    if request.is_for_serving() { Task::ServingCsr(key) } else { Task::Csr(key) }
}

fn token_and_requests<'a>(snapshot: &'a Snapshot, id: &str) -> impl Iterator<Item = Task> + use<'a> {
    [Task::Token(Token::key(id))].into_iter().chain(requests(snapshot, Index::Token(id.to_owned())))
}

/// Every pool of the namespace, if the object has just become one that a pool might adopt.
fn adopters<T: Object>(snapshot: &Snapshot, changed: &Changed<T>) -> Vec<Task> {
    let Some(meta) = changed.after.as_ref().map(|after| after.meta()).filter(|meta| meta.controller().is_none()) else {
        return Vec::new();
    };
    if changed.before.as_ref().is_some_and(|it| it.meta().controller().is_none() && it.meta().labels == meta.labels) {
        return Vec::new();
    }
    let is_in_namespace = |other: &Meta| other.key.namespace == meta.key.namespace;
    let deployments = snapshot
        .deployments
        .all()
        .filter(|it| is_in_namespace(&it.meta))
        .map(|it| Task::Deployment(it.meta.key.clone()));
    deployments
        .chain(snapshot.sets.all().filter(|set| is_in_namespace(&set.meta)).map(|set| pool_of_set(set)))
        .collect()
}

/// The Machines of these sets, if the pool's rules for repair have changed.
fn machines_to_reassess<'a>(
    snapshot: &'a Snapshot,
    (before, after): (&Policy, &Policy),
    sets: impl Iterator<Item = &'a Arc<MachineSet>>,
) -> Vec<Task> {
    let machines =
        sets.filter(|_| !before.repairs_like(after)).flat_map(|set| snapshot.machines_owned_by(&set.meta.uid));
    machines.map(|machine| Task::Machine(machine.meta.key.clone())).collect()
}

fn spares_of(snapshot: &Snapshot, set: &MachineSet) -> Option<Task> {
    (spares::has_any(set) || spares::wanted(snapshot, set) > 0).then(|| Task::Spares(set.meta.key.clone()))
}

/// Each review of spares asks EC2, so a mere change of the pool's counts does not cause one.
fn wants_other_spares(changed: &Changed<MachineDeployment>) -> bool {
    let is_settled = |pool: &MachineDeployment| pool.is_observed() && pool.status.rollout.is_none();
    changed.before.as_ref().zip(changed.after.as_ref()).is_none_or(|(before, after)| {
        is_settled(before) != is_settled(after) || before.meta.deleted != after.meta.deleted
    })
}

impl Wakes for MachineDeployment {
    fn tasks_to_wake(snapshot: &Snapshot, changed: &Changed<Self>) -> Vec<Task> {
        let mut tasks = Vec::new();
        let may_drain = |version: &Option<Arc<Self>>| version.as_ref().map(|it| (it.paused, it.is_observed()));
        let is_protected = |version: &Option<Arc<Self>>| version.as_ref().is_some_and(|it| it.spec.policy.is_protected);
        for deployment in changed.versions() {
            let key = &deployment.meta.key;
            tasks.push(Task::Deployment(key.clone()));
            tasks.extend(deployment.spec.policy.is_autoscaled.then(|| Task::Capacity(key.clone())));
            let rolls_later = |other: &&Arc<Self>| other.spec.policy.roll_after.contains(&key.name);
            tasks
                .extend(snapshot.deployments.all().filter(rolls_later).map(|it| Task::Deployment(it.meta.key.clone())));
            if wants_other_spares(changed) {
                tasks.extend(snapshot.sets_of(deployment).filter_map(|set| spares_of(snapshot, set)));
            }
            if is_protected(&changed.before) && !is_protected(&changed.after) {
                let deleting = snapshot.machines.all().filter(|it| it.meta.deleted.is_some());
                tasks.extend(deleting.map(|machine| Task::Machine(machine.meta.key.clone())));
            }
            if may_drain(&changed.before) != may_drain(&changed.after) {
                let machines = snapshot.machines_of(deployment);
                let retired = machines.filter(|machine| machine.disruption().is_some());
                tasks.extend(retired.map(|machine| Task::Machine(machine.meta.key.clone())));
            }
        }
        if let (Some(before), Some(after)) = (&changed.before, &changed.after) {
            let policies = (&before.spec.policy, &after.spec.policy);
            tasks.extend(machines_to_reassess(snapshot, policies, snapshot.sets_of(after)));
        }
        tasks
    }
}

impl Wakes for MachineSet {
    fn tasks_to_wake(snapshot: &Snapshot, changed: &Changed<Self>) -> Vec<Task> {
        let mut tasks = adopters(snapshot, changed);
        tasks.extend(changed.versions().map(|set| pool_of_set(set)));
        let is_new = |set: &&Arc<Self>| changed.before.as_ref().is_none_or(|it| it.meta.uid != set.meta.uid);
        tasks.extend(changed.after.iter().filter(is_new).map(|set| Task::Launcher(set.meta.uid.clone())));
        let is_alike = |before: &Self, after: &Self| {
            (before.meta.deleted, &before.spec.template, &before.spec.policy)
                == (after.meta.deleted, &after.spec.template, &after.spec.policy)
        };
        let edited = changed.after.iter().filter(|after| changed.before.as_ref().is_none_or(|it| !is_alike(it, after)));
        tasks.extend(edited.filter_map(|set| spares_of(snapshot, set)));
        if let (Some(before), Some(after)) = (&changed.before, &changed.after) {
            tasks.extend(machines_to_reassess(
                snapshot,
                (&before.spec.policy, &after.spec.policy),
                [after].into_iter(),
            ));
        }
        tasks
    }
}

impl Wakes for Machine {
    fn tasks_to_wake(snapshot: &Snapshot, changed: &Changed<Self>) -> Vec<Task> {
        let mut tasks = adopters(snapshot, changed);
        // The launcher's own cause, written to the status of a thousand Machines, must not wake it a thousand times.
        let is_status_only = changed.before.as_ref().zip(changed.after.as_ref()).is_some_and(|(before, after)| {
            let meta = Meta { generation: before.meta.generation, ..after.meta.clone() };
            before.instance_id().is_none()
                && before.meta == meta
                && before.spec == after.spec
                && before.status.pool == after.status.pool
                && before.awaits_launch() == after.awaits_launch()
        });
        for machine in changed.versions() {
            tasks.extend(machine_and_pool(snapshot, machine));
            match machine.instance_id() {
                Some(id) => {
                    tasks.extend(snapshot.machines_with_instance(id).map(|it| Task::Machine(it.meta.key.clone())))
                }
                None if is_status_only => {}
                None => tasks.push(Task::Launcher(machine.launch_owner().to_owned())),
            }
        }
        let token_state = |machine: &Option<Arc<Self>>| {
            machine.as_ref().map(|machine| (machine.token_id().map(str::to_owned), machine.awaits_join()))
        };
        if token_state(&changed.before) != token_state(&changed.after) {
            tasks.extend(
                changed.versions().filter_map(|machine| machine.token_id()).map(|id| Task::Token(Token::key(id))),
            );
        }
        let name = changed.after.as_ref().and_then(|machine| machine.node_name());
        tasks.extend(name.into_iter().flat_map(|name| requests(snapshot, Index::NodeName(name.to_owned()))));
        tasks
    }
}

impl Wakes for Node {
    fn tasks_to_wake(snapshot: &Snapshot, changed: &Changed<Self>) -> Vec<Task> {
        let mut tasks = Vec::new();
        for node in changed.versions() {
            tasks.extend(requests(snapshot, Index::NodeName(node.meta.name().to_owned())));
            for machine in snapshot.machines_related_to(node) {
                tasks.extend(machine_and_pool(snapshot, machine));
                // A request may have been waiting for a stale Node to go.
                let token = machine.token_id().filter(|_| changed.after.is_none() && machine.awaits_join());
                tasks.extend(token.into_iter().flat_map(|id| token_and_requests(snapshot, id)));
            }
        }
        tasks
    }
}

impl Wakes for Record {
    fn tasks_to_wake(snapshot: &Snapshot, changed: &Changed<Self>) -> Vec<Task> {
        let mut tasks = Vec::new();
        let has_changed = |launch: &Launch| {
            [&changed.before, &changed.after]
                .iter()
                .any(|it| it.as_ref().is_none_or(|it| !it.launches.contains(launch)))
        };
        for record in changed.versions() {
            tasks.push(Task::Launcher(record.owner_uid().to_owned()));
            for launch in record.launches.iter().filter(|launch| has_changed(launch)) {
                tasks.extend(launch.token_id().into_iter().flat_map(|id| token_and_requests(snapshot, id)));
                let machines = launch.machines.iter().filter_map(|claim| snapshot.machines.get(&claim.key));
                let set = machines.clone().find_map(|it| it.set_key()).filter(|_| launch.starts_spares());
                tasks.extend(set.map(Task::Spares));
                for machine in machines.filter(|machine| machine.instance_id().is_none()) {
                    tasks.extend(machine.is_deleting_or_retired().then(|| Task::Machine(machine.meta.key.clone())));
                    tasks.push(Task::Launcher(machine.launch_owner().to_owned()));
                }
            }
        }
        tasks
    }
}

impl Wakes for Token {
    fn tasks_to_wake(_: &Snapshot, changed: &Changed<Self>) -> Vec<Task> {
        changed.after.iter().map(|token| Task::Token(token.meta.key.clone())).collect()
    }
}

impl Wakes for CertificateRequest {
    fn tasks_to_wake(_: &Snapshot, changed: &Changed<Self>) -> Vec<Task> {
        changed.after.iter().filter(|it| it.pending.is_some()).map(|it| csr_task(it)).collect()
    }
}
