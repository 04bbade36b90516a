//! The cases that the lab's migration does not reach.

use std::sync::Arc;

use super::*;
use crate::{
    api::{node::Node, object::Object, status::phase, time::minutes},
    plan::{
        Context,
        inventory::{Inventory, Poll},
        machine::{self, Outside},
        write::{Change, Write},
    },
};

fn object<K: Object>(document: Value) -> K {
    K::decode(serde_json::from_value(document).unwrap())
}

/// A Machine as upstream leaves it.
fn inherited(cloud: Value, status: Value) -> Machine {
    let metadata = json!({"name": "m", "namespace": "n", "uid": "u", "finalizers": [names::finalizer::INSTANCE]});
    let provider = json!({"cloudProvider": "aws", "operatingSystem": "ubuntu", "cloudProviderSpec": cloud});
    let spec = json!({"versions": {"kubelet": "1.33.4"}, "providerSpec": {"value": provider}});
    object(json!({"metadata": metadata, "spec": spec, "status": status}))
}

fn cloud() -> Value {
    json!({"region": "eu-central-1", "instanceType": "t3.medium", "tags": {"KubernetesCluster": "c"}})
}

fn ready_node() -> Node {
    let metadata = json!({"name": "node", "labels": {label::OWNED_BY: "u"}});
    let status = json!({"conditions": [{"type": "Ready", "status": "True"}]});
    object(json!({"metadata": metadata, "spec": {"providerID": "aws:///z/i-1"}, "status": status}))
}

fn workload(name: &str, replicas: u64, container: Value) -> Value {
    let spec = json!({"replicas": replicas, "template": {"spec": {"containers": [container]}}});
    json!({"metadata": {"name": name}, "spec": spec})
}

fn survey(deployments: Vec<Value>, machine: Option<Machine>) -> Survey {
    let mut survey = Survey { controllers: Controllers::among(deployments), ..Survey::default() };
    if let Some(machine) = machine {
        let identity = Identity { region: String::new(), keys: None, role_arn: None, external_id: None };
        survey.accounts.insert(machine.meta.key.clone(), Ok(identity));
        survey.snapshot.machines.replace(machine);
    }
    survey
}

fn obstacles(plan: &Plan) -> Vec<&str> {
    plan.obstacles.iter().map(|obstacle| obstacle.name.as_deref().unwrap_or("-")).collect()
}

#[test]
fn a_setting_that_cannot_be_carried_over_stops_the_migration_and_is_not_shown() {
    let flags = [
        "-node-http-proxy=socks5://me:hunter2@p",
        "-host-ca-bundle=/from/the/image.pem",
        "-node-registry-credentials-secret=a/missing",
        "-container-runtime=docker",
        "-something-new=hunter2",
    ];
    let manager = workload("osm", 1, json!({"command": ["/bin/osm-controller"], "args": flags}));
    let plan = forward::plan(&survey(vec![workload("drover", 0, json!({})), manager], None));
    assert_eq!(obstacles(&plan), flags.map(|flag| flag[1..].split('=').next().unwrap()));
    assert!(!format!("{:?}", plan.obstacles).contains("hunter2"));
}

#[test]
fn without_the_system_manager_node_flags_come_from_the_controller_and_drovers_own_stay() {
    let flags = ["-node-pause-image", "p:1", "-node-no-proxy=a", "-cluster-dns=10.10.10.10"];
    let drover = workload("drover", 0, json!({"args": ["run", "--node-no-proxy=b"]}));
    let plan = forward::plan(&survey(vec![drover, workload("machine-controller", 1, json!({"args": flags}))], None));
    let Effect::Patch(.., patch) = &plan.steps[0].effects[0] else { panic!("no patch") };
    let arguments = &patch["spec"]["template"]["spec"]["containers"][0]["args"];
    assert_eq!(*arguments, json!(["run", "--node-no-proxy=b", "--node-pause-image=p:1"]));
}

