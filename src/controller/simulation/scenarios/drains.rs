//! The safeguards of a drain. Most scenarios try each way in which a node leaves.

use serde_json::{Value, json};

use super::{causes::Way, default_pool, repair::nothing_changes, test};
use crate::{
    api::{
        names::{annotation, label},
        object::Key,
        time::{minutes, seconds},
    },
    simulation::{
        admin::PoolConfig,
        api_server::{Resource, Verb},
        faults::{Policy, Temporary},
        kubelets::POD_NAMESPACE,
        object::KubeObject,
        world::{NAMESPACE, World},
    },
};

fn undisruptable(value: &str) -> Value {
    json!({"metadata": {"annotations": {annotation::DO_NOT_DISRUPT[1]: value}}})
}

fn with_grace_period(length: u64, mut pod: Value) -> Value {
    pod["spec"]["terminationGracePeriodSeconds"] = length.into();
    pod
}

/// A pod under the budget that [`World::toggle_budget`] makes.
fn budgeted(instance: &str) -> Value {
    json!({"metadata": {"labels": {"app": instance}}})
}

#[test]
fn a_do_not_disrupt_pod_that_arrives_just_before_the_cordon_stays() {
    test(Way::CHOSEN_BY_DROVER, async |schedule| {
        let (way, instance) = Way::prepare(schedule).await;
        let pod = Key::new(POD_NAMESPACE, format!("{instance}.late"));
        schedule.world().faults.late_pod = Some(undisruptable("true"));
        way.start(schedule, &instance).await;
        schedule.run_for(minutes(3)).await;
        let stays = |world: &World| world.has_pod(&pod) && world.pool_says("DoNotDisrupt", &pod.name);
        schedule.expect(seconds(5), "the pod stays, and the pool names it", stays).await;
        _ = schedule.world().api.delete(Resource::Pod, &pod, &Value::Null);
        way.finish(schedule, &instance).await;
    });
}

#[test]
fn do_not_disrupt_with_a_duration_holds_for_that_long_after_the_pods_start() {
    test(Way::CHOSEN_BY_DROVER, async |schedule| {
        let (way, instance) = Way::prepare(schedule).await;
        let pod = schedule.world().add_pod(&instance, "job", undisruptable("0.25h"));
        let end = tokio::time::Instant::now() + minutes(15) - seconds(10);
        way.start(schedule, &instance).await;
        schedule.run_for(end - tokio::time::Instant::now()).await;
        schedule.expect(seconds(1), "the pod stays", |world| world.has_pod(&pod)).await;
        schedule.expect(minutes(2), "the pod is evicted", |world| !world.has_pod(&pod)).await;
    });
}

#[test]
fn deleting_the_machine_overrides_do_not_disrupt() {
    test(Way::CHOSEN_BY_DROVER, async |schedule| {
        let (way, instance) = Way::prepare(schedule).await;
        schedule.world().add_pod(&instance, "job", undisruptable("true"));
        way.start(schedule, &instance).await;
        schedule.expect(minutes(1), "the pool waits", |world| world.pool_says("DoNotDisrupt", "job")).await;
        Way::MachineDeleted.start(schedule, &instance).await;
        Way::MachineDeleted.finish(schedule, &instance).await;
    });
}

#[test]
fn after_a_timeout_ends_do_not_disrupt_a_budget_has_its_time_and_each_pod_its_grace_period() {
    test(Way::CHOSEN_BY_DROVER, async |schedule| {
        let (way, instance) = Way::prepare(schedule).await;
        schedule.restart_with(|flags| flags.has_drain_timeout = true);
        schedule.world().add_pod(&instance, "job", with_grace_period(200, undisruptable("true")));
        let broker = schedule.world().add_pod(&instance, "broker", with_grace_period(300, budgeted(&instance)));
        schedule.world().toggle_budget(&instance);
        way.start(schedule, &instance).await;
        schedule.expect(minutes(3), "the drain begins", |world| world.is_cordoned(&instance)).await;
        schedule.run_for(seconds(50)).await;
        schedule.expect(seconds(1), "the budget holds", |world| world.has_pod(&broker)).await;
        way.finish(schedule, &instance).await;
    });
}

#[test]
fn a_long_grace_period_leaves_a_budget_half_of_the_timeout() {
    test(Way::ALL, async |schedule| {
        let (way, instance) = Way::prepare(schedule).await;
        schedule.restart_with(|flags| flags.has_drain_timeout = true);
        // The new process may have to wait for the Lease.
        schedule.run_for(seconds(20)).await;
        let broker = schedule.world().add_pod(&instance, "broker", with_grace_period(600, budgeted(&instance)));
        schedule.world().toggle_budget(&instance);
        way.start(schedule, &instance).await;
        schedule.run_for(seconds(50)).await;
        schedule.expect(seconds(1), "the budget holds", |world| world.has_pod(&broker)).await;
        schedule.expect(seconds(20), "the pod is deleted", |world| !world.has_pod(&broker)).await;
        way.finish(schedule, &instance).await;
    });
}

