//! From upstream to drover.

use std::collections::BTreeMap;

use serde_json::json;

use super::{Effect, MigrationStep, Observation, Plan, carry, kubeone};
use crate::{
    api::{
        deployment::MachineDeployment,
        instance_spec::Identity,
        labels,
        machine::Machine,
        machine_set::MachineSet,
        names::{annotation, finalizer, tag},
        object::Object,
        object::StringMap,
    },
    commands::controller_deployment::ControllerDeployment,
    plan::{counted, ignored_settings, instance::Instance, launch_config, listed, machine::sought_uids},
};

pub fn plan(observed: &Observation) -> Plan {
    let controllers = &observed.controllers;
    let mut plan = Plan::new(controllers);
    // Tag before upstream is stopped, so that a missing AWS permission does not leave the cluster without a controller.
    let tagging = adopt(observed, &mut plan);
    plan.steps.extend(tagging);
    check_upstream(observed, &mut plan);
    check_pools(observed, &mut plan);
    check_members(observed, &mut plan);
    // Stop the standby controller first. Otherwise it would take the Lease before the migration is ready for that.
    let stop_upstream = || controllers.upstream().filter_map(|deployment| MigrationStep::scale(deployment, false));
    let await_upstream = || controllers.upstream().filter_map(|deployment| observed.await_stop(deployment));
    if observed.drover_leads() {
        plan.steps.extend(stop_upstream().chain(await_upstream()));
    } else if controllers.upstream_is_running() {
        plan.steps.extend(controllers.drover.as_ref().and_then(|drover| MigrationStep::scale(drover, false)));
    }
    match &controllers.drover {
        Some(drover) => carry::settings(observed, drover, &mut plan),
        None => {
            let fix = "run `drover install` first; beside machine-controller it stays stopped";
            plan.block(None, format!("drover is not installed; {fix}"));
            // Copy the settings to an empty Deployment, so that the report still shows what would be carried over.
            carry::settings(observed, &ControllerDeployment::default(), &mut plan);
        }
    }
    if !observed.drover_leads() {
        plan.steps.extend(stop_upstream().chain(await_upstream()));
    }
    plan.steps.extend(observed.switch_webhooks(false));
    plan.steps.extend(release_pools(observed));
    plan.steps.extend(forget_managed(observed));
    plan.steps.extend(controllers.drover.as_ref().and_then(|drover| MigrationStep::scale(drover, true)));
    plan
}

/// Reports the instances that drover will adopt. Returns the step that gives them their cluster tags.
fn adopt(observed: &Observation, plan: &mut Plan) -> Option<MigrationStep> {
    let cluster_flag = observed.controllers.drover.as_ref().and_then(|drover| drover.flag("cluster-id"));
    let mut by_owner: BTreeMap<String, Vec<&str>> = BTreeMap::new();
    let (mut without_instance, mut without_node, mut tags) = (Vec::new(), Vec::new(), Vec::new());
    for (machine, identity) in observed.reachable_machines(plan) {
        let Some(instance) = instance_of(observed, machine, plan) else {
            without_instance.push(machine.meta.key.to_string());
            continue;
        };
        if !machine.has_joined() && !machine.is_deleting_or_retired() {
            without_node.push(machine.meta.key.to_string());
        }
        let owner = machine
            .set_key()
            .map_or_else(|| format!("Machine {}", machine.meta.key), |set| format!("MachineSet {set}"));
        let tagged: Vec<_> = instance.tags.iter().filter_map(|(key, value)| tag::cluster_id(key, value)).collect();
        match launch_config::stated_cluster_id(cluster_flag.as_deref(), &machine.spec.provider.instance) {
            Ok(Some(id)) if tagged.is_empty() => {
                let cluster_tag = [(format!("{}{id}", tag::CLUSTER_PREFIX), "owned".to_owned())];
                tags.push(Effect::Tag(identity.clone(), instance.id.clone(), cluster_tag.into()));
            }
            Ok(Some(id)) if !tagged.contains(&id.as_str()) => plan.block(
                Some("cluster-id"),
                format!("instances of {owner} are tagged for cluster {}, not {id}; check --cluster-id", listed(tagged)),
            ),
            Ok(None) if tagged.is_empty() => plan.block(
                Some("cluster-id"),
                format!(
                    "instances of {owner} have no cluster tag; name the cluster with `drover install --cluster-id`"
                ),
            ),
            Err(conflict) => plan.block(Some("cluster-id"), format!("{owner}: {conflict}")),
            Ok(_) => {}
        }
        by_owner.entry(owner).or_default().push(&instance.id);
    }
    for (owner, ids) in by_owner {
        plan.findings.push(format!("drover adopts {} of {owner}: {}", counted(ids.len(), "instance"), listed(ids)));
    }
    if !without_instance.is_empty() {
        let outlook = "drover keeps looking for five minutes before it concludes that there is none";
        plan.findings.push(format!("EC2 lists no instance for {}; {outlook}", listed(without_instance)));
    }
    if !without_node.is_empty() {
        let outlook = "drover replaces an instance that does not join within --join-cluster-timeout";
        plan.findings.push(format!("no Node has joined for {}; {outlook}", listed(without_node)));
    }
    MigrationStep::unless_empty(format!("add the cluster tag to {}", counted(tags.len(), "instance")), tags)
}

