//! The nodes that a pool would launch if EC2 refused nothing.

use std::{collections::BTreeMap, sync::Arc};

use super::{Avoided, Demand, Market, SpotCounts, next_batch};
use crate::{
    api::{machine::Machine, node_spec::NodeSpec, status::LaunchRequirement, time::Time},
    plan::{cost::PricedNode, launch_config::Subnet, reservation::ReservationKind},
};

/// Cuts `nodes` to `size`, or adds those that the spec would launch.
pub fn resized(
    mut nodes: Vec<PricedNode>,
    size: usize,
    spec: &Arc<NodeSpec>,
    (subnets, market): (&[Subnet], &Market),
    now: Time,
) -> Result<Vec<PricedNode>, String> {
    nodes.sort_by_key(|node| node.is_spot);
    let (instance, on_demand) = (&spec.provider.instance, nodes.iter().filter(|node| !node.is_spot).count());
    let base = instance.mix.on_demand_among(size);
    if instance.mix.percent > 0 && on_demand > base {
        nodes.drain(..(on_demand - base).min(nodes.len().saturating_sub(size)));
    }
    nodes.truncate(size);
    let (meta, status) = Default::default();
    let machine =
        Machine { meta, spec: Arc::clone(spec), instance_name: None, provider_id: None, status, earlier_status: None };
    let (machine, for_base) = (Arc::new(machine), LaunchRequirement::default());
    while nodes.len() < size {
        let (mut placed, mut spot_counts) = (BTreeMap::new(), SpotCounts::new());
        for node in &nodes {
            *placed.entry(node.zone.clone()).or_default() += 1;
            *spot_counts.entry((node.zone.clone(), node.instance_type.clone())).or_default() +=
                usize::from(node.is_spot);
        }
        let shortfall = base.saturating_sub(nodes.iter().filter(|node| !node.is_spot).count());
        let requirement = (shortfall > 0).then_some(&for_base);
        let count = (size - nodes.len()).min(if shortfall > 0 { shortfall } else { size });
        let (waiting, spot_counts) = (&vec![Arc::clone(&machine); count], &spot_counts);
        let demand = Demand {
            spec: instance,
            subnets,
            market,
            waiting,
            requirement,
            placed: &placed,
            spot_counts,
            final_size: size,
        };
        let batch = next_batch(&demand, &Avoided::default(), usize::MAX, now).map_err(|it| it.cause.message)?;
        let batch = batch.ok_or("the pool has no subnet")?;
        let is_block = market.reservation.as_ref().is_some_and(|it| it.kind == ReservationKind::CapacityBlock);
        let node = PricedNode {
            spec: Arc::clone(spec),
            has_public_address: batch.subnet.public_ip(instance) == Some(true),
            instance_type: batch.offering.instance_type,
            zone: batch.subnet.zone,
            is_spot: batch.offering.spot,
            is_spare: false,
            is_in_capacity_block: batch.offering.reserved && is_block,
        };
        nodes.extend(std::iter::repeat_n(node, batch.machines.len()));
    }
    Ok(nodes)
}
