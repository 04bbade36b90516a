//! Stores on each Machine why it is to leave, and begins the removals that sizing has chosen.

use std::collections::BTreeMap;

use super::{
    Pool, State,
    causes::{DisruptionCause, scale_down},
    children,
    member::{Lifecycle, Member},
};
use crate::{
    api::{
        disruption::{Disruption, Method, Step},
        policy::Policy,
        reason::Reason,
        status::{Cause, MachineStatus},
        update::Update,
    },
    plan::{
        Event, counted, listed,
        write::{self, Write},
    },
};

impl Pool<'_> {
    /// The writes that must come before any Machine is created, by the member's index. A cause whose replacement is about
    /// to be launched is among them, because after a restart that replacement would otherwise look like a surplus.
    pub(super) fn begin_removals(&mut self, removals: &[(usize, Method)]) -> BTreeMap<usize, Write> {
        let has_new_node = self.members_of(self.params.target).any(Member::is_available);
        let removals =
            removals.iter().filter_map(|(index, method)| Some((*index, self.removal(*index, *method, has_new_node)?)));
        let replaced =
            self.members.iter().enumerate().filter(|(_, it)| it.lifecycle == Lifecycle::Replaced(Method::ReplaceFirst));
        let noted = replaced.filter_map(|(index, it)| Some((index, self.wanted_disruption(it, &it.machine.status)?)));
        let noted = noted.filter(|(index, wanted)| !DisruptionCause::of(wanted).is_stored_on(&self.members[*index]));
        let begun: BTreeMap<_, _> = noted.chain(removals).collect();
        self.plan.events.extend(self.announce(&begun));

        let policy = Policy::inherited_by_machines(&self.meta.annotations);
        let store = |(index, disruption): (usize, Disruption)| {
            let write = write::edit(self.members[index].machine, |machine| {
                let followed = self.verdict.followed.get(&index).filter(|_| disruption.method.is_rollout());
                machine.status.drain.workloads = followed.cloned().unwrap_or_default();
                if let Some(to) = self.members[index].destination.filter(|_| disruption.method == Method::Update) {
                    let machine_set = self.sets[to.set].meta.name().to_owned();
                    let id = children::update_id(machine, &machine_set, self.context.now);
                    machine.status.update =
                        Some(Box::new(Update { id, machine_set, drains: to.drains, failure: None }));
                }
                (machine.status.disruption, machine.status.pool.policy) = (Some(Box::new(disruption)), policy.clone());
            });
            Some((index, write?))
        };
        let mut writes: BTreeMap<_, _> = begun.into_iter().filter_map(store).collect();
        // A Machine's reconciler deletes it, unless it has to ignore that Machine.
        for (index, Member { machine, .. }) in self.members.iter().enumerate() {
            if machine.removal().is_some() && machine.is_ignored() && machine.meta.deleted.is_none() {
                writes.insert(index, write::delete(machine));
            }
        }
        writes
    }

    fn removal(&self, index: usize, method: Method, has_new_node: bool) -> Option<Disruption> {
        let member = &self.members[index];
        let (cause, message) = match method {
            Method::Shrink => (DisruptionCause::ScaleDown, scale_down::message(member)),
            _ => member.finding(method).map(|finding| (finding.cause, finding.message.as_str()))?,
        };
        // Without a new node, a Machine goes only to make room for one. Without pods, it would show nothing.
        let can_show = has_new_node && (self.has_followed_pods(member) || !self.lacks_evidence());
        let is_of_template = cause == DisruptionCause::InPlaceUpdate || (cause == DisruptionCause::Rollout && can_show);
        let may_be_canary = is_of_template && member.machine.has_joined() && !member.machine.status.pool.cordoned;
        Some(Disruption {
            rollout: method.is_rollout().then(|| self.sets[self.params.target].meta.name().to_owned()),
            canary: may_be_canary && self.awaits_canary(),
            // Nothing can hold these, so they are deleted without a further write.
            committed: cause.is_forced()
                || (member.node.is_none() && method != Method::Update)
                || (method == Method::Shrink && member.is_marked()),
            ..Disruption::new(cause, message, method, Step::Due, self.context.now)
        })
    }

    /// What a Machine should store if its removal does not begin in this plan.
    pub(super) fn wanted_disruption(&self, member: &Member, status: &MachineStatus) -> Option<Disruption> {
        let stored = status.disruption.as_deref();
        if member.is_updating() {
            return Some(Disruption { canary: self.is_canary(member), ..stored?.clone() });
        }
        if !member.machine.is_deleting_or_retired() {
            let finding = member.strongest().filter(|finding| finding.method <= Method::ReplaceFirst)?;
            let time = stored.filter(|_| finding.cause.is_stored_on(member)).map_or(self.context.now, |it| it.time);
            return Some(Disruption::new(finding.cause, &finding.message, finding.method, Step::Waiting, time));
        }
        let mut removal = Disruption { canary: self.is_canary(member), ..stored?.clone() };
        // A drain whose cause has ended goes on for another one.
        let has_ended = !member.findings.iter().any(|finding| finding.cause.is_stored_on(member));
        let may_change = has_ended && self.params.state == State::Rolling && !DisruptionCause::of(&removal).is_forced();
        if let Some(finding) = member.finding(removal.method).filter(|_| may_change) {
            (removal.cause, removal.message) = (finding.cause.to_string(), finding.message.clone());
        }
        Some(removal)
    }

    fn announce(&self, begun: &BTreeMap<usize, Disruption>) -> Vec<Event> {
        let mut groups = BTreeMap::<_, (&Disruption, Vec<_>)>::new();
        for (index, it) in begun {
            groups
                .entry((it.step, it.method, &it.cause))
                .or_insert((it, Vec::new()))
                .1
                .push(self.members[*index].name());
        }
        let events = groups.into_values().filter_map(|(it, names)| {
            let (count, names, cause, why) = (counted(names.len(), "Machine"), listed(names), &it.cause, &it.message);
            let removing = || format!("removing {count}: {names} ({cause}): {why}");
            Some(match (it.step, it.method) {
                (Step::Waiting, _) if DisruptionCause::of(it) != DisruptionCause::Repair => return None,
                (Step::Waiting, _) => Event::Warning(Cause::new(
                    Reason::Repairing,
                    format!("{names}: {why}; launching a replacement first"),
                )),
                (_, Method::Update) => {
                    let message = format!("updating {count} in place: {names} ({cause}): {why}");
                    Event::Normal(Cause::new(Reason::InPlaceUpdate, message))
                }
                (_, Method::Roll) => Event::Normal(Cause::new(Reason::Rollout, removing())),
                (_, Method::Shrink) => Event::Normal(Cause::new(Reason::ScaleDown, removing())),
                _ => Event::Warning(Cause::new(Reason::Replacing, format!("replacing {names} ({cause}): {why}"))),
            })
        });
        events.collect()
    }
}
