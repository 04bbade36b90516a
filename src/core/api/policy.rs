//! Pool policy: the `drover/...` annotations.

use std::time::Duration;

pub use super::pool_annotations::{Canary, DeletePolicy, InPlace, Policy, RepairCondition};
use super::{
    names::annotation::{self as name, PREFIX},
    node_spec::Template,
    object::{Meta, StringMap, digest},
    pool_annotations::{self, Syntax, Timeout, Trait, keys_with},
    problem::{Problems, annotation_field, nearest},
    time::{Time, minutes, parse_duration},
};

/// The annotations that drover itself writes on a MachineDeployment or a MachineSet.
const SET_BY_DROVER: [&str; 11] = [
    name::NAMES_USED,
    name::TEMPLATE_DIGEST,
    name::PINNED,
    name::SPARES,
    name::HALTED,
    name::ROLLOUT,
    name::CANARY_PASSED,
    name::URGENT,
    name::FILLED_CAPACITY,
    name::RESTORED_REPLICAS,
    name::RESTORING,
];

/// Every `drover/` annotation that a pool may have.
pub fn known() -> impl Iterator<Item = (&'static str, Syntax)> + Clone {
    pool_annotations::ALL.iter().map(|it| (it.key, it.syntax)).chain(SET_BY_DROVER.map(|key| (key, Syntax::Any)))
}

const DEFAULT_REPAIR_AFTER: Duration = minutes(15);

/// Until when do-not-disrupt protects a pod or a Node that started at `start`. The value is `"true"` or a duration,
/// and one that is mistyped protects for ever.
pub fn protected_until(meta: &Meta, start: Time) -> Option<Time> {
    let is_off = |text: &str| text.is_empty() || text.eq_ignore_ascii_case("false");
    let length = |text| (!is_off(text)).then(|| parse_duration(text).unwrap_or(Duration::MAX));
    name::DO_NOT_DISRUPT.iter().filter_map(|key| Some(start + length(meta.annotation(key)?)?)).max()
}

impl Policy {
    /// An invalid value is reported and gives the safest setting: no drain times out, and no node is replaced for its
    /// age or health.
    pub fn read(annotations: &StringMap, problems: &mut Problems) -> Self {
        let is_autoscaled =
            annotations.get(name::AUTOSCALER_MAX_SIZE).is_some_and(|size| !["", "0"].contains(&size.as_str()));
        let mut policy = Self { is_autoscaled, ..Self::default() };
        for (key, text) in annotations.iter().filter(|(key, text)| key.starts_with(PREFIX) && !text.is_empty()) {
            if let Err(why) = policy.set(key, text).unwrap_or_else(|| check_is_known(key)) {
                problems.add(annotation_field(key), why);
            }
        }
        if policy.maintenance_window.is_none()
            && annotations.get(name::MAINTENANCE_WINDOW).is_some_and(|w| !w.is_empty())
        {
            policy.max_age = None;
        }
        policy
    }

    pub fn drain_timeout_or(&self, default: Option<Duration>) -> Option<Duration> {
        self.drain_timeout.or(default)
    }

    pub fn repair_after(&self) -> Option<Duration> {
        self.repair_after.or(Some(DEFAULT_REPAIR_AFTER))
    }

    /// Whoever stopped an instance may want it back, so only an admin who has asked for repair gets it replaced.
    pub fn repairs_stopped_instances(&self) -> bool {
        matches!(self.repair_after, Timeout::After(_))
    }

    pub fn repairs_like(&self, other: &Self) -> bool {
        self.repair_after == other.repair_after
            && self.repair_conditions == other.repair_conditions
            && self.has_disposable_volumes == other.has_disposable_volumes
    }

    pub fn health_gate_or(&self, default: Option<Duration>) -> Option<Duration> {
        self.health_gate.or(default).filter(|gate| !gate.is_zero())
    }

    pub fn evacuates(&self, zone: &str) -> bool {
        self.evacuated_zones.iter().any(|evacuated| evacuated == zone)
    }

    pub fn is_startup_taint(&self, key: &str) -> bool {
        key.ends_with("/agent-not-ready") || self.startup_taints.iter().any(|named| named == key)
    }

    /// Whether the annotation fails to do its job on a single Machine.
    pub fn is_only_for_pools(key: &str) -> bool {
        known().any(|(known, _)| known == key) && keys_with(Trait::OnMachine).all(|own| own != key)
    }

    /// The annotations in a template that were meant for its pool.
    pub fn misplaced_in(template: &Template) -> Problems {
        let mut problems = Problems::default();
        for (place, annotations) in [("template", &template.annotations), ("template.spec", &template.spec.annotations)]
        {
            for key in annotations.keys().filter(|key| Self::is_only_for_pools(key)) {
                let fix = "does not apply to the pool here; move it to the pool's own metadata.annotations";
                problems.add(format!("spec.{place}.{}", annotation_field(key)), fix);
            }
        }
        problems
    }

    /// A hash of the annotations that the admin has written. An edit of them does not raise the generation.
    pub fn digest(annotations: &StringMap) -> String {
        let by_drover = [name::FILLED_CAPACITY, name::RESTORED_REPLICAS, name::RESTORING];
        let written =
            annotations.iter().filter(|(key, _)| key.starts_with(PREFIX) && !by_drover.contains(&key.as_str()));
        digest(&Vec::from_iter(written))
    }

    pub fn inherited_by_machines(annotations: &StringMap) -> StringMap {
        let keys = keys_with(Trait::Inherited).chain([name::AUTOSCALER_MAX_SIZE]);
        keys.filter_map(|key| Some((key.to_owned(), annotations.get(key)?.clone()))).collect()
    }

    pub fn for_machine(from_pool: &StringMap, own: &StringMap) -> Self {
        let mut annotations = from_pool.clone();
        annotations.extend(Self::inherited_by_machines(own));
        Self::read(&annotations, &mut Problems::default())
    }
}

fn check_is_known(key: &str) -> Result<(), String> {
    if SET_BY_DROVER.contains(&key) {
        return Ok(());
    }
    let known = known().filter_map(|(known, _)| known.strip_prefix(PREFIX));
    let advice = nearest(key.trim_start_matches(PREFIX), known)
        .map_or_else(|| "remove it".to_owned(), |known| format!("did you mean {PREFIX}{known}?"));
    Err(format!("unknown annotation; {advice}"))
}
