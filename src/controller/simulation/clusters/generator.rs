//! Makes up a cluster from a seed: its pools, its workloads, what is wrong with the new template, and what else happens
//! during the rollout. The lab includes this file too, so it uses nothing else of the simulation.

use rand::{RngExt, SeedableRng, rngs::SmallRng};
use serde_json::{Value, json};

pub const NAMESPACE: &str = "shop";
pub const POOLS: [&str; 3] = ["pool", "second", "third"];
pub const NODE_MILLICORES: u64 = 2000;
pub const GPU: &str = "nvidia.com/gpu";
pub const HOSTNAME: &str = "kubernetes.io/hostname";
pub const ZONE: &str = "topology.kubernetes.io/zone";

/// Seeds for [`Cluster::for_the_lab`], each with the reason at which its first pool ends and the old nodes that it has then.
pub const LAB_SAMPLE: [(u64, &str, usize); 20] = [
    (22, "WorkloadUnhealthy", 2),
    (9, "Complete", 0),
    (34, "NowhereToGo", 1),
    (0, "WorkloadUnhealthy", 1),
    (1, "Complete", 0),
    (2, "Complete", 0),
    (3, "Complete", 0),
    (4, "Complete", 0),
    (7, "Complete", 0),
    (8, "Complete", 0),
    (11, "Complete", 0),
    (13, "Complete", 0),
    (16, "Complete", 0),
    (32, "Complete", 0),
    (12, "WorkloadUnhealthy", 2),
    (14, "WorkloadUnhealthy", 1),
    (15, "WorkloadUnhealthy", 2),
    (24, "WorkloadUnhealthy", 2),
    (40, "WorkloadUnhealthy", 1),
    (48, "NowhereToGo", 1),
];

#[derive(Clone, Debug)]
pub struct Cluster {
    /// The first pool is always upgraded, and only its template can be bad.
    pub pools: Vec<Pool>,
    pub workloads: Vec<Workload>,
    pub fault: Option<Fault>,
    /// Whether the fault shows only in an image that is deployed during the rollout.
    pub spares_first_image: bool,
    /// The version from which the pools are updated in place, if they are.
    pub updated_from: Option<&'static str>,
    /// Each with the seconds from the upgrade, in that order.
    pub events: Vec<(u64, Event)>,
}

