//! After a halt, gets the failed pods back onto proven nodes.
//!
//! The failed nodes that the pool can spare are cordoned, and the others repel pods as outdated nodes do. For as long as a
//! failed pod finds no proven node, failed nodes are replaced by proven ones.

use std::cmp::Reverse;

use super::{
    Facts, Gate, Trust,
    record::{Halt, Until},
};
use crate::{
    api::{
        disruption::Step,
        names::{annotation, taint},
        reason::Reason,
        status::{Cause, WorkloadRef, condition},
        time::Time,
    },
    plan::{
        machine::requests::Removal,
        pods::{Pod, STABLE_AFTER},
        pool::member::{Lifecycle, Member},
    },
};

impl Halt {
    /// Whether the pod belongs to what has failed. While a revision is on trial, the working pods of the others do not.
    fn covers(&self, pod: &Pod) -> bool {
        let Some(id) = pod.workload.as_ref().filter(|id| self.subjects.contains(id)) else { return false };
        let Until::Trial(revisions) = &self.until else { return true };
        let mut on_trial = revisions.iter().filter(|it| it.workload == *id).peekable();
        // The pod on trial may need the volume that this one has.
        let is_in_the_way = !pod.is_serving() || pod.is_daemon() || !pod.claims.is_empty();
        is_in_the_way || on_trial.peek().is_none() || on_trial.any(|it| it.revision == pod.revision)
    }
}

impl<'a> Gate<'a> {
    pub(super) fn step_back(&mut self) {
        for set in 0..self.facts.sets.len() {
            // The members show a halt only once it is stored.
            if Halt::of(&self.facts.sets[set]).is_some() {
                self.add_excused_pods(set);
                let Some(halt) = self.halt_of(set) else { continue };
                self.note_volume_zones(&halt);
                let at_rest = self.step_back_from(set, &halt);
                self.reconsider(set, halt, at_rest);
            }
        }
        // A budget would keep the pods that fail on an untried node for ever, and with them the node.
        let survey = self.facts.survey;
        let is_leaving = |member: &Member| {
            let is_drained = member.lifecycle == Lifecycle::Retired || member.machine.is_drained_for_update();
            member.trust != Trust::Proven && is_drained && member.is_cordoned()
        };
        // A pod that tolerates the cordon may come back, and is then left to end with the instance.
        let may_move = |pod: &Pod| {
            let began = self.member_with(pod).and_then(|it| it.machine.disruption()).map(|it| it.time);
            !pod.tolerates_cordon || Some(pod.created) < began
        };
        let mut removals = Vec::new();
        for id in survey.by_workload.keys().filter(|id| !id.is_daemon_set() && !self.facts.is_paused) {
            let failing = self.failing_pods(id).into_iter().map(|(pod, _)| pod).filter(|pod| !pod.is_serving());
            let stuck = failing.filter(|pod| may_move(pod) && self.member_with(pod).is_some_and(is_leaving));
            removals.extend(stuck.map(|pod| (pod.clone(), Removal::Delete)));
        }
        self.verdict.pod_removals.extend(removals);
    }

    /// A pod that its workload's earlier sickness excuses is no evidence, and may still fail only because of its node.
    fn add_excused_pods(&mut self, set: usize) {
        for id in self.facts.survey.by_workload.keys().filter(|id| !id.is_daemon_set()) {
            if self.has_failing_pod(id, Trust::Failed) {
                self.halt(set, |halt| &mut halt.subjects, id, "", Until::Retry);
            }
        }
    }

    fn note_volume_zones(&mut self, halt: &Halt) {
        let Facts { survey, destinations, .. } = self.facts;
        let pods = halt.subjects.iter().chain(&halt.unschedulable).flat_map(|id| survey.pods_of(id));
        let volumes = pods.filter(|pod| pod.why_unschedulable.is_some()).flat_map(|pod| survey.volumes.of(pod));
        let zones = volumes.filter(|it| it.is_zonal()).filter_map(|it| it.zone());
        self.verdict.volume_zones.extend(zones.filter(|zone| !destinations.policy.evacuates(zone)).map(str::to_owned));
    }

