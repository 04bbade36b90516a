//! RunInstances. moto reads the request and makes the resources; the front adds EC2's rules.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::account::ACCOUNT;
use super::ec2::{Change, Ec2};
use super::faults::Shortage;
use super::instance::{Instance, SpotRequest, State};
use super::wire::{AwsError, Params, Reply, tags_of};
use super::{invented, placement};
use crate::cluster::Object;

const USER_DATA_LIMIT: usize = 16_384;

pub(super) struct TokenUse {
    request: Arc<Params>,
    /// It is `None` if the launch failed. EC2 still remembers the token and its request in that case.
    reservation: Option<String>,
}

struct Launch<'a> {
    region: &'a str,
    zone: String,
    request: Arc<Params>,
    user_data: Arc<[u8]>,
    least: usize,
    most: usize,
}

impl Ec2 {
    pub(super) async fn run_instances(&self, region: &str, request: &Params) -> Reply {
        check_tags(request)?;
        check_iops(request)?;
        let (least, most) = counts(request)?;
        let zone = self.zone_of(region, request).await?;
        self.check_settings(&zone, request)?;
        let launch = Launch {
            region,
            zone,
            request: Arc::new(request.clone()),
            user_data: user_data(request.get("UserData").unwrap_or_default())?,
            least,
            most,
        };

        let mut tokens = self.tokens.lock().await;
        let token = request.get("ClientToken").map(|token| (launch.zone.clone(), token.to_owned()));
        if token.as_ref().is_some_and(|(_, token)| token.len() > 64 || !token.is_ascii()) {
            return Err(invalid("A client token has at most 64 ASCII characters."));
        }
        let honours_tokens = !self.settings.lock().ignores_client_tokens;
        match token.as_ref().and_then(|token| tokens.get(token)).filter(|_| honours_tokens) {
            Some(earlier) if earlier.request != launch.request => {
                return Err(AwsError::new("IdempotentParameterMismatch", "The token was used with other arguments."));
            }
            Some(TokenUse { reservation: Some(id), .. }) => return Ok(self.reservation(id)),
            _ => {}
        }
        let launched = self.create(&launch).await;
        let reservation = launched.as_ref().ok().map(|instances| instances[0].reservation.clone());
        tokens.extend(token.map(|token| (token, TokenUse { request: launch.request, reservation })));

        let launched = launched?;
        self.instances.lock().extend(launched.iter().cloned());
        let reply = self.reservation(&launched[0].reservation);
        self.announce(Change::Launched(launched)).await;
        Ok(reply)
    }

    fn check_settings(&self, zone: &str, request: &Params) -> Result<(), AwsError> {
        let settings = self.settings.lock();
        let instance_type = request.get("InstanceType").unwrap_or_default();
        let has_tags_in_metadata = request
            .get("MetadataOptions.InstanceMetadataTags")
            .map_or(settings.tags_in_metadata_by_default, |state| state == "enabled");
        if has_tags_in_metadata && request.tags_for("instance").keys().any(|key| key.contains('/')) {
            return Err(invalid("A tag key cannot have a slash while tags are in the instance's metadata."));
        }
        if request.structs("NetworkInterface").len() > 1
            && request.get("NetworkInterface.1.AssociatePublicIpAddress").is_some()
        {
            return Err(AwsError::new("InvalidParameterCombination", "Several interfaces take no public address."));
        }
        let is_xen = ["t2.", "m4.", "c4."].iter().any(|family| instance_type.starts_with(family));
        if is_xen && request.get("MetadataOptions.HttpProtocolIpv6") == Some("enabled") {
            return Err(AwsError::new("UnsupportedOperation", "Only Nitro instances serve metadata over IPv6."));
        }
        if settings.not_offered.contains(&(zone, instance_type)) {
            return Err(AwsError::new("Unsupported", format!("{zone} does not offer {instance_type}.")));
        }
        match settings.full_subnets.iter().find(|id| request.get("NetworkInterface.1.SubnetId") == Some(id)) {
            Some(id) => Err(AwsError::new("InsufficientFreeAddressesInSubnet", format!("{id} has no free address."))),
            None => Ok(()),
        }
    }

    async fn zone_of(&self, region: &str, request: &Params) -> Result<String, AwsError> {
        let asked = request.get("Placement.AvailabilityZone");
        let Some(subnet) = request.get("NetworkInterface.1.SubnetId").or(request.get("SubnetId")) else {
            return Ok(asked.map_or_else(|| format!("{region}a"), String::from));
        };
        let subnets = self.moto.ec2(region, "DescribeSubnets", &Params::new(&[("SubnetId.1", subnet)])).await?;
        let zone = subnets.text("/subnetSet/0/availabilityZone");
        match asked {
            Some(asked) if asked != zone => Err(invalid(format!("Subnet '{subnet}' is in {zone}, not in {asked}."))),
            _ => Ok(zone.into()),
        }
    }

