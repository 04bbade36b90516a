//! Why a node's drain may not go on now, as its pods tell. Each hold is one function and one row of the table below.

mod budget;
mod do_not_disrupt;

use std::{sync::Arc, time::Duration};

use super::{Asked, Decision};
use crate::{
    api::{
        disruption::Step,
        names::annotation,
        node::Node,
        status::{Cause, condition},
        time::seconds,
    },
    plan::pool::causes::DisruptionCause::{self, *},
};

const CHECK_EVERY: Duration = seconds(10);

pub struct Row {
    /// Its description for the manual.
    pub about: &'static str,
    pub causes: &'static [DisruptionCause],
    find: fn(&mut Decision, &Node) -> Asked<Option<Cause>>,
}

#[rustfmt::skip]
pub const HOLDS: &[Row] = &[
    Row { about: "The Node or one of its pods is annotated do-not-disrupt", causes: &[ScaleDown, Requested, Repair, Rollout, InPlaceUpdate, StepBack, InPlaceStepBack, Maintenance, ZoneEvacuation, MaxAge, CapacityType], find: do_not_disrupt::hold },
    Row { about: "A disruption budget would block the drain, so other nodes go first", causes: &[Rollout, InPlaceUpdate, Maintenance, ZoneEvacuation, MaxAge, CapacityType], find: budget::hold },
];

impl Decision<'_> {
    /// Call it in every round of a drain. A Node that is not Ready has nothing to protect.
    pub(super) fn is_held(&mut self, node: &Arc<Node>) -> Asked<bool> {
        if self.is_forced() || !node.is_ready() {
            return Ok(false);
        }
        // A pool counts a Machine that it takes back as available, so one whose Node is cordoned is never at Held.
        let has_begun = self.step() >= Step::Draining || node.meta.annotation(annotation::CORDONED).is_some();
        if has_begun && !self.skips_eviction(node) {
            self.cordon(node)?;
        }
        let cause = DisruptionCause::of(self.removal());
        for row in HOLDS.iter().filter(|row| row.causes.contains(&cause)) {
            if let Some(why) = (row.find)(self, node)? {
                self.suspend_drain(if has_begun { Step::Draining } else { Step::Held });
                self.set(condition::DRAINED, false, why.clone());
                self.report(why);
                self.plan.requeue.at(self.context.now + CHECK_EVERY);
                return Ok(true);
            }
        }
        Ok(false)
    }
}
