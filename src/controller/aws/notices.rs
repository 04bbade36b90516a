//! Asking EC2 for its notices. Each listing covers the whole account, so its cost does not grow with each instance.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    Ec2,
    api::{Filter, Reply},
};
use crate::plan::interruption::{InstanceHealth, SPOT_WARNING_CODES};

impl Ec2 {
    /// The ids of the spot instances that are about to stop or end, or have done so lately.
    pub async fn warned_spot_instances(&self) -> Reply<BTreeSet<String>> {
        let filter = Filter::new("status-code", SPOT_WARNING_CODES);
        let ids = self.pages("DescribeSpotInstanceRequests", |token| self.api.describe_spot_requests(&filter, token));
        Ok(ids.await?.into_iter().collect())
    }

    /// The running instances, by id.
    pub async fn instance_health(&self) -> Reply<BTreeMap<String, InstanceHealth>> {
        let listed = self.pages("DescribeInstanceStatus", |token| self.api.describe_instance_status(token));
        Ok(listed.await?.into_iter().collect())
    }
}
