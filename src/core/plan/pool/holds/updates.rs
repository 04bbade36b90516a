//! An update in place never costs the instance, however it ends.

use super::{Effect, Hold, Pool, Scope};
use crate::api::disruption::Step;

pub(super) fn hold(_: &mut Pool) -> Vec<Hold> {
    vec![Hold::new(Scope::Where(|member| member.machine.update_step() >= Some(Step::Updating)), Effect::Postpone, None)]
}
