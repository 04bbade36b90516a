//! A node's proof of its identity.

use super::{change_pool, test};
use crate::{
    api::time::{minutes, seconds},
    simulation::{faults::Temporary, process::JOIN_TIMEOUT, schedule::Schedule, world::World},
};

async fn launch_three_together(schedule: &mut Schedule) {
    schedule.restart_with(|flags| flags.launch_batch_size = 100);
    change_pool(schedule, |pool| (pool.replicas, pool.zones, pool.is_autoscaled) = (0, 1, false)).await;
    schedule.world().edit_pool(|pool| pool.replicas = 3);
    schedule.expect(minutes(1), "three instances boot", |world| world.pool_instances().len() == 3).await;
}

#[test]
fn a_token_gets_nobody_the_name_of_a_booting_instance() {
    test(2, async |schedule| {
        launch_three_together(schedule).await;
        for _ in 0..4 {
            let instances = schedule.world().pool_instances();
            instances.iter().for_each(|id| schedule.world().misuse_token(id));
            schedule.run_for(seconds(1)).await;
        }
        schedule.converge().await;
        assert!(schedule.world().count("misused token denied") > 0);
    });
}

#[test]
fn an_outage_of_sts_is_named_on_the_pool_and_costs_no_instance() {
    test(2, async |schedule| {
        launch_three_together(schedule).await;
        let instances = schedule.world().pool_instances();
        schedule.world().faults.sts_outage = Temporary::new((), minutes(60));
        let says_why = |world: &World| world.pool_says("AWSUnreachable", "cannot check its proof of identity");
        schedule.expect(minutes(2), "the pool names STS", says_why).await;
        schedule.run_for(JOIN_TIMEOUT).await;
        schedule.restart_with(|_| {});
        schedule.run_for(2 * JOIN_TIMEOUT).await;
        schedule.world().end_faults();
        schedule.converge().await;
        assert_eq!(schedule.world().pool_instances(), instances);
    });
}

#[test]
fn a_higher_launch_rate_launches_sooner() {
    test(2, async |schedule| {
        let rate = [2, 20][schedule.world().case];
        super::default_pool(schedule, 0, |_| {}).await;
        schedule.restart_with(|flags| (flags.launch_batch_size, flags.launch_rate) = (1, rate));
        schedule.run_for(minutes(1)).await;
        schedule.world().edit_pool(|pool| pool.replicas = 40);
        let is_soon = schedule.run_until(seconds(14), |it| it.pool_instances().len() == 40).await;
        schedule.world().require(is_soon == (rate == 20), || format!("the rate of {rate} is not kept"));
    });
}
