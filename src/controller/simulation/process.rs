//! The controller's processes. Each runs `reconcilers::run`, as the binary does.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use tokio::{task::AbortHandle, time::Instant};
use tokio_util::sync::CancellationToken;

use super::{
    api_server::Resource,
    connection::Connection,
    faults::Temporary,
    rng::Rng,
    world::{NAMESPACE, SharedWorld, World},
};
use crate::{
    api::joining::Joining,
    api::time::{minutes, seconds},
    reconcilers::{self, Settings},
    userdata::NodeDefaults,
};

pub const JOIN_TIMEOUT: Duration = minutes(5);
pub const DRAIN_TIMEOUT: Duration = minutes(2);

/// A request may rest on a decision this old, because the requests before it took time.
const DECISION_TO_REQUEST: Duration = seconds(12);

/// The resources from which a pool is planned.
const PLANNED_FROM: [Resource; 4] =
    [Resource::MachineDeployment, Resource::MachineSet, Resource::Machine, Resource::Node];

#[derive(Clone, Debug)]
pub struct Flags {
    pub has_leader_election: bool,
    pub launch_batch_size: usize,
    pub launch_rate: u16,
    pub has_drain_timeout: bool,
    /// The orphan collector would hide a leaked instance, so most schedules run without it.
    pub terminates_orphans: bool,
    pub watches_one_namespace: bool,
}

impl Flags {
    pub fn random(rng: &mut Rng) -> Self {
        Self {
            has_leader_election: rng.percent(40),
            launch_batch_size: rng.one_of(&[1, 2, 100, 100]),
            launch_rate: 2,
            has_drain_timeout: rng.percent(30),
            terminates_orphans: rng.percent(25),
            watches_one_namespace: false,
        }
    }
}

pub struct Process {
    task: AbortHandle,
    pub shutdown: CancellationToken,
    has_crashed: bool,
    /// Its requests to the API server get no answer. It can still reach EC2.
    pub partition: Temporary<()>,
    /// Until when each of its watches delivers nothing.
    pub stalls: BTreeMap<Resource, Instant>,
    /// The resource version that each of its watches has reached.
    pub watched_versions: BTreeMap<Resource, u64>,
    /// For each of [`PLANNED_FROM`], the time before which it has seen every change.
    current_until: [Instant; 4],
    /// Recent values of the earliest of those times, each with when it was sampled.
    samples: VecDeque<(Instant, Instant)>,
}

impl Process {
    pub fn start(shared: &SharedWorld, world: &mut World) {
        let (id, flags, shutdown) = (world.processes.len(), &world.flags, CancellationToken::new());
        let connection = Connection { world: Arc::clone(shared), process: id };
        let settings = Settings {
            ec2: Arc::new(connection.clone()),
            cluster_id: Some("simulated".to_owned()),
            lease_namespace: flags.has_leader_election.then(|| NAMESPACE.to_owned()),
            namespaces: Vec::from_iter(flags.watches_one_namespace.then(|| NAMESPACE.to_owned())),
            launch_batch_size: flags.launch_batch_size,
            launch_rate: flags.launch_rate,
            join_timeout: Some(JOIN_TIMEOUT),
            drain_timeout: flags.has_drain_timeout.then_some(DRAIN_TIMEOUT),
            health_gate: None,
            external_cloud_provider: None,
            overrides: Default::default(),
            node_defaults: NodeDefaults {
                joining: Joining::of(world.pool.is_on_eks.then(|| "simulated".to_owned())),
                ..Default::default()
            },
            interruption_queue: None,
            terminate_orphans_after: flags.terminates_orphans.then_some(minutes(1)),
        };
        let task = tokio::spawn(reconcilers::run(connection.client(), settings, Arc::default(), shutdown.clone()));
        let now = Instant::now();
        world.processes.push(Self {
            task: task.abort_handle(),
            shutdown,
            has_crashed: false,
            partition: Temporary::default(),
            stalls: BTreeMap::new(),
            watched_versions: BTreeMap::new(),
            current_until: [now; 4],
            samples: [(now, now)].into(),
        });
        world.log("process starts", id);
    }

    pub fn is_running(&self) -> bool {
        !self.has_crashed && !self.task.is_finished()
    }

    /// Drops the controller's future. A task of it that runs once more gets no answer to its requests.
    pub fn crash(&mut self) {
        self.has_crashed = true;
        self.task.abort();
    }

    /// A request that is sent now was decided with knowledge of every change before this time.
    pub fn informed_until(&self) -> Instant {
        self.samples[0].1
    }
}

impl World {
    pub fn running_processes(&self) -> Vec<usize> {
        (0..self.processes.len()).filter(|id| self.processes[*id].is_running()).collect()
    }

    pub fn sample_staleness(&mut self) {
        let now = Instant::now();
        for process in self.processes.iter_mut().filter(|process| process.is_running()) {
            for (resource, current_until) in PLANNED_FROM.iter().zip(&mut process.current_until) {
                if let Some(version) = process.watched_versions.get(resource) {
                    *current_until = self.api.oldest_unseen_change(*resource, *version).unwrap_or(now);
                }
            }
            process.samples.extend(process.current_until.into_iter().min().map(|earliest| (now, earliest)));
            while process.samples.get(1).is_some_and(|(sampled, _)| *sampled + DECISION_TO_REQUEST <= now) {
                process.samples.pop_front();
            }
        }
    }
}
