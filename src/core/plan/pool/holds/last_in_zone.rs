//! A pod with an EBS volume needs a node in that volume's zone.

use std::collections::BTreeMap;

use super::{Effect, Hold, Member, Pool, Scope};
use crate::api::{reason::Reason, status::Cause};

/// Keeps the newest available node of each zone in which the pool has volumes attached, which is an outdated one only
/// until its successor is there. If the zone has no available node, it keeps those with the volumes.
pub(super) fn hold(pool: &mut Pool) -> Vec<Hold> {
    let has_volumes = |member: &Member| member.node.is_some_and(|node| node.has_attached_volumes);
    let mut zones = BTreeMap::<_, Vec<_>>::new();
    for (index, member) in pool.members.iter().enumerate().filter(|(_, member)| member.is_present()) {
        zones.entry(member.zone().unwrap_or_default()).or_default().push((index, member));
    }
    let mut holds = Vec::new();
    for (zone, members) in zones.iter().filter(|(_, members)| members.iter().any(|(_, it)| has_volumes(it))) {
        let available = members.iter().filter(|(_, member)| member.is_available());
        let newest =
            available.max_by_key(|(_, it)| (!it.machine.is_outdated(), it.machine.meta.created, has_volumes(it)));
        for (index, member) in
            members.iter().filter(|(index, it)| newest.map_or(has_volumes(it), |last| last.0 == *index))
        {
            let message = format!(
                "Machine {} is the pool's last node in {zone}, where volumes are attached; allow a surge in that zone, or \
                 delete the Machine by hand",
                member.name()
            );
            holds.push(Hold::new(Scope::Member(*index), Effect::KeepNode, Cause::new(Reason::LastNodeInZone, message)));
        }
    }
    holds
}
