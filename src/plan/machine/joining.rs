//! A Machine whose instance has not registered a Node: finding out why, and giving up in the end.

use std::{sync::Arc, time::Duration};

use super::{MachineStep, Pass, binding, living::stopped, name_holder};
use crate::{
    api::{
        reason::Reason,
        status::{Cause, condition},
        time::{Time, minutes, seconds, spelled},
    },
    plan::{
        instance::{Instance, State},
        inventory::{Sighting, VISIBILITY_LAG},
        write,
    },
};

/// A healthy node registers in about two minutes.
const LATE_AFTER: Duration = minutes(3);

impl Pass<'_> {
    fn patience(&self) -> Duration {
        self.context.join_timeout.map_or(LATE_AFTER, |timeout| (timeout / 2).min(LATE_AFTER))
    }

    pub(super) fn is_late(&mut self) -> bool {
        self.plan.recheck.reached(self.machine.born() + self.patience(), self.context.now)
    }

    pub(super) fn await_node(&mut self, id: &str, instance: Option<&Arc<Instance>>) {
        let known_cause = stopped(instance).or_else(|| self.free_node_name());
        if !self.is_late() {
            return self.report(known_cause.unwrap_or_else(binding::waiting_for_node));
        }
        let now = self.context.now;
        let deadline =
            self.context.join_timeout.map(|timeout| self.machine.born().max(self.context.watching_since) + timeout);
        let passed_deadline = deadline.filter(|deadline| self.plan.recheck.reached(*deadline, now));

        let Some(entry) = self.entry(id).filter(|_| instance.is_some()) else {
            // With no word from EC2 there is no console to read, and no ground for giving up.
            return self.report(self.trouble().unwrap_or_else(binding::waiting_for_node));
        };
        let pause = (self.patience() / 3).max(seconds(2)).max(now.since(self.machine.born()) / 10);
        let read_at = entry.console.as_ref().map(|(at, _)| *at);
        // The last reading comes after the deadline, so that the cause on record is the final one.
        let is_stale = |at: Time| {
            passed_deadline.is_some_and(|deadline| at < deadline) || self.plan.recheck.reached(at + pause, now)
        };
        if read_at.is_none_or(is_stale) {
            return self.plan.steps.push(MachineStep::ReadConsole(id.to_owned()));
        }
        if passed_deadline.is_some() && !self.is_sure_of_node() {
            return;
        }
        let finding = known_cause.or_else(|| entry.console.as_ref()?.1.clone());
        let cause = finding.unwrap_or_else(|| {
            Cause::new(Reason::NodeLate, "its console shows nothing; check the image and the subnet's route out")
        });
        match (passed_deadline, self.context.join_timeout) {
            (Some(_), Some(timeout)) if self.trouble().is_none() => {
                self.fail(Cause::new(
                    cause.reason.clone(),
                    format!("instance {id} did not join within {}: {cause}", spelled(timeout)),
                ));
            }
            _ => self.set(
                condition::READY,
                false,
                Cause::new(cause.reason.clone(), format!("instance {id} is late to join: {cause}")),
            ),
        }
    }

    /// EC2 reuses addresses, and so names. A Node that holds this one is deleted once its instance is known to be gone.
    fn free_node_name(&mut self) -> Option<Cause> {
        let holder = name_holder(self.snapshot, &self.machine)?;
        let sighting = holder.instance_id().and_then(|id| self.entry(id)).map(|entry| &entry.sighting);
        let is_stale = match sighting {
            Some(Sighting::Present { instance, .. }) => instance.state == State::Terminated,
            // A young Node may be that of a new instance which took the name over from this Machine's.
            Some(Sighting::Absent { at }) => !holder.is_ready() && *at >= holder.meta.created + VISIBILITY_LAG,
            Some(Sighting::Unseen) => return None,
            None => false,
        };
        if is_stale {
            self.write(Some(write::delete(holder)));
            return None;
        }
        let name = holder.meta.name();
        Some(Cause::new(
            Reason::NodeNameTaken,
            format!("another instance's Node is named {name}; delete that Node if it is stale"),
        ))
    }
}
