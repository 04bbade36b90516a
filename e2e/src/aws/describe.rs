//! Reads. The front lists instances itself, because moto's filters are wrong in places and it has no lag.

use std::collections::HashSet;
use std::sync::atomic::Ordering;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use wildmatch::WildMatch;

use super::account::{ACCOUNT, NEXT_BUILD};
use super::ec2::Ec2;
use super::instance::{Instance, State};
use super::wire::{AwsError, Params, Reply};
use crate::cluster::Object;

const CONSOLE_BYTES: usize = 64 * 1024;

/// Filters that compare one field of the description.
const FIELDS: [(&str, &str); 9] = [
    ("client-token", "/clientToken"),
    ("private-ip-address", "/privateIpAddress"),
    ("availability-zone", "/placement/availabilityZone"),
    ("subnet-id", "/subnetId"),
    ("vpc-id", "/vpcId"),
    ("image-id", "/imageId"),
    ("instance-type", "/instanceType"),
    ("instance-lifecycle", "/instanceLifecycle"),
    ("spot-instance-request-id", "/spotInstanceRequestId"),
];

type Reader = Box<dyn Fn(&Instance, State) -> Vec<&str>>;

struct Filter {
    read: Reader,
    /// Values with no wildcard, which a hash finds faster.
    literals: HashSet<String>,
    patterns: Vec<WildMatch>,
}

impl Filter {
    fn parse(filter: &Params) -> Result<Self, AwsError> {
        let name = filter.get("Name").unwrap_or_default();
        let field = FIELDS.iter().find(|(known, _)| *known == name);
        let read: Reader = match (name, name.strip_prefix("tag:").map(String::from), field) {
            (_, Some(key), _) => Box::new(move |instance, _| instance.tag(&key).into_iter().collect()),
            (_, _, Some((_, pointer))) => Box::new(|instance, _| vec![instance.details.text(pointer)]),
            ("instance-id", ..) => Box::new(|instance, _| vec![&instance.id]),
            ("tag-key", ..) => Box::new(|instance, _| instance.tags.keys().map(String::as_str).collect()),
            ("instance-state-name", ..) => Box::new(|_, state| vec![state.name()]),
            ("private-dns-name", ..) => Box::new(|instance, _| vec![&instance.private_dns_name]),
            _ => return Err(AwsError::new("InvalidParameterValue", format!("The lab lacks the filter '{name}'"))),
        };
        let (patterns, literals): (Vec<_>, Vec<_>) =
            filter.list("Value").into_iter().partition(|value| value.contains(['*', '?']));
        Ok(Self {
            read,
            literals: literals.into_iter().map(String::from).collect(),
            patterns: patterns.into_iter().map(WildMatch::new).collect(),
        })
    }

    fn accepts(&self, instance: &Instance, state: State) -> bool {
        let is_wanted =
            |value: &str| self.literals.contains(value) || self.patterns.iter().any(|pattern| pattern.matches(value));
        (self.read)(instance, state).into_iter().any(is_wanted)
    }
}

impl Ec2 {
    pub(super) fn describe_instances(&self, region: &str, params: &Params) -> Reply {
        let filters = params.structs("Filter").iter().map(Filter::parse).collect::<Result<Vec<_>, _>>()?;
        if filters.iter().map(|filter| filter.literals.len() + filter.patterns.len()).sum::<usize>() > 200 {
            return Err(AwsError::new("FilterLimitExceeded", "A call takes at most 200 filter values."));
        }
        let ids = params.list("InstanceId");
        let page_size = match params.get("MaxResults").map(str::parse) {
            None => usize::MAX,
            Some(_) if !ids.is_empty() => {
                return Err(AwsError::new("InvalidParameterCombination", "Give instance ids or MaxResults, not both."));
            }
            Some(Ok(size @ 5..=1000)) => size,
            Some(_) => return Err(AwsError::new("InvalidParameterValue", "MaxResults must be from 5 to 1000.")),
        };
        self.require_visible(region, &ids)?;

        let start = params.get("NextToken").and_then(|token| token.parse().ok()).unwrap_or(0);
        let (time, instances) = (self.read_time(), self.instances.lock());
        let mut found = instances.iter().enumerate().skip(start).filter_map(|(position, instance)| {
            let state = instance.state_at(time)?;
            let named = instance.region == region && (ids.is_empty() || ids.contains(&instance.id.as_str()));
            (named && filters.iter().all(|filter| filter.accepts(instance, state)))
                .then_some((position, instance, state))
        });
        let page: Vec<_> = found.by_ref().take(page_size).collect();
        let reservations = page.chunk_by(|a, b| a.1.reservation == b.1.reservation).map(|members| {
            let described: Value = members.iter().rev().map(|(_, instance, state)| instance.describe(*state)).collect();
            json!({"reservationId": members[0].1.reservation, "ownerId": ACCOUNT, "instancesSet": described})
        });
        let next = found.next().map(|(position, ..)| position.to_string());
        Ok(json!({"reservationSet": reservations.collect::<Value>(), "nextToken": next}))
    }

