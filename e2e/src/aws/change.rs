//! Changes to instances. Each goes to moto first, and into the front's table if moto accepts it.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Instant;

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

    pub(super) async fn start_instances(&self, region: &str, ids: &[&str]) -> Reply {
        self.require_visible(region, ids)?;
        let (now, takes) = (Instant::now(), self.timing.lock().pending);
        let mut started = Vec::new();
        {
            let mut instances = self.instances.lock();
            let named: Vec<_> = instances.iter_mut().filter(|instance| ids.contains(&instance.id.as_str())).collect();
            if named.iter().any(|instance| !instance.is_live() || instance.state() == State::Stopping) {
                return Err(AwsError::new("IncorrectInstanceState", "An instance is not in a state to be started."));
            }
            for instance in named.into_iter().filter(|instance| instance.state() == State::Stopped) {
                instance.history.extend([(now, State::Pending), (now + takes, State::Running)]);
                Arc::make_mut(&mut instance.details)["launchTime"] = format!("{:.3}", jiff::Timestamp::now()).into();
                started.push(instance.clone());
            }
        }
        if !started.is_empty() {
            self.announce(Change::Launched(started)).await;
        }
        Ok(json!({"instancesSet": Vec::from_iter(ids.iter().map(|id| json!({"instanceId": id})))}))
    }

    /// moto expects this attribute to be encoded twice, and EC2 does not.
    fn modify_user_data(&self, id: &str, encoded: &str) -> Reply {
        let mut instances = self.instances.lock();
        let stopped = instances.iter_mut().find(|instance| instance.id == id && instance.state() == State::Stopped);
        let instance =
            stopped.ok_or_else(|| AwsError::new("IncorrectInstanceState", "The instance is not stopped."))?;
        instance.user_data = super::launch::user_data(encoded)?;
        Ok(json!({"return": true}))
    }

    pub(super) async fn change_tags(&self, region: &str, action: &str, params: &Params) -> Reply {
        let ids = params.list("ResourceId");
        self.require_visible(region, &Vec::from_iter(ids.iter().copied().filter(|id| id.starts_with("i-"))))?;
        // moto does not know the spot requests.
        let mut for_moto = params.clone();
        for_moto.0.retain(|name, _| !name.starts_with("ResourceId."));
        for_moto.set_list("ResourceId", &Vec::from_iter(ids.iter().filter(|id| !id.starts_with("sir-"))));
        let reply = self.tell_moto(region, action, &for_moto).await?;
        let named = params.structs("Tag");
        for instance in self.instances.lock().iter_mut() {
            let own = [(&instance.id, &mut instance.tags)].into_iter();
            let of_request = instance.spot_request.as_mut().map(|request| (&request.id, &mut request.tags));
            for (_, tags) in own.chain(of_request).chain(&mut instance.parts).filter(|it| ids.contains(&it.0.as_str()))
            {
                if action == "CreateTags" {
                    tags.extend(params.tags());
                } else {
                    tags.retain(|key, value| {
                        let is_named =
                            |tag: &Params| tag.get("Key") == Some(key) && tag.get("Value").is_none_or(|v| v == value);
                        !named.is_empty() && !named.iter().any(is_named)
                    });
                }
            }
        }
        Ok(reply)
    }

    pub(super) async fn modify_attribute(&self, region: &str, params: &Params) -> Reply {
        let id = params.get("InstanceId").unwrap_or_default();
        self.require_visible(region, &[id])?;
        if let Some(encoded) = params.get("UserData.Value") {
            return self.modify_user_data(id, encoded);
        }
        let reply = self.tell_moto(region, "ModifyInstanceAttribute", params).await?;
        if let Some(check) = params.get("SourceDestCheck.Value")
            && let Some(instance) = self.instances.lock().iter_mut().find(|instance| instance.id == id)
        {
            Arc::make_mut(&mut instance.details)["sourceDestCheck"] = check.into();
        }
        Ok(reply)
    }

    pub(super) async fn modify_metadata_options(&self, region: &str, params: &Params) -> Reply {
        let id = params.get("InstanceId").unwrap_or_default();
        self.require_visible(region, &[id])?;
        let reply = self.tell_moto(region, "ModifyInstanceMetadataOptions", params).await?;
        if let Some(limit) = params.get("HttpPutResponseHopLimit")
            && let Some(instance) = self.instances.lock().iter_mut().find(|instance| instance.id == id)
        {
            Arc::make_mut(&mut instance.details)["metadataOptions"]["httpPutResponseHopLimit"] = limit.into();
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
