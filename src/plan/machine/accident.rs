//! A Machine can be deleted without anyone wanting its node to go: with a CRD, or with a protected pool's namespace. No
//! admission policy sees the first, and the second leaves only the MachineDeployment. So each deletion is checked first.

use super::{Decision, MachineStep};
use crate::{
    api::{
        labels,
        names::{SYSTEM_NAMESPACE, annotation},
        reason::Reason,
        status::{Cause, condition},
        time::{Time, seconds},
    },
    plan::Event,
};

/// What to ask the API server about a Machine that is being deleted.
#[derive(Clone, Debug)]
pub struct DeletionCheck {
    pub uid: String,
    pub deleted: Time,
    /// The Machine's namespace, if its pool is protected.
    pub protected_namespace: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Accident {
    /// The CRD with this name is being deleted, is gone, or was created again after the Machine's deletion began.
    CrdDeleted(String),
    NamespaceDeleted,
}

impl Decision<'_> {
    /// Whether the deletion may go on. If not, this decides what happens instead.
    pub(super) fn is_deletion_intended(&mut self) -> bool {
        let Some(accident) = &self.inputs.answers.accident else {
            let meta = &self.machine.meta;
            let namespace =
                Some(&meta.key.namespace).filter(|it| *it != SYSTEM_NAMESPACE && self.protected_by().is_some());
            self.plan.steps.push(MachineStep::CheckDeletion(DeletionCheck {
                uid: meta.uid.clone(),
                deleted: meta.deleted.unwrap_or_default(),
                protected_namespace: namespace.cloned(),
            }));
            return false;
        };
        match (accident, self.protected_by()) {
            (Some(Accident::CrdDeleted(name)), _) => {
                let id = self.machine.instance_id().unwrap_or("if there is one");
                let message = format!(
                    "left its instance ({id}) and Node as they are, because the CRD {name} was deleted; install the CRDs \
                     again and run `drover restore`"
                );
                self.plan.events.push(Event::Warning(Cause::new(Reason::CRDDeleted, message)));
                self.release(false);
                false
            }
            (Some(Accident::NamespaceDeleted), Some(how_to_unprotect)) => {
                let message = format!(
                    "its namespace is being deleted and its pool is protected, so its node keeps running; to terminate \
                     it, {how_to_unprotect}"
                );
                self.report(Cause::new(Reason::NamespaceDeleted, message));
                self.plan.requeue.at(self.context.now + seconds(30));
                false
            }
            _ => {
                // The pool may be gone by the next decision, and the Machine's copy must not protect it then.
                if self
                    .machine
                    .status
                    .conditions
                    .get(condition::TERMINATED)
                    .is_some_and(|it| it.reason == Reason::NamespaceDeleted)
                {
                    self.machine.status.pool.policy.remove(annotation::PROTECT);
                }
                true
            }
        }
    }

    /// How to lift the protection, if the Machine has any. Its set may be gone, so its pool is found by the selector.
    fn protected_by(&self) -> Option<String> {
        let (meta, key) = (&self.machine.meta, annotation::PROTECT);
        let mut pools = self.snapshot.deployments.all();
        let pool = pools
            .find(|it| it.meta.key.namespace == meta.key.namespace && labels::selects(&it.spec.selector, &meta.labels));
        match pool {
            Some(pool) => pool
                .spec
                .policy
                .is_protected
                .then(|| format!("remove {key} from MachineDeployment {}", pool.meta.name())),
            None => self.machine.policy().is_protected.then(|| format!("annotate the Machine {key}=false")),
        }
    }
}
