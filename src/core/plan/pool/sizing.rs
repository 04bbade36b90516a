//! Which Machines to remove and how many to make, over all of a pool's sets at once and within its bounds.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    hash::{DefaultHasher, Hash, Hasher},
};

use super::{
    member::{Health, Lifecycle, Member},
    pace::Pace,
};
use crate::api::{
    deployment::Bounds,
    policy::{DeletePolicy, must_not_be_disrupted},
    reason::Reason,
    time::Time,
};

pub struct Goal<'a> {
    pub replicas: usize,
    /// What `replicas` was when the pool was last sized.
    pub former_replicas: usize,
    pub bounds: Bounds,
    /// The set that grows.
    pub target: usize,
    /// Whether the Machines of other sets are to be replaced. If not, the pool only scales.
    pub is_rolling: bool,
    pub pace: Pace,
    pub delete_policy: DeletePolicy,
    /// In an autoscaled pool, a Machine that is marked for deletion is removed only when `replicas` is lowered.
    pub is_autoscaled: bool,
    /// Oldest first.
    pub sets: &'a [SetState],
}

pub struct SetState {
    pub replicas: usize,
    /// One of the set's Machines has joined, and none has failed to join since.
    pub works: bool,
    /// The set may create Machines now.
    pub may_create: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Removal {
    ScaleDown,
    Rollout,
}

#[derive(Debug, Default)]
pub struct Sizing {
    /// The members to remove, by index, each with the reason.
    pub retire: Vec<(usize, Removal)>,
    /// The members that were pending replacement and whose replacements are now available.
    pub replaced: Vec<usize>,
    /// How many Machines each set creates.
    pub create: Vec<usize>,
    pub replicas: Vec<usize>,
    /// The outdated members that stay for now, in the order in which they will be removed.
    pub outdated: Vec<usize>,
    /// A member that a rollout would remove, were it not the last in its zone and holding volumes.
    pub held_for_zone: Option<usize>,
    /// A member that a rollout would remove, had the autoscaler not marked it.
    pub held_for_autoscaler: Option<usize>,
}

/// A place for one replica: a live member, or a vacancy in an old set.
///
/// An old set refills its vacancies until a rollout takes them away, so that nodes which die
/// during a rollout to a broken template are replaced by ones that work.
#[derive(Clone, Copy)]
struct Slot<'a> {
    set: usize,
    member: Option<(usize, &'a Member<'a>)>,
    is_outdated: bool,
    is_removed: bool,
}

impl Slot<'_> {
    fn is(&self, test: impl Fn(&Member) -> bool) -> bool {
        self.member.is_some_and(|(_, member)| test(member))
    }

    fn is_available(&self) -> bool {
        self.is(|member| member.is_available())
    }
}

impl Removal {
    pub fn reason(self) -> Reason {
        match self {
            Self::ScaleDown => Reason::ScaleDown,
            Self::Rollout => Reason::Rollout,
        }
    }
}

struct Sizer<'a> {
    goal: &'a Goal<'a>,
    members: &'a [Member<'a>],
    /// In the order of removal.
    slots: Vec<Slot<'a>>,
    /// The number of available members that stay, including those that are pending replacement.
    available: usize,
    available_in_zone: BTreeMap<&'a str, usize>,
    result: Sizing,
}

pub fn size(goal: &Goal, members: &[Member]) -> Sizing {
    let serving = || members.iter().filter(|member| member.is_present() && member.is_available());
    let mut available_in_zone = BTreeMap::new();
    for zone in serving().filter_map(Member::zone) {
        *available_in_zone.entry(zone).or_default() += 1;
    }
    let slots = in_removal_order(goal, members, slots(goal, members));
    let mut sizer =
        Sizer { goal, members, slots, available: serving().count(), available_in_zone, result: Sizing::default() };
    if goal.is_rolling {
        sizer.remove_never_joined();
    }
    sizer.remove(usize::MAX, Removal::ScaleDown, |slot| slot.is(|member| member.is_given_up));
    sizer.scale_down();
    sizer.roll();
    sizer.remove_replaced();
    sizer.grow();
    sizer.result
}

