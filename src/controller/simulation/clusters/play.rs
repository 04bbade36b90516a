//! Builds a generated cluster, upgrades it, and gives the verdict when nothing moves any more.

use std::{cell::RefCell, time::Duration};

use serde_json::json;

use super::{
    generator::{Cluster, Event, Fault, HOSTNAME, Kind, POOLS, Sickness, Volume, ZONE},
    judge::Judge,
};
use crate::{
    api::{
        names::annotation,
        object::Key,
        time::{minutes, seconds},
    },
    process::now,
    simulation::{
        admin::{CLOSED_WINDOW, Credentials, PoolConfig},
        api_server::Resource,
        apps::{App, Host, Pod, Stage, UNFIT_VERSION},
        ec2::ZONES,
        object::KubeObject,
        rng::Rng,
        schedule::Schedule,
        world::{NAMESPACE, World},
    },
};

const OLD_VERSION: &str = "1.33.4";
const GOOD_VERSION: &str = "1.34.3";
/// Longer than any wait that ends by itself: the gate twice, a slow start, and a slow pull.
const AT_REST_AFTER: Duration = minutes(6);
const LONGEST_RUN: Duration = minutes(150);

/// How a rollout ended, in terms that the lab can see too.
#[derive(Debug, Default, PartialEq)]
pub struct Ending {
    /// The reason of the first pool's `Progressing` condition.
    pub reason: String,
    pub old_nodes_left: usize,
}

struct Play<'a> {
    cluster: &'a Cluster,
    /// The pools after the first, which is the world's own.
    others: Vec<PoolConfig>,
    judge: Judge,
    has_autoscaler: bool,
}

impl World {
    fn pool_object(&self, index: usize) -> Option<&serde_json::Value> {
        self.api.get(Resource::MachineDeployment, &Key::new(NAMESPACE, POOLS[index])).map(|pool| &**pool)
    }

    pub(super) fn is_complete(&self, index: usize) -> bool {
        self.pool_object(index).is_some_and(|pool| {
            let is_observed = pool["status"]["observedGeneration"] == pool["metadata"]["generation"];
            is_observed && pool.condition("Progressing")["reason"] == "Complete"
        })
    }

    pub fn annotate_sets(&mut self, pool: usize, name: &str, value: Option<&str>) {
        let latest = self.api.all(Resource::MachineSet).filter(|set| set.label("pool") == Some(POOLS[pool]));
        let latest =
            latest.max_by_key(|set| set.annotation(annotation::REVISION).and_then(|it| it.parse::<u32>().ok()));
        let key = latest.unwrap().key();
        self.api.patch(Resource::MachineSet, &key, "", &json!({"metadata": {"annotations": {name: value}}})).unwrap();
    }

    /// It changes when a pod or a node comes or goes.
    fn activity(&self) -> ([u64; 5], usize) {
        let counts = ["pod is bound", "pod is unschedulable", "registered", "terminate", "update switches"]
            .map(|what| self.count(what));
        (counts, self.api.all(Resource::Machine).count())
    }
}

pub async fn play(schedule: &mut Schedule, cluster: &Cluster) -> Ending {
    let others = build(schedule, cluster).await;
    let judge = Judge::new(&schedule.world());
    let play = RefCell::new(Play { cluster, others, judge, has_autoscaler: false });
    play.borrow_mut().upgrade(&mut schedule.world());
    let start = now();
    for (time, event) in &cluster.events {
        let wait = (start + seconds(*time)).since(now());
        schedule
            .step_until(wait, |world| {
                play.borrow_mut().watch(world);
                false
            })
            .await;
        play.borrow_mut().carry_out(schedule, *event);
    }
    settle(schedule, &play).await;
    let ending = {
        let world = schedule.world();
        let is_old =
            |machine: &&std::sync::Arc<serde_json::Value>| machine.text("/spec/versions/kubelet") == OLD_VERSION;
        let reason = world.pool_object(0).unwrap().condition("Progressing").text("/reason").to_owned();
        Ending { reason, old_nodes_left: world.pool_machines().filter(is_old).count() }
    };
    let is_bad = schedule.world().pool.version == UNFIT_VERSION;
    if play.borrow().judge.shown.is_some() || is_bad {
        play.borrow().check_recovery(&mut schedule.world());
    }
    let stuck = (usize::from(is_bad)..cluster.pools.len()).find(|pool| !schedule.world().is_complete(*pool));
    if let Some(pool) = stuck {
        check_that_a_plain_drain_fails_too(schedule, &play, pool).await;
    }
    let what = match (is_bad, ending.reason.as_str()) {
        (true, "Complete") => "bad template does not show",
        (true, "WorkloadUnhealthy") => "bad template halts",
        (true, _) => "bad template is held",
        (false, "Complete") => "good template completes",
        (false, _) => "good template is held",
    };
    schedule.world().log(what, &ending.reason);
    ending
}

