//! The on-demand base of a spot pool, and the return of its fallback nodes to spot.

use std::sync::Arc;

use serde_json::Value;

use super::{change_pool, test};
use crate::{
    api::{
        names::{annotation, label},
        time::{minutes, seconds},
    },
    simulation::{admin::PoolConfig, faults::Temporary, object::KubeObject, schedule::Schedule, world::World},
};

impl World {
    /// The Machines whose Nodes are on demand and take pods.
    fn on_demand(&self) -> Vec<Arc<Value>> {
        let is_on_demand = |machine: &&Arc<Value>| {
            let node = machine.instance_id().and_then(|id| self.node_of(id));
            node.is_some_and(|it| {
                it.label(label::CAPACITY_TYPE) == Some("on-demand") && it["spec"]["unschedulable"] != true
            })
        };
        self.pool_machines().filter(is_on_demand).cloned().collect()
    }

    fn fallbacks(&self) -> u64 {
        self.deployment().and_then(|pool| pool["status"]["fallbackReplicas"].as_u64()).unwrap_or(0)
    }
}

async fn expect_base(schedule: &mut Schedule, count: usize, when: &str) {
    let has_base = |world: &World| world.unconverged().is_none() && world.on_demand().len() == count;
    schedule.expect(minutes(10), &format!("{count} nodes are on demand {when}"), has_base).await;
    let mut world = schedule.world();
    let fallbacks = world.fallbacks();
    world.require(fallbacks == 0, || format!("{fallbacks} nodes of the base count as fallbacks"));
}

#[test]
fn the_on_demand_base_is_kept_through_scale_downs_and_rollouts() {
    test(24, async |schedule| {
        change_pool(schedule, |pool| (pool.is_spot, pool.on_demand_base, pool.replicas) = (true, 2, 5)).await;
        schedule.world().faults.loss_percent = 3;
        expect_base(schedule, 2, "at first").await;

        schedule.world().edit_pool(PoolConfig::upgrade);
        let fell_short = schedule.run_until(minutes(15), |world| world.on_demand().len() < 2).await;
        let may_fall_short = schedule.world().pool.strategy != ("1", "0");
        schedule
            .world()
            .require(may_fall_short || !fell_short, || "a rollout took a node of the base first".to_owned());
        expect_base(schedule, 2, "after a rollout").await;

        schedule.world().edit_pool(|pool| pool.replicas = 4);
        expect_base(schedule, 2, "after a scale-down").await;

        // The autoscaler chooses its node without regard to the base.
        let chosen = schedule.world().on_demand().remove(0);
        schedule.world().annotate(&chosen, annotation::DELETE_MACHINE, Some("yes"));
        schedule.world().edit_pool(|pool| pool.replicas = 3);
        expect_base(schedule, 2, "after the removal of one of them").await;

        for (replicas, base) in [(1, 1), (4, 2)] {
            schedule.world().edit_pool(|pool| pool.replicas = replicas);
            expect_base(schedule, base, &format!("among {replicas}")).await;
        }
    });
}

#[test]
fn fallback_nodes_return_to_spot_only_once_it_has_capacity() {
    test(24, async |schedule| {
        let (refused, base) = [("spot", 0), ("spot", 1), ("t3.large", 0)][schedule.world().case % 3];
        change_pool(schedule, |pool| {
            (pool.is_spot, pool.has_fallbacks, pool.on_demand_base, pool.replicas) = (true, true, base, 0);
            pool.strategy.0 = if pool.strategy.0 == "0" { "1" } else { pool.strategy.0 };
        })
        .await;
        schedule.world().faults.refused_offering = Temporary::new(refused.to_owned(), minutes(600));
        change_pool(schedule, |pool| pool.replicas = 4).await;
        // The condition's reason is that of its first warning, and the simulated pool has no instance profile.
        let warns = |it: &World| it.pool_says("NoInstanceProfile", "to go back to spot");
        let is_shown = |it: &World| it.fallbacks() == 4 - base as u64 && warns(it);
        schedule.expect(seconds(5), "the pool shows its fallback nodes", is_shown).await;

        let instances = schedule.world().pool_instances();
        let launched = schedule.world().ec2.instances.len();
        schedule.world().edit_pool(|pool| pool.returns_to_spot = true);
        for _ in 0..10 {
            schedule.run_for(minutes(2)).await;
            schedule.restart_with(|_| {});
        }
        let is_unchanged = |it: &World| it.pool_instances() == instances && it.ec2.instances.len() == launched;
        schedule.expect(seconds(5), "nothing is replaced while there is no capacity", is_unchanged).await;
        schedule.world().edit_pool(|pool| pool.replicas = 5);
        schedule.expect(minutes(5), "a scale-up still falls back", |world| world.pool_instances().len() == 5).await;

        schedule.world().end_faults();
        let launched = schedule.world().ec2.instances.len();
        // A launch that a restart left open is repeated until EC2 grants it, even for a Machine that is to go.
        let left_open = schedule.world().pool_machines().filter(|machine| machine.is_deleting()).count();
        let is_back = |it: &World| it.unconverged().is_none() && it.fallbacks() == 0 && it.on_demand().len() == base;
        schedule.expect(minutes(30), "the nodes return to spot", is_back).await;
        let mut world = schedule.world();
        let replacements = world.ec2.instances.len() - launched - left_open;
        world.require(replacements == 5 - base, || format!("that took {replacements} launches"));
    });
}
