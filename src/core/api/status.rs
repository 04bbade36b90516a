//! What drover reports on the three kinds. Doc comments here become the CRDs' descriptions.

use std::{collections::BTreeMap, fmt};

use k8s_openapi::api::core::v1::ObjectReference;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    disruption::Disruption,
    earlier_status::EarlierFields,
    names::label,
    object::{Key, StringMap},
    problem::shortened,
    reason::Reason,
    schema::{Versions, free_form},
    time::Time,
    update::{NodeSoftware, Update},
};

pub mod condition {
    pub const AVAILABLE: &str = "Available";
    pub const PROGRESSING: &str = "Progressing";
    pub const WARNING: &str = "Warning";
    pub const LAUNCHED: &str = "Launched";
    pub const READY: &str = "Ready";
    pub const RECONCILING: &str = "Reconciling";
    pub const STALLED: &str = "Stalled";
    pub const DRAINED: &str = "Drained";
    pub const WORKLOADS_RECOVERED: &str = "WorkloadsRecovered";
    pub const DAEMON_SETS_READY: &str = "DaemonSetsReady";
    pub const CORDONED: &str = "Cordoned";
    pub const TERMINATED: &str = "Terminated";
    pub const UPDATED: &str = "Updated";
    pub const REPLACEABLE: &str = "Replaceable";
    pub const STATUS_CHECKS_PASSED: &str = "StatusChecksPassed";
}

/// A reason for programs, with a message for people.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cause {
    pub reason: Reason,
    pub message: String,
}

impl Cause {
    pub fn new(reason: Reason, message: impl fmt::Display) -> Self {
        Self { reason, message: shortened(&message.to_string(), 2000) }
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

/// Whether drover is getting an object nearer to its spec, in the terms of kstatus.
#[derive(Clone, Copy, PartialEq)]
pub enum Activity {
    Idle,
    Reconciling,
    Stalled,
}

impl Activity {
    /// The activity of an object that waits for this reason.
    pub fn of(reason: &Reason) -> Self {
        match reason {
            Reason::Complete | Reason::Paused => Self::Idle,
            _ if reason.needs_admin() => Self::Stalled,
            _ => Self::Reconciling,
        }
    }
}

/// One aspect of an object's state.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Condition {
    /// The aspect.
    #[serde(rename = "type")]
    pub kind: String,
    /// True or False.
    pub status: String,
    /// A stable code for the cause.
    pub reason: Reason,
    /// The cause in words, with the fix where one is known.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub message: String,
    /// When the status last changed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_transition_time: Option<Time>,
    /// Not used by drover.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_heartbeat_time: Option<Time>,
}

impl Condition {
    pub fn holds(&self) -> bool {
        self.status == "True"
    }

