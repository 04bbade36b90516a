//! One schedule: a stormy period, then calm in which the fleet must settle, then a restart that must write nothing.

use std::{cell::RefCell, collections::BTreeMap, fmt::Write, rc::Rc, time::Duration};

use crate::{
    api::time::{Time, minutes, seconds},
    cluster::KINDS,
    process::Process,
    world::World,
};

const TIME_TO_SETTLE: Duration = minutes(90);
/// More steps than this with the clock standing still is a busy loop.
const MOST_STEPS_AT_ONCE: u32 = 20_000;
const LONGEST_STALL: u64 = 45;

pub struct Outcome {
    /// The promise that was broken, and the trace that led there.
    pub failure: Option<String>,
    /// How often each kind of thing happened.
    pub counts: BTreeMap<&'static str, u64>,
}

struct Schedule {
    world: Rc<RefCell<World>>,
    /// The newest last, each with the time until which each of its watches is stalled.
    processes: Vec<(Process, [Time; KINDS])>,
    started: usize,
    is_stormy: bool,
    next_surprise: Time,
    /// When the older of two leaders stops, or a crashed one is restarted.
    next_handover: Time,
}

pub fn run(seed: u64) -> Outcome {
    let world = Rc::new(RefCell::new(World::new(seed)));
    let start = world.borrow().now;
    let mut schedule = Schedule {
        world: Rc::clone(&world),
        processes: Vec::new(),
        started: 0,
        is_stormy: true,
        next_surprise: start,
        next_handover: start,
    };
    schedule.play();
    let world = world.borrow();
    let failure = world.broken.as_ref().map(|promise| {
        let mut report = format!("{:?}\n", world.ledger.wishes[0]);
        for (time, line) in &world.trace {
            let _ = writeln!(report, "{:>6}s {line}", time.0 - start.0);
        }
        format!("{report}\nseed {seed} broke a promise: {promise}")
    });
    Outcome { failure, counts: world.counts.clone() }
}

impl Schedule {
    fn play(&mut self) {
        let storm = {
            let mut world = self.world.borrow_mut();
            world.apply_pool();
            if world.dice.percent(10) {
                world.apply_lone_objects();
            }
            (world.loss, world.ec2.lag) = (world.dice.one_of(&[0, 2, 10]), world.dice.one_of(&[0, 20, 300]));
            seconds(world.dice.one_of(&[100, 200, 400, 900]))
        };
        self.run_for(storm, |_| false);

        self.is_stormy = false;
        self.world.borrow_mut().calm_down();
        self.world.borrow_mut().admin_settles();
        self.run_for(TIME_TO_SETTLE, |world| world.unsettled().is_none());
        let amiss = self.world.borrow().unsettled();
        self.world
            .borrow_mut()
            .require(amiss.is_none(), || format!("the fleet settles: {}", amiss.unwrap_or_default()));

        // What is under way may still be written. After that, even a new process has nothing to say.
        self.run_for(minutes(1), |_| false);
        self.world.borrow_mut().log("settled", "");
        let writes = self.world.borrow().ledger.writes;
        self.processes.clear();
        self.run_for(minutes(2), |_| false);
        let mut world = self.world.borrow_mut();
        let is_quiet = world.ledger.writes == writes && world.unsettled().is_none();
        world.require(is_quiet, || "a settled fleet causes no write".to_owned());
    }

    fn run_for(&mut self, length: Duration, is_done: impl Fn(&World) -> bool) {
        let end = self.world.borrow().now + length;
        let mut steps_at_once = 0;
        while self.world.borrow().now < end && self.world.borrow().broken.is_none() {
            self.lead();
            if self.is_stormy {
                self.storm();
            }
            steps_at_once += 1;
            // Two leaders may overwrite each other's status for as long as both run, and that takes time.
            if self.processes.len() > 1 && steps_at_once > 300 {
                steps_at_once = 0;
                self.world.borrow_mut().now.0 += 1;
            }
            self.world
                .borrow_mut()
                .require(steps_at_once < MOST_STEPS_AT_ONCE, || "the controller is in a busy loop".to_owned());
            if self.step() || self.outside_moves() {
                continue;
            }
            if self.processes.len() == 1 && is_done(&self.world.borrow()) {
                return;
            }
            steps_at_once = 0;
            let next = self.next_event().min(end);
            self.world.borrow_mut().now = next;
        }
    }

    fn lead(&mut self) {
        let (now, is_api_away) = (self.world.borrow().now, self.world.borrow().is_api_away());
        match self.processes.len() {
            0 if now >= self.next_handover && !is_api_away => self.start_process(),
            2 if now >= self.next_handover => drop(self.processes.remove(0)),
            _ => {}
        }
    }

