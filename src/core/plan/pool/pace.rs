//! Whether a rollout may take its next step: the health gate's halt, the order of pools, the window and the canary.

use std::{collections::BTreeSet, time::Duration};

use super::{Pool, halt::Halt, member::Member};
use crate::{
    api::{
        deployment::MachineDeployment,
        names::annotation,
        object::Key,
        policy::Canary,
        problem::annotation_field,
        reason::Reason,
        status::{Cause, condition},
        time::seconds,
    },
    plan::{Event, snapshot::Snapshot},
};

/// One commit may change several pools, which reach the cluster a few seconds apart and in any order.
const CHANGES_ARRIVE_WITHIN: Duration = seconds(30);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Pace {
    #[default]
    Free,
    /// One new node may start, and one old node may be drained once that is available.
    Canary,
    /// No step starts. One that is under way goes on.
    Held,
    /// No step starts, and any Machine that the pool needs has the template that it had before.
    Halted,
}

/// The pools that must finish before this one, directly or by way of others.
pub fn earlier_pools<'a>(
    snapshot: &'a Snapshot,
    deployment: &MachineDeployment,
) -> Result<Vec<&'a MachineDeployment>, Cause> {
    let invalid =
        |why: String| Cause::new(Reason::InvalidSpec, format!("{}: {why}", annotation_field(annotation::ROLL_AFTER)));
    let (mut earlier, mut seen) = (Vec::new(), BTreeSet::new());
    let mut to_visit: Vec<_> =
        deployment.spec.policy.roll_after.iter().map(|name| (deployment.meta.name(), name)).collect();
    while let Some((named_by, name)) = to_visit.pop() {
        if name == deployment.meta.name() {
            return Err(invalid(format!(
                "makes a cycle, because {named_by} rolls after {name}; remove one of the names"
            )));
        }
        match snapshot.deployments.get(&Key::new(&deployment.meta.key.namespace, name)) {
            Some(pool) if seen.insert(name) => {
                to_visit.extend(pool.spec.policy.roll_after.iter().map(|name| (pool.meta.name(), name)));
                earlier.push(&**pool);
            }
            None if named_by == deployment.meta.name() => {
                return Err(invalid(format!(
                    "this namespace has no MachineDeployment {name}; correct or remove the name"
                )));
            }
            _ => {}
        }
    }
    Ok(earlier)
}

/// Its last new nodes must be available too, and they are not if it lets old nodes go first.
fn has_finished(pool: &MachineDeployment) -> bool {
    pool.is_observed() && pool.status.rollout.is_none()
}

impl Pool<'_> {
    /// The pace of the deployment's rollout to `target`. Unless that is `Free`, it also sets what the pool waits for.
    pub(super) fn pace(&mut self, deployment: &MachineDeployment, target: usize) -> Pace {
        if let Some(halt) = Halt::of(&self.edited[target]) {
            let message = format!(
                "stepped back and halted: {}; change the template, or run `drover rollout resume`",
                halt.message
            );
            self.paced_by = Some(Cause::new(Reason::WorkloadUnhealthy, message));
            return Pace::Halted;
        }
        // Renewals for age have their own window, and need no canary, because their template has worked.
        if !self.members.iter().any(|member| member.set != target && (member.is_present() || member.was_rolled())) {
            return Pace::Free;
        }
        let canary = self.canary(target);
        self.paced_by = self.earlier_pool(deployment, target).or_else(|| self.closed_window()).or(self.paced_by.take());
        match &self.paced_by {
            Some(cause) if cause.reason != Reason::Canary => Pace::Held,
            _ => canary,
        }
    }

    fn earlier_pool(&mut self, deployment: &MachineDeployment, target: usize) -> Option<Cause> {
        let earlier = earlier_pools(self.snapshot, deployment).ok().filter(|pools| !pools.is_empty())?;
        if let Some(pool) = earlier.iter().find(|pool| !has_finished(pool)) {
            return Some(Cause::new(
                Reason::WaitingForPool,
                format!("waiting for the rollout of pool {}", pool.meta.name()),
            ));
        }
        let revision = i64::try_from(self.edited[target].revision()).unwrap_or_default();
        let rollout = deployment.status.rollout.as_ref().filter(|rollout| rollout.revision == revision);
        let start = rollout.map_or(self.context.now, |rollout| rollout.start_time) + CHANGES_ARRIVE_WITHIN;
        let message = format!("waiting until {start}, in case the pools in drover/roll-after are changed too");
        (!self.plan.requeue.reached(start, self.context.now)).then(|| Cause::new(Reason::WaitingForPool, message))
    }

    fn closed_window(&mut self) -> Option<Cause> {
        let opens = self.spec.policy.rollout_window.as_ref()?.closed_until(self.context.now)?;
        self.plan.requeue.at(opens);
        Some(Cause::new(Reason::OutsideRolloutWindow, format!("the rollout window opens at {opens}")))
    }

    /// The canary of an earlier template shows nothing about this one.
    pub(super) fn is_canary_for(&self, member: &Member, target: usize) -> bool {
        member.machine.status.pool.canary && self.awaits_canary(target) && self.replacing_set(member) == Some(target)
    }

    fn awaits_canary(&self, target: usize) -> bool {
        self.spec.policy.canary.is_some() && self.edited[target].meta.annotation(annotation::CANARY_PASSED).is_none()
    }

    fn canary(&mut self, target: usize) -> Pace {
        if !self.awaits_canary(target) {
            return Pace::Free;
        }
        let watched_since =
            self.members.iter().filter(|member| self.is_canary_for(member, target)).find_map(|member| {
                let conditions = &member.machine.status.conditions;
                let drained = conditions.since(condition::DRAINED, true)?;
                let recovered = conditions
                    .get(condition::WORKLOADS_RECOVERED)
                    .map_or(Some(drained), |it| it.last_transition_time.filter(|_| it.holds()))?;
                Some(drained.max(recovered).max(self.context.watching_since))
            });
        let message = match (watched_since, self.spec.policy.canary) {
            (Some(since), Some(Canary::For(length))) if self.plan.requeue.reached(since + length, self.context.now) => {
                self.edited[target].meta.annotate(annotation::CANARY_PASSED, true);
                self.plan.events.push(Event::Normal(Cause::new(Reason::Canary, "the canary has passed")));
                return Pace::Canary;
            }
            (Some(since), Some(Canary::For(length))) => {
                format!("watching the canary's workloads until {}", since + length)
            }
            (Some(_), _) => "the canary's workloads are healthy; go on with `drover rollout resume`".to_owned(),
            (None, _) => return Pace::Canary,
        };
        self.paced_by = Some(Cause::new(Reason::Canary, message));
        Pace::Canary
    }
}
