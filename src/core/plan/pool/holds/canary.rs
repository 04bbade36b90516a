//! `drover/canary`

use super::{Effect, Hold, Member, Pool, Scope};
use crate::{
    api::{
        disruption::{Disruption, Step},
        names::annotation,
        policy::Canary,
        reason::Reason,
        status::Cause,
    },
    plan::{Event, gate::record::Template},
};

pub(super) fn hold(pool: &mut Pool) -> Vec<Hold> {
    if !pool.awaits_canary() || !pool.is_changing_template() {
        return Vec::new();
    }
    // A Machine that never joined shows nothing, and the room that it leaves must go to the new template.
    if !pool.members.iter().any(|member| member.is_in_rollout() && member.machine.has_joined()) {
        return vec![Hold::new(Scope::Rolled, Effect::Limit(1), None)];
    }
    let canaries = pool.members.iter().filter(|it| pool.is_canary(it)).filter_map(|it| it.machine.disruption());
    let healthy_since = canaries.filter(|it| it.step == Step::Recovered).map(|it| it.step_time).max();
    let message = match (healthy_since.map(|since| since.max(pool.context.watching_since)), pool.spec.policy.canary) {
        (Some(since), Some(Canary::For(length))) if pool.plan.requeue.reached(since + length, pool.context.now) => {
            // The other nodes go once this is stored.
            if pool.params.may_act {
                pool.edited[pool.params.target].meta.annotate(annotation::CANARY_PASSED, true);
                pool.plan.events.push(Event::Normal(Cause::new(Reason::Canary, "the canary has passed")));
            }
            None
        }
        (Some(since), Some(Canary::For(length))) => {
            Some(format!("watching the canary's workloads until {}", since + length))
        }
        (Some(_), _) => Some("the canary's workloads are healthy; go on with `drover rollout resume`".to_owned()),
        (None, _) => None,
    };
    vec![Hold::new(Scope::Rolled, Effect::Wait, message.map(|message| Cause::new(Reason::Canary, message)))]
}

impl Pool<'_> {
    pub fn awaits_canary(&self) -> bool {
        let has_passed = self.edited[self.params.target].meta.annotation(annotation::CANARY_PASSED).is_some();
        self.spec.policy.canary.is_some()
            && !has_passed
            && !self.is_urgent()
            && self.rollout.template != Template::Proven
    }

    pub fn is_urgent(&self) -> bool {
        self.edited[self.params.target].meta.annotation(annotation::URGENT).is_some()
    }

    /// The canary of an earlier template shows nothing about this one.
    pub fn is_canary(&self, member: &Member) -> bool {
        member.machine.disruption().is_some_and(|removal| removal.canary && self.is_for_target(removal))
            && self.awaits_canary()
    }

    pub fn is_for_target(&self, removal: &Disruption) -> bool {
        removal.rollout.as_deref() == Some(self.sets[self.params.target].meta.name())
    }
}
