//! Maintenance that EC2 has scheduled.

use super::{DisruptionCause, Found, Method, Pool};
use crate::{
    api::names::annotation,
    plan::{gate::record::Halt, pool::State},
};

/// A canary or a halt can use up maxSurge for days. The bounds do not cover a node that EC2 is about to take, so that is
/// then replaced beside them, unless its own drain is what failed the health gate. A lone set has no rollout at all.
pub(super) fn find(pool: &mut Pool) -> Found {
    let halt = Halt::of(&pool.edited[pool.params.target]);
    let is_surge_in_use = halt.is_some_and(|halt| halt.cause != DisruptionCause::Maintenance.to_string())
        || pool.members.iter().any(|member| member.machine.removal().is_some_and(|removal| removal.canary));
    let cannot_roll = pool.deployment.is_none() || (is_surge_in_use && pool.params.state == State::Rolling);
    pool.each(|member, _| {
        let notice = member.machine.meta.annotation(annotation::SCHEDULED_MAINTENANCE)?;
        Some((if cannot_roll { Method::ReplaceFirst } else { Method::Roll }, notice.to_owned()))
    })
}