    fn start_process(&mut self) {
        self.started += 1;
        self.processes.push((Process::start(self.started, &self.world), [Time::default(); KINDS]));
    }

    /// Runs before every step, so each of these can fall between any two effects.
    fn storm(&mut self) {
        let world = Rc::clone(&self.world);
        let mut world = world.borrow_mut();
        let (now, leaders) = (world.now, self.processes.len());
        let is_due = now >= self.next_surprise;
        if is_due {
            self.next_surprise = now + seconds(1 + world.dice.up_to(40));
        }
        match world.dice.below(if is_due { 16 } else { 3000 }) {
            0..5 => world.admin_acts(),
            5..10 => world.disturb(),
            10..13 if leaders > 0 => {
                let (process, watch) = (world.dice.below(leaders), world.dice.below(KINDS));
                self.processes[process].1[watch] = now + seconds(world.dice.up_to(LONGEST_STALL));
                world.log("watch stalls", format!("{watch} of process {}", self.processes[process].0.io.id));
            }
            13 | 16..20 if leaders > 0 => {
                world.log("crash", "");
                self.next_handover = now + seconds(world.dice.up_to(20));
                drop(world);
                self.processes.clear();
            }
            14 | 20 if leaders == 1 && !world.is_api_away() => {
                world.log("second leader", "");
                self.next_handover = now + seconds(1 + world.dice.up_to(40));
                world.ledger.contested_until = self.next_handover + seconds(2 * LONGEST_STALL);
                drop(world);
                self.start_process();
            }
            // Time passes in the middle of things too.
            15 | 30..60 => world.now = now + seconds(1),
            60..200 => {
                drop(world);
                self.outside_moves();
            }
            _ => {}
        }
    }

    /// One step of one process: a watch event or part of a reconcile. Returns whether there was any.
    fn step(&mut self) -> bool {
        let count = self.processes.len();
        let (first, prefers_event) = {
            let dice = &mut self.world.borrow_mut().dice;
            (dice.below(count.max(1)), dice.percent(25))
        };
        (0..count).map(|offset| (first + offset) % count).any(|index| {
            (prefers_event && self.deliver(index)) || self.processes[index].0.step() || self.deliver(index)
        })
    }

    fn deliver(&mut self, index: usize) -> bool {
        let world = &mut *self.world.borrow_mut();
        let ((process, stalls), now, is_api_away) = (&self.processes[index], world.now, world.is_api_away());
        let watches = world.cluster.watchers.entry(process.io.id).or_default();
        let ready = (0..KINDS).filter(|watch| !watches[*watch].is_empty() && now >= stalls[*watch] && !is_api_away);
        let Some(watch) = world.dice.pick(ready).map(|watch| &mut watches[watch]) else { return false };
        let Some(news) = watch.pop_front() else { return false };
        // As after a relisting, only an object's last state may be heard of.
        if watch.iter().any(|later| later.uid == news.uid) && world.dice.percent(40) {
            *world.counts.entry("event dropped").or_default() += 1;
        } else {
            process.io.memory.borrow_mut().hear(&news, now);
        }
        true
    }

    /// Lets EC2, the kubelets and the garbage collector do what is due.
    fn outside_moves(&mut self) -> bool {
        let world = &mut *self.world.borrow_mut();
        let now = world.now;
        if let Some(index) = world.ec2.late_requests.iter().position(|(time, _)| *time <= now) {
            let (_, launch) = world.ec2.late_requests.swap_remove(index);
            return world.arrive(&launch).is_ok();
        }
        if !world.is_api_away()
            && let Some(deleted) = world.cluster.collect_garbage(now)
        {
            deleted.iter().for_each(|machine| world.ledger.excuse(machine));
            return true;
        }
        world.run_kubelets()
    }

    fn next_event(&self) -> Time {
        let of_processes =
            self.processes.iter().flat_map(|(process, stalls)| process.next_work().into_iter().chain(*stalls));
        let of_processes: Vec<_> = of_processes.collect();
        let world = self.world.borrow();
        let now = world.now;
        let of_ec2 = world
            .ec2
            .lives
            .values()
            .filter_map(|life| life.next_change(now))
            .chain(world.ec2.late_requests.iter().map(|it| it.0));
        let others = [
            Some(self.next_handover),
            Some(world.api_away_until),
            self.is_stormy.then_some(self.next_surprise),
            world.nodes.next_boot(now),
        ];
        of_ec2
            .chain(of_processes)
            .chain(others.into_iter().flatten())
            .filter(|time| *time > now)
            .min()
            .unwrap_or(now + minutes(1))
    }
}
