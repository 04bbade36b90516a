use serde_json::{Value, json};

use super::{account::*, cni::Cni, definitions, finding::*, permissions};
use crate::{
    api::{object::StringMap, reason::Reason, status::Cause},
    aws::{
        DryRun,
        admin::{DiskKey, VpcDns},
    },
    plan::{
        failure::{AwsFailure, Class},
        instance::Instance,
        launch_config::{ResolvedLaunchConfig, SecurityGroup, Subnet},
    },
};

#[track_caller]
fn assert_says(finding: &Finding, level: Level, words: &str) {
    let is_as_expected = finding.level == level && finding.message.contains(words);
    assert!(is_as_expected && finding.fix.is_some() == (level != Level::Ok), "{finding:?}");
}

fn subnet(zone: &str, free_addresses: i32) -> Subnet {
    Subnet { id: format!("subnet-{zone}"), zone: zone.to_owned(), free_addresses, ..Subnet::default() }
}

fn tags(cluster_id: &str) -> StringMap {
    [(format!("kubernetes.io/cluster/{cluster_id}"), "shared".to_owned())].into()
}

#[test]
fn subnets_need_addresses_and_the_instance_type() {
    let subnets = [subnet("a", 3), subnet("b", 0)];
    assert_says(&addresses(&subnets[..1], 3), Level::Ok, "3 free");
    assert_says(&addresses(&subnets, 3), Level::Warning, "subnet-b");
    assert_says(&addresses(&subnets, 4), Level::Error, "needs 4");
    let (types, offering) = (["t3.large".to_owned()], ["a".to_owned()]);
    assert_says(&zones(&subnets[..1], &types, &offering), Level::Ok, "a");
    assert_says(&zones(&subnets, &types, &offering), Level::Warning, "t3.large is not offered in b");
    assert_says(&zones(&subnets[1..], &types, &offering), Level::Error, "not offered");
}

#[test]
fn a_disk_key_must_be_enabled_and_symmetric() {
    let key = |state: &str, is_symmetric| {
        disk_key(
            "k",
            Some(&DiskKey { arn: String::new(), state: state.to_owned(), is_symmetric, is_managed_by_aws: false }),
        )
    };
    assert_says(&key("Enabled", true), Level::Ok, "enabled");
    assert_says(&key("PendingDeletion", true), Level::Error, "PendingDeletion");
    assert_says(&key("Enabled", false), Level::Error, "symmetric");
}

#[test]
fn both_of_a_vpcs_dns_settings_are_needed() {
    let check = |hostnames, resolver| dns("vpc-1", &VpcDns { hostnames, resolver }).remove(0);
    assert_says(&check(true, true), Level::Ok, "on");
    assert_says(&check(false, true), Level::Warning, "DNS hostnames off");
    assert_says(&check(true, false), Level::Warning, "DNS support off");
}

#[test]
fn cluster_tags_must_be_there_and_agree() {
    let check = |subnet_tags: StringMap, control_plane: StringMap, group_tags: [StringMap; 2]| {
        let ids = ["sg-1".to_owned(), "sg-2".to_owned()];
        let groups: Vec<_> = ids
            .clone()
            .into_iter()
            .zip(group_tags)
            .map(|(id, tags)| SecurityGroup { id, tags, name: String::new() })
            .collect();
        let subnets = vec![Subnet { tags: subnet_tags, ..subnet("a", 1) }];
        let config = ResolvedLaunchConfig {
            cluster_id: "c".to_owned(),
            subnets,
            security_groups: ids.into(),
            ..ResolvedLaunchConfig::default()
        };
        let control_plane = &[Instance { tags: control_plane, ..Instance::default() }];
        let mut findings = cluster_tags(&Tagged {
            config: &config,
            subnets: &config.subnets,
            vpc: &StringMap::new(),
            groups: &groups,
            control_plane,
        });
        assert_eq!(findings.len(), 1, "{findings:?}");
        findings.remove(0)
    };
    let (ours, none) = (|| tags("c"), StringMap::new);
    assert_says(&check(ours(), ours(), [ours(), none()]), Level::Ok, "kubernetes.io/cluster/c");
    assert_says(&check(none(), ours(), [ours(), none()]), Level::Warning, "subnet-a has no cluster tag");
    assert_says(&check(tags("d"), ours(), [ours(), none()]), Level::Warning, "tagged for cluster d");
    assert_says(&check(ours(), tags("d"), [ours(), none()]), Level::Error, "tagged for cluster d");
    assert_says(&check(ours(), none(), [ours(), none()]), Level::Warning, "has no cluster tag");
    assert_says(&check(ours(), ours(), [ours(), ours()]), Level::Warning, "2 of the nodes' 2 security groups");
    assert_says(&check(ours(), ours(), [none(), none()]), Level::Warning, "0 of the nodes' 2 security groups");
}

