//! What must stay when drover is uninstalled.

use crate::{
    api::builtin::CRD,
    commands::shipped::{AUTHOR_ROLE, PROTECTION_POLICY, ShippedObject},
    kube::served_namespaces::AUTHORS_POLICY,
    plan::{counted, listed, snapshot::Snapshot, spares},
};

impl ShippedObject {
    /// Why uninstalling leaves this part, if it does.
    pub fn reason_to_keep(&self, snapshot: &Snapshot, has_upstream: bool) -> Option<&'static str> {
        let has_machines = snapshot.machines.all().next().is_some();
        let has_pools = snapshot.deployments.all().next().is_some() || snapshot.sets.all().next().is_some();
        if self.kind.name == CRD.name && has_objects(snapshot) {
            Some("deleting it would delete your objects")
        } else if self.kind.name == CRD.name && has_upstream {
            Some("machine-controller uses it")
        } else if [AUTHORS_POLICY, AUTHOR_ROLE].contains(&self.key.name.as_str())
            && has_objects(snapshot)
            && !has_upstream
        {
            Some("a later install would launch whatever anyone writes meanwhile")
        } else if self.key.name == PROTECTION_POLICY && has_pools {
            Some("it protects your MachineDeployments")
        } else if self.key.name == "drover:node-certificate-renewal" && has_machines {
            Some("the nodes need it to renew their certificates")
        } else {
            None
        }
    }
}

pub fn has_objects(snapshot: &Snapshot) -> bool {
    snapshot.machines.all().next().is_some()
        || snapshot.sets.all().next().is_some()
        || snapshot.deployments.all().next().is_some()
}

/// Describes the Machines, spares or open launches that would have no controller if drover were removed now.
pub fn dependents(snapshot: &Snapshot) -> Option<String> {
    let machines: Vec<_> = snapshot.machines.all().map(|machine| machine.meta.key.to_string()).collect();
    if !machines.is_empty() {
        return Some(format!("{} ({})", counted(machines.len(), "Machine"), listed(machines)));
    }
    if let Some(set) = snapshot.sets.all().find(|set| spares::has_any(set)) {
        return Some(format!("the spares of MachineSet {}", set.meta.key));
    }
    snapshot.records.all().next().map(|record| format!("an unfinished launch (Secret {})", record.meta.key))
}
