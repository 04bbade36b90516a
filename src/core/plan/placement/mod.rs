//! Which zone, subnet, type and market each waiting Machine gets.

mod offerings;
pub mod preview;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use offerings::Candidate;
pub use offerings::{Market, SpotCounts};

use super::{instance::Instance, launch_config::Subnet, request::LaunchRequest};
use crate::api::{
    instance_choices::Allocation,
    instance_spec::InstanceSpec,
    machine::Machine,
    reason::Reason,
    status::{Cause, LaunchRequirement},
    time::{Time, minutes, seconds},
};

const AVOID_FOR: Duration = minutes(3);
/// A spot pool that EC2 has reclaimed an instance from is likely to lose more.
const AVOID_RECLAIMED_FOR: Duration = minutes(10);
/// When every offering has failed recently, one of them is tried again this often.
pub const RETRY_EVERY: Duration = seconds(20);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Offering {
    pub subnet: String,
    pub instance_type: String,
    pub spot: bool,
    /// Whether it is in the pool's capacity reservation.
    pub reserved: bool,
}

impl Offering {
    pub fn new(subnet: &Subnet, instance_type: &str, spot: bool) -> Self {
        Self { subnet: subnet.id.clone(), instance_type: instance_type.to_owned(), spot, reserved: false }
    }

    pub fn of(instance: &Instance) -> Self {
        let (subnet, instance_type) = (instance.subnet.clone(), instance.instance_type.clone());
        Self { subnet, instance_type, spot: instance.is_spot, reserved: instance.capacity_block.is_some() }
    }

