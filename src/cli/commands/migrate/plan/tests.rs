//! The cases that the lab's migration does not reach.

use std::sync::Arc;

use super::*;
use crate::{
    api::{
        fixtures::{decode, deployment},
        node::Node,
        reason::Reason,
        status::phase,
        time::minutes,
    },
    plan::{
        Context,
        inventory::{Inventory, Poll},
        machine::{self, MachineInputs},
        write::{Change, Write},
    },
};

/// A Machine as upstream leaves it.
fn inherited(cloud: Value, status: Value) -> Machine {
    let metadata = json!({"name": "m", "namespace": "n", "uid": "u", "finalizers": [names::finalizer::INSTANCE]});
    let provider = json!({"cloudProvider": "aws", "operatingSystem": "ubuntu", "cloudProviderSpec": cloud});
    let spec = json!({"versions": {"kubelet": "1.33.4"}, "providerSpec": {"value": provider}});
    decode(&json!({"metadata": metadata, "spec": spec, "status": status}))
}

fn cloud() -> Value {
    json!({"region": "eu-central-1", "instanceType": "t3.medium", "tags": {"KubernetesCluster": "c"}})
}

fn ready_node() -> Node {
    let metadata = json!({"name": "node", "labels": {label::OWNED_BY: "u"}});
    let status = json!({"conditions": [{"type": "Ready", "status": "True"}]});
    decode(&json!({"metadata": metadata, "spec": {"providerID": "aws:///z/i-1"}, "status": status}))
}

fn controller_object(name: &str, replicas: u64, container: Value) -> Value {
    let spec = json!({"replicas": replicas, "template": {"spec": {"containers": [container]}}});
    json!({"metadata": {"name": name}, "spec": spec})
}

fn observation(deployments: Vec<Value>, machine: Option<Machine>) -> Observation {
    let mut observed = Observation { controllers: Controllers::among(deployments).unwrap(), ..Observation::default() };
    if let Some(machine) = machine {
        let identity = Identity { region: String::new(), keys: None, role_arn: None, external_id: None };
        observed.accounts.insert(machine.meta.key.clone(), Ok(identity));
        observed.snapshot.machines.replace(machine);
    }
    observed
}

fn blockers(plan: &Plan) -> Vec<&str> {
    plan.blockers.iter().map(|blocker| blocker.name.as_deref().unwrap_or("-")).collect()
}

fn steps(plan: &Plan) -> Vec<&str> {
    plan.steps.iter().map(|step| step.description.as_str()).collect()
}

fn tagged_instance(id: &str) -> Instance {
    let tags = [(tag::MACHINE_UID, "u"), (tag::LEGACY_CLUSTER, "c")].map(|(key, value)| (key.into(), value.into()));
    Instance { id: id.to_owned(), tags: tags.into(), ..Instance::default() }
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
    let manager = controller_object("osm", 1, json!({"command": ["/bin/osm-controller"], "args": flags}));
    let plan = forward::plan(&observation(vec![controller_object("drover", 0, json!({})), manager], None));
    assert_eq!(blockers(&plan), flags.map(|flag| flag[1..].split('=').next().unwrap()));
    assert!(!format!("{:?}", plan.blockers).contains("hunter2"));
}

#[test]
fn a_flag_that_limits_upstream_stops_the_migration_and_is_not_carried_over() {
    let flags = ["-name=blue", "-master=https://other", "-node-csr-approver=false"];
    let upstream = controller_object("machine-controller", 1, json!({"args": flags}));
    let manager = controller_object("operating-system-manager", 1, json!({}));
    let plan = forward::plan(&observation(vec![controller_object("drover", 0, json!({})), upstream, manager], None));
    assert_eq!(blockers(&plan), ["name", "master", "node-csr-approver"]);
    assert!(!steps(&plan).iter().any(|step| step.starts_with("carry")));

    let drover = controller_object("drover", 0, json!({"args": ["run", "-name", "blue"]}));
    assert_eq!(blockers(&forward::plan(&observation(vec![drover], None))), ["-"]);
}

