//! Faults that last until an admin acts, each with what drover must do meanwhile.
//!
//! Each is a test of its own. A random schedule may also play one from the list below after its fleet has converged.

mod accidents;
mod capacity;
mod causes;
mod choices;
mod drains;
mod health_gate;
mod holds;
mod images;
mod in_place;
mod isolation;
mod joining;
mod notices;
mod repair;
mod restore;
mod rollouts;
mod sizing;
mod spares;
mod zones;

use std::collections::BTreeSet;

use restore::a_restore_replaces_no_node;
use rollouts::*;
use serde_json::{Value, json};
use strum::VariantArray;

use super::{
    admin::{Credentials, KEYS_SECRET, POOL, PoolConfig},
    api_server::Resource,
    faults::{Outage, Policy, REFUSABLE, Temporary},
    kubelets::BROKEN_VERSION,
    object::KubeObject,
    process::JOIN_TIMEOUT,
    schedule::{self, Schedule},
    tests::assert_passed,
    world::{NAMESPACE, World},
};
use crate::api::{
    names::{annotation, label},
    object::Key,
    time::{minutes, seconds},
};

/// Declares the scenarios, each with the number of seeds on which its test runs it.
macro_rules! scenarios {
    ($($name:ident: $seeds:literal),* $(,)?) => {
        #[allow(non_camel_case_types, reason = "each variant is named after its function")]
        #[derive(Clone, Copy, Debug, VariantArray)]
        pub enum Scenario { $($name),* }

        impl Scenario {
            /// Starts and ends with a pool that has converged.
            pub async fn play(self, schedule: &mut Schedule) {
                schedule.world().log("scenario", format_args!("{self:?}"));
                match self { $(Self::$name => $name(schedule).await),* }
                schedule.world().end_faults();
                schedule.converge().await;
            }
        }

        mod each {
            $(#[test]
            fn $name() {
                super::test($seeds, async |schedule| super::Scenario::$name.play(schedule).await);
            })*
        }
    };
}

scenarios! {
    a_webhook_that_alters_templates_causes_one_set: 2,
    a_lost_credentials_secret_is_named_on_the_pool: 2,
    a_refused_request_is_named_on_the_pool: 28,
    machines_of_orphaned_sets_are_adopted: 4,
    errors_that_pass_fail_no_machine: 4,
    revoked_keys_of_an_old_template_are_not_used: 2,
    machines_of_another_controller_are_scaled_down: 4,
    failing_listings_back_off_while_look_ups_work: 2,
    edits_take_effect_after_a_restore_of_etcd: 4,
    timeouts_restart_after_an_outage_of_etcd: 4,
    a_launch_reply_that_is_cut_short_launches_nothing_twice: 4,
    one_empty_description_fails_no_machine: 2,
    termination_protection_is_named_on_the_pool: 2,
    a_node_name_that_is_taken_is_named_on_the_pool: 2,
    the_autoscaler_takes_no_working_node_from_a_stuck_rollout: 20,
    a_bad_rollout_costs_no_node: 24,
    a_deletion_finishes_after_its_credentials_secret_has_gone: 4,
    a_pool_rolls_while_every_api_request_takes_two_seconds: 4,
    a_restore_replaces_no_node: 4,
}

/// Plays a scenario once for each seed, on a pool that has converged.
fn test(seeds: u64, play: impl AsyncFn(&mut Schedule)) {
    for seed in 0..seeds {
        let outcome = schedule::run(seed, async |schedule| {
            schedule.world().edit_pool(|pool| pool.has_max_age = false);
            // A scenario that has several cases takes them in turn.
            schedule.world().case = seed as usize;
            schedule.converge().await;
            play(schedule).await;
        });
        assert_passed(seed, &outcome);
    }
}

impl World {
    /// Whether the pool's Progressing or Warning condition has this reason, and these words in its message.
    fn pool_says(&self, reason: &str, words: &str) -> bool {
        let conditions = self
            .deployment()
            .iter()
            .flat_map(|pool| ["Progressing", "Warning"].map(|it| pool.condition(it)))
            .collect::<Vec<_>>();
        conditions.iter().any(|condition| condition["reason"] == reason && condition.text("/message").contains(words))
    }

    /// The condition has the reason of the first warning only, and the messages of all.
    fn pool_warns(&self, words: &str) -> bool {
        self.deployment().is_some_and(|pool| pool.condition("Warning").text("/message").contains(words))
    }

    /// Whether an earlier fault has left an instance without a Machine. Call it on a fleet that has converged.
    fn has_orphan(&self) -> bool {
        self.alive().len() != self.api.all(Resource::Machine).count()
    }

