//! A MachineDeployment: which set is current, its revisions and their history.

use std::{collections::BTreeSet, ops::ControlFlow, sync::Arc};

use super::{
    Pool, PoolInputs, PoolPlan, ScaleParams, State, autoscaler, causes, children,
    deployment_status::report_on_deployment,
    holds::order,
    images::{self, Wanted},
    invalid, restoring,
};
use crate::{
    api::{
        deployment::MachineDeployment,
        limits,
        machine::Machine,
        machine_set::MachineSet,
        names::{annotation, finalizer, label},
        object::Key,
        policy::{InPlace, Policy},
        reason::Reason,
        status::Cause,
        time::Time,
    },
    plan::{
        Context, Event, gate::record::is_proven, live_read::LiveRead, saved_lookups::SavedLookup, skew,
        snapshot::Snapshot, write,
    },
};

pub fn plan(
    snapshot: &Snapshot,
    deployment: &Arc<MachineDeployment>,
    inputs: PoolInputs,
    context: &Context,
) -> PoolPlan {
    let (spec, refused) = (&deployment.spec, inputs.refused);
    let mut sets: Vec<_> = snapshot.sets_of(deployment).collect();
    sets.retain(|set| set.meta.key.namespace == deployment.meta.key.namespace);
    sets.sort_by_key(|set| (set.meta.deleted.is_none(), set.revision(), set.meta.created));
    let newest = sets.iter().rposition(|set| set.meta.deleted.is_none());
    // Going back must find the nodes that have this very template, although a later set could be changed in place.
    let has_it =
        |set: &&Arc<MachineSet>| is_current(deployment, set) && set.spec.template.means_the_same_as(&spec.template);
    let base = (sets.iter().rposition(|set| has_it(set) && set.spec.replicas > Some(0) && !images::is_on_trial(set)))
        .or_else(|| sets.iter().rposition(|set| is_current(deployment, set) && !images::is_on_trial(set)))
        .or_else(|| sets.iter().rposition(|set| is_current(deployment, set)));
    let (current, newer_image) = match base.map(|base| images::wanted(snapshot, deployment, &sets, base, context.now)) {
        Some(Wanted::Set(set)) => (Some(set), None),
        Some(Wanted::NewSet(image)) => (base, Some(image)),
        None => (None, None),
    };

    let too_new =
        || skew::blocked_by(&spec.template.spec, spec.policy.allow_newer_kubelet, &context.server, context.joining());
    let was_altered = || if current.is_none() { altered(deployment, sets[newest?]) } else { None };
    let wrong_order = || order::earlier_pools(snapshot, deployment).err();
    let spec_problem = invalid(spec)
        .or_else(|| misplaced_annotations(deployment, &sets))
        .or_else(wrong_order)
        .or_else(too_new)
        .or_else(was_altered);
    let state = match spec_problem {
        Some(_) => State::Invalid,
        None if deployment.paused => State::Paused,
        None => State::Rolling,
    };
    let is_rolling = state == State::Rolling;
    // While a set is being deleted with `--cascade=orphan`, its Machines belong to no set, and the pool would create
    // them again.
    let is_orphaning = sets.iter().any(|set| set.meta.deleted.is_some() && set.meta.has_finalizer(finalizer::ORPHAN));
    let is_unreadable = spec.is_unreadable || sets.iter().any(|set| set.spec.is_unreadable);
    let is_copy = sets.is_empty() && deployment.meta.annotation(annotation::REVISION).is_some();
    let restoring = restoring::awaited(snapshot, &deployment.meta, &sets, is_copy);
    let is_held = is_unreadable || is_orphaning || restoring.is_some();
    let may_act = refused.is_none_or(|it| !it.is_fresh) && deployment.meta.deleted.is_none() && !is_held;
    let needs_set = is_rolling && (current.is_none() || newer_image.is_some());
    let add_set = || needs_set.then(|| add_set(snapshot, deployment, &sets, newer_image, context.now))?;
    if may_act && let Some(plan) = prepare(snapshot, deployment, &sets).or_else(add_set) {
        return plan;
    }

    let target = if is_rolling { current } else { newest };
    let replicas = spec.replicas.and_then(|replicas| usize::try_from(replicas).ok()).unwrap_or(0);
    let former = newest.and_then(|newest| sets[newest].number(annotation::DESIRED_REPLICAS));
    let params = ScaleParams {
        replicas,
        former_replicas: former.and_then(|count| count.try_into().ok()).unwrap_or(replicas),
        bounds: deployment.bounds(replicas),
        target: target.or(newest).unwrap_or(0),
        state,
        may_act: may_act && target.is_some(),
    };
    let mut pool = Pool::new(snapshot, context, inputs, Some(deployment), sets, params);
    let mut edited = MachineDeployment::clone(deployment);
    if params.may_act && is_rolling {
        promote(&mut pool, deployment, params.target);
    }
    pool.assess();
    if params.may_act
        && let ControlFlow::Break(plan) = scale_and_roll(&mut pool, deployment, &mut edited)
    {
        return plan;
    }
    for index in 0..pool.sets.len() {
        pool.report_on_set(index, None);
    }
    let unreadable_set = || {
        pool.sets.iter().filter(|set| set.spec.is_unreadable).find_map(|set| {
            Some(Cause::new(Reason::InvalidSpec, format!("MachineSet {}: {}", set.meta.name(), invalid(&set.spec)?)))
        })
    };
    let blocked_by = refused.map(|it| it.cause.clone()).or(restoring).or(spec_problem).or_else(unreadable_set);
    let is_complete = report_on_deployment(&mut pool, &mut edited, current, blocked_by);

    let surplus =
        if is_complete && may_act && is_rolling { beyond_history(&pool, deployment, current) } else { BTreeSet::new() };
    let trims = surplus.iter().map(|index| write::delete_if_unchanged(pool.sets[*index]));
    let last: Vec<_> = trims.chain(write::update(deployment, edited)).collect();
    pool.finish(last, &surplus)
}

