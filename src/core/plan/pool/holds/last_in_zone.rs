//! A pod with an EBS volume needs a node in that volume's zone.

use std::collections::BTreeMap;

use super::{Effect, Hold, Member, Pool, Scope};
use crate::{
    api::{node::Node, reason::Reason, status::Cause},
    plan::gate::Trust,
};

/// The node that is kept is an outdated one only until its successor is there.
pub(super) fn for_rollouts(pool: &mut Pool) -> Vec<Hold> {
    keep_one(
        pool,
        |member| member.is_available(),
        |member| !member.machine.is_outdated(),
        "keep a subnet there and allow a surge",
    )
}

pub(super) fn for_scale_downs(pool: &mut Pool) -> Vec<Hold> {
    // A step back may have launched the zone's only proven node a moment ago.
    let counts = |member: &Member| member.is_available() || (member.trust == Trust::Proven && member.is_on_its_way());
    let holds = keep_one(pool, counts, |member| member.trust == Trust::Proven, "raise replicas");
    if pool.params.replicas > 0 { holds } else { Vec::new() }
}

/// Whether the member has volumes that no node of another pool could take.
fn has_volumes(pool: &Pool, member: &Member) -> bool {
    let Some(node) = member.node else { return false };
    let Some((survey, destinations)) = pool.survey().zip(pool.destinations.as_ref()) else {
        return node.has_attached_volumes;
    };
    let mut pods =
        survey.pods_on(node.meta.name()).filter(|pod| survey.volumes.of(pod).any(|it| it.is_zonal())).peekable();
    let is_outside = |node: &Node| !survey.by_node.contains_key(node.meta.name());
    match pods.peek() {
        Some(_) => pods.any(|pod| !pod.belongs_to_node && !destinations.staying_nodes(pod).any(is_outside)),
        None => node.has_attached_volumes,
    }
}

/// Keeps one available node of each zone in which the pool has volumes. If the zone has none, it keeps those with the
/// volumes.
fn keep_one(pool: &Pool, counts: fn(&Member) -> bool, is_preferred: fn(&Member) -> bool, fix: &str) -> Vec<Hold> {
    let has_volumes = |member: &Member| has_volumes(pool, member);
    let mut zones = BTreeMap::<_, Vec<_>>::new();
    for (index, member) in pool.members.iter().enumerate() {
        zones.entry(member.zone().unwrap_or_default()).or_default().push((index, member));
    }
    let mut holds = Vec::new();
    // The volumes of a node that is leaving need one of the others.
    let needs_zone = |it: &Member| has_volumes(it) || (!it.is_present() && it.machine.status.drain.had_volumes);
    zones.retain(|zone, members| {
        pool.verdict.volume_zones.contains(*zone) || members.iter().any(|(_, it)| needs_zone(it))
    });
    for (zone, mut members) in zones {
        members.retain(|(_, member)| member.is_present());
        // The node of a template that was given up may be unable to take the volumes' pods.
        let can_take_over = |it: &Member| [Trust::Proven, Trust::New].contains(&it.trust) || has_volumes(it);
        let available = members.iter().filter(|(_, member)| counts(member) && can_take_over(member));
        let newest = available.max_by_key(|(_, it)| {
            let stays = !it.machine.status.pool.extra;
            (is_preferred(it), it.is_available(), stays, has_volumes(it), it.machine.meta.created)
        });
        for (index, member) in
            members.iter().filter(|(index, it)| newest.map_or(has_volumes(it), |last| last.0 == *index))
        {
            let message = format!(
                "Machine {} is the pool's last node in {zone}, where volumes are attached; {fix}, or delete the Machine by hand",
                member.name()
            );
            holds.push(Hold::new(Scope::Member(*index), Effect::KeepNode, Cause::new(Reason::LastNodeInZone, message)));
        }
    }
    holds
}
