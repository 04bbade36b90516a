//! Judges a rollout by what happened to the pods and the nodes. It reads nothing of drover's but whether a pool says
//! that it is complete, and why a Machine goes.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::generator::{Failing, Fault, Kind, Sickness, ZONE};
use crate::{
    api::time::{Time, seconds},
    process::now,
    simulation::{
        api_server::Resource,
        apps::{App, Pod, Stage, UNFIT_VERSION},
        object::KubeObject,
        world::World,
    },
};

/// drover reads pods every few seconds, and a decision takes a few writes.
const REACTION: Duration = seconds(8);
/// A pod that never becomes Ready looks like a slow one for this long after its usual start.
const LOOKS_SLOW_FOR: Duration = seconds(60);

pub struct Judge {
    /// How many healthy pods each workload had.
    pub before: Vec<usize>,
    /// When the template's fault first showed on one of its nodes.
    pub shown: Option<Time>,
    /// When it first and last showed in each revision of a workload, or under `None` on a node itself.
    sightings: BTreeMap<Option<(usize, usize)>, (Time, Time)>,
    /// The revisions of each workload that have been Ready on a good node.
    have_worked: BTreeSet<(usize, usize)>,
    /// When drover last began to run.
    pub running_since: Time,
    /// How many good nodes a fault may cost that shows on the first node.
    allowance: Option<usize>,
    /// The good nodes that have gone for the bad template.
    pub lost: BTreeSet<String>,
    pub has_ended: bool,
}

impl World {
    /// Whether the pod works, and will go on doing so as well as it would on any node.
    fn is_healthy(&self, index: usize, pod: &Pod) -> bool {
        let works_by_itself =
            matches!(self.apps.all[index].failing_by_itself(pod), None | Some(Failing::NowAndThen(_)));
        pod.started.is_some() && works_by_itself && self.apps.failing_by_template(index, pod).is_none()
    }

    pub fn health(&self) -> Vec<usize> {
        let healthy = |(index, app): (usize, &App)| app.live().filter(|pod| self.is_healthy(index, pod)).count();
        self.apps.all.iter().enumerate().map(healthy).collect()
    }

    pub fn is_stranded_by_evacuation(&self, pod: &Pod) -> bool {
        let volume = pod.claim.as_ref().and_then(|claim| self.apps.volumes.get(claim));
        pod.place.is_none() && volume.is_some_and(|(key, value)| *key == ZONE && value == self.pool.evacuated)
    }

    /// Whether the pod has shown the template's fault.
    fn shows_fault(&self, index: usize, pod: &Pod) -> bool {
        let app = &self.apps.all[index];
        let is_late = |started| now() >= started + seconds(2 * app.spec.start_seconds) + LOOKS_SLOW_FOR;
        match (self.apps.failing_by_template(index, pod), app.failing_by_itself(pod), pod.stage) {
            (Some(Failing::NeverReady), None, _) => pod.started.is_some_and(is_late),
            (
                Some(_),
                None,
                Stage::BackingOff { .. } | Stage::Running { runs: 1.., .. } | Stage::Ready { runs: 1.., .. },
            ) => true,
            _ => false,
        }
    }

    /// A workload that is less healthy than it was, unless the cluster could not have it otherwise.
    pub fn less_healthy_than(&self, before: &[usize], is_excused: impl Fn(&App, &Pod) -> bool) -> Option<String> {
        let health = self.health();
        self.apps.all.iter().enumerate().find_map(|(index, app)| {
            let is_in_service = |pod: &&Pod| pod.node().is_some_and(|node| !self.apps.hosts[node].is_cordoned);
            let is_short = match app.spec.kind {
                Kind::Job => false,
                Kind::DaemonSet => app.live().filter(is_in_service).any(|pod| {
                    app.failing_by_itself(pod).is_none() && self.apps.failing_by_template(index, pod).is_some()
                }),
                _ => {
                    let sick = app.live().filter(|pod| pod.is_sick).count();
                    health[index] < before[index].min(app.spec.replicas.saturating_sub(sick))
                }
            };
            let is_short = is_short && !app.live().any(|pod| is_excused(app, pod));
            is_short.then(|| format!("{} has {} healthy pods, and had {}", app.spec.name, health[index], before[index]))
        })
    }
}

