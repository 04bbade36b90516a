//! Keeps cluster-autoscaler from shrinking a pool by way of a rollout's Machines.
//!
//! The autoscaler removes a Machine that fails, stays pending or is empty by marking it and lowering `replicas`. A
//! rollout's new Machine was not one of those replicas, so the lower number would cost a working node. The pool therefore
//! tells the autoscaler to leave its Machines alone during a rollout. A Machine without a Node cannot say that, so if the
//! autoscaler removes one anyway, the pool restores `replicas`.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{
    PoolPlan, ScaleParams,
    member::{Lifecycle, Member},
};
use crate::{
    api::{
        deployment::MachineDeployment,
        disruption::Method,
        names::annotation,
        object::Meta,
        reason::Reason,
        status::Cause,
        time::{Time, seconds},
    },
    plan::{Event, RequeueAt, listed, write},
};

/// The autoscaler lowers `replicas` once for each Machine of a removal, and may have marked them all before its last
/// write. So for this long after a restoration, `replicas` is restored again even if there is no new mark.
const REMOVAL_LASTS: Duration = seconds(30);
/// A scale-down can take a Machine between its mark and the write that lowers `replicas` for it.
const MARK_PRECEDES_BY: Duration = seconds(5);

/// The value of the annotation that is written together with the restored `replicas`.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Restoration {
    time: Time,
    machines: BTreeSet<String>,
}

impl Restoration {
    pub fn of(meta: &Meta) -> Option<Self> {
        serde_json::from_str(meta.annotation(annotation::RESTORED_REPLICAS)?).ok()
    }

    pub fn names(&self, member: &Member) -> bool {
        self.machines.contains(member.name())
    }
}

/// Whether working nodes are being replaced. That includes a rollout which is paused or stuck.
pub fn is_replacing_nodes(members: &[Member], target: usize) -> bool {
    members.iter().any(|member| match member.lifecycle {
        Lifecycle::Active => is_old(member, target),
        Lifecycle::Retired => member.was_rolled(),
        _ => member.is_present() && member.is_available(),
    })
}

fn is_old(member: &Member, target: usize) -> bool {
    member.set != target || member.machine.status.disruption.as_ref().is_some_and(|it| it.method.is_rollout())
}

/// Whether the Machine is marked for deletion, and may have been created only to replace another.
fn is_marked_replacement(member: &Member, target: usize) -> bool {
    member.is_marked() && !(member.machine.has_joined() && is_old(member, target))
}

/// The smallest `replicas` with which the rollout removes no node that it has not replaced. Anything above that is a
/// scale-up that has yet to arrive, which the autoscaler may give up.
pub fn least_replicas(members: &[Member], target: usize, max_unavailable: usize) -> usize {
    let holds_pods = |member: &&Member| match member.lifecycle {
        Lifecycle::Active => member.machine.has_joined() && !is_marked_replacement(member, target),
        Lifecycle::Retired => member.was_rolled() && member.machine.has_joined(),
        _ => member.is_present() && member.is_available(),
    };
    members.iter().filter(holds_pods).count() + max_unavailable
}

/// The plan that restores `replicas`, if the autoscaler has just lowered it for a replacement.
pub fn restore_replicas(
    deployment: &Arc<MachineDeployment>,
    members: &[Member],
    params: &ScaleParams,
    now: Time,
) -> Option<PoolPlan> {
    let earlier = Restoration::of(&deployment.meta);
    let is_new_mark = |member: &&Member| {
        let lasts = if member.machine.is_removed_by(Method::Shrink) { MARK_PRECEDES_BY } else { REMOVAL_LASTS };
        let was_deleted_long_ago = member.machine.meta.deleted.is_some_and(|time| now >= time + lasts);
        is_marked_replacement(member, params.target) && !was_deleted_long_ago
    };
    let marked = members.iter().filter(is_new_mark).map(|member| member.name().to_owned());
    let mut machines: BTreeSet<_> = marked.collect();
    if machines.is_empty() {
        machines = earlier?.machines;
    }

    let bounds = deployment.bounds(params.former_replicas);
    // A rollout has only so many new Machines on their way, so any further reduction is somebody's real wish.
    let most = params.former_replicas.min(params.replicas + bounds.surge + bounds.unavailable);
    let restored = least_replicas(members, params.target, bounds.unavailable).min(most);
    if restored <= params.replicas {
        return None;
    }
    let message = format!(
        "replicas was lowered to {} to remove {}, which the rollout had added; drover set replicas back to {restored}",
        params.replicas,
        listed(&machines)
    );
    let write = write::edit(deployment, |deployment| {
        deployment.spec.replicas = restored.try_into().ok();
        deployment.meta.annotate(annotation::RESTORED_REPLICAS, json!(Restoration { time: now, machines }));
    });
    Some(PoolPlan {
        events: vec![Event::Warning(Cause::new(Reason::ReplicasRestored, message))],
        ..PoolPlan::only(write)
    })
}

/// Removes the annotation once the removal is over. That write is conditional, so it fails if the autoscaler has lowered
/// `replicas` again and the cache does not show it yet.
pub fn finish_removal(meta: &mut Meta, members: &[Member], now: Time, requeue: &mut RequeueAt) {
    let restoration = Restoration::of(meta).unwrap_or_default();
    let is_left =
        |member: &Member| member.lifecycle == Lifecycle::Active && member.is_marked() && restoration.names(member);
    if !members.iter().any(is_left) && requeue.reached(restoration.time + REMOVAL_LASTS, now) {
        meta.annotations.remove(annotation::RESTORED_REPLICAS);
    }
}
