//! The controller's calls as dry runs: EC2 says whether it would allow each, and does nothing.

use aws_sdk_ec2::types::{AttributeBooleanValue, Tag};

use super::Sdk;
use crate::{
    api::names::tag,
    plan::{failure::AwsFailure, request::LaunchRequest},
};

pub struct DryRun {
    pub action: &'static str,
    pub refusal: Option<AwsFailure>,
}

/// Every request here is sent through this macro, so that none can be sent without the `DryRun` flag.
macro_rules! dry_run {
    ($ec2:expr, $action:literal, $request:expr) => {{
        let failure = $ec2.send($action, $request.dry_run(true).send()).await.err();
        DryRun { action: $action, refusal: failure.filter(|failure| failure.code != "DryRunOperation") }
    }};
}

impl Sdk {
    pub async fn dry_run_listing(&self) -> DryRun {
        dry_run!(self, "DescribeInstances", self.client.describe_instances().max_results(5))
    }

    pub async fn dry_run_look_ups(&self) -> Vec<DryRun> {
        vec![
            dry_run!(self, "DescribeImages", self.client.describe_images().owners("self")),
            dry_run!(self, "DescribeInstanceTypes", self.client.describe_instance_types().max_results(5)),
            dry_run!(self, "DescribeSecurityGroups", self.client.describe_security_groups()),
            dry_run!(self, "DescribeSubnets", self.client.describe_subnets()),
            dry_run!(self, "DescribeVpcs", self.client.describe_vpcs()),
        ]
    }

    pub async fn dry_run_launch(&self, request: &LaunchRequest) -> DryRun {
        dry_run!(self, "RunInstances", self.launch_call(request).max_count(1))
    }

    /// A policy that is scoped by tags can be tried only on an instance that has them.
    pub async fn dry_run_on_instance(
        &self,
        id: &str,
        source_dest_check: bool,
        spot_request: Option<&str>,
    ) -> Vec<DryRun> {
        let tag = Tag::builder().key(tag::MACHINE_UID).value("dry-run").build();
        let mut dry_runs = vec![
            dry_run!(self, "TerminateInstances", self.client.terminate_instances().instance_ids(id)),
            dry_run!(self, "GetConsoleOutput", self.client.get_console_output().instance_id(id)),
            dry_run!(self, "CreateTags", self.client.create_tags().resources(id).tags(tag.clone())),
            dry_run!(self, "DeleteTags", self.client.delete_tags().resources(id).tags(tag)),
        ];
        if !source_dest_check {
            let off = AttributeBooleanValue::builder().value(false).build();
            let request = self.client.modify_instance_attribute().instance_id(id).source_dest_check(off);
            dry_runs.push(dry_run!(self, "ModifyInstanceAttribute", request));
        }
        if let Some(spot_request) = spot_request {
            let request = self.client.cancel_spot_instance_requests().spot_instance_request_ids(spot_request);
            dry_runs.push(dry_run!(self, "CancelSpotInstanceRequests", request));
        }
        dry_runs
    }
}