#[test]
fn doubt_about_a_machines_instance_stops_the_migration() {
    let joined = inherited(cloud(), json!({"nodeRef": {"name": "node"}}));
    let mut survey = survey(vec![workload("drover", 0, json!({}))], Some(joined));
    survey.snapshot.nodes.replace(ready_node());
    assert_eq!(obstacles(&forward::plan(&survey)), ["ec2"]);
    for (id, expected) in [("i-1", &[][..]), ("i-2", &["extra-instance"])] {
        let tags = [(tag::MACHINE_UID.to_owned(), "u".to_owned())].into();
        survey.add_instance(Instance { id: id.to_owned(), tags, ..Instance::default() });
        assert_eq!(obstacles(&forward::plan(&survey)), expected);
    }
}

#[test]
fn an_upstream_outside_the_cluster_shows_by_its_lease() {
    let mut survey = survey(vec![workload("drover", 0, json!({}))], None);
    survey.lease = json!({"spec": {"holderIdentity": "elsewhere", "renewTime": Time(100)}});
    for (now, expected) in [(110, &["-"][..]), (200, &[])] {
        survey.now = Time(now);
        assert_eq!(obstacles(&forward::plan(&survey)), expected);
    }
}

#[test]
fn going_back_restarts_drover_for_a_booting_node_and_stops_at_a_spec_that_upstream_refuses() {
    let mut cloud = cloud();
    cloud["subnetIDs"] = json!(["subnet-1"]);
    let mut booting = inherited(cloud, json!({"instance": {"id": "i-1", "tokenID": "abcdef"}}));
    booting.provider_id = Some("aws:///z/i-1".to_owned());
    let controllers = ["drover", "machine-controller"].map(|name| workload(name, 0, json!({})));
    let plan = back::plan(&survey(controllers.into(), Some(booting)));
    assert_eq!([&plan.steps[0].says, &plan.steps[1].says], ["start Deployment drover", "wait for m to join"]);
    assert!(plan.obstacles[0].says.contains("cloudProviderSpec.subnetIDs"));
}

/// The Machine after listings over this many minutes have shown no instance for it.
fn after_searching(length: u64, machine: Machine, node: Option<Node>) -> Machine {
    let (mut snapshot, mut inventory, now) = (Snapshot::default(), Inventory::new("c"), Time(0) + minutes(length));
    snapshot.machines.replace(machine.clone());
    node.map(|node| snapshot.nodes.replace(node));
    inventory.watch(&machine.meta.key, machine::interest(&snapshot, &machine), Time(0));
    for at in [Time(0), now] {
        inventory.absorb(&Poll::Listing { inherited: true }, Vec::new(), at);
    }
    let (server, cluster_uid) = ("1.34.3".parse().unwrap(), "c".to_owned());
    let context =
        Context { now, watching_since: Time(0), server, cluster_uid, join_timeout: None, drain_timeout: None };
    let outside =
        Outside { inventory: Ok(&inventory), launch_problem: None, drain: None, has_read_node: true, obstacle: None };
    match machine::decide(&snapshot, &Arc::new(machine.clone()), outside, &context).steps.pop() {
        Some(machine::Step::Write(Write::Machine(Change::Update { after, .. }))) => *after,
        _ => machine,
    }
}

#[test]
fn an_inherited_machine_with_no_instance_is_given_five_minutes() {
    let unlaunched = || inherited(cloud(), json!({}));
    assert!(!after_searching(4, unlaunched(), None).awaits_launch());
    assert!(after_searching(5, unlaunched(), None).awaits_launch());

    let mut deleted = unlaunched();
    deleted.meta.deleted = Some(Time(0));
    assert_eq!(after_searching(4, deleted.clone(), None).meta.finalizers.len(), 1);
    assert!(after_searching(5, deleted, None).meta.finalizers.is_empty());

    let joined = || inherited(cloud(), json!({"nodeRef": {"name": "node"}}));
    assert_eq!(after_searching(5, joined(), None).status.phase, phase::FAILED);
    let with_ready_node = after_searching(60, joined(), Some(ready_node()));
    assert_eq!(machine::waiting_for(&with_ready_node).unwrap().reason, "InstanceNotVisible");
}