#[test]
fn without_the_system_manager_node_flags_come_from_the_controller_and_drovers_own_stay() {
    let flags = ["-node-pause-image", "p:1", "-node-no-proxy=a", "-cluster-dns=10.10.10.10"];
    let drover = controller_object("drover", 0, json!({"args": ["run", "--node-no-proxy=b"]}));
    let plan = forward::plan(&observation(
        vec![drover, controller_object("machine-controller", 1, json!({"args": flags}))],
        None,
    ));
    let Effect::Patch(.., patch) = &plan.steps[0].effects[0] else { panic!("no patch") };
    let arguments = &patch["spec"]["template"]["spec"]["containers"][0]["args"];
    assert_eq!(*arguments, json!(["run", "--node-no-proxy=b", "--node-pause-image=p:1"]));
}

#[test]
fn a_missing_or_second_instance_stops_the_migration() {
    let joined = inherited(cloud(), json!({"nodeRef": {"name": "node"}}));
    let mut observed = observation(vec![controller_object("drover", 0, json!({}))], Some(joined));
    observed.snapshot.nodes.replace(ready_node());
    assert_eq!(blockers(&forward::plan(&observed)), ["ec2"]);
    for (id, expected) in [("i-1", &[][..]), ("i-2", &["extra-instance"])] {
        observed.add_instance(tagged_instance(id));
        assert_eq!(blockers(&forward::plan(&observed)), expected);
    }
}

#[test]
fn an_upstream_outside_the_cluster_shows_by_its_lease() {
    let mut observed = observation(vec![controller_object("drover", 0, json!({}))], None);
    observed.lease = json!({"spec": {"holderIdentity": "elsewhere", "renewTime": Time(100)}});
    for (now, expected) in [(110, &["-"][..]), (200, &[])] {
        observed.now = Time(now);
        assert_eq!(blockers(&forward::plan(&observed)), expected);
    }
}

#[test]
fn a_private_bundle_does_not_displace_the_public_authorities() {
    let mounts = json!([{"name": "ca", "mountPath": "/ca"}]);
    let mut controller =
        controller_object("machine-controller", 1, json!({"args": ["-ca-bundle=/ca/pem"], "volumeMounts": mounts}));
    controller["spec"]["template"]["spec"]["volumes"] = json!([{"name": "ca", "configMap": {"name": "ca"}}]);
    let mut observed = observation(vec![controller_object("drover", 0, json!({})), controller], None);
    let pem = rcgen::generate_simple_self_signed(["ca".to_owned()]).unwrap().cert.pem();
    let entries = [("pem".to_owned(), crate::api::config_var::Sensitive::new(&pem))];
    observed.sources.insert((SourceKind::ConfigMap, Key::new(SYSTEM_NAMESPACE, "ca")), entries.into());
    let plan = forward::plan(&observed);
    let [Effect::Create(_, secret), Effect::Patch(.., patch)] = &plan.steps[0].effects[..] else { panic!("no Secret") };
    assert_eq!(secret["stringData"]["ca-bundle"], pem);
    let variables = ControllerDeployment::decode(patch.clone()).unwrap().variables(&Sources::new());
    assert_eq!(variables.into_keys().collect::<Vec<_>>(), ["SSL_CERT_DIR", "SSL_CERT_FILE"]);
}

#[test]
fn when_both_run_the_one_without_the_lease_stops_first() {
    let controller = controller_object("machine-controller", 1, json!({"args": ["-skip-eviction-after=1h"]}));
    let mut observed = observation(vec![controller_object("drover", 2, json!({})), controller], None);
    assert!(observed.controllers.check_upgrade().is_err());
    for (holder, first) in [("upstream", "stop Deployment drover"), ("drover_1", "stop Deployment machine-controller")]
    {
        observed.lease = json!({"spec": {"holderIdentity": holder, "renewTime": Time(0)}});
        assert_eq!(steps(&forward::plan(&observed))[0], first);
    }
    assert!(!steps(&forward::plan(&observed)).contains(&"stop Deployment drover"));
}

