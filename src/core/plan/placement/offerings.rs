//! The instance types and markets that a launch may use, in order of preference, and the spread of spot over types.

use std::collections::{BTreeMap, BTreeSet};

use super::{Demand, Offering};
use crate::{
    api::{
        instance_choices::Allocation,
        status::{Cause, LaunchRequirement},
        time::Time,
    },
    plan::{
        launch_config::Subnet,
        prices::{Prices, Terms},
        reservation::Reservation,
    },
};

/// Each refusal costs a call, so only this many of the cheapest types are tried in each subnet and market.
const MOST_TYPES_TRIED: usize = 33;

/// What has been looked up about a pool's choices.
#[derive(Clone, Debug, Default)]
pub struct Market {
    /// In order of preference, as far as prices do not decide.
    pub instance_types: Vec<String>,
    /// Pairs of a type and a zone. `None` if the zones were not asked what they offer.
    pub offered: Option<BTreeSet<(String, String)>>,
    pub prices: Prices,
    pub terms: Terms,
    pub reservation: Option<Reservation>,
}

/// The number of a pool's spot nodes, by zone and type.
pub type SpotCounts = BTreeMap<(String, String), usize>;

pub(super) type Candidate<'a> = (&'a Subnet, Offering);

/// The reservation comes first, then every type as spot, and then every type on demand.
pub(super) fn in_order<'a>(demand: &Demand<'a>, now: Time) -> Result<Vec<Candidate<'a>>, Cause> {
    let Demand { spec, requirement, .. } = *demand;
    let mut all = match reserved(demand, now) {
        Err(cause) if !spec.falls_back_from_reservation => return Err(cause),
        found => found.unwrap_or_default(),
    };
    let may_leave_reservation = spec.placement.capacity_reservation.is_none() || spec.falls_back_from_reservation;
    if spec.spot.is_some() && requirement.is_none_or(|it| it.spot) {
        all.extend(of_market(demand, true));
    }
    if may_leave_reservation && requirement.map_or(spec.spot.is_none() || spec.fall_back_to_on_demand, |it| !it.spot) {
        all.extend(of_market(demand, false));
    }
    if let Some(LaunchRequirement { zone, instance_type, .. }) = requirement {
        all.retain(|(subnet, offering)| {
            zone.as_ref().is_none_or(|zone| *zone == subnet.zone)
                && instance_type.as_ref().is_none_or(|name| *name == offering.instance_type)
        });
    }
    Ok(all)
}

/// Where the spec does not suit the reservation, a launch is still tried, so that EC2 says what is wrong.
fn reserved<'a>(demand: &Demand<'a>, now: Time) -> Result<Vec<Candidate<'a>>, Cause> {
    let Demand { spec, subnets, market, .. } = *demand;
    let known = market.reservation.as_ref();
    known.and_then(|it| it.why_closed(now)).map_or(Ok(()), Err)?;
    let types = &market.instance_types;
    let instance_type = known.map(|it| &it.instance_type).filter(|it| types.contains(it)).or(types.first());
    let Some(instance_type) = instance_type.filter(|_| spec.placement.capacity_reservation.is_some()) else {
        return Ok(Vec::new());
    };
    let zone = known.map(|it| &it.zone).filter(|zone| subnets.iter().any(|it| it.zone == **zone));
    let subnets = subnets.iter().filter(|it| zone.is_none_or(|zone| *zone == it.zone));
    Ok(subnets.map(|it| (it, Offering { reserved: true, ..Offering::new(it, instance_type, false) })).collect())
}

fn of_market<'a>(demand: &Demand<'a>, spot: bool) -> Vec<Candidate<'a>> {
    let Demand { spec, subnets, market, .. } = *demand;
    let mut ranked = Vec::new();
    for subnet in subnets {
        let is_offered = |name: &&String| {
            market.offered.as_ref().is_none_or(|it| it.contains(&((*name).clone(), subnet.zone.clone())))
        };
        let mut types: Vec<_> = market.instance_types.iter().filter(is_offered).collect();
        if spec.allocation == Allocation::Diversified {
            let price = |name: &str| market.prices.of(&market.terms.instance(name, spot.then_some(&subnet.zone)));
            // The bits of positive numbers sort as the numbers do. A type without a price comes last.
            types.sort_by_cached_key(|name| price(name).unwrap_or(f64::INFINITY).to_bits());
        }
        let offerings =
            types.into_iter().take(MOST_TYPES_TRIED).map(|name| (subnet, Offering::new(subnet, name, spot)));
        ranked.extend(offerings.enumerate());
    }
    ranked.sort_by_key(|(rank, _)| *rank);
    ranked.into_iter().map(|(_, candidate)| candidate).collect()
}

/// Chooses among one zone's spot candidates for its `to_launch` Machines, and says how many of them may have that type.
/// A type is full when it has a third of the zone's spot nodes, or of the pool's.
pub(super) fn least_crowded<'c, 'a>(
    demand: &Demand,
    candidates: &[&'c Candidate<'a>],
    to_launch: usize,
) -> Option<(&'c Candidate<'a>, usize)> {
    let zone = &candidates.first()?.0.zone;
    let count = |in_zone: bool, of_type: Option<&String>| -> usize {
        let counts = |(at, name): &(String, String)| (!in_zone || at == zone) && of_type.is_none_or(|it| it == name);
        demand.spot_counts.iter().filter(|(key, _)| counts(key)).map(|(_, count)| count).sum()
    };
    let most = [count(true, None) + to_launch, count(false, None) + demand.waiting.len()].map(|all| (all / 3).max(1));
    let counts = |(_, offering): &Candidate| [true, false].map(|in_zone| count(in_zone, Some(&offering.instance_type)));
    let room = |candidate: &Candidate| {
        let [in_zone, in_pool] = counts(candidate);
        most[0].saturating_sub(in_zone).min(most[1].saturating_sub(in_pool))
    };
    let cheapest_with_room = candidates.iter().map(|it| (*it, room(it))).find(|(_, room)| *room > 0);
    let emptiest = || Some((*candidates.iter().min_by_key(|it| counts(it))?, to_launch.div_ceil(candidates.len())));
    cheapest_with_room.or_else(emptiest)
}