async fn build(schedule: &mut Schedule, cluster: &Cluster) -> Vec<PoolConfig> {
    schedule.restart_with(|flags| {
        (flags.has_drain_timeout, flags.has_leader_election, flags.launch_batch_size) = (false, false, 100);
    });
    let configs = cluster.pools.iter().map(|pool| PoolConfig {
        replicas: pool.replicas,
        version: cluster.updated_from.unwrap_or(OLD_VERSION),
        strategy: pool.strategy,
        zones: pool.zones,
        canary: pool.canary,
        surges_workloads: pool.surges_workloads,
        repair_conditions: "KernelDeadlock",
        has_gate: true,
        min_ready_seconds: 0,
        has_max_age: false,
        has_repair: false,
        is_spot: false,
        is_autoscaled: false,
        is_in_place: cluster.updated_from.is_some(),
        updates_in_place: cluster.updated_from.is_some(),
        credentials: Credentials::Controller,
        ..PoolConfig::random(&mut Rng::new(0))
    });
    let mut configs: Vec<_> = configs.collect();
    {
        let mut world = schedule.world();
        (world.api.largest_page, world.apps.fault) = (None, cluster.fault);
        world.apps.spares_first_image = cluster.spares_first_image;
        world.edit_pool(|pool| *pool = configs.remove(0));
        for (config, name) in configs.iter().zip(&POOLS[1..]) {
            world.apply(Resource::MachineDeployment, config.manifest(name));
        }
    }
    let are_up = |world: &World| (0..cluster.pools.len()).all(|pool| world.is_complete(pool));
    schedule.expect(minutes(10), "the pools come up", are_up).await;
    cluster.workloads.iter().for_each(|workload| schedule.world().start_app(workload.clone()));
    let has_started = |app: &App| {
        let is_starting = |pod: &Pod| match pod.stage {
            Stage::Created | Stage::Attaching | Stage::Pulling { .. } => true,
            Stage::Running { runs: 0, since } => now() < since + seconds(app.spec.start_seconds + 70),
            Stage::Ready { runs: 0, since } => now() < since + seconds(50),
            _ => false,
        };
        !app.pods.iter().any(is_starting)
    };
    schedule.run_for(seconds(5)).await;
    schedule.run_until(minutes(30), |world| world.apps.all.iter().all(has_started)).await;
    let mut world = schedule.world();
    // An admin who wants to upgrade has set budgets that allow it.
    world.health().into_iter().enumerate().for_each(|(app, healthy)| world.set_budget(app, healthy));
    configs
}

/// Runs until every pool is complete, or nothing has moved for a while.
async fn settle(schedule: &mut Schedule, play: &RefCell<Play<'_>>) {
    let mut last = (schedule.world().activity(), now());
    let is_at_rest = |world: &mut World| {
        let is_complete = play.borrow_mut().watch(world);
        if world.activity() != last.0 {
            last = (world.activity(), now());
        }
        let is_moving = |pod: &Pod| pod.deleted.is_some() || (pod.place.is_some() && pod.started.is_none());
        let is_quiet = now() > last.1 + seconds(5) && !world.apps.all.iter().flat_map(|app| &app.pods).any(is_moving);
        let is_whole = world.less_healthy_than(&play.borrow().judge.before, |_, _| false).is_none();
        (is_complete && is_quiet && is_whole) || now() > last.1 + AT_REST_AFTER
    };
    let has_settled = schedule.step_until(LONGEST_RUN, is_at_rest).await;
    schedule.world().require(has_settled, || "the cluster never comes to rest".to_owned());
}