#[test]
fn drover_looks_for_an_instance_that_upstream_launched_for_one_of_its_own_machines() {
    let mut machine = inherited(cloud(), json!({}));
    machine.meta.annotate(names::annotation::MANAGED, true);
    let mut observed = observation(vec![controller_object("drover", 2, json!({}))], Some(machine));
    assert_eq!(steps(&forward::plan(&observed)), [""; 0]);
    observed.add_instance(tagged_instance("i-1"));
    assert_eq!(steps(&forward::plan(&observed)), ["have drover look for the instances of 1 Machine"]);
}

#[test]
fn a_machine_that_was_taken_out_of_its_set_and_unknown_node_settings_stop_the_migration() {
    let owned_by = |kind: &str, uid: &str| json!([{"apiVersion": names::API_VERSION, "kind": kind, "name": uid, "uid": uid, "controller": true}]);
    let mut machine = inherited(cloud(), json!({}));
    machine.meta.owners = serde_json::from_value(owned_by("MachineSet", "set")).unwrap();
    let mut observed = observation(vec![controller_object("drover", 0, json!({}))], Some(machine));
    let set =
        json!({"metadata": {"name": "set", "uid": "set", "ownerReferences": owned_by("MachineDeployment", "web")}});
    observed.snapshot.sets.replace(decode(&deployment(set)));
    let restarted = json!({"template": {"metadata": {"annotations": {"forceRestart": "1"}}}});
    let pool = json!({"metadata": {"finalizers": [names::finalizer::SYSTEM_MANAGER]}, "spec": restarted});
    observed.snapshot.deployments.replace(decode(&deployment(pool)));
    let plan = forward::plan(&observed);
    assert_eq!(blockers(&plan), ["node-settings", "relabelled"]);
    assert!(plan.findings.iter().any(|it| it.ends_with("rollout of pools/web, which has 1 Machine to replace")));
}

#[test]
fn a_webhook_is_known_by_its_service_too_and_a_strangers_is_left_on() {
    let mut observed = observation(vec![controller_object("drover", 2, json!({}))], None);
    let configuration = |service: &str| {
        let client = json!({"service": {"name": service}});
        let webhook =
            json!({"name": "pools.example", "clientConfig": client, "rules": [{"apiGroups": [names::GROUP]}]});
        json!({"metadata": {"name": service}, "webhooks": [webhook]})
    };
    observed.webhooks = ["policy-engine", "operating-system-manager-webhook"].map(configuration).into();
    assert_eq!(steps(&forward::plan(&observed)), ["switch off the webhook operating-system-manager-webhook"]);
}

#[test]
fn going_back_restarts_drover_for_a_booting_node_and_stops_at_a_spec_that_upstream_refuses() {
    let mut cloud = cloud();
    cloud["subnetIDs"] = json!(["subnet-1"]);
    let mut booting = inherited(cloud, json!({"instance": {"id": "i-1", "tokenID": "abcdef"}}));
    booting.provider_id = Some("aws:///z/i-1".to_owned());
    let controllers = ["drover", "machine-controller"].map(|name| controller_object(name, 0, json!({})));
    let plan = back::plan(&observation(controllers.into(), Some(booting)));
    assert_eq!(
        [&plan.steps[0].description, &plan.steps[1].description],
        ["start Deployment drover", "wait for m to join"]
    );
    assert!(plan.blockers[0].description.contains("cloudProviderSpec.subnetIDs"));
}

