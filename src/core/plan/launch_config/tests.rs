use serde_json::{Value, json};

use super::*;
use crate::api::{
    fixtures::{decode, machine_spec},
    machine::Machine,
    node_spec::NodeSpec,
};

const OURS: &str = "kubernetes.io/cluster/demo";
const THEIRS: &str = "kubernetes.io/cluster/other";

#[test]
fn an_instance_is_not_looked_for_in_another_region() {
    let machine: Machine = decode(&json!({"spec": machine_spec(json!({"region": "eu-central-1"}))}));
    let region_for = |zone| {
        let identity = identity(&machine.spec.provider.account, &Referenced::new(), Some(zone));
        identity.map(|identity| identity.region).map_err(|cause| cause.reason)
    };
    assert_eq!(region_for("eu-central-1b"), Ok("eu-central-1".to_owned()));
    assert_eq!(region_for("us-east-1a"), Err(Reason::RegionChanged));
}

fn spec(cloud: Value) -> InstanceSpec {
    NodeSpec::read(machine_spec(cloud), "pools").provider.instance.clone()
}

fn with_address(public_ip: Option<bool>) -> InstanceSpec {
    spec(json!({"assignPublicIP": public_ip}))
}

fn owned_by(key: &str) -> StringMap {
    [(key.to_owned(), "owned".to_owned())].into()
}

/// Each word is a subnet's id, of the form KIND-ZONE.
fn subnets(ids: &str) -> Vec<Subnet> {
    let subnet = |id: &str| {
        let (kind, zone) = id.split_once('-').unwrap();
        Subnet {
            id: id.to_owned(),
            zone: zone.to_owned(),
            free_addresses: if kind == "full" { 0 } else { 10 },
            egress: match kind {
                "public" => Egress::Public,
                "isolated" => Egress::Isolated,
                _ => Egress::Private,
            },
            tags: owned_by(if kind == "foreign" { THEIRS } else { OURS }),
            ..Subnet::default()
        }
    };
    ids.split(' ').map(subnet).collect()
}

#[test]
fn a_private_subnet_is_chosen_if_it_has_a_way_out() {
    for (public_ip, candidates, expected) in [
        (None, "public-a private-a isolated-a", "private-a"),
        (None, "public-a isolated-a", "public-a"),
        (Some(true), "public-a private-a isolated-a", "public-a"),
        (Some(false), "public-a isolated-a", "isolated-a"),
    ] {
        let chosen = choose_subnet(&with_address(public_ip), "demo", subnets(candidates), &[]).unwrap();
        assert_eq!(chosen.id, expected, "{public_ip:?} {candidates}");
    }
}

#[test]
fn a_pinned_subnet_gives_way_to_a_better_one_and_never_to_a_public_one_unasked() {
    for (public_ip, in_zone, expected) in [
        (None, "public-a private-a", "private-a"),
        (None, "public-a isolated-a full-a foreign-a", "public-a"),
        (None, "isolated-a public-a", "isolated-a"),
        (None, "full-a public-a", "full-a"),
        (None, "full-a public-a private-a", "private-a"),
        (Some(true), "private-a public-a", "public-a"),
    ] {
        let in_zone = subnets(in_zone);
        assert_eq!(in_place_of(&in_zone[0], &with_address(public_ip), "demo", in_zone.clone()).id, expected);
    }
}

#[test]
fn a_selector_takes_the_best_subnets_of_each_zone() {
    for (public_ip, matches, expected) in [
        (None, "public-a private-a public-b isolated-b isolated-c foreign-d", "private-a, public-b"),
        (Some(true), "public-a private-a", "public-a"),
        (Some(false), "private-a public-b", "private-a"),
        (None, "isolated-a isolated-b", "isolated-a, isolated-b"),
        (None, "foreign-a", "foreign-a"),
    ] {
        let best = best_of_selected(&with_address(public_ip), "demo", subnets(matches));
        assert_eq!(listed(best.iter().map(|subnet| &subnet.id)), expected);
    }
}

#[test]
fn a_selector_takes_no_group_of_a_load_balancer_and_at_most_one_with_the_cluster_tag() {
    let selector = spec(json!({"securityGroupSelector": {"tags": {"a": "b"}}})).security_group_selector.unwrap();
    let select = |groups: &[(&str, &str)]| {
        let group = |(name, key): &(&str, &str)| SecurityGroup {
            id: (*name).to_owned(),
            name: (*name).to_owned(),
            tags: owned_by(key),
        };
        selected_groups(&selector, "demo", "vpc-1", &groups.iter().map(group).collect::<Vec<_>>())
    };
    let (nodes, balancer) = (("nodes", OURS), ("k8s-elb-a1", OURS));
    assert_eq!(select(&[nodes, balancer, ("ssh", "team"), ("others", THEIRS)]).unwrap(), ["nodes", "ssh"]);
    let refusal = select(&[balancer]).unwrap_err();
    assert!(refusal.reason == Reason::SecurityGroupNotFound && refusal.message.contains("k8s-elb-a1"), "{refusal}");
    let refusal = select(&[nodes, ("masters", OURS)]).unwrap_err();
    assert!(refusal.reason == Reason::SecurityGroupUnclear && refusal.message.contains("masters, nodes"), "{refusal}");
}
