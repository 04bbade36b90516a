//! Brings the values that need no rollout from a pool's template to its sets and Machines.

use std::sync::Arc;

use super::{Pool, ScaleParams, member::Member};
use crate::api::node_spec::NodeSpec;

impl Pool<'_> {
    /// The spec for each set's next instances. A set that lags behind the pool, as in a paused or halted rollout, keeps
    /// its template so that an undo restores it. Its instances still get what the pool writes in place of a default.
    pub(super) fn specs_for_launches(&self) -> Vec<Arc<NodeSpec>> {
        self.edited.iter().map(|set| set.spec.template.spec.with_values_of(&self.spec.template.spec)).collect()
    }

    /// Whether the Machine is to get `wanted`, which is the spec for its set's next instances.
    pub(super) fn is_to_get(&self, member: &Member, wanted: &NodeSpec, params: &ScaleParams) -> bool {
        let spec = &member.machine.spec;
        if !wanted.problems.0.is_empty() || !spec.launches_like(wanted) {
            return false;
        }
        // The nodes of an outdated set stay as they are, because a rollout may have to step back to them.
        let is_current = member.set == params.target;
        if !spec.means_the_same_as(wanted) {
            return is_current && params.is_rolling && self.spec.policy.in_place;
        }
        let is_lone = self.sets[member.set].meta.uid == self.meta.uid;
        match member.machine.awaits_launch() {
            true => !spec.writes_like(wanted),
            false => is_current && (params.is_rolling || is_lone) && spec.hop_limit() != wanted.hop_limit(),
        }
    }
}
