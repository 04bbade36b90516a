//! Pool policy: the `drover/...` annotations.

use std::time::Duration;

use serde_json::json;
use sha2::{Digest, Sha256};

use super::{
    fields::choose,
    instance_spec::zone_name,
    labels,
    names::annotation::{self as name, PREFIX},
    node_spec::Template,
    object::{Meta, StringMap},
    problem::{Problems, annotation_field, nearest, quoted},
    time::{minutes, parse_duration},
    window::Window,
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DeletePolicy {
    #[default]
    Random,
    Newest,
    Oldest,
}

impl DeletePolicy {
    pub fn parse(text: &str) -> Result<Self, String> {
        choose(text, &[("Random", Self::Random), ("Newest", Self::Newest), ("Oldest", Self::Oldest)])
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Timeout {
    #[default]
    Unset,
    Never,
    After(Duration),
}

impl Timeout {
    fn or(self, default: Option<Duration>) -> Option<Duration> {
        match self {
            Self::Unset => default,
            Self::Never => None,
            Self::After(timeout) => Some(timeout),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Canary {
    For(Duration),
    Manual,
}

/// A Node condition, and the status with which it means that the node is unhealthy.
#[derive(Clone, Debug, PartialEq)]
pub struct RepairCondition {
    pub kind: String,
    pub holds: bool,
}

impl RepairCondition {
    fn parse(text: &str) -> Option<Self> {
        let (kind, status) = text.split_once('=').unwrap_or((text, "True"));
        let holds = choose(status, &[("True", true), ("False", false)]).ok()?;
        // Repair always acts on `Ready`, and naming it alone would replace every healthy node.
        let is_valid = labels::is_label(kind, "") && !kind.eq_ignore_ascii_case("Ready");
        is_valid.then(|| Self { kind: kind.to_owned(), holds })
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Policy {
    pub delete_policy: Option<DeletePolicy>,
    drain_timeout: Timeout,
    pub is_protected: bool,
    pub in_place: bool,
    /// Whether edits of the Node's labels, annotations and taints are undone.
    pub reconcile_node_metadata: bool,
    repair_after: Timeout,
    pub repair_conditions: Vec<RepairCondition>,
    pub max_age: Option<Duration>,
    pub maintenance_window: Option<Window>,
    /// `None` leaves it to `--health-gate`, and zero turns the gate off.
    health_gate: Option<Duration>,
    pub canary: Option<Canary>,
    pub rollout_window: Option<Window>,
    pub roll_after: Vec<String>,
    pub surge_workloads: bool,
    startup_taints: Vec<String>,
    pub termination_delay: Option<Duration>,
    pub evacuated_zones: Vec<String>,
    pub return_to_spot: Option<Duration>,
    pub allow_newer_kubelet: bool,
    /// Whether cluster-autoscaler manages the pool.
    pub is_autoscaled: bool,
}

/// The annotations that a Machine inherits from its pool.
const FOR_MACHINES: [&str; 9] = [
    name::PROTECT,
    name::AUTOSCALER_MAX_SIZE,
    name::DRAIN_TIMEOUT,
    name::NODE_METADATA,
    name::ALLOW_NEWER_KUBELET,
    name::HEALTH_GATE,
    name::SURGE_WORKLOADS,
    name::STARTUP_TAINTS,
    name::TERMINATION_DELAY,
];

/// Every `drover/` annotation that a pool may have.
pub const KNOWN: &[&str] = &[
    name::DELETE_POLICY,
    name::DRAIN_TIMEOUT,
    name::PROTECT,
    name::IN_PLACE,
    name::NODE_METADATA,
    name::REPAIR_AFTER,
    name::REPAIR_CONDITIONS,
    name::MAX_AGE,
    name::MAINTENANCE_WINDOW,
    name::HEALTH_GATE,
    name::CANARY,
    name::ROLLOUT_WINDOW,
    name::ROLL_AFTER,
    name::SURGE_WORKLOADS,
    name::STARTUP_TAINTS,
    name::TERMINATION_DELAY,
    name::EVACUATE_ZONES,
    name::RETURN_TO_SPOT,
    name::ALLOW_NEWER_KUBELET,
    name::NAMES_USED,
    name::TEMPLATE_DIGEST,
    name::PINNED,
    name::HALTED,
    name::CANARY_PASSED,
    name::FILLED_CAPACITY,
    name::RESTORED_REPLICAS,
    name::RESTORING,
];

const DEFAULT_REPAIR_AFTER: Duration = minutes(15);

/// The health gate while its annotation cannot be read. A mistyped value must not let a drain pass unchecked.
const SAFE_HEALTH_GATE: Duration = minutes(10);

pub fn must_not_be_disrupted(meta: &Meta) -> bool {
    name::DO_NOT_DISRUPT.iter().any(|key| meta.annotation(key) == Some("true"))
}

impl Policy {
    /// An invalid value is reported and gives the safest setting: no drain times out, and no node is replaced for its
    /// age or health.
    pub fn read(annotations: &StringMap, problems: &mut Problems) -> Self {
        let is_autoscaled =
            annotations.get(name::AUTOSCALER_MAX_SIZE).is_some_and(|size| !["", "0"].contains(&size.as_str()));
        let mut policy = Self { is_autoscaled, ..Self::default() };
        for (key, text) in annotations.iter().filter(|(key, text)| key.starts_with(PREFIX) && !text.is_empty()) {
            if let Err(why) = policy.set(key, text) {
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

    fn set(&mut self, key: &str, text: &str) -> Result<(), String> {
        let explain = |why: String| format!("{} {why}", quoted(text));
        // Only `true` and `false` are accepted, because the admission policy for `drover/protect` compares text.
        let flag = || text.parse::<bool>().map_err(|_| explain("is not a boolean; use \"true\" or \"false\"".into()));
        let period = || match text {
            "never" => Ok(None),
            _ => parse_duration(text).map(|period| Some(period).filter(|period| !period.is_zero())).map_err(explain),
        };
        let list = |is_valid: fn(&str) -> bool, what: &str| {
            let items: Vec<_> = text.split(',').map(|item| item.trim().to_owned()).collect();
            let is_list = items.iter().all(|item| is_valid(item));
            is_list.then_some(items).ok_or_else(|| explain(format!("is not a list of {what}; separate them by commas")))
        };
        match key {
            name::HEALTH_GATE => {
                self.health_gate = Some(SAFE_HEALTH_GATE);
                self.health_gate = Some(period()?.unwrap_or_default());
            }
            name::CANARY if text == "manual" => self.canary = Some(Canary::Manual),
            name::CANARY => self.canary = period().map_err(|why| format!("{why}, or manual"))?.map(Canary::For),
            name::ROLLOUT_WINDOW => self.rollout_window = Some(text.parse().map_err(explain)?),
            name::ROLL_AFTER => self.roll_after = list(is_object_name, "MachineDeployment names")?,
            name::SURGE_WORKLOADS => self.surge_workloads = flag()?,
            name::STARTUP_TAINTS => self.startup_taints = list(|key| labels::is_label(key, ""), "taint keys")?,
            name::TERMINATION_DELAY => self.termination_delay = Some(parse_duration(text).map_err(explain)?),
            name::DELETE_POLICY => self.delete_policy = Some(DeletePolicy::parse(text).map_err(explain)?),
            name::DRAIN_TIMEOUT => {
                // This value stays if the next line fails, so a mistyped timeout never cuts a drain short.
                self.drain_timeout = Timeout::Never;
                self.drain_timeout = period()?.map_or(Timeout::Never, Timeout::After);
            }
            name::PROTECT => self.is_protected = flag()?,
            name::IN_PLACE => self.in_place = flag()?,
            name::NODE_METADATA => {
                let modes = [("EnsureExists", false), ("Reconcile", true)];
                self.reconcile_node_metadata = choose(text, &modes).map_err(explain)?;
            }
            name::EVACUATE_ZONES => self.evacuated_zones = list(|zone| zone_name(zone).is_ok(), "zone names")?,
            name::RETURN_TO_SPOT => self.return_to_spot = period()?,
            name::REPAIR_AFTER => {
                self.repair_after = Timeout::Never;
                self.repair_after = period()?.map_or(Timeout::Never, Timeout::After);
            }
            name::REPAIR_CONDITIONS => {
                let what = "Node conditions other than Ready, such as KernelDeadlock or StorageReady=False";
                let items = list(|item| RepairCondition::parse(item).is_some(), what)?;
                self.repair_conditions = items.iter().filter_map(|item| RepairCondition::parse(item)).collect();
            }
            name::MAX_AGE => self.max_age = period()?,
            name::MAINTENANCE_WINDOW => self.maintenance_window = Some(text.parse().map_err(explain)?),
            name::ALLOW_NEWER_KUBELET => self.allow_newer_kubelet = flag()?,
            _ if KNOWN.contains(&key) => {}
            _ => {
                let known = KNOWN.iter().filter_map(|known| known.strip_prefix(PREFIX));
                let advice = nearest(key.trim_start_matches(PREFIX), known)
                    .map_or_else(|| "remove it".to_owned(), |known| format!("did you mean {PREFIX}{known}?"));
                return Err(format!("unknown annotation; {advice}"));
            }
        }
        Ok(())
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
        self.repair_after == other.repair_after && self.repair_conditions == other.repair_conditions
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
        KNOWN.contains(&key) && (!FOR_MACHINES.contains(&key) || [name::PROTECT, name::HEALTH_GATE].contains(&key))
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
        let [a, b, c, d, e, f, g, h, ..]: [u8; 32] = Sha256::digest(json!(Vec::from_iter(written)).to_string()).into();
        format!("{:016x}", u64::from_be_bytes([a, b, c, d, e, f, g, h]))
    }

    pub fn inherited_by_machines(annotations: &StringMap) -> StringMap {
        FOR_MACHINES.iter().filter_map(|key| Some(((*key).to_owned(), annotations.get(*key)?.clone()))).collect()
    }

    pub fn for_machine(from_pool: &StringMap, own: &StringMap) -> Self {
        let mut annotations = from_pool.clone();
        annotations.extend(Self::inherited_by_machines(own));
        Self::read(&annotations, &mut Problems::default())
    }
}

fn is_object_name(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || "-.".contains(c))
}
