//! From upstream to drover.

use std::collections::BTreeMap;

use serde_json::json;

use super::{Effect, Plan, Step, Survey, carry};
use crate::{
    api::{
        deployment::MachineDeployment,
        labels,
        machine::Machine,
        machine_set::MachineSet,
        names::{annotation, finalizer, label, tag},
        object::Object,
    },
    commands::controller_deployment::ControllerDeployment,
    plan::{counted, instance::Instance, listed, machine::sought_uids, site},
};

/// The profiles that come with operating-system-manager. drover's own userdata does their job.
const STOCK_PROFILES: [&str; 7] =
    ["osp-ubuntu", "osp-amzn2", "osp-rhel", "osp-rockylinux", "osp-centos", "osp-flatcar", "osp-flatcar-cloud-init"];

pub fn plan(survey: &Survey) -> Plan {
    let controllers = &survey.controllers;
    let mut plan = Plan::new(controllers);
    // Before upstream stops, so that a lack of permission costs nothing.
    let tagging = adopt(survey, &mut plan);
    plan.steps.extend(tagging);
    check_upstream(survey, &mut plan);
    check_pools(survey, &mut plan);
    check_members(survey, &mut plan);
    // The controller without the Lease stops first, or it would take that before the way is clear.
    let stop_upstream = || controllers.upstream().filter_map(|deployment| Step::scale(deployment, false));
    let await_upstream = || controllers.upstream().filter_map(|deployment| survey.await_stop(deployment));
    if survey.drover_leads() {
        plan.steps.extend(stop_upstream().chain(await_upstream()));
    } else if controllers.upstream_is_running() {
        plan.steps.extend(controllers.drover.as_ref().and_then(|drover| Step::scale(drover, false)));
    }
    match &controllers.drover {
        Some(drover) => carry::settings(survey, drover, &mut plan),
        None => {
            let cure = "run `drover install` first; beside machine-controller it stays stopped";
            plan.obstruct(None, format!("drover is not installed; {cure}"));
            // Only so that the report shows what would be carried over.
            carry::settings(survey, &ControllerDeployment::default(), &mut plan);
        }
    }
    if !survey.drover_leads() {
        plan.steps.extend(stop_upstream().chain(await_upstream()));
    }
    plan.steps.extend(survey.switch_webhooks(false));
    plan.steps.extend(release_pools(survey));
    plan.steps.extend(forget_managed(survey));
    plan.steps.extend(controllers.drover.as_ref().and_then(|drover| Step::scale(drover, true)));
    plan
}

/// Reports the instances that drover will adopt. Returns the step that gives them their cluster tags.
fn adopt(survey: &Survey, plan: &mut Plan) -> Option<Step> {
    let cluster_flag = survey.controllers.drover.as_ref().and_then(|drover| drover.flag("cluster-id"));
    let mut by_owner: BTreeMap<String, Vec<&str>> = BTreeMap::new();
    let (mut without_instance, mut without_node, mut tags) = (Vec::new(), Vec::new(), Vec::new());
    for (machine, identity) in survey.reachable_machines(plan) {
        let Some(instance) = instance_of(survey, machine, plan) else {
            without_instance.push(machine.meta.key.to_string());
            continue;
        };
        if !machine.has_joined() && !machine.is_leaving() {
            without_node.push(machine.meta.key.to_string());
        }
        let owner = machine
            .set_key()
            .map_or_else(|| format!("Machine {}", machine.meta.key), |set| format!("MachineSet {set}"));
        let tagged: Vec<_> = instance.tags.iter().filter_map(|(key, value)| tag::cluster_id(key, value)).collect();
        match site::stated_cluster_id(cluster_flag.as_deref(), &machine.spec.provider.instance) {
            Ok(Some(id)) if tagged.is_empty() => {
                let cluster_tag = [(format!("{}{id}", tag::CLUSTER_PREFIX), "owned".to_owned())];
                tags.push(Effect::Tag(identity.clone(), instance.id.clone(), cluster_tag.into()));
            }
            Ok(Some(id)) if !tagged.contains(&id.as_str()) => plan.obstruct(
                Some("cluster-id"),
                format!("instances of {owner} are tagged for cluster {}, not {id}; check --cluster-id", listed(tagged)),
            ),
            Ok(None) if tagged.is_empty() => plan.obstruct(
                Some("cluster-id"),
                format!(
                    "instances of {owner} have no cluster tag; name the cluster with `drover install --cluster-id`"
                ),
            ),
            Err(conflict) => plan.obstruct(Some("cluster-id"), format!("{owner}: {conflict}")),
            Ok(_) => {}
        }
        by_owner.entry(owner).or_default().push(&instance.id);
    }
    for (owner, ids) in by_owner {
        plan.findings.push(format!("drover adopts {} of {owner}: {}", counted(ids.len(), "instance"), listed(ids)));
    }
    if !without_instance.is_empty() {
        let fate = "drover looks for five minutes more before it takes that as true";
        plan.findings.push(format!("EC2 lists no instance for {}; {fate}", listed(without_instance)));
    }
    if !without_node.is_empty() {
        let fate = "drover replaces an instance that does not join within --join-cluster-timeout";
        plan.findings.push(format!("no Node has joined for {}; {fate}", listed(without_node)));
    }
    Step::unless_empty(format!("add the cluster tag to {}", counted(tags.len(), "instance")), tags)
}

