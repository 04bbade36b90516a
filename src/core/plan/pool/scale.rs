//! Turns a pool's sizing into writes: which Machines are removed, which are created, and what is updated on the rest.

use std::{collections::BTreeSet, sync::Arc};

use super::{
    MOST_WRITES_PER_STAGE, Pool, State, autoscaler, backoff, children,
    halt::Halt,
    holds::Effect,
    member::{Health, Lifecycle, Member},
    sizing::{self, Goal, SetState, Sizing, Standing},
};
use crate::{
    api::{
        disruption::Method,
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
        Event, counted,
        live_read::LiveRead,
        write::{self, Write},
    },
};

impl Pool<'_> {
    /// Records new failures on the sets. Returns whether there was one, because it must be stored before the failed
    /// Machine is deleted.
    fn record_failures(&mut self) -> bool {
        let mut has_new_failure = false;
        for index in 0..self.sets.len() {
            let failure = backoff::last_failure(self.sets[index], self.members_of(index), self.context.now);
            has_new_failure |= failure.is_some() && failure != self.sets[index].status.last_failure;
            let has_joined = self.members_of(index).any(|member| member.machine.has_joined());
            self.edited[index].status.proven |= has_joined;
            self.edited[index].status.last_failure = failure;
        }
        has_new_failure
    }

    /// Plans the Machines' writes and the sets' sizes.
    pub(super) fn scale(&mut self) {
        let has_new_unhealthy_zone = self.record_unhealthy_zones(self.params.target);
        if self.record_failures() || has_new_unhealthy_zone {
            return;
        }
        let sizing = self.size();
        for (set, replicas) in self.edited.iter_mut().zip(&sizing.replicas) {
            set.spec.replicas = (*replicas).try_into().ok();
        }
        let shrunk = || sizing.removals.iter().filter(|(_, method)| *method == Method::Shrink);
        let is_a_choice = sizing.replicas.iter().any(|count| *count > 0);
        if is_a_choice && shrunk().any(|(index, _)| !self.members[*index].is_marked()) {
            self.look_for_marks();
        }
        let removals = self.begin_removals(&sizing.removals);
        let specs = self.specs_for_launches();
        let creations = self.create(&sizing, &specs);
        let updates = self.sync_machines(|index| removals.contains_key(&index), &specs);
        self.plan.precondition = (!creations.is_empty() || shrunk().next().is_some()).then(|| self.read_pool.clone());
        self.is_changing_members = !removals.is_empty() || !creations.is_empty();
        self.plan.stages = vec![removals.into_values().collect(), creations, updates];
    }

    fn size(&mut self) -> Sizing {
        let sets = self.set_states();
        let (target, is_held) = (self.params.target, self.hold_on_rollout() >= Some(Effect::Wait));
        // A template whose rollout is held must not spread, so the pool grows with an earlier one that it still runs.
        let is_halted = Halt::of(&self.edited[target]).is_some();
        let may_grow = |set: &usize| *set != target && sets[*set].replicas > 0 && (sets[*set].works || is_halted);
        let growing = (0..sets.len()).rfind(may_grow).filter(|_| is_held).unwrap_or(target);
        let base = self.on_demand_base();
        let is_kept_as_base = |it: &Member| it.set == target && base.contains(it.name()) && !it.is_due();
        let may_shrink = |member: &Member| !is_kept_as_base(member) || member.health == Health::Unhealthy;
        let goal = Goal { params: &self.params, growing, limit: self.limit(), may_shrink: &may_shrink, sets: &sets };
        let slots = sizing::slots(&goal, &self.members, if is_held { Standing::Held } else { Standing::Due });
        sizing::size(&goal, &self.members, self.in_removal_order(slots))
    }

    fn set_states(&mut self) -> Vec<SetState> {
        // A kubelet setting that cannot be read must not reach a node as its default.
        let has_valid_settings = KubeletSettings::read(&self.meta.annotations).is_ok();
        let states = self.edited.iter().map(|set| {
            let (failure, is_alive) = (set.status.last_failure.as_ref(), set.meta.deleted.is_none());
            let is_backoff_over =
                failure.is_none_or(|it| self.plan.requeue.reached(backoff::next_attempt(it), self.context.now));
            // A deployment's set may carry old copies of the deployment's annotations. No Machine gets those, so only
            // its template must be valid.
            let is_valid =
                if self.deployment.is_some() { set.spec.has_valid_template } else { set.spec.problems.0.is_empty() };
            // The places of a halted rollout's Machines are not filled again from its set.
            let keeps_size = is_alive && Halt::of(set).is_none();
            SetState {
                replicas: set.spec.replicas.filter(|_| keeps_size).and_then(|count| count.try_into().ok()).unwrap_or(0),
                works: set.status.proven && failure.is_none(),
                may_create: is_alive && is_backoff_over && has_valid_settings && is_valid,
            }
        });
        states.collect()
    }

    /// Asks for a live read, because the cache may show `replicas` lowered before the mark that came first.
    pub(super) fn look_for_marks(&mut self) {
        let (namespace, selector) = (self.meta.key.namespace.clone(), self.shared_labels());
        self.plan.live_read = Some(LiveRead::MarkedMachines { namespace, selector });
    }

    pub(super) fn must_resist_autoscaler(&self) -> bool {
        self.spec.policy.is_autoscaled && autoscaler::is_replacing_nodes(&self.members, self.params.target)
    }

    /// Whether a Machine, given whether it has joined, is to be kept from the autoscaler. While a scale-up is
    /// outstanding, the autoscaler must see a launch fail so that it can try another pool.
    fn disables_scale_down(&self) -> impl Fn(bool) -> bool + use<> {
        let (params, resists) = (&self.params, self.must_resist_autoscaler());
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

        let lost =
            self.members.iter().filter(|it| matches!(it.lifecycle, Lifecycle::Replaced(_) | Lifecycle::Deleting));
        let rolled_now =
            sizing.removals.iter().filter(|(_, how)| *how == Method::Roll).map(|(index, _)| &self.members[*index]);
        let rolled = self.members.iter().filter(|member| member.was_rolled()).chain(rolled_now);
        let mut departed = self.sets[target].status.vacated.clone();
        departed.extend(
            lost.filter_map(|it| it.as_predecessor(true)).chain(rolled.filter_map(|it| it.as_predecessor(false))),
        );
        departed.retain(|predecessor| served.insert(predecessor.name.clone()));
        let next = sizing.due.iter().filter_map(|index| self.members[*index].as_predecessor(false));
        (departed, next.filter(|predecessor| !served.contains(&predecessor.name)).collect())
    }

    fn create(&mut self, sizing: &Sizing, specs: &[Arc<NodeSpec>]) -> Vec<Write> {
        let params = self.params;
        let (departed, next) = self.predecessors(sizing, params.target);
        let (mut departed, mut next) = (departed.into_iter(), next.into_iter());
        let policy = Policy::inherited_by_machines(&self.meta.annotations);
        let is_rolled = |member: &Member| member.was_rolled() || member.has(Method::Roll, Effect::Postpone);
        let is_gated = self.members.iter().any(is_rolled)
            && params.state == State::Rolling
            && Halt::of(&self.edited[params.target]).is_none()
            && self.spec.policy.health_gate_or(self.context.health_gate).is_some();
        let scale_down_disabled = self.disables_scale_down()(false);
        let mut writes = Vec::new();
        for (index, count) in sizing.create.iter().enumerate().filter(|(_, count)| **count > 0) {
            let count = (*count).min(MOST_WRITES_PER_STAGE);
            let mut base = std::iter::repeat_n(LaunchRequirement::default(), self.base_shortfall(index));
            for (key, names_used) in children::machine_keys(self.snapshot, self.sets[index]).take(count) {
                let predecessor = departed.next().or_else(|| next.next());
                let pool_status = MachinePoolStatus {
                    policy: policy.clone(),
                    predecessor,
                    requirement: base.next().or_else(|| self.wanted_spot.clone()).map(Box::new),
                    gated: is_gated && index == params.target,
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
        let staying = self.members_of(params.target).filter(|member| member.is_staying()).count();
        let to_come = params.replicas.saturating_sub(staying + sizing.create[params.target]);
        for (index, set) in self.edited.iter_mut().enumerate() {
            set.status.vacated =
                if index == params.target { departed.by_ref().take(to_come.min(100)).collect() } else { Vec::new() };
        }
        writes
    }

    /// Copies the pool's policy, its decisions and in-place changes to the Machines that this plan has not written yet.
    fn sync_machines(&self, is_written: impl Fn(usize) -> bool, specs: &[Arc<NodeSpec>]) -> Vec<Write> {
        let policy = Policy::inherited_by_machines(&self.meta.annotations);
        let disables_scale_down = self.disables_scale_down();
        let halts: Vec<_> = self.edited.iter().map(Halt::of).collect();
        let sync = |(index, member): (usize, &Member)| {
            let (machine, status) = (member.machine, &member.machine.status);
            let changes_in_place = self.is_to_get(member, &specs[member.set]);
            let disruption = self.wanted_disruption(member).map(Box::new);
            let wanted_status = MachinePoolStatus {
                policy: policy.clone(),
                scale_down_disabled: disables_scale_down(machine.has_joined()),
                cordoned: halts[member.set].as_ref().is_some_and(|halt| halt.cordons(member)),
                // A Machine that the pool needs in any case must not go on waiting for spot capacity.
                requirement: match member.awaits_spot() {
                    true => self.wanted_spot.clone().map(Box::new),
                    false => status.pool.requirement.clone(),
                },
                ..status.pool.clone()
            };
            if is_written(index)
                || (status.pool == wanted_status && status.disruption == disruption && !changes_in_place)
            {
                return None;
            }
            write::edit(machine, |machine| {
                (machine.status.pool, machine.status.disruption) = (wanted_status, disruption);
                if changes_in_place {
                    machine.spec = Arc::clone(&specs[member.set]);
                }
            })
        };
        self.members.iter().enumerate().filter_map(sync).take(MOST_WRITES_PER_STAGE).collect()
    }
}
