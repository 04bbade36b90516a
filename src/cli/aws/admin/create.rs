//! Creates bootstrap's resources. Each gets its tags in the call that creates it, so teardown can always find it.

use std::collections::BTreeSet;

use anyhow::Context;
use aws_sdk_ec2::{
    primitives::Blob,
    types::{AttributeBooleanValue, IpPermission, IpRange, Ipv6Range, ResourceType, TagSpecification, UserIdGroupPair},
};
use aws_sdk_eventbridge::types::Target;
use aws_sdk_sqs::types::QueueAttributeName;
use ipnet::IpNet;

use super::{Admin, PART_NAME, is_absent, send_with_retries};
use crate::{
    api::object::StringMap,
    aws::{
        bootstrap::{
            Found, Gateway, Group, Ingress, KeyPair, Names, Queue, Routes, Subnet, Vpc, documents, steps::Creation,
        },
        convert,
    },
    plan::{failure::AwsFailure, routes::Egress},
};

/// Whether AWS refused only because a resource from an earlier step is not yet visible everywhere.
fn is_propagation_delay(failure: &AwsFailure) -> bool {
    let signs = ["belong to different networks", "Invalid IAM Instance Profile name", "QueueDeletedRecently"];
    is_absent(failure) || signs.iter().any(|sign| failure.cause.message.contains(sign))
}

/// Sends a request, and repeats it until the resources from earlier steps are visible.
macro_rules! create {
    ($action:literal, $request:expr) => {{
        let request = $request;
        send_with_retries($action, is_propagation_delay, || request.clone().send()).await?
    }};
}

const NO_ID: &str = "AWS did not say what it made";

fn tagged(kind: ResourceType, tags: &StringMap) -> TagSpecification {
    TagSpecification::builder().resource_type(kind).set_tags(Some(convert::sdk_tags(tags))).build()
}

pub(super) fn from_group(id: &str) -> IpPermission {
    IpPermission::builder()
        .ip_protocol("-1")
        .user_id_group_pairs(UserIdGroupPair::builder().group_id(id).build())
        .build()
}

fn from_range(port: i32, range: IpNet) -> IpPermission {
    let rule = IpPermission::builder().ip_protocol("tcp").from_port(port).to_port(port);
    match range {
        IpNet::V4(range) => rule.ip_ranges(IpRange::builder().cidr_ip(range.to_string()).build()),
        IpNet::V6(range) => rule.ipv6_ranges(Ipv6Range::builder().cidr_ipv6(range.to_string()).build()),
    }
    .build()
}

