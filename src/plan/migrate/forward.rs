//! From upstream to drover.

use std::collections::BTreeMap;

use serde_json::json;

use super::{Effect, Plan, Step, Survey, carry};
use crate::{
    api::{
        deployment::MachineDeployment,
        machine::Machine,
        names::{annotation, finalizer, label, tag},
        object::{Meta, Object},
    },
    plan::{counted, instance::Instance, listed, machine::sought_uids, site, workload::Workload},
};

/// The profiles that come with operating-system-manager. drover's own userdata does their job.
const STOCK_PROFILES: [&str; 7] =
    ["osp-ubuntu", "osp-amzn2", "osp-rhel", "osp-rockylinux", "osp-centos", "osp-flatcar", "osp-flatcar-cloud-init"];

pub fn plan(survey: &Survey) -> Plan {
    let mut plan = Plan::default();
    let controllers = &survey.controllers;
    let tagging = adopt(survey, &mut plan);
    check_upstream(survey, &mut plan);
    check_pools(survey, &mut plan);
    match &controllers.drover {
        Some(drover) => carry::settings(survey, drover, &mut plan),
        None => {
            let cure = "run `drover install` first, which leaves it stopped while machine-controller runs";
            plan.obstruct(None, format!("drover is not installed; {cure}"));
            // Only so that the report shows what would be carried over.
            let blank = Workload(json!({ "spec": { "template": { "spec": { "containers": [{}] } } } }));
            carry::settings(survey, &blank, &mut plan);
        }
    }
    // A drover that is standing by would take the Lease before the way is clear.
    let standby = controllers.drover.iter().filter(|_| controllers.upstream_is_running());
    plan.steps.extend(standby.chain(controllers.upstream()).filter_map(|workload| Step::scale(workload, false)));
    plan.steps.extend(controllers.upstream().filter_map(|workload| survey.await_stop(workload)));
    plan.steps.extend(survey.switch_webhooks(false));
    plan.steps.extend(release(survey.snapshot.deployments.all().map(|it| &**it), finalizer::SYSTEM_MANAGER));
    plan.steps.extend(release(survey.snapshot.machines.all().map(|it| &**it), finalizer::RED_HAT));
    plan.steps.extend(tagging);
    plan.steps.extend(controllers.drover.as_ref().and_then(|drover| Step::scale(drover, true)));
    plan
}

/// Reports the instances that drover will adopt. Returns the step that gives them their cluster tags.
fn adopt(survey: &Survey, plan: &mut Plan) -> Option<Step> {
    let cluster_flag = survey.controllers.drover.as_ref().and_then(|drover| drover.flag("cluster-id"));
    let mut by_owner: BTreeMap<String, Vec<&str>> = BTreeMap::new();
    let (mut without_instance, mut tags) = (Vec::new(), Vec::new());
    for (machine, identity) in survey.reachable_machines(plan) {
        let Some(instance) = instance_of(survey, machine, plan) else {
            without_instance.push(machine.meta.key.to_string());
            continue;
        };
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
        plan.findings.push(format!("{owner}: drover adopts {} ({})", counted(ids.len(), "instance"), listed(ids)));
    }
    if !without_instance.is_empty() {
        let fate = "drover looks for five minutes, then launches, replaces or releases";
        plan.findings.push(format!("EC2 has no instance for {}: {fate}", listed(without_instance)));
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
        let cure = "delete the Machine while upstream runs, or terminate the instance that is not wanted";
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
    let is_addon = |workload: &&Workload| !workload.0["metadata"]["labels"][label::KUBEONE_ADDON].is_null();
    if controllers.upstream().filter(is_addon).any(|workload| workload.stopped_replicas().is_none()) {
        let cure = "set machineController.deploy and operatingSystemManager.deploy to false in its manifest";
        plan.obstruct(Some("kubeone"), format!("the next `kubeone apply` would start upstream again; {cure}"));
    }
    let stranger = survey.lease_holder().filter(|holder| !holder.starts_with("drover_"));
    if let Some(holder) = stranger.filter(|_| controllers.machine_controller.is_none()) {
        let cure = "stop it, and give `drover install` its credentials and node settings";
        let says = format!("a machine-controller outside kube-system is running ({holder} holds the Lease); {cure}");
        plan.obstruct(None, says);
    }
    if controllers.upstream_is_running() {
        plan.findings.push("machine-controller is still running".to_owned());
    }
}

fn check_pools(survey: &Survey, plan: &mut Plan) {
    let snapshot = &survey.snapshot;
    for MachineDeployment { meta, .. } in snapshot.deployments.all().map(|it| &**it) {
        if let Some(profile) = meta.annotation(annotation::SYSTEM_PROFILE).filter(|it| !STOCK_PROFILES.contains(it)) {
            let cure = "put what it adds in operatingSystemSpec once drover runs";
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

/// Removes a finalizer that nothing would remove any more.
fn release<'a, K: Object>(objects: impl Iterator<Item = &'a K>, name: &str) -> Option<Step> {
    let patch = |meta: &Meta| {
        let others: Vec<_> = meta.finalizers.iter().filter(|other| *other != name).collect();
        let metadata = json!({ "finalizers": others, "resourceVersion": meta.version.0.to_string() });
        Effect::Patch(K::KIND, meta.key.clone(), json!({ "metadata": metadata }))
    };
    let patches: Vec<_> = objects.map(K::meta).filter(|meta| meta.has_finalizer(name)).map(patch).collect();
    Step::unless_empty(format!("remove the finalizer {name} from {}", counted(patches.len(), K::KIND.name)), patches)
}
