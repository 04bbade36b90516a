//! Pools: a MachineDeployment with all its sets, or a lone MachineSet. One plan covers a whole pool.

mod children;
pub mod deployment;
mod healing;
pub mod lone_set;
mod member;
mod report;
mod sizing;
#[cfg(test)]
mod tests;

use std::{collections::BTreeSet, sync::Arc};

use member::{Health, Member, Standing};
use report::{Counts, Report};
use sizing::{Goal, Removal, SetState, Sizing};

use super::{
    Context, Note, Recheck, counted, listed,
    pins::Pins,
    reason, skew,
    snapshot::Snapshot,
    write::{self, Write},
};
use crate::api::{
    deployment::Bounds,
    machine::Machine,
    machine_set::{MachineSet, PoolSpec},
    names::annotation,
    object::Meta,
    policy::Policy,
    status::{Cause, PoolNotes, Predecessor, condition},
    time::spelled,
};

/// Bounds the work of one pass, so that a large pool notices an edit while it is growing.
const MOST_WRITES_PER_STAGE: usize = 250;

#[derive(Debug, Default)]
pub struct PoolPlan {
    /// The writes of a stage may be made in any order. A stage starts only when all before it have succeeded.
    pub stages: Vec<Vec<Write>>,
    /// The plan adopts objects or makes a set. The cache may show the children going before it shows that the pool
    /// is, so the plan is safe only if a live read finds the pool unchanged.
    pub needs_live_pool: bool,
    /// A scale-down has chosen Machines by itself. The cache may show `replicas` lowered before it shows the mark that
    /// came first, so the plan must be made again after a live read of the marks.
    pub needs_live_marks: bool,
    pub notes: Vec<Note>,
    pub recheck: Recheck,
}

/// Why the API server refused a write of an earlier plan. The pool's status shows it until a plan succeeds.
#[derive(Clone, Debug)]
pub struct Obstacle {
    pub cause: Cause,
    /// It has only just happened, so this plan reports it and attempts nothing.
    pub is_fresh: bool,
}

impl PoolPlan {
    fn only(writes: impl IntoIterator<Item = Write>) -> Self {
        Self { stages: vec![writes.into_iter().collect()], ..Self::default() }
    }

    fn adopting(writes: Vec<Write>) -> Option<Self> {
        (!writes.is_empty()).then(|| Self { needs_live_pool: true, ..Self::only(writes) })
    }
}

/// How a pool is to be sized in this pass.
struct Course {
    replicas: usize,
    former_replicas: usize,
    bounds: Bounds,
    target: usize,
    is_rolling: bool,
    /// Whether policies may replace nodes.
    may_heal: bool,
}

/// One pass over a pool.
struct Pool<'a> {
    snapshot: &'a Snapshot,
    context: &'a Context,
    meta: &'a Meta,
    spec: &'a PoolSpec,
    /// Lowest revision first.
    sets: Vec<&'a Arc<MachineSet>>,
    /// The sets as they should be.
    edited: Vec<MachineSet>,
    members: Vec<Member<'a>>,
    /// What holds the pool up, other than its Machines.
    hindrance: Option<Cause>,
    plan: PoolPlan,
}

impl<'a> Pool<'a> {
    fn new(
        snapshot: &'a Snapshot,
        context: &'a Context,
        meta: &'a Meta,
        spec: &'a PoolSpec,
        sets: Vec<&'a Arc<MachineSet>>,
    ) -> Self {
        let mut plan = PoolPlan::default();
        let members = Member::all(snapshot, &sets, spec, context.now, &mut plan.recheck);
        let edited = sets.iter().map(|set| MachineSet::clone(set)).collect();
        Self { snapshot, context, meta, spec, sets, edited, members, hindrance: None, plan }
    }