#[test]
fn a_spot_warning_is_a_deadline_for_budgets() {
    test(4, async |schedule| {
        let instance = default_pool(schedule, 1, |pool| pool.is_spot = true).await.remove(0);
        let pod = schedule.world().add_pod(&instance, "web", with_grace_period(30, budgeted(&instance)));
        schedule.world().add_pod(&instance, "job", undisruptable("true"));
        schedule.world().toggle_budget(&instance);
        schedule.world().warn_spot_instance(&instance);
        schedule.run_for(seconds(55)).await;
        schedule.expect(seconds(1), "the budget holds", |world| world.has_pod(&pod)).await;
        let has_stopped = |it: &World| it.api.get(Resource::Pod, &pod).is_none() && it.alive().contains(&instance);
        schedule.expect(minutes(1), "the pod stops before the instance ends", has_stopped).await;
    });
}

#[test]
fn a_critical_pod_waits_for_stopping_pods_and_only_a_minute_for_refused_ones() {
    test(Way::ALL, async |schedule| {
        let (way, instance) = Way::prepare(schedule).await;
        let critical = schedule.world().add_pod(&instance, "dns", json!({"spec": {"priority": 2_000_000_000}}));
        schedule.world().add_pod(&instance, "slow", with_grace_period(120, json!({})));
        schedule.world().toggle_budget(&instance);
        way.start(schedule, &instance).await;
        schedule.run_for(seconds(110)).await;
        schedule.expect(seconds(1), "the critical pod stays", |world| world.has_pod(&critical)).await;
        schedule.expect(minutes(2), "the critical pod goes", |world| !world.has_pod(&critical)).await;
        schedule.world().toggle_budget(&instance);
        way.finish(schedule, &instance).await;
    });
}

#[test]
fn a_new_no_execute_taint_is_rolled_out_within_the_budget() {
    test(2, async |schedule| {
        default_pool(schedule, 3, |pool| pool.is_in_place = true).await;
        schedule.world().start_workload(3, true);
        schedule.expect(minutes(1), "the application runs", World::is_workload_whole).await;
        schedule.world().edit_pool(|pool| pool.is_dedicated = true);
        let is_short = schedule.run_until(minutes(10), |world| world.apps.all[0].serving() < 2).await;
        schedule.world().require(!is_short, || "pods were evicted past their budget".to_owned());
        schedule.expect(seconds(5), "the rollout waits", |world| world.pool_says("DrainBlocked", "budget")).await;
    });
}