fn slots<'a>(goal: &Goal, members: &'a [Member<'a>]) -> Vec<Slot<'a>> {
    let mut slots = Vec::new();
    let mut filled = vec![0; goal.sets.len()];
    let is_old = |set| goal.is_rolling && set != goal.target;
    for (index, member) in members.iter().enumerate().filter(|(_, member)| member.lifecycle == Lifecycle::Active) {
        filled[member.set] += 1;
        let is_outdated = is_old(member.set) || (goal.is_rolling && member.is_due);
        slots.push(Slot { set: member.set, member: Some((index, member)), is_outdated, is_removed: false });
    }
    for (set, state) in goal.sets.iter().enumerate().filter(|(set, _)| *set != goal.target) {
        let vacancy = Slot { set, member: None, is_outdated: is_old(set), is_removed: false };
        slots.extend(std::iter::repeat_n(vacancy, state.replicas.saturating_sub(filled[set])));
    }
    slots
}

/// The reasons for which a member goes after others that are as outdated, the strongest first.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Turn {
    /// Set if it could not be drained at its last turn.
    deferred_time: Option<Time>,
    is_protected: bool,
    may_keep_zone: bool,
    is_base: bool,
}

fn in_removal_order<'a>(goal: &Goal, members: &[Member], slots: Vec<Slot<'a>>) -> Vec<Slot<'a>> {
    let successors = members.iter().filter(|member| member.lifecycle == Lifecycle::Active && member.is_available());
    let succeeded: BTreeSet<_> =
        successors.filter_map(|it| Some(it.machine.status.pool.predecessor.as_ref()?.name.as_str())).collect();
    let rank = |slot: &Slot| match slot.member {
        Some((_, member)) if member.is_marked() => (0, Turn::default(), member.health, false),
        None => (1, Turn::default(), Health::LaunchRefused, false),
        Some((_, member)) => {
            let class = match member.health {
                Health::LaunchRefused | Health::Unhealthy => 2,
                _ if slot.is_outdated => 3,
                _ => 4,
            };
            let has_successor = succeeded.contains(member.machine.meta.name());
            let turn = Turn {
                deferred_time: member.machine.status.pool.deferred_time,
                is_protected: member.node.is_some_and(|node| must_not_be_disrupted(&node.meta)),
                may_keep_zone: !member.is_evacuated,
                is_base: member.is_base,
            };
            (class, turn, member.health, !(has_successor || (member.is_expired && !slot.is_outdated)))
        }
    };
    let by_policy = |slot: &Slot| {
        let Some((_, member)) = slot.member else { return (0, 0) };
        // The hash is arbitrary but stable, so that a second plan for the same pool picks the same Machine.
        let mut hasher = DefaultHasher::new();
        member.machine.meta.uid.hash(&mut hasher);
        match goal.delete_policy {
            DeletePolicy::Random if !member.is_expired => (0, hasher.finish()),
            DeletePolicy::Newest => (-member.machine.meta.created.0, hasher.finish()),
            DeletePolicy::Oldest | DeletePolicy::Random => (member.machine.meta.created.0, hasher.finish()),
        }
    };
    let mut keyed: Vec<_> = slots.into_iter().map(|slot| (rank(&slot), slot.set, by_policy(&slot), 0, slot)).collect();
    keyed.sort_by_key(|(rank, set, policy, ..)| (*rank, *set, *policy));
    // Each slot is ranked by how many its zone would still have at its turn. Removing from the fullest zone first keeps
    // the spread even.
    let mut left_in_zone = BTreeMap::new();
    for (.., left, slot) in keyed.iter_mut().rev() {
        let count = left_in_zone.entry(slot.member.and_then(|(_, member)| member.zone())).or_insert(0);
        *count += 1;
        *left = *count;
    }
    keyed.sort_by_key(|(rank, set, policy, left, _)| (*rank, Reverse(*left), *set, *policy));
    keyed.into_iter().map(|(.., slot)| slot).collect()
}

