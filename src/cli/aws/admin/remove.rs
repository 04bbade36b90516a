//! Carries out teardown's steps.

use super::{Admin, Failed, PART_NAME, create::from_group, send_with_retries, unless_absent};
use crate::{
    aws::bootstrap::{Names, steps::Removal},
    plan::failure::AwsFailure,
};

/// AWS may go on counting a thing as used for a moment after its last user has gone.
fn is_still_used(failure: &AwsFailure) -> bool {
    let has_targets = failure.code == "ValidationException" && failure.cause.message.contains("has targets");
    has_targets || ["DependencyViolation", "DeleteConflict"].contains(&failure.code.as_str())
}

/// Sends a request. What is gone already is no failure.
macro_rules! delete {
    ($action:literal, $request:expr) => {{
        let request = $request;
        unless_absent(send_with_retries($action, is_still_used, || request.clone().send()).await)?;
    }};
}

impl Admin {
    pub async fn remove(&self, names: &Names, removal: &Removal) -> Result<(), Failed> {
        let (ec2, iam, name) = (&self.ec2, &self.iam, names.role());
        match removal {
            Removal::Rule { source, has_target } => {
                let rule = names.of(source.name());
                if *has_target {
                    delete!("RemoveTargets", self.events.remove_targets().rule(&rule).ids(PART_NAME));
                }
                delete!("DeleteRule", self.events.delete_rule().name(rule));
            }
            Removal::Queue(url) => delete!("DeleteQueue", self.sqs.delete_queue().queue_url(url)),
            Removal::Key => delete!("DeleteKeyPair", ec2.delete_key_pair().key_name(names.base())),
            Removal::Profile { role } => {
                if let Some(role) = role {
                    let request = iam.remove_role_from_instance_profile().instance_profile_name(&name).role_name(role);
                    delete!("RemoveRoleFromInstanceProfile", request);
                }
                delete!("DeleteInstanceProfile", iam.delete_instance_profile().instance_profile_name(name));
            }
            Removal::Role { has_policy } => {
                if *has_policy {
                    delete!("DeleteRolePolicy", iam.delete_role_policy().role_name(&name).policy_name(PART_NAME));
                }
                delete!("DeleteRole", iam.delete_role().role_name(name));
            }
            Removal::Ingress { group, from, .. } => {
                let rules = from.iter().map(|id| from_group(id)).collect();
                delete!(
                    "RevokeSecurityGroupIngress",
                    ec2.revoke_security_group_ingress().group_id(group).set_ip_permissions(Some(rules))
                );
            }
            Removal::Group(id, _) => delete!("DeleteSecurityGroup", ec2.delete_security_group().group_id(id)),
            Removal::Subnet { id, association } => {
                if let Some(association) = association {
                    delete!("DisassociateRouteTable", ec2.disassociate_route_table().association_id(association));
                }
                delete!("DeleteSubnet", ec2.delete_subnet().subnet_id(id));
            }
            Removal::RouteTable(id) => delete!("DeleteRouteTable", ec2.delete_route_table().route_table_id(id)),
            Removal::Gateway { id, attached_to } => {
                if let Some(vpc) = attached_to {
                    delete!("DetachInternetGateway", ec2.detach_internet_gateway().internet_gateway_id(id).vpc_id(vpc));
                }
                delete!("DeleteInternetGateway", ec2.delete_internet_gateway().internet_gateway_id(id));
            }
            Removal::Vpc(id) => delete!("DeleteVpc", ec2.delete_vpc().vpc_id(id)),
        }
        Ok(())
    }
}
