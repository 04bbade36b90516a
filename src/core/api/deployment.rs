//! The MachineDeployment kind.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde_json::{Value, json};

use super::{
    machine_set::PoolSpec,
    names,
    object::{Kind, Meta, Object, Wire, typed},
    policy::Policy,
    problem::{Problems, annotation_field},
    schema::{DeploymentSpec, SetSpec, Strategy},
    status::DeploymentStatus,
    time::seconds,
};

#[derive(Clone, Debug, PartialEq)]
pub struct MachineDeployment {
    pub meta: Meta,
    pub spec: PoolSpec,
    pub max_surge: Amount,
    pub max_unavailable: Amount,
    pub paused: bool,
    pub history_limit: usize,
    pub progress_deadline: Duration,
    pub status: DeploymentStatus,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Amount {
    Count(usize),
    Percent(usize),
}

/// `maxSurge` and `maxUnavailable` as numbers of Machines.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bounds {
    pub surge: usize,
    pub unavailable: usize,
}

impl MachineDeployment {
    /// Whether the status is about the present spec and annotations.
    pub fn is_observed(&self) -> bool {
        let is_current = |digest: &String| *digest == Policy::digest(&self.meta.annotations);
        self.status.observed_generation >= self.meta.generation
            && self.status.observed_policy.as_ref().is_none_or(is_current)
    }

    pub fn bounds(&self, replicas: usize) -> Bounds {
        let surge = match self.max_surge {
            Amount::Count(count) => count,
            Amount::Percent(percent) => (replicas * percent).div_ceil(100),
        };
        let unavailable = match self.max_unavailable {
            Amount::Count(count) => count,
            Amount::Percent(percent) => replicas * percent / 100,
        };
        // A percentage can round both to zero, and then no node could be replaced.
        Bounds { surge, unavailable: unavailable.max(usize::from(surge == 0)).min(replicas) }
    }
}

impl Object for MachineDeployment {
    const KIND: Kind =
        Kind { api_version: names::API_VERSION, name: "MachineDeployment", plural: "machinedeployments" };
    const HAS_STATUS_SUBRESOURCE: bool = true;
    type Spec = Value;
    type Status = Value;

    fn decode(mut wire: Wire<Value, Value>) -> Self {
        let meta = wire.take_meta();
        let mut problems = Problems::default();
        let stored: DeploymentSpec = typed(&wire.spec).map_err(|problem| problems.0.push(problem)).unwrap_or_default();
        let shared = SetSpec {
            replicas: stored.replicas,
            selector: stored.selector,
            template: stored.template,
            min_ready_seconds: stored.min_ready_seconds,
            ..SetSpec::default()
        };
        let mut spec = PoolSpec::read(&meta, shared, problems.below("spec"));
        let (max_surge, max_unavailable) = read_strategy(stored.strategy.unwrap_or_default(), &mut spec.problems);
        let need_surge = [
            (names::annotation::CANARY, spec.policy.canary.is_some()),
            (names::annotation::RETURN_TO_SPOT, spec.policy.return_to_spot.is_some()),
        ];
        let has_no_surge = [Amount::Count(0), Amount::Percent(0)].contains(&max_surge);
        for (annotation, _) in need_surge.into_iter().filter(|(_, is_set)| *is_set && has_no_surge) {
            let why = "needs a new node beside the old one; set spec.strategy.rollingUpdate.maxSurge above 0";
            spec.problems.add(annotation_field(annotation), why);
        }
        if spec.policy.roll_after.iter().any(|name| name == meta.name()) {
            spec.problems
                .add(annotation_field(names::annotation::ROLL_AFTER), "names this pool itself; remove that name");
        }
        let deadline = stored.progress_deadline_seconds.and_then(|count| count.try_into().ok()).filter(|n| *n > 0);
        Self {
            meta,
            spec,
            max_surge,
            max_unavailable,
            paused: stored.paused.unwrap_or(false),
            history_limit: stored.revision_history_limit.and_then(|limit| limit.try_into().ok()).unwrap_or(1),
            progress_deadline: seconds(deadline.unwrap_or(600)),
            status: typed(&wire.status).unwrap_or_default(),
        }
    }

    fn meta(&self) -> &Meta {
        &self.meta
    }

    /// `replicas` is the only field of the spec that drover writes. The rest belongs to the admin.
    fn body(&self) -> Value {
        json!({ "spec": { "replicas": self.spec.replicas }, "status": self.status })
    }
}

fn read_strategy(strategy: Strategy, problems: &mut Problems) -> (Amount, Amount) {
    if !["", "RollingUpdate"].contains(&strategy.kind.as_str()) {
        problems.add("spec.strategy.type", "must be RollingUpdate");
    }
    let mut read = |name: &str, value: Option<IntOrString>, default: usize| {
        let amount = match value {
            None => Some(Amount::Count(default)),
            Some(IntOrString::Int(count)) => count.try_into().ok().map(Amount::Count),
            Some(IntOrString::String(text)) => {
                text.strip_suffix('%').and_then(|n| n.parse::<u16>().ok()).map(|n| Amount::Percent(n.into()))
            }
        };
        amount.unwrap_or_else(|| {
            let field = format!("spec.strategy.rollingUpdate.{name}");
            problems.add(field, "must be a number that is not negative, or a percentage such as \"25%\"");
            Amount::Count(default)
        })
    };
    let given = strategy.rolling_update.unwrap_or_default();
    (read("maxSurge", given.max_surge, 1), read("maxUnavailable", given.max_unavailable, 0))
}
