//! The pool's template has changed.

use super::{Found, Method, Pool};

pub(super) fn find(pool: &mut Pool) -> Found {
    // While the template has failed, the old nodes are the ones to keep, and must attract pods.
    if pool.is_halted() {
        return Found::new();
    }
    let target = pool.params.target;
    let message = format!("the template changed to that of MachineSet {}", pool.sets[target].meta.name());
    pool.each(|member, _| (member.set != target).then(|| (Method::Roll, message.clone())))
}
