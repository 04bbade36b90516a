//! Decides what bootstrap must create. Each step is one AWS call, so a second run can continue after any of them.

use ipnet::{IpNet, Ipv4Net};

use crate::aws::bootstrap::{EventSource, Found, Ingress, Names, Tier, steps::Creation};

const SSH_PORT: i32 = 22;
const API_PORT: i32 = 6443;
/// A subnet takes an eighth of the VPC, which leaves room in every region.
const SUBNET_BITS: u8 = 3;
const SMALLEST_SUBNET: u8 = 27;

#[derive(Default)]
pub struct Wanted {
    pub cidr: Ipv4Net,
    pub zones: Vec<String>,
    pub ssh_from: Vec<IpNet>,
    pub api_from: Vec<IpNet>,
    pub public_key: Option<String>,
    pub queue: bool,
}

/// Changes nothing that bootstrap did not make.
pub fn steps(names: &Names, wanted: &Wanted, found: &Found) -> Result<Vec<Creation>, String> {
    let mut steps = network(wanted, found)?;
    steps.extend(Tier::ALL.into_iter().filter(|tier| found.group(*tier).is_none()).map(Creation::Group));
    for tier in Tier::ALL {
        let ssh = wanted.ssh_from.iter().map(|range| Ingress::Tcp(SSH_PORT, *range));
        let api =
            wanted.api_from.iter().filter(|_| tier == Tier::ControlPlane).map(|range| Ingress::Tcp(API_PORT, *range));
        let mut present = found.group(tier).map(|group| group.ingress.clone()).unwrap_or_default();
        let rules = Tier::ALL.map(Ingress::Members).into_iter().chain(ssh).chain(api);
        steps.extend(rules.filter(|rule| present.insert(rule.clone())).map(|rule| Creation::Admit(tier, rule)));
    }

    if found.profile.as_ref().is_none_or(|profile| profile.is_ours) {
        steps.extend(found.role.is_none().then_some(Creation::Role));
        steps.extend(
            found.role.as_ref().is_none_or(|role| role.is_ours && !role.has_policy).then_some(Creation::RolePolicy),
        );
        steps.extend(found.profile.is_none().then_some(Creation::Profile));
        steps.extend(
            found.profile.as_ref().is_none_or(|profile| profile.role.is_none()).then_some(Creation::AddRoleToProfile),
        );
    }

    if let Some(key) = &wanted.public_key {
        let blob = |line: &str| line.split_whitespace().nth(1).map(str::to_owned);
        match &found.key {
            None => steps.push(Creation::Key(key.clone())),
            Some(pair) if pair.public_key.as_deref().is_some_and(|held| blob(held) != blob(key)) => {
                return Err(format!(
                    "key pair {} holds another key; delete it in EC2, or drop --ssh-key",
                    names.base()
                ));
            }
            Some(_) => {}
        }
    }

    if wanted.queue {
        steps.extend(found.queue.is_none().then_some(Creation::Queue));
        steps.extend(
            found
                .queue
                .as_ref()
                .is_none_or(|queue| queue.is_ours && !queue.has_policy)
                .then_some(Creation::QueuePolicy),
        );
        for source in EventSource::ALL {
            let rule = found.rules.iter().find(|rule| rule.source == source);
            steps.extend(rule.is_none().then_some(Creation::Rule(source)));
            steps.extend(
                rule.is_none_or(|rule| rule.is_ours && !rule.has_target).then_some(Creation::RuleTarget(source)),
            );
        }
    }
    Ok(steps)
}

