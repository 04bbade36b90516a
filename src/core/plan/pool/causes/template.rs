//! The pool's template has changed.

use std::collections::BTreeSet;

use super::{Found, Member, Method, Pool};

pub(super) fn find(pool: &mut Pool) -> Found {
    // While the template has failed, the old nodes are the ones to keep, and must attract pods.
    if pool.is_halted() {
        return Found::new();
    }
    let target = pool.params.target;
    let message = format!("the template changed to that of MachineSet {}", pool.sets[target].meta.name());
    let is_replaced = |member: &Member| pool.has_other_template(member) && member.destination.is_none();
    let replaced: BTreeSet<_> = pool.members.iter().filter(|it| is_replaced(it)).map(Member::name).collect();
    pool.each(|member, _| replaced.contains(member.name()).then(|| (Method::Roll, message.clone())))
}
