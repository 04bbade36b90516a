//! The controller's calls as dry runs: EC2 says whether it would allow each, and does nothing.

use aws_sdk_ec2::types::{AttributeBooleanValue, Tag};

use super::Sdk;
use crate::{
    api::names::tag,
    plan::{failure::AwsFailure, request::LaunchRequest},
};

pub struct Rehearsal {
    pub action: &'static str,
    pub refusal: Option<AwsFailure>,
}

/// The one place that sends these requests, so that none can go without its flag.
macro_rules! rehearse {
    ($ec2:expr, $action:literal, $request:expr) => {{
        let failure = $ec2.send($action, $request.dry_run(true).send()).await.err();
        Rehearsal { action: $action, refusal: failure.filter(|failure| failure.code != "DryRunOperation") }
    }};
}

impl Sdk {
    pub async fn rehearse_listing(&self) -> Rehearsal {
        rehearse!(self, "DescribeInstances", self.client.describe_instances().max_results(5))
    }

    pub async fn rehearse_look_ups(&self) -> Vec<Rehearsal> {
        vec![
            rehearse!(self, "DescribeImages", self.client.describe_images().owners("self")),
            rehearse!(self, "DescribeInstanceTypes", self.client.describe_instance_types().max_results(5)),
            rehearse!(self, "DescribeSecurityGroups", self.client.describe_security_groups()),
            rehearse!(self, "DescribeSubnets", self.client.describe_subnets()),
            rehearse!(self, "DescribeVpcs", self.client.describe_vpcs()),
        ]
    }

    pub async fn rehearse_launch(&self, request: &LaunchRequest) -> Rehearsal {
        rehearse!(self, "RunInstances", self.launch_call(request).max_count(1))
    }

    /// A policy that is scoped by tags can be tried only on an instance that has them.
    pub async fn rehearse_on(&self, id: &str, source_dest_check: bool, spot_request: Option<&str>) -> Vec<Rehearsal> {
        let tag = Tag::builder().key(tag::MACHINE_UID).value("dry-run").build();
        let mut rehearsals = vec![
            rehearse!(self, "TerminateInstances", self.client.terminate_instances().instance_ids(id)),
            rehearse!(self, "GetConsoleOutput", self.client.get_console_output().instance_id(id)),
            rehearse!(self, "CreateTags", self.client.create_tags().resources(id).tags(tag.clone())),
            rehearse!(self, "DeleteTags", self.client.delete_tags().resources(id).tags(tag)),
        ];
        if !source_dest_check {
            let off = AttributeBooleanValue::builder().value(false).build();
            let request = self.client.modify_instance_attribute().instance_id(id).source_dest_check(off);
            rehearsals.push(rehearse!(self, "ModifyInstanceAttribute", request));
        }
        if let Some(spot_request) = spot_request {
            let request = self.client.cancel_spot_instance_requests().spot_instance_request_ids(spot_request);
            rehearsals.push(rehearse!(self, "CancelSpotInstanceRequests", request));
        }
        rehearsals
    }
}
