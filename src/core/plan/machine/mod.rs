//! The decisions for one Machine, from waiting for its instance to removing its finalizers.

pub mod accident;
pub mod binding;
mod deleting;
mod drain;
pub mod holds;
mod joining;
pub mod node_metadata;
mod replaceable;
pub mod requests;
mod running;
mod startup;
mod steps;
mod surge;
#[cfg(test)]
mod tests;
pub mod update;

use std::{sync::Arc, time::Duration};

use accident::DeletionCheck;
pub use deleting::terminating;
use requests::{Answers, Request};

use super::{
    Context, Event, RequeueAt,
    history::NodeChange,
    instance::{Instance, State},
    inventory::{Adjustment, Entry, Inventory, Observation, Subscription, VISIBILITY_LAG},
    listed,
    live_read::LiveRead,
    pods::Pod,
    snapshot::Snapshot,
    write::{self, Write},
};
use crate::api::{
    machine::Machine,
    names::{finalizer, tag},
    node::Node,
    object::Key,
    reason::Reason,
    status::{Activity, Cause, condition, phase},
    time::{Time, minutes},
};

/// How long listings must show no instance with its `Machine-UID` before a Machine from upstream counts as having none.
const INHERITED_SEARCH: Duration = minutes(5);

/// The finalizers that drover removes when it has finished with a Machine.
pub const REMOVED_FINALIZERS: [&str; 3] = [finalizer::INSTANCE, finalizer::NODE, finalizer::RED_HAT];

/// What is known of a Machine besides the snapshot.
#[derive(Clone, Copy)]
pub struct MachineInputs<'a> {
    /// Its account's inventory, or why the account cannot be reached.
    pub inventory: Result<&'a Inventory, &'a Cause>,
    /// Why its launch is held up, if it is.
    pub launch_problem: Option<&'a Cause>,
    /// The answers to the requests that have been made since the reconcile began.
    pub answers: &'a Answers,
    /// The live reads that have been made since the reconcile began.
    pub live_reads: &'a [LiveRead],
    /// Why the step that was just taken failed. The decision then only reports that.
    pub blocked_by: Option<&'a Cause>,
}

#[derive(Clone, Debug)]
pub enum MachineStep {
    Write(Write),
    /// Make the request, then decide again with its answer.
    Ask(Request),
    ReadLive(LiveRead),
    /// Find out whether the deletion is an accident, then decide again.
    CheckDeletion(DeletionCheck),
    TagAsAbandoned(String),
    CancelSpotRequest {
        request: String,
        instance: String,
        launched_at: Time,
    },
    /// Read the instance's console into the inventory, then decide again.
    ReadConsole(String),
    // The rest are requests to the inventory, which batches and paces them.
    Terminate(String),
    Adjust(String, Adjustment),
    Refresh(String),
}

/// Steps to take in order, up to the first that fails.
#[derive(Debug, Default)]
pub struct MachinePlan {
    pub steps: Vec<MachineStep>,
    pub events: Vec<Event>,
    /// The start or the end of the node, if the steps bring one about.
    pub node_change: Option<Box<NodeChange>>,
    pub requeue: RequeueAt,
}

/// Whether upstream's controller may have launched an instance for the Machine, which drover has yet to find.
fn is_inherited_and_unfound(machine: &Machine) -> bool {
    let was_launched = machine.provider_id.is_some() || machine.meta.has_finalizer(finalizer::INSTANCE);
    machine.instance_id().is_none() && was_launched && (!machine.is_managed() || machine.provider_id.is_some())
}

/// Whether the Machine was deleted while it still waited for an initializer. No other controller would remove drover's
/// finalizers from it.
fn is_deleted_before_initialization(machine: &Machine) -> bool {
    let has_no_instance = machine.provider_id.is_none() && machine.instance_id().is_none();
    machine.meta.deleted.is_some() && machine.is_managed() && has_no_instance && !machine.has_other_controller()
}

/// The `Machine-UID` tag values to search for. After a restore from backup the Machine has a new UID, and the old one
/// survives in the provider id that upstream wrote.
pub fn sought_uids(machine: &Machine) -> Vec<String> {
    let former = machine.provider_id.as_deref().and_then(|id| id.strip_prefix("kubermatic://aws/"));
    [Some(machine.meta.uid.as_str()), former.filter(|uid| *uid != machine.meta.uid)]
        .into_iter()
        .flatten()
        .map(str::to_owned)
        .collect()
}

