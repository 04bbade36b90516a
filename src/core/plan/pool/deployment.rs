//! A MachineDeployment: which set is current, its revisions and their history.

use std::{collections::BTreeSet, ops::ControlFlow, sync::Arc};

use super::{
    Member, Pool, PoolPlan, RefusedWrite, ScaleParams, autoscaler, children,
    deployment_status::report_on_deployment,
    invalid,
    pace::{self, Pace},
    remediation, restoring,
};
use crate::{
    api::{
        deployment::MachineDeployment,
        limits,
        machine_set::MachineSet,
        names::{annotation, finalizer, label},
        object::Key,
        policy::Policy,
        reason::Reason,
        status::Cause,
        time::Time,
    },
    plan::{Context, Event, RequeueAt, live_read::LiveRead, skew, snapshot::Snapshot, write},
};

pub fn plan(
    snapshot: &Snapshot,
    deployment: &Arc<MachineDeployment>,
    refused: Option<&RefusedWrite>,
    context: &Context,
) -> PoolPlan {
    let spec = &deployment.spec;
    let mut sets: Vec<_> = snapshot.sets_of(deployment).collect();
    sets.retain(|set| set.meta.key.namespace == deployment.meta.key.namespace);
    sets.sort_by_key(|set| (set.meta.deleted.is_none(), set.revision(), set.meta.created));
    let newest = sets.iter().rposition(|set| set.meta.deleted.is_none());
    let current = sets.iter().rposition(|set| is_current(deployment, set));

    let too_new = || skew::blocked_by(&spec.template.spec, spec.policy.allow_newer_kubelet, &context.server);
    let was_altered = || if current.is_none() { altered(deployment, sets[newest?]) } else { None };
    let wrong_order = || pace::earlier_pools(snapshot, deployment).err();
    let spec_problem = invalid(spec)
        .or_else(|| misplaced_annotations(deployment, &sets))
        .or_else(wrong_order)
        .or_else(too_new)
        .or_else(was_altered);
    let is_rolling = spec_problem.is_none() && !deployment.paused;
    // While a set is being deleted with `--cascade=orphan`, its Machines belong to no set, and the pool would create
    // them again.
    let is_orphaning = sets.iter().any(|set| set.meta.deleted.is_some() && set.meta.has_finalizer(finalizer::ORPHAN));
    let is_unreadable = spec.is_unreadable || sets.iter().any(|set| set.spec.is_unreadable);
    let is_copy = sets.is_empty() && deployment.meta.annotation(annotation::REVISION).is_some();
    let restoring = restoring::awaited(snapshot, &deployment.meta, &sets, is_copy);
    let is_held = is_unreadable || is_orphaning || restoring.is_some();
    let may_act = refused.is_none_or(|it| !it.is_fresh) && deployment.meta.deleted.is_none() && !is_held;
    if may_act && let Some(plan) = prepare(snapshot, deployment, &sets, is_rolling && current.is_none(), context.now) {
        return plan;
    }

    let mut pool = Pool::new(snapshot, context, &deployment.meta, read_pool(deployment), spec, sets);
    let mut edited = MachineDeployment::clone(deployment);
    if let Some(target) = (if is_rolling { current } else { newest }).filter(|_| may_act) {
        let replicas = spec.replicas.and_then(|replicas| usize::try_from(replicas).ok()).unwrap_or(0);
        let former = newest.and_then(|newest| pool.sets[newest].number(annotation::DESIRED_REPLICAS));
        let params = ScaleParams {
            replicas,
            former_replicas: former.and_then(|count| count.try_into().ok()).unwrap_or(replicas),
            bounds: deployment.bounds(replicas),
            target,
            is_rolling,
            pace: Pace::Free,
            may_remediate: spec_problem.is_none(),
        };
        if let ControlFlow::Break(plan) = scale_and_roll(&mut pool, deployment, &mut edited, params) {
            return plan;
        }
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
    mut params: ScaleParams,
) -> ControlFlow<PoolPlan> {
    let break_if = |plan: Option<PoolPlan>| plan.map_or(ControlFlow::Continue(()), ControlFlow::Break);
    let (target, now) = (params.target, pool.context.now);
    if params.replicas < params.former_replicas && pool.must_resist_autoscaler(target) {
        break_if(autoscaler::restore_replicas(deployment, &pool.members, &params, now))?;
        pool.look_for_marks();
    }
    autoscaler::finish_removal(&mut edited.meta, &mut pool.members, now, &mut pool.plan.requeue);
    if params.is_rolling {
        promote(pool, deployment, target);
        remediation::expire(&mut pool.members, &deployment.spec.policy, now, &mut pool.plan.requeue);
        pool.mark_on_demand_base();
        pool.correct_capacity_types(target, params.replicas);
    }
    // A node that leaves its zone or returns to spot may get no replacement, so that must be available first. Without a
    // surge it cannot be, and the node goes only if the pool has another zone.
    let has_one_zone = !deployment.spec.template.spec.provider.instance.may_span_zones();
    let mut leaving = pool.members.iter().filter(|member| member.is_evacuated && member.is_present());
    if pool.wanted_spot.is_some() || leaving.any(|it| params.bounds.surge > 0 || (has_one_zone && it.set == target)) {
        params.bounds.unavailable = 0;
    }
    // The halt is stored before any Machine is taken back, because that erases the Machine's verdict.
    break_if(pool.halt_if_unhealthy(&params))?;
    break_if(pool.reinstate(target, params.is_rolling))?;
    params.pace = pool.pace(deployment, target);
    pool.scale(&params);

    let set = &mut pool.edited[target];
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
    let (wanted, has) = (&deployment.spec.template, &set.spec.template);
    set.meta.deleted.is_none()
        && if deployment.spec.policy.in_place { wanted.launches_like(has) } else { wanted.means_the_same_as(has) }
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
pub fn awaited_removal(snapshot: &Snapshot, deployment: &MachineDeployment, now: Time) -> Option<Key> {
    let sets: Vec<_> = snapshot.sets_of(deployment).collect();
    let members = Member::all(snapshot, &sets, &deployment.spec, now, &mut RequeueAt::default());
    members.into_iter().find(Member::awaits_removal).map(|member| member.machine.meta.key.clone())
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

/// The writes that must succeed before the pool can be scaled, if any: adoptions, a default for `replicas`, or a new
/// set.
fn prepare(
    snapshot: &Snapshot,
    deployment: &Arc<MachineDeployment>,
    sets: &[&Arc<MachineSet>],
    needs_set: bool,
    now: Time,
) -> Option<PoolPlan> {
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
    let set = needs_set.then(|| children::new_set(snapshot, deployment, newest, now)).flatten()?;
    let event = Event::Normal(Cause::new(
        Reason::NewRevision,
        format!("revision {} is MachineSet {}", set.revision(), set.meta.name()),
    ));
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
    set.meta.annotations.retain(|key, _| ![annotation::HALTED, annotation::CANARY_PASSED].contains(&key.as_str()));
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

/// The oldest empty sets that the history has no room for.
fn beyond_history(pool: &Pool, deployment: &MachineDeployment, current: Option<usize>) -> BTreeSet<usize> {
    let old = (0..pool.sets.len()).filter(|index| Some(*index) != current && pool.sets[*index].meta.deleted.is_none());
    let is_empty =
        |index: &usize| pool.sets[*index].spec.replicas == Some(0) && pool.members_of(*index).next().is_none();
    old.rev().skip(deployment.history_limit).filter(is_empty).collect()
}