/// Breaks with a plan whose writes must succeed before the pool can be sized.
fn scale_and_roll(
    pool: &mut Pool,
    deployment: &Arc<MachineDeployment>,
    edited: &mut MachineDeployment,
) -> ControlFlow<PoolPlan> {
    let break_if = |plan: Option<PoolPlan>| plan.map_or(ControlFlow::Continue(()), ControlFlow::Break);
    let (params, now) = (pool.params, pool.context.now);
    if params.replicas < params.former_replicas && pool.must_resist_autoscaler() {
        break_if(autoscaler::restore_replicas(deployment, &pool.members, &params, now))?;
        pool.look_for_marks();
    }
    autoscaler::finish_removal(&mut edited.meta, &pool.members, now, &mut pool.plan.requeue);
    break_if(pool.take_back().or_else(|| pool.take_over_kept_nodes()))?;
    pool.scale();

    let set = &mut pool.edited[params.target];
    if !pool.plan.stages.is_empty() {
        set.meta.annotate(annotation::DESIRED_REPLICAS, params.replicas);
        set.meta.annotate(annotation::MAX_REPLICAS, params.replicas + params.bounds.surge);
    }
    edited.meta.annotate(annotation::REVISION, set.revision());
    edited.meta.annotations.remove(annotation::RESTORING);
    edited.meta.add_finalizer(finalizer::FOREGROUND);
    pool.edited.iter_mut().for_each(|set| show_to_autoscaler(set, deployment));
    ControlFlow::Continue(())
}

fn read_pool(deployment: &MachineDeployment) -> LiveRead {
    LiveRead::Deployment(deployment.meta.key.clone())
}

pub fn is_current(deployment: &MachineDeployment, set: &MachineSet) -> bool {
    let (wanted, has, policy) = (&deployment.spec.template, &set.spec.template, &deployment.spec.policy);
    set.meta.deleted.is_none()
        && match policy.in_place {
            InPlace::Nothing => wanted.means_the_same_as(has),
            InPlace::Metadata | InPlace::All => wanted.can_change_in_place(has, policy),
        }
}

