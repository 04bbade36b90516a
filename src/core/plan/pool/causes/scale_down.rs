//! A Machine that cluster-autoscaler is removing. Sizing finds the other Machines that a scale-down takes.

use super::{Found, Member, Method, Pool};

pub(super) fn find(pool: &mut Pool) -> Found {
    let is_autoscaled = pool.spec.policy.is_autoscaled;
    pool.each(|member, _| (is_autoscaled && member.is_marked()).then(|| (Method::Shrink, message(member).to_owned())))
}

pub fn message(member: &Member) -> &'static str {
    match member.is_marked() {
        true => "it was marked for deletion, as cluster-autoscaler does",
        false => "the pool had more Machines than it needed",
    }
}
