//! One pool is sick and stays so, while another must scale as usual.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{change_pool, test};
use crate::{
    api::{
        object::Key,
        time::{minutes, seconds},
    },
    simulation::{
        admin::PoolConfig,
        api_server::Resource,
        faults::{Hang, SICK_POOL},
        kubelets::{BROKEN_VERSION, POD_NAMESPACE},
        object::KubeObject,
        schedule::Schedule,
        world::{NAMESPACE, World},
    },
};

impl World {
    /// The sick pool is in the same AWS account as the healthy one.
    fn apply_sick_pool(&mut self, replicas: usize, version: &'static str) {
        let config = PoolConfig { replicas, version, is_autoscaled: false, ..self.pool.clone() };
        self.apply(Resource::MachineDeployment, config.manifest(SICK_POOL));
    }

    fn scale_sick_pool(&mut self, replicas: usize) {
        let patch = json!({"spec": {"replicas": replicas}});
        self.api.patch(Resource::MachineDeployment, &Key::new(NAMESPACE, SICK_POOL), "", &patch).unwrap();
    }

    fn sick_machines(&self) -> Vec<Arc<Value>> {
        self.api.all(Resource::Machine).filter(|machine| machine.label("pool") == Some(SICK_POOL)).cloned().collect()
    }

    fn sick_pool_says(&self, words: &str) -> bool {
        let pool = self.api.get(Resource::MachineDeployment, &Key::new(NAMESPACE, SICK_POOL));
        pool.is_some_and(|pool| pool.condition("Progressing").text("/message").contains(words))
    }

    /// Each pod has the label `app` of its node's first pod, so that the same disruption budget covers it.
    fn add_pods_to_sick_nodes(&mut self, count: usize) {
        for machine in self.sick_machines() {
            let (id, node) = (machine.instance_id().unwrap(), machine.text("/status/nodeRef/name"));
            for number in 0..count {
                let labels = json!({"pool": SICK_POOL, "app": id});
                let metadata = json!({"namespace": POD_NAMESPACE, "name": format!("{id}.{number}"), "labels": labels});
                self.api.create(Resource::Pod, json!({"metadata": metadata, "spec": {"nodeName": node}})).unwrap();
            }
        }
    }
}

async fn start_pools(schedule: &mut Schedule, sick_nodes: usize) {
    schedule.restart_with(|flags| (flags.launch_batch_size, flags.has_drain_timeout) = (100, false));
    change_pool(schedule, |pool| (pool.replicas, pool.min_ready_seconds) = (2, 0)).await;
    schedule.world().apply_sick_pool(sick_nodes, "1.34.1");
    let have_joined = |world: &World| world.sick_machines().iter().filter(|it| it.is_ready()).count() == sick_nodes;
    schedule.expect(minutes(2), "the other pool's nodes join", have_joined).await;
}

async fn expect_healthy_pool_to_scale(schedule: &mut Schedule) {
    let is_complete = |world: &World| {
        world.pool_says("Complete", &format!("{0} of {0}", world.pool.replicas))
            && world.pool_instances().len() == world.pool.replicas
    };
    schedule.world().edit_pool(|pool| pool.replicas = 4);
    schedule.expect(seconds(8), "the healthy pool launches", |world| world.pool_instances().len() == 4).await;
    schedule.expect(minutes(1), "the healthy pool's nodes join", is_complete).await;
    schedule.world().edit_pool(|pool| pool.replicas = 1);
    schedule.expect(seconds(35), "the healthy pool shrinks", is_complete).await;
}

#[test]
fn evictions_that_hang_hold_up_only_their_pool_and_its_drain_timeout_still_ends_them() {
    test(2, async |schedule| {
        start_pools(schedule, 24).await;
        schedule.restart_with(|flags| flags.has_drain_timeout = true);
        schedule.run_for(seconds(20)).await;
        schedule.world().add_pods_to_sick_nodes(16);
        schedule.world().faults.hangs = Some(Hang::Evictions);
        schedule.world().scale_sick_pool(0);
        schedule.run_for(seconds(5)).await;
        let began = tokio::time::Instant::now();
        schedule.world().edit_pool(|pool| pool.replicas = 3);
        schedule.expect(seconds(8), "the healthy pool launches", |world| world.pool_instances().len() == 3).await;
        schedule.expect(minutes(1), "the sick pool says why", |world| world.sick_pool_says("pods/eviction")).await;
        expect_healthy_pool_to_scale(schedule).await;
        let limit = minutes(5).saturating_sub(began.elapsed());
        schedule.expect(limit, "the drains time out", |world| world.sick_machines().is_empty()).await;
    });
}

#[test]
fn creations_that_hang_hold_up_only_their_pools() {
    test(2, async |schedule| {
        start_pools(schedule, 0).await;
        schedule.world().faults.hangs = Some(Hang::MachineCreations);
        for number in 0..4 {
            let mut manifest = PoolConfig { replicas: 20, ..schedule.world().pool.clone() }.manifest(SICK_POOL);
            manifest["metadata"]["name"] = format!("{SICK_POOL}-{number}").into();
            schedule.world().apply(Resource::MachineDeployment, manifest);
        }
        schedule.run_for(seconds(10)).await;
        expect_healthy_pool_to_scale(schedule).await;
    });
}

