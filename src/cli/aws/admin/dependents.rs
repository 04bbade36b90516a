//! Finds what others have built on what bootstrap made.

use aws_sdk_ec2::types as sdk;

use super::{Admin, Failed, find::is_ours, send, unless_absent};
use crate::{
    api::names::tag,
    aws::{
        bootstrap::{
            Found, Names,
            dependents::{Dependent, Dependents, role_resource},
        },
        convert::{self, text},
        sdk::exactly,
    },
};

impl Admin {
    pub async fn dependents(&self, names: &Names, found: &Found) -> Result<Dependents, Failed> {
        let ec2 = &self.ec2;
        let states = ["pending", "running", "stopping", "stopped", "shutting-down"];
        let live = ec2.describe_instances().filters(exactly("instance-state-name", states)).max_results(1000);
        let reservations = all_pages!("DescribeInstances", live);
        let mut dependents = Dependents {
            instances: reservations
                .iter()
                .flat_map(sdk::Reservation::instances)
                .map(|it| instance(names, it))
                .collect(),
            others: self.other_profiles(names).await?,
            ..Dependents::default()
        };
        let Some(vpc) = &found.vpc else { return Ok(dependents) };
        let in_vpc = || exactly("vpc-id", [&vpc.id]);
        let interfaces = all_pages!(
            "DescribeNetworkInterfaces",
            ec2.describe_network_interfaces().filters(in_vpc()).max_results(1000)
        );
        dependents.interfaces = interfaces.iter().map(interface).collect();
        let groups = all_pages!("DescribeSecurityGroups", ec2.describe_security_groups().filters(in_vpc()));
        dependents.others.extend(groups.iter().filter(|it| !is_ours(names, it.tags())).map(group));
        let tables = all_pages!("DescribeRouteTables", ec2.describe_route_tables().filters(in_vpc()));
        dependents.others.extend(tables.iter().filter(|it| !is_ours(names, it.tags())).map(table));
        Ok(dependents)
    }

    /// The instance profiles, besides bootstrap's, that hold the node role.
    async fn other_profiles(&self, names: &Names) -> Result<Vec<Dependent>, Failed> {
        let request = self.iam.list_instance_profiles_for_role().role_name(names.role());
        let listing =
            send("ListInstanceProfilesForRole", || request.clone().into_paginator().items().send().try_collect());
        let profiles = unless_absent(listing.await)?.unwrap_or_default().into_iter().map(|it| it.instance_profile_name);
        let dependent = |name| Dependent::new(format!("instance profile {name}"), [role_resource(names)]);
        Ok(profiles.filter(|name| *name != names.role()).map(dependent).collect())
    }
}

fn instance(names: &Names, found: &sdk::Instance) -> Dependent {
    let it = convert::instance(found);
    let profile = found.iam_instance_profile().and_then(|profile| profile.arn()?.rsplit('/').next());
    Dependent {
        is_worker: it.tags.contains_key(tag::CLUSTER_UID) && it.tags.contains_key(&names.cluster_tag()),
        ..Dependent::new(it.id, [it.vpc, it.subnet, text(profile)].into_iter().chain(it.security_groups))
    }
}

fn interface(it: &sdk::NetworkInterface) -> Dependent {
    let name = format!("{} {}", text(it.network_interface_id()), text(it.description())).trim().to_owned();
    let groups = it.groups().iter().map(|group| group.group_id());
    Dependent::new(name, [it.vpc_id(), it.subnet_id()].into_iter().chain(groups).map(text))
}

fn group(it: &sdk::SecurityGroup) -> Dependent {
    let rules = it.ip_permissions().iter().chain(it.ip_permissions_egress());
    let named = rules.flat_map(sdk::IpPermission::user_id_group_pairs).map(|pair| pair.group_id());
    // The default group is deleted with its VPC, so it does not block that.
    let vpc = it.vpc_id().filter(|_| it.group_name() != Some("default"));
    Dependent::new(format!("{} {}", text(it.group_id()), text(it.group_name())), named.chain([vpc]).map(text))
}

fn table(it: &sdk::RouteTable) -> Dependent {
    let gateways = it.routes().iter().map(sdk::Route::gateway_id);
    // The main route table is deleted with its VPC, so it does not block that.
    let vpc = it.vpc_id().filter(|_| !it.associations().iter().any(|association| association.main() == Some(true)));
    Dependent::new(text(it.route_table_id()), gateways.chain([vpc]).map(text))
}
