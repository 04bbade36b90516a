//! Reads how a running worker was launched, so that a pool can launch its like.

use std::collections::{BTreeMap, BTreeSet};

use aws_sdk_ec2::types::{HttpTokensState, Reservation, Volume};

use super::{Admin, Failed};
use crate::{
    api::volume::Ebs,
    aws::{convert, sdk::exactly},
    plan::instance::Instance,
};

pub struct Worker {
    pub instance: Instance,
    /// The name of its instance profile.
    pub profile: Option<String>,
    pub key_name: Option<String>,
    pub allows_imdsv1: bool,
    pub root_device: String,
    /// By device. A volume that outlives the instance is a workload's, and is left out.
    pub volumes: BTreeMap<String, Ebs>,
}

impl Admin {
    pub async fn worker(&self, id: &str) -> Result<Option<Worker>, Failed> {
        let request = self.ec2.describe_instances().filters(exactly("instance-id", [id]));
        let reservations: Vec<Reservation> = all_pages!("DescribeInstances", request);
        let Some(found) = reservations.iter().flat_map(Reservation::instances).next() else { return Ok(None) };
        let instance = convert::instance(found);
        let request = self.ec2.describe_volumes().filters(exactly("attachment.instance-id", [id]));
        let attached: Vec<Volume> = all_pages!("DescribeVolumes", request);
        let mut volumes = BTreeMap::new();
        for volume in attached.iter().filter(|volume| instance.parts.contains(&convert::text(volume.volume_id()))) {
            let device = convert::text(volume.attachments().first().and_then(|attachment| attachment.device()));
            volumes.insert(device, self.settings_of(volume).await);
        }
        let profile = found.iam_instance_profile().and_then(|profile| profile.arn()?.rsplit('/').next());
        let tokens = found.metadata_options().and_then(|options| options.http_tokens());
        Ok(Some(Worker {
            instance,
            profile: profile.map(str::to_owned),
            key_name: found.key_name.clone().filter(|name| !name.is_empty()),
            allows_imdsv1: tokens == Some(&HttpTokensState::Optional),
            root_device: convert::text(found.root_device_name()),
            volumes,
        }))
    }

    async fn settings_of(&self, volume: &Volume) -> Ebs {
        let mut kms_key = volume.kms_key_id.clone().filter(|key| !key.is_empty());
        // AWS's own key is the default. One that cannot be read is kept, because it may be the admin's.
        if let Some(id) = &kms_key
            && self.disk_key(id).await.is_ok_and(|key| key.is_some_and(|key| key.is_managed_by_aws))
        {
            kms_key = None;
        }
        Ebs {
            gib: volume.size().unwrap_or(0),
            kind: convert::text(volume.volume_type().map(|kind| kind.as_str())),
            iops: volume.iops(),
            throughput: volume.throughput(),
            encrypted: volume.encrypted() == Some(true),
            kms_key,
        }
    }

    /// The subnets of the running instances that have all of these tags.
    pub async fn subnets_of_instances(&self, tags: &[(&String, &String)]) -> Result<BTreeSet<String>, Failed> {
        let filters = tags.iter().map(|(key, value)| exactly(&format!("tag:{key}"), [value]));
        let request = self.ec2.describe_instances().set_filters(Some(filters.collect()));
        let reservations: Vec<Reservation> = all_pages!("DescribeInstances", request);
        let instances = convert::reservations(&reservations).into_iter();
        Ok(instances.filter(|instance| !instance.state.is_ending()).map(|instance| instance.subnet).collect())
    }
}
