//! What upstream would do to the cluster once it runs again, with no further edit.

use std::collections::BTreeMap;

use super::{Observation, Plan, kubeone};
use crate::{
    api::{
        deployment::MachineDeployment,
        labels,
        names::annotation,
        pool_annotations::{Trait, keys_with},
    },
    commands::controller_deployment::{ControllerDeployment, KEY_VARIABLES},
    plan::{counted, listed},
};

pub fn report(observed: &Observation, plan: &mut Plan) {
    for deployment in observed.snapshot.deployments.all().filter(|it| it.meta.deleted.is_none()) {
        check_rollout(observed, deployment, plan);
    }
    if observed.snapshot.deployments.all().next().is_some() {
        let defaults = "a metadata hop limit of 3 and, unless a pool says otherwise, a public address and an \
                        unencrypted magnetic disk";
        plan.findings.push(format!("machine-controller gives new nodes {defaults}"));
    }
    check_sets(observed, plan);
    check_deletions(observed, plan);
    check_taints(observed, plan);
    check_controllers(observed, plan);
}

fn check_rollout(observed: &Observation, deployment: &MachineDeployment, plan: &mut Plan) {
    let MachineDeployment { meta, spec, .. } = deployment;
    let ignored = listed(keys_with(Trait::Safeguard).filter(|name| meta.annotation(name).is_some()));
    if !ignored.is_empty() {
        plan.findings.push(format!("machine-controller ignores {ignored} on {}", meta.key));
    }
    let outdated = observed.outdated_machines(deployment);
    if outdated == 0 || deployment.paused {
        return;
    }
    let outcome = format!("replace {} of {}", counted(outdated, "Machine"), meta.key);
    let current = observed.current_set(&meta.uid, &spec.template);
    let policy = &spec.policy;
    let is_paced = policy.canary.is_some() || policy.rollout_window.is_some() || !policy.roll_after.is_empty();
    let why = match current {
        None => "drover has not begun",
        Some(set) if set.meta.annotation(annotation::HALTED).is_some() => "drover has halted",
        Some(_) if is_paced => "drover paces with a canary, a rollout window or drover/roll-after",
        Some(_) => return plan.findings.push(format!("machine-controller goes on with a rollout, and will {outcome}")),
    };
    let fix = "finish or undo the rollout, or set spec.paused";
    plan.block(Some("rollout"), format!("machine-controller would at once {outcome}, in a rollout that {why}; {fix}"));
}

/// Upstream counts a set's Machines by its selector, and does not know which of them drover has chosen to remove.
fn check_sets(observed: &Observation, plan: &mut Plan) {
    let snapshot = &observed.snapshot;
    for set in snapshot.sets.all().filter(|set| set.meta.deleted.is_none()) {
        let owned = snapshot.machines_owned_by(&set.meta.uid).filter(|it| it.meta.deleted.is_none());
        let counted_by_upstream = owned.filter(|it| labels::selects(&set.spec.selector, &it.meta.labels)).count();
        let replicas = usize::try_from(set.spec.replicas.unwrap_or(1)).unwrap_or(0);
        if counted_by_upstream > replicas {
            let (surplus, key) = (counted(counted_by_upstream - replicas, "Machine"), &set.meta.key);
            plan.findings.push(format!("machine-controller removes {surplus} of its own choice from MachineSet {key}"));
        }
    }
    let lone_sets = snapshot.lone_sets().map(|set| set.meta.name());
    let lone_machines = snapshot.machines.all().filter(|it| it.set_key().is_none() && !it.is_ignored());
    let lone = listed(lone_sets.chain(lone_machines.map(|machine| machine.meta.name())));
    if !lone.is_empty() {
        plan.findings.push(format!("machine-controller launches nothing for {lone}, which no MachineDeployment owns"));
    }
}

fn check_deletions(observed: &Observation, plan: &mut Plan) {
    let machines = observed.snapshot.machines.all().filter(|machine| !machine.is_ignored());
    let quarantined =
        listed(observed.snapshot.machines.all().filter(|it| it.is_quarantined()).map(|it| it.meta.name()));
    if !quarantined.is_empty() {
        let description = format!(
            "machine-controller would terminate the quarantined {quarantined}; run `drover node release` first"
        );
        plan.block(Some("quarantine"), description);
    }
    let deleted = listed(machines.filter(|it| it.meta.deleted.is_some()).map(|it| it.meta.name()));
    if !deleted.is_empty() {
        let how = "it ignores hooks and drover/abandon-instance, and gives up a drain after -skip-eviction-after";
        plan.findings.push(format!("machine-controller finishes the deletion of {deleted}; {how}"));
    }
}

/// Upstream gives a Node every taint of its Machine's spec that it lacks, also one that was meant only for its start.
fn check_taints(observed: &Observation, plan: &mut Plan) {
    let snapshot = &observed.snapshot;
    let mut nodes_by_taint: BTreeMap<String, Vec<&str>> = BTreeMap::new();
    for machine in snapshot.machines.all().filter(|it| !it.is_ignored() && it.meta.deleted.is_none()) {
        let Some(node) = snapshot.node_of(machine) else { continue };
        for taint in &machine.spec.taints {
            if !node.taints.iter().any(|it| it.key == taint.key && it.effect == taint.effect) {
                nodes_by_taint.entry(format!("{}:{}", taint.key, taint.effect)).or_default().push(node.meta.name());
            }
        }
    }
    for (taint, nodes) in nodes_by_taint {
        let fix = "remove the taint from the template first";
        let description = format!("machine-controller would put the taint {taint} back on {}; {fix}", listed(nodes));
        plan.block(Some("taints"), description);
    }
}

fn check_controllers(observed: &Observation, plan: &mut Plan) {
    let (controllers, sources) = (&observed.controllers, &observed.sources);
    for deployment in controllers.upstream() {
        let variables = deployment.variables(sources);
        let missing = listed(variables.iter().filter(|(_, it)| it.value.is_none()).map(|(name, _)| name));
        if !missing.is_empty() {
            let (name, fix) = (deployment.name(), "restore the Secret or ConfigMap that it refers to");
            plan.block(Some("upstream-secret"), format!("Deployment {name} cannot start without {missing}; {fix}"));
        }
    }
    let Some(controller) = &controllers.machine_controller else { return };
    let key = |deployment: &ControllerDeployment| deployment.variable(KEY_VARIABLES[0], sources);
    if controllers.drover.as_ref().is_some_and(|drover| key(drover) != key(controller)) {
        plan.findings.push("machine-controller has other AWS credentials than drover; check that they work".to_owned());
    }
    if kubeone::is_addon(controller) {
        let fix = "set machineController.deploy and operatingSystemManager.deploy to true again afterwards";
        plan.findings.push(format!("KubeOne installed machine-controller; {fix}"));
    }
}
