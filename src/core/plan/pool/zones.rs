//! Finds the zones that a pool should not launch into, and says so on the pool.

use std::{collections::BTreeMap, time::Duration};

use super::{Pool, member::Member};
use crate::{
    api::{
        node::Node,
        reason::Reason,
        status::{Cause, UnhealthyZone},
        time::{Time, minutes},
    },
    plan::{listed, snapshot::Snapshot, store::Index},
};

/// A healthy node registers in about two minutes.
const JOINS_WITHIN: Duration = minutes(5);
/// How long a zone counts as unhealthy after a launch there has failed to join, unless another joins.
const FAILED_JOIN_COUNTS_FOR: Duration = minutes(60);

impl Pool<'_> {
    /// Records the unhealthy zones on the sets, where the launcher reads them. Returns whether a set has gained one,
    /// because that must be stored before any Machine is created or deleted.
    pub(super) fn record_unhealthy_zones(&mut self, target: usize) -> bool {
        let mut zones: BTreeMap<String, (bool, Time)> = BTreeMap::new();
        if self.spec.template.spec.provider.instance.may_span_zones() {
            zones.extend(self.zones_without_joins().into_iter().map(|(name, time)| (name, (false, time))));
            for (name, since) in self.unreachable_zones() {
                // A launch that was tried there and has not joined puts the next try off.
                let recorded = self.recorded_zones().filter(|zone| zone.name == name).map(|zone| zone.time);
                let failed_join = zones.get(&name).map(|(_, time)| *time);
                let latest = recorded.chain(failed_join).fold(since, Time::max);
                zones.insert(name, (true, latest));
            }
        }
        let zones: Vec<_> =
            zones.into_iter().map(|(name, (unreachable, time))| UnhealthyZone { name, unreachable, time }).collect();
        let mut has_new_zone = false;
        for (index, set) in self.edited.iter_mut().enumerate() {
            let may_launch = index == target || set.spec.replicas.is_some_and(|replicas| replicas > 0);
            let known =
                std::mem::replace(&mut set.status.unhealthy_zones, if may_launch { zones.clone() } else { Vec::new() });
            has_new_zone |= set.status.unhealthy_zones.iter().any(|zone| known.iter().all(|it| it.name != zone.name));
        }
        has_new_zone
    }

    fn recorded_zones(&self) -> impl Iterator<Item = &UnhealthyZone> {
        self.sets.iter().flat_map(|set| &set.status.unhealthy_zones)
    }

    /// The zones of the pool's region in which most of the cluster's nodes are unreachable, each with the time at which
    /// the last one became so. If no zone is reachable, the fault is more likely the control plane's.
    fn unreachable_zones(&self) -> BTreeMap<String, Time> {
        let (snapshot, region) = (self.snapshot, &self.spec.template.spec.provider.instance.region);
        let mut unreachable: BTreeMap<&str, (usize, Time)> = BTreeMap::new();
        for node in snapshot.nodes.by(&Index::Unreachable) {
            if let Some(zone) = node.zone().filter(|zone| zone.starts_with(region)) {
                let (count, latest) = unreachable.entry(zone).or_default();
                (*count, *latest) = (*count + 1, node.since.max(*latest));
            }
        }
        unreachable.retain(|zone, (count, latest)| {
            let is_most = *count > 1 && 2 * *count > nodes_in(snapshot, zone).count();
            is_most && !nodes_in(snapshot, zone).any(|node| has_joined_since(node, *latest))
        });
        let is_working_elsewhere = |node: &Node| {
            node.is_ready() && !node.is_control_plane() && node.zone().is_some_and(|it| !unreachable.contains_key(it))
        };
        if unreachable.is_empty() || !snapshot.nodes.all().any(|node| is_working_elsewhere(node)) {
            return BTreeMap::new();
        }
        unreachable.into_iter().map(|(zone, (_, latest))| (zone.to_owned(), latest)).collect()
    }

    /// The zones in which the pool's latest launch has not joined, each with the time at which that last showed. The
    /// same template must work in another zone, or the fault is more likely the template's.
    fn zones_without_joins(&mut self) -> BTreeMap<String, Time> {
        let (members, now, requeue) = (&self.members, self.context.now, &mut self.plan.requeue);
        let has_node_since = |zone: &str, time| {
            members.iter().filter_map(|it| it.node).any(|it| it.zone() == Some(zone) && has_joined_since(it, time))
        };
        let mut late: BTreeMap<&str, (&Member, Time)> = BTreeMap::new();
        for member in members {
            let time = failed_to_join_at(member).filter(|time| requeue.reached(*time, now));
            if let Some((zone, time)) = member.zone().zip(time)
                && late.get(zone).is_none_or(|(_, latest)| *latest < time)
            {
                late.insert(zone, (member, time));
            }
        }
        late.retain(|zone, (member, _)| !has_node_since(zone, member.machine.started_at()));
        let works_elsewhere = |set: usize| {
            let is_elsewhere = |member: &Member| member.zone().is_some_and(|zone| !late.contains_key(zone));
            members.iter().any(|member| member.set == set && member.may_be_serving() && is_elsewhere(member))
        };
        let found =
            late.iter().filter(|(_, (member, _))| works_elsewhere(member.set)).map(|(zone, (_, time))| (*zone, *time));

        // A Machine that fails to join is deleted, so the sets remember its zone.
        let recorded = self.sets.iter().flat_map(|set| &set.status.unhealthy_zones).filter(|zone| !zone.unreachable);
        let mut zones: BTreeMap<String, Time> = BTreeMap::new();
        for (zone, time) in found.chain(recorded.map(|zone| (zone.name.as_str(), zone.time))) {
            if !has_node_since(zone, time) && !requeue.reached(time + FAILED_JOIN_COUNTS_FOR, now) {
                let latest = zones.entry(zone.to_owned()).or_default();
                *latest = time.max(*latest);
            }
        }
        zones
    }

    pub(super) fn zone_warnings(&self, set: usize) -> Vec<Cause> {
        let policy = &self.spec.policy;
        let unhealthy = self.edited[set].status.unhealthy_zones.iter().filter(|zone| !policy.evacuates(&zone.name));
        let mut warnings = Vec::from_iter(unhealthy.map(|zone| {
            let fault = if zone.unreachable { "most nodes are unreachable" } else { "new nodes have not joined" };
            let message = format!("{fault} in {}, so the pool launches into its other zones for now", zone.name);
            Cause::new(Reason::ZoneUnhealthy, message)
        }));
        if !policy.evacuated_zones.is_empty() {
            let zones = listed(&policy.evacuated_zones);
            let message = format!("the pool stays out of {zones} until you run `drover zone restore`");
            warnings.push(Cause::new(Reason::ZoneEvacuated, message));
        }
        warnings
    }
}

fn nodes_in<'a>(snapshot: &'a Snapshot, zone: &str) -> impl Iterator<Item = &'a Node> + use<'a> {
    snapshot.nodes.by(&Index::Zone(zone.to_owned())).map(|node| &**node)
}

fn has_joined_since(node: &Node, time: Time) -> bool {
    node.is_ready() && node.meta.created >= time
}

/// When a member that has an instance and no Node is late or has timed out. An instance that ended never had the chance.
fn failed_to_join_at(member: &Member) -> Option<Time> {
    let machine = member.machine;
    match &machine.status.failure_reason {
        _ if machine.has_joined() || member.node.is_some() => None,
        Some(Reason::InstanceTerminated | Reason::SpotInstanceStopped) => None,
        Some(_) => machine.status.last_updated,
        None => machine.awaits_join().then(|| machine.started_at() + JOINS_WITHIN),
    }
}