#[derive(Clone, Debug)]
pub struct Pool {
    pub replicas: usize,
    pub zones: usize,
    /// maxSurge and maxUnavailable.
    pub strategy: (&'static str, &'static str),
    pub canary: &'static str,
    pub surges_workloads: bool,
    pub is_upgraded: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Kind {
    #[default]
    Deployment,
    StatefulSet,
    DaemonSet,
    Job,
    Operator,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Spreading {
    AntiAffinity,
    /// A hard spread over this label.
    Over(&'static str),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Volume {
    Zonal,
    Local,
}

/// What is wrong with a workload on any node.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sickness {
    OnePod,
    EveryPod,
    NowAndThen,
}

#[derive(Clone, Debug, Default)]
pub struct Workload {
    pub name: String,
    pub kind: Kind,
    pub replicas: usize,
    pub millicores: u64,
    /// The pool that it selects.
    pub pool: Option<usize>,
    /// Whether it needs the template's label `tier`.
    pub needs_label: bool,
    pub selects_by_affinity: bool,
    pub needs_gpu: bool,
    pub tolerates_everything: bool,
    pub spreading: Option<Spreading>,
    pub volume: Option<Volume>,
    pub has_budget: bool,
    /// Whether its selector also matches the pods of the other workloads.
    pub overlaps: bool,
    /// The `maxUnavailable` of a Deployment is 1 instead of 25%.
    pub may_lack_a_pod: bool,
    pub pull_seconds: u64,
    pub start_seconds: u64,
    pub declares_start: bool,
    pub stop_seconds: u64,
    pub sickness: Option<Sickness>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Failing {
    AtOnce,
    NeverReady,
    /// The pod works for this many seconds, and never again.
    Later(u64),
    /// The pod crashes each time that it has worked for this many seconds.
    NowAndThen(u64),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// The pods of one workload fail, or else those of all but the DaemonSets.
    Pods(Failing, Option<usize>),
    Label,
    Taint,
    Gpu,
    /// From this many seconds after it has joined, a node has this condition.
    Condition(&'static str, u64),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Event {
    Deploy(usize),
    BrokenDeploy(usize),
    Restart(usize),
    /// An HPA gives the workload this many replicas.
    Hpa(usize, usize),
    /// From now on the autoscaler adds a node for a pod that has no room.
    Autoscaler,
    /// The first pool gets this many replicas more than it had at first.
    Scale(usize),
    Undo,
    GoodTemplate,
    WindowCloses,
    WindowOpens,
    Evacuate,
    Restore,
    Crash,
}

struct Dice(SmallRng);

impl Dice {
    fn below(&mut self, limit: usize) -> usize {
        self.0.random_range(0..limit)
    }

    fn percent(&mut self, chance: usize) -> bool {
        self.below(100) < chance
    }

    fn one_of<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    fn maybe<T: Copy>(&mut self, chance: usize, choices: &[T]) -> Option<T> {
        self.percent(chance).then(|| self.one_of(choices))
    }
}

impl Cluster {
    pub fn generate(seed: u64) -> Self {
        let dice = &mut Dice(SmallRng::seed_from_u64(seed));
        let pools: Vec<_> = (0..dice.one_of(&[1, 1, 1, 2, 2, 3])).map(|index| Pool::generate(dice, index)).collect();
        let mut workloads: Vec<_> = (0..=dice.below(4)).map(|index| Workload::generate(dice, index, &pools)).collect();
        if dice.percent(25) {
            fill(&mut workloads, &pools);
        }
        let (seconds, one) = (dice.one_of(&[15, 25, 40]), dice.below(workloads.len()));
        let failing = [Failing::AtOnce, Failing::NeverReady, Failing::Later(2 * seconds), Failing::NowAndThen(seconds)];
        let fault = match dice.below(20) {
            0..8 => None,
            8..12 => Some(Fault::Pods(dice.one_of(&failing), None)),
            12..16 => Some(Fault::Pods(dice.one_of(&failing), Some(one))),
            16 => Some(Fault::Label),
            17 => Some(Fault::Taint),
            18 => Some(Fault::Gpu),
            _ => Some(Fault::Condition(dice.one_of(&["NetworkUnavailable", "KernelDeadlock"]), dice.one_of(&[0, 60]))),
        };
        if let Some(workload) = workloads.iter_mut().find(|it| it.kind != Kind::DaemonSet) {
            workload.needs_label |= fault == Some(Fault::Label);
            workload.needs_gpu |= fault == Some(Fault::Gpu);
        }
        let mut events: Vec<_> = (0..dice.one_of(&[0, 1, 1, 2, 3])).flat_map(|_| events(dice, &workloads)).collect();
        let spares_first_image = fault.is_some_and(|it| matches!(it, Fault::Pods(_, Some(_)))) && dice.percent(15);
        events.extend(spares_first_image.then(|| (dice.below(120) as u64, Event::Deploy(one))));
        events.sort_by_key(|(time, _)| *time);
        Self { pools, workloads, fault, spares_first_image, updated_from: None, events }
    }

    /// The same cluster without what the lab's light nodes cannot do, or what takes minutes of real time.
    pub fn for_the_lab(mut self) -> Self {
        (self.events, self.spares_first_image) = (Vec::new(), false);
        self.pools.truncate(2);
        for pool in &mut self.pools {
            (pool.replicas, pool.canary) = (pool.replicas.min(2), "");
        }
        for workload in &mut self.workloads {
            *workload = Workload {
                kind: if workload.kind == Kind::Operator { Kind::StatefulSet } else { workload.kind },
                pool: workload.pool.map(|pool| pool.min(1)),
                replicas: workload.replicas.min(6),
                needs_gpu: false,
                volume: None,
                pull_seconds: 0,
                start_seconds: 0,
                stop_seconds: 0,
                sickness: None,
                ..workload.clone()
            };
        }
        self.fault = match self.fault {
            Some(Fault::Pods(_, only)) => Some(Fault::Pods(Failing::AtOnce, only.or(Some(0)))),
            Some(Fault::Gpu | Fault::Condition(..)) => None,
            other => other,
        };
        self
    }
}

/// Adds a Deployment that leaves the pools next to no room.
fn fill(workloads: &mut Vec<Workload>, pools: &[Pool]) {
    let nodes: usize = pools.iter().map(|pool| pool.replicas).sum();
    let taken: u64 = workloads.iter().map(|it| it.millicores * it.replicas as u64).sum();
    let replicas = (nodes as u64 * NODE_MILLICORES).saturating_sub(taken) / 1000;
    let (name, replicas) = ("filler".to_owned(), replicas.min(8) as usize);
    workloads.push(Workload { name, replicas, millicores: 1000, start_seconds: 3, ..Workload::default() });
}

fn events(dice: &mut Dice, workloads: &[Workload]) -> Vec<(u64, Event)> {
    let (first, workload) = (dice.below(200) as u64, dice.below(workloads.len()));
    let later = first + 20 + dice.below(200) as u64;
    match dice.below(14) {
        0 => vec![(first, Event::Deploy(workload))],
        1 => vec![(first, Event::BrokenDeploy(workload))],
        2 => vec![(first, Event::BrokenDeploy(workload)), (later, Event::Deploy(workload))],
        3 => (0..3).map(|turn| (first + 30 * turn, Event::Restart(workload))).collect(),
        4 | 5 => [first, later].map(|time| (time, Event::Hpa(workload, 1 + dice.below(6)))).into(),
        6 => vec![(0, Event::Autoscaler)],
        7 => vec![(first, Event::Scale(1 + dice.below(2))), (later, Event::Scale(0))],
        8 => vec![(first, dice.one_of(&[Event::Undo, Event::GoodTemplate]))],
        9 => vec![(first, Event::WindowCloses), (later + 100, Event::WindowOpens)],
        10 => vec![(first, Event::Evacuate)],
        11 => vec![(first, Event::Restore)],
        _ => vec![(first, Event::Crash), (later, Event::Crash)],
    }
}

impl Pool {
    fn generate(dice: &mut Dice, index: usize) -> Self {
        let surge = dice.one_of(&["0", "1", "1", "1", "2", "100%"]);
        let unavailable =
            if surge == "0" { dice.one_of(&["1", "1", "2"]) } else { dice.one_of(&["0", "0", "0", "1", "2"]) };
        Self {
            replicas: 1 + dice.below(if index == 0 { 4 } else { 2 }),
            zones: dice.one_of(&[1, 3]),
            strategy: (surge, unavailable),
            canary: dice.maybe(15, &["30s", "manual"]).filter(|_| surge != "0").unwrap_or_default(),
            surges_workloads: dice.percent(30),
            is_upgraded: index == 0 || dice.percent(40),
        }
    }
}

impl Workload {
    fn generate(dice: &mut Dice, index: usize, pools: &[Pool]) -> Self {
        use Kind::*;
        let kind =
            dice.one_of(&[Deployment, Deployment, Deployment, StatefulSet, StatefulSet, DaemonSet, Job, Operator]);
        let is_replicated = ![DaemonSet, Job].contains(&kind);
        let volume = dice.maybe(25, &[Volume::Zonal, Volume::Zonal, Volume::Zonal, Volume::Local]);
        let volume = volume.filter(|_| is_replicated);
        let (start_seconds, declares_start) =
            dice.one_of(&[(0, false), (3, false), (3, false), (3, false), (8, true), (25, false), (80, true)]);
        let spreading = [Spreading::AntiAffinity, Spreading::Over(HOSTNAME), Spreading::Over(ZONE)];
        let sickness = [Sickness::OnePod, Sickness::OnePod, Sickness::EveryPod, Sickness::NowAndThen];
        let has_one_pod = kind == Job || (kind == Deployment && volume.is_some());
        Self {
            name: format!("app{index}"),
            kind,
            replicas: if has_one_pod { 1 } else { dice.one_of(&[1, 1, 2, 2, 3, 4, 6]) },
            millicores: if kind == DaemonSet { 0 } else { dice.one_of(&[0, 250, 250, 500]) },
            pool: dice.percent(40).then(|| dice.below(pools.len())),
            needs_label: dice.percent(20),
            selects_by_affinity: dice.percent(30),
            needs_gpu: is_replicated && dice.percent(5),
            tolerates_everything: dice.percent(if kind == DaemonSet { 50 } else { 4 }),
            spreading: dice.maybe(25, &spreading).filter(|_| is_replicated),
            volume,
            has_budget: is_replicated && dice.percent(35),
            overlaps: index == 0 && dice.percent(20),
            may_lack_a_pod: dice.percent(20),
            pull_seconds: if dice.percent(4) { 100 } else { 0 },
            start_seconds,
            declares_start,
            stop_seconds: dice.one_of(&[0, 0, 0, 5, 5, 70]),
            sickness: dice.maybe(15, &sickness),
        }
    }

    /// The label that only this workload's pods have.
    pub fn own_label(&self) -> Value {
        json!({"app": self.name})
    }

    pub fn pod_template(&self) -> Value {
        let own = json!({"matchLabels": self.own_label()});
        let mut container = json!({
            "name": "app",
            "image": "registry.invalid/app:0",
            "resources": {"requests": {"cpu": format!("{}m", self.millicores)}},
        });
        if self.needs_gpu {
            let resources = &mut container["resources"];
            (resources["requests"][GPU], resources["limits"][GPU]) = ("1".into(), "1".into());
        }
        if self.declares_start {
            let failure_threshold = self.start_seconds / 10 + 1;
            container["startupProbe"] =
                json!({"tcpSocket": {"port": 80}, "periodSeconds": 10, "failureThreshold": failure_threshold});
        }
        let mut spec = json!({
            "containers": [container],
            "restartPolicy": if self.kind == Kind::Job { "Never" } else { "Always" },
            "terminationGracePeriodSeconds": self.stop_seconds + 10,
        });
        let needed = [self.pool.map(|pool| ("role", POOLS[pool])), self.needs_label.then_some(("tier", "0"))];
        let needed = needed.into_iter().flatten();
        if !self.selects_by_affinity {
            spec["nodeSelector"] = needed.collect();
        } else if needed.clone().next().is_some() {
            let terms: Value =
                needed.map(|(key, value)| json!({"key": key, "operator": "In", "values": [value]})).collect();
            spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"] =
                json!({"nodeSelectorTerms": [{"matchExpressions": terms}]});
        }
        if self.tolerates_everything {
            spec["tolerations"] = json!([{"operator": "Exists"}]);
        }
        match self.spreading {
            Some(Spreading::AntiAffinity) => {
                spec["affinity"]["podAntiAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"] =
                    json!([{"topologyKey": HOSTNAME, "labelSelector": own}]);
            }
            Some(Spreading::Over(key)) => {
                spec["topologySpreadConstraints"] = json!([{"maxSkew": 1, "topologyKey": key, "whenUnsatisfiable": "DoNotSchedule", "labelSelector": own}]);
            }
            None => {}
        }
        json!({"metadata": {"labels": {"app": self.name, "part-of": NAMESPACE}}, "spec": spec})
    }

    /// The object that owns the pods. An operator's is never read, so it has none.
    pub fn manifest(&self) -> Value {
        let selector = if self.overlaps { json!({"part-of": NAMESPACE}) } else { self.own_label() };
        let mut spec = json!({"template": self.pod_template()});
        if self.kind != Kind::Job {
            spec["selector"]["matchLabels"] = selector;
        }
        if [Kind::Deployment, Kind::StatefulSet].contains(&self.kind) {
            spec["replicas"] = self.replicas.into();
        }
        if self.kind == Kind::Deployment {
            let unavailable = if self.may_lack_a_pod { json!(1) } else { json!("25%") };
            spec["strategy"] =
                json!({"type": "RollingUpdate", "rollingUpdate": {"maxSurge": "25%", "maxUnavailable": unavailable}});
        }
        json!({"metadata": {"namespace": NAMESPACE, "name": self.name}, "spec": spec})
    }

    /// It lets one of `healthy` pods go at a time.
    pub fn budget(&self, healthy: usize) -> Value {
        let spec = json!({"minAvailable": healthy.saturating_sub(1), "selector": {"matchLabels": self.own_label()}});
        json!({"metadata": {"namespace": NAMESPACE, "name": self.name}, "spec": spec})
    }
}