fn instance_of<'a>(survey: &'a Survey, machine: &Machine, plan: &mut Plan) -> Option<&'a Instance> {
    let key = &machine.meta.key;
    let tagged: Vec<_> = sought_uids(machine).iter().flat_map(|uid| survey.tagged_for(uid)).collect();
    let chosen = machine.instance_id().map_or(tagged.first().copied(), |id| survey.instances.get(id));
    let others: Vec<_> = tagged.iter().filter(|it| chosen != Some(**it)).map(|it| &it.id).collect();
    if !others.is_empty() {
        let (bound, others) = (chosen.map(|it| it.id.as_str()).or(machine.instance_id()), listed(others));
        let cure = "delete the Machine while machine-controller runs, or terminate the instance that is not wanted";
        let says = format!("Machine {key} gets {}, which leaves {others} unmanaged; {cure}", bound.unwrap_or_default());
        plan.obstruct(Some("extra-instance"), says);
    }
    if chosen.is_none() && survey.snapshot.node_of(machine).is_some_and(|node| node.is_ready()) {
        let cure = "check the account of the AWS credentials, and the instance's Machine-UID tag";
        plan.obstruct(Some("ec2"), format!("Machine {key} has a Ready Node, but EC2 lists no instance for it; {cure}"));
    }
    chosen
}

fn check_upstream(survey: &Survey, plan: &mut Plan) {
    let controllers = &survey.controllers;
    let is_addon = |deployment: &&ControllerDeployment| deployment.has_label(label::KUBEONE_ADDON);
    if controllers.upstream().filter(is_addon).any(|deployment| deployment.stopped_replicas().is_none()) {
        let cure = "set machineController.deploy and operatingSystemManager.deploy to false in its manifest";
        plan.obstruct(
            Some("kubeone"),
            format!("the next `kubeone apply` would start machine-controller again; {cure}"),
        );
    }
    let stranger = survey.lease_holder().filter(|_| !survey.drover_leads());
    if let Some(holder) = stranger.filter(|_| controllers.machine_controller.is_none()) {
        let cure = "stop it, and give `drover install` its credentials and node settings";
        let says = format!("a machine-controller outside kube-system is running ({holder} holds the Lease); {cure}");
        plan.obstruct(None, says);
    }
    let mut pools = survey.snapshot.deployments.all();
    if controllers.system_manager.is_none() && pools.any(|it| it.meta.has_finalizer(finalizer::SYSTEM_MANAGER)) {
        let cure = "give `drover install` the cluster DNS, proxy, mirrors and pause image that it had";
        let says = format!("operating-system-manager is not in kube-system, so its node settings are unknown; {cure}");
        plan.obstruct(Some("node-settings"), says);
    }
    if controllers.upstream_is_running() {
        plan.findings.push("machine-controller is still running".to_owned());
    }
}

