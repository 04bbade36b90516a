//! What EC2 last said about one account's instances, and what to ask it next.

mod notices;
mod requests;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

pub use notices::NoticePoll;
pub use requests::Adjustment;

use super::{
    doubling,
    instance::{Instance, State},
    placement::{Avoided, Offering},
};
use crate::api::{
    names::tag,
    object::Key,
    reason::Reason,
    status::Cause,
    time::{Time, minutes, seconds},
};

/// This is just over 30 seconds, so that no span of 30 seconds holds two listings.
pub const LISTING_INTERVAL: Duration = seconds(31);
const IDLE_LISTING_INTERVAL: Duration = minutes(10);
/// How long a new instance may be missing from EC2's reads.
pub const VISIBILITY_LAG: Duration = minutes(10);
/// One empty answer may be a broken one, so an instance is absent only when look-ups have missed it for this long.
const ABSENT_AFTER: Duration = minutes(1);
/// An instance that EC2 ends this early has hardly joined, so its launch counts as refused.
const ENDS_AT_LAUNCH_WITHIN: Duration = minutes(5);
/// The most values that EC2 takes in filters.
pub const MOST_FILTER_VALUES: usize = 200;

/// The instances that one Machine wants the inventory to track.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Subscription {
    pub instances: Vec<String>,
    /// The zone of the instances, if the Machine knows it.
    pub zone: Option<String>,
    /// `Machine-UID` values to look for, when upstream may have launched an instance.
    pub machine_uids: Vec<String>,
}

#[derive(Clone, Debug, Default)]
pub enum Observation {
    #[default]
    Unseen,
    Present {
        instance: Arc<Instance>,
        at: Time,
    },
    /// Repeated look-ups by id found nothing.
    Absent {
        at: Time,
    },
}

#[derive(Clone, Debug, Default)]
pub struct Entry {
    pub observation: Observation,
    /// What the console showed when it was last read.
    pub console: Option<(Time, Option<Cause>)>,
    /// Why its request for a first certificate was denied, or cannot be checked.
    pub certificate_failure: Option<Box<Cause>>,
    /// When STS answered again, if the request had to wait for it.
    pub sts_answered_at: Time,
    /// Why the last termination failed, and when another may be tried.
    pub termination_failure: Option<(Cause, Time)>,
    /// Why the last adjustment failed, if it takes an admin to correct that.
    pub adjustment_failure: Option<Cause>,
    /// No adjustment is made before this time, either to back off after a failure or because EC2's reads may not yet
    /// show a success.
    pub adjust_after: Time,
    /// The metadata hop limit that this process last set, which EC2's reads may not show yet.
    pub hop_limit_set: Option<i32>,
    termination_attempts: u32,
    /// The Machines that subscribe to this instance. There is seldom more than one.
    watchers: Vec<Key>,
    /// When its state last changed, or it was first asked about.
    state_changed_at: Time,
    polled_at: Option<Time>,
    /// The first look-up that missed the instance since it was last seen.
    missed_since: Option<Time>,
    needs_poll: bool,
}

impl Entry {
    pub fn instance(&self) -> Option<&Arc<Instance>> {
        match &self.observation {
            Observation::Present { instance, .. } => Some(instance),
            _ => None,
        }
    }

    pub fn awaits_sts(&self) -> bool {
        self.certificate_failure.as_ref().is_some_and(|cause| cause.reason != Reason::CertificateRefused)
    }

    fn watchers(&self) -> BTreeSet<Key> {
        self.watchers.iter().cloned().collect()
    }

    fn state(&self) -> Option<State> {
        self.instance().map(|instance| instance.state)
    }

    fn is_changing_state(&self) -> bool {
        matches!(self.observation, Observation::Unseen)
            || matches!(self.state(), Some(State::Pending | State::Stopping | State::ShuttingDown))
    }

