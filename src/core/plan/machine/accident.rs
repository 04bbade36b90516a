//! A Machine can be deleted without anyone wanting its node to go: with a CRD, or with a protected pool's namespace. No
//! admission policy sees the first, and the second leaves only the MachineDeployment. So each deletion is checked first.
//! The garbage collector also deletes a Machine that was applied from a backup, because its owner has a new UID.

use std::time::Duration;

use super::{Decision, InstanceState, MachineStep};
use crate::{
    api::{
        labels,
        names::{SYSTEM_NAMESPACE, annotation, tag},
        reason::Reason,
        status::Cause,
        time::{Time, minutes, seconds},
    },
    plan::{Event, live_read::LiveRead},
};

/// How far the clocks of the API server and of EC2 may differ.
const CLOCK_SKEW: Duration = minutes(1);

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
            _ => match self.is_from_backup() {
                Some(true) => {
                    let id = self.machine.instance_id().unwrap_or_default();
                    let message = format!(
                        "left its instance ({id}) and Node as they are, because the Machine was applied from a backup; \
                         run `drover restore -f` with that file"
                    );
                    self.plan.events.push(Event::Warning(Cause::new(Reason::AppliedFromBackup, message)));
                    self.release(false);
                    false
                }
                is_from_backup => is_from_backup == Some(false),
            },
        }
    }

    /// Whether the Machine is a copy whose set does not exist, or `None` while that is being found out. Such a Machine must
    /// not put its UID on the instance or the Node either, because its deletion would then look intended.
    pub(super) fn is_from_backup(&mut self) -> Option<bool> {
        let is_copy = self.is_copy();
        let Some(set) = self.machine.set_key().filter(|_| is_copy != Some(false)) else { return Some(false) };
        // The cache may still have the set that was lost, or lack one that `drover restore` has made.
        if let Some(read) = LiveRead::Set(set).unless_in(self.inputs.live_reads) {
            self.plan.steps.push(MachineStep::ReadLive(read));
            return None;
        }
        if !self.snapshot.has_lost_its_set(&self.machine) {
            return Some(false);
        }
        if is_copy.is_none() {
            let looking = || Cause::new(Reason::LookingForInstance, "checking that its instance is its own");
            self.report(self.ec2_failure().unwrap_or_else(looking));
        }
        is_copy
    }

    /// Whether the instance was launched for another object. `None` if that is possible and EC2 has not answered.
    fn is_copy(&self) -> Option<bool> {
        let (meta, described) = (&self.machine.meta, self.machine.status.instance.as_ref());
        match self.machine.instance_id().map(|id| self.instance_state(id)) {
            Some(InstanceState::Exists(instance)) if !instance.state.is_ending() => {
                let is_younger = instance.launched_at + CLOCK_SKEW < meta.created;
                Some(instance.tag(tag::MACHINE_UID).map_or(is_younger, |uid| uid != meta.uid))
            }
            Some(InstanceState::Unknown(_)) if described.is_none_or(|it| it.launched_at < meta.created) => None,
            _ => Some(false),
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
