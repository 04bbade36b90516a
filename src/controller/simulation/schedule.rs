//! Drives one schedule: advances the world, starts and stops controller processes, and waits for conditions.

use std::{collections::BTreeMap, fmt::Write, sync::Arc, time::Duration};

use parking_lot::{Mutex, MutexGuard};
use rand::{SeedableRng, rngs::StdRng};
use tokio::time::{Instant, sleep};

use super::{
    api_server::Resource,
    ec2::ZONES,
    faults::{LONGEST_STALL, Temporary},
    logs,
    object::KubeObject,
    process::{Flags, Process},
    world::{SharedWorld, World},
};
use crate::{
    api::time::{minutes, seconds},
    process::{clock, now, random},
};

const TIME_TO_CONVERGE: Duration = minutes(90);

pub struct Outcome {
    pub trace: String,
    pub violation: Option<String>,
    pub counts: BTreeMap<&'static str, u64>,
}

pub struct Schedule {
    world: SharedWorld,
    /// When the number of processes is next put right: a crashed one is restarted, or one of two is stopped.
    next_handover: Instant,
}

/// Plays a schedule on a runtime of its own, whose clock advances only when every task waits.
pub fn run(seed: u64, play: impl AsyncFnOnce(&mut Schedule)) -> Outcome {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let outcome = runtime.block_on(async {
        logs::start();
        clock::SIMULATED.set(Some(("2027-01-15T08:00:00Z".parse().unwrap(), Instant::now())));
        random::SIMULATED.set(Some(StdRng::seed_from_u64(seed)));
        let mut schedule = Schedule { world: Arc::new(Mutex::new(World::new(seed))), next_handover: Instant::now() };
        schedule.world().apply_keys();
        play(&mut schedule).await;

        let world = schedule.world();
        let mut trace = format!("{:?}\n{:?}\n", world.flags, world.pool);
        for (time, line) in &world.trace {
            writeln!(trace, "{:>9.3} {line}", time.as_secs_f64()).unwrap();
        }
        Outcome { trace, violation: world.violation.clone(), counts: world.counts.clone() }
    });
    clock::SIMULATED.set(None);
    random::SIMULATED.set(None);
    outcome
}

