//! A Machine can be deleted without anyone wanting its node to go: with a CRD, or with a protected pool's namespace. No
//! admission policy sees the first, and the second leaves only the MachineDeployment. So each deletion is checked first.

use super::{Decision, MachineStep};
use crate::{
    api::{
        labels,
        names::{SYSTEM_NAMESPACE, annotation},
        reason::Reason,
        status::Cause,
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
            let namespace = Some(&meta.key.namespace).filter(|it| *it != SYSTEM_NAMESPACE && self.is_protected());
            self.plan.steps.push(MachineStep::CheckDeletion(DeletionCheck {
                uid: meta.uid.clone(),
                deleted: meta.deleted.unwrap_or_default(),
                protected_namespace: namespace.cloned(),
            }));
            return false;
        };
        match accident {
            Some(Accident::CrdDeleted(name)) => {
                let id = self.machine.instance_id().unwrap_or("if there is one");
                let message = format!(
                    "left its instance ({id}) and Node as they are, because the CRD {name} was deleted; install the CRDs \
                     again and run `drover restore`"
                );
                self.plan.events.push(Event::Warning(Cause::new(Reason::CRDDeleted, message)));
                self.release(false);
                false
            }
            Some(Accident::NamespaceDeleted) if self.is_protected() => {
                let message = format!(
                    "its namespace is being deleted and its pool is protected, so its node keeps running; to terminate \
                     it, annotate the Machine {}=false",
                    annotation::PROTECT
                );
                self.report(Cause::new(Reason::NamespaceDeleted, message));
                self.plan.requeue.at(self.context.now + seconds(30));
                false
            }
            _ => true,
        }
    }

    /// The Machine's set may be gone, so its pool is found by the selector. Its own copy of the pool's annotation counts
    /// too, because nothing tells whether a pool that is gone had lost its protection first.
    fn is_protected(&self) -> bool {
        let meta = &self.machine.meta;
        let has_protected_pool = self.snapshot.deployments.all().any(|pool| {
            pool.spec.policy.is_protected
                && pool.meta.key.namespace == meta.key.namespace
                && labels::selects(&pool.spec.selector, &meta.labels)
        });
        meta.annotation(annotation::PROTECT) != Some("false")
            && (has_protected_pool || self.machine.policy().is_protected)
    }
}