    /// Whether a pod that does not fail by itself fails on a node with this trust.
    pub(super) fn has_failing_pod(&self, id: &WorkloadRef, trust: Trust) -> bool {
        let baseline = self.baseline(id);
        let mut failing =
            self.examine(id).into_iter().filter(|(pod, symptom)| symptom.is_some() && self.trust(pod) == Some(trust));
        failing.any(|(pod, symptom)| !baseline.explains(pod, symptom))
    }

    /// Returns since when it has had nothing more to do, if it has not.
    fn step_back_from(&mut self, set: usize, halt: &Halt) -> Option<Time> {
        let survey = self.facts.survey;
        let failed_pods = |member: &Member<'a>| {
            let pods = member.node.into_iter().flat_map(|node| survey.pods_on(node.meta.name()));
            pods.filter(|pod| halt.covers(pod)).collect::<Vec<_>>()
        };
        let has_failed_itself = |member: &Member<'a>| {
            let is_named = member.node.is_some_and(|node| halt.subjects.contains(&WorkloadRef::node(node.meta.name())));
            is_named || failed_pods(member).iter().any(|pod| pod.is_daemon())
        };
        let failed = self.members().filter(|(_, it)| it.set == set && it.trust == Trust::Failed && it.is_present());
        let mut failed: Vec<_> = failed.collect();
        failed.sort_by_key(|(_, it)| {
            (!has_failed_itself(it) && failed_pods(it).is_empty(), Reverse(it.machine.meta.created))
        });

        let available = self.members().filter(|(_, it)| it.is_present() && it.is_available()).count();
        let (mut spare, mut is_stuck) = (available.saturating_sub(self.facts.replicas), self.missing_nodes() > 0);
        let chance = self.last_chance(halt);
        for (index, member) in &failed {
            let is_cordoned = member.machine.status.pool.cordoned;
            if !is_cordoned && (!member.is_available() || spare > 0) {
                spare -= usize::from(member.is_available());
                self.status(*index).pool.cordoned = true;
                continue;
            }
            let pods: Vec<_> = failed_pods(member).into_iter().filter(|pod| pod.is_followed).collect();
            let may_move = |pod: &&&Pod| Some(pod.created) < chance || (is_cordoned && !pod.tolerates_cordon);
            let movable: Vec<_> = pods.iter().filter(may_move).collect();
            // A DaemonSet takes a new revision to no proven node while its pod fails here.
            let is_in_the_way = !is_cordoned || matches!(halt.until, Until::Trial(_));
            is_stuck |= movable.len() < pods.len() || (is_in_the_way && has_failed_itself(member));
            if chance.is_some() && !self.facts.is_paused {
                let removal = |pod: &Pod| if pod.is_serving() { Removal::Evict } else { Removal::Delete };
                let unprotected = movable.iter().filter(|pod| !pod.is_serving() || !pod.is_protected(self.now));
                self.verdict.pod_removals.extend(unprotected.map(|pod| (Pod::clone(pod), removal(pod))));
            }
            if is_cordoned {
                let cause = match pods.is_empty() {
                    true => Cause::new(Reason::SteppedBack, ""),
                    false => Cause::new(Reason::SteppingBack, "moving the failed pods back to the old nodes"),
                };
                self.set_condition(*index, condition::CORDONED, true, cause);
            }
        }

        let is_moving = |(index, it): (usize, &Member)| {
            let is_cordoned_now =
                self.verdict.statuses.get(&index).is_some_and(|status| status.pool != it.machine.status.pool);
            // The next failed node may make the room that a blocked drain needs.
            let is_blocked = it.trust == Trust::Failed && self.is_drain_blocked(it);
            (it.is_in_rollout() && !is_blocked) || is_cordoned_now || (it.trust == Trust::Proven && it.is_on_its_way())
        };
        let is_stuck_on_its_way_back = |(_, it): &(usize, &Member)| it.is_updating() && self.is_drain_blocked(it);
        let lacks_node = survey.by_workload.keys().any(|id| self.lacks_node(id, halt));
        let needs_node = lacks_node && failed.iter().any(is_stuck_on_its_way_back);
        let at_rest = chance.filter(|_| !self.facts.is_paused && !self.members().any(is_moving));
        self.verdict.needs_extra_node |= needs_node;
        if (is_stuck || lacks_node) && at_rest.is_some() {
            // A node with a local volume stays, so choosing it would keep the others from making room,
            // unless it can go back in place.
            let Facts { updatable, destinations, .. } = self.facts;
            failed.retain(|(index, it)| updatable.contains(index) || destinations.local_volume(it.machine).is_none());
            let (cordoned, others): (Vec<_>, Vec<_>) =
                failed.iter().partition(|(_, it)| it.machine.status.pool.cordoned);
            let chosen = if cordoned.is_empty() { &others[..others.len().min(1)] } else { &cordoned };
            self.verdict.to_replace.extend(chosen.iter().map(|(index, _): &(usize, &Member)| *index));
        }
        at_rest
    }

    /// Whether its drain has had pods to remove for the gate's duration, beyond the grace periods of those that are stopping.
    /// The step alone does not tell, because the drain notices only at its next round that the last pod has left.
    fn is_drain_blocked(&self, member: &Member) -> bool {
        let pods = member.node.and_then(|node| self.facts.survey.by_node.get(node.meta.name()));
        let to_remove = pods.into_iter().flatten().filter(|pod| !pod.belongs_to_node);
        let due_since = to_remove.map(|pod| pod.deleted.unwrap_or(pod.created)).max();
        let drain = member.machine.disruption().filter(|it| it.step == Step::Draining);
        drain.zip(due_since).is_some_and(|(drain, since)| self.has_run_out(since.max(drain.step_time), self.now))
    }

    /// When a pod last got a better node to go to. `None` while the Nodes do not show the halt yet, so that a pod which
    /// was moved now could land on a failed node again.
    fn last_chance(&self, halt: &Halt) -> Option<Time> {
        let shows_halt = |(_, member): (usize, &Member)| {
            member.node.is_none_or(|node| match member.trust {
                _ if member.machine.meta.deleted.is_some() => true,
                Trust::Failed if member.machine.status.pool.cordoned => node.unschedulable,
                Trust::Failed => node.taints.iter().any(|it| it.key == taint::OUTDATED),
                _ if node.meta.annotation(annotation::CORDONED).is_none() => true,
                _ if member.was_rolled() => member.set != self.facts.target && !self.is_halted(self.facts.target),
                _ => member.machine.disruption().is_some(),
            })
        };
        let proven = self.members().filter(|(_, it)| it.trust == Trust::Proven && it.is_available());
        let latest = proven.filter_map(|(_, it)| Some(it.machine.ready_since(it.node?))).fold(halt.time, Time::max);
        self.members().all(shows_halt).then_some(latest)
    }

    /// Whether a pod may have no node because of the failed ones. A hard spread counts even those that are cordoned.
    fn lacks_node(&self, id: &WorkloadRef, halt: &Halt) -> bool {
        let mut pods = self.facts.survey.pods_of(id).filter(|pod| pod.why_unschedulable.is_some() && pod.is_followed);
        let baseline = self.baseline(id);
        let allowed = if halt.subjects.contains(id) {
            0
        } else {
            let is_sick = |(pod, symptom): &(&Pod, Option<_>)| symptom.is_some() && !baseline.explains(pod, *symptom);
            let sick = self.examine(id).into_iter().filter(is_sick).count();
            baseline.unready.saturating_sub(self.missing_pods(id, &baseline) + sick)
        };
        // The scheduler tries a pod again within seconds of a change to a Node.
        self.now >= halt.time + STABLE_AFTER && (pods.clone().count() > allowed || pods.any(|pod| pod.has_hard_spread))
    }
}
