//! Spot warnings, scheduled events and status checks, with no interruption queue.

use super::{
    change_pool,
    repair::{BY_PERSON, nothing_changes, plain_pool},
    test,
};
use crate::{
    api::{
        names::annotation,
        time::{minutes, seconds},
    },
    plan::instance::State,
    simulation::{admin::Credentials, ec2::notices::OPEN_EVENT, object::KubeObject, schedule::Schedule, world::World},
};

const SPOT_CALL: &str = "DescribeSpotInstanceRequests";
const STATUS_CALL: &str = "DescribeInstanceStatus";

async fn spot_pool(schedule: &mut Schedule) -> Vec<String> {
    change_pool(schedule, |pool| (pool.replicas, pool.has_repair, pool.is_spot) = (3, false, true)).await;
    schedule.world().pool_instances().into_iter().collect()
}

#[test]
fn a_spot_node_is_drained_after_its_warning_in_any_account() {
    test(2, async |schedule| {
        let credentials = [Credentials::Controller, Credentials::FromSecret][schedule.world().case];
        schedule.world().pool.credentials = credentials;
        let warned = spot_pool(schedule).await.remove(0);
        schedule.run_for(seconds(10)).await;
        schedule.world().warn_spot_instance(&warned);
        schedule.expect(seconds(30), "its pod is evicted", |world| world.pod_of(&warned).is_none()).await;
        schedule.expect(minutes(3), "it is replaced", |world| world.has_replaced(&warned)).await;
    });
}

#[test]
fn a_spot_instance_that_a_person_stops_is_not_taken_for_interrupted() {
    test(4, async |schedule| {
        let stopped = spot_pool(schedule).await.remove(0);
        schedule.world().stop_instance(&stopped, BY_PERSON);
        schedule.world().ec2.notices.spot_statuses.insert(stopped.clone(), "marked-for-stop");
        nothing_changes(schedule, 2).await;
        assert_eq!(schedule.world().ec2.instances[&stopped].state(), State::Stopped);
    });
}

#[test]
fn maintenance_replaces_a_node_unless_it_has_been_called_off() {
    test(1, async |schedule| {
        let instances = plain_pool(schedule).await;
        schedule.world().edit_pool(|pool| pool.is_paused = true);
        schedule.world().ec2.notices.events.insert(instances[2].clone(), format!("[Completed] {OPEN_EVENT}"));
        instances[..2].iter().for_each(|id| schedule.world().schedule_maintenance(id));
        let marked = |world: &World| {
            world.pool_machines().filter(|it| it.annotation(annotation::SCHEDULED_MAINTENANCE).is_some()).count()
        };
        schedule.expect(minutes(3), "two Machines are marked", |world| marked(world) == 2).await;
        schedule.world().ec2.notices.events.insert(instances[1].clone(), format!("[Canceled] {OPEN_EVENT}"));
        schedule.expect(minutes(3), "one mark is removed", |world| marked(world) == 1).await;

        change_pool(schedule, |pool| pool.is_paused = false).await;
        let is_done = |world: &World| {
            world.has_replaced(&instances[0]) && instances[1..].iter().all(|id| world.ec2.instances[id].is_alive())
        };
        schedule.expect(seconds(5), "only the node with the open event is replaced", is_done).await;
    });
}

#[test]
fn the_calls_for_notices_do_not_grow_with_the_pool() {
    test(2, async |schedule| {
        let is_spot = schedule.world().case == 1;
        change_pool(schedule, |pool| (pool.replicas, pool.is_spot) = (8, is_spot)).await;
        let calls = |schedule: &Schedule| [SPOT_CALL, STATUS_CALL].map(|action| schedule.world().count(action));
        schedule.run_for(seconds(20)).await;
        let before = calls(schedule);
        schedule.run_for(minutes(4)).await;
        let [spot, status] = [0, 1].map(|index| calls(schedule)[index] - before[index]);
        assert!(if is_spot { (16..=17).contains(&spot) } else { spot == 0 }, "{spot}");
        assert!((1..=3).contains(&status), "{status}");
    });
}

#[test]
fn a_denied_poll_is_named_on_the_pool() {
    test(2, async |schedule| {
        spot_pool(schedule).await;
        let action = [SPOT_CALL, STATUS_CALL][schedule.world().case];
        schedule.world().faults.denied_action = Some(action);
        let says_why = |world: &World| world.pool_says("AWSUnauthorized", &format!("ec2:{action}"));
        schedule.expect(minutes(3), "the pool names the permission", says_why).await;
        schedule.world().end_faults();
        schedule.expect(minutes(3), "the warning ends", |world| world.unconverged().is_none()).await;
    });
}
