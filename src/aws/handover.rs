//! What it takes to hand instances over: to or from upstream, to restored Machines, or to the admin.

use super::Ec2;
use crate::{
    api::object::StringMap,
    plan::{
        failure::AwsFailure,
        instance::Instance,
        inventory::{Adjustment, Poll},
    },
};

impl Ec2 {
    /// Every instance that drover or upstream launched, for any cluster.
    pub async fn machine_instances(&self) -> Result<Vec<Instance>, AwsFailure> {
        self.poll(&Poll::Listing { inherited: true }, "", |instance| instance).await
    }

    pub async fn tag_instance(&self, id: &str, tags: &StringMap) -> Result<(), AwsFailure> {
        let instance = Instance { id: id.to_owned(), ..Instance::default() };
        self.adjust(&instance, &Adjustment { identity_tags: tags.clone(), ..Adjustment::default() }).await
    }
}
