//! From drover to upstream, which knows an instance only by its `Machine-UID` tag and launches again without one.

use serde_json::json;

use super::{Effect, MigrationStep, Observation, Plan, forward, outlook, templates};
use crate::{
    api::{
        machine::Machine,
        names::{annotation, tag},
        node::Node,
        object::{Object, merge_patch},
    },
    plan::{counted, listed, machine::node_metadata, spares},
};

pub fn plan(observed: &Observation) -> Plan {
    let controllers = &observed.controllers;
    let mut plan = Plan::new(controllers);
    let tagging = tag_instances(observed, &mut plan);
    if !controllers.upstream_is_running() {
        outlook::report(observed, &mut plan);
    }
    let drover = controllers.drover.as_ref();
    if let Some(set) = observed.snapshot.sets.all().find(|set| spares::has_any(set)) {
        let fix = format!("remove {} from its pool, and wait for them to go", annotation::WARM_REPLICAS);
        plan.block(
            None,
            format!("MachineSet {} has spares, which machine-controller would leave; {fix}", set.meta.key),
        );
    }

    // drover may begin a launch between the last check and its stop. It is then started again, to finish that launch.
    let stopping = drover.filter(|drover| drover.replicas() == 0);
    plan.steps.extend(stopping.and_then(|drover| observed.await_stop(drover)));
    if let Some(work) = unfinished_work(observed) {
        if controllers.upstream_is_running() {
            let fix = "run `drover migrate --apply`, then `drover migrate --back --apply` again";
            plan.block(None, format!("machine-controller runs, so drover cannot finish its launches; {fix}"));
        }
        plan.steps.extend(drover.and_then(|drover| MigrationStep::scale(drover, true)));
        plan.steps.push(MigrationStep::wait(work));
    }
    // Tag before drover is stopped, so that a missing AWS permission does not leave the cluster without a controller.
    plan.steps.extend(tagging);
    plan.steps.extend(drover.and_then(|drover| MigrationStep::scale(drover, false)));
    plan.steps.extend(observed.drover_leads().then(|| MigrationStep::wait("drover to give up the Lease".to_owned())));
    templates::respell_pools(observed, &mut plan);
    templates::respell_machines(observed, &mut plan);
    plan.steps.extend(unmark_machines(observed));
    plan.steps.extend(release_nodes(observed));
    // The webhooks come last, because they refuse a change of a Machine's spec and fail every write if they are down.
    plan.steps.extend(observed.switch_webhooks(true));
    plan.steps.extend(controllers.upstream().filter_map(|deployment| MigrationStep::scale(deployment, true)));
    if controllers.machine_controller.is_none() {
        let description =
            "kube-system has no machine-controller to start; nothing manages the Machines until you install it";
        plan.block(Some("no-upstream"), description.to_owned());
    }
    plan
}

/// The steps that give the Machines to drover again, after a handover that failed. Nothing can be in their way. drover
/// adopts the respelt and unmarked objects as it does in any migration.
pub fn undo(observed: &Observation) -> Plan {
    let controllers = &observed.controllers;
    let mut plan = Plan::new(controllers);
    plan.steps.extend(controllers.upstream().filter_map(|deployment| MigrationStep::scale(deployment, false)));
    // Where the Lease keeps the two apart, a pod of upstream's that does not end must not keep drover from starting.
    if !controllers.machine_controller.iter().chain(&controllers.drover).all(|it| it.takes_the_lease()) {
        plan.steps.extend(controllers.machine_controller.as_ref().and_then(|it| observed.await_stop(it)));
    }
    plan.steps.extend(observed.switch_webhooks(false));
    plan.steps.extend(controllers.drover.as_ref().and_then(|drover| MigrationStep::scale(drover, true)));
    plan.steps.extend(forward::release_pools(observed));
    plan
}

