//! What becomes of a spec on its way to upstream.

use serde_json::{Value, json};

use super::spec::{Translation, translate};
use crate::api::{
    fixtures::{machine_spec, overlaid},
    node_spec::NodeSpec,
};

/// Translates a spec that upstream accepts, with these changes, and checks that its meaning stays.
fn translated(provider: Value) -> Translation {
    let complete = json!({
        "vpcId": "vpc-1", "availabilityZone": "eu-central-1a", "subnetId": "subnet-1", "securityGroupIDs": ["sg-1"],
        "instanceProfile": "workers",
    });
    let spec = overlaid(machine_spec(complete), json!({"providerSpec": {"value": provider}}));
    let found = translate(&spec, "pools");
    let meaning = |spec: &Value| NodeSpec::read(spec.clone(), "pools");
    assert!(meaning(&spec).means_the_same_as(&meaning(&found.spec)), "{spec} became {}", found.spec);
    assert_eq!(translate(&found.spec, "pools").spec, found.spec);
    found
}

#[test]
fn a_spelling_that_only_drover_reads_is_rewritten() {
    let reference = |namespace: Value| json!({"secretKeyRef": {"namespace": namespace, "name": "aws", "key": "ami"}});
    let cases = [
        (json!({}), "diskSize", json!(50)),
        (json!({"diskSize": "80"}), "diskSize", json!(80)),
        (json!({"DiskSize": {"value": 80}}), "DiskSize", json!(80)),
        (json!({"assignPublicIP": "false"}), "assignPublicIP", json!(false)),
        (json!({"ebsVolumeEncrypted": {"value": "true"}}), "ebsVolumeEncrypted", json!({"value": true})),
        (json!({"isSpotInstance": true}), "spotInstanceConfig", json!({})),
        (json!({"spotInstanceConfig": {"fallbackToOnDemand": false}}), "spotInstanceConfig", json!({})),
        (json!({"sourceDestCheck": true}), "sourceDestCheck", Value::Null),
        (json!({"ami": null}), "ami", json!("")),
        (json!({"ami": reference(Value::Null)}), "ami", reference("pools".into())),
        (json!({"ami": reference("other".into())}), "ami", reference("other".into())),
        (json!({"tags": {"cost": 7}}), "tags", json!({"cost": "7"})),
    ];
    for (cloud, key, expected) in cases {
        let found = translated(json!({"cloudProviderSpec": cloud}));
        let provider = &found.spec["providerSpec"]["value"];
        assert_eq!(provider["cloudProviderSpec"][key], expected, "{cloud}");
        assert_eq!([&provider["operatingSystemSpec"], &found.spec["metadata"]], [&json!({}); 2]);
        assert!(found.unreadable.is_empty() && found.unlaunchable.is_empty(), "{found:?}");
    }
}

#[test]
fn what_upstream_wrote_stays_as_it_is() {
    let cloud = json!({"diskSize": 50, "accessKeyId": "", "ebsVolumeEncrypted": null, "assignPublicIP": true});
    let provider =
        json!({"sshPublicKeys": null, "caPublicKey": "", "operatingSystemSpec": {"distUpgradeOnBoot": false}});
    let spec = overlaid(machine_spec(cloud), json!({"metadata": {"name": "m"}, "providerSpec": {"value": provider}}));
    assert_eq!(translate(&spec, "pools").spec, spec);

    let other_cloud = json!({"providerSpec": {"value": {"cloudProvider": "gce", "cloudProviderSpec": {"zone": "a"}}}});
    let found = translate(&other_cloud, "pools");
    assert!(found.spec == other_cloud && found.unreadable.is_empty());
}

#[test]
fn the_older_name_of_the_provider_spec_is_replaced() {
    let found = translate(&json!({"providerConfig": machine_spec(json!({}))["providerSpec"]}), "pools");
    assert!(found.spec.get("providerConfig").is_none());
    assert_eq!(found.spec["providerSpec"]["value"]["operatingSystem"], "ubuntu");
}

#[test]
fn what_upstream_cannot_read_is_named_without_its_value() {
    let secret = json!({"secretKeyRef": {"name": "hunter2", "key": "k"}});
    let cloud = |fields: Value| json!({"cloudProviderSpec": fields});
    let cases = [
        (json!({"operatingSystem": "debian"}), "operatingSystem must be one of"),
        (json!({"operatingSystem": "Ubuntu"}), "operatingSystem must be one of"),
        (json!({"sshPublicKeys": [secret]}), "sshPublicKeys must be a literal value"),
        (json!({"operatingSystemSpec": {"rhelActivationKey": secret}}), "rhelActivationKey must be a literal value"),
        (cloud(json!({"keyName": "hunter2"})), "cloudProviderSpec.keyName is unknown"),
        (cloud(json!({"spotInstanceConfig": {"fallbackToOnDemand": true}})), "fallbackToOnDemand is unknown"),
        (cloud(json!({"isSpotInstance": secret})), "isSpotInstance must be true or false"),
        (cloud(json!({"diskSize": secret})), "diskSize must be a number"),
        (cloud(json!({"diskType": "gp3", "diskIops": 70_000})), "diskIops is over 64000"),
    ];
    for (provider, expected) in cases {
        let found = translated(provider).unreadable;
        assert!(matches!(&found[..], [why] if why.contains(expected) && !why.contains("hunter2")), "{found:?}");
    }
}

#[test]
fn what_upstream_needs_to_launch_and_what_it_ignores_are_named() {
    let cloud = json!({"vpcId": "", "securityGroupIDs": [], "diskType": "io2", "instanceProfile": "arn:aws:iam::1:x"});
    let system = json!({"preJoinCommands": ["true"], "unattendedUpgrades": false, "disableAutoUpdate": true});
    let found = translated(json!({"cloudProviderSpec": cloud, "operatingSystemSpec": system}));
    let fields: Vec<_> = found.unlaunchable.iter().filter_map(|why| why.split(' ').next()).collect();
    assert_eq!(fields, ["vpcId", "securityGroupIDs", "diskType", "instanceProfile"]);
    assert_eq!(found.ignored, ["operatingSystemSpec.preJoinCommands"]);
    assert!(!found.is_erased && translated(json!({"operatingSystem": "flatcar"})).is_erased);
}

#[test]
fn a_spec_of_any_shape_is_survived() {
    for odd in [json!(null), json!(1), json!("x"), json!([1]), json!({"value": []})] {
        assert_eq!(translate(&odd, "pools").spec, odd);
        let spec = json!({"providerSpec": {"value": {"cloudProviderSpec": odd, "operatingSystem": "ubuntu"}}});
        let found = translate(&spec, "pools");
        assert!(!found.unlaunchable.is_empty(), "{found:?}");
    }
}