/// The instances that upstream launched, each with its account and the tags that drover's IAM policy asks for.
pub fn inherited_instances(observed: &Observation) -> Vec<(&Identity, &Instance, StringMap)> {
    let (mut unused_plan, mut inherited) = (Plan::new(&observed.controllers), Vec::new());
    for (machine, identity) in observed.reachable_machines(&mut unused_plan) {
        if let Some(instance) = instance_of(observed, machine, &mut unused_plan).filter(|it| it.cluster_uid().is_none())
        {
            let mut tags = instance.tags.clone();
            tags.retain(|key, _| key.starts_with(tag::CLUSTER_PREFIX) || key == tag::MACHINE_UID);
            inherited.push((identity, instance, tags));
        }
    }
    inherited
}

fn instance_of<'a>(observed: &'a Observation, machine: &Machine, plan: &mut Plan) -> Option<&'a Instance> {
    let key = &machine.meta.key;
    let tagged: Vec<_> = sought_uids(machine).iter().flat_map(|uid| observed.tagged_for(uid)).collect();
    let chosen = machine.instance_id().map_or(tagged.first().copied(), |id| observed.instances.get(id));
    let others: Vec<_> = tagged.iter().filter(|it| chosen != Some(**it)).map(|it| &it.id).collect();
    if !others.is_empty() {
        let (bound, others) = (chosen.map(|it| it.id.as_str()).or(machine.instance_id()), listed(others));
        let fix = "delete the Machine while machine-controller runs, or terminate the instance that is not wanted";
        let description =
            format!("Machine {key} gets {}, which leaves {others} unmanaged; {fix}", bound.unwrap_or_default());
        plan.block(Some("extra-instance"), description);
    }
    if chosen.is_none() && observed.snapshot.node_of(machine).is_some_and(|node| node.is_ready()) {
        let fix = "check the account of the AWS credentials, and the instance's Machine-UID tag";
        plan.block(Some("ec2"), format!("Machine {key} has a Ready Node, but EC2 lists no instance for it; {fix}"));
    }
    chosen
}

fn check_upstream(observed: &Observation, plan: &mut Plan) {
    let controllers = &observed.controllers;
    kubeone::check(observed, plan);
    let other_holder = observed.lease_holder().filter(|_| !observed.drover_leads());
    if let Some(holder) = other_holder.filter(|_| controllers.machine_controller.is_none()) {
        let fix = "stop it, and give `drover install` its credentials and node settings";
        let description =
            format!("a machine-controller outside kube-system is running ({holder} holds the Lease); {fix}");
        plan.block(None, description);
    }
    let mut pools = observed.snapshot.deployments.all();
    if controllers.system_manager.is_none() && pools.any(|it| it.meta.has_finalizer(finalizer::SYSTEM_MANAGER)) {
        let fix = "give `drover install` the cluster DNS, proxy, mirrors and pause image that it had";
        let description =
            format!("operating-system-manager is not in kube-system, so its node settings are unknown; {fix}");
        plan.block(Some("node-settings"), description);
    }
    if controllers.upstream_is_running() {
        plan.findings.push("machine-controller is still running".to_owned());
    }
}

