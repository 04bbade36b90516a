//! Reading, adjusting and terminating instances.

use aws_sdk_ec2::types::{AttributeBooleanValue, Filter, Tag};
use base64::{Engine, engine::general_purpose::STANDARD};

use super::{Ec2, client::exactly, convert};
use crate::{
    api::{names::tag, object::TextMap, time::Time},
    plan::{
        failure::{AwsFailure, Class},
        instance::{Instance, State},
        inventory::{Adjustment, Poll, VISIBILITY_LAG},
    },
    process::now,
};

/// A page takes about 15 kB for each instance while it is read.
const PAGE_SIZE: i32 = 250;
const NOT_RUNNING: [&str; 5] = ["pending", "stopping", "stopped", "shutting-down", "terminated"];

impl Ec2 {
    async fn describe(&self, filter: Filter) -> Result<Vec<Instance>, AwsFailure> {
        self.describe_as(vec![filter], |instance| instance).await
    }

    async fn describe_as<T>(&self, filters: Vec<Filter>, keep: impl Fn(Instance) -> T) -> Result<Vec<T>, AwsFailure> {
        let page = |token| {
            let request = self.sdk.describe_instances().set_filters(Some(filters.clone()));
            request.max_results(PAGE_SIZE).set_next_token(token).send()
        };
        self.pages("DescribeInstances", page, |page| {
            let instances = page.reservations().iter().flat_map(|reservation| reservation.instances());
            (instances.map(convert::instance).map(&keep).collect(), page.next_token)
        })
        .await
    }

    /// By filter, because with `InstanceIds` one unknown id fails the whole call. At most 200 ids.
    pub async fn instances_by_id(&self, ids: &[String]) -> Result<Vec<Instance>, AwsFailure> {
        if ids.is_empty() { Ok(Vec::new()) } else { self.describe(exactly("instance-id", ids)).await }
    }

    pub async fn instances_of_launch(&self, client_token: &str) -> Result<Vec<Instance>, AwsFailure> {
        self.describe(exactly("client-token", [client_token])).await
    }

    /// `keep` is applied page by page.
    pub(super) async fn poll<T>(
        &self,
        poll: &Poll,
        cluster_uid: &str,
        keep: impl Fn(Instance) -> T,
    ) -> Result<Vec<T>, AwsFailure> {
        let tagged = |inherited| match inherited {
            true => exactly("tag-key", [tag::CLUSTER_UID, tag::MACHINE_UID]),
            false => exactly(&format!("tag:{}", tag::CLUSTER_UID), [cluster_uid]),
        };
        let filters = match poll {
            Poll::Ids(ids) => vec![exactly("instance-id", ids)],
            Poll::Listing { inherited } => vec![tagged(*inherited)],
            Poll::ShortListing { inherited } => vec![tagged(*inherited), exactly("instance-state-name", NOT_RUNNING)],
        };
        self.describe_as(filters, keep).await
    }

    /// The outcome for each id. One bad id fails a whole call, so a refused batch is halved until it is alone.
    pub async fn terminate(&self, ids: &[String]) -> Vec<(String, Result<State, AwsFailure>)> {
        let mut outcomes = Vec::new();
        let mut batches = Vec::from_iter(Some(ids).filter(|ids| !ids.is_empty()));
        // Enough to find two bad ids. If every id is refused, halving would only spend the rate limit.
        let mut splits_left = 16;
        while let Some(batch) = batches.pop() {
            match self
                .call(
                    "TerminateInstances",
                    self.sdk.terminate_instances().set_instance_ids(Some(batch.to_vec())).send(),
                )
                .await
            {
                Ok(reply) => outcomes.extend(batch.iter().map(|id| {
                    let change = reply.terminating_instances().iter().find(|change| change.instance_id() == Some(id));
                    (id.clone(), Ok(convert::state(change.and_then(|change| change.current_state()))))
                })),
                Err(failure) if batch.len() > 1 && splits_left > 0 && may_concern_one_instance(&failure) => {
                    splits_left -= 1;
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
        let request = self.sdk.cancel_spot_instance_requests().spot_instance_request_ids(id);
        match self.call("CancelSpotInstanceRequests", request.send()).await {
            // A new request may simply not be visible yet.
            Err(failure) if failure.class != Class::NotFound || now() < launched_at + VISIBILITY_LAG => {
                return Err(failure);
            }
            _ => {}
        }
        let launched = self.describe(exactly("spot-instance-request-id", [id])).await?.into_iter();
        let is_successor =
            |it: &Instance| it.spot_request.as_deref() == Some(id) && it.id != instance && !it.state.is_ending();
        let successors: Vec<_> = launched.filter(is_successor).map(|it| it.id).collect();
        self.terminate(&successors).await.into_iter().try_for_each(|(_, outcome)| outcome.map(drop))
    }

    async fn create_tags(&self, resources: Vec<String>, tags: &TextMap) -> Result<(), AwsFailure> {
        if !tags.is_empty() {
            let request = self.sdk.create_tags().set_resources(Some(resources)).set_tags(Some(convert::sdk_tags(tags)));
            self.call("CreateTags", request.send()).await?;
        }
        Ok(())
    }

    pub(super) async fn adjust(&self, instance: &Instance, adjustment: &Adjustment) -> Result<(), AwsFailure> {
        let mut outcome = Ok(());
        if adjustment.disable_source_dest_check {
            let off = AttributeBooleanValue::builder().value(false).build();
            let request = self.sdk.modify_instance_attribute().instance_id(&instance.id).source_dest_check(off);
            // EC2 refuses this for an instance with a second interface, which must not keep its tags from it.
            outcome = self.call("ModifyInstanceAttribute", request.send()).await.map(drop);
        }
        self.create_tags(vec![instance.id.clone()], &adjustment.identity_tags).await?;
        let with_parts: Vec<_> = [&instance.id].into_iter().chain(&instance.parts).cloned().collect();
        // Removals first, to stay within EC2's limit on the number of tags.
        if !adjustment.remove_tags.is_empty() {
            let keys = adjustment.remove_tags.iter().map(|key| Tag::builder().key(key).build()).collect();
            self.call(
                "DeleteTags",
                self.sdk.delete_tags().set_resources(Some(with_parts.clone())).set_tags(Some(keys)).send(),
            )
            .await?;
        }
        self.create_tags(with_parts, &adjustment.set_tags).await.and(outcome)
    }

    pub async fn console(&self, id: &str) -> Result<String, AwsFailure> {
        let read = |latest| {
            self.call("GetConsoleOutput", self.sdk.get_console_output().instance_id(id).set_latest(latest).send())
        };
        let reply = match read(Some(true)).await {
            // Only Nitro instances have live output.
            Err(failure) if failure.code == "UnsupportedOperation" => read(None).await?,
            other => other?,
        };
        let encoded: String = reply.output().unwrap_or_default().split_whitespace().collect();
        Ok(String::from_utf8_lossy(&STANDARD.decode(encoded).unwrap_or_default()).into_owned())
    }
}

/// Termination protection, an id that is not visible yet, or a policy's condition on tags.
fn may_concern_one_instance(failure: &AwsFailure) -> bool {
    matches!(failure.class, Class::NotFound | Class::Configuration) || failure.code == "UnauthorizedOperation"
}
