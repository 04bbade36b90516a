//! Which pools can leave a zone, and what stays behind. It asks nothing of EC2, which may be failing.

use serde_json::Value;

use crate::{
    api::{
        deployment::MachineDeployment,
        machine::Machine,
        machine_set::{MachineSet, PoolSpec},
        object::{Key, Kind, Meta, Object},
    },
    commands::json::{items, text},
    plan::{counted, snapshot::Snapshot},
};

#[derive(Default)]
pub struct Plan {
    pub edits: Vec<Edit>,
    /// The pools, Machines and volumes that cannot leave the zone.
    pub stranded: Vec<String>,
}

/// A new value for a pool's `drover/evacuate-zones`.
pub struct Edit {
    pub kind: Kind,
    pub key: Key,
    pub zones: Vec<String>,
    pub description: String,
}

/// A MachineDeployment, or a MachineSet that has none.
struct Pool<'a> {
    kind: Kind,
    meta: &'a Meta,
    spec: &'a PoolSpec,
    is_paused: bool,
    /// The zone of each Machine that has one.
    zones: Vec<&'a str>,
}

fn pools(snapshot: &Snapshot) -> Vec<Pool<'_>> {
    let zones_of = |set: &MachineSet| {
        let staying = snapshot.machines_owned_by(&set.meta.uid).filter(|it| !it.is_deleting_or_retired());
        staying.filter_map(|machine| machine.zone())
    };
    let deployments = snapshot.deployments.all().map(|it| Pool {
        kind: MachineDeployment::KIND,
        meta: &it.meta,
        spec: &it.spec,
        is_paused: it.paused,
        zones: snapshot.sets_of(it).flat_map(|set| zones_of(set)).collect(),
    });
    let lone_sets = snapshot.lone_sets().map(|it| Pool {
        kind: MachineSet::KIND,
        meta: &it.meta,
        spec: &it.spec,
        is_paused: false,
        zones: zones_of(it).collect(),
    });
    deployments.chain(lone_sets).filter(|pool| pool.meta.deleted.is_none()).collect()
}

impl Pool<'_> {
    fn name(&self) -> String {
        format!("{} {}", self.kind.name, self.meta.key)
    }

    /// A region that is a reference reads as empty, and may be any.
    fn may_be_in_region_of(&self, zone: &str) -> bool {
        zone.starts_with(&self.spec.template.spec.provider.instance.region)
    }

    /// Whether the spec may allow a zone that is none of these.
    fn may_have_zone_besides(&self, zones: &[String]) -> bool {
        let spec = &self.spec.template.spec.provider.instance;
        let has_more_subnets = spec.subnet_selector.is_some() || spec.subnets.len() > zones.len();
        match &spec.zone {
            Some(own) => !zones.contains(own),
            None if !spec.may_span_zones() => false,
            None => has_more_subnets || self.zones.iter().any(|used| !zones.iter().any(|zone| zone == used)),
        }
    }

    fn edit(&self, zones: Vec<String>, what: &str) -> Edit {
        Edit { kind: self.kind, key: self.meta.key.clone(), zones, description: format!("{}: {what}", self.name()) }
    }
}

pub fn has_pool_in_region(snapshot: &Snapshot, zone: &str) -> bool {
    pools(snapshot).iter().any(|pool| pool.may_be_in_region_of(zone))
}

pub fn evacuate(snapshot: &Snapshot, zone: &str) -> Plan {
    let mut plan = Plan::default();
    for pool in pools(snapshot).iter().filter(|it| it.may_be_in_region_of(zone) && !it.spec.policy.evacuates(zone)) {
        let count = pool.zones.iter().filter(|used| **used == zone).count();
        if count == 0 && !pool.spec.template.spec.provider.instance.may_span_zones() {
            continue;
        }
        let (nodes, mut zones) = (counted(count, "node"), pool.spec.policy.evacuated_zones.clone());
        zones.push(zone.to_owned());
        if !pool.may_have_zone_besides(&zones) {
            plan.stranded.push(format!("{} has no subnet in another zone, and keeps its {nodes}", pool.name()));
            continue;
        }
        let what = match count {
            0 => format!("launch nothing into {zone}"),
            _ if pool.is_paused => {
                format!("replace {nodes}; the pool is paused, so working nodes stay until it is resumed")
            }
            _ => format!("replace {nodes}"),
        };
        plan.edits.push(pool.edit(zones, &what));
    }
    let lone = snapshot.machines.all().filter(|it| it.set_key().is_none() && it.zone() == Some(zone));
    plan.stranded.extend(lone.map(|it| format!("{} {} has no pool to replace it", Machine::KIND.name, it.meta.key)));
    plan
}

pub fn restore(snapshot: &Snapshot, zone: &str) -> Plan {
    let edit = |pool: &Pool| {
        let others = pool.spec.policy.evacuated_zones.iter().filter(|other| *other != zone);
        pool.edit(others.cloned().collect(), &format!("launch into {zone} again"))
    };
    let edits = pools(snapshot).iter().filter(|pool| pool.spec.policy.evacuates(zone)).map(edit).collect();
    Plan { edits, stranded: Vec::new() }
}

/// Describes the bound PersistentVolumes that only nodes in this zone can use.
pub fn volumes_in(volumes: &[Value], zone: &str) -> Vec<String> {
    let needs_zone = |term: &Value| {
        let is_only_this_zone = |it: &Value| it["operator"] == "In" && items(&it["values"]) == [zone];
        items(&term["matchExpressions"]).iter().any(is_only_this_zone)
    };
    let is_stranded = |volume: &&Value| {
        let terms = items(&volume["spec"]["nodeAffinity"]["required"]["nodeSelectorTerms"]);
        volume["status"]["phase"] == "Bound" && !terms.is_empty() && terms.iter().all(needs_zone)
    };
    let describe = |volume: &Value| {
        let (name, claim) = (text(&volume["metadata"]["name"]), &volume["spec"]["claimRef"]);
        let claim = Key::new(text(&claim["namespace"]), text(&claim["name"]));
        format!(
            "volume {name} cannot leave the zone, so the pods that use claim {claim} wait until the zone has a node \
             again"
        )
    };
    volumes.iter().filter(is_stranded).map(describe).collect()
}