    pub fn requested(request: &LaunchRequest) -> Self {
        Self {
            subnet: request.subnet.clone(),
            instance_type: request.instance_type.clone(),
            spot: request.spot.is_some(),
            reserved: request.placement.capacity_reservation.is_some(),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Avoided {
    /// The offerings that failed lately. They are not used.
    failed: BTreeMap<Offering, (Time, Cause)>,
    /// The spot offerings that EC2 lately reclaimed an instance from. They are used last.
    reclaimed: BTreeMap<Offering, Time>,
}

impl Avoided {
    pub fn add(&mut self, offering: Offering, cause: Cause, now: Time) {
        self.failed.retain(|_, (failed_at, _)| now < *failed_at + AVOID_FOR);
        self.failed.insert(offering, (now, cause));
    }

    pub fn add_reclaimed(&mut self, offering: Offering, now: Time) {
        self.reclaimed.retain(|_, reclaimed_at| now < *reclaimed_at + AVOID_RECLAIMED_FOR);
        self.reclaimed.insert(offering, now);
    }

    /// Forgets that the offering failed. Returns whether it had.
    pub fn remove(&mut self, offering: &Offering) -> bool {
        self.failed.remove(offering).is_some()
    }

    pub fn with(&self, other: &Self) -> Self {
        let mut both = self.clone();
        both.failed.extend(other.failed.clone());
        both.reclaimed.extend(other.reclaimed.clone());
        both
    }

    fn was_reclaimed(&self, offering: &Offering, now: Time) -> bool {
        self.reclaimed.get(offering).is_some_and(|reclaimed_at| now < *reclaimed_at + AVOID_RECLAIMED_FOR)
    }

    fn failure(&self, offering: &Offering, now: Time) -> Option<&(Time, Cause)> {
        self.failed.get(offering).filter(|(failed_at, _)| now < *failed_at + AVOID_FOR)
    }
}

/// Machines that launch in one call.
pub struct Batch {
    pub subnet: Subnet,
    pub offering: Offering,
    pub machines: Vec<Arc<Machine>>,
}

/// Every offering has failed recently. This says why, and when to try again.
pub struct Exhausted {
    pub cause: Cause,
    pub until: Time,
}

pub struct Demand<'a> {
    pub spec: &'a InstanceSpec,
    pub subnets: &'a [Subnet],
    pub market: &'a Market,
    pub waiting: &'a [Arc<Machine>],
    pub requirement: Option<&'a LaunchRequirement>,
    /// The set's other Machines, by zone.
    pub placed: &'a BTreeMap<String, usize>,
    pub spot_counts: &'a SpotCounts,
    /// How many Machines the set will have in the end.
    pub final_size: usize,
}

/// The next batch. A reservation counts for more than an even spread over zones, and that for more than the order of types.
pub fn next_batch(demand: &Demand, avoided: &Avoided, mut most: usize, now: Time) -> Result<Option<Batch>, Exhausted> {
    let mut all = offerings::in_order(demand, now).map_err(|cause| Exhausted { cause, until: now + RETRY_EVERY })?;
    if all.is_empty() {
        let message = "the pool cannot launch into the zone of the node that this one is to replace";
        return Err(Exhausted { cause: Cause::new(Reason::InsufficientCapacity, message), until: now + RETRY_EVERY });
    }
    all.sort_by_key(|(_, offering)| avoided.was_reclaimed(offering, now));
    let mut open: Vec<_> = all.iter().filter(|(_, offering)| avoided.failure(offering, now).is_none()).collect();
    if open.iter().any(|(_, offering)| offering.reserved) {
        open.retain(|(_, offering)| offering.reserved);
    }
    let mut best_in_zone: Vec<&Candidate> = Vec::new();
    for candidate in &open {
        if !best_in_zone.iter().any(|(subnet, _)| subnet.zone == candidate.0.zone) {
            best_in_zone.push(candidate);
        }
    }
    if best_in_zone.is_empty() {
        let failures = all.iter().filter_map(|candidate| Some((avoided.failure(&candidate.1, now)?, candidate)));
        let latest = failures.clone().map(|((at, _), _)| *at).max().unwrap_or_default();
        // The cause of the preferred offering is reported, so that the message does not change with each retry.
        if let Some(((_, cause), _)) = failures.clone().next().filter(|_| now < latest + RETRY_EVERY) {
            return Err(Exhausted { cause: cause.clone(), until: latest + RETRY_EVERY });
        }
        best_in_zone.extend(failures.min_by_key(|((at, _), _)| *at).map(|(_, candidate)| candidate));
        // If the fault has been corrected, a whole batch would put every Machine into this one zone.
        if demand.subnets.len() > 1 {
            most = 1;
        }
    }
    let is_reclaimed = |offering| avoided.was_reclaimed(offering, now);
    let has_choice = best_in_zone.iter().any(|(_, offering)| !is_reclaimed(offering));
    let zones: Vec<_> = (best_in_zone.iter())
        .map(|(subnet, offering)| Zone { name: &subnet.zone, is_avoided: has_choice && is_reclaimed(offering) })
        .collect();
    let assigned = spread(demand, &zones);
    let Some(zone) = assigned.first().map(|(_, zone)| *zone) else { return Ok(None) };
    let machines = assigned.into_iter().filter(|(_, other)| *other == zone).map(|(machine, _)| Arc::clone(machine));
    let (mut machines, best): (Vec<_>, _) = (machines.collect(), best_in_zone[zone]);
    open.retain(|(subnet, offering)| {
        let is_as_good = offering.spot && best.1.spot && is_reclaimed(offering) == is_reclaimed(&best.1);
        demand.spec.allocation == Allocation::Diversified && subnet.zone == best.0.zone && is_as_good
    });
    let ((subnet, offering), room) = offerings::least_crowded(demand, &open, machines.len()).unwrap_or((best, most));
    machines.truncate(most.min(room));
    Ok(Some(Batch { subnet: (*subnet).clone(), offering: offering.clone(), machines }))
}

struct Zone<'a> {
    name: &'a str,
    /// Only a Machine whose predecessor had volumes there goes to this zone.
    is_avoided: bool,
}

/// Gives each Machine the index of a zone: its predecessor's if that has room, else the emptiest.
fn spread<'a>(demand: &Demand<'a>, zones: &[Zone]) -> Vec<(&'a Arc<Machine>, usize)> {
    let mut counts: Vec<usize> = zones.iter().map(|zone| demand.placed.get(zone.name).copied().unwrap_or(0)).collect();
    let total = demand.final_size.max(counts.iter().sum::<usize>() + demand.waiting.len());
    let (share, remainder) = (total / zones.len().max(1), total % zones.len().max(1));
    let mut assigned = Vec::new();
    let mut unassigned = Vec::new();
    for machine in demand.waiting {
        let preferred = machine.status.pool.predecessor.as_ref().and_then(|predecessor| {
            let is_its_zone =
                |zone: &Zone| zone.name == predecessor.zone && (predecessor.had_volumes || !zone.is_avoided);
            let zone = zones.iter().position(is_its_zone)?;
            let above_share = counts.iter().filter(|count| **count > share).count();
            let has_room = counts[zone] < share || (counts[zone] == share && above_share < remainder);
            (predecessor.lost || has_room).then_some(zone)
        });
        match preferred {
            Some(zone) => {
                counts[zone] += 1;
                assigned.push((machine, zone));
            }
            None => unassigned.push(machine),
        }
    }
    for machine in unassigned {
        let Some(zone) = (0..zones.len()).min_by_key(|zone| (zones[*zone].is_avoided, counts[*zone])) else { break };
        counts[zone] += 1;
        assigned.push((machine, zone));
    }
    assigned
}
