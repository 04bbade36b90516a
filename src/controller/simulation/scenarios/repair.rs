//! Dead nodes in a pool that says nothing about repair.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{change_pool, default_pool, test};
use crate::{
    api::{
        names::annotation,
        object::Key,
        time::{minutes, seconds},
    },
    process::now,
    simulation::{
        admin::POOL,
        api_server::{Resource, Verb},
        faults::{Policy, Temporary},
        object::KubeObject,
        schedule::Schedule,
        world::{NAMESPACE, World},
    },
};

pub(super) const BY_PERSON: &str = "Client.UserInitiatedShutdown";

impl World {
    pub(super) fn kill_kubelet(&mut self, instance: &str) {
        self.kubelets.get_mut(instance).unwrap().is_unreachable = true;
    }

    /// The volume is named after the instance.
    pub(super) fn bind_local_volume(&mut self, instance: &str) {
        let node = &self.ec2.instances[instance].described.private_dns_name;
        let term = json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}]});
        let spec = json!({
            "local": {"path": "/data"},
            "claimRef": {"namespace": "shop", "name": "data"},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}},
        });
        self.apply(
            Resource::Volume,
            json!({"metadata": {"name": instance}, "spec": spec, "status": {"phase": "Bound"}}),
        );
    }

    pub(super) fn has_replaced(&self, instance: &str) -> bool {
        !self.ec2.instances[instance].is_alive() && self.unconverged().is_none()
    }

    pub(super) fn alive(&self) -> BTreeSet<String> {
        self.ec2.instances.iter().filter(|(_, it)| it.is_alive()).map(|(id, _)| id.clone()).collect()
    }
}

/// Returns the instances of a pool of three on-demand nodes with no policy for repair.
pub(super) async fn plain_pool(schedule: &mut Schedule) -> Vec<String> {
    change_pool(schedule, |pool| (pool.replicas, pool.has_repair, pool.is_spot) = (3, false, false)).await;
    schedule.world().pool_instances().into_iter().collect()
}

/// Fails the schedule if an instance is launched or terminated within that many minutes.
pub(super) async fn nothing_changes(schedule: &mut Schedule, length: u64) {
    let before = schedule.world().alive();
    let has_changed = schedule.run_until(minutes(length), |world| world.alive() != before).await;
    schedule.world().require(!has_changed, || "an instance was launched or terminated".to_owned());
}

#[test]
fn a_dead_node_is_replaced_after_fifteen_minutes() {
    test(4, async |schedule| {
        let dead = plain_pool(schedule).await.remove(0);
        let case = schedule.world().case;
        match case {
            0 | 1 => schedule.world().kill_kubelet(&dead),
            2 => schedule.world().stop_instance(&dead, "Server.ScheduledStop"),
            _ => _ = schedule.world().ec2.notices.impaired.insert(dead.clone()),
        }
        // A new process, as after an upgrade, first watches the node for the whole time itself.
        if case == 1 {
            nothing_changes(schedule, 10).await;
            schedule.restart_with(|_| {});
        }
        nothing_changes(schedule, 14).await;
        schedule.expect(minutes(6), "the node is replaced", |world| world.has_replaced(&dead)).await;
    });
}

#[test]
fn a_dead_node_of_a_lone_set_is_replaced() {
    test(1, async |schedule| {
        plain_pool(schedule).await;
        schedule.world().apply_lone_objects();
        schedule.run_for(seconds(10)).await;
        schedule.converge().await;
        let in_set = |world: &World| {
            let machine = world.api.all(Resource::Machine).find(|it| it.label("set").is_some());
            machine.and_then(|it| it.instance_id().map(str::to_owned))
        };
        let dead = in_set(&schedule.world()).unwrap();
        schedule.world().kill_kubelet(&dead);
        schedule.expect(minutes(20), "the node is replaced", |world| world.has_replaced(&dead)).await;
    });
}

#[test]
fn no_node_is_repaired_behind_the_brake_with_never_or_without_a_look_at_the_volumes() {
    test(3, async |schedule| {
        let instances = plain_pool(schedule).await;
        let (reason, words) = {
            let mut world = schedule.world();
            world.kill_kubelet(&instances[0]);
            match world.case {
                0 => {
                    world.kill_kubelet(&instances[1]);
                    ("RepairStopped", "2 of 3")
                }
                1 => {
                    let never = json!({"metadata": {"annotations": {annotation::REPAIR_AFTER: "never"}}});
                    world.api.patch(Resource::MachineDeployment, &Key::new(NAMESPACE, POOL), "", &never).unwrap();
                    ("NodeUnreachable", "")
                }
                _ => {
                    let policy = Policy { refuses: (Verb::List, Resource::Volume), code: 403 };
                    world.faults.policy = Temporary::new(policy, minutes(60));
                    ("KubernetesRefused", "")
                }
            }
        };
        nothing_changes(schedule, 20).await;
        schedule.expect(seconds(5), "the pool says why", |world| world.pool_says(reason, words)).await;
    });
}