/// Another instance's Node that has the name which this Machine's Node needs.
fn name_holder<'a>(snapshot: &'a Snapshot, machine: &Machine) -> Option<&'a Arc<Node>> {
    let name = &machine.status.instance.as_ref().filter(|_| machine.awaits_join())?.node_name;
    snapshot.node_named(name).filter(|_| snapshot.node_of(machine).is_none())
}

/// The instances that the inventory must track so that [`decide`] can see them.
pub fn subscription(snapshot: &Snapshot, machine: &Machine) -> Subscription {
    if machine.is_ignored() {
        return Subscription::default();
    }
    let holder = name_holder(snapshot, machine).and_then(|node| node.instance_id());
    let is_sought = is_inherited_and_unfound(machine) && !machine.has_failed();
    Subscription {
        instances: machine.instance_id().into_iter().chain(holder).map(str::to_owned).collect(),
        zone: machine.instance_id().and(machine.zone()).map(str::to_owned),
        machine_uids: if is_sought { sought_uids(machine) } else { Vec::new() },
    }
}

pub fn decide(snapshot: &Snapshot, machine: &Arc<Machine>, inputs: MachineInputs, context: &Context) -> MachinePlan {
    if machine.is_ignored() && !is_deleted_before_initialization(machine) {
        return MachinePlan::default();
    }
    let mut decision = Decision {
        snapshot,
        inputs,
        context,
        node: snapshot.node_of(machine),
        before: machine,
        // A status that was converted from an earlier release's is stored even if nothing else changes.
        machine: Machine { earlier_status: None, ..Machine::clone(machine) },
        plan: MachinePlan::default(),
        afterwards: Vec::new(),
    };
    let undecodable_node = decision.node.and_then(|node| Some((node.meta.name(), node.meta.decoding_problem()?)));
    if let Some((name, problem)) = undecodable_node {
        let message = format!("drover leaves Node {name} alone, because its {problem}");
        decision.set(condition::WARNING, true, Cause::new(Reason::NodeUndecodable, message));
        return decision.finish();
    }
    let outcome = match inputs.blocked_by {
        Some(cause) => {
            decision.report(cause.clone());
            Ok(())
        }
        None if machine.meta.deleted.is_some() => decision.sync_deleting(),
        None if decision.is_from_backup() != Some(false) => Ok(()),
        None if machine.removal().is_some() || machine.is_quarantined() => decision.sync_removal(),
        None => decision.sync_running(),
    };
    decision.plan.steps.extend(outcome.err().map(MachineStep::Ask));
    decision.finish()
}

/// What a Machine is waiting for, as its conditions tell it.
pub fn waiting_for(machine: &Machine) -> Option<Cause> {
    if machine.is_released() {
        let others =
            machine.meta.finalizers.iter().filter(|name| *name != finalizer::NODE && *name != finalizer::FOREGROUND);
        let message = Some(listed(others))
            .filter(|names| !names.is_empty())
            .map(|names| format!("the deletion waits for the finalizer {names}"));
        return message.map(|message| Cause::new(Reason::FinalizerPending, message));
    }
    let kinds: &[&str] = match machine.is_deleting_or_retired() {
        true => &[condition::TERMINATED],
        false if machine.update_step().is_some() => &[condition::UPDATED, condition::READY],
        false if machine.status.pool.cordoned => &[condition::LAUNCHED, condition::READY],
        false => &[condition::LAUNCHED, condition::READY, condition::DAEMON_SETS_READY],
    };
    let unmet =
        kinds.iter().filter_map(|kind| machine.status.conditions.get(kind)).find(|condition| !condition.holds());
    unmet.map(|condition| condition.cause())
}

/// Derives the conditions that Flux, Helm and other users of kstatus read from the Machine's other conditions.
pub fn summarize(machine: &mut Machine, now: Time) {
    let cause = waiting_for(machine).or_else(|| machine.failure());
    let is_unlaunched = machine.instance_id().is_none() && !machine.has_joined() && !machine.has_failed();
    let conditions = &mut machine.status.conditions;
    if let Some(cause) = cause.clone().filter(|_| is_unlaunched) {
        conditions.set(condition::READY, false, cause, now);
    }
    match cause {
        Some(cause) => conditions.set_activity(Activity::of(&cause.reason), cause, now),
        None => conditions.set_activity(Activity::Idle, Cause::new(Reason::NodeReady, ""), now),
    }
}

/// A result, or the request whose answer it needs. The decision is made again with that answer.
type Asked<T> = Result<T, Request>;

