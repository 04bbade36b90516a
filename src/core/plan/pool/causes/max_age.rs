//! `drover/max-age`

use super::{Found, Method, Pool};
use crate::api::time::format_duration;

pub(super) fn find(pool: &mut Pool) -> Found {
    let Some(max_age) = pool.spec.policy.max_age.filter(|_| pool.deployment.is_some()) else { return Found::new() };
    let (now, message) = (pool.context.now, format!("it was older than {}", format_duration(max_age)));
    pool.each(|member, requeue| {
        let is_too_old = member.machine.has_joined() && requeue.reached(member.machine.started_at() + max_age, now);
        is_too_old.then(|| (Method::Roll, message.clone()))
    })
}