#[test]
fn a_stopped_node_is_kept_until_the_pool_asks_for_repair() {
    test(1, async |schedule| {
        let stopped = plain_pool(schedule).await.remove(0);
        schedule.world().stop_instance(&stopped, BY_PERSON);
        nothing_changes(schedule, 20).await;
        schedule.expect(seconds(5), "the pool says why", |world| world.pool_says("InstanceStopped", &stopped)).await;
        schedule.world().edit_pool(|pool| pool.has_repair = true);
        schedule.expect(minutes(3), "the node is replaced", |world| world.has_replaced(&stopped)).await;
    });
}

#[test]
fn a_node_that_is_stopped_during_its_repair_is_kept() {
    test(1, async |schedule| {
        let dead = default_pool(schedule, 3, |pool| pool.is_spot = false).await.remove(0);
        schedule.world().kill_kubelet(&dead);
        schedule.world().faults.quota = Temporary::new(3, minutes(18));
        schedule.expect(minutes(17), "the repair begins", |world| world.pool_machines().count() == 4).await;
        schedule.world().stop_instance(&dead, BY_PERSON);
        schedule.run_for(minutes(10)).await;
        let is_kept = |world: &World| world.alive().len() == 4 && world.pool_says("InstanceStopped", &dead);
        schedule.expect(seconds(5), "it stays beside its replacement", is_kept).await;
    });
}

#[test]
fn a_node_with_a_local_volume_is_kept_until_that_is_released() {
    test(3, async |schedule| {
        let holder = plain_pool(schedule).await.remove(0);
        schedule.world().bind_local_volume(&holder);
        if schedule.world().case == 0 {
            schedule.world().edit_pool(|pool| pool.has_repair = true);
            schedule.world().kill_kubelet(&holder);
        } else if schedule.world().case == 1 {
            let mut world = schedule.world();
            let machine = world.pool_machines().find(|it| it.instance_id() == Some(&holder)).unwrap().clone();
            // A requested replacement comes first, as that of a dead node does.
            world.audit.exempt(&machine);
            let request = serde_json::json!({"metadata": {"annotations": {"drover/replace": "true"}}});
            world.api.patch(Resource::Machine, &machine.key(), "", &request).unwrap();
        } else {
            schedule.world().schedule_maintenance(&holder);
        }
        nothing_changes(schedule, 5).await;
        schedule.expect(seconds(5), "the pool names the claim", |it| it.pool_says("LocalVolume", "shop/data")).await;
        schedule.world().api.delete(Resource::Volume, &Key::new("", &holder), &Value::Null).unwrap();
        schedule.expect(minutes(8), "the node is replaced", |world| world.has_replaced(&holder)).await;
    });
}

#[test]
fn without_a_surge_a_dead_node_makes_room_for_its_replacement() {
    test(2, async |schedule| {
        let dead =
            default_pool(schedule, 3, |pool| (pool.strategy, pool.has_repair) = (("0", "1"), true)).await.remove(0);
        schedule.world().faults.quota = Temporary::new(3, minutes(600));
        schedule.world().kill_kubelet(&dead);
        schedule.expect(minutes(10), "the node is replaced", |world| world.has_replaced(&dead)).await;
    });
}

#[test]
fn a_node_that_recovers_before_its_replacement_is_there_is_kept() {
    test(2, async |schedule| {
        let instances = default_pool(schedule, 3, |pool| pool.has_repair = true).await;
        schedule.world().faults.quota = Temporary::new(3, minutes(5));
        schedule.world().kill_kubelet(&instances[0]);
        schedule.expect(minutes(2), "the repair begins", |world| world.pool_machines().count() == 4).await;
        schedule.world().kubelets.get_mut(&instances[0]).unwrap().is_unreachable = false;
        nothing_changes(schedule, 8).await;
        schedule.converge().await;
    });
}

#[test]
fn repair_acts_on_a_named_condition_unless_many_nodes_or_the_replacement_have_it() {
    test(1, async |schedule| {
        let instances = default_pool(schedule, 3, |pool| pool.has_repair = true).await;
        let report = |schedule: &Schedule, instance: &str, kind: &str, status: &str| {
            let mut world = schedule.world();
            let node = world.node_of(instance).unwrap().clone();
            let condition = json!({"type": kind, "status": status, "lastTransitionTime": now()});
            let patch = json!({"status": {"conditions": [node.condition("Ready"), condition]}});
            world.api.patch(Resource::Node, &node.key(), "status", &patch).unwrap();
        };
        schedule.world().annotate_pool(annotation::REPAIR_CONDITIONS, "KernelDeadlock, StorageReady=False");
        report(schedule, &instances[0], "KernelDeadlock", "True");
        report(schedule, &instances[1], "StorageReady", "False");
        report(schedule, &instances[2], "ReadonlyFilesystem", "True");
        nothing_changes(schedule, 3).await;
        schedule.expect(seconds(5), "repair stops", |world| world.pool_says("RepairStopped", "2 of 3 nodes")).await;

        report(schedule, &instances[1], "StorageReady", "True");
        let is_repaired = |it: &World| it.unconverged().is_none() && it.was_removed_for(&instances[0], "Repair");
        schedule.expect(minutes(3), "one node is replaced", is_repaired).await;
        let replacement = schedule.world().alive().pop_last().unwrap();
        report(schedule, &replacement, "KernelDeadlock", "True");
        nothing_changes(schedule, 3).await;
        schedule.expect(seconds(5), "repair stops", |world| world.pool_says("RepairStopped", "from its start")).await;
    });
}