fn check_pools(observed: &Observation, plan: &mut Plan) {
    let snapshot = &observed.snapshot;
    for MachineDeployment { meta, spec, .. } in snapshot.deployments.all().map(|it| &**it) {
        let updates = ignored_settings::flatcar_updates_warning(&spec.template.spec);
        plan.findings.extend(updates.map(|warning| format!("in {}, {warning}", meta.key)));
        if let Some(profile) = ignored_settings::custom_profile(meta) {
            let fix = "once drover runs, put what the profile adds in operatingSystemSpec";
            let description = format!("new nodes of {} would not get the custom OS profile {profile}; {fix}", meta.key);
            plan.block(Some("os-profile"), description);
        }
    }
    let deployments = snapshot.deployments.all().map(|it| ("MachineDeployment", &it.meta, &it.spec.problems));
    let lone_sets = snapshot.lone_sets();
    let lone_machines = snapshot.machines.all().filter(|it| it.set_key().is_none() && !it.is_ignored());
    let specs = deployments
        .chain(lone_sets.map(|it| ("MachineSet", &it.meta, &it.spec.problems)))
        .chain(lone_machines.map(|it| ("Machine", &it.meta, &it.spec.problems)));
    for (kind, meta, problems) in specs.filter(|(.., problems)| !problems.0.is_empty()) {
        plan.block(Some("spec"), format!("drover could launch nothing for {kind} {}: {problems}", meta.key));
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
fn check_members(observed: &Observation, plan: &mut Plan) {
    let snapshot = &observed.snapshot;
    let staying =
        |set: &MachineSet| snapshot.machines_owned_by(&set.meta.uid).filter(|it| !it.is_deleting_or_retired());
    for deployment in snapshot.deployments.all() {
        let outdated = observed.outdated_machines(deployment);
        if outdated > 0 && !deployment.paused {
            let (key, count) = (&deployment.meta.key, counted(outdated, "Machine"));
            plan.findings.push(format!("drover finishes the rollout of {key}, which has {count} to replace"));
        }
    }
    // Upstream counts a set's Machines by selector, so it has replaced those whose labels no longer match. drover
    // counts by owner, so it would find too many and scale down.
    for set in snapshot.sets.all() {
        let unselected = staying(set).filter(|machine| !labels::selects(&set.spec.selector, &machine.meta.labels));
        let unselected = listed(unselected.map(|machine| machine.meta.name()));
        if !unselected.is_empty() {
            let fix = "remove the owner reference to keep every node, or delete the Machine";
            let key = &set.meta.key;
            let description = format!(
                "MachineSet {key} owns {unselected} but does not select it, so drover would shrink the MachineSet; \
                 {fix}"
            );
            plan.block(Some("relabelled"), description);
        }
    }
}

/// Without operating-system-manager, its finalizer would keep a deleted pool for ever.
pub(super) fn release_pools(observed: &Observation) -> Option<MigrationStep> {
    let name = finalizer::SYSTEM_MANAGER;
    let held = observed.snapshot.deployments.all().filter(|pool| pool.meta.has_finalizer(name));
    let patches = held.map(|pool| {
        let others: Vec<_> = pool.meta.finalizers.iter().filter(|other| *other != name).collect();
        let metadata = json!({ "finalizers": others, "resourceVersion": pool.meta.version.0.to_string() });
        Effect::Patch(MachineDeployment::KIND, pool.meta.key.clone(), json!({ "metadata": metadata }))
    });
    let patches: Vec<_> = patches.collect();
    let description = format!("remove the finalizer {name} from {}", counted(patches.len(), "MachineDeployment"));
    MigrationStep::unless_empty(description, patches)
}

/// If upstream was started by hand, it may have launched instances for drover's Machines. Removing the annotation makes
/// drover look for those instead of launching again.
fn forget_managed(observed: &Observation) -> Option<MigrationStep> {
    let snapshot = &observed.snapshot;
    let was_launched_by_upstream = |machine: &Machine| {
        let is_unbound = machine.is_managed() && machine.instance_id().is_none();
        is_unbound && !snapshot.is_in_open_launch(machine) && observed.tagged_for(&machine.meta.uid).next().is_some()
    };
    let patch = json!({ "metadata": { "annotations": { annotation::MANAGED: null } } });
    let affected = snapshot.machines.all().filter(|machine| was_launched_by_upstream(machine));
    let patches: Vec<_> = affected.map(|it| Effect::Patch(Machine::KIND, it.meta.key.clone(), patch.clone())).collect();
    let description = format!("have drover look for the instances of {}", counted(patches.len(), "Machine"));
    MigrationStep::unless_empty(description, patches)
}
