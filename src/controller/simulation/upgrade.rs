//! Upgrading drover: today's controller takes over the objects that earlier releases stored.
//!
//! Each golden file was read from the lab's API server after that release had been killed in the middle of a launch. Its
//! pool has two running Machines, and two more in an open launch. The others were read in the middle of a drain, of a canary
//! and of a halt. Never regenerate one.

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Value, json};

use super::{
    api_server::Resource, ec2::FakeInstance, kubelets::Kubelet, object::KubeObject, schedule, tests::assert_passed,
    world::World,
};
use crate::{
    api::{object::Key, time::minutes},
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
            let has_launch = RELEASES.contains(&release);
            add_running_instance(world, &object, if has_launch { release } else { RELEASES[1] });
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

/// Runs the controller on a rollout that 11ca5b9 had begun, and returns what each of its Machines then stores.
fn take_over(release: &str, reason: &str) -> Vec<Option<(Value, bool)>> {
    let mut stored = Vec::new();
    let outcome = schedule::run(0, async |schedule| {
        schedule.restart_with(|flags| flags.terminates_orphans = false);
        load(&mut schedule.world(), release);
        // No replacement may come, so that only what had begun goes on.
        schedule.world().faults.quota = super::faults::Temporary::new(0, minutes(60));
        schedule.run_for(minutes(15)).await;
        let world = schedule.world();
        let pool = world.api.all(Resource::MachineDeployment).next().unwrap();
        assert!(pool["status"]["conditions"].to_string().contains(reason), "{}", pool["status"]);
        let read = |key: Key| {
            let machine = world.api.get(Resource::Machine, &key)?;
            let earlier = ["outdated", "retired", "replacedBy", "canary", "mayDefer"];
            assert!(earlier.iter().all(|field| machine["status"]["pool"][field].is_null()), "{machine}");
            let (disruption, node) = (&machine["status"]["disruption"], world.node_of(machine.instance_id()?)?);
            Some((json!([disruption["cause"], disruption["step"]]), node["spec"]["unschedulable"] == true))
        };
        stored = stored_objects(release).iter().filter(|it| it["kind"] == "Machine").map(|it| read(it.key())).collect();
    });
    assert_passed(0, &outcome);
    stored
}

#[test]
fn a_drain_a_canary_and_a_halt_of_an_earlier_release_go_on() {
    let new = |is_cordoned| Some((json!([null, null]), is_cordoned));
    let old = |step: &str, is_cordoned| Some((json!(["Rollout", step]), is_cordoned));
    let drain = take_over(include_str!("golden/drain-11ca5b9.json"), "Progressing");
    assert_eq!(drain, [new(false), None, old("Waiting", false)]);
    let canary = take_over(include_str!("golden/canary-11ca5b9.json"), "drover rollout resume");
    assert_eq!(canary, [new(false), old("Waiting", false), old("Recovered", true)]);
    let halt = take_over(include_str!("golden/halt-11ca5b9.json"), "WorkloadUnhealthy");
    assert_eq!(halt, [Some((json!(["StepBack", "Waiting"]), true)), new(false), new(false)]);
}