/// The admin turns the gate off, which leaves drains one after the other. If that ends well, the gate was in the way.
async fn check_that_a_plain_drain_fails_too(schedule: &mut Schedule, play: &RefCell<Play<'_>>, pool: usize) {
    let (said, at_rest) = {
        let mut world = schedule.world();
        let said = world.pool_object(pool).unwrap().condition("Progressing").text("/message").to_owned();
        world.log("admin turns the gate off", pool);
        play.borrow_mut().edit(&mut world, pool, |pool| (pool.has_gate, pool.surges_workloads) = (false, false));
        world.annotate_sets(pool, annotation::HALTED, None);
        play.borrow_mut().judge.has_ended = true;
        (said, world.health())
    };
    settle(schedule, play).await;
    let mut world = schedule.world();
    let before: Vec<_> = play.borrow().judge.before.iter().zip(at_rest).map(|(first, last)| last.max(*first)).collect();
    let has_broken_pods = |app: &App| app.live().any(|pod| app.revisions[pod.revision].is_broken);
    let loses_daemon_set = world.apps.all.iter().any(|app| app.spec.kind == Kind::DaemonSet && has_broken_pods(app));
    let is_stranded = |_: &App, pod: &Pod| pool == 0 && world.is_stranded_by_evacuation(pod);
    let ends_well =
        world.is_complete(pool) && !loses_daemon_set && world.less_healthy_than(&before, is_stranded).is_none();
    world.require(!ends_well, || format!("false alarm: plain drains finish {}, which said: {said}", POOLS[pool]));
}

