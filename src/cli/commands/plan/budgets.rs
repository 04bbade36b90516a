//! The disruption budgets that would refuse an eviction, as they stand now.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::core::{Selector, SelectorExt};
use serde::Serialize;

use crate::{
    api::{node::Readiness, object::Key, time::Time},
    kube::pods::PlacedPod,
    plan::pods::{Treatment, treatment},
};

#[derive(Debug, PartialEq, Serialize)]
pub struct BlockingBudget {
    pub budget: String,
    pub message: String,
    pub pods: Vec<String>,
}

pub fn blockers(
    budgets: &[PodDisruptionBudget],
    pods: &[PlacedPod],
    drained: &[String],
    now: Time,
) -> Vec<BlockingBudget> {
    let drained: BTreeSet<_> = drained.iter().collect();
    let evicted = pods.iter().filter(|it| {
        drained.contains(&it.pod.node) && treatment(&it.pod, &Readiness::Ready, now, now) == Treatment::Evict
    });
    let mut blocked: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for placed in evicted {
        let covering: Vec<_> = budgets.iter().filter(|budget| covers(budget, placed)).collect();
        for budget in &covering {
            let refusal = match covering.len() {
                1 => refusal(budget, placed),
                _ => {
                    Some("overlaps another budget, and Kubernetes evicts no pod that has two; narrow a selector".into())
                }
            };
            if let Some(message) = refusal {
                let key = Key::new(&placed.pod.key.namespace, budget.metadata.name.clone().unwrap_or_default());
                blocked.entry((key, message)).or_default().push(placed.pod.key.to_string());
            }
        }
    }
    blocked
        .into_iter()
        .map(|((budget, message), pods)| BlockingBudget { budget: budget.to_string(), message, pods })
        .collect()
}

fn covers(budget: &PodDisruptionBudget, placed: &PlacedPod) -> bool {
    let selector = budget.spec.as_ref().and_then(|spec| Selector::try_from(spec.selector.clone()?).ok());
    budget.metadata.namespace.as_ref() == Some(&placed.pod.key.namespace)
        && selector.is_some_and(|selector| selector.matches(&placed.labels))
}

fn refusal(budget: &PodDisruptionBudget, placed: &PlacedPod) -> Option<String> {
    let status = serde_json::to_value(&budget.status).unwrap_or_default();
    let [allowed, healthy, needed] =
        ["disruptionsAllowed", "currentHealthy", "desiredHealthy"].map(|field| status[field].as_i64().unwrap_or(0));
    let policy = budget.spec.as_ref().and_then(|spec| spec.unhealthy_pod_eviction_policy.as_deref());
    let is_free_to_go =
        placed.pod.ready_since.is_none() && (policy == Some("AlwaysAllow") || (needed > 0 && healthy >= needed));
    (allowed <= 0 && !is_free_to_go).then(|| {
        format!("allows no disruption ({healthy} healthy, {needed} needed); add a replica or relax the budget")
    })
}