    fn pool_instances(&self) -> BTreeSet<String> {
        self.pool_machines().filter_map(|machine| machine.instance_id().map(str::to_owned)).collect()
    }

    /// Whether the Event for the end of this instance names the cause.
    fn was_removed_for(&self, instance: &str, cause: &str) -> bool {
        let words = [format!("was removed ({cause})"), format!("instance {instance},")];
        self.api.all(Resource::Event).any(|event| words.iter().all(|it| event.text("/message").contains(it)))
    }

    pub fn machine_of(&self, instance: &str) -> Value {
        let machine = self.api.all(Resource::Machine).find(|machine| machine.instance_id() == Some(instance));
        machine.map(|machine| Value::clone(machine)).unwrap_or_default()
    }

    fn is_cordoned(&self, instance: &str) -> bool {
        self.node_of(instance).is_some_and(|node| node["spec"]["unschedulable"] == true)
    }

    fn has_pod(&self, key: &Key) -> bool {
        self.api.get(Resource::Pod, key).is_some_and(|pod| !pod.is_deleting())
    }

    /// Sets what [`PoolConfig`] has no field for. It lasts until the pool is applied again.
    fn patch_pool(&mut self, patch: Value) {
        self.api.patch(Resource::MachineDeployment, &Key::new(NAMESPACE, POOL), "", &patch).unwrap();
    }

    fn annotate_pool(&mut self, name: &str, value: &str) {
        self.patch_pool(json!({"metadata": {"annotations": {name: value}}}));
    }
}

async fn change_pool(schedule: &mut Schedule, edit: impl FnOnce(&mut PoolConfig)) {
    schedule.world().edit_pool(edit);
    schedule.converge().await;
}

/// Returns the instances of a pool that has the default strategy and no policy.
async fn default_pool(schedule: &mut Schedule, replicas: usize, edit: impl FnOnce(&mut PoolConfig)) -> Vec<String> {
    schedule.restart_with(|flags| flags.has_drain_timeout = false);
    change_pool(schedule, |pool| {
        (pool.replicas, pool.strategy, pool.min_ready_seconds, pool.canary) = (replicas, ("1", "0"), 0, "");
        (pool.has_gate, pool.has_repair, pool.is_autoscaled) = (false, false, false);
        edit(pool);
    })
    .await;
    schedule.run_for(seconds(10)).await;
    schedule.world().pool_instances().into_iter().collect()
}

async fn a_webhook_that_alters_templates_causes_one_set(schedule: &mut Schedule) {
    let created_before = schedule.world().count("webhook alters a template");
    schedule.world().faults.alters_templates = true;
    schedule.world().edit_pool(|pool| pool.version = "1.34.1");
    for replicas in 1..=5 {
        schedule.run_for(seconds(10)).await;
        schedule.world().edit_pool(|pool| pool.replicas = replicas);
    }
    let has_one_set = |world: &World| {
        world.count("webhook alters a template") == created_before + 1 && world.pool_says("TemplateAltered", "")
    };
    schedule.expect(minutes(1), "one set is made, and the pool says TemplateAltered", has_one_set).await;
    schedule.world().faults.alters_templates = false;
    schedule.world().edit_pool(|pool| pool.version = "1.34.2");
}

async fn a_lost_credentials_secret_is_named_on_the_pool(schedule: &mut Schedule) {
    change_pool(schedule, |pool| (pool.replicas, pool.credentials) = (2, Credentials::FromSecret)).await;
    schedule.world().delete_keys();
    let warns = |world: &World| world.pool_says("CredentialsMissing", KEYS_SECRET);
    schedule.expect(minutes(6), "the pool's warning names the Secret", warns).await;
}

async fn a_refused_request_is_named_on_the_pool(schedule: &mut Schedule) {
    change_pool(schedule, |pool| pool.replicas = 2).await;
    schedule.run_for(seconds(10)).await;
    {
        let mut world = schedule.world();
        let (refuses, code) = (REFUSABLE[world.case % REFUSABLE.len()], world.rng.one_of(&[403, 422]));
        // On EKS, drover has nothing to do with certificate requests.
        if world.pool.is_on_eks && refuses.1 == Resource::Csr {
            return;
        }
        world.faults.policy = Temporary::new(Policy { refuses, code }, minutes(60));
        world.edit_pool(|pool| (pool.replicas, pool.version) = (3, "1.34.1"));
    }
    let says_why = |world: &World| {
        ["KubernetesRefused", "DrainBlocked"].iter().any(|reason| world.pool_says(reason, "policy.example.com"))
    };
    schedule.expect(minutes(4), "the pool quotes the refusal", says_why).await;
}