/// What is known of an instance that is tied to a Machine.
enum InstanceState<'a> {
    /// EC2 has not answered, or its answer cannot be trusted yet.
    Unknown(Option<Cause>),
    Exists(&'a Arc<Instance>),
    /// EC2 no longer lists it.
    NotListed,
    /// It exists, but not for this Machine: drover must not touch it.
    NotOurs(Cause),
}

/// The result of looking for an instance that upstream may have launched.
#[derive(PartialEq)]
enum Search {
    Adopted,
    /// EC2 has listed none for long enough to be certain.
    NoInstance,
    /// It is too early to tell, or EC2 cannot be asked. The Machine's condition says which.
    Undecided,
}

/// The working state of one call of [`decide`].
struct Decision<'a> {
    snapshot: &'a Snapshot,
    inputs: MachineInputs<'a>,
    context: &'a Context,
    node: Option<&'a Arc<Node>>,
    before: &'a Arc<Machine>,
    /// The Machine as it should be. It is written after `plan.steps` and before `afterwards`.
    machine: Machine,
    plan: MachinePlan,
    afterwards: Vec<MachineStep>,
}

impl<'a> Decision<'a> {
    fn finish(mut self) -> MachinePlan {
        // The decision is about to be made again, so writing the Machine now would only cost a write.
        if matches!(self.plan.steps.last(), Some(MachineStep::Ask(_) | MachineStep::CheckDeletion(_))) {
            return MachinePlan { steps: self.plan.steps, ..MachinePlan::default() };
        }
        summarize(&mut self.machine, self.context.now);
        let reason_of = |machine| waiting_for(machine).map(|cause| cause.reason);
        let has_changed = reason_of(self.before) != reason_of(&self.machine);
        // A problem with a launch gets one Event on the launch's owner, rather than one on each of a thousand Machines.
        let needs_own_event = |cause: &Cause| !cause.reason.is_routine() && self.machine.instance_id().is_some();
        self.plan.events.extend(
            waiting_for(&self.machine).filter(|cause| has_changed && needs_own_event(cause)).map(Event::Warning),
        );
        self.plan.steps.extend(write::update(self.before, self.machine).map(MachineStep::Write));
        self.plan.steps.append(&mut self.afterwards);
        self.plan
    }

    fn write(&mut self, write: Option<Write>) {
        self.plan.steps.extend(write.map(MachineStep::Write));
    }

