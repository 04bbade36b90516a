//! Which zone, subnet, type and market each waiting Machine gets.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use super::{instance::Instance, launch_config::Subnet};
use crate::api::{
    instance_spec::InstanceSpec,
    machine::Machine,
    status::Cause,
    time::{Time, minutes, seconds},
};

const AVOID_FOR: Duration = minutes(3);
/// When every offering has failed recently, one of them is tried again this often.
const RETRY_EVERY: Duration = seconds(20);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Offering {
    pub subnet: String,
    pub instance_type: String,
    pub spot: bool,
}

impl Offering {
    pub fn of(instance: &Instance) -> Self {
        Self { subnet: instance.subnet.clone(), instance_type: instance.instance_type.clone(), spot: instance.is_spot }
    }
}

/// The offerings that failed lately.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Avoided(BTreeMap<Offering, (Time, Cause)>);

impl Avoided {
    pub fn add(&mut self, offering: Offering, cause: Cause, now: Time) {
        self.0.retain(|_, (failed_at, _)| now < *failed_at + AVOID_FOR);
        self.0.insert(offering, (now, cause));
    }

    pub fn with(&self, other: &Self) -> Self {
        Self(self.0.clone().into_iter().chain(other.0.clone()).collect())
    }

    fn failure(&self, offering: &Offering, now: Time) -> Option<&(Time, Cause)> {
        self.0.get(offering).filter(|(failed_at, _)| now < *failed_at + AVOID_FOR)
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

/// The offerings in order of preference: every type as spot, then every type on demand.
fn offerings<'a>(spec: &InstanceSpec, subnets: &'a [Subnet]) -> Vec<(&'a Subnet, Offering)> {
    let markets = [(true, spec.spot.is_some()), (false, spec.spot.is_none() || spec.fall_back_to_on_demand)];
    let mut all = Vec::new();
    for (spot, _) in markets.into_iter().filter(|(_, is_allowed)| *is_allowed) {
        for instance_type in &spec.instance_types {
            let offering =
                |subnet: &Subnet| Offering { subnet: subnet.id.clone(), instance_type: instance_type.clone(), spot };
            all.extend(subnets.iter().map(|subnet| (subnet, offering(subnet))));
        }
    }
    all
}

pub struct Demand<'a> {
    pub spec: &'a InstanceSpec,
    pub subnets: &'a [Subnet],
    pub waiting: &'a [Arc<Machine>],
    /// The set's other Machines, by zone.
    pub placed: &'a BTreeMap<String, usize>,
    /// How many Machines the set will have in the end.
    pub final_size: usize,
}

/// The next batch. An even spread over zones counts for more than the order of types.
pub fn next_batch(demand: &Demand, avoided: &Avoided, most: usize, now: Time) -> Result<Option<Batch>, Exhausted> {
    let all = offerings(demand.spec, demand.subnets);
    let mut best_in_zone: Vec<&(&Subnet, Offering)> = Vec::new();
    for candidate in all.iter().filter(|(_, offering)| avoided.failure(offering, now).is_none()) {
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
    }
    let zones: Vec<&str> = best_in_zone.iter().map(|(subnet, _)| subnet.zone.as_str()).collect();
    let assigned = spread(demand, &zones);
    let Some(zone) = assigned.first().map(|(_, zone)| *zone) else { return Ok(None) };
    let machines = assigned.into_iter().filter(|(_, other)| *other == zone).map(|(machine, _)| Arc::clone(machine));
    let (subnet, offering) = best_in_zone[zone];
    Ok(Some(Batch { subnet: (*subnet).clone(), offering: offering.clone(), machines: machines.take(most).collect() }))
}

/// Gives each Machine the index of a zone: its predecessor's if that has room, else the emptiest.
fn spread<'a>(demand: &Demand<'a>, zones: &[&str]) -> Vec<(&'a Arc<Machine>, usize)> {
    let mut counts: Vec<usize> = zones.iter().map(|zone| demand.placed.get(*zone).copied().unwrap_or(0)).collect();
    let total = demand.final_size.max(counts.iter().sum::<usize>() + demand.waiting.len());
    let (share, remainder) = (total / zones.len().max(1), total % zones.len().max(1));
    let mut assigned = Vec::new();
    let mut unassigned = Vec::new();
    for machine in demand.waiting {
        let preferred = machine.status.pool.predecessor.as_ref().and_then(|predecessor| {
            let zone = zones.iter().position(|zone| *zone == predecessor.zone)?;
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
        let Some(zone) = (0..zones.len()).min_by_key(|zone| counts[*zone]) else { break };
        counts[zone] += 1;
        assigned.push((machine, zone));
    }
    assigned
}
