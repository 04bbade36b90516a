//! What it takes to hand instances over: to or from upstream, to restored Machines, or to the admin.

use super::Ec2;
use crate::{
    api::object::StringMap,
    plan::{failure::AwsFailure, instance::Instance, inventory::Poll},
};

impl Ec2 {
    /// Every instance that drover or upstream launched, for any cluster.
    pub async fn machine_instances(&self) -> Result<Vec<Instance>, AwsFailure> {
        self.poll(&Poll::Listing { inherited: true }, "", |instance| instance).await
    }

    /// Tags the instance's volumes, network interface and spot request, which upstream leaves untagged.
    pub async fn tag_parts(&self, instance: &Instance, tags: &StringMap) -> Result<(), AwsFailure> {
        self.retag(&Vec::from_iter(instance.parts_and_request()), &[], tags).await
    }

    pub async fn tag_instance(&self, id: &str, tags: &StringMap) -> Result<(), AwsFailure> {
        self.retag(&[id.to_owned()], &[], tags).await
    }
}