    fn pods_on(&self, node: &str) -> Asked<&'a [Pod]> {
        self.inputs.answers.pods.get(node).map(Vec::as_slice).ok_or_else(|| Request::PodsOn(node.to_owned()))
    }

    fn set(&mut self, kind: &str, holds: bool, cause: Cause) {
        self.machine.status.conditions.set(kind, holds, cause, self.context.now);
    }

    /// Reports what the Machine is waiting for, on the condition that belongs to its current stage.
    fn report(&mut self, cause: Cause) {
        let kind = match (self.machine.is_deleting_or_retired(), self.machine.instance_id()) {
            (true, _) => condition::TERMINATED,
            (false, None) => condition::LAUNCHED,
            (false, Some(_)) if self.machine.update_step().is_some() => condition::UPDATED,
            (false, Some(_)) => condition::READY,
        };
        self.set(kind, false, cause);
    }

    fn fail(&mut self, cause: Cause) {
        let status = &mut self.machine.status;
        status.phase = phase::FAILED.to_owned();
        status.last_updated = Some(self.context.now);
        (status.failure_reason, status.failure_message) = (Some(cause.reason.clone()), Some(cause.message.clone()));
        self.set(condition::READY, false, cause.clone());
        self.report(cause);
    }

    fn entry(&self, id: &str) -> Option<&'a Entry> {
        self.inputs.inventory.ok()?.entry(id)
    }

    /// Why EC2 cannot be asked, if it cannot.
    fn ec2_failure(&self) -> Option<Cause> {
        self.inputs.inventory.map_or_else(|cause| Some(cause.clone()), |inventory| inventory.poll_failure().cloned())
    }

    /// Whether `self.node` can be relied on. The cache may lack a Node that has just registered, so if it has none this
    /// asks for a live read first.
    fn is_sure_of_node(&mut self) -> bool {
        let expected = self.machine.status.instance.as_ref().map(|instance| instance.node_name.as_str());
        let name = self.machine.node_name().or(expected).filter(|name| !name.is_empty());
        let Some(name) = name.filter(|_| self.node.is_none()) else { return true };
        let Some(read) = LiveRead::Node(Key::new("", name)).unless_in(self.inputs.live_reads) else { return true };
        self.plan.steps.push(MachineStep::ReadLive(read));
        false
    }

    fn has_ready_node(&self) -> bool {
        self.node.is_some_and(|node| node.is_ready())
    }

    fn instance_state(&self, id: &str) -> InstanceState<'a> {
        let rank = |machine: &Machine| (machine.meta.created, machine.meta.uid.clone());
        if let Some(first) = self.snapshot.machines_with_instance(id).find(|other| rank(other) < rank(&self.machine)) {
            let message = format!("instance {id} belongs to Machine {}; delete this duplicate Machine", first.meta.key);
            return InstanceState::NotOurs(Cause::new(Reason::DuplicateInstance, message));
        }
        match self.entry(id).map(|entry| &entry.observation) {
            Some(Observation::Present { instance, .. })
                if instance.is_from_before(self.machine.started_at(), self.context.now) =>
            {
                InstanceState::Unknown(self.ec2_failure())
            }
            Some(Observation::Present { instance, .. }) if instance.state.is_ending() || self.owns(instance) => {
                InstanceState::Exists(instance)
            }
            Some(Observation::Present { .. }) => {
                let message = format!(
                    "instance {id} was not launched for this cluster and has no Ready Node here, so drover leaves it \
                     alone; delete the Machine, which does not terminate the instance"
                );
                InstanceState::NotOurs(Cause::new(Reason::ForeignInstance, message))
            }
            Some(Observation::Absent { .. }) if self.has_ready_node() => {
                let message = format!(
                    "EC2 does not list instance {id}, yet its Node is Ready; check the credentials' account and region"
                );
                InstanceState::Unknown(Some(Cause::new(Reason::InstanceNotVisible, message)))
            }
            Some(Observation::Absent { at }) if *at >= self.machine.started_at() + VISIBILITY_LAG => {
                InstanceState::NotListed
            }
            _ => InstanceState::Unknown(self.ec2_failure()),
        }
    }

    /// Whether the instance really is this Machine's. A copied or restored Machine may name any instance, so its tags
    /// or a Ready Node must confirm it.
    fn owns(&self, instance: &Instance) -> bool {
        let is_marked = match instance.cluster_uid() {
            Some(uid) => uid == self.context.cluster_uid,
            None => {
                self.machine.has_own_launch()
                    || sought_uids(&self.machine).iter().any(|uid| instance.tag(tag::MACHINE_UID) == Some(uid))
            }
        };
        is_marked || self.has_ready_node()
    }

    /// Looks for the instance that upstream launched, and adopts it if there is one.
    fn find_inherited(&mut self) -> Search {
        let mut is_certain = self.inputs.inventory.is_ok();
        for uid in sought_uids(&self.machine) {
            match self.inputs.inventory.map(|inventory| inventory.search(&uid)) {
                Ok(Ok(instance)) => {
                    binding::adopt(&mut self.machine, instance, self.context.now);
                    return Search::Adopted;
                }
                Ok(Err(searched_for)) => is_certain &= searched_for >= INHERITED_SEARCH,
                Err(_) => {}
            }
        }
        let cause = match self.ec2_failure() {
            Some(failure) => failure,
            None if is_certain && self.has_ready_node() => {
                let message = "EC2 lists no instance with this Machine's UID, yet its Node is Ready; check the credentials' account and region";
                Cause::new(Reason::InstanceNotVisible, message)
            }
            None if is_certain => return Search::NoInstance,
            None => Cause::new(
                Reason::LookingForInstance,
                "looking for an instance tagged with this Machine's UID, for up to five minutes",
            ),
        };
        self.report(cause);
        Search::Undecided
    }

    /// Cancels a persistent spot request, which would otherwise launch another instance.
    fn cancel_spot_request(&mut self) {
        if let Some(status) = &mut self.machine.status.instance
            && let Some(request) = status.spot_request.take()
        {
            self.plan.steps.push(MachineStep::CancelSpotRequest {
                request,
                instance: status.id.clone(),
                launched_at: status.launched_at,
            });
        }
    }
}

fn is_gone(state: &InstanceState) -> bool {
    match state {
        InstanceState::Exists(instance) => instance.state == State::Terminated,
        InstanceState::NotListed => true,
        InstanceState::Unknown(_) | InstanceState::NotOurs(_) => false,
    }
}