async fn machines_of_orphaned_sets_are_adopted(schedule: &mut Schedule) {
    change_pool(schedule, |pool| (pool.replicas, pool.is_in_place) = (2, true)).await;
    change_pool(schedule, |pool| pool.tier += 1).await;
    let instances = schedule.world().pool_instances();
    {
        let mut world = schedule.world();
        for set in world.api.list(Resource::MachineSet).iter().filter(|set| set.owner_uid().is_some()) {
            world.api.delete(Resource::MachineSet, &set.key(), &json!({"propagationPolicy": "Orphan"})).unwrap();
        }
        // The controller may hear that the sets are gone before it hears that their Machines have no owner.
        if world.case % 2 == 1 {
            let until = tokio::time::Instant::now() + seconds(20);
            world.processes.iter_mut().for_each(|process| _ = process.stalls.insert(Resource::Machine, until));
        }
    }
    schedule.run_for(minutes(1)).await;
    let is_adopted = |world: &World| world.unconverged().is_none() && world.pool_instances() == instances;
    schedule.expect(minutes(1), "the pool has the same instances", is_adopted).await;
}

async fn errors_that_pass_fail_no_machine(schedule: &mut Schedule) {
    change_pool(schedule, |pool| (pool.replicas, pool.is_autoscaled) = (0, true)).await;
    schedule.world().faults.loss_percent = 25;
    schedule.world().edit_pool(|pool| pool.replicas = 4);
    schedule.run_for(minutes(2)).await;
}

async fn revoked_keys_of_an_old_template_are_not_used(schedule: &mut Schedule) {
    change_pool(schedule, |pool| (pool.replicas, pool.credentials) = (1, Credentials::Inline(0))).await;
    change_pool(schedule, |pool| pool.credentials = Credentials::Inline(1)).await;
    schedule.run_for(minutes(1)).await;
    schedule.world().ec2.revoked_keys.insert("inline-0".to_owned());
    let calls_before = schedule.world().count("call with revoked keys");
    schedule.run_for(minutes(12)).await;
    let mut world = schedule.world();
    let calls = world.count("call with revoked keys") - calls_before;
    // An account stays open for as long as it shows an orphan.
    let is_excused = world.has_orphan();
    world.require(calls == 0 || is_excused, || format!("{calls} calls were made with the old keys"));
}

async fn machines_of_another_controller_are_scaled_down(schedule: &mut Schedule) {
    let mut manifest = schedule.world().pool.manifest("foreign");
    let metadata = &mut manifest["spec"]["template"]["metadata"];
    match schedule.world().case % 2 {
        0 => metadata["labels"][label::CONTROLLER] = "other".into(),
        _ => metadata["annotations"][annotation::INITIALIZERS] = "other".into(),
    }
    for replicas in [2, 0] {
        manifest["spec"]["replicas"] = replicas.into();
        schedule.world().apply(Resource::MachineDeployment, manifest.clone());
        let has_size = |world: &World| {
            world.api.all(Resource::Machine).filter(|machine| machine.label("pool") == Some("foreign")).count()
                == replicas
        };
        schedule.expect(minutes(1), &format!("the pool has {replicas} Machines"), has_size).await;
    }
    schedule.world().api.delete(Resource::MachineDeployment, &Key::new(NAMESPACE, "foreign"), &Value::Null).unwrap();
}

async fn failing_listings_back_off_while_look_ups_work(schedule: &mut Schedule) {
    change_pool(schedule, |pool| pool.replicas = 1).await;
    schedule.world().faults.fails_listings = true;
    // An instance that is not visible yet is looked up again and again.
    schedule.world().faults.read_lag = minutes(5);
    schedule.run_for(minutes(2)).await;
    let failures_before = schedule.world().count("listing fails");
    schedule.world().edit_pool(|pool| pool.replicas = 4);
    schedule.run_for(minutes(2)).await;
    let mut world = schedule.world();
    let accounts: BTreeSet<_> = world.ec2.instances.values().map(|instance| &instance.account).collect();
    let (failures, most) = (world.count("listing fails") - failures_before, 5 * accounts.len() as u64);
    world.require(failures <= most, || format!("{failures} listings were tried in two minutes"));
}

async fn edits_take_effect_after_a_restore_of_etcd(schedule: &mut Schedule) {
    let has_leader_election = schedule.world().case % 2 == 1;
    schedule.restart_with(|flags| flags.has_leader_election = has_leader_election);
    schedule.world().back_up_etcd();
    change_pool(schedule, |pool| (pool.replicas, pool.tier) = (5, pool.tier + 1)).await;
    let backup = schedule.world().faults.backup.take().unwrap();
    schedule.world().restore_etcd(backup);
    schedule.run_for(minutes(1)).await;
    schedule.world().edit_pool(|pool| pool.replicas = 2);
    let is_seen = |world: &World| {
        world.deployment().is_some_and(|pool| pool["status"]["observedGeneration"] == pool["metadata"]["generation"])
    };
    schedule.expect(minutes(1), "the controller sees the edit", is_seen).await;
}

