//! Mistakes of the admin's that must cost no node.

use serde_json::{Value, json};

use super::{
    repair::{nothing_changes, plain_pool},
    test,
};
use crate::{
    api::{
        names::annotation,
        object::Key,
        time::{minutes, seconds},
    },
    simulation::{
        admin::POOL,
        api_server::{Resource, Verb},
        faults::{Policy, Temporary},
        object::KubeObject,
        world::{NAMESPACE, World},
    },
};

#[test]
fn a_backup_that_is_applied_after_a_loss_terminates_nothing_and_launches_nothing() {
    test(6, async |schedule| {
        let instances = plain_pool(schedule).await;
        schedule.run_for(seconds(10)).await;
        {
            let world = &mut *schedule.world();
            let kinds = [Resource::MachineDeployment, Resource::MachineSet, Resource::Machine];
            let backup = kinds.map(|resource| (resource, world.api.list(resource)));
            for (resource, objects) in &backup {
                for object in objects {
                    world.api.patch(*resource, &object.key(), "", &json!({"metadata": {"finalizers": null}})).unwrap();
                    world.api.delete(*resource, &object.key(), &Value::Null).unwrap();
                }
            }
            for (resource, objects) in backup {
                objects.iter().for_each(|object| _ = world.api.create(resource, Value::clone(object)).unwrap());
            }
        }
        if schedule.world().case % 2 == 1 {
            schedule.restart_with(|_| {});
        }
        nothing_changes(schedule, 3).await;
        let awaits_restore = |world: &World| {
            let takes_pods = |id: &String| world.node_of(id).is_some_and(|node| node["spec"]["unschedulable"] != true);
            world.pool_machines().next().is_none()
                && instances.iter().all(takes_pods)
                && world.pool_says("AppliedFromBackup", "drover restore")
        };
        schedule.expect(seconds(5), "the nodes serve, and the pool asks for a restore", awaits_restore).await;
    });
}

#[test]
fn a_protected_node_stays_while_drover_may_not_check_its_deletion() {
    test(2, async |schedule| {
        let others = plain_pool(schedule).await;
        let mut manifest = schedule.world().pool.manifest("kept");
        manifest["metadata"] =
            json!({"namespace": "team", "name": "kept", "annotations": {annotation::PROTECT: "true"}});
        manifest["spec"]["replicas"] = 1.into();
        let cloud = &mut manifest["spec"]["template"]["spec"]["providerSpec"]["value"]["cloudProviderSpec"];
        (cloud["accessKeyId"], cloud["secretAccessKey"]) = (Value::Null, Value::Null);
        schedule.world().apply(Resource::Namespace, json!({"metadata": {"name": "team"}}));
        schedule.world().apply(Resource::MachineDeployment, manifest);
        let kept =
            |world: &World| world.api.all(Resource::Machine).find(|it| it.label("pool") == Some("kept")).cloned();
        schedule.expect(minutes(3), "the node joins", |world| kept(world).is_some_and(|it| it.is_ready())).await;

        let machine = kept(&schedule.world()).unwrap();
        {
            let mut world = schedule.world();
            let refuses = (Verb::Get, [Resource::Namespace, Resource::Crd][world.case]);
            world.faults.policy = Temporary::new(Policy { refuses, code: 403 }, minutes(60));
            world.api.delete(Resource::Machine, &machine.key(), &Value::Null).unwrap();
        }
        schedule.run_for(minutes(2)).await;
        let is_held = |world: &World| {
            let pool = world.api.get(Resource::MachineDeployment, &Key::new("team", "kept")).unwrap();
            let stored = world.api.get(Resource::Machine, &machine.key());
            others.iter().map(String::as_str).chain(machine.instance_id()).all(|id| world.ec2.instances[id].is_alive())
                && stored.is_some_and(|it| it.condition("Terminated")["reason"] == "KubernetesRefused")
                && pool.condition("Progressing")["reason"] == "KubernetesRefused"
        };
        schedule.expect(seconds(5), "the instance runs, and the Machine and its pool say why", is_held).await;
    });
}

#[test]
fn an_annotation_of_the_pool_makes_only_a_new_template_invalid() {
    test(1, async |schedule| {
        plain_pool(schedule).await;
        let (pool, protect) = (Key::new(NAMESPACE, POOL), json!({"annotations": {annotation::PROTECT: "true"}}));
        let misplace = json!({"spec": {"template": {"metadata": protect}}});
        schedule.world().api.patch(Resource::MachineDeployment, &pool, "", &misplace).unwrap();
        nothing_changes(schedule, 2).await;
        schedule.expect(seconds(5), "the pool says why", |it| it.pool_says("InvalidSpec", annotation::PROTECT)).await;

        // The set is now as an earlier release would have made it.
        {
            let mut world = schedule.world();
            let mut sets = world.api.list(Resource::MachineSet);
            sets.retain(|set| set["spec"]["replicas"] == 3);
            world.api.patch(Resource::MachineSet, &sets[0].key(), "", &misplace).unwrap();
            world.edit_pool(|pool| pool.replicas = 4);
            world.api.patch(Resource::MachineDeployment, &pool, "", &misplace).unwrap();
        }
        schedule.expect(minutes(3), "the pool grows", |world| world.pool_says("Complete", "4 of 4")).await;
    });
}
