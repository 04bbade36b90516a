//! What must stay when drover is uninstalled.

use crate::{
    api::builtin::CRD,
    commands::shipped::{PROTECTION_POLICY, ShippedObject},
    plan::{counted, listed, snapshot::Snapshot},
};

impl ShippedObject {
    /// Why uninstalling leaves this part, if it does.
    pub fn reason_to_keep(&self, snapshot: &Snapshot, has_upstream: bool) -> Option<&'static str> {
        let has_machines = snapshot.machines.all().next().is_some();
        let has_pools = snapshot.deployments.all().next().is_some() || snapshot.sets.all().next().is_some();
        if self.kind.name == CRD.name && (has_machines || has_pools) {
            Some("deleting it would delete your objects")
        } else if self.kind.name == CRD.name && has_upstream {
            Some("machine-controller uses it")
        } else if self.key.name == PROTECTION_POLICY && has_pools {
            Some("it protects your MachineDeployments")
        } else if self.key.name == "drover:node-certificate-renewal" && has_machines {
            Some("the nodes need it to renew their certificates")
        } else {
            None
        }
    }
}

/// Describes the Machines or open launches that would have no controller if drover were removed now.
pub fn dependents(snapshot: &Snapshot) -> Option<String> {
    let machines: Vec<_> = snapshot.machines.all().map(|machine| machine.meta.key.to_string()).collect();
    if !machines.is_empty() {
        return Some(format!("{} ({})", counted(machines.len(), "Machine"), listed(machines)));
    }
    snapshot.records.all().next().map(|record| format!("an unfinished launch (Secret {})", record.meta.key))
}