impl Sizer<'_> {
    fn count(&self, test: impl Fn(&Slot) -> bool) -> usize {
        self.slots.iter().filter(|slot| !slot.is_removed && test(slot)).count()
    }

    fn floor(&self) -> usize {
        self.goal.replicas.saturating_sub(self.goal.bounds.unavailable)
    }

    fn count_as_removed(&mut self, member: &Member) {
        if member.is_available() {
            self.available -= 1;
            if let Some(count) = member.zone().and_then(|zone| self.available_in_zone.get_mut(zone)) {
                *count -= 1;
            }
        }
    }

    /// Removes up to `most` slots that pass `test`, in order, and none that would break a bound. Returns how many.
    fn remove(&mut self, most: usize, why: Removal, test: impl Fn(&Slot) -> bool) -> usize {
        let mut removed = 0;
        for position in 0..self.slots.len() {
            let slot = self.slots[position];
            if removed == most || slot.is_removed || !test(&slot) {
                continue;
            }
            if let Some((index, member)) = slot.member {
                // Whoever marked it and lowered replicas, as the autoscaler does, counts on that very Machine going.
                let is_demanded = why == Removal::ScaleDown && member.is_marked();
                if member.may_be_serving() && self.available <= self.floor() && !is_demanded {
                    continue;
                }
                let is_kept_as_base = member.is_base && slot.set == self.goal.target && !slot.is_outdated;
                if is_kept_as_base && member.health != Health::Unhealthy && !is_demanded && !member.is_given_up {
                    continue;
                }
                if why == Removal::Rollout && self.goal.is_autoscaled && member.is_marked() {
                    self.result.held_for_autoscaler.get_or_insert(index);
                    continue;
                }
                if why == Removal::Rollout && self.would_strand_volumes(member) {
                    self.result.held_for_zone.get_or_insert(index);
                    continue;
                }
                self.count_as_removed(member);
                self.result.retire.push((index, why));
            }
            self.slots[position].is_removed = true;
            removed += 1;
        }
        removed
    }

    fn would_strand_volumes(&self, member: &Member) -> bool {
        let in_zone = |zone| self.available_in_zone.get(zone).copied().unwrap_or(0);
        !member.is_evacuated
            && member.node.is_some_and(|node| node.has_attached_volumes)
            && member.zone().is_some_and(|zone| in_zone(zone) <= usize::from(member.is_available()))
    }

    /// Outdated Machines that never joined run no pods. If their set does not work, they are removed without waiting
    /// for new ones.
    fn remove_never_joined(&mut self) {
        let sets = self.goal.sets;
        let can_go_now = |slot: &Slot| {
            let never_joined = !slot.is(|member| member.machine.has_joined() || member.node.is_some());
            slot.is_outdated && never_joined && !sets[slot.set].works
        };
        self.remove(usize::MAX, Removal::Rollout, can_go_now);
    }

    fn scale_down(&mut self) {
        let goal = self.goal;
        let mut lowered_by = goal.former_replicas.saturating_sub(goal.replicas);
        // Marked Machines are removed even from a pool that is short of Machines, because the autoscaler has drained
        // them and counts them as gone.
        let has_gone = |member: &&Member| member.lifecycle == Lifecycle::Retired && member.is_marked();
        let demanded = lowered_by.saturating_sub(self.members.iter().filter(has_gone).count());
        lowered_by -= self.remove(demanded, Removal::ScaleDown, |slot| slot.is(|member| member.is_marked()));

        let above = self.count(|_| true).saturating_sub(goal.replicas);
        let is_mid_rollout = self.count(|slot| slot.is_outdated || slot.set != goal.target) > 0;
        let surplus = above.saturating_sub(if is_mid_rollout { goal.bounds.surge } else { 0 });
        self.remove(surplus.max(lowered_by.min(above)), Removal::ScaleDown, |_| true);
        if goal.is_rolling {
            let current = self.count(|slot| !slot.is_outdated);
            self.remove(current.saturating_sub(goal.replicas), Removal::ScaleDown, |slot| !slot.is_outdated);
        }
    }

    fn roll(&mut self) {
        // As in a Deployment, an old Machine that is not working is removed only when a new one has become available.
        // A new node that the autoscaler has marked takes no pods, so it replaces nothing either.
        let is_autoscaled = self.goal.is_autoscaled;
        let is_marked = |slot: &Slot| is_autoscaled && slot.is(|member| member.is_marked());
        let unproven = self.count(|slot| !slot.is_outdated && (!slot.is_available() || is_marked(slot)));
        let spare = |floor: usize| self.count(|_| true).saturating_sub(floor + unproven);
        let budget = match self.goal.pace {
            Pace::Free => spare(self.floor()),
            Pace::Canary => spare(self.goal.replicas).min(usize::from(!self.members.iter().any(Member::was_rolled))),
            Pace::Held | Pace::Halted => 0,
        };
        self.remove(budget, Removal::Rollout, |slot| slot.is_outdated);
        let staying = self.slots.iter().filter(|slot| slot.is_outdated && !slot.is_removed);
        self.result.outdated = staying.filter_map(|slot| Some(slot.member?.0)).collect();
        if !self.result.outdated.is_empty() {
            let marked = self.slots.iter().find(|slot| !slot.is_removed && slot.is_available() && is_marked(slot));
            self.result.held_for_autoscaler = self.result.held_for_autoscaler.or_else(|| Some(marked?.member?.0));
        }
    }

    fn remove_replaced(&mut self) {
        let members = self.members;
        let mut pending: Vec<_> =
            members.iter().enumerate().filter(|(_, it)| it.lifecycle == Lifecycle::PendingReplacement).collect();
        pending.retain(|(_, member)| !member.is_kept_from_repair());
        pending.sort_by_key(|(_, member)| member.health);
        let spare = (self.count(|slot| slot.is_available()) + pending.len()).saturating_sub(self.goal.replicas);
        for (index, member) in pending.into_iter().take(spare) {
            if !member.may_be_serving() || self.available > self.floor() {
                self.count_as_removed(member);
                self.result.replaced.push(index);
            }
        }
    }

    fn grow(&mut self) {
        let goal = self.goal;
        let surge = match goal.pace {
            Pace::Free | Pace::Halted => goal.bounds.surge,
            Pace::Canary => goal.bounds.surge.min(1),
            Pace::Held => 0,
        };
        let ceiling = goal.replicas.saturating_add(surge);
        let retired = || self.members.iter().filter(|member| member.lifecycle == Lifecycle::Retired);
        // Only a rollout waits for drains. After a plain scale-down, new nodes may be just what a drain is waiting for.
        let is_mid_rollout = self.slots.iter().any(|slot| slot.is_outdated || slot.set != goal.target)
            || retired().any(|member| member.set != goal.target || member.was_rolled());
        let retiring = if is_mid_rollout { retired().count() + self.result.retire.len() } else { 0 };
        let (growing, staying) = if goal.pace == Pace::Halted {
            let former = self.slots.iter().map(|slot| slot.set).filter(|set| *set != goal.target).max();
            let is_halted = |slot: &Slot| {
                slot.is(|it| it.machine.status.pool.cordoned) || former.is_some() && slot.set == goal.target
            };
            (former.unwrap_or(goal.target), self.count(|slot| !is_halted(slot)))
        } else {
            (goal.target, self.count(|slot| !slot.is_outdated))
        };
        let wanted = goal.replicas.saturating_sub(staying);
        let growth = wanted.min(ceiling.saturating_sub(self.count(|_| true) + retiring));

        let mut room = ceiling.saturating_sub(self.count(|slot| slot.member.is_some()) + retiring);
        for (set, state) in goal.sets.iter().enumerate() {
            let added = if set == growing { growth } else { 0 };
            let vacant = self.count(|slot| slot.set == set && slot.member.is_none()) + added;
            let create = if state.may_create { vacant.min(room) } else { 0 };
            room -= create;
            self.result.create.push(create);
            self.result.replicas.push(self.count(|slot| slot.set == set) + added);
        }
    }
}