    async fn create(&self, launch: &Launch<'_>) -> Result<Vec<Instance>, AwsError> {
        let Launch { region, zone, request, .. } = launch;
        let instance_type = request.get("InstanceType").unwrap_or_default();
        let shortage = self.shortages.hit(|offering| offering.covers(zone, instance_type, is_spot(request)));
        let (count, death) = match shortage.map(|(shortage, _)| shortage) {
            Some(Shortage::Refuse(error)) => return Err(error),
            Some(Shortage::AtMost(left)) if left < launch.least => {
                let message = format!("There is not enough {instance_type} capacity in {zone}.");
                return Err(AwsError::new("InsufficientInstanceCapacity", message));
            }
            Some(Shortage::AtMost(left)) => (launch.most.min(left), None),
            Some(Shortage::Limit(limit, code)) => {
                let is_counted = |it: &&Instance| it.is_live() && it.request.get("InstanceType") == Some(instance_type);
                if self.instances.lock().iter().filter(is_counted).count() + launch.most > limit {
                    return Err(AwsError::new(code, format!("There is room for {limit} instances.")));
                }
                (launch.most, None)
            }
            Some(Shortage::DieAtLaunch(reason)) => (launch.most, Some(reason)),
            None => (launch.most, None),
        };

        let count = count.min(self.room_for(zone, request)?);

        let created = if self.in_moto.load(Ordering::Relaxed) {
            self.moto.ec2(region, "RunInstances", &for_moto(request, count)?).await.map_err(as_ec2_says)?
        } else {
            invented::reservation(region, zone, request, self.instances.lock().len(), count)
        };
        let described = created.items("/instancesSet");
        self.tag_interfaces(launch, described).await?;
        let now = Instant::now();
        let next = if death.is_some() { State::Terminated } else { State::Running };
        let history = vec![(now, State::Pending), (now + self.timing.lock().pending, next)];
        let settings = self.settings.lock().clone();
        let instance = |details: &Value| {
            let id = details.text("/instanceId");
            let private_dns_name = match request.get("PrivateDnsNameOptions.HostnameType") {
                Some("resource-name") => format!("{id}.{region}.compute.internal"),
                _ => details.text("/privateDnsName").into(),
            };
            let mut completed = details.clone();
            // moto gives the profile to the first instance only.
            completed["iamInstanceProfile"] = described[0]["iamInstanceProfile"].clone();
            if settings.instances_lack_client_token || (is_spot(request) && settings.spot_instances_lack_client_token) {
                completed["clientToken"] = Value::Null;
            }
            if request.get(placement::MARKET) == Some("capacity-block") {
                completed["instanceLifecycle"] = "capacity-block".into();
                completed["capacityReservationId"] = request.get(placement::RESERVATION).into();
            }
            if settings.launch_indexes_are_zero {
                completed["amiLaunchIndex"] = "0".into();
            }
            let parts = |list: &str, id: &'static str, kind: &'static str| {
                let items = details.items(list).iter();
                Vec::from_iter(items.map(|it| (it.text(id).to_owned(), request.tags_for(kind))))
            };
            let volumes = parts("/blockDeviceMapping", "/ebs/volumeId", "volume");
            let interfaces = parts("/networkInterfaceSet", "/networkInterfaceId", "network-interface");
            Instance {
                id: id.into(),
                region: region.to_string(),
                zone: zone.clone(),
                private_address: details.text("/privateIpAddress").into(),
                private_dns_name,
                tags: tags_of(details),
                parts: volumes.into_iter().chain(interfaces).collect(),
                user_data: launch.user_data.clone(),
                request: request.clone(),
                spot_request: spot_request(request, id),
                details: Arc::new(completed),
                reservation: created.text("/reservationId").into(),
                state_reason: death.clone(),
                history: history.clone(),
            }
        };
        Ok(described.iter().map(instance).collect())
    }

    async fn tag_interfaces(&self, launch: &Launch<'_>, instances: &[Value]) -> Result<(), AwsError> {
        let tags = launch.request.tags_for("network-interface");
        if tags.is_empty() {
            return Ok(());
        }
        let interfaces = instances.iter().flat_map(|instance| instance.items("/networkInterfaceSet"));
        let mut params = Params::default();
        params.set_list("ResourceId", &interfaces.map(|i| i.text("/networkInterfaceId")).collect::<Vec<_>>());
        for (n, (key, value)) in (1..).zip(tags) {
            params.set(format!("Tag.{n}.Key"), key);
            params.set(format!("Tag.{n}.Value"), value);
        }
        self.tell_moto(launch.region, "CreateTags", &params).await.map(drop)
    }

    fn reservation(&self, id: &str) -> Value {
        let instances = self.instances.lock();
        // EC2 promises no order, so a caller that pairs by position must fail here.
        let members = instances.iter().rev().filter(|instance| instance.reservation == id);
        let members: Value = members.map(|instance| instance.describe(instance.state())).collect();
        json!({"reservationId": id, "ownerId": ACCOUNT, "instancesSet": members})
    }
}

