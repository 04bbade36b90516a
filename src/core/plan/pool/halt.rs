//! Halts a rollout whose health gate has failed, and chooses the new nodes to cordon.

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{
    Pool, PoolPlan, ScaleParams,
    member::{Lifecycle, Member},
};
use crate::{
    api::{machine_set::MachineSet, names::annotation, reason::Reason, status::condition, time::Time},
    plan::write,
};

/// The value of a set's annotation `drover/halted`.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Halt {
    pub time: Time,
    pub message: String,
    /// The names of the set's Machines whose Nodes are cordoned for as long as it is halted.
    cordoned: Vec<String>,
}

impl Halt {
    /// A value that cannot be read still halts the rollout.
    pub fn of(set: &MachineSet) -> Option<Self> {
        set.meta.annotation(annotation::HALTED).map(|text| serde_json::from_str(text).unwrap_or_default())
    }

    pub fn cordons(&self, member: &Member) -> bool {
        member.is_present() && self.cordoned.iter().any(|name| name == member.machine.meta.name())
    }
}

impl Member<'_> {
    /// The health gate's verdict against the rollout, if this Machine has given one.
    pub fn gate_failure(&self) -> Option<&str> {
        let mut conditions = [condition::WORKLOADS_RECOVERED, condition::DAEMON_SETS_READY]
            .into_iter()
            .filter_map(|kind| self.machine.status.conditions.get(kind));
        Some(&conditions.find(|it| it.reason == Reason::WorkloadUnhealthy)?.message)
    }
}

impl Pool<'_> {
    /// The set whose rollout has retired the member.
    pub(super) fn replacing_set(&self, member: &Member) -> Option<usize> {
        let name = member.machine.status.pool.replaced_by.as_deref()?;
        self.sets.iter().position(|set| set.meta.name() == name)
    }

    /// The write that halts a set, if the health gate has just failed. If the template has changed again meanwhile, that
    /// is an earlier set than the target.
    pub(super) fn halt_if_unhealthy(&self, params: &ScaleParams) -> Option<PoolPlan> {
        let (set, message) = self.members.iter().find_map(|member| {
            let message = member.gate_failure()?.to_owned();
            let set = if member.lifecycle == Lifecycle::Retired { self.replacing_set(member)? } else { member.set };
            Halt::of(&self.edited[set]).is_none().then_some((set, message))
        })?;
        let halt = Halt { time: self.context.now, message, cordoned: self.machines_to_cordon(set, params) };
        let mut halted = self.edited[set].clone();
        halted.meta.annotate(annotation::HALTED, json!(halt));
        Some(PoolPlan::only(write::update(self.sets[set], halted)))
    }

    /// All of the rollout's new Machines, if the old ones are at least half of the pool. Later in a rollout the new ones
    /// carry the workloads, so only those are cordoned that the strategy can spare, the newest first.
    fn machines_to_cordon(&self, set: usize, params: &ScaleParams) -> Vec<String> {
        let is_staying =
            |member: &&Member| member.machine.meta.deleted.is_none() && !member.machine.status.pool.cordoned;
        let staying: Vec<_> = self.members.iter().filter(is_staying).collect();
        let (mut new, old): (Vec<&Member>, Vec<_>) = staying.iter().partition(|it| it.set == set && !it.is_expired);
        // When nodes are renewed for their age, the set also has nodes that are neither old nor the rollout's.
        let is_renewal = old.iter().all(|member| member.set == set);
        if is_renewal || 2 * old.len() < params.replicas {
            let needed = params.replicas.saturating_sub(params.bounds.unavailable);
            new.sort_by_key(|member| Reverse(member.machine.meta.created));
            new.truncate(staying.len().saturating_sub(needed));
        }
        new.iter().map(|member| member.machine.meta.name().to_owned()).collect()
    }
}