impl Schedule {
    pub fn world(&self) -> MutexGuard<'_, World> {
        self.world.lock()
    }

    /// Runs until the condition holds, for at most `limit`. Returns whether it held.
    pub async fn run_until(&mut self, limit: Duration, holds: impl Fn(&World) -> bool) -> bool {
        self.step_until(limit, |world| holds(world)).await
    }

    /// The same, for a condition that also acts on the world.
    pub async fn step_until(&mut self, limit: Duration, mut holds: impl FnMut(&mut World) -> bool) -> bool {
        let end = Instant::now() + limit;
        while Instant::now() < end && self.world().violation.is_none() {
            self.supervise();
            let pause = self.world().rng.millis(100, 3000);
            sleep(pause).await;
            let mut world = self.world();
            world.tick();
            if holds(&mut world) {
                return true;
            }
        }
        false
    }

    pub async fn run_for(&mut self, length: Duration) {
        self.run_until(length, |_| false).await;
    }

    /// Fails the schedule unless the condition holds within `limit`.
    pub async fn expect(&mut self, limit: Duration, what: &str, holds: impl Fn(&World) -> bool) {
        let has_held = self.run_until(limit, holds).await;
        self.world().require(has_held, || format!("expected that {what}"));
    }

    pub async fn converge(&mut self) {
        self.run_until(TIME_TO_CONVERGE, |world| world.running_processes().len() == 1 && world.unconverged().is_none())
            .await;
        let mut world = self.world();
        let difference = world.unconverged();
        world.require(difference.is_none(), || format!("the fleet did not converge: {}", difference.unwrap()));
        world.log("converged", "");
    }

    /// Does what drover's Deployment would: keeps one process running.
    fn supervise(&mut self) {
        let mut world = self.world.lock();
        let running = world.running_processes();
        if Instant::now() < self.next_handover {
            return;
        }
        match running.as_slice() {
            [] => Process::start(&self.world, &mut world),
            [_] => {}
            [older, ..] => {
                world.processes[*older].crash();
                world.log("process killed", older);
            }
        }
    }

    pub fn restart_with(&mut self, change: impl FnOnce(&mut Flags)) {
        let world = &mut *self.world();
        world.running_processes().into_iter().for_each(|id| world.processes[id].crash());
        change(&mut world.flags);
    }

    /// A period of random edits and faults, after which all faults end.
    pub async fn random_faults(&mut self) {
        let end = {
            let world = &mut *self.world();
            if world.rng.percent(15) {
                world.apply_lone_objects();
            }
            if world.rng.percent(15) {
                world.watch_one_namespace();
            }
            world.faults.are_random = true;
            world.faults.loss_percent = world.rng.one_of(&[0, 2, 10]);
            world.faults.read_lag = seconds(world.rng.one_of(&[0, 20, 300]));
            world.faults.labels_objects = world.rng.percent(20);
            // A pool's first launch is its largest, so a shortage at the start is what makes a launch partial.
            if world.rng.percent(15) {
                world.faults.capacity = ZONES.map(|zone| (zone, 1)).into();
            }
            Instant::now() + seconds(world.rng.one_of(&[100, 200, 400, 900]))
        };
        while Instant::now() < end && self.world().violation.is_none() {
            let pause = self.world().rng.seconds(1, 30);
            self.run_for(pause).await;
            let choice = self.world().rng.below(16);
            match choice {
                0..5 => self.world().admin_acts(),
                5..11 => self.world().disturb(),
                _ => self.disturb_process(),
            }
        }
        self.world().faults.are_random = false;
        self.run_until(minutes(5), |world| world.faults.is_api_usable()).await;
        self.world().end_faults();
        self.world().admin_cleans_up();
    }

    pub fn disturb_process(&mut self) {
        use Resource::{Csr, Machine, MachineDeployment, MachineSet, Node, Secret};
        let world = &mut *self.world.lock();
        let (running, now) = (world.running_processes(), Instant::now());
        let Some(id) = world.rng.pick(running.iter().copied()) else { return };
        match world.rng.below(10) {
            0..5 => {
                let resource = world.rng.one_of(&[MachineDeployment, MachineSet, Machine, Node, Secret, Csr]);
                let length = world.rng.seconds(0, LONGEST_STALL);
                world.processes[id].stalls.insert(resource, now + length);
                world.log("watch stalls", format_args!("{resource:?} of process {id} for {length:?}"));
            }
            5 => {
                world.processes[id].crash();
                world.log("crash", id);
                self.next_handover = self.next_handover.max(now + world.rng.seconds(0, 20));
            }
            6 => {
                world.processes[id].shutdown.cancel();
                world.log("clean stop", id);
            }
            _ if running.len() > 1 => {}
            // With leader election the new process is a standby, which takes over if the leader is cut off.
            _ if world.flags.has_leader_election => {
                self.next_handover = now + world.rng.seconds(20, 80);
                world.processes[id].partition = Temporary::new((), world.rng.seconds(0, 40));
                world.log("leader cut off beside a standby", id);
                Process::start(&self.world, world);
            }
            _ => {
                let length = world.rng.seconds(1, 40);
                self.next_handover = now + length;
                world.audit.note_two_leaders(length);
                world.log("second leader", "");
                Process::start(&self.world, world);
            }
        }
    }

    /// Once what is under way has been written, even a new process writes nothing.
    pub async fn check_that_idle_fleet_causes_no_write(&mut self) {
        // A pool forgets an unhealthy zone an hour after its last fault, and that write is rightly made.
        let is_about_to_forget = |world: &World| {
            let mut zones = world.api.all(Resource::MachineSet).flat_map(|set| set.items("/status/unhealthyZones"));
            zones.any(|zone| zone.time("/time").is_some_and(|time| time + minutes(55) < now()))
        };
        // A restore of etcd can bring back a certificate request, which is rightly answered once EC2 lists its instance.
        let has_request =
            |world: &World| world.api.all(Resource::Csr).any(|request| request.items("/status/conditions").is_empty());
        self.run_until(minutes(10), |world| !is_about_to_forget(world) && !has_request(world)).await;
        // If EC2 refused to describe an autoscaled pool's instance type, its annotations are rightly written a minute later.
        // A watch that has kept failing is tried again only after a minute, too.
        self.run_for(seconds(125)).await;
        self.restart_with(|_| {});
        let writes = self.world().audit.writes;
        self.run_for(seconds(90)).await;
        let mut world = self.world();
        let is_quiet = world.audit.writes == writes && world.unconverged().is_none();
        world.require(is_quiet, || "an idle fleet caused a write".to_owned());
    }
}
