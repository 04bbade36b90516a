//! Turns a pool's sizing into writes: which Machines are removed, which are created, and what is updated on the rest.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use super::{
    MOST_WRITES_PER_STAGE, Pool, autoscaler, children,
    halt::Halt,
    member::{Lifecycle, Member},
    pace::Pace,
    remediation,
    sizing::{self, Goal, Removal, SetState, Sizing},
};
use crate::{
    api::{
        deployment::Bounds,
        kubelet_settings::KubeletSettings,
        labels,
        machine::Machine,
        names::annotation,
        node_spec::NodeSpec,
        policy::Policy,
        reason::Reason,
        status::{Cause, LaunchRequirement, MachinePoolStatus, Predecessor},
    },
    plan::{
        Event, counted, history, listed,
        live_read::LiveRead,
        write::{self, Write},
    },
};

/// How a pool is to be sized in this pass.
pub(super) struct ScaleParams {
    pub replicas: usize,
    pub former_replicas: usize,
    pub bounds: Bounds,
    pub target: usize,
    pub is_rolling: bool,
    pub pace: Pace,
    /// Whether policies may replace nodes.
    pub may_remediate: bool,
}

impl Pool<'_> {
    /// Records new failures on the sets. Returns whether there was one, because it must be stored before the failed
    /// Machine is deleted.
    fn record_failures(&mut self) -> bool {
        let mut has_new_failure = false;
        for index in 0..self.sets.len() {
            let failure = remediation::last_failure(self.sets[index], self.members_of(index), self.context.now);
            has_new_failure |= failure.is_some() && failure != self.sets[index].status.last_failure;
            let has_joined = self.members_of(index).any(|member| member.machine.has_joined());
            self.edited[index].status.proven |= has_joined;
            self.edited[index].status.last_failure = failure;
        }
        has_new_failure
    }

    /// Plans the Machines' writes and the sets' sizes.
    pub(super) fn scale(&mut self, params: &ScaleParams) {
        let has_new_unhealthy_zone = self.record_unhealthy_zones(params.target);
        if self.record_failures() || has_new_unhealthy_zone {
            return;
        }
        let (now, policy) = (self.context.now, &self.spec.policy);
        // A kubelet setting that cannot be read must not reach a node as its default.
        let has_valid_settings = KubeletSettings::read(&self.meta.annotations).is_ok();
        let mut states = Vec::new();
        for set in &self.edited {
            let failure = set.status.last_failure.as_ref();
            let is_backoff_over =
                failure.is_none_or(|failure| self.plan.requeue.reached(remediation::next_attempt(failure), now));
            let is_alive = set.meta.deleted.is_none();
            // A deployment's set may carry old copies of the deployment's annotations. No Machine gets those, so only
            // its template must be valid.
            let is_valid = if set.deployment_key().is_some() {
                set.spec.has_valid_template
            } else {
                set.spec.problems.0.is_empty()
            };
            // The places of a halted rollout's Machines are not filled again from its set.
            let keeps_size = is_alive && Halt::of(set).is_none();
            states.push(SetState {
                replicas: set.spec.replicas.filter(|_| keeps_size).and_then(|count| count.try_into().ok()).unwrap_or(0),
                works: set.status.proven && failure.is_none(),
                may_create: is_alive && is_backoff_over && has_valid_settings && is_valid,
            });
        }
        let goal = Goal {
            replicas: params.replicas,
            former_replicas: params.former_replicas,
            bounds: params.bounds,
            target: params.target,
            is_rolling: params.is_rolling,
            pace: params.pace,
            delete_policy: policy.delete_policy.or(self.sets[params.target].delete_policy).unwrap_or_default(),
            is_autoscaled: policy.is_autoscaled,
            sets: &states,
        };
        let sizing = sizing::size(&goal, &self.members);
        for (set, replicas) in self.edited.iter_mut().zip(&sizing.replicas) {
            set.spec.replicas = (*replicas).try_into().ok();
        }
        let for_autoscaler = sizing.held_for_autoscaler.map(|index| held_for_autoscaler(&self.members[index]));
        self.held_back_by = sizing.held_for_zone.map(|index| held_for_zone(&self.members[index])).or(for_autoscaler);

        let mut touched = BTreeSet::new();
        let mut removals = self.remove(&sizing, params, &mut touched);
        if let Some(after) = policy.repair_after().filter(|_| params.may_remediate) {
            removals.extend(self.repair(after, &mut touched));
        }
        let specs = self.specs_for_launches();
        let creations = self.create(&sizing, params, &specs);
        let sync_machines = self.sync_machines(&sizing, params, &touched, &specs);
        let is_scaling_down = sizing.retire.iter().any(|(_, why)| *why == Removal::ScaleDown);
        self.plan.precondition = (!creations.is_empty() || is_scaling_down).then(|| self.read_pool.clone());
        self.is_changing_members = !removals.is_empty() || !creations.is_empty();
        self.plan.stages = vec![removals, creations, sync_machines];
    }

    fn names(&self, indexes: impl IntoIterator<Item = usize>) -> String {
        listed(indexes.into_iter().map(|index| self.members[index].machine.meta.name()))
    }

    fn remove(&mut self, sizing: &Sizing, params: &ScaleParams, touched: &mut BTreeSet<usize>) -> Vec<Write> {
        let mut writes = Vec::new();
        let target_name = self.sets[params.target].meta.name();
        // Without a new node, a Machine is retired only to make room for one, and is no canary.
        let has_new_node = self.members_of(params.target).any(Member::is_available);
        for why in [Removal::ScaleDown, Removal::Rollout] {
            let reason = why.reason();
            let chosen: Vec<_> =
                sizing.retire.iter().filter(|(_, other)| *other == why).map(|(index, _)| *index).collect();
            let is_a_choice = why == Removal::ScaleDown && sizing.replicas.iter().any(|count| *count > 0);
            if is_a_choice && chosen.iter().any(|index| !self.members[*index].is_marked()) {
                self.look_for_marks();
            }
            let is_untried = |index: &usize| self.members[*index].machine.status.pool.deferred_time.is_none();
            let has_alternative = why == Removal::Rollout && sizing.outdated.iter().any(is_untried);
            let policy = Policy::inherited_by_machines(&self.meta.annotations);
            let retire = |machine: &mut Machine| {
                let status = &mut machine.status.pool;
                (status.retired, status.policy) = (Some(reason.clone()), policy.clone());
                status.may_defer = has_alternative && status.deferred_time.is_none();
                if why == Removal::Rollout {
                    (status.outdated, status.replaced_by) = (true, Some(target_name.to_owned()));
                    status.canary = params.pace == Pace::Canary && has_new_node && !status.cordoned;
                }
            };
            writes.extend(chosen.iter().filter_map(|index| write::edit(self.members[*index].machine, retire)));
            if !chosen.is_empty() {
                let message =
                    format!("removing {}: {}", counted(chosen.len(), "Machine"), self.names(chosen.iter().copied()));
                self.plan.events.push(Event::Normal(Cause::new(reason, message)));
            }
            touched.extend(chosen);
        }
        let failed = self.members.iter().enumerate().filter(|(_, member)| member.lifecycle == Lifecycle::Failed);
        let replaced: Vec<_> = failed.map(|(index, _)| index).chain(sizing.replaced.iter().copied()).collect();
        if let Some(first) = replaced.first().map(|index| self.members[*index].machine) {
            let (_, why) = history::why_removed(self.snapshot, first, self.context.now);
            let message = format!("replacing {}: {why}", self.names(replaced.iter().copied()));
            self.plan.events.push(Event::Warning(Cause::new(Reason::Replacing, message)));
        }
        writes.extend(replaced.iter().map(|index| write::delete_if_unchanged(self.members[*index].machine)));
        touched.extend(replaced);
        // The Machine reconciler deletes a retired Machine, unless it has to ignore that Machine.
        for (index, Member { machine, lifecycle, .. }) in self.members.iter().enumerate() {
            if *lifecycle == Lifecycle::Retired && machine.is_ignored() && machine.meta.deleted.is_none() {
                writes.push(write::delete(machine));
                touched.insert(index);
            }
        }
        writes
    }

    /// Asks for a live read, because the cache may show `replicas` lowered before the mark that came first.
    pub(super) fn look_for_marks(&mut self) {
        let (namespace, selector) = (self.meta.key.namespace.clone(), self.shared_labels());
        self.plan.live_read = Some(LiveRead::MarkedMachines { namespace, selector });
    }

    pub(super) fn must_resist_autoscaler(&self, target: usize) -> bool {
        self.spec.policy.is_autoscaled && autoscaler::is_replacing_nodes(&self.members, target)
    }

    /// Whether a Machine, given whether it has joined, is to be kept from the autoscaler. While a scale-up is
    /// outstanding, the autoscaler must see a launch fail so that it can try another pool.
    fn disables_scale_down(&self, params: &ScaleParams) -> impl Fn(bool) -> bool + use<> {
        let resists = self.must_resist_autoscaler(params.target);
        let is_growing = resists
            && params.replicas > autoscaler::least_replicas(&self.members, params.target, params.bounds.unavailable);
        move |has_joined| resists && (has_joined || !is_growing)
    }

    /// A selector that every member matches. It may be wider than the pool's own, since children are known by owner.
    fn shared_labels(&self) -> String {
        let wanted =
            self.spec.selector.match_labels.iter().flatten().filter(|(key, value)| labels::is_label(key, value));
        let shared =
            wanted.filter(|(key, value)| self.members.iter().all(|it| it.machine.meta.labels.get(*key) == Some(value)));
        shared.map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(",")
    }

    fn repair(&mut self, after: Duration, touched: &mut BTreeSet<usize>) -> Vec<Write> {
        let policy = (after, self.spec.policy.repair_conditions.as_slice());
        let mut repairs =
            remediation::repairs(self.snapshot, &self.members, policy, self.context, &mut self.plan.requeue);
        self.held_back_by = repairs.stopped.or(self.held_back_by.take());
        repairs.due.retain(|(index, _)| touched.insert(*index));
        if let Some((_, why)) = repairs.due.first() {
            let names = self.names(repairs.due.iter().map(|(index, _)| *index));
            let message = format!("{names}: {why}; launching a replacement first");
            self.plan.events.push(Event::Warning(Cause::new(Reason::Repairing, message)));
        }
        let mark = |(index, why): &(usize, String)| {
            write::edit(self.members[*index].machine, |machine| {
                machine.meta.annotate(annotation::REPLACE, why);
                machine.status.pool.repaired = true;
            })
        };
        repairs.due.iter().filter_map(mark).collect()
    }

    /// The Machines that new ones can replace, so that they prefer the same zones. The first list has those that are
    /// gone or going and have no replacement yet. The second has those that a rollout removes next.
    fn predecessors(&self, sizing: &Sizing, target: usize) -> (Vec<Predecessor>, Vec<Predecessor>) {
        let successors =
            self.members.iter().filter(|member| member.lifecycle == Lifecycle::Active).filter_map(|member| {
                let predecessor = member.machine.status.pool.predecessor.as_ref()?;
                (predecessor.lost || member.zone().is_none_or(|zone| zone == predecessor.zone))
                    .then_some(&predecessor.name)
            });
        let mut served: BTreeSet<String> = successors.cloned().collect();

        let lost = self.members.iter().filter(|it| {
            matches!(it.lifecycle, Lifecycle::PendingReplacement | Lifecycle::Failed | Lifecycle::Deleting)
        });
        let rolled_now =
            sizing.retire.iter().filter(|(_, why)| *why == Removal::Rollout).map(|(index, _)| &self.members[*index]);
        let rolled = self.members.iter().filter(|member| member.was_rolled()).chain(rolled_now);
        let mut departed = self.sets[target].status.vacated.clone();
        departed.extend(
            lost.filter_map(|it| it.as_predecessor(true)).chain(rolled.filter_map(|it| it.as_predecessor(false))),
        );
        departed.retain(|predecessor| served.insert(predecessor.name.clone()));
        let next = sizing.outdated.iter().filter_map(|index| self.members[*index].as_predecessor(false));
        (departed, next.filter(|predecessor| !served.contains(&predecessor.name)).collect())
    }

    fn create(&mut self, sizing: &Sizing, params: &ScaleParams, specs: &[Arc<NodeSpec>]) -> Vec<Write> {
        let (departed, next) = self.predecessors(sizing, params.target);
        let (mut departed, mut next) = (departed.into_iter(), next.into_iter());
        let policy = Policy::inherited_by_machines(&self.meta.annotations);
        let is_replacing = !sizing.outdated.is_empty() || self.members.iter().any(Member::was_rolled);
        let is_gated = is_replacing
            && params.pace != Pace::Halted
            && self.spec.policy.health_gate_or(self.context.health_gate).is_some();
        let scale_down_disabled = self.disables_scale_down(params)(false);
        let mut writes = Vec::new();
        for (index, count) in sizing.create.iter().enumerate().filter(|(_, count)| **count > 0) {
            let count = (*count).min(MOST_WRITES_PER_STAGE);
            let mut base = std::iter::repeat_n(LaunchRequirement::default(), self.base_shortfall(index));
            for (key, names_used) in children::machine_keys(self.snapshot, self.sets[index]).take(count) {
                let predecessor = departed.next().or_else(|| next.next());
                let outdated = params.is_rolling && index != params.target;
                let gated = is_gated && !outdated;
                let pool_status = MachinePoolStatus {
                    policy: policy.clone(),
                    predecessor,
                    requirement: base.next().or_else(|| self.wanted_spot.clone()).map(Box::new),
                    outdated,
                    gated,
                    scale_down_disabled,
                    ..MachinePoolStatus::default()
                };
                let set = &mut self.edited[index];
                let machine = children::new_machine(key, set, &self.meta.annotations, pool_status, self.context.now);
                writes.push(write::create(Machine { spec: Arc::clone(&specs[index]), ..machine }));
                set.meta.annotate(annotation::NAMES_USED, names_used);
            }
            let message =
                format!("adding {} to MachineSet {}", counted(count, "Machine"), self.sets[index].meta.name());
            self.plan.events.push(Event::Normal(Cause::new(Reason::ScaleUp, message)));
        }
        let staying =
            self.members_of(params.target).filter(|it| it.lifecycle == Lifecycle::Active && !it.is_expired).count();
        let to_come = params.replicas.saturating_sub(staying + sizing.create[params.target]);
        for (index, set) in self.edited.iter_mut().enumerate() {
            set.status.vacated =
                if index == params.target { departed.by_ref().take(to_come.min(100)).collect() } else { Vec::new() };
        }
        writes
    }

    /// Copies the pool's policy, its flags and in-place changes to the Machines that stay.
    fn sync_machines(
        &self,
        sizing: &Sizing,
        params: &ScaleParams,
        touched: &BTreeSet<usize>,
        specs: &[Arc<NodeSpec>],
    ) -> Vec<Write> {
        let policy = Policy::inherited_by_machines(&self.meta.annotations);
        let outdated: BTreeSet<_> = sizing.outdated.iter().collect();
        let disables_scale_down = self.disables_scale_down(params);
        let halts: Vec<_> = self.edited.iter().map(Halt::of).collect();
        let sync = |(index, member): (usize, &Member)| {
            let machine = member.machine;
            let pool_status = &machine.status.pool;
            let is_outdated = match member.lifecycle {
                Lifecycle::Active if params.is_rolling => outdated.contains(&index),
                Lifecycle::Active => pool_status.outdated && member.set != params.target,
                Lifecycle::PendingReplacement => true,
                _ => pool_status.outdated,
            };
            let changes_in_place = self.is_to_get(member, &specs[member.set], params);
            let wanted_status = MachinePoolStatus {
                policy: policy.clone(),
                outdated: is_outdated,
                scale_down_disabled: disables_scale_down(machine.has_joined()),
                cordoned: halts[member.set].as_ref().is_some_and(|halt| halt.cordons(member)),
                canary: self.is_canary_for(member, params.target),
                // A Machine that the pool needs in any case must not go on waiting for spot capacity.
                requirement: match member.awaits_spot() {
                    true => self.wanted_spot.clone().map(Box::new),
                    false => pool_status.requirement.clone(),
                },
                ..pool_status.clone()
            };
            if touched.contains(&index) || (*pool_status == wanted_status && !changes_in_place) {
                return None;
            }
            write::edit(machine, |machine| {
                machine.status.pool = wanted_status;
                if changes_in_place {
                    machine.spec = Arc::clone(&specs[member.set]);
                }
            })
        };
        self.members.iter().enumerate().filter_map(sync).take(MOST_WRITES_PER_STAGE).collect()
    }
}

fn held_for_zone(member: &Member) -> Cause {
    let (name, zone) = (member.machine.meta.name(), member.zone().unwrap_or_default());
    let message = format!(
        "Machine {name} has attached volumes and no other node of the pool is available in {zone}; allow a surge \
         in that zone, or delete the Machine by hand"
    );
    Cause::new(Reason::LastNodeInZone, message)
}

fn held_for_autoscaler(member: &Member) -> Cause {
    let (name, mark) = (member.machine.meta.name(), annotation::DELETE_MACHINE);
    Cause::new(
        Reason::MarkedByAutoscaler,
        format!("Machine {name} stays until replicas is lowered, or its annotation {mark} is removed"),
    )
}