/// What only drover can finish: an open launch, an update in place, or approving the certificate of a node that is booting.
fn unfinished_work(observed: &Observation) -> Option<String> {
    let snapshot = &observed.snapshot;
    let records: Vec<_> = snapshot.records.all().map(|record| record.meta.name()).collect();
    if !records.is_empty() {
        return Some(format!("drover to finish its launches (Secret {})", listed(records)));
    }
    let updating = listed(snapshot.machines.all().filter(|it| it.status.update.is_some()).map(|it| it.meta.name()));
    if !updating.is_empty() {
        return Some(format!("drover to finish updating {updating}"));
    }
    let booting = snapshot.machines.all().filter(|machine| machine.token_id().is_some() && machine.awaits_join());
    let booting: Vec<_> = booting.map(|machine| machine.meta.name()).collect();
    (!booting.is_empty()).then(|| format!("{} to join", listed(booting)))
}

fn tag_instances(observed: &Observation, plan: &mut Plan) -> Option<MigrationStep> {
    let (mut found, mut tags) = (0, Vec::new());
    for (machine, identity) in observed.reachable_machines(plan) {
        let Some(id) = machine.instance_id() else { continue };
        let uid = &machine.meta.uid;
        match observed.instances.get(id) {
            Some(instance) => {
                found += 1;
                if instance.tag(tag::MACHINE_UID) != Some(uid) {
                    let wanted = [(tag::MACHINE_UID.to_owned(), uid.clone())];
                    tags.push(Effect::Tag(identity.clone(), id.to_owned(), wanted.into()));
                }
            }
            None if !machine.is_deleting_or_retired()
                && observed.snapshot.node_of(machine).is_some_and(|node| node.is_ready()) =>
            {
                let fix = "check the account of the AWS credentials";
                plan.block(Some("ec2"), format!("EC2 does not list {id}, yet its Node is Ready; {fix}"));
            }
            None => {}
        }
    }
    plan.findings.push(format!("machine-controller takes over {}", counted(found, "instance")));
    MigrationStep::unless_empty(
        format!("set the tag {} on {}", tag::MACHINE_UID, counted(tags.len(), "instance")),
        tags,
    )
}

/// Removes drover's record of each Machine's instance. Upstream may launch another instance, and the record would then
/// be wrong.
fn unmark_machines(observed: &Observation) -> Option<MigrationStep> {
    let marks = [annotation::MANAGED, annotation::PROVIDER_ID];
    let is_marked = |machine: &Machine| {
        machine.status.instance.is_some() || marks.iter().any(|mark| machine.meta.annotations.contains_key(*mark))
    };
    let patch = json!({
        "metadata": { "annotations": { marks[0]: null, marks[1]: null } },
        "status": { "instance": null, "pool": null, "drain": null },
    });
    let marked = observed.snapshot.machines.all().filter(|machine| is_marked(machine));
    let patches: Vec<_> = marked.map(|it| Effect::Patch(Machine::KIND, it.meta.key.clone(), patch.clone())).collect();
    MigrationStep::unless_empty(
        format!("remove drover's annotations and status fields from {}", counted(patches.len(), "Machine")),
        patches,
    )
}

/// Undoes what drover did to Nodes for a rollout, because upstream never would. A Node that is on its way out stays
/// cordoned.
fn release_nodes(observed: &Observation) -> Option<MigrationStep> {
    let snapshot = &observed.snapshot;
    let machines = snapshot.machines.all().filter(|machine| machine.meta.deleted.is_none());
    let (mut patches, mut uncordoned) = (Vec::new(), Vec::new());
    for (machine, node) in machines.filter_map(|machine| Some((machine, snapshot.node_of(machine)?))) {
        let released = node_metadata::without_rollout_marks(node, machine);
        let Some(mut patch) = merge_patch(&node.document(), &released.document()) else { continue };
        patch["metadata"]["resourceVersion"] = node.meta.version.0.to_string().into();
        patches.push(Effect::Patch(Node::KIND, node.meta.key.clone(), patch));
        uncordoned.extend((node.unschedulable && !released.unschedulable).then(|| node.meta.name()));
    }
    let mut description = format!("remove the marks of drover's rollouts from {}", counted(patches.len(), "Node"));
    if !uncordoned.is_empty() {
        description += &format!(", and uncordon {}", listed(uncordoned));
    }
    MigrationStep::unless_empty(description, patches)
}