fn check_pools(survey: &Survey, plan: &mut Plan) {
    let snapshot = &survey.snapshot;
    for MachineDeployment { meta, .. } in snapshot.deployments.all().map(|it| &**it) {
        if let Some(profile) = meta.annotation(annotation::SYSTEM_PROFILE).filter(|it| !STOCK_PROFILES.contains(it)) {
            let cure = "once drover runs, put what it adds in operatingSystemSpec";
            let says = format!("new nodes of {} would not get the custom OS profile {profile}; {cure}", meta.key);
            plan.obstruct(Some("os-profile"), says);
        }
    }
    let deployments = snapshot.deployments.all().map(|it| ("MachineDeployment", &it.meta, &it.spec.problems));
    let lone_sets = snapshot.sets.all().filter(|set| set.deployment_key().is_none());
    let lone_machines = snapshot.machines.all().filter(|it| it.set_key().is_none() && !it.is_ignored());
    let specs = deployments
        .chain(lone_sets.map(|it| ("MachineSet", &it.meta, &it.spec.problems)))
        .chain(lone_machines.map(|it| ("Machine", &it.meta, &it.spec.problems)));
    for (kind, meta, problems) in specs.filter(|(.., problems)| !problems.0.is_empty()) {
        plan.obstruct(Some("spec"), format!("drover could launch nothing for {kind} {}: {problems}", meta.key));
    }
    let ignored: Vec<_> = snapshot.machines.all().filter(|it| it.is_ignored()).map(|it| it.meta.name()).collect();
    if !ignored.is_empty() {
        plan.findings.push(format!("drover leaves {} to another controller", listed(ignored)));
    }
    if snapshot.machines.all().any(|machine| machine.meta.has_finalizer(finalizer::RED_HAT)) {
        plan.findings.push("drover does not unregister a deleted RHEL node from its subscription".to_owned());
    }
}

/// Reports the nodes that drover would remove with no further edit.
fn check_members(survey: &Survey, plan: &mut Plan) {
    let snapshot = &survey.snapshot;
    let staying = |set: &MachineSet| snapshot.machines_owned_by(&set.meta.uid).filter(|it| !it.is_leaving());
    for MachineDeployment { meta, spec, paused, .. } in snapshot.deployments.all().map(|it| &**it) {
        let current = survey.current_set(&meta.uid, &spec.template).map(|set| &set.meta.uid);
        let outdated = survey.sets_of(&meta.uid).filter(|set| Some(&set.meta.uid) != current).flat_map(staying).count();
        if outdated > 0 && !paused {
            let count = counted(outdated, "Machine");
            plan.findings.push(format!("drover finishes the rollout of {}, which has {count} to replace", meta.key));
        }
    }
    // Upstream counts by selector, and so has replaced these. drover counts by owner, and would find too many.
    for set in snapshot.sets.all() {
        let strays = staying(set).filter(|machine| !labels::selects(&set.spec.selector, &machine.meta.labels));
        let strays = listed(strays.map(|machine| machine.meta.name()));
        if !strays.is_empty() {
            let cure = "remove the owner reference to keep all, or delete the Machine";
            let key = &set.meta.key;
            let says =
                format!("MachineSet {key} owns {strays} but does not select it, so drover would shrink it; {cure}");
            plan.obstruct(Some("relabelled"), says);
        }
    }
}

/// Without operating-system-manager, its finalizer would keep a deleted pool for ever.
fn release_pools(survey: &Survey) -> Option<Step> {
    let name = finalizer::SYSTEM_MANAGER;
    let held = survey.snapshot.deployments.all().filter(|pool| pool.meta.has_finalizer(name));
    let patches = held.map(|pool| {
        let others: Vec<_> = pool.meta.finalizers.iter().filter(|other| *other != name).collect();
        let metadata = json!({ "finalizers": others, "resourceVersion": pool.meta.version.0.to_string() });
        Effect::Patch(MachineDeployment::KIND, pool.meta.key.clone(), json!({ "metadata": metadata }))
    });
    let patches: Vec<_> = patches.collect();
    let says = format!("remove the finalizer {name} from {}", counted(patches.len(), "MachineDeployment"));
    Step::unless_empty(says, patches)
}

/// An upstream that was started by hand may have launched for drover's Machines. drover would not look, and launch again.
fn forget_managed(survey: &Survey) -> Option<Step> {
    let snapshot = &survey.snapshot;
    let is_overtaken = |machine: &Machine| {
        let is_unbound = machine.is_managed() && machine.instance_id().is_none();
        is_unbound && !snapshot.is_in_open_launch(machine) && survey.tagged_for(&machine.meta.uid).next().is_some()
    };
    let patch = json!({ "metadata": { "annotations": { annotation::MANAGED: null } } });
    let overtaken = snapshot.machines.all().filter(|machine| is_overtaken(machine));
    let patches: Vec<_> =
        overtaken.map(|it| Effect::Patch(Machine::KIND, it.meta.key.clone(), patch.clone())).collect();
    let says = format!("have drover look for the instances of {}", counted(patches.len(), "Machine"));
    Step::unless_empty(says, patches)
}
