//! What a migration means for a cluster in which KubeOne installed upstream.

use super::{Observation, Plan};
use crate::{api::names::label, commands::controller_deployment::ControllerDeployment};

/// What KubeOne does once it no longer deploys upstream.
const AFTERWARDS: [&str; 4] = [
    "`kubeone apply` refuses dynamicWorkers and the Terraform output kubeone_workers; remove them, and the pools stay",
    "`kubeone apply --upgrade-machine-deployments` does nothing; use `drover upgrade`",
    "`kubeone reset` leaves the workers running and then times out; delete the MachineDeployments first",
    "KubeOne no longer updates machine-controller's AWS keys, and deletes operating-system-manager's Secret",
];

pub fn is_addon(deployment: &ControllerDeployment) -> bool {
    deployment.has_label(label::KUBEONE_ADDON)
}

pub fn check(observed: &Observation, plan: &mut Plan) {
    let mut addons = observed.controllers.upstream().filter(|it| is_addon(it));
    if addons.any(|deployment| deployment.stopped_replicas().is_none()) {
        let fix = "set machineController.deploy and operatingSystemManager.deploy to false in its manifest";
        plan.block(Some("kubeone"), format!("the next `kubeone apply` would start machine-controller again; {fix}"));
        plan.findings.extend(AFTERWARDS.map(|change| format!("with machineController.deploy false, {change}")));
    }
}
