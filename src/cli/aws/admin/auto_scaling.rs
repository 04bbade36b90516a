//! Reads Auto Scaling groups, and takes instances out of them.

use std::collections::{BTreeMap, BTreeSet};

use aws_sdk_autoscaling::types::{AutoScalingGroup, AutoScalingInstanceDetails, InstanceRefreshStatus};

use super::{Admin, Failed, send, send_with_retries};
use crate::aws::convert::text;

const MOST_IDS_TO_DESCRIBE: usize = 50;
pub const MOST_IDS_TO_DETACH: usize = 20;
const REBALANCING: &str = "AZRebalance";

#[derive(Clone, Debug, Default)]
pub struct Group {
    pub name: String,
    pub minimum: i32,
    pub desired: i32,
    pub subnets: Vec<String>,
    /// The target groups and load balancers with which the group registers its instances.
    pub traffic_sources: BTreeSet<String>,
    pub rebalances: bool,
    pub is_refreshing: bool,
    /// By instance id.
    pub members: BTreeMap<String, Member>,
}

#[derive(Clone, Debug)]
pub struct Member {
    /// Such as `InService`.
    pub state: String,
    /// What it counts for in the group's capacity.
    pub weight: i32,
}

impl Admin {
    /// The groups that have any of these instances.
    pub async fn groups_of(&self, instances: &[String]) -> Result<Vec<Group>, Failed> {
        let mut names = BTreeSet::new();
        for ids in instances.chunks(MOST_IDS_TO_DESCRIBE) {
            let request = self.auto_scaling.describe_auto_scaling_instances().set_instance_ids(Some(ids.to_vec()));
            let found: Vec<AutoScalingInstanceDetails> = all_pages!("DescribeAutoScalingInstances", request);
            names.extend(found.into_iter().filter_map(|instance| instance.auto_scaling_group_name));
        }
        let mut groups = Vec::new();
        for name in names {
            let request = || self.auto_scaling.describe_auto_scaling_groups().auto_scaling_group_names(&name).send();
            let reply = send("DescribeAutoScalingGroups", request).await?;
            let is_refreshing = self.is_refreshing(&name).await?;
            groups.extend(reply.auto_scaling_groups().first().map(|found| Group { is_refreshing, ..group(found) }));
        }
        Ok(groups)
    }

    /// A group has one refresh at a time, and lists the latest first.
    async fn is_refreshing(&self, group: &str) -> Result<bool, Failed> {
        use InstanceRefreshStatus::{Cancelled, Failed, RollbackFailed, RollbackSuccessful, Successful};
        let request = || self.auto_scaling.describe_instance_refreshes().auto_scaling_group_name(group).send();
        let reply = send("DescribeInstanceRefreshes", request).await?;
        let mut statuses = reply.instance_refreshes().iter().filter_map(|refresh| refresh.status());
        Ok(statuses.any(|it| ![Cancelled, Failed, RollbackFailed, RollbackSuccessful, Successful].contains(it)))
    }

    pub async fn suspend_rebalancing(&self, group: &str) -> Result<(), Failed> {
        let request =
            self.auto_scaling.suspend_processes().auto_scaling_group_name(group).scaling_processes(REBALANCING);
        send("SuspendProcesses", || request.clone().send()).await.map(drop)
    }

    pub async fn set_minimum(&self, group: &str, minimum: i32) -> Result<(), Failed> {
        let request = self.auto_scaling.update_auto_scaling_group().auto_scaling_group_name(group).min_size(minimum);
        send("UpdateAutoScalingGroup", || request.clone().send()).await.map(drop)
    }

    /// The group's desired capacity falls by as much, so it launches no replacements.
    pub async fn detach(&self, group: &str, instances: &[String]) -> Result<(), Failed> {
        let request = (self.auto_scaling.detach_instances().auto_scaling_group_name(group))
            .set_instance_ids(Some(instances.to_vec()))
            .should_decrement_desired_capacity(true);
        let is_busy = |failure: &crate::plan::failure::AwsFailure| failure.code == "ResourceContention";
        send_with_retries("DetachInstances", is_busy, || request.clone().send()).await.map(drop)
    }
}

fn group(found: &AutoScalingGroup) -> Group {
    let attached = found.traffic_sources().iter().map(|source| text(source.identifier()));
    let member = |instance: &aws_sdk_autoscaling::types::Instance| {
        let state = text(instance.lifecycle_state().map(|state| state.as_str()));
        let weight = instance.weighted_capacity().and_then(|weight| weight.parse().ok()).unwrap_or(1);
        (text(instance.instance_id()), Member { state, weight })
    };
    let subnets = found.vpc_zone_identifier().unwrap_or_default().split(',').map(str::trim).filter(|id| !id.is_empty());
    Group {
        name: text(found.auto_scaling_group_name()),
        minimum: found.min_size().unwrap_or(0),
        desired: found.desired_capacity().unwrap_or(0),
        subnets: subnets.map(str::to_owned).collect(),
        traffic_sources: attached.chain([found.target_group_arns(), found.load_balancer_names()].concat()).collect(),
        rebalances: found.suspended_processes().iter().all(|process| process.process_name() != Some(REBALANCING)),
        is_refreshing: false,
        members: found.instances().iter().map(member).collect(),
    }
}