fn network(wanted: &Wanted, found: &Found) -> Result<Vec<Creation>, String> {
    // If the admin has put the cluster tag on existing subnets, those are used and no network is created.
    if found.own_subnets().next().is_none() && !found.worker_subnets().is_empty() {
        return Ok(Vec::new());
    }
    let (vpc, routes) = (found.vpc.as_ref(), found.routes.as_ref());
    let cidr = vpc.map_or(wanted.cidr, |vpc| vpc.cidr);
    let needs = [
        (vpc.is_none(), Creation::Vpc(cidr)),
        (vpc.is_none_or(|vpc| vpc.is_ours && !vpc.has_dns_hostnames), Creation::DnsHostnames),
        (found.gateway.is_none(), Creation::Gateway),
        (found.gateway.as_ref().is_none_or(|gateway| !gateway.is_attached), Creation::AttachGateway),
        (routes.is_none(), Creation::RouteTable),
        (routes.is_none_or(|routes| !routes.has_default), Creation::DefaultRoute),
    ];
    let mut steps: Vec<_> = needs.into_iter().filter(|(is_needed, _)| *is_needed).map(|(_, step)| step).collect();
    let mut taken: Vec<_> = found.subnets.iter().filter_map(|subnet| subnet.cidr).collect();
    for zone in wanted.zones.iter().filter(|zone| !found.own_subnets().any(|subnet| subnet.zone == **zone)) {
        let free = free_range(cidr, &taken).ok_or_else(|| {
            format!("{cidr} has no room for a subnet in {zone}; give fewer --zones, or put the cluster tag on subnets that exist")
        })?;
        taken.push(free);
        steps.extend([
            Creation::Subnet { zone: zone.clone(), cidr: free },
            Creation::RouteSubnet { zone: zone.clone() },
        ]);
    }
    let unrouted =
        found.own_subnets().filter(|subnet| routes.is_none_or(|routes| !routes.subnets.contains_key(&subnet.id)));
    steps.extend(unrouted.map(|subnet| Creation::RouteSubnet { zone: subnet.zone.clone() }));
    Ok(steps)
}

fn free_range(within: Ipv4Net, taken: &[Ipv4Net]) -> Option<Ipv4Net> {
    let sizes = within.prefix_len() + SUBNET_BITS..=SMALLEST_SUBNET;
    let mut ranges = sizes.filter_map(|size| within.subnets(size).ok()).flatten();
    ranges.find(|range| !taken.iter().any(|other| other.contains(range) || range.contains(other)))
}

impl Creation {
    pub fn describe(&self, names: &Names) -> String {
        let (base, role) = (names.base(), names.role());
        match self {
            Self::Vpc(cidr) => format!("create VPC {base} ({cidr})"),
            Self::DnsHostnames => "turn on the VPC's DNS hostnames".to_owned(),
            Self::Gateway => "create an internet gateway".to_owned(),
            Self::AttachGateway => "attach the gateway to the VPC".to_owned(),
            Self::RouteTable => "create a route table".to_owned(),
            Self::DefaultRoute => "route 0.0.0.0/0 to the gateway".to_owned(),
            Self::Subnet { zone, cidr } => format!("create a public subnet in {zone} ({cidr})"),
            Self::RouteSubnet { zone } => format!("give the subnet in {zone} the route table"),
            Self::Group(tier) => format!("create security group {}", names.of(tier.name())),
            Self::Admit(tier, Ingress::Members(from)) => {
                format!("open {} to {}, every protocol", tier.name(), from.name())
            }
            Self::Admit(tier, Ingress::Tcp(port, from)) => format!("open {} to {from}, TCP port {port}", tier.name()),
            Self::Role => format!("create IAM role {role}"),
            Self::RolePolicy => "let the role describe instances and pull from ECR".to_owned(),
            Self::Profile => format!("create instance profile {role}"),
            Self::AddRoleToProfile => "add the role to the profile".to_owned(),
            Self::Key(_) => format!("import the SSH key as key pair {base}"),
            Self::Queue => format!("create SQS queue {base}"),
            Self::QueuePolicy => "let the rules write to the queue".to_owned(),
            Self::Rule(source) => format!("create EventBridge rule {}", names.of(source.name())),
            Self::RuleTarget(source) => format!("send {} to the queue", source.name()),
        }
    }
}