#[test]
fn console_reads_that_hang_hold_up_only_their_pool() {
    test(2, async |schedule| {
        start_pools(schedule, 0).await;
        schedule.world().faults.hangs = Some(Hang::ConsoleReads);
        schedule.world().apply_sick_pool(45, BROKEN_VERSION);
        schedule.run_for(seconds(170)).await;
        expect_healthy_pool_to_scale(schedule).await;
    });
}

#[test]
fn terminations_that_hang_hold_up_only_their_pool() {
    test(2, async |schedule| {
        start_pools(schedule, 3).await;
        schedule.world().faults.hangs = Some(Hang::Terminations);
        schedule.world().scale_sick_pool(0);
        schedule.run_for(seconds(10)).await;
        expect_healthy_pool_to_scale(schedule).await;
    });
}

#[test]
fn protected_instances_keep_no_other_running_and_only_their_own_machines_quote_the_error() {
    test(2, async |schedule| {
        start_pools(schedule, 40).await;
        schedule.world().edit_pool(|pool| pool.replicas = 10);
        schedule.expect(minutes(2), "the healthy pool grows", |world| world.pool_says("Complete", "10 of 10")).await;
        {
            let mut world = schedule.world();
            let machines = world.sick_machines();
            let protected = machines.iter().enumerate().filter(|(index, _)| index % 4 > 0);
            world.faults.protected_instances = protected.map(|(_, it)| it.instance_id().unwrap().to_owned()).collect();
            world.scale_sick_pool(0);
            world.edit_pool(|pool| pool.replicas = 0);
        }
        let quotes_own_error = |machine: &Arc<Value>| {
            let message = machine.condition("Terminated").text("/message");
            message.contains("OperationNotPermitted") && message.contains(machine.instance_id().unwrap())
        };
        let only_protected_stay = |world: &World| {
            let mut machines = world.api.all(Resource::Machine);
            machines.clone().count() == 30 && machines.all(quotes_own_error)
        };
        schedule.expect(seconds(45), "only the protected instances stay", only_protected_stay).await;
    });
}

#[test]
fn an_object_that_cannot_be_decoded_stops_no_other_pool_and_is_not_taken_for_absent() {
    test(4, async |schedule| {
        schedule.world().edit_pool(|pool| pool.has_repair = true);
        start_pools(schedule, 2).await;
        let machines = schedule.world().sick_machines();
        let node = Key::new("", machines[0].text("/status/nodeRef/name"));
        let nested = (0..130).fold(json!([]), |inner, _| json!([inner]));
        let spec = json!({"spec": {"providerSpec": {"value": {"nested": nested}}}});
        let last_second = json!([{"type": "Ready", "status": "True", "lastHeartbeatTime": "9999-12-31T23:59:59Z"}]);
        let case = schedule.world().case;
        let (resource, key, subresource, patch) = match case % 4 {
            0 => (Resource::MachineDeployment, Key::new(NAMESPACE, SICK_POOL), "", json!({"spec": {"template": spec}})),
            1 => (Resource::Machine, machines[0].key(), "", spec),
            2 => (Resource::Node, node, "status", json!({"status": {"volumesAttached": "none"}})),
            _ => (Resource::Node, node, "status", json!({"status": {"conditions": last_second}})),
        };
        schedule.world().api.patch(resource, &key, subresource, &patch).unwrap();
        schedule.restart_with(|_| {});
        schedule.run_for(minutes(3)).await;
        expect_healthy_pool_to_scale(schedule).await;

        let is_kept = |world: &World| {
            let now = world.sick_machines();
            now.iter().map(|it| it.uid()).eq(machines.iter().map(|it| it.uid()))
                && !now.iter().any(|it| it.is_leaving())
        };
        schedule.expect(seconds(1), "the sick pool keeps its Machines", is_kept).await;
        let is_named = |world: &World| {
            world.trace.iter().any(|(_, line)| line.contains("cannot decode") && line.contains(&key.to_string()))
        };
        // The last second of the year 9999 is a valid time.
        schedule.expect(seconds(1), "the log names the object", |world| is_named(world) == (case % 4 != 3)).await;
    });
}

#[test]
fn a_blocked_drain_backs_off_and_ends_soon_after_its_budget_allows() {
    test(2, async |schedule| {
        start_pools(schedule, 1).await;
        let instance = schedule.world().sick_machines()[0].instance_id().unwrap().to_owned();
        schedule.world().add_pods_to_sick_nodes(100);
        schedule.world().toggle_budget(&instance);
        schedule.world().scale_sick_pool(0);
        for (length, most) in [(seconds(50), 450), (minutes(5), 900)] {
            let before = schedule.world().audit.evictions;
            schedule.run_for(length).await;
            let mut world = schedule.world();
            let evictions = world.audit.evictions - before;
            world.require(evictions <= most, || format!("{evictions} evictions were tried in {length:?}"));
        }
        schedule.world().toggle_budget(&instance);
        schedule.expect(seconds(90), "the drain ends", |world| world.sick_machines().is_empty()).await;
    });
}

#[test]
fn a_task_that_dies_ends_the_process() {
    test(2, async |schedule| {
        let started = schedule.world().processes.len();
        schedule.world().faults.panics_next_listing = true;
        let is_restarted = |world: &World| world.processes.len() == started + 1;
        schedule.expect(minutes(1), "the process ends, and another is started", is_restarted).await;
        change_pool(schedule, |pool| pool.replicas += 1).await;
    });
}