fn invalid(message: impl Into<String>) -> AwsError {
    AwsError::new("InvalidParameterValue", message)
}

pub(super) fn is_spot(request: &Params) -> bool {
    request.get(placement::MARKET) == Some("spot")
}

fn counts(request: &Params) -> Result<(usize, usize), AwsError> {
    let count = |name| request.get(name)?.parse().ok();
    let counts = count("MinCount").zip(count("MaxCount")).filter(|(least, most)| (1..=*most).contains(least));
    counts.ok_or_else(|| invalid("MinCount must be from 1 to MaxCount."))
}

pub(super) fn user_data(encoded: &str) -> Result<Arc<[u8]>, AwsError> {
    match BASE64_STANDARD.decode(encoded) {
        Ok(bytes) if bytes.len() <= USER_DATA_LIMIT => Ok(bytes.into()),
        Ok(_) => Err(AwsError::new("InvalidUserData.Malformed", "User data is limited to 16384 bytes")),
        Err(_) => Err(AwsError::new("InvalidUserData.Malformed", "User data is not base64")),
    }
}

fn check_tags(request: &Params) -> Result<(), AwsError> {
    for specification in request.structs("TagSpecification") {
        let tags = specification.tags();
        match specification.get("ResourceType").unwrap_or_default() {
            "instance" | "volume" | "network-interface" => {}
            "spot-instances-request" if is_spot(request) => {}
            other => return Err(invalid(format!("This launch makes no '{other}' to tag."))),
        }
        if tags.len() != specification.structs("Tag").len() {
            return Err(invalid("A tag key is given twice."));
        }
        if tags.len() > 50 {
            return Err(AwsError::new("TagLimitExceeded", "A resource has at most 50 tags."));
        }
        if tags.iter().any(|(key, value)| key.chars().count() > 128 || value.chars().count() > 256) {
            return Err(invalid("A tag's key or value is too long."));
        }
    }
    Ok(())
}

fn check_iops(request: &Params) -> Result<(), AwsError> {
    for volume in request.structs("BlockDeviceMapping") {
        let fault = match (volume.get("Ebs.VolumeType").unwrap_or_default(), volume.get("Ebs.Iops")) {
            ("io1" | "io2", None) => "This volume type needs IOPS.",
            ("gp2" | "st1" | "sc1" | "standard", Some(_)) => "This volume type takes no IOPS.",
            _ => continue,
        };
        return Err(AwsError::new("InvalidParameterCombination", fault));
    }
    Ok(())
}

fn spot_request(request: &Params, instance: &str) -> Option<SpotRequest> {
    is_spot(request).then(|| SpotRequest {
        id: instance.replacen("i-", "sir-", 1),
        persistent: request.get("InstanceMarketOptions.SpotOptions.SpotInstanceType") == Some("persistent"),
        cancelled: false,
        tags: request.tags_for("spot-instances-request"),
    })
}

/// The request in the form that makes moto do what EC2 would.
fn for_moto(request: &Params, count: usize) -> Result<Params, AwsError> {
    let mut params = request.clone();
    params.set("MinCount", count);
    params.set("MaxCount", count);

    // moto checks and reports security groups only at the top level.
    if !request.structs("NetworkInterface").is_empty() && !request.list("SecurityGroupId").is_empty() {
        let message = "With network interfaces, the security groups go inside them.";
        return Err(AwsError::new("InvalidParameterCombination", message));
    }
    params.0.retain(|name, _| !name.starts_with("NetworkInterface.1.SecurityGroupId."));
    params.set_list("SecurityGroupId", &request.list("NetworkInterface.1.SecurityGroupId"));

    // moto knows no market but spot, and no interface without an address.
    params.0.retain(|name, _| is_spot(request) || name != placement::MARKET);
    params.0.retain(|name, _| !name.starts_with("NetworkInterface.") || name.starts_with("NetworkInterface.1."));

    // The front checks these, and moto would look for them among its own.
    params.0.retain(|name, _| ![placement::RESERVATION, placement::GROUP].contains(&name.as_str()));

    // moto refuses instance-store volumes.
    params.0.retain(|name, _| !name.starts_with("BlockDeviceMapping."));
    let volumes = request.structs("BlockDeviceMapping").into_iter().filter(|v| v.get("VirtualName").is_none());
    for (n, volume) in (1..).zip(volumes) {
        volume.0.iter().for_each(|(field, value)| params.set(format!("BlockDeviceMapping.{n}.{field}"), value));
    }
    Ok(params)
}

fn as_ec2_says(error: AwsError) -> AwsError {
    match error.code.as_str() {
        "NoSuchEntity" => invalid(format!("Invalid IAM Instance Profile name: {}", error.message)),
        "InvalidInstanceType.NotFound" => invalid(error.message),
        _ => error,
    }
}
