//! Reading whole objects.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{
    config_var::Sensitive,
    deployment::{Bounds, MachineDeployment},
    fixtures::{decode, deployment, machine_spec, overlaid},
    limits,
    machine::{Machine, instance_id_in},
    names::{KUBELET_CONFIG_PREFIX, label},
    node_spec::NodeSpec,
};

fn spec(cloud: Value) -> Arc<NodeSpec> {
    NodeSpec::read(machine_spec(cloud), "pools")
}

#[test]
fn another_spelling_of_a_spec_means_the_same() {
    let by_reference =
        |namespace: Value| json!({"secretKeyRef": {"namespace": namespace, "name": "aws", "key": "ami"}});
    let upstreams_defaults = json!({
        "accessKeyId": "", "assignPublicIP": true, "diskType": "standard", "ebsVolumeEncrypted": null, "tags": null,
        "isSpotInstance": false, "securityGroupIDs": [], "diskIops": 0, "spotInstanceConfig": {"maxPrice": ""},
    });
    for (one, other) in [
        (json!({}), upstreams_defaults),
        (json!({"subnetId": "subnet-1"}), json!({"SubnetID": {"value": "subnet-1"}})),
        (json!({"diskSize": 80}), json!({"diskSize": "80"})),
        (json!({"securityGroupIDs": ["sg-1", "sg-2"]}), json!({"securityGroupIds": ["sg-2", "sg-1"]})),
        (json!({"ami": by_reference(Value::Null)}), json!({"ami": by_reference("pools".into())})),
    ] {
        assert!(spec(one.clone()).means_the_same_as(&spec(other.clone())), "{one} and {other}");
    }
    let mut old_form = machine_spec(json!({}));
    old_form["providerConfig"] = old_form.as_object_mut().unwrap().remove("providerSpec").unwrap();
    let webhooks =
        json!({"metadata": {"labels": {label::OPERATING_SYSTEM: "ubuntu"}}, "versions": {"kubelet": "v1.33.4"}});
    let old_form = NodeSpec::read(overlaid(old_form, webhooks), "pools");
    assert!(old_form.means_the_same_as(&spec(json!({}))) && old_form.for_child().means_the_same_as(&old_form));
}

#[test]
fn a_changed_value_changes_the_normal_form() {
    for change in [
        json!({"assignPublicIP": false}),
        json!({"sourceDestCheck": false}),
        json!({"diskType": "gp3"}),
        json!({"tags": {"kubernetes.io/cluster/demo": "shared"}}),
    ] {
        assert!(!spec(json!({})).launches_like(&spec(change.clone())), "{change}");
    }
    for tags in [json!({"team": ""}), json!({"Team": "a"})] {
        let (before, after) = (spec(json!({"tags": {"team": "a"}})), spec(json!({"tags": tags})));
        assert!(before.launches_like(&after) && !before.means_the_same_as(&after));
    }
}