impl Admin {
    /// Creates one resource, and records in `found` the ids that later steps and the manifest need.
    pub async fn create(&self, names: &Names, step: &Creation, found: &mut Found) -> anyhow::Result<()> {
        let (ec2, iam) = (&self.ec2, &self.iam);
        let (base, role) = (names.base(), names.role());
        let tags = names.tags(&base);
        let vpc = found.vpc.as_ref().map(|vpc| vpc.id.clone());
        let gateway = found.gateway.as_ref().map(|gateway| gateway.id.clone());
        let table = found.routes.as_ref().map(|routes| routes.id.clone());
        let queue = found.queue.clone().unwrap_or_default();
        let iam_tags = || {
            let tag = |(key, value)| aws_sdk_iam::types::Tag::builder().key(key).value(value).build();
            names.tags(&role).into_iter().map(tag).collect::<Result<Vec<_>, _>>().map(Some)
        };
        match step {
            Creation::Vpc(cidr) => {
                let request = ec2.create_vpc().cidr_block(cidr.to_string());
                let reply = create!("CreateVpc", request.tag_specifications(tagged(ResourceType::Vpc, &tags)));
                let id = reply.vpc.and_then(|it| it.vpc_id).context(NO_ID)?;
                found.vpc = Some(Vpc { id, is_ours: true, cidr: *cidr, has_dns_hostnames: false });
            }
            Creation::DnsHostnames => {
                let on = AttributeBooleanValue::builder().value(true).build();
                create!("ModifyVpcAttribute", ec2.modify_vpc_attribute().set_vpc_id(vpc).enable_dns_hostnames(on));
            }
            Creation::Gateway => {
                let request =
                    ec2.create_internet_gateway().tag_specifications(tagged(ResourceType::InternetGateway, &tags));
                let id =
                    create!("CreateInternetGateway", request).internet_gateway.and_then(|it| it.internet_gateway_id);
                found.gateway = Some(Gateway { id: id.context(NO_ID)?, ..Gateway::default() });
            }
            Creation::AttachGateway => {
                create!(
                    "AttachInternetGateway",
                    ec2.attach_internet_gateway().set_internet_gateway_id(gateway).set_vpc_id(vpc)
                );
            }
            Creation::RouteTable => {
                let request = ec2
                    .create_route_table()
                    .set_vpc_id(vpc)
                    .tag_specifications(tagged(ResourceType::RouteTable, &tags));
                let id = create!("CreateRouteTable", request).route_table.and_then(|it| it.route_table_id);
                found.routes = Some(Routes { id: id.context(NO_ID)?, ..Routes::default() });
            }
            Creation::DefaultRoute => {
                let request = ec2.create_route().set_route_table_id(table).destination_cidr_block("0.0.0.0/0");
                create!("CreateRoute", request.set_gateway_id(gateway));
            }
            Creation::Subnet { zone, cidr } => {
                let mut tags = names.tags(&names.of(zone));
                // Load balancers tell a public subnet by this.
                tags.insert("kubernetes.io/role/elb".to_owned(), "1".to_owned());
                let request = ec2.create_subnet().set_vpc_id(vpc).availability_zone(zone).cidr_block(cidr.to_string());
                let reply = create!("CreateSubnet", request.tag_specifications(tagged(ResourceType::Subnet, &tags)));
                let (id, zone) = (reply.subnet.and_then(|it| it.subnet_id).context(NO_ID)?, zone.clone());
                found.subnets.push(Subnet {
                    id,
                    zone,
                    cidr: Some(*cidr),
                    is_ours: true,
                    has_cluster_tag: true,
                    egress: Egress::Public,
                });
            }
            Creation::RouteSubnet { zone } => {
                let subnet = found.own_subnets().find(|subnet| subnet.zone == *zone).map(|subnet| subnet.id.clone());
                create!(
                    "AssociateRouteTable",
                    ec2.associate_route_table().set_route_table_id(table).set_subnet_id(subnet)
                );
            }
            Creation::Group(tier) => {
                let name = names.of(tier.name());
                let request = ec2
                    .create_security_group()
                    .set_vpc_id(vpc)
                    .group_name(&name)
                    .description(format!("Kubernetes {}", tier.name()));
                let reply = create!(
                    "CreateSecurityGroup",
                    request.tag_specifications(tagged(ResourceType::SecurityGroup, &names.tags(&name)))
                );
                found.groups.push(Group { id: reply.group_id.context(NO_ID)?, tier: *tier, ingress: BTreeSet::new() });
            }
            Creation::Admit(tier, ingress) => {
                let id_of = |tier| found.group(tier).map(|group| &group.id).context(NO_ID);
                let rule = match ingress {
                    Ingress::Members(from) => from_group(id_of(*from)?),
                    Ingress::Tcp(port, range) => from_range(*port, *range),
                };
                create!(
                    "AuthorizeSecurityGroupIngress",
                    ec2.authorize_security_group_ingress().group_id(id_of(*tier)?).ip_permissions(rule)
                );
            }
            Creation::Role => {
                let request = iam.create_role().role_name(&role).path(Names::role_path(&names.cluster_id));
                create!(
                    "CreateRole",
                    request.assume_role_policy_document(documents::node_trust().to_string()).set_tags(iam_tags()?)
                );
            }
            Creation::RolePolicy => {
                let request = iam.put_role_policy().role_name(&role).policy_name(PART_NAME);
                create!("PutRolePolicy", request.policy_document(documents::node_policy().to_string()));
            }
            Creation::Profile => {
                create!(
                    "CreateInstanceProfile",
                    iam.create_instance_profile().instance_profile_name(&role).set_tags(iam_tags()?)
                );
            }
            Creation::AddRoleToProfile => {
                create!(
                    "AddRoleToInstanceProfile",
                    iam.add_role_to_instance_profile().instance_profile_name(&role).role_name(&role)
                );
            }
            Creation::Key(line) => {
                let request = ec2.import_key_pair().key_name(base).public_key_material(Blob::new(line.as_bytes()));
                create!("ImportKeyPair", request.tag_specifications(tagged(ResourceType::KeyPair, &tags)));
                found.key = Some(KeyPair::default());
            }
            Creation::Queue => {
                let request = self.sqs.create_queue().queue_name(base).set_tags(Some(tags.into_iter().collect()));
                // A notice that has waited five minutes is of no use, and would only delay newer ones.
                let request = (request.attributes(QueueAttributeName::MessageRetentionPeriod, "300"))
                    .attributes(QueueAttributeName::SqsManagedSseEnabled, "true");
                let url = create!("CreateQueue", request).queue_url.context(NO_ID)?;
                let request = self.sqs.get_queue_attributes().queue_url(&url);
                let reply = create!("GetQueueAttributes", request.attribute_names(QueueAttributeName::QueueArn));
                let arn = reply.attributes.and_then(|mut it| it.remove(&QueueAttributeName::QueueArn));
                found.queue = Some(Queue { url, arn: arn.context(NO_ID)?, is_ours: true, has_policy: false });
            }
            Creation::QueuePolicy => {
                let policy = documents::queue_policy(names, &queue.arn).to_string();
                create!(
                    "SetQueueAttributes",
                    self.sqs.set_queue_attributes().queue_url(queue.url).attributes(QueueAttributeName::Policy, policy)
                );
            }
            Creation::Rule(source) => {
                let name = names.of(source.name());
                let tag = |(key, value)| aws_sdk_eventbridge::types::Tag::builder().key(key).value(value).build();
                let tags = names.tags(&name).into_iter().map(tag).collect::<Result<_, _>>()?;
                let request =
                    self.events.put_rule().name(name).event_pattern(documents::event_pattern(*source).to_string());
                create!("PutRule", request.set_tags(Some(tags)));
            }
            Creation::RuleTarget(source) => {
                let target = Target::builder().id(PART_NAME).arn(queue.arn).build()?;
                let reply =
                    create!("PutTargets", self.events.put_targets().rule(names.of(source.name())).targets(target));
                if let Some(refused) = reply.failed_entries().first() {
                    anyhow::bail!("PutTargets: {}", refused.error_message().unwrap_or("refused"));
                }
            }
        }
        Ok(())
    }
}