/// Rolling out a template for an annotation that does nothing there would replace every node in vain. A template that a
/// set has already stays valid, so that its pool keeps working.
fn misplaced_annotations(deployment: &MachineDeployment, sets: &[&Arc<MachineSet>]) -> Option<Cause> {
    let template = &deployment.spec.template;
    let problems = Policy::misplaced_in(template).or_value(()).err()?;
    let is_new = !sets.iter().any(|set| set.spec.template.means_the_same_as(template));
    is_new.then(|| Cause::new(Reason::InvalidSpec, problems))
}

/// A Machine that has been marked to go, whether or not the deployment's status shows that yet.
pub fn awaited_removal(snapshot: &Snapshot, deployment: &MachineDeployment) -> Option<Key> {
    let is_to_go = |machine: &&Arc<Machine>| {
        let is_evacuated = machine.zone().is_some_and(|zone| deployment.spec.policy.evacuates(zone));
        is_evacuated || causes::requested::reason(machine).is_some() || causes::forced_on(snapshot, machine).is_some()
    };
    let mut machines = snapshot.machines_of(deployment);
    machines.find(is_to_go).map(|machine| machine.meta.key.clone())
}

/// Reports a set that drover gave this very template, and that now has a different one. A webhook that changed it would
/// change the next set as well, so creating another would never end.
fn altered(deployment: &MachineDeployment, newest: &MachineSet) -> Option<Cause> {
    let was_given_it = match newest.meta.annotation(annotation::TEMPLATE_DIGEST) {
        Some(digest) => digest == children::template_digest(deployment),
        // An earlier drover made this set, or the webhook removes annotations too.
        None => newest.meta.generation <= 1 && children::set_keys(deployment).take(8).any(|it| it.0 == newest.meta.key),
    };
    was_given_it.then(|| {
        let message = format!(
            "an admission webhook, a policy or an edit changed the template of MachineSet {}; make the same change in \
             the MachineDeployment, or exempt MachineSets from the webhook and undo the change",
            newest.meta.name()
        );
        Cause::new(Reason::TemplateAltered, message)
    })
}

/// The writes that must succeed before the pool can be scaled, if any: adoptions, or a default for `replicas`.
fn prepare(snapshot: &Snapshot, deployment: &Arc<MachineDeployment>, sets: &[&Arc<MachineSet>]) -> Option<PoolPlan> {
    let mut adoptions = children::adopt_sets(snapshot, deployment);
    adoptions.extend(children::adopt_machines(snapshot, sets));
    if let Some(current) = sets.iter().rfind(|set| is_current(deployment, set)).filter(|_| adoptions.is_empty()) {
        adoptions = children::adopt_from_former_set(snapshot, deployment, current);
    }
    if let Some(plan) = PoolPlan::adopting(adoptions, read_pool(deployment)) {
        return Some(plan);
    }
    let newest = sets.last().map(|set| set.as_ref());
    if deployment.spec.replicas.is_none() {
        let kept = newest.map(|newest| {
            let total =
                || sets.iter().filter_map(|set| set.spec.replicas).map(|count| u64::from(count.unsigned_abs())).sum();
            newest.number(annotation::DESIRED_REPLICAS).unwrap_or_else(total)
        });
        let minimum = || deployment.meta.annotation(annotation::AUTOSCALER_MIN_SIZE)?.parse().ok();
        let size = i32::try_from(kept.or_else(minimum).unwrap_or(1))
            .map_or(limits::REPLICAS, |size| size.min(limits::REPLICAS));
        return Some(PoolPlan::only(write::edit(deployment, |deployment| deployment.spec.replicas = Some(size))));
    }
    None
}