    pub fn cause(&self) -> Cause {
        Cause::new(self.reason.clone(), &self.message)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct Conditions(pub Vec<Condition>);

impl Conditions {
    pub fn get(&self, kind: &str) -> Option<&Condition> {
        self.0.iter().find(|condition| condition.kind == kind)
    }

    pub fn holds(&self, kind: &str) -> bool {
        self.get(kind).is_some_and(Condition::holds)
    }

    /// Since when the condition has had this status.
    pub fn since(&self, kind: &str, holds: bool) -> Option<Time> {
        self.get(kind).filter(|condition| condition.holds() == holds)?.last_transition_time
    }

    pub fn remove(&mut self, kind: &str) {
        self.0.retain(|condition| condition.kind != kind);
    }

    /// Sets `Reconciling` and `Stalled`. Only the one that holds repeats the message.
    pub fn set_activity(&mut self, activity: Activity, cause: Cause, now: Time) {
        for (kind, meaning) in
            [(condition::RECONCILING, Activity::Reconciling), (condition::STALLED, Activity::Stalled)]
        {
            let message = if activity == meaning { &cause.message } else { "" };
            self.set(kind, activity == meaning, Cause::new(cause.reason.clone(), message), now);
        }
    }

    pub fn set(&mut self, kind: &str, holds: bool, cause: Cause, now: Time) {
        let condition = Condition {
            kind: kind.to_owned(),
            status: if holds { "True" } else { "False" }.to_owned(),
            reason: cause.reason,
            message: cause.message,
            last_transition_time: self.since(kind, holds).or(Some(now)),
            last_heartbeat_time: None,
        };
        match self.0.iter_mut().find(|existing| existing.kind == kind) {
            Some(existing) => *existing = condition,
            None => self.0.push(condition),
        }
    }
}

/// The state of the pool.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct DeploymentStatus {
    /// The generation of the spec that this status describes.
    pub observed_generation: i64,
    /// A hash of the pool's `drover/` annotations that this status describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_policy: Option<String>,
    /// Machines that are not being deleted.
    pub replicas: i32,
    /// Machines of the current template.
    pub updated_replicas: i32,
    /// Machines that a rollout has yet to remove, including draining ones.
    pub outdated_replicas: i32,
    /// Machines whose Node is Ready and initialized.
    pub ready_replicas: i32,
    /// Machines whose Node has been Ready for minReadySeconds and is initialized.
    pub available_replicas: i32,
    /// Machines that are wanted and not available.
    pub unavailable_replicas: i32,
    /// Machines that run on demand or on a fallback type, because EC2 refused the pool's first choice.
    #[serde(skip_serializing_if = "is_zero")]
    pub fallback_replicas: i32,
    /// The kubelet versions that the pool's Nodes report.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub kubelet_versions: String,
    /// The rollout that is under way.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rollout: Option<RolloutStatus>,
    /// When an unfinished change last made progress.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_progress_time: Option<Time>,
    /// Available, Progressing (which says what the pool is waiting for) and Warning; and for GitOps tools, Ready, Reconciling and Stalled.
    pub conditions: Conditions,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct RolloutStatus {
    /// The revision that is being rolled out.
    pub revision: i64,
    /// When drover first saw Machines that this revision has to replace.
    pub start_time: Time,
    /// How many Machines the rollout has to replace in all.
    pub machines: i32,
}

/// The state of the MachineSet.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct SetStatus {
    /// The generation of the spec that this status describes.
    pub observed_generation: i64,
    /// Machines that are not being deleted.
    pub replicas: i32,
    /// Machines that have all of the template's labels.
    pub fully_labeled_replicas: i32,
    /// Machines whose Node is Ready and initialized.
    pub ready_replicas: i32,
    /// Machines whose Node has been Ready for minReadySeconds and is initialized.
    pub available_replicas: i32,
    /// The latest failure of a Machine that had not joined yet. Cleared when a later Machine joins.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_failure: Option<Failure>,
    /// Whether a Machine of this set has ever joined. If so, the set replaces lost Machines even during a rollout.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub proven: bool,
    /// Machines that have left and whose replacements are still to be made.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub vacated: Vec<Predecessor>,
    /// Unhealthy zones. The set does not launch into them while it has another zone.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unhealthy_zones: Vec<UnhealthyZone>,
    /// By zone, when EC2 last refused a spot instance that was to replace a fallback node.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub spot_refusal_times: BTreeMap<String, Time>,
    /// Not used by drover.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error_reason: Option<String>,
    /// Not used by drover.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error_message: Option<String>,
    /// Available, Progressing (which says what the set is waiting for) and Warning; and for GitOps tools, Ready, Reconciling and Stalled.
    pub conditions: Conditions,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Failure {
    /// The Machine that failed. It may be gone.
    pub machine: String,
    /// A stable code for the cause.
    pub reason: Reason,
    /// The cause in words.
    pub message: String,
    /// When the failure was noted.
    pub time: Time,
    /// How many attempts in a row have failed. Each one lengthens the wait before the next.
    pub attempts: i32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct UnhealthyZone {
    /// The zone's name.
    pub name: String,
    /// Whether most of its nodes are unreachable. If not, the pool's latest launch there has not joined.
    pub unreachable: bool,
    /// When the zone last showed the fault.
    pub time: Time,
}

pub mod phase {
    pub const PENDING: &str = "Pending";
    pub const PROVISIONING: &str = "Provisioning";
    pub const RUNNING: &str = "Running";
    pub const DELETING: &str = "Deleting";
    pub const FAILED: &str = "Failed";
}

/// The state of the Machine.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct MachineStatus {
    /// Pending, Provisioning, Running, Deleting or Failed.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub phase: String,
    /// The Machine's one EC2 instance.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub instance: Option<InstanceStatus>,
    /// The Node, once it has registered.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_ref: Option<Box<ObjectReference>>,
    /// How long the node took to start. Absent if drover did not see it start.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub startup: Option<Startup>,
    /// The version that the Node reports.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub versions: Option<Versions>,
    /// The node's container runtime.
    #[serde(skip_serializing_if = "NodeSoftware::is_empty")]
    pub software: NodeSoftware,
    /// The instance's addresses.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<Address>,
    /// Launched, Ready, Reconciling and Stalled; Warning while drover cannot check or tag its instance; during deletion also Drained and Terminated. A gated rollout adds DaemonSetsReady, WorkloadsRecovered and Cordoned, and an update in place adds Updated. A node that is unhealthy or due for maintenance has Replaceable, and an impaired instance has StatusChecksPassed.
    pub conditions: Conditions,
    /// What the Machine's MachineDeployment or MachineSet has decided for it.
    #[serde(skip_serializing_if = "MachinePoolStatus::is_empty")]
    pub pool: MachinePoolStatus,
    /// Why the node is to leave, and how far that has come.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub disruption: Option<Box<Disruption>>,
    /// The update in place that is under way, or whose pods have yet to be deleted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub update: Option<Box<Update>>,
    /// What the drain of its Node has done and seen.
    #[serde(skip_serializing_if = "DrainStatus::is_empty")]
    pub drain: DrainStatus,
    /// A stable code for why the Machine has failed for good.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure_reason: Option<Reason>,
    /// Why the Machine has failed. In a pool that the autoscaler manages, also why its launch is being refused.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure_message: Option<String>,
    /// CreateError while a launch is being refused. drover keeps trying.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error_reason: Option<Reason>,
    /// Why the launch is being refused.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error_message: Option<String>,
    /// When the Machine failed for good.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_updated: Option<Time>,
    /// Not used by drover.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "free_form")]
    pub provider_status: Option<Value>,
    /// Not used by drover.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "free_form")]
    pub last_operation: Option<Value>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct InstanceStatus {
    /// The instance id.
    pub id: String,
    /// The AWS account that owns it. Absent if drover did not launch it for this object.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub account: String,
    /// The availability zone.
    pub zone: String,
    /// The instance type.
    #[serde(rename = "type")]
    pub instance_type: String,
    /// Whether it is a spot instance.
    pub spot: bool,
    /// The id of its Capacity Block, if it runs in one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub capacity_block: Option<String>,
    /// The id of its image.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub image: String,
    /// When that image was created. Absent if the launch did not record it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image_created_at: Option<Time>,
    /// When EC2 launched it.
    pub launched_at: Time,
    /// The name that its Node must have: EC2's private DNS name.
    pub node_name: String,
    /// The client token of its launch. Absent if drover did not launch it for this object.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub launch: Option<String>,
    /// Whether another controller launched it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub inherited: bool,
    /// The id of its launch's bootstrap token. The id is not secret.
    #[serde(rename = "tokenID", skip_serializing_if = "Option::is_none")]
    pub token_id: Option<String>,
    /// A persistent spot request that must be cancelled before the instance is terminated.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub spot_request: Option<String>,
    /// The spec's metadata hop limit as last put on the instance. Absent if the spec had none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metadata_hop_limit: Option<i32>,
    /// Whether the cluster's CNI needed EC2's source/destination check off at the launch, and the spec left that to drover.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub routes_pod_addresses: bool,
    /// The spec's tags as last put on the instance.
    #[serde(skip_serializing_if = "StringMap::is_empty")]
    pub tags: StringMap,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Startup {
    /// The time from the instance's launch to the creation of its Node.
    pub launch_to_node_seconds: i32,
    /// The time from the creation of the Node until drover first saw it available.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_to_available_seconds: Option<i32>,
}

impl InstanceStatus {
    pub fn capacity_type(&self) -> &'static str {
        label::capacity_type(self.spot)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Address {
    /// InternalIP, InternalDNS, ExternalIP or ExternalDNS.
    #[serde(rename = "type")]
    pub kind: String,
    /// The address or name.
    pub address: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct MachinePoolStatus {
    /// A copy of the pool's annotations that apply to single Machines. drover uses it once the pool is gone.
    #[serde(skip_serializing_if = "StringMap::is_empty")]
    pub policy: StringMap,
    /// Whether cluster-autoscaler must leave the Machine alone, because a rollout is under way.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub scale_down_disabled: bool,
    /// Whether a rollout with a health gate created the Machine. If so, the Machine is available only once its
    /// DaemonSet pods are healthy.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub gated: bool,
    /// Whether its Node must take no pods, because the rollout that made it has halted.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub cordoned: bool,
    /// Whether it was launched only to make room for updates in place, and so is the first to go afterwards.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub extra: bool,
    /// When the pool last postponed this Machine's drain to remove others first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deferred_time: Option<Time>,
    /// The Machine that this one replaces.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub predecessor: Option<Predecessor>,
    /// The only kind of instance that the Machine may get, if its pool needs a certain one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub requirement: Option<Box<LaunchRequirement>>,
    #[serde(flatten)]
    pub earlier: EarlierFields,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct LaunchRequirement {
    /// Whether it must be a spot instance. If not, it must be on demand.
    pub spot: bool,
    /// The zone that it must be in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub zone: Option<String>,
    /// The type that it must have.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub instance_type: Option<String>,
}

impl MachinePoolStatus {
    fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Predecessor {
    /// Its name. It is empty if only the zone is known.
    pub name: String,
    /// Its zone, which the replacement prefers because EBS volumes cannot move.
    pub zone: String,
    /// Whether it was lost, and not replaced by a rollout. Its zone then matters more than an even spread.
    pub lost: bool,
    /// Whether its Node had volumes attached. Its zone is then kept even after EC2 has reclaimed spot instances there.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub had_volumes: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct DrainStatus {
    /// When the drain began.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start_time: Option<Time>,
    /// When the drain last evicted a pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_eviction_time: Option<Time>,
    /// When the Node was excluded from load balancers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub excluded_time: Option<Time>,
    /// Whether the Node had volumes that must detach.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub had_volumes: bool,
    /// Whether the drain has ended at its deadline, with pods left on the Node.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub timed_out: bool,
    /// When do-not-disrupt first held the drain back.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub held_time: Option<Time>,
    /// Since when a workload has lacked a Ready pod that it had on the Node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unrecovered_time: Option<Time>,
    /// Superseded by status.disruption.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub was_hooked: Option<bool>,
    /// The workloads that the drain watches, with their state before the drain.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub workloads: Vec<DrainedWorkload>,
}

fn is_zero(count: &i32) -> bool {
    *count == 0
}

impl DrainStatus {
    fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct DrainedWorkload {
    #[serde(flatten)]
    pub id: WorkloadRef,
    /// How many Ready pods the workload must have again.
    #[schemars(with = "i32")]
    pub ready: usize,
    /// A hash of the revision that was Ready on the Node.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub revision: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct WorkloadRef {
    /// The kind of the controller of its pods, such as Deployment or StatefulSet.
    pub kind: String,
    /// Its namespace.
    pub namespace: String,
    /// Its name.
    pub name: String,
}

impl WorkloadRef {
    /// What stands for a Node where the Node itself is at fault.
    pub fn node(name: &str) -> Self {
        Self { kind: "Node".to_owned(), namespace: String::new(), name: name.to_owned() }
    }

    pub fn key(&self) -> Key {
        Key::new(&self.namespace, &self.name)
    }

    pub fn is_daemon_set(&self) -> bool {
        self.kind == "DaemonSet"
    }
}

impl fmt::Display for WorkloadRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind, self.key())
    }
}
