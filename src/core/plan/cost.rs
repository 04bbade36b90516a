//! What nodes cost at AWS's list prices.

use std::{collections::BTreeSet, sync::Arc};

use super::{
    prices::{Hourly, Item, Prices, Terms},
    spares::Spares,
};
use crate::api::{
    instance_spec::Tenancy,
    machine::Machine,
    machine_set::MachineSet,
    node_spec::NodeSpec,
    volume::{Disk, Ebs},
};

/// What a gp3 volume includes.
const GP3_IOPS: i32 = 3000;
const GP3_THROUGHPUT: i32 = 125;
/// The IOPS at which each of io2's tiers begins and ends.
const IO2_TIERS: [(i32, i32); 3] = [(0, 32_000), (32_000, 64_000), (64_000, i32::MAX)];

/// An instance that runs, or would.
#[derive(Clone, Debug)]
pub struct PricedNode {
    pub spec: Arc<NodeSpec>,
    pub instance_type: String,
    pub zone: String,
    pub is_spot: bool,
    pub is_in_capacity_block: bool,
    pub has_public_address: bool,
    /// A spare is stopped, so only its volumes cost anything.
    pub is_spare: bool,
}

/// How many units of each item, or why that is unknown.
type Amounts = Result<Vec<(Item, i32)>, String>;

impl PricedNode {
    /// `None` if the Machine has no instance, or no longer has.
    pub fn of(machine: &Machine) -> Option<Self> {
        let instance = machine.status.instance.as_ref().filter(|_| !machine.has_failed())?;
        Some(Self {
            spec: Arc::clone(&machine.spec),
            instance_type: instance.instance_type.clone(),
            zone: instance.zone.clone(),
            is_spot: instance.spot,
            is_in_capacity_block: instance.capacity_block.is_some(),
            has_public_address: machine.status.addresses.iter().any(|address| address.kind == "ExternalIP"),
            is_spare: false,
        })
    }

    pub fn spares_of(set: &MachineSet) -> impl Iterator<Item = Self> {
        Spares::of(&set.meta).instances.into_iter().map(|spare| Self {
            spec: Arc::clone(&set.spec.template.spec),
            instance_type: spare.instance_type,
            zone: spare.zone,
            is_spot: false,
            is_in_capacity_block: false,
            has_public_address: false,
            is_spare: true,
        })
    }

    fn instance(&self, is_spot: bool) -> Amounts {
        let provider = &self.spec.provider;
        match provider.instance.placement.tenancy {
            _ if self.is_spare => Ok(Vec::new()),
            Some(Tenancy::Host) => Err("a Dedicated Host is billed as a whole".to_owned()),
            _ if self.is_in_capacity_block => Err("a Capacity Block is paid for in advance".to_owned()),
            _ => Ok(vec![(Terms::of(provider).instance(&self.instance_type, is_spot.then_some(&self.zone)), 1)]),
        }
    }

    fn volumes(&self) -> Amounts {
        if self.spec.has_referenced_disks() {
            return Err("a disk's size or type comes from a Secret or a ConfigMap".to_owned());
        }
        let spec = &self.spec.provider.instance;
        let extra =
            spec.extra_volumes.iter().filter_map(|it| if let Disk::Ebs(ebs) = &it.disk { Some(ebs) } else { None });
        Ok(extra.chain([&spec.root_volume]).flat_map(amounts_of_volume).filter(|(_, units)| *units > 0).collect())
    }

    fn address(&self) -> Amounts {
        Ok(Vec::from_iter(self.has_public_address.then_some((Item::PublicAddress, 1))))
    }
}

fn amounts_of_volume(ebs: &Ebs) -> Vec<(Item, i32)> {
    let (kind, iops) = (|| ebs.kind.clone(), ebs.iops.unwrap_or(0));
    let mut amounts = match ebs.kind.as_str() {
        "gp3" => vec![
            (Item::Iops(kind(), 1), iops - GP3_IOPS),
            (Item::Throughput(kind()), ebs.throughput.unwrap_or(0) - GP3_THROUGHPUT),
        ],
        "io1" => vec![(Item::Iops(kind(), 1), iops)],
        "io2" => {
            (1..).zip(IO2_TIERS).map(|(tier, (from, to))| (Item::Iops(kind(), tier), iops.min(to) - from)).collect()
        }
        _ => Vec::new(),
    };
    amounts.push((Item::Storage(kind()), ebs.gib));
    amounts
}

/// The prices that [`Cost::of`] needs.
pub fn items(nodes: &[PricedNode]) -> BTreeSet<Item> {
    let amounts = nodes.iter().flat_map(|it| [it.instance(it.is_spot), it.instance(false), it.volumes(), it.address()]);
    amounts.flatten().flatten().map(|(item, _)| item).collect()
}

#[derive(Clone, Debug)]
pub struct Cost {
    pub instances: Hourly,
    pub volumes: Hourly,
    pub addresses: Hourly,
    /// How much more the spot instances would cost on demand.
    pub spot_savings: Hourly,
}

impl Cost {
    pub fn of(nodes: &[PricedNode], prices: &Prices) -> Self {
        let price =
            |amounts: Amounts| sum(amounts?.iter().map(|(item, units)| Ok(prices.of(item)? * f64::from(*units))));
        let saving = |node: &PricedNode| Ok(price(node.instance(false))? - price(node.instance(true))?);
        Self {
            instances: sum(nodes.iter().map(|node| price(node.instance(node.is_spot)))),
            volumes: sum(nodes.iter().map(|node| price(node.volumes()))),
            addresses: sum(nodes.iter().map(|node| price(node.address()))),
            spot_savings: sum(nodes.iter().filter(|node| node.is_spot).map(saving)),
        }
    }

    pub fn unknown(why: &str) -> Self {
        let [instances, volumes, addresses, spot_savings] = [(); 4].map(|()| Err(why.to_owned()));
        Self { instances, volumes, addresses, spot_savings }
    }

    pub fn total(&self) -> Hourly {
        sum([&self.instances, &self.volumes, &self.addresses].into_iter().cloned())
    }
}

/// It is unknown if any part is.
pub fn sum(mut parts: impl Iterator<Item = Hourly>) -> Hourly {
    parts.try_fold(0.0, |total, part| Ok(total + part?))
}