fn add_set(
    snapshot: &Snapshot,
    deployment: &MachineDeployment,
    sets: &[&Arc<MachineSet>],
    newer_image: Option<SavedLookup<String>>,
    now: Time,
) -> Option<PoolPlan> {
    let mut set = children::new_set(snapshot, deployment, sets.last().map(|set| set.as_ref()), now)?;
    let purpose = newer_image.as_ref().map(|image| format!(", for image {}", image.value)).unwrap_or_default();
    images::pin(&mut set, newer_image, deployment, sets);
    let message = format!("revision {} is MachineSet {}{purpose}", set.revision(), set.meta.name());
    let event = Event::Normal(Cause::new(Reason::NewRevision, message));
    let maybe_released = children::machines_of_missing_sets(snapshot, deployment);
    Some(PoolPlan {
        events: vec![event],
        live_read: (!maybe_released.is_empty()).then_some(LiveRead::Machines(maybe_released)),
        precondition: Some(read_pool(deployment)),
        ..PoolPlan::only([write::create(set)])
    })
}

/// Makes `target` the latest revision, as after going back to its template, and brings it up to date.
fn promote(pool: &mut Pool, deployment: &MachineDeployment, target: usize) {
    let others = pool.sets.iter().enumerate().filter(|(index, _)| *index != target);
    let latest_other = others.map(|(_, set)| set.revision()).max().unwrap_or(0);
    let set = &mut pool.edited[target];
    let revision = set.revision();
    if revision <= latest_other {
        let history = set.meta.annotation(annotation::REVISION_HISTORY).unwrap_or_default();
        let mut former: Vec<_> = history.rsplit(',').filter(|it| !it.is_empty()).take(19).map(str::to_owned).collect();
        former.reverse();
        former.push(revision.to_string());
        set.meta.annotate(annotation::REVISION_HISTORY, former.join(","));
        set.meta.annotate(annotation::REVISION, latest_other + 1);
        start_afresh(set);
        let message = format!("revision {} goes back to MachineSet {}", latest_other + 1, set.meta.name());
        pool.plan.events.push(Event::Normal(Cause::new(Reason::NewRevision, message)));
    }
    set.spec.min_ready_seconds = deployment.spec.min_ready_seconds;
    let changes_nodes = !set.spec.template.means_the_same_as(&deployment.spec.template);
    if !set.spec.template.is_equivalent_to(&deployment.spec.template) {
        set.spec.template = children::set_template(deployment, set.spec.template.labels.get(label::TEMPLATE_HASH));
        set.meta.annotate(annotation::TEMPLATE_DIGEST, children::template_digest(deployment));
    }
    // A set may lack a written value that its deployment has had for long, and copying that must not end a halt.
    if changes_nodes {
        start_afresh(set);
        let message = "changing node labels, annotations, taints and tags without replacing nodes";
        pool.plan.events.push(Event::Normal(Cause::new(Reason::InPlaceUpdate, message)));
    }
}

/// A change of the template ends a halt, and needs a new canary.
fn start_afresh(set: &mut MachineSet) {
    let of_rollout = [annotation::HALTED, annotation::CANARY_PASSED, annotation::URGENT];
    set.meta.annotations.retain(|key, _| !of_rollout.contains(&key.as_str()));
}

/// Sets the label and annotation by which cluster-autoscaler recognizes a rollout. Versions after 1.34 pause their
/// scale-downs while they see Machines in a set that is not the latest.
fn show_to_autoscaler(set: &mut MachineSet, deployment: &MachineDeployment) {
    // A longer name cannot be a label's value.
    if deployment.meta.name().len() <= 63 {
        set.meta.labels.insert(label::DEPLOYMENT_NAME.to_owned(), deployment.meta.name().to_owned());
        set.meta.annotate(annotation::AUTOSCALER_REVISION, set.revision());
    }
}

/// The oldest empty sets that the history has no room for. Templates that never served do not displace the last that did.
fn beyond_history(pool: &Pool, deployment: &MachineDeployment, current: Option<usize>) -> BTreeSet<usize> {
    let old = (0..pool.sets.len()).filter(|index| Some(*index) != current && pool.sets[*index].meta.deleted.is_none());
    let is_empty =
        |index: &usize| pool.sets[*index].spec.replicas == Some(0) && pool.members_of(*index).next().is_none();
    let last_proven = old.clone().rfind(|index| is_proven(pool.sets[*index])).filter(|_| deployment.history_limit > 0);
    old.rev().skip(deployment.history_limit).filter(|index| is_empty(index) && Some(*index) != last_proven).collect()
}