async fn timeouts_restart_after_an_outage_of_etcd(schedule: &mut Schedule) {
    schedule.restart_with(|flags| flags.has_drain_timeout = true);
    change_pool(schedule, |pool| (pool.replicas, pool.strategy) = (2, ("1", "0"))).await;
    schedule.run_for(seconds(10)).await;
    {
        let mut world = schedule.world();
        let machine = world.pool_machines().next().cloned().unwrap_or_default();
        world.toggle_budget(machine.instance_id().unwrap_or_default());
        _ = world.api.delete(Resource::Machine, &machine.key(), &Value::Null);
        world.edit_pool(|pool| pool.version = BROKEN_VERSION);
    }
    schedule.run_for(seconds(30)).await;
    schedule.world().start_outage(Outage::Etcd, JOIN_TIMEOUT + minutes(1));
    schedule.run_for(JOIN_TIMEOUT + minutes(2)).await;
    schedule.world().edit_pool(PoolConfig::upgrade);
}

async fn a_launch_reply_that_is_cut_short_launches_nothing_twice(schedule: &mut Schedule) {
    change_pool(schedule, |pool| (pool.replicas, pool.zones) = (0, 1)).await;
    schedule.world().faults.cuts_next_launch_reply = true;
    change_pool(schedule, |pool| pool.replicas = 3).await;
}

async fn one_empty_description_fails_no_machine(schedule: &mut Schedule) {
    change_pool(schedule, |pool| (pool.replicas, pool.has_repair) = (2, false)).await;
    // For its first ten minutes, an instance may be missing from EC2's answers in any case.
    schedule.run_for(minutes(11)).await;
    schedule.world().kubelets.values_mut().for_each(|kubelet| kubelet.is_unreachable = true);
    schedule.run_for(seconds(10)).await;
    schedule.world().cut_ec2_replies();
    schedule.run_for(minutes(3)).await;
}

async fn termination_protection_is_named_on_the_pool(schedule: &mut Schedule) {
    change_pool(schedule, |pool| pool.replicas = 3).await;
    let protected = schedule.world().pool_instances().pop_first().unwrap_or_default();
    schedule.world().faults.protected_instances.insert(protected.clone());
    schedule.world().edit_pool(|pool| pool.replicas = 0);
    let is_alone = |world: &World| {
        world.pool_instances() == [protected.clone()].into() && world.pool_says("AWSRefused", "OperationNotPermitted")
    };
    schedule.expect(minutes(2), "only the protected instance stays, and the pool says why", is_alone).await;
}

async fn a_node_name_that_is_taken_is_named_on_the_pool(schedule: &mut Schedule) {
    change_pool(schedule, |pool| pool.replicas = 0).await;
    let name = Key::new("", format!("ip-{}", schedule.world().ec2.next_host()));
    schedule.world().apply(Resource::Node, json!({"metadata": name}));
    schedule.world().edit_pool(|pool| pool.replicas = 1);
    // A pool without nodes converges without a controller, which may still be waiting for a lost reply to a listing.
    schedule.expect(minutes(3), "the pool names the Node", |world| world.pool_says("NodeNameTaken", &name.name)).await;
    _ = schedule.world().api.delete(Resource::Node, &name, &Value::Null);
}

async fn a_deletion_finishes_after_its_credentials_secret_has_gone(schedule: &mut Schedule) {
    change_pool(schedule, |pool| (pool.replicas, pool.credentials) = (2, Credentials::FromSecret)).await;
    schedule.run_for(minutes(6)).await;
    schedule.world().delete_keys();
    let delay = [seconds(0), minutes(6)][schedule.world().case % 2];
    schedule.run_for(delay).await;
    schedule.world().edit_pool(|pool| pool.replicas = 0);
    schedule.expect(minutes(2), "the Machines go", |world| world.pool_machines().next().is_none()).await;
}

async fn a_pool_rolls_while_every_api_request_takes_two_seconds(schedule: &mut Schedule) {
    schedule.restart_with(|flags| flags.has_leader_election = true);
    schedule.world().faults.is_slow = true;
    schedule.world().edit_pool(|pool| (pool.replicas, pool.version) = (3, "1.34.1"));
    schedule.expect(minutes(20), "the pool is rolled", |world| world.unconverged().is_none()).await;
}
