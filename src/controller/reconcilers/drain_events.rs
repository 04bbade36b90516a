//! The Events that tell a Node's and a pod's owners that drover has cordoned the one or evicted the other.

use crate::{
    api::{builtin::POD, machine::Machine, node::Node, object::Object, reason::Reason, status::Cause},
    kube::events::Subject,
    plan::{
        Event,
        machine::requests::{Answers, Removal},
        pods::Pod,
        write::{Change, Write},
    },
};

/// The stored cause. A Machine that somebody has just deleted has none yet.
fn why(machine: &Machine) -> String {
    machine.disruption().map(|removal| format!(" ({})", removal.cause)).unwrap_or_default()
}

/// `None` unless the write cordons or uncordons a Node.
pub fn of_write(machine: &Machine, write: &Write) -> Option<(Subject, Event)> {
    let Write::Node(Change::Update { before, after }) = write else { return None };
    let key = &machine.meta.key;
    let cause = match (before.unschedulable, after.unschedulable) {
        (false, true) if machine.is_deleting_or_retired() => {
            Cause::new(Reason::Cordoned, format!("cordoned, because Machine {key} is being removed{}", why(machine)))
        }
        (false, true) if machine.is_drained_for_update() => {
            Cause::new(Reason::Cordoned, format!("cordoned, because Machine {key} is being updated{}", why(machine)))
        }
        (false, true) => {
            Cause::new(Reason::Cordoned, format!("cordoned, because the rollout of Machine {key} has halted"))
        }
        (true, false) => {
            Cause::new(Reason::Uncordoned, format!("uncordoned, because Machine {key} is back in service"))
        }
        _ => return None,
    };
    Some((Subject { kind: Node::KIND, key: after.meta.key.clone(), uid: after.meta.uid.clone() }, Event::Normal(cause)))
}

pub fn of_drain(machine: &Machine, removals: Vec<(Pod, Removal)>, answers: &Answers) -> Vec<(Subject, Event)> {
    of_removals(removals, answers, |pod| {
        format!("drain Node {} of Machine {}{}", pod.node, machine.meta.key, why(machine))
    })
}

/// One for each pod that the API server has agreed to remove.
pub fn of_removals(
    removals: Vec<(Pod, Removal)>,
    answers: &Answers,
    purpose: impl Fn(&Pod) -> String,
) -> Vec<(Subject, Event)> {
    let describe = |(pod, removal): (Pod, Removal)| {
        let verb = match (removal, answers.outcome(&pod, removal)?) {
            (Removal::Evict, Ok(())) => "evicted",
            (Removal::Delete, Ok(())) => "deleted",
            _ => return None,
        };
        let message = format!("{verb} to {}", purpose(&pod));
        Some((Subject { kind: POD, key: pod.key, uid: pod.uid }, Event::Normal(Cause::new(Reason::Evicted, message))))
    };
    removals.into_iter().filter_map(describe).collect()
}