impl Play<'_> {
    fn edit(&mut self, world: &mut World, pool: usize, edit: impl FnOnce(&mut PoolConfig)) {
        let Some(other) = pool.checked_sub(1).map(|index| &mut self.others[index]) else {
            return world.edit_pool(edit);
        };
        edit(other);
        world.apply(Resource::MachineDeployment, other.manifest(POOLS[pool]));
    }

    fn upgrade(&mut self, world: &mut World) {
        world.log("rollout begins", "");
        let fault = self.cluster.fault;
        for pool in (0..self.cluster.pools.len()).filter(|pool| self.cluster.pools[*pool].is_upgraded) {
            self.edit(world, pool, |config| match fault.filter(|_| pool == 0) {
                None => config.version = GOOD_VERSION,
                Some(fault) => {
                    config.version = UNFIT_VERSION;
                    (config.tier, config.is_dedicated) = ((fault == Fault::Label).into(), fault == Fault::Taint);
                }
            });
        }
    }

    fn carry_out(&mut self, schedule: &mut Schedule, event: Event) {
        if [Event::Crash, Event::Restore].contains(&event) {
            schedule.restart_with(|_| {});
            self.judge.running_since = now() + seconds(5);
        }
        let world = &mut *schedule.world();
        world.log("meanwhile", format_args!("{event:?}"));
        if !matches!(event, Event::Crash | Event::Restore | Event::WindowCloses | Event::WindowOpens) {
            self.judge.forget_first_node();
        }
        let set_template =
            |version| move |it: &mut PoolConfig| (it.version, it.tier, it.is_dedicated) = (version, 0, false);
        match event {
            Event::Deploy(app) => world.deploy(app, false),
            Event::BrokenDeploy(app) => world.deploy(app, true),
            Event::Restart(app) => world.restart_app(app),
            Event::Hpa(app, replicas) => {
                let spec = &world.apps.all[app].spec;
                if world.apps.all[app].is_replicated() && spec.volume.is_none() && spec.sickness.is_none() {
                    let healthy = replicas.min(self.judge.before[app]);
                    world.scale_app(app, replicas);
                    world.set_budget(app, healthy);
                    self.judge.before[app] = healthy;
                }
            }
            Event::Autoscaler => self.has_autoscaler = true,
            Event::Scale(more) => world.edit_pool(|pool| pool.replicas = self.cluster.pools[0].replicas + more),
            Event::Undo => world.edit_pool(set_template(self.cluster.updated_from.unwrap_or(OLD_VERSION))),
            Event::GoodTemplate => world.edit_pool(set_template("1.34.2")),
            Event::WindowCloses => world.edit_pool(|pool| pool.rollout_window = CLOSED_WINDOW),
            Event::WindowOpens => world.edit_pool(|pool| pool.rollout_window = ""),
            Event::Evacuate if world.pool.zones > 1 => {
                // An instance that has no Node in an evacuated zone is taken to be dead, and so is exempt from maxSurge.
                let starting = world.pool_machines().filter(|it| !it.has_joined()).cloned().collect::<Vec<_>>();
                starting.iter().for_each(|machine| world.audit.exempt(machine));
                world.edit_pool(|pool| pool.evacuated = ZONES[0]);
            }
            // A restore finds only the instances that have been bound to their Machines.
            Event::Restore if world.api.all(Resource::Machine).all(|it| it.has_joined() && !it.is_deleting()) => {
                world.lose_and_restore_pools();
            }
            Event::Evacuate | Event::Restore | Event::Crash => {}
        }
    }

    /// Judges the present, and does the routine work of the admin and the autoscaler. Returns whether all pools are complete.
    fn watch(&mut self, world: &mut World) -> bool {
        self.judge.observe(world);
        for pool in 0..self.cluster.pools.len() {
            let progress = world.pool_object(pool).map(|pool| pool.condition("Progressing"));
            if progress.is_some_and(|it| it["reason"] == "Canary" && it.text("/message").contains("rollout resume")) {
                world.annotate_sets(pool, annotation::CANARY_PASSED, Some("true"));
            }
        }
        let lacks_room = |app: &App| {
            let is_plain =
                app.spec.pool.is_none_or(|pool| pool == 0) && app.spec.volume.is_none() && app.is_replicated();
            is_plain && app.live().any(|pod| pod.stage == Stage::Unschedulable)
        };
        let is_idle = world.pool_machines().all(|machine| machine.has_joined());
        let may_grow = self.has_autoscaler && is_idle && world.pool.replicas < self.cluster.pools[0].replicas + 2;
        if may_grow && world.apps.all.iter().any(lacks_room) {
            world.log("autoscaler adds a node", "");
            world.edit_pool(|pool| pool.replicas += 1);
        }
        (0..self.cluster.pools.len()).all(|pool| world.is_complete(pool))
    }

    /// After a bad template, every workload is as healthy as before.
    fn check_recovery(&self, world: &mut World) {
        if self.judge.has_ended {
            return;
        }
        let progress = world.pool_object(0).unwrap().condition("Progressing");
        let must_be_back = self.cluster.updated_from.is_some()
            && self.cluster.fault != Some(Fault::Taint)
            && progress["reason"] == "WorkloadUnhealthy";
        let has_bad_node = world.apps.hosts.values().any(|host| host.is_unfit);
        // A budget that the workloads themselves have used up holds the way back too.
        let is_blocked = world.pool_machines().any(|it| it.condition("Drained")["reason"] == "DrainBlocked");
        world
            .require(!(must_be_back && has_bad_node) || is_blocked, || "miss: a node keeps the bad version".to_owned());
        let hosts = || world.apps.hosts.values();
        let has_local_volume = |name: &String| world.apps.volumes.values().any(|it| it.0 == HOSTNAME && it.1 == *name);
        // A bad node that has been given a local volume must stay, and takes the place of a good one.
        let is_for_good = |(name, host): &(&String, &Host)| {
            host.pool == Some(0) && if host.is_unfit { has_local_volume(name) } else { !host.is_cordoned }
        };
        let has_its_nodes = world.apps.hosts.iter().filter(is_for_good).count() >= world.pool.replicas;
        let is_excused = |app: &App, pod: &Pod| {
            // With all its good nodes back, the pool cannot help it if the scheduler has packed them differently.
            let volume = pod.claim.as_ref().and_then(|claim| world.apps.volumes.get(claim));
            let has_zone = volume.is_none_or(|(key, value)| {
                *key == ZONE && hosts().any(|host| host.zone == *value && !host.is_unfit && host.suits(&app.spec))
            });
            let lacks_room = world.apps.feasible_nodes(app, pod, |host| !host.is_unfit).is_empty();
            // A volume that was first bound on a bad node cannot leave it.
            let is_tied_to_bad_node = app.spec.volume == Some(Volume::Local)
                && volume.is_some_and(|(key, node)| {
                    *key == HOSTNAME && world.apps.hosts.get(node).is_some_and(|it| it.is_unfit)
                });
            let is_evacuated = !world.pool.evacuated.is_empty() && pod.place.is_none();
            // A StatefulSet makes its next pod only while all before it are Ready, which pods that keep crashing may never be.
            let awaits_itself = (app.spec.kind, app.spec.sickness) == (Kind::StatefulSet, Some(Sickness::NowAndThen))
                && app.live().all(|pod| pod.node().is_some_and(|node| !world.apps.hosts[node].is_unfit));
            let needs_other_pool = app.spec.pool.is_some_and(|pool| pool != 0);
            (pod.place.is_none() && (has_its_nodes || needs_other_pool) && has_zone && lacks_room)
                || app.revisions[pod.revision].is_broken
                || awaits_itself
                || is_tied_to_bad_node
                || is_evacuated
        };
        let harm = world.less_healthy_than(&self.judge.before, is_excused);
        world.require(harm.is_none(), || format!("miss: {}", harm.unwrap()));
    }
}