#[test]
fn the_source_check_is_an_error_wherever_a_routed_pod_network_meets_it() {
    let (mut routed, why) = (Cni::default(), Some("it routes".to_owned()));
    let earlier = [Instance { id: "i-1".to_owned(), source_dest_check: true, ..Instance::default() }];
    assert_says(&routed.check(None, &earlier), Level::Ok, "on");
    routed.unencapsulated_anywhere = why.clone();
    assert_says(&routed.check(None, &[]), Level::Error, "source check");
    routed.network.unencapsulated = why;
    assert_says(&routed.check(None, &[]), Level::Ok, "off");
    assert_says(&routed.check(None, &earlier), Level::Error, "on i-1");
    assert_says(&routed.check(Some(true), &[]), Level::Error, "source check");
    assert_says(&routed.check(Some(false), &[]), Level::Ok, "off");
}

#[test]
fn a_refused_dry_run_names_what_is_missing() {
    let check = |action, class, code: &str, message: &str| {
        let refusal = AwsFailure { class, code: code.to_owned(), cause: Cause::new(Reason::AWSRefused, message) };
        permissions::check(&[DryRun { action, refusal: Some(refusal) }], "drover aws policy --cluster-id c").remove(0)
    };
    let denied = |action, message: &str| check(action, Class::Denied, "UnauthorizedOperation", message);
    let named = "User: u is not authorized to perform: iam:PassRole on resource: r";
    let ungranted = denied("RunInstances", &format!("{named} because no identity-based policy allows it"));
    assert_eq!(ungranted.message, "IAM does not allow iam:PassRole on resource: r");
    assert!(ungranted.fix.unwrap().contains("--cluster-id c --node-role"));
    for why in ["with an explicit deny in a service control policy", "because no permissions boundary allows it"] {
        let forbidden = denied("RunInstances", &format!("{named} {why}"));
        assert_says(&forbidden, Level::Error, why);
        assert!(forbidden.fix.unwrap().starts_with("change the policy"));
    }
    assert_says(&denied("DeleteTags", "no"), Level::Error, "does not allow ec2:DeleteTags");
    let wrong_key = check("RunInstances", Class::Configuration, "InvalidKeyPair.NotFound", "no such key");
    assert_says(&wrong_key, Level::Error, "no such key");
    assert_says(&check("RunInstances", Class::Throttled, "RequestLimitExceeded", "slow"), Level::Skipped, "slow");
}

#[test]
fn only_a_crd_that_would_drop_a_field_is_out_of_date() {
    let [shipped, ..] = crate::api::crd::definitions();
    let with_status = |change: fn(&mut Value)| {
        let mut live = shipped.clone();
        change(&mut live["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["status"]);
        definitions::pruned_fields(&shipped, &live)
    };
    assert!(with_status(|_| {}).is_empty());
    assert!(with_status(|status| *status = json!({"x-kubernetes-preserve-unknown-fields": true})).is_empty());
    let lacking = with_status(|status| {
        status["properties"]["conditions"]["items"]["properties"].as_object_mut().unwrap().remove("reason");
    });
    assert_eq!(lacking, ["MachineDeployment.status.conditions.reason"]);
}
