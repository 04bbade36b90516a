//! Halts a rollout whose health gate has failed, and chooses the new nodes to cordon.

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{
    Pool, PoolPlan,
    holds::{Effect, Hold, Scope},
    member::Member,
};
use crate::{
    api::{
        disruption::Step,
        machine_set::MachineSet,
        names::annotation,
        reason::Reason,
        status::{Cause, condition},
        time::Time,
    },
    plan::write,
};

/// The value of a set's annotation `drover/halted`.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Halt {
    pub time: Time,
    pub message: String,
    /// The cause of the drain that failed the gate. It is empty if a new node's DaemonSet did.
    pub cause: String,
    /// The names of the set's Machines whose Nodes are cordoned for as long as it is halted.
    cordoned: Vec<String>,
}

impl Halt {
    /// A value that cannot be read still halts the rollout.
    pub fn of(set: &MachineSet) -> Option<Self> {
        set.meta.annotation(annotation::HALTED).map(|text| serde_json::from_str(text).unwrap_or_default())
    }

    pub fn cordons(&self, member: &Member) -> bool {
        member.is_present() && self.cordoned.iter().any(|name| name == member.name())
    }
}

pub(super) fn hold(pool: &mut Pool) -> Vec<Hold> {
    let hold = Halt::of(&pool.edited[pool.params.target]).map(|Halt { message, .. }| {
        let message =
            format!("stepped back and halted: {message}; change the template, or run `drover rollout resume`");
        Hold::new(Scope::Rolled, Effect::Wait, Cause::new(Reason::WorkloadUnhealthy, message))
    });
    Vec::from_iter(hold)
}

impl Member<'_> {
    /// The health gate's verdict against the rollout, if this Machine has given one.
    pub fn gate_failure(&self) -> Option<&str> {
        let of_drain = self.machine.removal().filter(|it| it.step == Step::GateFailed).map(|it| it.verdict.as_str());
        let daemon_sets = self.machine.status.conditions.get(condition::DAEMON_SETS_READY);
        of_drain.or_else(|| Some(&daemon_sets.filter(|it| it.reason == Reason::WorkloadUnhealthy)?.message))
    }
}

impl Pool<'_> {
    /// The set whose rollout has retired the member.
    pub(super) fn replacing_set(&self, member: &Member) -> Option<usize> {
        let name = member.machine.removal()?.rollout.as_deref()?;
        self.sets.iter().position(|set| set.meta.name() == name)
    }

    /// The write that halts a set, if the health gate has just failed. If the template has changed again meanwhile, that
    /// is an earlier set than the target.
    pub(super) fn halt_if_unhealthy(&self) -> Option<PoolPlan> {
        let (set, message, member) = self.members.iter().find_map(|member| {
            let message = member.gate_failure()?.to_owned();
            let set = if member.machine.removal().is_some() { self.replacing_set(member)? } else { member.set };
            Halt::of(&self.edited[set]).is_none().then_some((set, message, member))
        })?;
        let cause = member.machine.removal().map(|removal| removal.cause.clone()).unwrap_or_default();
        let halt = Halt { time: self.context.now, message, cause, cordoned: self.machines_to_cordon(set) };
        let mut halted = self.edited[set].clone();
        halted.meta.annotate(annotation::HALTED, json!(halt));
        Some(PoolPlan::only(write::update(self.sets[set], halted)))
    }

    /// All of the rollout's new Machines, if the old ones are at least half of the pool. Later in a rollout the new ones
    /// carry the workloads, so only those are cordoned that the strategy can spare, the newest first.
    fn machines_to_cordon(&self, set: usize) -> Vec<String> {
        let params = &self.params;
        let is_staying =
            |member: &&Member| member.machine.meta.deleted.is_none() && !member.machine.status.pool.cordoned;
        let staying: Vec<_> = self.members.iter().filter(is_staying).collect();
        let (mut new, old): (Vec<&Member>, Vec<_>) =
            staying.iter().partition(|it| it.set == set && !it.is_renewed() && !it.was_rolled());
        // When nodes are renewed for their age, the set also has nodes that are neither old nor the rollout's.
        let is_renewal = old.iter().all(|member| member.set == set);
        if is_renewal || 2 * old.len() < params.replicas {
            let needed = params.replicas.saturating_sub(params.bounds.unavailable);
            new.sort_by_key(|member| Reverse(member.machine.meta.created));
            new.truncate(staying.len().saturating_sub(needed));
        }
        new.iter().map(|member| member.name().to_owned()).collect()
    }
}
