//! The steps that remove what bootstrap made, and nothing else.

use crate::{
    aws::bootstrap::{
        Found, Ingress, Names,
        dependents::{Dependent, Dependents, role_resource},
        steps::Removal,
    },
    plan::listed,
};

/// The steps of a teardown. The resources by which the VPC is found go last, so that a second run finds what is left.
pub fn removals(found: &Found) -> Vec<Removal> {
    let rules = found.rules.iter().filter(|rule| rule.is_ours);
    let mut steps: Vec<_> =
        rules.map(|rule| Removal::Rule { source: rule.source, has_target: rule.has_target }).collect();
    steps.extend(found.queue.iter().filter(|it| it.is_ours).map(|queue| Removal::Queue(queue.url.clone())));
    steps.extend(found.key.iter().filter(|it| it.is_ours).map(|_| Removal::Key));
    steps.extend(found.profile.iter().filter(|it| it.is_ours).map(|it| Removal::Profile { role: it.role.clone() }));
    steps.extend(found.role.iter().filter(|it| it.is_ours).map(|it| Removal::Role { has_policy: it.has_policy }));
    for group in &found.groups {
        let admitted = found.groups.iter().filter(|other| group.ingress.contains(&Ingress::Members(other.tier)));
        let from: Vec<_> = admitted.map(|other| other.id.clone()).collect();
        steps.extend((!from.is_empty()).then(|| Removal::Ingress { group: group.id.clone(), tier: group.tier, from }));
    }
    steps.extend(found.own_subnets().map(|subnet| Removal::Subnet {
        id: subnet.id.clone(),
        association: found.routes.as_ref().and_then(|routes| routes.subnets.get(&subnet.id).cloned()),
    }));
    steps.extend(found.duplicates.iter().cloned());
    steps.extend(found.routes.iter().map(|routes| Removal::RouteTable(routes.id.clone())));
    steps.extend(found.gateway.iter().filter(|it| it.is_ours).map(|gateway| Removal::Gateway {
        id: gateway.id.clone(),
        attached_to: found.vpc.as_ref().filter(|_| gateway.is_attached).map(|vpc| vpc.id.clone()),
    }));
    steps.extend(found.groups.iter().map(|group| Removal::Group(group.id.clone(), group.tier)));
    steps.extend(found.vpc.iter().filter(|it| it.is_ours).map(|vpc| Removal::Vpc(vpc.id.clone())));
    steps
}

/// Says what still uses the resources, if anything does. Teardown then removes nothing.
pub fn blocked_by(names: &Names, found: &Found, dependents: &Dependents) -> Option<String> {
    let in_use = |removal: Removal| match removal {
        Removal::Group(id, _) | Removal::Subnet { id, .. } | Removal::Vpc(id) => Some(id),
        Removal::Gateway { id, .. } => Some(id),
        Removal::Profile { .. } => Some(names.role()),
        Removal::Role { .. } => Some(role_resource(names)),
        _ => None,
    };
    let going: Vec<_> = removals(found).into_iter().filter_map(in_use).collect();
    let affected = |dependents: &[Dependent]| {
        let affected = dependents.iter().filter(|it| it.is_worker || it.uses.iter().any(|used| going.contains(used)));
        listed(affected.map(|dependent| &dependent.name))
    };
    let own_vpc = found.vpc.as_ref().is_some_and(|vpc| vpc.is_ours);
    let is_routed = |id| found.routes.as_ref().is_some_and(|routes| routes.subnets.contains_key(id));
    let foreign_subnets = found.subnets.iter().filter(|subnet| !subnet.is_ours && (own_vpc || is_routed(&subnet.id)));
    let added_policies = found.role.iter().filter(|role| role.is_ours).flat_map(|role| &role.other_policies);
    let checks = [
        (
            "instances still run",
            affected(&dependents.instances),
            "delete the MachineDeployments, and terminate the others",
        ),
        (
            "network interfaces are in use",
            affected(&dependents.interfaces),
            "delete the load balancers or gateways that have them",
        ),
        (
            "subnets that bootstrap did not make use its VPC or routes",
            listed(foreign_subnets.map(|it| &it.id)),
            "delete or reroute them",
        ),
        (
            "other resources depend on the ones to be deleted",
            affected(&dependents.others),
            "delete them, or their rules and routes that refer to bootstrap's resources",
        ),
        ("the node role has policies that bootstrap did not add", listed(added_policies), "remove them from the role"),
    ];
    checks
        .into_iter()
        .find(|(_, which, _)| !which.is_empty())
        .map(|(what, which, fix)| format!("{what} ({which}); {fix}"))
}

impl Removal {
    pub fn describe(&self, names: &Names) -> String {
        match self {
            Self::Rule { source, .. } => format!("delete EventBridge rule {}", names.of(source.name())),
            Self::Queue(_) => format!("delete SQS queue {}", names.base()),
            Self::Key => format!("delete key pair {}", names.base()),
            Self::Profile { .. } => format!("delete instance profile {}", names.role()),
            Self::Role { .. } => format!("delete IAM role {}", names.role()),
            Self::Ingress { tier, .. } => format!("close security group {}", names.of(tier.name())),
            Self::Group(id, tier) => format!("delete security group {} ({id})", names.of(tier.name())),
            Self::Subnet { id, .. } => format!("delete subnet {id}"),
            Self::RouteTable(id) => format!("delete route table {id}"),
            Self::Gateway { id, .. } => format!("delete internet gateway {id}"),
            Self::Vpc(id) => format!("delete VPC {id}"),
        }
    }
}
