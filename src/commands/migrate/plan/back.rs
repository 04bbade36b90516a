//! From drover to upstream, which knows an instance only by its `Machine-UID` tag and launches again without one.

use serde_json::{Value, json};

use super::{Effect, Plan, Step, Survey, templates};
use crate::{
    api::{
        machine::Machine,
        names::{annotation, tag, taint},
        node::Node,
        object::Object,
        upstream,
    },
    plan::{counted, listed},
};

pub fn plan(survey: &Survey) -> Plan {
    let controllers = &survey.controllers;
    let mut plan = Plan::new(controllers);
    check_specs(survey, &mut plan);
    let tagging = tag_instances(survey, &mut plan);
    let drover = controllers.drover.as_ref();

    // A launch can open between the last look and the stop. drover then runs again to settle it.
    let stopping = drover.filter(|drover| drover.replicas() == 0);
    plan.steps.extend(stopping.and_then(|drover| survey.await_stop(drover)));
    if let Some(work) = unfinished_work(survey) {
        if controllers.upstream_is_running() {
            let cure = "run `drover migrate --apply`, then go back again";
            plan.obstruct(None, format!("machine-controller runs, so drover cannot finish its launches; {cure}"));
        }
        plan.steps.extend(drover.and_then(|drover| Step::scale(drover, true)));
        plan.steps.push(Step::wait(work));
    }
    // Before drover stops, so that a lack of permission costs nothing.
    plan.steps.extend(tagging);
    plan.steps.extend(drover.and_then(|drover| Step::scale(drover, false)));
    plan.steps.extend(survey.drover_leads().then(|| Step::wait("drover to give up the Lease".to_owned())));
    plan.steps.extend(unmark_machines(survey));
    plan.steps.extend(untaint_nodes(survey));
    plan.steps.extend(survey.switch_webhooks(true));
    templates::align(survey, &mut plan);
    plan.steps.extend(controllers.upstream().filter_map(|deployment| Step::scale(deployment, true)));
    if controllers.machine_controller.is_none() {
        let says = "kube-system has no machine-controller to start; nothing manages the Machines until you install it";
        plan.obstruct(Some("no-upstream"), says.to_owned());
    }
    plan
}

/// What only drover can finish: an open launch, or approving the certificate of a node that is booting.
fn unfinished_work(survey: &Survey) -> Option<String> {
    let snapshot = &survey.snapshot;
    let records: Vec<_> = snapshot.records.all().map(|record| record.meta.name()).collect();
    if !records.is_empty() {
        return Some(format!("drover to settle its open launches (Secret {})", listed(records)));
    }
    let booting = snapshot.machines.all().filter(|machine| machine.token_id().is_some() && machine.awaits_join());
    let booting: Vec<_> = booting.map(|machine| machine.meta.name()).collect();
    (!booting.is_empty()).then(|| format!("{} to join", listed(booting)))
}

fn tag_instances(survey: &Survey, plan: &mut Plan) -> Option<Step> {
    let (mut found, mut tags) = (0, Vec::new());
    for (machine, identity) in survey.reachable_machines(plan) {
        let Some(id) = machine.instance_id() else { continue };
        let uid = &machine.meta.uid;
        match survey.instances.get(id) {
            Some(instance) => {
                found += 1;
                if instance.tag(tag::MACHINE_UID) != Some(uid) {
                    let wanted = [(tag::MACHINE_UID.to_owned(), uid.clone())];
                    tags.push(Effect::Tag(identity.clone(), id.to_owned(), wanted.into()));
                }
            }
            None if !machine.is_leaving() && survey.snapshot.node_of(machine).is_some_and(|node| node.is_ready()) => {
                let cure = "check the account of the AWS credentials";
                plan.obstruct(Some("ec2"), format!("EC2 does not list {id}, yet its Node is Ready; {cure}"));
            }
            None => {}
        }
    }
    plan.findings.push(format!("machine-controller takes over {}", counted(found, "instance")));
    Step::unless_empty(format!("set the tag {} on {}", tag::MACHINE_UID, counted(tags.len(), "instance")), tags)
}

/// Upstream may launch for any Machine, so what drover knew of its instance must not outlast the handover.
fn unmark_machines(survey: &Survey) -> Option<Step> {
    let marks = [annotation::MANAGED, annotation::PROVIDER_ID];
    let is_marked = |machine: &Machine| {
        machine.status.instance.is_some() || marks.iter().any(|mark| machine.meta.annotations.contains_key(*mark))
    };
    let patch = json!({
        "metadata": { "annotations": { marks[0]: null, marks[1]: null } },
        "status": { "instance": null, "pool": null },
    });
    let marked = survey.snapshot.machines.all().filter(|machine| is_marked(machine));
    let patches: Vec<_> = marked.map(|it| Effect::Patch(Machine::KIND, it.meta.key.clone(), patch.clone())).collect();
    Step::unless_empty(format!("remove drover's marks from {}", counted(patches.len(), "Machine")), patches)
}

fn untaint_nodes(survey: &Survey) -> Option<Step> {
    let untaint = |node: &Node| {
        let others: Vec<_> = node.taints.iter().filter(|other| other.key != taint::OUTDATED).collect();
        let version = node.meta.version.0.to_string();
        let patch = json!({ "metadata": { "resourceVersion": version }, "spec": { "taints": others } });
        (others.len() < node.taints.len()).then(|| Effect::Patch(Node::KIND, node.meta.key.clone(), patch))
    };
    let patches: Vec<_> = survey.snapshot.nodes.all().filter_map(|node| untaint(node)).collect();
    Step::unless_empty(format!("remove the taint {} from {}", taint::OUTDATED, counted(patches.len(), "Node")), patches)
}

fn check_specs(survey: &Survey, plan: &mut Plan) {
    for machine in survey.snapshot.machines.all().filter(|machine| !machine.is_ignored() && !machine.is_leaving()) {
        let spec: Value = machine.body()["spec"].take();
        let refused = upstream::refusals(&spec["providerSpec"]["value"]);
        if !refused.is_empty() {
            let owner = machine.set_key().unwrap_or_else(|| machine.meta.key.clone());
            let cure = "change the template and let drover roll it out first";
            plan.obstruct(
                Some("spec"),
                format!("machine-controller refuses the spec of {owner} ({}); {cure}", listed(refused)),
            );
        }
    }
}