impl Judge {
    /// Call it as the template is changed.
    pub fn new(world: &World) -> Self {
        let (apps, pool) = (&world.apps, &world.pool);
        let serving =
            || apps.all.iter().enumerate().flat_map(|(index, app)| app.live().map(move |pod| (index, app, pod)));
        let is_in_pool = |pod: &Pod| pod.node().is_some_and(|node| apps.hosts[node].pool == Some(0));
        let mut at_stake = serving().filter(|(index, app, pod)| {
            is_in_pool(pod)
                && world.is_healthy(*index, pod)
                && app.spec.sickness.is_none()
                && app.spec.kind != Kind::Job
        });
        let fits_elsewhere = |app: &App| apps.hosts.values().any(|host| host.pool != Some(0) && host.suits(&app.spec));
        let shows_on_first_node = |(index, app, _): (usize, &App, &Pod)| match apps.fault {
            Some(Fault::Pods(Failing::AtOnce | Failing::NeverReady, Some(only))) => {
                only == index && !app.is_replicated()
            }
            Some(Fault::Condition(_, after)) => after == 0,
            _ if !app.is_replicated() || fits_elsewhere(app) => false,
            Some(Fault::Label) => app.spec.needs_label,
            Some(Fault::Taint) => !app.spec.tolerates_everything,
            Some(Fault::Gpu) => app.spec.needs_gpu,
            _ => false,
        };
        // Where every pod fails and nothing steers it, the first pod that moves shows the fault.
        let is_plain = |app: &App| {
            let spec = &app.spec;
            spec.volume.is_none() && spec.spreading.is_none() && !spec.tolerates_everything && spec.sickness.is_none()
        };
        let fails_all = matches!(apps.fault, Some(Fault::Pods(Failing::AtOnce | Failing::NeverReady, None)))
            && apps.all.iter().all(|app| is_plain(app) && !fits_elsewhere(app) && app.serving() >= app.spec.replicas)
            && at_stake.clone().any(|(_, app, _)| app.is_replicated());
        let unavailable: usize = pool.strategy.1.parse().unwrap();
        let allowance = match pool.strategy.0 {
            _ if apps.spares_first_image => None,
            "0" => at_stake.any(shows_on_first_node).then_some(unavailable),
            _ => (fails_all || at_stake.any(shows_on_first_node)).then_some(0),
        };
        Self {
            before: world.health(),
            shown: None,
            sightings: BTreeMap::new(),
            have_worked: BTreeSet::new(),
            running_since: now(),
            allowance,
            lost: BTreeSet::new(),
            has_ended: false,
        }
    }

    /// The admin has changed what runs where, so the first node may no longer show the fault.
    pub fn forget_first_node(&mut self) {
        self.allowance = None;
    }