#[test]
fn a_bad_spec_names_the_field_and_says_how_to_fix_it() {
    let too_many_tags: serde_json::Map<_, _> = (0..=45).map(|n| (n.to_string(), json!(""))).collect();
    for (cloud, words) in [
        (json!({"subnetIdd": "subnet-1"}), "cloudProviderSpec.subnetIdd: unknown field; did you mean subnetId?"),
        (json!({"region": null}), "cloudProviderSpec.region: is required"),
        (json!({"availabilityZone": "us-east-1a"}), "us-east-1a is not in region eu-central-1"),
        (json!({"subnetId": "subnet-*"}), "subnetId: \"subnet-*\" is not an id"),
        (json!({"subnetId": "subnet-1", "subnetIds": ["subnet-2"]}), "remove one of them"),
        (json!({"diskType": "io2"}), "diskIops: is required for io2"),
        (json!({"diskType": "st1", "diskSize": 500}), "cannot boot from st1; use gp3"),
        (json!({"diskSize": "big"}), "diskSize: \"big\" must be a whole number"),
        (json!({"tags": {"drover/cluster-uid": "x"}}), "drover sets this tag itself"),
        (json!({"tags": too_many_tags}), "has 46 entries; keep at most 45"),
        (json!({"accessKeyId": "AKIA"}), "goes with secretAccessKey"),
        (json!({"ami": {"secretKeyRef": {"name": "../x", "key": "k"}}}), "only letters, digits"),
        (json!({"keyName": "k".repeat(limits::SPEC_BYTES)}), "move long values to a ConfigMap"),
        (json!({"sourceDestCheck": {"configMapKeyRef": {"name": "a", "key": "b"}}}), "cannot be a reference"),
    ] {
        let problems = spec(cloud).problems.to_string();
        assert!(problems.contains(words), "{problems}");
    }
    let key = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA";
    let keys = json!({"providerSpec": {"value": {"sshPublicKeys": vec![key; 33]}}});
    let problems = NodeSpec::read(overlaid(machine_spec(json!({})), keys), "pools").problems.to_string();
    assert!(problems.contains("sshPublicKeys: has 33 entries; keep at most 32"), "{problems}");
}

#[test]
fn a_referenced_value_is_checked_and_never_quoted() {
    let spec = spec(json!({"subnetId": {"secretKeyRef": {"name": "aws", "key": "subnet"}}}));
    let with =
        |text: &str| spec.resolve(&spec.references.iter().map(|it| (it.clone(), Ok(Sensitive::new(text)))).collect());
    assert_eq!(with("subnet-1\n").unwrap().instance.subnets, ["subnet-1"]);
    let problems = with("hunter2").unwrap_err().to_string();
    assert!(problems.contains("key subnet of Secret pools/aws") && !problems.contains("hunter2"), "{problems}");
}

#[test]
fn a_pasted_private_key_is_never_quoted() {
    let keys = json!({"providerSpec": {"value": {"sshPublicKeys": ["-----BEGIN PRIVATE KEY-----\nhunter2"]}}});
    let problems = NodeSpec::read(overlaid(machine_spec(json!({})), keys), "pools").problems.to_string();
    assert!(problems.contains("sshPublicKeys[0]: is a private key") && !problems.contains("hunter2"), "{problems}");
}

#[test]
fn a_bad_kubelet_annotation_is_reported_at_its_own_path() {
    let name = format!("{KUBELET_CONFIG_PREFIX}MaxPods");
    let annotated = json!({"metadata": {"annotations": {&name: "many"}}});
    for (patch, parent) in [(annotated.clone(), ""), (json!({"spec": {"template": annotated}}), "spec.template.")] {
        let pool: MachineDeployment = decode(&deployment(patch));
        let fields: Vec<_> = pool.spec.problems.0.iter().map(|problem| problem.field.clone()).collect();
        assert_eq!(fields, [format!("{parent}metadata.annotations[{name}]")]);
        assert_eq!(pool.spec.has_valid_template, parent.is_empty());
    }
}

#[test]
fn a_spec_that_cannot_be_decoded_is_marked_unreadable() {
    for spec in [json!({"replicas": "three"}), json!({"replicas": limits::REPLICAS + 1}), json!({"paused": 7})] {
        let pool: MachineDeployment = decode(&deployment(json!({"spec": spec})));
        assert!(
            pool.spec.is_unreadable && pool.spec.problems.to_string().starts_with("spec."),
            "{:?}",
            pool.spec.problems
        );
    }
    let machine: Machine = decode(&json!({"spec": [], "status": {"conditions": 1, "nodeRef": {"name": "node"}}}));
    assert!(machine.has_joined() && !machine.spec.problems.0.is_empty());
}

