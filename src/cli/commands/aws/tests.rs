use std::collections::BTreeSet;

use super::{
    bootstrap::steps::{Wanted, steps},
    teardown::steps::{blocked_by, removals},
};
use crate::aws::bootstrap::{
    dependents::{Dependent, Dependents},
    steps::Creation,
    *,
};

fn names(cluster_id: &str) -> Names {
    Names { cluster_id: cluster_id.to_owned(), region: "eu-central-1".to_owned() }
}

fn foreign(subnets: &[(&str, bool)]) -> Found {
    let subnet = |(cidr, has_cluster_tag): &(&str, bool)| Subnet {
        id: (*cidr).to_owned(),
        cidr: cidr.parse().ok(),
        has_cluster_tag: *has_cluster_tag,
        ..Subnet::default()
    };
    Found {
        vpc: Some(Vpc { id: "vpc-1".to_owned(), cidr: "10.0.0.0/16".parse().unwrap(), ..Vpc::default() }),
        subnets: subnets.iter().map(subnet).collect(),
        gateway: Some(Gateway { id: "igw-1".to_owned(), is_ours: false, is_attached: true }),
        role: Some(Role::default()),
        profile: Some(Profile::default()),
        key: Some(KeyPair { is_ours: false, public_key: Some("ssh-ed25519 AAAA theirs".to_owned()) }),
        queue: Some(Queue::default()),
        ..Found::default()
    }
}

#[test]
fn cluster_ids_that_differ_get_names_that_differ_and_fit() {
    let long = "a".repeat(106);
    let roles: BTreeSet<_> = ["a.b", "a:b", "ab", &long, &long[1..]].map(|id| names(id).role()).into();
    assert_eq!(roles.len(), 5);
    assert!(roles.iter().all(|role| role.len() <= 64 && !role.contains(['.', ':'])), "{roles:?}");
}

#[test]
fn the_vpc_with_the_strongest_claim_is_chosen_and_a_tie_is_refused() {
    let choose = |candidates: VpcCandidates<'static>| candidates.choose(&names("c"));
    let tagged = || VpcCandidates { tagged: ["a", "b"].into(), ..VpcCandidates::default() };
    assert_eq!(choose(VpcCandidates::default()), Ok(None));
    assert_eq!(choose(VpcCandidates { tagged: ["a"].into(), ..tagged() }), Ok(Some("a")));
    assert!(choose(tagged()).unwrap_err().contains("cluster tag (a, b)"));
    assert_eq!(choose(VpcCandidates { made: ["d", "c"].into(), ..tagged() }), Ok(Some("c")));
    assert_eq!(choose(VpcCandidates { named: Some("e"), made: ["c"].into(), ..tagged() }), Ok(Some("e")));
    let elsewhere = VpcCandidates { built_in: ["c"].into(), named: Some("e"), ..tagged() };
    assert!(choose(elsewhere).unwrap_err().contains("drop --vpc-id"));
}

#[test]
fn new_subnets_go_where_there_is_room() {
    let wanted = Wanted { zones: vec!["a".to_owned(), "b".to_owned()], ..Wanted::default() };
    let ranges = |found: &Found| {
        let range =
            |step: &Creation| if let Creation::Subnet { cidr, .. } = step { Some(cidr.to_string()) } else { None };
        steps(&names("c"), &wanted, found).map(|steps| steps.iter().filter_map(range).collect::<Vec<_>>())
    };
    assert_eq!(
        ranges(&foreign(&[("10.0.0.0/17", false), ("10.0.128.0/24", false)])).unwrap(),
        ["10.0.160.0/19", "10.0.192.0/19"]
    );
    assert!(ranges(&foreign(&[("10.0.0.0/16", false)])).unwrap_err().contains("no room"));
    assert!(ranges(&foreign(&[("10.0.0.0/24", true)])).unwrap().is_empty());
}

#[test]
fn what_others_made_is_neither_changed_nor_removed() {
    let found = foreign(&[("10.0.0.0/24", true)]);
    let with_key = |key: &str| Wanted { public_key: Some(key.to_owned()), queue: true, ..Wanted::default() };
    let planned = steps(&names("c"), &with_key("ssh-ed25519 AAAA mine"), &found).unwrap();
    let is_own = |step: &Creation| {
        matches!(step, Creation::Group(_) | Creation::Admit(..) | Creation::Rule(_) | Creation::RuleTarget(_))
    };
    assert!(planned.iter().all(is_own), "{planned:?}");
    assert!(steps(&names("c"), &with_key("ssh-ed25519 BBBB"), &found).unwrap_err().contains("another key"));
    assert_eq!(removals(&found), []);
}

#[test]
fn teardown_waits_only_for_what_it_would_harm() {
    let mut found = foreign(&[("10.0.0.0/24", true)]);
    found.groups.push(Group { id: "sg-1".to_owned(), tier: Tier::Workers, ingress: BTreeSet::new() });
    let dependent =
        |uses: &str, is_worker| vec![Dependent { is_worker, ..Dependent::new("t".to_owned(), [uses.to_owned()]) }];
    let object = |found: &Found, instances, interfaces, others| {
        blocked_by(&names("c"), found, &Dependents { instances, interfaces, others }).unwrap_or_default()
    };
    let in_vpc = || dependent("vpc-1", false);
    assert_eq!(object(&found, in_vpc(), in_vpc(), dependent("igw-1", false)), "");
    assert!(object(&found, dependent("vpc-1", true), vec![], vec![]).starts_with("instances still run (t)"));
    assert!(object(&found, vec![], dependent("sg-1", false), vec![]).starts_with("network interfaces"));

    found.gateway = Some(Gateway { id: "igw-1".to_owned(), is_ours: true, is_attached: true });
    found.role = Some(Role { is_ours: true, has_policy: true, other_policies: vec!["ssm".to_owned()] });
    for used in ["sg-1", "igw-1", "role/drover-c-eu-central-1"] {
        assert!(object(&found, vec![], vec![], dependent(used, false)).starts_with("other resources depend"), "{used}");
    }
    let alone = |found: &Found| object(found, vec![], vec![], vec![]);
    assert!(alone(&found).contains("policies that bootstrap did not add (ssm)"));
    let mut routed = found.clone();
    routed.routes = Some(Routes { subnets: [("10.0.0.0/24".to_owned(), String::new())].into(), ..Routes::default() });
    found.vpc.as_mut().unwrap().is_ours = true;
    assert!([routed, found].iter().all(|found| alone(found).starts_with("subnets that bootstrap did not make")));
}