    pub(super) async fn describe_images(&self, region: &str, params: &Params) -> Reply {
        let mut reply = self.moto.ec2(region, "DescribeImages", params).await?;
        let shows_next = self.next_images_published.load(Ordering::Relaxed);
        let shows_deprecated = params.get("IncludeDeprecated") == Some("true") || params.get("ImageId.1").is_some();
        if let Some(images) = reply["imagesSet"].as_array_mut() {
            images.retain(|image| shows_next || !image.text("/name").contains(NEXT_BUILD));
            images.retain(|image| shows_deprecated || !image.text("/name").starts_with("amzn2-"));
        }
        Ok(reply)
    }

    pub(super) async fn describe_offerings(&self, region: &str, params: &Params) -> Reply {
        let mut reply = self.moto.ec2(region, "DescribeInstanceTypeOfferings", params).await?;
        let not_offered = self.settings.lock().not_offered.clone();
        if let Some(offerings) = reply["instanceTypeOfferingSet"].as_array_mut() {
            offerings.retain(|it| !not_offered.contains(&(it.text("/location"), it.text("/instanceType"))));
        }
        Ok(reply)
    }

    pub(super) async fn describe_subnets(&self, region: &str, params: &Params) -> Reply {
        let mut reply = self.moto.ec2(region, "DescribeSubnets", params).await?;
        let full = self.settings.lock().full_subnets.clone();
        for subnet in reply["subnetSet"].as_array_mut().into_iter().flatten() {
            if full.iter().any(|id| id == subnet.text("/subnetId")) {
                subnet["availableIpAddressCount"] = "0".into();
            }
        }
        Ok(reply)
    }

    /// The lab knows one filter at a time, by id or by status code.
    pub(super) fn describe_spot_requests(&self, params: &Params) -> Reply {
        let field = match params.get("Filter.1.Name").unwrap_or_default() {
            "spot-instance-request-id" => "/spotInstanceRequestId",
            "status-code" => "/status/code",
            name => return Err(AwsError::new("InvalidParameterValue", format!("The lab lacks the filter '{name}'"))),
        };
        let statuses = self.settings.lock().spot_statuses.clone();
        let (values, time, instances) = (params.list("Filter.1.Value"), self.read_time(), self.instances.lock());
        let describe = |instance: &Instance| {
            let request = instance.spot_request.as_ref().filter(|_| instance.state_at(time).is_some())?;
            Some(json!({
                "spotInstanceRequestId": request.id,
                "instanceId": instance.id,
                "type": if request.persistent { "persistent" } else { "one-time" },
                "state": if request.cancelled { "cancelled" } else { "active" },
                "status": {"code": statuses.get(&instance.id).unwrap_or(&"fulfilled")},
            }))
        };
        let found = instances.iter().filter_map(describe).filter(|request| values.contains(&request.text(field)));
        Ok(json!({"spotInstanceRequestSet": found.collect::<Value>()}))
    }

    /// Lists every running instance on one page.
    pub(super) fn describe_instance_status(&self, region: &str) -> Value {
        let settings = self.settings.lock().clone();
        let (time, instances) = (self.read_time(), self.instances.lock());
        let running = instances.iter().filter(|it| it.region == region && it.state_at(time) == Some(State::Running));
        let describe = |Instance { id, .. }: &Instance| {
            let event = |description| json!([{"code": "instance-stop", "description": description}]);
            json!({
                "instanceId": id,
                "eventsSet": settings.scheduled_events.get(id).map(event),
                "systemStatus": {"status": if settings.impaired.contains(id) { "impaired" } else { "ok" }},
                "instanceStatus": {"status": "ok"},
            })
        };
        json!({"instanceStatusSet": running.map(describe).collect::<Value>()})
    }

    pub(super) fn console_output(&self, region: &str, params: &Params) -> Reply {
        let id = params.get("InstanceId").unwrap_or_default();
        self.require_visible(region, &[id])?;
        let console = std::fs::read(self.console_file(id)).ok();
        let output = console.map(|bytes| BASE64_STANDARD.encode(&bytes[bytes.len().saturating_sub(CONSOLE_BYTES)..]));
        Ok(json!({"instanceId": id, "timestamp": format!("{:.3}", jiff::Timestamp::now()), "output": output}))
    }
}
