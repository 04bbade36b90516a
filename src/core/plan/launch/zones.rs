//! The zones that an owner may launch into: none that is evacuated, and an unhealthy one only if it has no other.

use std::time::Duration;

use super::record::Record;
use crate::{
    api::{
        machine::Machine,
        names::annotation,
        reason::Reason,
        status::Cause,
        time::{Time, minutes},
    },
    plan::{launch_config::Subnet, listed, snapshot::Snapshot},
};

/// How long after a zone last showed a fault one Machine is launched there, to see whether it joins.
const RETRY_ZONE_AFTER: Duration = minutes(30);

pub struct UsableZones {
    pub subnets: Vec<Subnet>,
    /// The unhealthy zones among them that are being tried again. Each may get one Machine.
    pub retried: Vec<String>,
}

/// `subnets` are those of the Machine's spec.
pub fn usable(snapshot: &Snapshot, machine: &Machine, subnets: &[Subnet], now: Time) -> Result<UsableZones, Cause> {
    let mut usable = UsableZones { subnets: subnets.to_vec(), retried: Vec::new() };
    let Some(set) = snapshot.set_of(machine) else { return Ok(usable) };
    let policy = &snapshot.deployment_of(machine).map_or(&set.spec, |deployment| &deployment.spec).policy;
    usable.subnets.retain(|subnet| !policy.evacuates(&subnet.zone));
    if usable.subnets.is_empty() {
        let message = format!(
            "the pool has no subnet outside {}; give it one, or remove its annotation {}",
            listed(&policy.evacuated_zones),
            annotation::EVACUATE_ZONES
        );
        return Err(Cause::new(Reason::ZoneEvacuated, message));
    }

    let (retried, avoided): (Vec<_>, Vec<_>) = (set.status.unhealthy_zones.iter())
        .partition(|zone| now >= zone.time + RETRY_ZONE_AFTER && !awaits_join_in(snapshot, &set.meta.uid, &zone.name));
    let is_avoided = |subnet: &Subnet| avoided.iter().any(|zone| zone.name == subnet.zone);
    if !usable.subnets.iter().all(is_avoided) {
        usable.subnets.retain(|subnet| !is_avoided(subnet));
    }
    let is_retried = |subnet: &Subnet| retried.iter().any(|zone| zone.name == subnet.zone);
    if !usable.subnets.iter().all(is_retried) {
        usable.retried = retried.iter().map(|zone| zone.name.clone()).collect();
    }
    Ok(usable)
}

fn awaits_join_in(snapshot: &Snapshot, owner: &str, zone: &str) -> bool {
    let open_launches = snapshot.records.get(&Record::key(owner)).map_or(&[][..], |record| &record.launches);
    open_launches.iter().any(|launch| launch.request.zone == zone)
        || snapshot.machines_owned_by(owner).any(|machine| machine.awaits_join() && machine.zone() == Some(zone))
}
