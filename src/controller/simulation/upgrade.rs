//! Upgrading drover: today's controller takes over the objects that earlier releases stored.
//!
//! Each golden file was read from the lab's API server after that release had been killed in the middle of a launch. Its
//! pool has two running Machines, and two more in an open launch. Never regenerate one.

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Value, json};

use super::{
    api_server::Resource, ec2::FakeInstance, kubelets::Kubelet, object::KubeObject, schedule, tests::assert_passed,
    world::World,
};
use crate::{
    api::time::minutes,
    plan::{instance::Instance, launch::record::Launch},
};

const RELEASES: [&str; 2] =
    [include_str!("golden/open-launch-6dda031.json"), include_str!("golden/open-launch-11ca5b9.json")];

fn stored_objects(release: &str) -> Vec<Value> {
    serde_json::from_str(release).unwrap()
}

fn stored_launch(release: &str) -> Value {
    let record = stored_objects(release).into_iter().find(|object| object["type"] == "drover/launches").unwrap();
    serde_json::from_slice::<Value>(&STANDARD.decode(record.text("/data/launches")).unwrap()).unwrap()[0].take()
}

fn load(world: &mut World, release: &str) {
    for object in stored_objects(release) {
        if object["kind"] == "Machine" && object.has_joined() {
            add_running_instance(world, &object, release);
        }
        let resource = format!("{}s", object.text("/kind").to_lowercase()).parse().unwrap();
        world.api.load(resource, object);
    }
}

fn add_running_instance(world: &mut World, machine: &Value, release: &str) {
    let status = &machine["status"]["instance"];
    let mut tags = stored_launch(release)["request"]["tags"].take();
    (tags["Machine-UID"], tags["Name"]) = (machine.uid().into(), machine.name().into());
    let instance = Instance {
        id: status.text("/id").to_owned(),
        zone: status.text("/zone").to_owned(),
        private_dns_name: status.text("/nodeName").to_owned(),
        launched_at: status.time("/launchedAt").unwrap(),
        addresses: serde_json::from_value(machine["status"]["addresses"].clone()).unwrap(),
        tags: serde_json::from_value(tags).unwrap(),
        source_dest_check: true,
        ..Instance::default()
    };
    world.kubelets.insert(instance.id.clone(), Kubelet::running(&instance.private_dns_name));
    world.ec2.instances.insert(instance.id.clone(), FakeInstance::running(instance, "controller", machine.uid()));
}

#[test]
fn the_open_launch_of_each_release_is_finished_and_no_node_is_replaced() {
    for (release, had_reached_ec2) in RELEASES.into_iter().flat_map(|release| [(release, false), (release, true)]) {
        let outcome = schedule::run(0, async |schedule| {
            load(&mut schedule.world(), release);
            let launch: Launch = serde_json::from_value(stored_launch(release)).unwrap();
            if had_reached_ec2 {
                schedule.world().run_instances("controller", &launch).unwrap();
            }
            let is_complete = |world: &World| {
                let says_so =
                    |pool: &std::sync::Arc<Value>| pool.condition("Progressing")["message"] == "4 of 4 available";
                world.api.all(Resource::MachineDeployment).all(says_so) && world.leak().is_none()
            };
            schedule.expect(minutes(5), "the pool has its four nodes", is_complete).await;
            schedule.run_for(minutes(15)).await;

            let world = schedule.world();
            let sent: Vec<_> = world.ec2.first_sent.values().map(|launch| json!(launch.request)).collect();
            assert_eq!(sent.len(), 1);
            for (parameter, value) in stored_launch(release)["request"].as_object().unwrap() {
                assert_eq!(sent[0][parameter], *value, "{parameter}");
            }
            assert_eq!(world.ec2.instances.values().map(FakeInstance::is_alive).collect::<Vec<_>>(), [true; 4]);
            assert_eq!([Resource::MachineSet, Resource::Machine].map(|it| world.api.all(it).count()), [1, 4]);
            for stored in
                stored_objects(release).iter().filter(|object| object["kind"] == "Machine" && object.has_joined())
            {
                let mut machine = Value::clone(world.api.get(Resource::Machine, &stored.key()).unwrap());
                // The Machine gains the conditions that the release did not have, and keeps all else.
                let conditions = machine["status"]["conditions"].as_array_mut().unwrap();
                let is_gained = |kind| ["Reconciling", "Stalled"].contains(&kind) && stored.condition(kind).is_null();
                let kept: Vec<_> = conditions.iter().filter(|it| !is_gained(it.text("/type"))).cloned().collect();
                *conditions = kept;
                assert_eq!([&machine["spec"], &machine["status"]], [&stored["spec"], &stored["status"]]);
            }
        });
        assert_passed(0, &outcome);
    }
}
