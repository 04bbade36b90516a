//! The resources that `drover aws bootstrap` creates, as the plain data that [`super::admin`] takes and returns.

pub mod dependents;
pub mod documents;
pub mod steps;

use std::collections::BTreeSet;

use ipnet::{IpNet, Ipv4Net};
use sha2::{Digest, Sha256};

pub use crate::api::names::tag::MADE_FOR;
use crate::{
    api::{names::tag, object::StringMap},
    plan::{listed, routes::Egress},
};

pub struct Names {
    pub cluster_id: String,
    pub region: String,
}

/// The cluster id, shortened and cleaned so that every AWS service accepts it in a name.
fn name_fragment(cluster_id: &str) -> String {
    let plain: String =
        cluster_id.chars().filter(|c| c.is_ascii_alphanumeric() || "-_".contains(*c)).take(32).collect();
    if plain == cluster_id {
        return plain;
    }
    let digest: String = Sha256::digest(cluster_id).iter().take(4).map(|byte| format!("{byte:02x}")).collect();
    format!("{plain:.23}-{digest}")
}

impl Names {
    /// The name of the VPC, the key pair and the queue, and the start of other names.
    pub fn base(&self) -> String {
        format!("drover-{}", name_fragment(&self.cluster_id))
    }

    pub fn of(&self, part: &str) -> String {
        format!("{}-{part}", self.base())
    }

    /// The name of the node role and its instance profile. IAM is global, so the name includes the region, which lets
    /// each region be torn down separately.
    pub fn role(&self) -> String {
        self.of(&self.region)
    }

    pub fn role_path(cluster_id: &str) -> String {
        format!("/drover/{}/", name_fragment(cluster_id))
    }

    pub fn cluster_tag(&self) -> String {
        format!("{}{}", tag::CLUSTER_PREFIX, self.cluster_id)
    }

    pub fn tags(&self, name: &str) -> StringMap {
        let tags = [(&*self.cluster_tag(), "owned"), (MADE_FOR, &self.cluster_id), (tag::NAME, name)];
        tags.map(|(key, value)| (key.to_owned(), value.to_owned())).into()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tier {
    ControlPlane,
    Workers,
}

impl Tier {
    pub const ALL: [Self; 2] = [Self::ControlPlane, Self::Workers];

    pub fn name(self) -> &'static str {
        match self {
            Self::ControlPlane => "control-plane",
            Self::Workers => "workers",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Ingress {
    /// Every protocol.
    Members(Tier),
    Tcp(i32, IpNet),
}

/// An EventBridge rule that feeds the interruption queue.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum EventSource {
    Instances,
    Health,
}

impl EventSource {
    pub const ALL: [Self; 2] = [Self::Instances, Self::Health];

    pub fn name(self) -> &'static str {
        match self {
            Self::Instances => "instance-events",
            Self::Health => "health-events",
        }
    }
}

/// The ids of the VPCs that may be the cluster's, in the order of preference.
#[derive(Default)]
pub struct VpcCandidates<'a> {
    /// Those that hold bootstrap's groups, route tables or gateways.
    pub built_in: BTreeSet<&'a str>,
    pub named: Option<&'a str>,
    /// Those that bootstrap made.
    pub made: BTreeSet<&'a str>,
    /// Those with the cluster tag.
    pub tagged: BTreeSet<&'a str>,
}

impl<'a> VpcCandidates<'a> {
    pub fn choose(self, names: &Names) -> Result<Option<&'a str>, String> {
        let mut ids = self.built_in;
        ids.extend(self.named);
        if ids.len() > 1 {
            let fix = if self.named.is_some() {
                "drop --vpc-id, or run `drover aws teardown` first"
            } else {
                "delete bootstrap's resources from all but one"
            };
            return Err(format!("cluster {} would be in several VPCs ({}); {fix}", names.cluster_id, listed(ids)));
        }
        let own = ids.first().or(self.made.first()).copied();
        if own.is_none() && self.tagged.len() > 1 {
            let ids = listed(self.tagged);
            return Err(format!("several VPCs have the cluster tag ({ids}); choose one with --vpc-id"));
        }
        Ok(own.or(self.tagged.first().copied()))
    }
}

/// What the account has. `is_ours` means that bootstrap made it, for this cluster.
#[derive(Clone, Debug, Default)]
pub struct Found {
    pub vpc: Option<Vpc>,
    /// All that the VPC has, whoever created them.
    pub subnets: Vec<Subnet>,
    pub gateway: Option<Gateway>,
    /// The route table that bootstrap created. `groups` also holds only what bootstrap created.
    pub routes: Option<Routes>,
    pub groups: Vec<Group>,
    pub role: Option<Role>,
    pub profile: Option<Profile>,
    pub key: Option<KeyPair>,
    pub queue: Option<Queue>,
    pub rules: Vec<Rule>,
    /// Resources that a second run created again, because EC2 did not list the first ones yet.
    pub duplicates: Vec<steps::Removal>,
}

#[derive(Clone, Debug, Default)]
pub struct Vpc {
    pub id: String,
    pub is_ours: bool,
    pub cidr: Ipv4Net,
    pub has_dns_hostnames: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Subnet {
    pub id: String,
    pub is_ours: bool,
    pub has_cluster_tag: bool,
    pub egress: Egress,
    pub zone: String,
    pub cidr: Option<Ipv4Net>,
}

#[derive(Clone, Debug, Default)]
pub struct Gateway {
    pub id: String,
    pub is_ours: bool,
    pub is_attached: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Routes {
    pub id: String,
    pub has_default: bool,
    /// The id of each subnet's association.
    pub subnets: StringMap,
}

#[derive(Clone, Debug)]
pub struct Group {
    pub id: String,
    pub tier: Tier,
    pub ingress: BTreeSet<Ingress>,
}

#[derive(Clone, Debug, Default)]
pub struct Role {
    pub is_ours: bool,
    pub has_policy: bool,
    /// Those that somebody else has added.
    pub other_policies: Vec<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Profile {
    pub is_ours: bool,
    pub role: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub struct KeyPair {
    pub is_ours: bool,
    pub public_key: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Queue {
    pub url: String,
    pub arn: String,
    pub is_ours: bool,
    pub has_policy: bool,
}

#[derive(Clone, Debug)]
pub struct Rule {
    pub source: EventSource,
    pub is_ours: bool,
    pub has_target: bool,
}

impl Found {
    pub fn group(&self, tier: Tier) -> Option<&Group> {
        self.groups.iter().find(|group| group.tier == tier)
    }

    pub fn own_subnets(&self) -> impl Iterator<Item = &Subnet> {
        self.subnets.iter().filter(|subnet| subnet.is_ours)
    }

    /// The subnets for workers, one in each zone: those that bootstrap created or else those with the cluster tag,
    /// preferring private ones that have a way out.
    pub fn worker_subnets(&self) -> Vec<&Subnet> {
        let tagged = || self.subnets.iter().filter(|subnet| subnet.has_cluster_tag);
        let Some(best) = tagged().map(|it| (it.is_ours, it.egress.fit(None))).max() else { return Vec::new() };
        let mut subnets: Vec<_> = tagged().filter(|it| (it.is_ours, it.egress.fit(None)) == best).collect();
        subnets.sort_by_key(|subnet| (&subnet.zone, &subnet.id));
        subnets.dedup_by_key(|subnet| subnet.zone.clone());
        subnets
    }
}
