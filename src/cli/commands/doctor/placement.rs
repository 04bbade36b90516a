//! Checks a pool's capacity reservation, placement group and Dedicated Hosts.

use std::collections::BTreeSet;

use super::finding::{Finding, Level};
use crate::{
    api::instance_spec::InstanceSpec,
    aws::admin::Host,
    plan::{counted, launch_config::ResolvedLaunchConfig, listed},
    process::now,
};

const RESERVATION: &str = "capacity-reservation";
pub const GROUP: &str = "placement-group";
pub const TENANCY: &str = "tenancy";

/// EC2's limit for a placement group with the strategy `spread`.
const SPREAD_INSTANCES_PER_ZONE: usize = 7;

/// `needed` counts the launches that are due and a rollout's surge.
pub fn reservation(spec: &InstanceSpec, config: &ResolvedLaunchConfig, needed: usize) -> Option<Finding> {
    let id = spec.placement.capacity_reservation.as_ref().filter(|_| !config.instance_types.is_empty())?;
    let error = |fault: String, field: &str| {
        Finding::error(RESERVATION, format!("reservation {id} {fault}"), format!("correct cloudProviderSpec.{field}"))
    };
    let Some(found) = &config.market.reservation else {
        return Some(error("does not exist in this region".to_owned(), "capacityReservationId"));
    };
    Some(if !config.market.instance_types.contains(&found.instance_type) {
        error(format!("is for {}", found.instance_type), "instanceType")
    } else if config.subnets.iter().all(|subnet| subnet.zone != found.zone) {
        error(format!("is in {}, where the pool has no subnet", found.zone), "subnetId")
    } else if found.tenancy != spec.placement.tenancy.map_or("default", Into::into) {
        error(format!("has the tenancy {}", found.tenancy), "tenancy")
    } else if let Some(cause) = found.why_closed(now()) {
        let can_wait = found.state == "scheduled" || spec.falls_back_from_reservation;
        Finding::of_cause(if can_wait { Level::Warning } else { Level::Error }, RESERVATION, &cause, "")
    } else if found.available < needed && !spec.falls_back_from_reservation {
        let message = format!(
            "{id} has room for {} more, and the pool needs {needed} to reach its replicas and surge in a rollout",
            found.available
        );
        Finding::warning(RESERVATION, message, "enlarge the reservation, or set maxSurge to 0")
    } else {
        Finding::ok(RESERVATION, format!("{id} has room for {} more", found.available))
    })
}

/// `most` is the number of instances that the pool has during a rollout.
pub fn group(name: &str, strategy: Option<String>, zones: &BTreeSet<&str>, most: usize) -> Finding {
    let limit = SPREAD_INSTANCES_PER_ZONE * zones.len();
    match strategy.as_deref() {
        None => Finding::error(
            GROUP,
            format!("there is no placement group {name}"),
            "correct cloudProviderSpec.placementGroup",
        ),
        Some("cluster") if zones.len() > 1 => Finding::warning(
            GROUP,
            format!("cluster placement group {name} works in one zone, and the pool has {}", listed(zones)),
            "give the pool one subnet",
        ),
        Some("spread") if most > limit => Finding::warning(
            GROUP,
            format!("spread placement group {name} takes {limit} instances in these zones, and the pool needs {most}"),
            "add zones, or use a partition placement group",
        ),
        Some(strategy) => Finding::ok(GROUP, format!("{name}, with the strategy {strategy}")),
    }
}

pub fn hosts(open: &[Host], types: &[String], zones: &BTreeSet<&str>) -> Finding {
    let takes = |host: &Host, wanted: &String| match &host.instance_type {
        Some(only) => only == wanted,
        None => wanted.split('.').next() == host.family.as_deref(),
    };
    let suits = |host: &&Host| zones.contains(host.zone.as_str()) && types.iter().any(|it| takes(host, it));
    match open.iter().filter(suits).count() {
        0 => Finding::error(
            TENANCY,
            format!("no Dedicated Host in {} takes {} by auto-placement", listed(zones), listed(types)),
            "allocate one with auto-placement on, or correct cloudProviderSpec.tenancy",
        ),
        count => Finding::ok(TENANCY, counted(count, "Dedicated Host")),
    }
}