#[test]
fn an_instance_outlasts_its_traffic_and_its_volumes() {
    test(Way::ALL, async |schedule| {
        let (way, instance) = Way::prepare(schedule).await;
        let attachment = Key::new("", "data");
        {
            let world = &mut *schedule.world();
            let node = world.node_of(&instance).unwrap().name().to_owned();
            let volumes = json!([{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]);
            world.add_pod(&instance, "db", json!({"spec": {"volumes": volumes}}));
            world.apply(Resource::VolumeAttachment, json!({"metadata": attachment, "spec": {"nodeName": node}}));
            world.apply(
                Resource::Service,
                json!({"metadata": Key::new(NAMESPACE, "web"), "spec": {"type": "NodePort"}}),
            );
        }
        way.start(schedule, &instance).await;
        for reason in ["LeavingLoadBalancers", "WaitingForVolumes"] {
            let waits = |world: &World| {
                let node = world.node_of(&instance);
                world.machine_of(&instance).condition("Terminated")["reason"] == reason
                    && node.is_some_and(|node| node.label(label::EXCLUDE_FROM_LOAD_BALANCERS).is_some())
            };
            schedule.expect(minutes(1), &format!("the Machine reports {reason}"), waits).await;
        }
        _ = schedule.world().api.delete(Resource::VolumeAttachment, &attachment, &Value::Null);
        way.finish(schedule, &instance).await;
    });
}

#[test]
fn hooks_hold_a_removal_before_and_after_the_drain() {
    test(Way::CHOSEN_BY_DROVER + 1, async |schedule| {
        let hooks = ["pre-drain.hook.drover/backup", "pre-terminate.hook.drover/audit"];
        let (way, instance) = Way::prepare(schedule).await;
        let machine = schedule.world().machine_of(&instance);
        hooks.iter().for_each(|hook| schedule.world().annotate(&machine, hook, Some("")));
        way.start(schedule, &instance).await;
        for (hook, is_drained) in hooks.into_iter().zip([false, true]) {
            schedule.run_for(minutes(1)).await;
            let waits = |it: &World| it.pool_says("HookPending", hook) && it.is_cordoned(&instance) == is_drained;
            schedule.expect(seconds(5), &format!("{hook} holds the removal"), waits).await;
            schedule.world().annotate(&machine, hook, None);
        }
        way.finish(schedule, &instance).await;
    });
}

#[test]
fn a_blocked_node_goes_last_and_its_drain_can_be_paused_and_undone() {
    test(3, async |schedule| {
        let instances = default_pool(schedule, 3, |_| {}).await;
        let (blocked, version) = {
            let world = schedule.world();
            (&instances[world.case], world.pool.version)
        };
        schedule.world().toggle_budget(blocked);
        schedule.world().edit_pool(PoolConfig::upgrade);
        let is_last =
            |it: &World| it.is_cordoned(blocked) && instances.iter().filter(|id| it.alive().contains(*id)).count() == 1;
        schedule.expect(minutes(10), "the blocked node is the last", is_last).await;

        schedule.world().edit_pool(|pool| pool.is_paused = true);
        schedule.expect(minutes(1), "the drain pauses", |world| world.pool_says("Paused", "is paused")).await;
        schedule.world().toggle_budget(blocked);
        nothing_changes(schedule, 2).await;
        schedule.world().edit_pool(|pool| (pool.is_paused, pool.version) = (false, version));
        schedule.converge().await;
        schedule.expect(seconds(5), "the node is kept", |world| world.pod_of(blocked).is_some()).await;

        schedule.world().add_pod(blocked, "job", undisruptable("true"));
        schedule.world().edit_pool(|pool| pool.replicas = 1);
        let is_alone = |world: &World| world.unconverged().is_none() && world.alive() == [blocked.clone()].into();
        schedule.expect(minutes(5), "a scale-down takes the other nodes", is_alone).await;
    });
}

#[test]
fn a_pause_and_do_not_disrupt_hold_a_machine_that_was_deleted_for_its_pre_drain_hook() {
    test(2, async |schedule| {
        let (hook, instance) = ("pre-drain.hook.drover/backup", default_pool(schedule, 1, |_| {}).await.remove(0));
        let machine = schedule.world().machine_of(&instance);
        schedule.world().annotate(&machine, hook, Some(""));
        schedule.world().edit_pool(PoolConfig::upgrade);
        schedule.expect(minutes(3), "the hook holds", |world| world.pool_says("HookPending", hook)).await;
        let hold = |world: &mut World, is_on: bool| match world.case {
            0 => world.edit_pool(|pool| pool.is_paused = is_on),
            _ => {
                let (node, patch) =
                    (world.node_of(&instance).unwrap().key(), undisruptable(if is_on { "True" } else { "false" }));
                world.api.patch(Resource::Node, &node, "", &patch).unwrap();
            }
        };
        hold(&mut schedule.world(), true);
        schedule.run_for(seconds(5)).await;
        schedule.world().annotate(&machine, hook, None);
        nothing_changes(schedule, 2).await;
        hold(&mut schedule.world(), false);
        schedule.converge().await;
    });
}

#[test]
fn a_scale_up_takes_back_the_node_that_a_scale_down_has_yet_to_empty() {
    test(2, async |schedule| {
        let instance = default_pool(schedule, 1, |_| {}).await.remove(0);
        let is_held = schedule.world().case == 0;
        match is_held {
            true => _ = schedule.world().add_pod(&instance, "job", undisruptable("true")),
            false => schedule.world().toggle_budget(&instance),
        }
        schedule.world().edit_pool(|pool| pool.replicas = 0);
        schedule.run_for(minutes(1)).await;
        schedule.world().edit_pool(|pool| pool.replicas = 1);
        nothing_changes(schedule, 2).await;
        schedule.converge().await;
    });
}

#[test]
fn a_pause_or_a_canary_keeps_no_node_from_a_replacement_or_from_a_scale_down_to_zero() {
    test(4, async |schedule| {
        let case = schedule.world().case;
        let instance =
            default_pool(schedule, 1, |pool| pool.canary = if case < 2 { "manual" } else { "" }).await.remove(0);
        schedule.world().toggle_budget(&instance);
        schedule.world().edit_pool(PoolConfig::upgrade);
        schedule.expect(minutes(3), "the drain begins", |world| world.is_cordoned(&instance)).await;
        schedule.world().edit_pool(|pool| pool.is_paused = case >= 2);
        schedule.run_for(seconds(5)).await;
        schedule.world().toggle_budget(&instance);
        nothing_changes(schedule, 1).await;
        let machine = schedule.world().machine_of(&instance);
        match case % 2 {
            0 => schedule.world().mark(&machine, annotation::REPLACE),
            _ => schedule.world().edit_pool(|pool| pool.replicas = 0),
        }
        let cause = ["Requested", "ScaleDown"][case % 2];
        schedule.expect(minutes(3), "the node leaves", |world| world.was_removed_for(&instance, cause)).await;
    });
}

#[test]
fn a_pause_keeps_a_drained_node_whose_deletion_was_refused() {
    test(1, async |schedule| {
        let instance = default_pool(schedule, 1, |_| {}).await.remove(0);
        let policy = Policy { refuses: (Verb::Delete, Resource::Machine), code: 422 };
        schedule.world().faults.policy = Temporary::new(policy, minutes(60));
        schedule.world().edit_pool(PoolConfig::upgrade);
        let is_drained = |it: &World| it.machine_of(&instance)["status"]["disruption"]["step"] == "Terminating";
        schedule.expect(minutes(3), "the node is drained", is_drained).await;
        schedule.world().edit_pool(|pool| pool.is_paused = true);
        schedule.run_for(seconds(20)).await;
        schedule.world().end_faults();
        nothing_changes(schedule, 3).await;
        schedule.world().edit_pool(|pool| pool.is_paused = false);
        schedule.converge().await;
    });
}
