//! drover replaces a node unasked only if its Machine's reconciler has found nothing to keep, and says so in the
//! condition `Replaceable`. The pool's warnings quote that condition.

use super::{DisruptionCause, Effect, Hold, Member, Pool, Scope};
use crate::api::status::condition;

/// A replacement that has been launched stays beside the node. A scale-down would otherwise take the node itself.
pub(super) fn hold(_: &mut Pool) -> Vec<Hold> {
    fn is_kept(member: &Member) -> bool {
        !member.machine.status.conditions.holds(condition::REPLACEABLE)
    }
    let has_not_begun = |member: &Member| {
        is_kept(member)
            && ![DisruptionCause::Repair, DisruptionCause::Maintenance].iter().any(|it| it.is_stored_on(member))
    };
    vec![
        Hold::new(Scope::Where(is_kept), Effect::KeepNode, None),
        Hold::new(Scope::Where(has_not_begun), Effect::Postpone, None),
    ]
}
