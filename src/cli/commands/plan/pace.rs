//! What makes a rollout wait, and what its drains would interrupt.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use crate::{
    api::{
        deployment::MachineDeployment,
        names::annotation,
        policy::Canary,
        time::{Time, format_duration},
    },
    plan::{Context, listed, pods::Pod},
};

/// The pool's settings that pace a rollout, in the order in which they take effect.
pub fn describe(pool: &MachineDeployment, is_in_place: bool, context: &Context) -> Vec<String> {
    let (policy, now) = (&pool.spec.policy, context.now);
    let order = (!policy.roll_after.is_empty())
        .then(|| format!("The rollout starts after the rollouts of {}.", policy.roll_after.join(", ")));
    let window = policy.rollout_window.as_ref().map(|window| {
        let state =
            window.closed_until(now).map_or_else(|| "is open now".to_owned(), |time| format!("opens at {time}"));
        let text = pool.meta.annotation(annotation::ROLLOUT_WINDOW).unwrap_or_default();
        format!("The rollout's steps start only in the window {text}, which {state}.")
    });
    let canary = policy.canary.map(|canary| match canary {
        Canary::For(length) => {
            format!("One node goes first, and its workloads are watched for {}.", format_duration(length))
        }
        Canary::Manual => "One node goes first, and the rest wait for `drover rollout resume`.".to_owned(),
    });
    let gate = match policy.health_gate_or(context.health_gate).map(format_duration) {
        None if canary.is_some() => {
            "The health gate watches only the canary, and is off for the other nodes.".to_owned()
        }
        Some(gate) if is_in_place => {
            format!(
                "The rollout halts and gives the updated nodes their former template if pods fail there for {gate}."
            )
        }
        Some(gate) => {
            format!("The rollout halts and moves pods back to the old nodes if they fail on the new ones for {gate}.")
        }
        None => {
            "The health gate is off, so nodes that cannot run the workloads would replace all the old ones.".to_owned()
        }
    };
    [order, window, canary, Some(gate)].into_iter().flatten().collect()
}

/// Whether `drover/surge-workloads` moves the named pod by a restart, which no budget refuses.
pub fn is_restarted(running: &[Arc<Pod>], name: &str) -> bool {
    let pod = running.iter().find(|pod| pod.key.to_string() == name).filter(|pod| pod.is_owned_by(&["ReplicaSet"]));
    pod.is_some_and(|pod| running.iter().filter(|other| other.owner == pod.owner).count() == 1)
}

/// Warnings about the pods on the `drained` Nodes. `running` has the running pods of the whole cluster.
pub fn disruptions(running: &[Arc<Pod>], drained: &[String], surges_workloads: bool, now: Time) -> Vec<String> {
    let mut ready_by_owner = BTreeMap::new();
    for pod in running.iter().filter(|pod| pod.is_serving()) {
        *ready_by_owner.entry(&pod.owner).or_insert(0) += 1;
    }
    let drained: BTreeSet<_> = drained.iter().collect();
    let evicted =
        running.iter().filter(|pod| drained.contains(&pod.node) && !pod.belongs_to_node && pod.deleted.is_none());
    let is_single = |pod: &Pod| {
        let is_surged = surges_workloads && pod.is_owned_by(&["ReplicaSet"]);
        pod.is_serving() && pod.is_followed && !is_surged && ready_by_owner.get(&pod.owner) == Some(&1)
    };
    let warning = |what: &str, applies: &dyn Fn(&Pod) -> bool| {
        let pods = listed(evicted.clone().filter(|pod| applies(pod)).map(|pod| pod.key.to_string()));
        (!pods.is_empty()).then(|| format!("{what}: {pods}"))
    };
    let warnings = [
        warning("these pods are their workloads' only replicas, which are down while they move", &is_single),
        warning("these pods of running Jobs would start again", &|pod| pod.is_owned_by(&["Job"])),
        warning("these pods have no controller, and would not come back", &|pod| pod.owner.is_none()),
        warning("these pods would lose the data in their emptyDir or hostPath volumes", &|pod| pod.has_local_data),
        warning("these pods are annotated do-not-disrupt, and keep their nodes from being drained", &|pod| {
            pod.is_protected(now)
        }),
    ];
    warnings.into_iter().flatten().collect()
}
