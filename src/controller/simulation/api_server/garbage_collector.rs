//! The controller manager's garbage collector, for drover's three kinds.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{ApiServer, Resource};
use crate::simulation::object::KubeObject;

impl ApiServer {
    /// Makes one pass. A deletion that cascades takes several.
    pub fn collect_garbage(&mut self) {
        self.collect(Resource::MachineSet, Resource::Machine);
        self.collect(Resource::MachineDeployment, Resource::MachineSet);
    }

    fn collect(&mut self, owners: Resource, dependents: Resource) {
        for owner in self.list(owners).into_iter().filter(|owner| owner.is_deleting()) {
            if !self.all(dependents).any(|dependent| dependent.owner_uid() == Some(owner.uid())) {
                let mut finalizers = owner.items("/metadata/finalizers").to_vec();
                finalizers.retain(|name| name != "foregroundDeletion" && name != "orphan");
                self.patch(owners, &owner.key(), "", &json!({"metadata": {"finalizers": finalizers}})).unwrap();
            }
        }
        for dependent in self.list(dependents) {
            let Some(uid) = dependent.owner_uid() else { continue };
            let owner = self.all(owners).find(|owner| owner.uid() == uid).cloned();
            let waits_with =
                |name| owner.as_ref().is_some_and(|it: &Arc<Value>| it.is_deleting() && it.has_finalizer(name));
            if waits_with("orphan") {
                self.patch(dependents, &dependent.key(), "", &json!({"metadata": {"ownerReferences": null}})).unwrap();
            } else if (owner.is_none() || waits_with("foregroundDeletion")) && !dependent.is_deleting() {
                self.delete(dependents, &dependent.key(), &Value::Null).unwrap();
            }
        }
    }
}