    fn members_of(&self, set: usize) -> impl Iterator<Item = &Member<'a>> + Clone {
        self.members.iter().filter(move |member| member.set == set)
    }

    /// Records new failures on the sets. Returns whether there was one: it must be stored before its Machine goes.
    fn note_failures(&mut self) -> bool {
        let mut is_news = false;
        for index in 0..self.sets.len() {
            let failure = healing::last_failure(self.sets[index], self.members_of(index), self.context.now);
            is_news |= failure.is_some() && failure != self.sets[index].status.last_failure;
            let has_joined = self.members_of(index).any(|member| member.machine.has_joined());
            self.edited[index].status.proven |= has_joined;
            self.edited[index].status.last_failure = failure;
        }
        is_news
    }

    /// Plans the Machines' writes and the sets' sizes.
    fn steer(&mut self, course: &Course) {
        if self.note_failures() {
            return;
        }
        let (now, policy) = (self.context.now, &self.spec.policy);
        let is_renewing = course.is_rolling && healing::expire(&mut self.members, policy, now, &mut self.plan.recheck);
        // A kubelet setting that cannot be read must not reach a node as its default.
        let has_valid_settings = crate::api::kubelet_settings::KubeletSettings::read(&self.meta.annotations).is_ok();
        let mut states = Vec::new();
        for set in &self.edited {
            let failure = set.status.last_failure.as_ref();
            let is_rested =
                failure.is_none_or(|failure| self.plan.recheck.reached(healing::next_attempt(failure), now));
            let is_alive = set.meta.deleted.is_none();
            // A deployment's set may carry old copies of its annotations, which no Machine gets.
            let is_valid = if set.deployment_key().is_some() {
                set.spec.has_valid_template
            } else {
                set.spec.problems.0.is_empty()
            };
            states.push(SetState {
                replicas: set.spec.replicas.filter(|_| is_alive).and_then(|count| count.try_into().ok()).unwrap_or(0),
                works: set.status.proven && failure.is_none(),
                may_create: is_alive && is_rested && has_valid_settings && is_valid,
            });
        }
        let goal = Goal {
            replicas: course.replicas,
            former_replicas: course.former_replicas,
            bounds: course.bounds,
            target: course.target,
            is_rolling: course.is_rolling,
            is_renewing,
            delete_policy: policy.delete_policy.or(self.sets[course.target].delete_policy).unwrap_or_default(),
            is_autoscaled: policy.is_autoscaled,
            sets: &states,
        };
        let sizing = sizing::size(&goal, &self.members);
        for (set, replicas) in self.edited.iter_mut().zip(&sizing.replicas) {
            set.spec.replicas = (*replicas).try_into().ok();
        }
        let for_autoscaler = sizing.held_for_autoscaler.map(|index| autoscaler_hold(&self.members[index]));
        self.hindrance = sizing.held_for_zone.map(|index| zone_hold(&self.members[index])).or(for_autoscaler);

        let mut touched = BTreeSet::new();
        let mut removals = self.remove(&sizing, &mut touched);
        if let Some(after) = policy.repair_after.filter(|_| course.may_heal) {
            removals.extend(self.repair(after, &mut touched));
        }
        let creations = self.create(&sizing, course);
        let upkeep = self.upkeep(&sizing, course, &touched);
        self.plan.stages = vec![removals, creations, upkeep];
    }

    fn names(&self, indexes: impl IntoIterator<Item = usize>) -> String {
        listed(indexes.into_iter().map(|index| self.members[index].machine.meta.name()))
    }

    fn remove(&mut self, sizing: &Sizing, touched: &mut BTreeSet<usize>) -> Vec<Write> {
        let mut writes = Vec::new();
        for why in [Removal::ScaleDown, Removal::Rollout] {
            let reason = why.name();
            let chosen: Vec<_> =
                sizing.retire.iter().filter(|(_, other)| *other == why).map(|(index, _)| *index).collect();
            let is_a_choice = why == Removal::ScaleDown && sizing.replicas.iter().any(|count| *count > 0);
            self.plan.needs_live_marks |= is_a_choice && chosen.iter().any(|index| !self.members[*index].is_marked());
            let retire = |machine: &mut Machine| machine.status.pool.retired = Some(reason.to_owned());
            writes.extend(chosen.iter().filter_map(|index| write::edit(self.members[*index].machine, retire)));
            if !chosen.is_empty() {
                let message =
                    format!("removing {}: {}", counted(chosen.len(), "Machine"), self.names(chosen.iter().copied()));
                self.plan.notes.push(Note::Normal(Cause::new(reason, message)));
            }
            touched.extend(chosen);
        }
        let dead = self.members.iter().enumerate().filter(|(_, member)| member.standing == Standing::Dead);
        let replaced: Vec<_> = dead.map(|(index, _)| index).chain(sizing.replaced.iter().copied()).collect();
        if let Some(first) = replaced.first().map(|index| self.members[*index].machine) {
            let noted =
                || first.meta.annotation(annotation::INTERRUPTED).or(first.meta.annotation(annotation::REPLACE));
            let why = first.status.failure_message.as_deref().or_else(noted).unwrap_or_default();
            let message = format!("replacing {}: {why}", self.names(replaced.iter().copied()));
            self.plan.notes.push(Note::Warning(Cause::new("Replacing", message)));
        }
        writes.extend(replaced.iter().map(|index| write::delete_if_unchanged(self.members[*index].machine)));
        touched.extend(replaced);
        writes
    }

    fn repair(&mut self, after: std::time::Duration, touched: &mut BTreeSet<usize>) -> Vec<Write> {
        let mut repairs = healing::repairs(self.snapshot, &self.members, after, self.context, &mut self.plan.recheck);
        self.hindrance = repairs.stopped.or(self.hindrance.take());
        repairs.due.retain(|index| touched.insert(*index));
        let why = format!("unhealthy for {}", spelled(after));
        if !repairs.due.is_empty() {
            let message = format!("{}: {why}; launching a replacement first", self.names(repairs.due.iter().copied()));
            self.plan.notes.push(Note::Warning(Cause::new("Repairing", message)));
        }
        let doom =
            |index: &usize| write::edit(self.members[*index].machine, |it| it.meta.annotate(annotation::REPLACE, &why));
        repairs.due.iter().filter_map(doom).collect()
    }

    /// Those that have left or are leaving and have no replacement, then those that a rollout takes next.
    fn predecessors(&self, sizing: &Sizing, target: usize) -> (Vec<Predecessor>, Vec<Predecessor>) {
        let successors = self.members.iter().filter(|member| member.standing == Standing::Live).filter_map(|member| {
            let predecessor = member.machine.status.pool.predecessor.as_ref()?;
            (predecessor.lost || member.zone().is_none_or(|zone| zone == predecessor.zone)).then_some(&predecessor.name)
        });
        let mut served: BTreeSet<String> = successors.cloned().collect();

        let lost =
            self.members.iter().filter(|it| matches!(it.standing, Standing::Doomed | Standing::Dead | Standing::Lost));
        let rolled_now =
            sizing.retire.iter().filter(|(_, why)| *why == Removal::Rollout).map(|(index, _)| &self.members[*index]);
        let rolled = self.members.iter().filter(|member| member.was_rolled()).chain(rolled_now);
        let mut leaving = self.sets[target].status.vacated.clone();
        leaving.extend(
            lost.filter_map(|it| it.as_predecessor(true)).chain(rolled.filter_map(|it| it.as_predecessor(false))),
        );
        leaving.retain(|predecessor| served.insert(predecessor.name.clone()));
        let next = sizing.outdated.iter().filter_map(|index| self.members[*index].as_predecessor(false));
        (leaving, next.filter(|predecessor| !served.contains(&predecessor.name)).collect())
    }

    fn create(&mut self, sizing: &Sizing, course: &Course) -> Vec<Write> {
        let (leaving, next) = self.predecessors(sizing, course.target);
        let (mut leaving, mut next) = (leaving.into_iter(), next.into_iter());
        let policy = Policy::handed_down(&self.meta.annotations);
        let mut writes = Vec::new();
        for (index, count) in sizing.create.iter().enumerate().filter(|(_, count)| **count > 0) {
            let count = (*count).min(MOST_WRITES_PER_STAGE);
            for (key, names_used) in children::machine_keys(self.snapshot, self.sets[index]).take(count) {
                let predecessor = leaving.next().or_else(|| next.next());
                let outdated = course.is_rolling && index != course.target;
                let notes = PoolNotes { policy: policy.clone(), predecessor, outdated, retired: None };
                let set = &mut self.edited[index];
                writes.push(write::create(children::new_machine(
                    key,
                    set,
                    &self.meta.annotations,
                    notes,
                    self.context.now,
                )));
                set.meta.annotate(annotation::NAMES_USED, names_used);
            }
            let message =
                format!("adding {} to MachineSet {}", counted(count, "Machine"), self.sets[index].meta.name());
            self.plan.notes.push(Note::Normal(Cause::new("ScaleUp", message)));
        }
        let staying =
            self.members_of(course.target).filter(|it| it.standing == Standing::Live && !it.is_expired).count();
        let to_come = course.replicas.saturating_sub(staying + sizing.create[course.target]);
        for (index, set) in self.edited.iter_mut().enumerate() {
            set.status.vacated =
                if index == course.target { leaving.by_ref().take(to_come.min(100)).collect() } else { Vec::new() };
        }
        writes
    }

    /// Hands the pool's policy and in-place changes down to its Machines.
    fn upkeep(&self, sizing: &Sizing, course: &Course, touched: &BTreeSet<usize>) -> Vec<Write> {
        let policy = Policy::handed_down(&self.meta.annotations);
        let outdated: BTreeSet<_> = sizing.outdated.iter().collect();
        let wanted_spec = self.edited[course.target].spec.template.spec.for_child();
        let keep_up = |(index, member): (usize, &Member)| {
            let machine = member.machine;
            let notes = &machine.status.pool;
            let is_outdated = match member.standing {
                Standing::Live if course.is_rolling => outdated.contains(&index),
                Standing::Live => notes.outdated && member.set != course.target,
                Standing::Doomed => true,
                _ => notes.outdated,
            };
            let changes_in_place = course.is_rolling
                && self.spec.policy.in_place
                && member.set == course.target
                && machine.spec.launches_like(&wanted_spec)
                && !machine.spec.means_the_same_as(&wanted_spec);
            if touched.contains(&index)
                || (notes.policy == policy && notes.outdated == is_outdated && !changes_in_place)
            {
                return None;
            }
            write::edit(machine, |machine| {
                (machine.status.pool.policy, machine.status.pool.outdated) = (policy.clone(), is_outdated);
                if changes_in_place {
                    machine.spec = Arc::clone(&wanted_spec);
                }
            })
        };
        self.members.iter().enumerate().filter_map(keep_up).take(MOST_WRITES_PER_STAGE).collect()
    }

    fn warnings(&self, set: Option<usize>, spec: &PoolSpec) -> Vec<Cause> {
        let mut warnings = skew::warnings(&spec.template.spec, &self.context.server);
        warnings.extend(set.map(|set| Pins::of(&self.sets[set].meta).warnings()).unwrap_or_default());
        warnings.extend(self.members.iter().filter(|member| Some(member.set) == set).find_map(|member| {
            let warning = member.machine.status.conditions.get(condition::WARNING)?;
            Some(Cause::new(&warning.reason, format!("Machine {}: {}", member.machine.meta.name(), warning.message)))
        }));
        warnings
    }

    /// Fills in one set's status. `obstacle` comes before anything that its Machines wait for.
    fn report_on_set(&mut self, index: usize, obstacle: Option<Cause>) -> Vec<Note> {
        let counts = Counts::of(self.members_of(index));
        let set = &self.edited[index];
        let replicas = set.spec.replicas.unwrap_or(0);
        let is_settled = counts.is_settled_at(replicas);
        let last_failure = set.status.last_failure.clone().filter(|_| !(is_settled && replicas > 0));
        let summary = format!("{} of {replicas} available", counts.available);
        let progress = match obstacle {
            None if set.meta.deleted.is_some() => {
                report::progress(reason::DELETING, &summary, report::waiting_for(self.members_of(index), None))
            }
            None if is_settled => Cause::new(reason::COMPLETE, summary),
            _ => {
                let waiting = obstacle.or_else(|| report::waiting_for(self.members_of(index), last_failure.as_ref()));
                report::progress(reason::SCALING, &summary, waiting)
            }
        };
        let has_labels = |member: &&Member| {
            set.spec.template.labels.iter().all(|(key, value)| member.machine.meta.labels.get(key) == Some(value))
        };
        let fully_labeled = Counts::of(self.members_of(index).filter(has_labels)).present;
        let report = Report {
            available: counts.available,
            needed: replicas,
            progress,
            warnings: self.warnings(Some(index), &set.spec),
        };

        let set = &mut self.edited[index];
        let status = &mut set.status;
        (status.replicas, status.ready_replicas, status.available_replicas) =
            (counts.present, counts.ready, counts.available);
        (status.observed_generation, status.fully_labeled_replicas, status.last_failure) =
            (set.meta.generation, fully_labeled, last_failure);
        report.write(&mut status.conditions, self.context.now)
    }

    /// The sets are written before upkeep, which may meet conflicts for as long as the Machines are busy.
    fn finish(mut self, last: impl IntoIterator<Item = Write>, skip: &BTreeSet<usize>) -> PoolPlan {
        let sets = self.sets.into_iter().zip(self.edited).enumerate().filter(|(index, _)| !skip.contains(index));
        let mut writes: Vec<_> = sets.filter_map(|(_, (before, after))| write::update(before, after)).collect();
        writes.extend(last);
        self.plan.stages.insert(self.plan.stages.len().saturating_sub(1), writes);
        self.plan.stages.retain(|stage| !stage.is_empty());
        self.plan
    }
}

fn zone_hold(member: &Member) -> Cause {
    let (name, zone) = (member.machine.meta.name(), member.zone().unwrap_or_default());
    let message = format!(
        "Machine {name} has attached volumes and no other node of the pool is available in {zone}; allow a surge \
         in that zone, or delete the Machine by hand"
    );
    Cause::new("LastNodeInZone", message)
}

fn autoscaler_hold(member: &Member) -> Cause {
    let (name, mark) = (member.machine.meta.name(), annotation::DELETE_MACHINE);
    Cause::new(
        "MarkedByAutoscaler",
        format!("Machine {name} stays until replicas is lowered, or its annotation {mark} is removed"),
    )
}

fn invalid(spec: &PoolSpec) -> Option<Cause> {
    spec.problems.clone().or_value(()).err().map(|problems| Cause::new(reason::INVALID_SPEC, problems))
}

fn is_on_its_way(member: &Member) -> bool {
    member.standing == Standing::Live && member.health >= Health::Unlaunched && !member.is_available()
}
