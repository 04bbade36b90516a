use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::backup;
use crate::{
    api::{
        deployment::MachineDeployment,
        fixtures::{decode, deployment, machine_spec, overlaid},
        names::{self, annotation, label, tag},
        object::{Key, Object},
        time::{Time, minutes},
    },
    commands::manifest::Manifest,
    plan::{
        instance::{Instance, State},
        pool::children,
        restore::{
            Observation,
            instances::{Fleet, Listing},
            plan,
        },
        snapshot::Snapshot,
        takeover::{Effect, Plan},
    },
};

fn pool(patch: Value) -> Value {
    overlaid(deployment(json!({"apiVersion": names::API_VERSION, "kind": "MachineDeployment"})), patch)
}

fn instance(id: &str, tags: &[(&str, &str)]) -> Instance {
    let tags = tags.iter().map(|(key, value)| ((*key).to_owned(), (*value).to_owned())).collect();
    Instance { id: id.to_owned(), zone: "z".to_owned(), state: State::Running, tags, ..Instance::default() }
}

fn launched_for(id: &str, set: &str) -> Instance {
    instance(id, &[(tag::CLUSTER_UID, "ours"), (tag::OWNER, set)])
}

fn add_node(snapshot: &mut Snapshot, id: &str, metadata: Value) {
    let status =
        json!({"conditions": [{"type": "Ready", "status": "True"}], "nodeInfo": {"kubeletVersion": "v1.33.4"}});
    let metadata = overlaid(json!({"name": format!("node-{id}")}), metadata);
    snapshot.nodes.replace(decode(
        &json!({"metadata": metadata, "spec": {"providerID": format!("aws:///z/{id}")}, "status": status}),
    ));
}

/// Adds the pool and its set to the cluster, with a Machine for each instance.
fn add_pool(snapshot: &mut Snapshot, manifest: &Value, ids: &[&str]) {
    let deployment: MachineDeployment = decode(manifest);
    let mut set = children::new_set(snapshot, &deployment, None, Time(0)).unwrap();
    set.meta.uid = "set".to_owned();
    for id in ids {
        let mut machine = children::new_machine(Key::new("pools", *id), &set, &[].into(), Default::default(), Time(0));
        (machine.meta.uid, machine.provider_id) = ((*id).to_owned(), Some(format!("aws:///z/{id}")));
        snapshot.machines.replace(machine);
    }
    snapshot.sets.replace(set);
    snapshot.deployments.replace(deployment);
}

fn restore(file: &[Value], snapshot: Snapshot, instances: Vec<Instance>) -> Plan {
    let manifest = Manifest::parse("file".to_owned(), json!(file).to_string().as_bytes()).unwrap();
    let backup = backup::read(&[manifest]).unwrap();
    let listings = backup.accounts(&snapshot).into_iter().map(|(account, _)| Listing::new(account, instances.clone()));
    let fleet = Fleet { cluster_uid: "ours".to_owned(), listings: listings.collect() };
    let stored_deployments = BTreeMap::from([(Key::new("pools", "web"), pool(json!({})))]);
    plan(&backup, &Observation { fleet, snapshot, stored_deployments, now: Time(0) + minutes(60) }).unwrap()
}

trait Outcome {
    fn written(&self, kind: &str) -> Vec<&Value>;
    fn taken(&self) -> Vec<&str>;
    fn deleted(&self) -> Vec<&str>;
}

impl Outcome for Plan {
    fn written(&self, kind: &str) -> Vec<&Value> {
        let written = self.steps.iter().filter_map(|step| match &step.effect {
            Effect::Create(it, object) | Effect::Patch(it, _, object) => (it.name == kind).then_some(object),
            Effect::Delete(..) => None,
        });
        written.collect()
    }

    fn taken(&self) -> Vec<&str> {
        let ids = self.written("Machine").into_iter().map(|it| it["spec"]["providerID"].as_str().unwrap());
        ids.map(|id| id.trim_start_matches("aws:///z/")).collect()
    }

    fn deleted(&self) -> Vec<&str> {
        let keys = self.steps.iter().filter_map(|step| match &step.effect {
            Effect::Delete(_, key) => Some(key.name.as_str()),
            _ => None,
        });
        keys.collect()
    }
}