#[test]
fn an_invalid_policy_gives_the_safest_setting() {
    let annotations =
        json!({"drover/drain-timeout": "soon", "drover/max-age": "1h", "drover/maintenance-window": "nights"});
    let pool: MachineDeployment = decode(&deployment(json!({"metadata": {"annotations": annotations}})));
    assert_eq!(
        (pool.spec.policy.drain_timeout_or(Some(std::time::Duration::from_secs(60))), pool.spec.policy.max_age),
        (None, None)
    );
    assert_eq!(pool.spec.problems.0.len(), 2);
}

#[test]
fn percentages_round_as_upstreams_do() {
    for (surge, unavailable, replicas, bounds) in [
        (json!("25%"), json!("25%"), 10, (3, 2)),
        (json!(0), json!("10%"), 3, (0, 1)),
        (json!(1), json!(9), 3, (1, 3)),
        (json!("50%"), json!(1), 0, (0, 0)),
    ] {
        let strategy = json!({"rollingUpdate": {"maxSurge": surge, "maxUnavailable": unavailable}});
        let pool: MachineDeployment = decode(&deployment(json!({"spec": {"strategy": strategy}})));
        assert_eq!(pool.bounds(replicas), Bounds { surge: bounds.0, unavailable: bounds.1 });
    }
}

#[test]
fn only_an_aws_provider_id_names_an_instance() {
    for id in ["aws:///eu-central-1a/i-0abc", "aws:///i-0abc", "aws:////i-0abc", "i-0abc"] {
        assert_eq!(instance_id_in(id), Some("i-0abc"));
    }
    for id in ["", "kubermatic://aws/i-0abc", "aws:///zone/i-*", "aws:///zone/"] {
        assert_eq!(instance_id_in(id), None);
    }
}

fn with_provider(provider: Value) -> std::sync::Arc<NodeSpec> {
    NodeSpec::read(overlaid(machine_spec(json!({})), json!({"providerSpec": {"value": provider}})), "pools")
}

#[test]
fn a_kubelet_version_may_lack_its_patch_number() {
    let read =
        |version| NodeSpec::read(overlaid(machine_spec(json!({})), json!({"versions": {"kubelet": version}})), "a");
    assert_eq!(read("1.33").problems.to_string(), "");
    assert!(read("1.33").means_the_same_as(&read("1.33.0")));
}

#[test]
fn a_change_of_case_or_to_false_in_kubelet_config_is_a_change() {
    let read = |config| with_provider(json!({"operatingSystemSpec": {"kubeletConfig": config}}));
    assert!(!read(json!({"featureGates": {"A": false}})).launches_like(&read(json!({"featureGates": {"a": false}}))));
    assert!(read(json!({"featureGates": {"A": null}})).means_the_same_as(&read(json!(null))));
}

#[test]
fn a_mount_that_would_break_the_node_is_refused() {
    let volume = |path: &str| json!({"deviceName": "/dev/sdf", "diskSize": 9, "mountPath": path});
    for (volumes, complaint) in [
        (json!([volume("data")]), "full path"),
        (json!([volume("/data/../etc")]), "full path"),
        (json!([volume("/a b")]), "full path"),
        (json!([volume("/var")]), "would hide files in /var/lib/drover"),
        (json!([volume("/var/lib/containerd/")]), "instanceStorePolicy: would hide the volume"),
        (json!([volume("/data"), volume("/data")]), "[1].mountPath: is used by an earlier volume"),
        (json!([{"deviceName": "/dev/sdb", "virtualName": "ephemeral0", "mountPath": "/data"}]), "is for EBS volumes"),
        (json!([{"deviceName": "sdf xfs /etc\nsdg", "diskSize": 9, "mountPath": "/data"}]), "is not a device"),
    ] {
        let provider = json!({"cloudProviderSpec": {"extraVolumes": volumes}, "operatingSystemSpec": {"instanceStorePolicy": "RAID0"}});
        let problems = with_provider(provider).problems.to_string();
        assert!(problems.contains(complaint), "{problems}");
    }
}