    /// When to look the instance up by id. One that has been changing state for a long time is looked up less often.
    fn next_poll(&self) -> Option<Time> {
        let Some(polled_at) = self.polled_at else { return Some(self.state_changed_at) };
        let pause = (polled_at.since(self.state_changed_at) / 8).clamp(seconds(2), LISTING_INTERVAL);
        (self.needs_poll || self.is_changing_state())
            .then(|| polled_at + if self.needs_poll { seconds(1) } else { pause })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Poll {
    /// Every instance with this cluster's UID tag; with `inherited`, also every one with a `Machine-UID`.
    Listing {
        inherited: bool,
    },
    Ids(Vec<String>),
    /// While one zone is down, EC2 answers only calls that name instances of the other zones.
    InZone {
        zone: String,
        ids: Vec<String>,
    },
}

#[derive(Clone, Debug, Default)]
struct Search {
    watchers: BTreeSet<Key>,
    /// The first and last listings that found nothing.
    empty_listings: Option<(Time, Time)>,
    found: Option<String>,
}

/// The failures of one kind of poll since it last worked.
#[derive(Clone, Default)]
struct Backoff {
    failures: u32,
    until: Time,
    cause: Option<Cause>,
}

#[derive(Clone, Default)]
pub struct Inventory {
    cluster_uid: String,
    entries: BTreeMap<String, Entry>,
    subscriptions: BTreeMap<Key, Subscription>,
    searches: BTreeMap<String, Search>,
    listed_at: Option<Time>,
    /// A listing fails outright while one zone is down, and look-ups by id may not, so each backs off by itself.
    listing_backoff: Backoff,
    look_up_backoff: Backoff,
    /// For the look-ups that are made zone by zone while the listing fails.
    zone_backoffs: BTreeMap<String, Backoff>,
    /// By instance id, the UID of the MachineSet or lone Machine that wants it terminated.
    terminations: BTreeMap<String, String>,
    adjustments: BTreeMap<String, Adjustment>,
    notice_polls: notices::NoticePolls,
    pub avoided: Avoided,
}

impl Inventory {
    pub fn new(cluster_uid: &str) -> Self {
        Self { cluster_uid: cluster_uid.to_owned(), ..Self::default() }
    }

    pub fn entry(&self, id: &str) -> Option<&Entry> {
        self.entries.get(id)
    }

    /// Why the observations may be out of date, if a poll has failed.
    pub fn poll_failure(&self) -> Option<&Cause> {
        self.listing_backoff.cause.as_ref().or(self.look_up_backoff.cause.as_ref())
    }

    /// Whether EC2 has accepted the account's credentials, and has not failed a poll since.
    pub fn is_answering(&self) -> bool {
        self.listed_at.is_some() && self.poll_failure().is_none()
    }

    pub fn is_idle(&self) -> bool {
        self.subscriptions.is_empty()
    }

    /// This cluster's instances that no Machine has asked about.
    pub fn unwatched(&self) -> impl Iterator<Item = &Arc<Instance>> {
        self.entries.values().filter(|entry| entry.watchers.is_empty()).filter_map(Entry::instance)
    }

    /// The instance with this `Machine-UID`, or else for how long listings have shown none.
    pub fn search(&self, machine_uid: &str) -> Result<&Arc<Instance>, Duration> {
        let search = self.searches.get(machine_uid).ok_or(Duration::ZERO)?;
        let found = search.found.as_ref().and_then(|id| self.entry(id)?.instance());
        found.ok_or_else(|| search.empty_listings.map_or(Duration::ZERO, |(first, last)| last.since(first)))
    }

    /// Replaces the subscription of `machine`. Returns whether it changed.
    pub fn watch(&mut self, machine: &Key, subscription: Subscription, now: Time) -> bool {
        if self
            .subscriptions
            .get(machine)
            .map_or(subscription == Subscription::default(), |known| *known == subscription)
        {
            return false;
        }
        let former = self.subscriptions.remove(machine).unwrap_or_default();
        for id in former.instances.iter().filter(|id| !subscription.instances.contains(id)) {
            let Some(entry) = self.entries.get_mut(id) else { continue };
            entry.watchers.retain(|watcher| watcher != machine);
            if entry.watchers.is_empty() {
                self.entries.remove(id);
            }
        }
        for uid in former.machine_uids.iter().filter(|uid| !subscription.machine_uids.contains(uid)) {
            if self
                .searches
                .get_mut(uid)
                .is_some_and(|search| search.watchers.remove(machine) && search.watchers.is_empty())
            {
                self.searches.remove(uid);
            }
        }
        for id in &subscription.instances {
            let watchers = &mut self.entry_mut(id, now).watchers;
            if !watchers.contains(machine) {
                watchers.reserve_exact(1);
                watchers.push(machine.clone());
            }
        }
        for uid in &subscription.machine_uids {
            self.searches.entry(uid.clone()).or_default().watchers.insert(machine.clone());
        }
        if subscription != Subscription::default() {
            self.subscriptions.insert(machine.clone(), subscription);
        }
        true
    }

    fn entry_mut(&mut self, id: &str, now: Time) -> &mut Entry {
        self.entries.entry(id.to_owned()).or_insert_with(|| Entry { state_changed_at: now, ..Entry::default() })
    }

    /// Asks for the instance to be looked up again soon.
    pub fn refresh(&mut self, id: &str) {
        if let Some(entry) = self.entries.get_mut(id) {
            entry.needs_poll = true;
        }
    }

    /// The poll that is due, or else when one will be.
    pub fn next_poll(&self, now: Time) -> Result<Poll, Time> {
        let is_first_search =
            self.searches.values().any(|search| search.found.is_none() && search.empty_listings.is_none());
        let interval = match (is_first_search, self.is_idle()) {
            (true, _) => seconds(1),
            (_, true) => IDLE_LISTING_INTERVAL,
            _ => LISTING_INTERVAL,
        };
        let listing_due = self.listed_at.map_or(now, |at| at + interval).max(self.listing_backoff.until);
        if listing_due <= now {
            return Ok(self.next_listing());
        }
        let mut next = listing_due;
        for (zone, mut times) in self.look_ups_by_zone() {
            times.sort();
            let backoff = zone.map_or(Some(&self.look_up_backoff), |zone| self.zone_backoffs.get(zone));
            let due = times[0].0.max(backoff.map_or(now, |backoff| backoff.until));
            if due <= now {
                // Instances that are not yet due are included too, which costs no extra call and keeps their look-ups
                // together.
                let ids = times.into_iter().take(MOST_FILTER_VALUES).map(|(_, id)| id.clone()).collect();
                return Ok(match zone {
                    Some(zone) => Poll::InZone { zone: zone.to_owned(), ids },
                    None => Poll::Ids(ids),
                });
            }
            next = next.min(due);
        }
        Err(next)
    }

    /// When each instance is to be looked up. The zones are told apart only while the listing fails.
    fn look_ups_by_zone(&self) -> BTreeMap<Option<&str>, Vec<(Time, &String)>> {
        let mut by_zone: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (id, entry) in &self.entries {
            if let Some((watcher, time)) = entry.watchers.first().zip(entry.next_poll()) {
                let subscription = self.listing_backoff.cause.as_ref().and_then(|_| self.subscriptions.get(watcher));
                by_zone.entry(subscription.and_then(|it| it.zone.as_deref())).or_default().push((time, id));
            }
        }
        by_zone
    }

    fn next_listing(&self) -> Poll {
        let is_foreign = |entry: &Entry| {
            entry.instance().is_some_and(|it| !it.state.is_ending() && it.cluster_uid() != Some(&self.cluster_uid))
        };
        Poll::Listing { inherited: !self.searches.is_empty() || self.entries.values().any(is_foreign) }
    }

    /// Returns the stored copy of the instance if nothing has changed, so that a listing does not hold a second copy of
    /// the whole fleet in memory.
    pub fn shared(&self, instance: Instance) -> Arc<Instance> {
        let known = self.entry(&instance.id).and_then(Entry::instance).filter(|known| ***known == instance);
        known.cloned().unwrap_or_else(|| Arc::new(instance))
    }

    /// Takes in the result of a poll that began at `at`. Returns the Machines to wake.
    pub fn absorb(&mut self, poll: &Poll, instances: Vec<impl Into<Arc<Instance>>>, at: Time) -> BTreeSet<Key> {
        let mut woken = self.change_backoffs(|inventory| match poll {
            Poll::Listing { .. } => {
                (inventory.listing_backoff, inventory.look_up_backoff, inventory.zone_backoffs) = Default::default();
            }
            _ => *inventory.backoff_of(poll) = Backoff::default(),
        });
        let mut seen = BTreeSet::new();
        let mut searched = BTreeSet::new();
        for instance in instances.into_iter().map(Into::<Arc<Instance>>::into) {
            let uid = instance.tag(tag::MACHINE_UID).unwrap_or_default();
            let search = self.searches.get_mut(uid).filter(|_| !instance.state.is_ending());
            let is_sought = search.is_some();
            if let Some(search) = search {
                search.found.get_or_insert_with(|| instance.id.clone());
                searched.insert(uid.to_owned());
            }
            let is_ours = instance.cluster_uid() == Some(&self.cluster_uid) && !instance.state.is_ending();
            if is_sought || is_ours || self.entries.get(&instance.id).is_some_and(|entry| !entry.watchers.is_empty()) {
                seen.insert(instance.id.clone());
                woken.extend(self.record(instance, at));
            }
        }
        match poll {
            Poll::Listing { inherited } => self.finish_listing(&seen, &searched, *inherited, at, &mut woken),
            Poll::Ids(ids) | Poll::InZone { ids, .. } => {
                ids.iter().filter(|id| !seen.contains(*id)).for_each(|id| self.record_absent(id, at, &mut woken))
            }
        }
        woken
    }

    fn finish_listing(
        &mut self,
        seen: &BTreeSet<String>,
        searched: &BTreeSet<String>,
        inherited: bool,
        at: Time,
        woken: &mut BTreeSet<Key>,
    ) {
        self.listed_at = Some(at);
        self.entries
            .retain(|id, entry| seen.contains(id) || !entry.watchers.is_empty() || entry.state_changed_at >= at);
        for (_, entry) in self.entries.iter_mut().filter(|(id, _)| !seen.contains(*id)) {
            entry.needs_poll |= entry.state() != Some(State::Terminated);
        }
        for (uid, search) in self.searches.iter_mut().filter(|_| inherited) {
            if !searched.contains(uid) {
                search.found = None;
                search.empty_listings = Some((search.empty_listings.map_or(at, |(first, _)| first), at));
            }
            woken.extend(search.watchers.iter().cloned());
        }
    }

    fn record_absent(&mut self, id: &str, at: Time, woken: &mut BTreeSet<Key>) {
        let Some(entry) = self.entries.get_mut(id) else { return };
        (entry.polled_at, entry.needs_poll) = (Some(at), false);
        let may_lag = entry.instance().is_some_and(|instance| at < instance.launched_at + VISIBILITY_LAG);
        let is_confirmed = at >= *entry.missed_since.get_or_insert(at) + ABSENT_AFTER;
        if is_confirmed && !may_lag && entry.state() != Some(State::Terminated) {
            entry.observation = Observation::Absent { at };
            woken.extend(entry.watchers.iter().cloned());
        }
    }

    /// Takes in one instance, from a poll or from the reply to a launch. Returns the Machines to wake.
    #[must_use = "these Machines must be woken"]
    pub fn record(&mut self, instance: impl Into<Arc<Instance>>, at: Time) -> BTreeSet<Key> {
        let mut instance: Arc<Instance> = instance.into();
        let entry = self.entry_mut(&instance.id, at);
        // EC2's reads can be stale, but an instance that is shutting down or terminated never comes back.
        if let Some(known) = entry.state().filter(|known| known.is_ending() && instance.state != State::Terminated) {
            Arc::make_mut(&mut instance).state = known;
        }
        let has_new_state = entry.state() != Some(instance.state);
        if has_new_state {
            entry.state_changed_at = at;
        }
        let has_changed = entry.instance() != Some(&instance);
        let woken = if has_changed || entry.needs_poll { entry.watchers() } else { BTreeSet::new() };
        let state_reason = instance.state_reason.clone().filter(|_| has_new_state).unwrap_or_default();
        // A terminated instance no longer shows its subnet.
        let offering = Offering::of(entry.instance().unwrap_or(&instance));
        let is_new = at < instance.launched_at + ENDS_AT_LAUNCH_WITHIN;
        (entry.polled_at, entry.needs_poll, entry.missed_since) = (Some(at), false, None);
        entry.observation = Observation::Present { instance, at };
        match state_reason {
            (code, message) if code.contains("InsufficientInstanceCapacity") => {
                self.avoided.add(offering, Cause::new(Reason::InsufficientCapacity, message), at);
            }
            (code, _) if code.starts_with("Server.SpotInstance") => self.avoided.add_reclaimed(offering, at),
            (code, message) if code.starts_with("Server.") && is_new => {
                self.avoided.add(offering, Cause::new(Reason::InstanceTerminated, message), at);
            }
            _ => {}
        }
        woken
    }

    /// Notes that EC2 has given notice for the instance.
    pub fn record_interruption(&mut self, id: &str, now: Time) {
        if let Some(instance) = self.entry(id).and_then(Entry::instance).filter(|instance| instance.is_spot) {
            self.avoided.add_reclaimed(Offering::of(instance), now);
        }
    }

    /// Backs off after a failed poll, which changes no observation. Returns the Machines to wake.
    pub fn poll_failed(&mut self, poll: &Poll, cause: Cause, now: Time) -> BTreeSet<Key> {
        self.change_backoffs(|inventory| {
            let backoff = inventory.backoff_of(poll);
            backoff.failures += 1;
            backoff.until = now + doubling(seconds(1), LISTING_INTERVAL, backoff.failures);
            backoff.cause = Some(cause);
        })
    }

    fn backoff_of(&mut self, poll: &Poll) -> &mut Backoff {
        match poll {
            Poll::Listing { .. } => &mut self.listing_backoff,
            Poll::Ids(_) => &mut self.look_up_backoff,
            Poll::InZone { zone, .. } => self.zone_backoffs.entry(zone.clone()).or_default(),
        }
    }

    /// Returns every Machine if `change` alters the failure that they see, and otherwise none.
    fn change_backoffs(&mut self, change: impl FnOnce(&mut Self)) -> BTreeSet<Key> {
        let before = self.poll_failure().cloned();
        change(self);
        let has_changed = self.poll_failure() != before.as_ref();
        if has_changed { self.subscriptions.keys().cloned().collect() } else { BTreeSet::new() }
    }

    /// Returns the Machines to wake.
    pub fn record_certificate(&mut self, id: &str, failure: Option<Cause>, now: Time) -> BTreeSet<Key> {
        let failure = failure.map(Box::new);
        let Some(entry) = self.entries.get_mut(id).filter(|entry| entry.certificate_failure != failure) else {
            return BTreeSet::new();
        };
        if entry.awaits_sts() {
            entry.sts_answered_at = now;
        }
        entry.certificate_failure = failure;
        entry.watchers()
    }

    pub fn record_console(&mut self, id: &str, finding: Option<Cause>, now: Time) {
        self.entry_mut(id, now).console = Some((now, finding));
    }
}
