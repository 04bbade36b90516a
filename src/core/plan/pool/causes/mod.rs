//! Why a node should leave or change. Each cause is one function and one row of the table below.

pub(super) mod capacity_type;
mod evacuation;
mod forced;
pub(super) mod in_place;
mod maintenance;
mod max_age;
pub(super) mod repair;
pub(super) mod requested;
pub(super) mod scale_down;
mod step_back;
mod template;

use super::{
    Pool,
    holds::Effect,
    member::{Lifecycle, Member},
};
use crate::{
    api::{
        disruption::{Disruption, Method},
        machine::Machine,
    },
    plan::{RequeueAt, snapshot::Snapshot},
};

enum Finder {
    /// A fact about the Machine that nothing can take back. It gives the message, and the node goes at once.
    Forced(fn(&Snapshot, &Machine) -> Option<String>),
    /// A policy of the pool.
    Chosen(fn(&mut Pool) -> Found),
}

/// The index of each member that should go, with the method and the message.
type Found = Vec<(usize, Method, String)>;

macro_rules! causes {
    ($(#[doc = $about:literal] $name:ident: $finder:ident($function:path),)+) => {
        /// The names are stored, and are part of drover's interface. Of two causes with one method, the earlier prevails.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display, strum::EnumString)]
        pub enum DisruptionCause { $(#[doc = $about] $name,)+ }

        /// Each cause, with its description for the manual.
        pub const CAUSES: &[(DisruptionCause, &str)] = &[$((DisruptionCause::$name, $about),)+];
        const FINDERS: &[(DisruptionCause, Finder)] = &[$((DisruptionCause::$name, Finder::$finder($function)),)+];
    };
}

causes! {
    /// Somebody ran `drover node quarantine`.
    Quarantine: Forced(forced::quarantine),
    /// EC2 gave notice that it would take the instance.
    Interruption: Forced(forced::interruption),
    /// You or cluster-autoscaler lowered `replicas`, or a replacement was no longer needed.
    ScaleDown: Chosen(scale_down::find),
    /// The node never joined, or its instance ended.
    Failure: Forced(forced::failure),
    /// Somebody ran `drover node replace`, or set `drover/replace`.
    Requested: Chosen(requested::find),
    /// The node was unhealthy for longer than `drover/repair-after`.
    Repair: Chosen(repair::find),
    /// The pool's template changed.
    Rollout: Chosen(template::find),
    /// The pool's template changed, and `drover/in-place: all` updates the node instead of replacing it.
    InPlaceUpdate: Chosen(in_place::forward),
    /// The node had a template that failed, and `drover/in-place: all` gives it the proven one.
    InPlaceStepBack: Chosen(in_place::back),
    /// The node had a template that failed the health gate, and pods needed a node of the proven one.
    StepBack: Chosen(step_back::find),
    /// EC2 scheduled maintenance for the instance.
    Maintenance: Chosen(maintenance::find),
    /// The node's zone was evacuated.
    ZoneEvacuation: Chosen(evacuation::find),
    /// The node was older than `drover/max-age`.
    MaxAge: Chosen(max_age::find),
    /// The pool went back to spot, or restored its `onDemandBase`.
    CapacityType: Chosen(capacity_type::find),
    /// The node's pool or its MachineSet was deleted.
    PoolDeleted: Forced(forced::pool_deleted),
    /// Somebody deleted the node's Machine.
    MachineDeleted: Forced(forced::machine_deleted),
}

impl DisruptionCause {
    /// A cause of a later release counts as one that an admin asked for.
    pub fn of(disruption: &Disruption) -> Self {
        disruption.cause.parse().unwrap_or(Self::Requested)
    }

    pub fn is_forced(self) -> bool {
        FINDERS.iter().any(|(cause, finder)| *cause == self && matches!(finder, Finder::Forced(_)))
    }

    pub(super) fn is_stored_on(self, member: &Member) -> bool {
        member.machine.status.disruption.as_deref().is_some_and(|stored| Self::of(stored) == self)
    }
}

/// The first cause that the Machine shows by itself.
pub fn forced_on(snapshot: &Snapshot, machine: &Machine) -> Option<(DisruptionCause, String)> {
    FINDERS.iter().find_map(|(cause, finder)| match finder {
        Finder::Forced(find) => Some((*cause, find(snapshot, machine)?)),
        Finder::Chosen(_) => None,
    })
}

/// One reason for a member to go.
#[derive(Clone, Debug)]
pub struct Finding {
    pub cause: DisruptionCause,
    pub method: Method,
    pub message: String,
    /// The strongest effect of the holds that apply to it.
    pub hold: Option<Effect>,
}

impl Pool<'_> {
    /// Gives each member its findings. Call it after the holds are known.
    pub(super) fn find_causes(&mut self) {
        let snapshot = self.snapshot;
        for (cause, finder) in FINDERS {
            let found = match finder {
                Finder::Forced(find) => self.each(|it, _| Some((Method::AtOnce, find(snapshot, it.machine)?))),
                Finder::Chosen(find) => find(self),
            };
            for (index, method, message) in found {
                let hold = self.hold_on(index, *cause, method);
                self.members[index].add(Finding { cause: *cause, method, message, hold });
            }
        }
    }

    /// Asks about each member that its pool could still keep.
    fn each(&mut self, find: impl Fn(&Member, &mut RequeueAt) -> Option<(Method, String)>) -> Found {
        let members = self.members.iter().enumerate().filter(|(_, member)| member.machine.meta.deleted.is_none());
        let members = members.filter(|(_, it)| it.lifecycle != Lifecycle::Deleting || it.machine.removal().is_some());
        let found = members.filter_map(|(index, member)| Some((index, find(member, &mut self.plan.requeue)?)));
        found.map(|(index, (method, message))| (index, method, message)).collect()
    }
}
