//! Records how long a node took to register and to become available.

use super::Decision;
use crate::{
    api::{node::Node, status::Startup, time::Time},
    plan::{history::NodeChange, pool::why_unavailable},
};

impl Decision<'_> {
    /// Call it after the Machine has been brought up to date with its Node.
    pub(super) fn record_startup(&mut self, node: &Node) {
        let seconds = |from: Time, to: Time| to.since(from).as_secs().try_into().unwrap_or(i32::MAX);
        let is_joining = !self.before.has_joined() && self.machine.has_own_launch();
        if let Some(instance) = self.machine.status.instance.as_ref().filter(|_| is_joining) {
            self.plan.node_change = Some(Box::new(NodeChange::added(self.snapshot, &self.machine, self.context.now)));
            let launch_to_node_seconds = seconds(instance.launched_at, node.meta.created);
            self.machine.status.startup = Some(Startup { launch_to_node_seconds, node_to_available_seconds: None });
        }
        let Some(startup) = self.machine.status.startup.filter(|it| it.node_to_available_seconds.is_none()) else {
            return;
        };
        if self.is_available(node) {
            let node_to_available_seconds = Some(seconds(node.meta.created, self.context.now));
            self.machine.status.startup = Some(Startup { node_to_available_seconds, ..startup });
        }
    }

    fn is_available(&mut self, node: &Node) -> bool {
        let (machine, snapshot) = (&self.machine, self.snapshot);
        let pool = snapshot.pool_spec_of(machine);
        let is_ready = node.is_ready() && !node.is_uninitialized() && !machine.awaits_daemon_sets();
        let (now, requeue) = (self.context.now, &mut self.plan.requeue);
        is_ready && pool.is_none_or(|pool| why_unavailable(machine, node, pool, now, requeue).is_none())
    }
}
