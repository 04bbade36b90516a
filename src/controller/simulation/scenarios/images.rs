//! A newer image, with `drover/image-updates` and with `drover/max-age`.

use super::{change_pool, default_pool, test};
use crate::{
    api::time::{minutes, seconds},
    simulation::{admin::CLOSED_WINDOW, apps::UNFIT_IMAGE, world::World},
};

impl World {
    fn nodes_from(&self, image: &str) -> usize {
        self.pool_instances().iter().filter(|id| self.ec2.instances[*id].described.image == image).count()
    }
}

#[test]
fn each_newer_image_is_an_untried_template_that_waits_for_the_window() {
    test(6, async |schedule| {
        let in_place = schedule.world().case % 2 == 1;
        default_pool(schedule, 3, |pool| pool.has_gate = true).await;
        change_pool(schedule, |pool| (pool.is_in_place, pool.updates_in_place) = (in_place, in_place)).await;
        let old = schedule.world().pool_instances();
        schedule.world().start_workload(3, true);
        schedule.world().ec2.newest_image = Some(UNFIT_IMAGE);
        schedule.run_for(minutes(20)).await;
        schedule.expect(seconds(3), "the image is only reported", |it| it.pool_warns(UNFIT_IMAGE)).await;

        schedule.world().edit_pool(|pool| (pool.updates_image, pool.maintenance_window) = (true, CLOSED_WINDOW));
        schedule.run_for(minutes(5)).await;
        let waits = |it: &World| it.pool_says("OutsideRolloutWindow", "") && it.pool_instances() == old;
        schedule.expect(seconds(3), "the rollout waits for the window", waits).await;
        schedule.world().edit_pool(|pool| pool.maintenance_window = "");
        let has_halted = |it: &World| {
            it.pool_says("WorkloadUnhealthy", "halted")
                && it.is_workload_whole()
                && it.pool_instances().is_superset(&old)
        };
        schedule.expect(minutes(10), "the bad image costs no node", has_halted).await;

        schedule.world().ec2.newest_image = Some("ami-3");
        let has_rolled = |it: &World| it.nodes_from("ami-3") == 3 && it.unconverged().is_none();
        schedule.expect(minutes(25), "the next image replaces every node", has_rolled).await;
    });
}

#[test]
fn an_old_node_is_renewed_from_the_newest_image_and_the_younger_ones_stay() {
    test(6, async |schedule| {
        let is_bad = schedule.world().case % 2 == 1;
        let oldest = default_pool(schedule, 1, |pool| pool.has_gate = true).await.remove(0);
        let image = if is_bad { UNFIT_IMAGE } else { "ami-2" };
        schedule.world().start_workload(3, true);
        schedule.world().ec2.newest_image = Some(image);
        schedule.run_for(minutes(11)).await;
        change_pool(schedule, |pool| pool.replicas = 3).await;
        let mut old = schedule.world().pool_instances();
        schedule.world().edit_pool(|pool| pool.has_max_age = true);
        if is_bad {
            let has_halted =
                |it: &World| it.pool_says("WorkloadUnhealthy", "halted") && it.pool_instances().is_superset(&old);
            schedule.expect(minutes(6), "the bad image costs no node", has_halted).await;
            return change_pool(schedule, |pool| pool.has_max_age = false).await;
        }
        old.remove(&oldest);
        let is_renewed = |world: &World| {
            world.nodes_from(image) == 1 && world.pool_instances().is_superset(&old) && world.pool_says("Complete", "")
        };
        schedule.expect(minutes(5), "only the old node has the new image", is_renewed).await;
        schedule.expect(seconds(10), "the others are named", |it| it.pool_warns(image)).await;
        schedule.expect(minutes(15), "the others follow at their age", |it| it.nodes_from(image) == 3).await;
    });
}
