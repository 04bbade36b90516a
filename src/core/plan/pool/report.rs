//! What a deployment or set says about itself: counts, conditions, and the one thing that it waits for.

use super::member::{Health, Member};
use crate::{
    api::{
        reason::Reason,
        status::{Activity, Cause, Conditions, Failure, condition},
        time::Time,
    },
    plan::{Event, counted},
};

#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub present: i32,
    pub ready: i32,
    pub available: i32,
    /// Every Machine that exists, including those that are being deleted.
    pub existing: i32,
}

impl Counts {
    pub fn of<'a>(members: impl Iterator<Item = &'a Member<'a>>) -> Self {
        let mut counts = Self::default();
        for member in members {
            counts.existing += 1;
            if member.is_present() {
                counts.present += 1;
                counts.ready += i32::from(member.health >= Health::ReadyNotAvailable);
                counts.available += i32::from(member.is_available());
            }
        }
        counts
    }

    pub fn is_settled_at(self, replicas: i32) -> bool {
        self.available == replicas && self.existing == replicas
    }
}

/// The most severe thing that these members wait for: a current problem, else the set's last failure, else a routine
/// wait.
pub fn waiting_for<'a>(members: impl Iterator<Item = &'a Member<'a>>, last_failure: Option<&Failure>) -> Option<Cause> {
    let causes: Vec<_> = members.filter_map(|member| Some((member, member.waiting_for()?))).collect();
    // Among equally severe causes the oldest Machine's is chosen, so that the message does not change with every plan.
    let first = causes.iter().min_by_key(|(member, cause)| {
        let meta = &member.machine.meta;
        (
            cause.reason.is_routine(),
            cause.reason == Reason::NodeCordoned,
            !member.machine.is_deleting_or_retired() && !member.is_updating(),
            meta.created,
            meta.name(),
        )
    });
    let of_member = first.map(|(member, cause)| {
        let alike = causes.iter().filter(|(_, other)| other.reason == cause.reason).count();
        let others = if alike > 1 { format!(" and {}", counted(alike - 1, "other")) } else { String::new() };
        Cause::new(cause.reason.clone(), format!("Machine {}{others}: {cause}", member.machine.meta.name()))
    });
    let of_failure = last_failure.map(|failure| {
        let attempts = counted(failure.attempts.try_into().unwrap_or(1), "failed attempt");
        Cause::new(
            failure.reason.clone(),
            format!("backing off after {attempts}; Machine {}: {}", failure.machine, failure.message),
        )
    });
    most_severe([of_member, of_failure])
}

/// The first cause that is not routine, or else the first of all.
pub fn most_severe(causes: impl IntoIterator<Item = Option<Cause>>) -> Option<Cause> {
    causes.into_iter().flatten().min_by_key(|cause| cause.reason.is_routine())
}

/// The cause for the Progressing condition. `summary` says how far the pool is, and `waiting` what it waits for. The
/// reason is `activity` unless the wait is a problem or one that the admin has asked for.
pub fn progress(activity: Reason, summary: &str, waiting: Option<Cause>) -> Cause {
    // Outside a rollout nothing measures progress, and `Scaling` covers the wait for minReadySeconds.
    let has_own_reason = |cause: &Cause| {
        cause.reason.is_intended_wait()
            && (activity == Reason::RollingOut || cause.reason == Reason::DoNotDisrupt)
            && activity != Reason::Paused
    };
    match waiting {
        Some(cause) if cause.reason.is_routine() && !has_own_reason(&cause) => {
            Cause::new(activity, format!("{summary}; {cause}"))
        }
        Some(cause) => Cause::new(cause.reason.clone(), format!("{summary}; {cause}")),
        None => Cause::new(activity, summary),
    }
}

pub struct Report {
    pub available: i32,
    /// The fewest available Machines with which the pool counts as Available.
    pub needed: i32,
    /// Whether the pool has all that its spec asks for, and nothing is wrong with that spec.
    pub is_ready: bool,
    pub progress: Cause,
    pub warnings: Vec<Cause>,
}

impl Report {
    /// Sets the conditions, and returns the changes that are worth an Event.
    pub fn write(self, conditions: &mut Conditions, now: Time) -> Vec<Event> {
        let mut events = Vec::new();
        let is_available = self.available >= self.needed;
        let availability = match is_available {
            true => Cause::new(Reason::MinimumReplicasAvailable, ""),
            false => Cause::new(
                Reason::MinimumReplicasUnavailable,
                format!("{} available, {} needed", self.available, self.needed),
            ),
        };
        conditions.set(condition::AVAILABLE, is_available, availability, now);

        let is_routine = self.progress.reason.is_routine();
        if conditions.get(condition::PROGRESSING).is_none_or(|known| known.reason != self.progress.reason) {
            if !is_routine {
                events.push(Event::Warning(self.progress.clone()));
            } else if [Reason::Complete, Reason::Paused].contains(&self.progress.reason) {
                events.push(Event::Normal(self.progress.clone()));
            }
        }
        conditions.set(condition::PROGRESSING, is_routine, self.progress.clone(), now);

        let known = conditions.get(condition::WARNING).map_or("", |known| &known.message);
        events.extend(
            self.warnings.iter().filter(|warning| !known.contains(&warning.message)).cloned().map(Event::Warning),
        );
        let messages: Vec<_> = self.warnings.iter().map(|warning| warning.message.as_str()).collect();
        let reason = self.warnings.first().map_or(Reason::NoWarnings, |warning| warning.reason.clone());
        conditions.set(condition::WARNING, !messages.is_empty(), Cause::new(reason, messages.join(". ")), now);

        conditions.set(condition::READY, self.is_ready, self.progress.clone(), now);
        conditions.set_activity(Activity::of(&self.progress.reason), self.progress, now);
        events
    }
}
