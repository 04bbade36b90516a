//! Which Machines a pool adds and removes in the middle of a rollout.

use super::{change_pool, default_pool, test};
use crate::{
    api::{
        names::{annotation, taint},
        time::{minutes, seconds},
    },
    simulation::{kubelets::BROKEN_VERSION, object::KubeObject, world::World},
};

#[test]
fn a_rollout_that_never_joins_is_scaled_and_undone_without_the_loss_of_an_old_node() {
    test(4, async |schedule| {
        let mut old = default_pool(schedule, 4, |_| {}).await;
        let version = schedule.world().pool.version;
        schedule.world().edit_pool(|pool| pool.version = BROKEN_VERSION);
        schedule.run_for(seconds(30)).await;
        schedule.world().edit_pool(|pool| pool.replicas = 5);
        let has_grown = |it: &World| it.pool_machines().filter(|machine| !it.pool.would_replace(machine)).count() == 2;
        schedule.expect(minutes(1), "a scale-up goes to the new set", has_grown).await;

        let marked = old.remove(1);
        let machine = schedule.world().machine_of(&marked);
        schedule.world().annotate(&machine, annotation::DELETE_MACHINE, Some("yes"));
        schedule.world().edit_pool(|pool| pool.replicas = 4);
        schedule.expect(minutes(1), "the marked node goes", |world| world.was_removed_for(&marked, "ScaleDown")).await;

        let is_tainted = |world: &World, instance: &String| {
            world
                .node_of(instance)
                .is_some_and(|node| node.items("/spec/taints").iter().any(|it| it["key"] == taint::OUTDATED))
        };
        let is_stuck =
            |it: &World| it.pool_says("ProgressDeadlineExceeded", "") && old.iter().all(|id| is_tainted(it, id));
        schedule.expect(minutes(12), "the old nodes are outdated, and the rollout is late", is_stuck).await;
        change_pool(schedule, |pool| pool.version = version).await;
        schedule.expect(seconds(5), "going back keeps them", |it| old.iter().all(|id| it.alive().contains(id))).await;
    });
}

#[test]
fn a_scale_down_takes_an_unhealthy_node_first() {
    test(3, async |schedule| {
        let instances = default_pool(schedule, 3, |_| {}).await;
        let sick = &instances[schedule.world().case];
        schedule.world().kill_kubelet(sick);
        schedule.run_for(seconds(20)).await;
        schedule.world().edit_pool(|pool| pool.replicas = 2);
        schedule.expect(minutes(3), "it goes", |world| world.has_replaced(sick) && world.alive().len() == 2).await;
    });
}

#[test]
fn a_rollout_keeps_the_last_node_of_a_zone_that_has_volumes_until_the_zone_has_another() {
    test(4, async |schedule| {
        change_pool(schedule, |pool| pool.replicas = 0).await;
        let strategy = [("0", "1"), ("1", "1")][schedule.world().case % 2];
        let old = default_pool(schedule, 3, |pool| (pool.zones, pool.strategy) = (3, strategy)).await;
        schedule.world().set_volumes(&old[0], serde_json::json!([{"name": "data"}]));
        schedule.run_for(seconds(10)).await;
        schedule.world().edit_pool(|pool| pool.upgrade());
        let zone_of = |world: &World, instance: &String| world.ec2.instances[instance].described.zone.clone();
        let has_successor = |it: &World| {
            it.alive()
                .iter()
                .any(|id| *id != old[0] && zone_of(it, id) == zone_of(it, &old[0]) && it.node_of(id).is_some())
        };
        schedule.run_until(minutes(10), |world| world.is_cordoned(&old[0])).await;
        let is_right = |it: &World| match strategy.0 {
            "0" => it.pool_says("LastNodeInZone", "") && old[1..].iter().all(|id| !it.alive().contains(id)),
            _ => it.is_cordoned(&old[0]) && has_successor(it),
        };
        schedule.expect(seconds(1), "it goes only after its successor has come", is_right).await;
    });
}
