//! Changes to instances. Each goes to moto first, and into the front's table if moto accepts it.

use std::collections::HashSet;
use std::sync::Arc;

use serde_json::json;

use super::ec2::{Change, Ec2};
use super::instance::{Instance, State};
use super::wire::{AwsError, Params, Reply};

impl Ec2 {
    pub(super) async fn end_instances(&self, region: &str, ids: &[&str], last: State, reason: &str) -> Reply {
        if !(1..=1000).contains(&ids.len()) {
            return Err(AwsError::new("InvalidParameterCombination", "Name from 1 to 1000 instances."));
        }
        let ids: HashSet<_> = ids.iter().copied().collect();
        let named = |instance: &Instance| ids.contains(instance.id.as_str());

        // moto cannot terminate an instance twice.
        let live: Vec<_> =
            self.instances.lock().iter().filter(|i| named(i) && i.is_live()).map(|i| i.id.clone()).collect();
        if !live.is_empty() {
            let mut params = Params::default();
            params.set_list("InstanceId", &live);
            let action = if last == State::Stopped { "StopInstances" } else { "TerminateInstances" };
            self.tell_moto(region, action, &params).await?;
        }

        let takes = self.timing.lock().shutting_down;
        let (mut ended, mut report) = (vec![], vec![]);
        for instance in self.instances.lock().iter_mut().filter(|instance| named(instance)) {
            let previous = instance.state().describe();
            if instance.end(last, reason, takes) {
                ended.push(instance.clone());
            }
            let current = instance.state().describe();
            report.push(json!({"instanceId": instance.id, "previousState": previous, "currentState": current}));
        }
        if !ended.is_empty() {
            self.announce(Change::Ended(ended)).await;
        }
        Ok(json!({"instancesSet": report}))
    }

    pub(super) async fn change_tags(&self, region: &str, action: &str, params: &Params) -> Reply {
        let mut ids = params.list("ResourceId");
        ids.retain(|id| id.starts_with("i-"));
        self.require_visible(region, &ids)?;
        let reply = self.tell_moto(region, action, params).await?;
        let named = params.structs("Tag");
        for instance in self.instances.lock().iter_mut().filter(|instance| ids.contains(&instance.id.as_str())) {
            if action == "CreateTags" {
                instance.tags.extend(params.tags());
            } else {
                instance.tags.retain(|key, value| {
                    let failing =
                        |tag: &Params| tag.get("Key") == Some(key) && tag.get("Value").is_none_or(|v| v == value);
                    !named.is_empty() && !named.iter().any(failing)
                });
            }
        }
        Ok(reply)
    }

    pub(super) async fn modify_attribute(&self, region: &str, params: &Params) -> Reply {
        let id = params.get("InstanceId").unwrap_or_default();
        self.require_visible(region, &[id])?;
        let reply = self.tell_moto(region, "ModifyInstanceAttribute", params).await?;
        if let Some(check) = params.get("SourceDestCheck.Value")
            && let Some(instance) = self.instances.lock().iter_mut().find(|instance| instance.id == id)
        {
            Arc::make_mut(&mut instance.details)["sourceDestCheck"] = check.into();
        }
        Ok(reply)
    }

    pub(super) fn cancel_spot_requests(&self, params: &Params) -> Reply {
        let mut instances = self.instances.lock();
        let mut report = vec![];
        for id in params.list("SpotInstanceRequestId") {
            let request = instances.iter_mut().filter_map(|i| i.spot_request.as_mut()).find(|request| request.id == id);
            let unknown = || AwsError::new("InvalidSpotInstanceRequestID.NotFound", format!("'{id}' does not exist"));
            request.ok_or_else(unknown)?.cancelled = true;
            report.push(json!({"spotInstanceRequestId": id, "state": "cancelled"}));
        }
        Ok(json!({"spotInstanceRequestSet": report}))
    }
}
