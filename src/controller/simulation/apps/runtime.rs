//! What a pod's container does on its node, and how the kubelet reports that.

use serde_json::{Value, json};

use super::{App, Apps, Pod};
use crate::{
    api::time::{Time, seconds},
    process::now,
    simulation::{
        api_server::Resource,
        clusters::generator::{Failing, Fault, Kind, NAMESPACE, Sickness},
        object::KubeObject,
        world::World,
    },
};

const BACK_OFF_SECONDS: u64 = 10;
/// A container that crashes at once runs for this long.
const SHORT_RUN_SECONDS: u64 = 2;

/// `runs` counts the container's earlier runs, each of which ended in a crash.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    Created,
    Unschedulable,
    /// Another node has its volume.
    Attaching,
    Pulling {
        until: Time,
    },
    Running {
        runs: u64,
        since: Time,
    },
    Ready {
        runs: u64,
        since: Time,
    },
    BackingOff {
        runs: u64,
        until: Time,
    },
}

impl Apps {
    /// How the template makes the pod fail on the node that it is on.
    pub fn failing_by_template(&self, index: usize, pod: &Pod) -> Option<Failing> {
        let Some(Fault::Pods(failing, only)) = self.fault else { return None };
        let is_affected = only.map_or(self.all[index].spec.kind != Kind::DaemonSet, |only| only == index);
        // No rule could tell two rates of crashes apart that are as close as these.
        let is_alike =
            matches!(failing, Failing::NowAndThen(_)) && self.all[index].spec.sickness == Some(Sickness::NowAndThen);
        let is_spared = self.spares_first_image && self.all[index].revisions[pod.revision].image == 0;
        (is_affected && !is_alike && !is_spared && self.hosts.get(pod.node()?)?.is_unfit).then_some(failing)
    }
}

impl App {
    /// How the pod would fail on any node.
    pub fn failing_by_itself(&self, pod: &Pod) -> Option<Failing> {
        let is_broken = self.revisions[pod.revision].is_broken
            || self.broken_since.is_some_and(|since| pod.started.is_none_or(|started| started >= since));
        match self.spec.sickness {
            _ if is_broken || pod.is_sick => Some(Failing::AtOnce),
            Some(Sickness::EveryPod) => Some(Failing::NeverReady),
            Some(Sickness::NowAndThen) => Some(Failing::NowAndThen(45)),
            _ => None,
        }
    }
}

/// How long this run of the container is Ready before it crashes. Zero stands for a crash before it is Ready.
fn lifetime(failing: Failing, runs: u64) -> Option<u64> {
    match failing {
        Failing::NeverReady => None,
        Failing::Later(length) if runs == 0 => Some(length),
        Failing::AtOnce | Failing::Later(_) => Some(0),
        Failing::NowAndThen(length) => Some(length),
    }
}

impl World {
    pub(super) fn run_containers(&mut self, app_index: usize, index: usize) {
        let (before, after) = (self.apps.all[app_index].pods[index].stage, self.next_stage(app_index, index));
        let pod = &mut self.apps.all[app_index].pods[index];
        if before == after {
            return;
        }
        pod.stage = after;
        pod.started = pod.started.or(matches!(after, Stage::Running { .. }).then(now));
        let (key, bound) = (pod.key(), pod.place.as_ref().map(|(_, time)| *time));
        let stored = self.api.get(Resource::Pod, &key).unwrap().clone();
        let status = report(&stored, after, bound);
        self.api.patch(Resource::Pod, &key, "status", &json!({"status": status})).unwrap();
        match after {
            Stage::Pulling { until } if until > now() => {
                let metadata = json!({"namespace": NAMESPACE, "generateName": "pull-"});
                let event = json!({"metadata": metadata, "involvedObject": {"uid": stored.uid()}, "reason": "Pulling", "lastTimestamp": now()});
                self.api.create(Resource::Event, event).unwrap();
            }
            Stage::Ready { .. } => self.log("pod is Ready", &key.name),
            Stage::BackingOff { runs: 1 | 2, .. } => self.log("pod crashes", &key.name),
            Stage::Unschedulable => self.log("pod is unschedulable", &key.name),
            _ => {}
        }
    }