#[test]
fn a_manifest_takes_only_its_own_running_instances() {
    let mut snapshot = Snapshot::default();
    let upstreams =
        json!({"labels": {label::OWNED_BY: "old"}, "annotations": {annotation::MACHINE: "pools/web-5d8-x2k4p"}});
    add_node(&mut snapshot, "i-upstream", upstreams);
    add_node(&mut snapshot, "i-marked", json!({"annotations": {annotation::ABANDONED: "true"}}));
    let instances = vec![
        launched_for("i-ours", "pools/web-bcd"),
        instance("i-upstream", &[(tag::MACHINE_UID, "old")]),
        launched_for("i-similar", "pools/web-gpu-bcd"),
        launched_for("i-elsewhere", "other/web-bcd"),
        launched_for("i-marked", "pools/web-bcd"),
        Instance { state: State::ShuttingDown, ..launched_for("i-ending", "pools/web-bcd") },
        instance("i-foreign", &[(tag::CLUSTER_UID, "theirs"), (tag::OWNER, "pools/web-bcd")]),
        instance("i-tagged", &[(tag::CLUSTER_UID, "ours"), (tag::OWNER, "pools/web-bcd"), (tag::ABANDONED, "true")]),
    ];
    let plan = restore(&[pool(json!({"spec": {"replicas": 1}}))], snapshot, instances);
    assert_eq!(plan.taken(), ["i-ours", "i-upstream"]);
    assert_eq!(plan.written("Machine")[1]["metadata"]["name"], "web-5d8-x2k4p");
    let created = plan.written("MachineDeployment")[0];
    assert_eq!(
        (&created["spec"]["replicas"], &created["metadata"]["annotations"][annotation::RESTORING]),
        (&json!(2), &json!("i-ours,i-upstream"))
    );
    let notes = plan.notes.join("\n");
    for words in [
        "quarantined, so they are left alone: i-marked, i-tagged",
        "alone: i-elsewhere, i-similar",
        "register again: i-ours",
    ] {
        assert!(notes.contains(words), "{notes}");
    }
}

#[test]
fn a_backup_keeps_its_rollout_and_loses_its_old_owners() {
    let mut old_cluster = Snapshot::default();
    add_pool(&mut old_cluster, &pool(json!({})), &["i-1", "i-2", "i-gone"]);
    let upgraded = pool(json!({"spec": {"replicas": 2, "template": {"spec": {"versions": {"kubelet": "1.34.3"}}}}}));
    let mut file = vec![upgraded];
    file.extend(
        old_cluster.sets.all().map(|it| it.document()).chain(old_cluster.machines.all().map(|it| it.document())),
    );
    let instances = ["i-1", "i-2", "i-surge"].map(|id| launched_for(id, "pools/web-unknown")).into();
    let plan = restore(&file, Snapshot::default(), instances);

    assert_eq!(plan.taken(), ["i-1", "i-2", "i-surge"]);
    let sizes: Vec<_> = plan.written("MachineSet").iter().map(|set| set["spec"]["replicas"].clone()).collect();
    assert_eq!(
        (sizes, &plan.written("MachineDeployment")[0]["spec"]["replicas"]),
        (vec![json!(2), json!(1)], &json!(2))
    );
    for child in [plan.written("MachineSet"), plan.written("Machine")].concat() {
        assert_eq!(child["metadata"]["ownerReferences"][0]["uid"], "", "{child}");
    }
}

#[test]
fn after_an_old_snapshot_the_running_instances_take_the_place_of_the_ended_ones() {
    let upgraded = pool(json!({"spec": {"template": {"spec": {"versions": {"kubelet": "1.34.3"}}}}}));
    let new_set = children::set_keys(&decode(&upgraded)).next().unwrap().0.to_string();
    let mut snapshot = Snapshot::default();
    add_pool(&mut snapshot, &pool(json!({})), &["i-ended", "i-forgotten"]);
    let instances = vec![
        Instance { state: State::Terminated, ..instance("i-ended", &[]) },
        launched_for("i-3", &new_set),
        launched_for("i-4", &new_set),
    ];
    let plan = restore(&[upgraded], snapshot, instances);
    assert_eq!((plan.deleted(), plan.taken()), (vec!["i-ended", "i-forgotten"], vec!["i-3", "i-4"]));
    let patch = &plan.written("MachineDeployment")[0]["spec"];
    assert_eq!(*patch, json!({"replicas": 3, "template": {"spec": {"versions": {"kubelet": "1.34.3"}}}}));
}

#[test]
fn a_whole_pool_is_left_as_it_is_even_if_the_credentials_are_another_accounts() {
    for instances in [vec![launched_for("i-1", "pools/web-bcd")], Vec::new()] {
        let mut snapshot = Snapshot::default();
        add_pool(&mut snapshot, &pool(json!({})), &["i-1"]);
        assert!(restore(&[pool(json!({}))], snapshot, instances).steps.is_empty());
    }
}

#[test]
fn a_lone_machine_and_a_lone_set_get_their_instances_back() {
    let metadata = json!({"namespace": "pools", "name": "one"});
    let machine = json!({"apiVersion": names::API_VERSION, "kind": "Machine", "metadata": metadata, "spec": machine_spec(json!({}))});
    let instances = vec![launched_for("i-1", "pools/one"), launched_for("i-2", "pools/web")];
    let plan = restore(&[machine, pool(json!({"kind": "MachineSet"}))], Snapshot::default(), instances);
    let owners: Vec<_> =
        plan.written("Machine").iter().map(|it| it["metadata"]["ownerReferences"][0]["name"].clone()).collect();
    assert_eq!((plan.taken(), owners), (vec!["i-1", "i-2"], vec![Value::Null, json!("web")]));
    assert_eq!(plan.written("MachineSet")[0]["metadata"]["annotations"][annotation::RESTORING], "i-2");
}
