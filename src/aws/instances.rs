//! Launching, reading, adjusting and terminating instances.

use futures::TryFutureExt;

use super::{Ec2, api::Filter};
use crate::{
    api::{names::tag, object::StringMap, time::Time},
    plan::{
        failure::{AwsFailure, Class},
        instance::{Instance, State},
        inventory::{Adjustment, Poll, VISIBILITY_LAG},
        launch::record::Launch,
    },
    process::now,
};

impl Ec2 {
    pub async fn run_instances(&self, launch: &Launch) -> Result<Vec<Instance>, AwsFailure> {
        let mut instances = self.call("RunInstances", self.api.run_instances(launch)).await?;
        // The reply may lack the tags, which the instances have all the same.
        for instance in &mut instances {
            instance.tags.extend(launch.request.tags.clone());
        }
        Ok(instances)
    }

    async fn describe(&self, filter: Filter) -> Result<Vec<Instance>, AwsFailure> {
        self.pages("DescribeInstances", |token| self.api.describe_instances(&filter, token)).await
    }

    /// By filter, because with `InstanceIds` one unknown id fails the whole call. At most 200 ids.
    pub async fn instances_by_id(&self, ids: &[String]) -> Result<Vec<Instance>, AwsFailure> {
        if ids.is_empty() { Ok(Vec::new()) } else { self.describe(Filter::new("instance-id", ids)).await }
    }

    pub async fn instances_of_launch(&self, client_token: &str) -> Result<Vec<Instance>, AwsFailure> {
        self.describe(Filter::new("client-token", [client_token])).await
    }

    /// `keep` is applied to each page as it arrives, so that the caller can avoid holding a second copy of the fleet.
    pub async fn poll<T>(
        &self,
        poll: &Poll,
        cluster_uid: &str,
        keep: impl Fn(Instance) -> T,
    ) -> Result<Vec<T>, AwsFailure> {
        let filter = match poll {
            Poll::Ids(ids) => Filter::new("instance-id", ids),
            Poll::Listing { inherited: true } => Filter::new("tag-key", [tag::CLUSTER_UID, tag::MACHINE_UID]),
            Poll::Listing { inherited: false } => Filter::new(&format!("tag:{}", tag::CLUSTER_UID), [cluster_uid]),
        };
        let page = |token| {
            let request = self.api.describe_instances(&filter, token);
            request.map_ok(|(instances, next)| (instances.into_iter().map(&keep).collect(), next))
        };
        self.pages("DescribeInstances", page).await
    }

    /// The outcome for each id. One bad id fails a whole call, so a refused batch is halved until each bad id is alone.
    pub async fn terminate(&self, ids: &[String]) -> Vec<(String, Result<State, AwsFailure>)> {
        let mut outcomes = Vec::new();
        let mut batches = Vec::from_iter(Some(ids).filter(|ids| !ids.is_empty()));
        while let Some(batch) = batches.pop() {
            match self.call("TerminateInstances", self.api.terminate_instances(batch)).await {
                Ok(states) => outcomes
                    .extend(batch.iter().map(|id| (id.clone(), Ok(states.get(id).copied().unwrap_or_default())))),
                Err(failure) if batch.len() > 1 && may_concern_one_instance(&failure) => {
                    let (first, second) = batch.split_at(batch.len() / 2);
                    batches.extend([first, second]);
                }
                Err(failure) => outcomes.extend(batch.iter().map(|id| (id.clone(), Err(failure.clone())))),
            }
        }
        outcomes
    }

    /// Terminates instances that have no Machine to cancel their spot requests for them.
    pub async fn discard(&self, instances: &[Instance]) -> Vec<(String, Result<State, AwsFailure>)> {
        let (mut ids, mut outcomes) = (Vec::new(), Vec::new());
        for instance in instances {
            let cancelled = match &instance.spot_request {
                Some(request) => self.cancel_spot_request(request, &instance.id, instance.launched_at).await,
                None => Ok(()),
            };
            match cancelled {
                Ok(()) => ids.push(instance.id.clone()),
                Err(failure) => outcomes.push((instance.id.clone(), Err(failure))),
            }
        }
        outcomes.extend(self.terminate(&ids).await);
        outcomes
    }

    /// Also terminates whatever the request has launched in place of `instance`.
    pub async fn cancel_spot_request(&self, id: &str, instance: &str, launched_at: Time) -> Result<(), AwsFailure> {
        match self.call("CancelSpotInstanceRequests", self.api.cancel_spot_request(id)).await {
            // A new request may simply not be visible yet.
            Err(failure) if failure.class != Class::NotFound || now() < launched_at + VISIBILITY_LAG => {
                return Err(failure);
            }
            _ => {}
        }
        let launched = self.describe(Filter::new("spot-instance-request-id", [id])).await?.into_iter();
        let is_successor =
            |it: &Instance| it.spot_request.as_deref() == Some(id) && it.id != instance && !it.state.is_ending();
        let successors: Vec<_> = launched.filter(is_successor).map(|it| it.id).collect();
        self.terminate(&successors).await.into_iter().try_for_each(|(_, outcome)| outcome.map(drop))
    }

    async fn create_tags(&self, resources: Vec<String>, tags: &StringMap) -> Result<(), AwsFailure> {
        if !tags.is_empty() {
            self.call("CreateTags", self.api.create_tags(&resources, tags)).await?;
        }
        Ok(())
    }

    pub async fn adjust(&self, instance: &Instance, adjustment: &Adjustment) -> Result<(), AwsFailure> {
        let mut outcome = Ok(());
        if adjustment.disable_source_dest_check {
            // EC2 refuses this for an instance with a second interface, which must not keep its tags from it.
            outcome = self.call("ModifyInstanceAttribute", self.api.disable_source_dest_check(&instance.id)).await;
        }
        self.create_tags(vec![instance.id.clone()], &adjustment.identity_tags).await?;
        let with_parts: Vec<_> = [&instance.id].into_iter().chain(&instance.parts).cloned().collect();
        // Removals first, to stay within EC2's limit on the number of tags.
        if !adjustment.remove_tags.is_empty() {
            self.call("DeleteTags", self.api.delete_tags(&with_parts, &adjustment.remove_tags)).await?;
        }
        self.create_tags(with_parts, &adjustment.set_tags).await.and(outcome)
    }

    pub async fn console(&self, id: &str) -> Result<String, AwsFailure> {
        let read = |latest| self.call("GetConsoleOutput", self.api.console_output(id, latest));
        match read(true).await {
            // Only Nitro instances have live output.
            Err(failure) if failure.code == "UnsupportedOperation" => read(false).await,
            outcome => outcome,
        }
    }
}

/// Termination protection, an id that is not visible yet, or a policy's condition on tags.
fn may_concern_one_instance(failure: &AwsFailure) -> bool {
    matches!(failure.class, Class::NotFound | Class::Configuration) || failure.code == "UnauthorizedOperation"
}