    fn next_stage(&self, app_index: usize, index: usize) -> Stage {
        let app = &self.apps.all[app_index];
        let (pod, spec) = (&app.pods[index], &app.spec);
        let Some(node) = pod.node() else { return Stage::Unschedulable };
        let failings = [app.failing_by_itself(pod), self.apps.failing_by_template(app_index, pod)];
        let failings = || failings.into_iter().flatten();
        let crashes_after = |runs| failings().filter_map(|failing| lifetime(failing, runs)).min();
        let back_off = |runs: u64| Stage::BackingOff { runs: runs + 1, until: now() + seconds(BACK_OFF_SECONDS) };
        let has_volume = |other: &Pod| {
            other.claim.is_some() && other.claim == pod.claim && other.started.is_some() && other.node() != Some(node)
        };
        match pod.stage {
            stage if pod.deleted.is_some() => stage,
            Stage::Created | Stage::Unschedulable | Stage::Attaching if app.pods.iter().any(has_volume) => {
                Stage::Attaching
            }
            Stage::Created | Stage::Unschedulable | Stage::Attaching => {
                Stage::Pulling { until: now() + seconds(spec.pull_seconds) }
            }
            Stage::Pulling { until } if now() >= until => Stage::Running { runs: 0, since: now() },
            Stage::BackingOff { runs, until } if now() >= until => Stage::Running { runs, since: now() },
            Stage::Running { runs, since } if crashes_after(runs) == Some(0) => {
                if now() >= since + seconds(SHORT_RUN_SECONDS) { back_off(runs) } else { pod.stage }
            }
            Stage::Running { .. } if failings().any(|failing| failing == Failing::NeverReady) => pod.stage,
            Stage::Running { runs, since } if now() >= since + seconds(spec.start_seconds) => {
                Stage::Ready { runs, since: now() }
            }
            // Its node has been updated under it.
            Stage::Ready { runs, since } if failings().any(|it| it == Failing::NeverReady) => {
                Stage::Running { runs, since }
            }
            Stage::Ready { runs, since } if crashes_after(runs).is_some_and(|it| now() >= since + seconds(it)) => {
                back_off(runs)
            }
            stage => stage,
        }
    }
}

/// The pod's status at a stage that has just begun.
fn report(stored: &Value, stage: Stage, bound: Option<Time>) -> Value {
    let Some(bound) = bound else {
        let unschedulable = json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "0 nodes are available"});
        return json!({"phase": "Pending", "conditions": [unschedulable]});
    };
    let earlier = stored.items("/status/containerStatuses").first().unwrap_or(&Value::Null);
    let (runs, state, last_state) = match stage {
        Stage::Running { runs, since } => {
            (runs, json!({"running": {"startedAt": since}}), earlier["lastState"].clone())
        }
        Stage::Ready { runs, .. } => (runs, earlier["state"].clone(), earlier["lastState"].clone()),
        Stage::BackingOff { runs, .. } => {
            let started = &earlier["state"]["running"]["startedAt"];
            let crash = json!({"reason": "Error", "exitCode": 1, "startedAt": started, "finishedAt": now()});
            (runs - 1, json!({"waiting": {"reason": "CrashLoopBackOff"}}), json!({"terminated": crash}))
        }
        _ => (0, json!({"waiting": {"reason": "ContainerCreating"}}), json!({})),
    };
    let is_ready = matches!(stage, Stage::Ready { .. });
    let changed = match stored.condition("Ready") {
        known if stored.is_ready() == is_ready => known.time("/lastTransitionTime").unwrap_or(bound),
        _ => now(),
    };
    let ready =
        json!({"type": "Ready", "status": if is_ready { "True" } else { "False" }, "lastTransitionTime": changed});
    json!({
        "phase": if matches!(stage, Stage::Attaching | Stage::Pulling { .. }) { "Pending" } else { "Running" },
        "startTime": bound,
        "conditions": [ready],
        "containerStatuses": [{"restartCount": runs, "state": state, "lastState": last_state}],
    })
}