#[test]
fn aws_keys_are_copied_only_from_kubeones_secret() {
    let variable = json!({"name": "AWS_ACCESS_KEY_ID", "valueFrom": {"secretKeyRef": {"name": "aws", "key": "id"}}});
    for (labels, expected) in [(json!({}), "aws"), (json!({label::KUBEONE_ADDON: "x"}), names::MIGRATED_KEYS_SECRET)] {
        let mut controller = controller_object("machine-controller", 1, json!({"env": [variable]}));
        controller["metadata"]["labels"] = labels;
        let mut observed = observation(vec![controller_object("drover", 0, json!({})), controller], None);
        let entries = [("id".to_owned(), crate::api::config_var::Sensitive::new("key"))];
        observed.sources.insert((SourceKind::Secret, Key::new(SYSTEM_NAMESPACE, "aws")), entries.into());
        let plan = forward::plan(&observed);
        let Some(Effect::Patch(.., patch)) = plan.steps[0].effects.last() else { panic!("no patch") };
        let carried = &patch["spec"]["template"]["spec"]["containers"][0]["env"][0];
        assert_eq!(carried["valueFrom"]["secretKeyRef"]["name"], expected);
    }
}

#[test]
fn after_a_failed_handover_drover_waits_for_upstreams_pods_only_if_no_lease_separates_them() {
    let (start, wait) = ("start Deployment drover", "wait for the pods of Deployment machine-controller to end");
    for (flag, expected) in
        [("-enable-leader-election", &[start][..]), ("-enable-leader-election=false", &[wait, start])]
    {
        let mut controller = controller_object("machine-controller", 0, json!({"args": [flag]}));
        controller["spec"]["selector"] = json!({"matchLabels": {"app": "upstream"}});
        let mut observed = observation(vec![controller_object("drover", 0, json!({})), controller], None);
        observed.pods = vec![json!({"metadata": {"labels": {"app": "upstream"}}})];
        assert_eq!(steps(&back::undo(&observed)), expected);
    }
}

#[test]
fn going_back_stops_at_a_deleted_machine_that_upstream_could_not_terminate() {
    let mut cloud = cloud();
    cloud["keyName"] = "admins".into();
    let mut deleted = inherited(cloud, json!({}));
    deleted.meta.deleted = Some(Time(0));
    let controllers = ["drover", "machine-controller"].map(|name| controller_object(name, 0, json!({})));
    let plan = back::plan(&observation(controllers.into(), Some(deleted)));
    assert_eq!(blockers(&plan), ["spec"]);
    assert!(plan.findings.iter().any(|it| it.contains("finishes the deletion of m;")), "{:?}", plan.findings);
}

/// The Machine after listings over this many minutes have shown no instance for it.
fn after_searching(length: u64, machine: Machine, node: Option<Node>) -> Machine {
    let (mut snapshot, mut inventory, now) = (Snapshot::default(), Inventory::new("c"), Time(0) + minutes(length));
    snapshot.machines.replace(machine.clone());
    node.map(|node| snapshot.nodes.replace(node));
    inventory.watch(&machine.meta.key, machine::subscription(&snapshot, &machine), Time(0));
    for at in [Time(0), now] {
        inventory.absorb(&Poll::Listing { inherited: true }, Vec::<crate::plan::instance::Instance>::new(), at);
    }
    let (server, cluster_uid) = ("1.34.3".parse().unwrap(), "c".to_owned());
    let context = Context {
        now,
        watching_since: Time(0),
        server,
        cluster_uid,
        join_timeout: None,
        drain_timeout: None,
        health_gate: None,
        node_defaults: Default::default(),
    };
    let inputs = MachineInputs {
        inventory: Ok(&inventory),
        launch_problem: None,
        answers: &machine::requests::Answers { accident: Some(None), ..Default::default() },
        live_reads: &[],
        blocked_by: None,
    };
    match machine::decide(&snapshot, &Arc::new(machine.clone()), inputs, &context).steps.pop() {
        Some(machine::MachineStep::Write(Write::Machine(Change::Update { after, .. }))) => *after,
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
    assert_eq!(machine::waiting_for(&with_ready_node).unwrap().reason, Reason::InstanceNotVisible);
}
