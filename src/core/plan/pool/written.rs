//! Brings the values that need no rollout from a pool's template to its sets and Machines.

use std::sync::Arc;

use super::{Pool, State, member::Member};
use crate::api::{node_spec::NodeSpec, policy::InPlace};

impl Pool<'_> {
    /// The spec for each set's next instances. A set that lags behind the pool, as in a paused or halted rollout, keeps
    /// its template so that an undo restores it. Its instances still get the pool's values that need no rollout.
    pub(super) fn specs_for_launches(&self) -> Vec<Arc<NodeSpec>> {
        self.edited.iter().map(|set| set.spec.template.spec.with_values_of(&self.spec.template.spec)).collect()
    }

    /// Such a Machine keeps its spec, because its kubelet registers with the labels and taints of the launch. Once the
    /// Node has recorded those, a later change can be told from an admin's edit.
    pub(super) fn is_booting(&self, member: &Member) -> bool {
        member.machine.awaits_join() || self.snapshot.is_in_open_launch(member.machine)
    }

    /// Whether the Machine is to get `wanted`, which is the spec for its set's next instances.
    pub(super) fn is_to_get(&self, member: &Member, wanted: &NodeSpec) -> bool {
        let (spec, is_rolling) = (&member.machine.spec, self.params.state == State::Rolling);
        if !wanted.problems.0.is_empty() || !spec.launches_like(wanted) {
            return false;
        }
        if !spec.means_the_same_as(wanted) {
            // The nodes of an outdated set stay as they are, because a rollout may have to step back to them.
            let is_current = member.set == self.params.target;
            return is_current
                && is_rolling
                && !self.is_booting(member)
                && self.deployment.is_some()
                && self.spec.policy.in_place != InPlace::Nothing;
        }
        match member.machine.awaits_launch() {
            true => !spec.writes_like(wanted),
            false => spec.hop_limit() != wanted.hop_limit(),
        }
    }
}