    pub fn observe(&mut self, world: &mut World) {
        if world.pool.version != UNFIT_VERSION || self.has_ended {
            return;
        }
        self.note_sightings(world);
        let shown = self.sightings.values().map(|(first, _)| *first).min();
        if std::mem::replace(&mut self.shown, shown).is_none() && shown.is_some() {
            world.log("fault shows", "");
        }
        let should_know = self.shown.is_some_and(|shown| now() > shown.max(self.running_since) + REACTION);
        for machine in world.api.list(Resource::Machine) {
            let is_good =
                machine.label("pool") == Some("pool") && machine.text("/spec/versions/kubelet") != UNFIT_VERSION;
            let is_updated =
                machine.removed_for() == Some("InPlaceUpdate") && machine.text("/status/disruption/step") == "Updating";
            if is_good && is_updated && self.lost.insert(machine.text("/status/update/id").to_owned()) {
                world.require(!should_know, || {
                    format!("miss: {} was updated after the fault had shown", machine.name())
                });
            }
            let is_rolled = machine.is_deleting() && machine.has_joined() && machine.removed_for() == Some("Rollout");
            if is_good && is_rolled && self.lost.insert(machine.name().to_owned()) {
                let (name, node) = (machine.name(), machine.text("/status/nodeRef/name"));
                world.require(!should_know, || format!("miss: {name} went after the fault had shown"));
                let is_allowed = self.allowance.is_none_or(|most| self.lost.len() <= most);
                world.require(is_allowed, || format!("miss: {name} went, although the first node showed the fault"));
                let failed = self.app_that_failed_to_move(world, node);
                world.require(failed.is_none(), || {
                    format!("miss: {name} went before {} worked on a new node", failed.unwrap())
                });
            }
        }
        if world.is_complete(0) {
            self.has_ended = true;
            world.require(!should_know, || "miss: the pool is complete, although the fault has shown".to_owned());
        }
    }

    fn note_sightings(&mut self, world: &World) {
        let apps = &world.apps;
        let has_faulty_node = apps.hosts.values().any(|host| host.faulty_since.is_some());
        let mut seen = Vec::from_iter(has_faulty_node.then_some(None));
        for (index, app) in apps.all.iter().enumerate() {
            let failing = app.live().filter(|pod| world.shows_fault(index, pod));
            // A workload may have as many unready pods as before, and nobody can tell which those are.
            let unready_before = if app.is_replicated() { self.unready_before(index, app) } else { 0 };
            let works_on_good_nodes = app.is_replicated() || self.before[index] > 0;
            if app.spec.kind != Kind::Job && works_on_good_nodes && failing.clone().count() > unready_before {
                seen.extend(failing.map(|pod| Some((index, pod.revision))));
            }
            let is_on_good_node =
                |pod: &&Pod| pod.node().and_then(|it| apps.hosts.get(it)).is_some_and(|it| !it.is_unfit);
            let working = app.live().filter(|pod| pod.is_serving()).filter(is_on_good_node);
            self.have_worked.extend(working.map(|pod| (index, pod.revision)));
        }
        seen.into_iter().for_each(|what| self.sightings.entry(what).or_insert((now(), now())).1 = now());
        // A deploy or an evacuation can take a revision away before anybody could see it fail, or could tell that it was not
        // broken itself. A node's fault can begin as its instance is being terminated.
        self.sightings.retain(|what, (first, last)| {
            what.map_or(has_faulty_node || *last >= *first + REACTION, |(index, revision)| {
                let app = &apps.all[index];
                let is_there = revision + 1 == app.revisions.len() || app.live().any(|pod| pod.revision == revision);
                let is_stranded = app.live().any(|pod| world.is_stranded_by_evacuation(pod));
                (is_there && !is_stranded)
                    || (self.have_worked.contains(&(index, revision)) && *last >= *first + REACTION)
            })
        });
    }

    fn unready_before(&self, index: usize, app: &App) -> usize {
        app.first_replicas.saturating_sub(self.before[index]) + usize::from(app.spec.sickness == Some(Sickness::OnePod))
    }

    /// A workload whose pod from this Node has gone to a new node on which it can never be Ready.
    fn app_that_failed_to_move(&self, world: &World, node: &str) -> Option<String> {
        let has_failed = |(index, app): &(usize, &App)| {
            let is_doomed = |pod: &&Pod| {
                matches!(world.apps.failing_by_template(*index, pod), Some(Failing::AtOnce | Failing::NeverReady))
                    && app.failing_by_itself(pod).is_none()
                    && pod.place.as_ref().is_some_and(|(_, since)| now() > *since + REACTION)
            };
            let doomed = app.live().filter(is_doomed).count();
            app.is_replicated() && app.evicted_from.contains(node) && doomed > self.unready_before(*index, app)
        };
        world.apps.all.iter().enumerate().find(has_failed).map(|(_, app)| app.spec.name.clone())
    }
}
