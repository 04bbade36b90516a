//! `cloudProviderSpec`: the account to use and the instance to launch.

use serde::{Deserialize, Serialize};

use super::{
    config_var::{ConfigVar, Reference, Referenced, Sensitive},
    fields::Fields,
    limits,
    names::tag,
    object::TextMap,
    problem::{Problem, quoted},
    volume::{self, Ebs, ExtraVolume},
};

/// Where an instance lives and whose keys reach it. Deletion needs only this, so it is read apart from the rest.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AccountSpec {
    region: Option<ConfigVar>,
    access_key_id: Option<ConfigVar>,
    secret_access_key: Option<ConfigVar>,
    role_arn: Option<ConfigVar>,
    external_id: Option<ConfigVar>,
}

/// An [`AccountSpec`] with its references read.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Identity {
    pub region: String,
    pub keys: Option<(Sensitive, Sensitive)>,
    pub role_arn: Option<String>,
    pub external_id: Option<Sensitive>,
}

impl AccountSpec {
    pub fn read(fields: &Fields) -> Self {
        fields.require("region", "name one, such as eu-central-1");
        if fields.has("accessKeyId") != fields.has("secretAccessKey") {
            fields
                .problem("accessKeyId", "goes with secretAccessKey; set both, or neither to use the controller's own");
        }
        Self {
            region: fields.var("region"),
            access_key_id: fields.var("accessKeyId"),
            secret_access_key: fields.var("secretAccessKey"),
            role_arn: fields.var("assumeRoleARN"),
            external_id: fields.var("assumeRoleExternalID"),
        }
    }

    pub fn references(&self) -> impl Iterator<Item = &Reference> {
        [&self.region, &self.access_key_id, &self.secret_access_key, &self.role_arn, &self.external_id]
            .into_iter()
            .filter_map(|var| var.as_ref()?.reference())
    }

    pub fn resolve(&self, referenced: &Referenced) -> Result<Identity, Problem> {
        let read = |name: &str, var: &Option<ConfigVar>| {
            let Some(var) = var else { return Ok(None) };
            let text = var.resolve(&format!("cloudProviderSpec.{name}"), referenced)?.expose().trim();
            Ok::<_, Problem>((!text.is_empty()).then(|| text.to_owned()))
        };
        let region = read("region", &self.region)?.and_then(|text| region(&text).ok());
        let keys = match (read("accessKeyId", &self.access_key_id)?, read("secretAccessKey", &self.secret_access_key)?)
        {
            (Some(id), Some(secret)) => Some((Sensitive::new(id), Sensitive::new(secret))),
            (None, None) => None,
            _ => return Err(Problem::new("cloudProviderSpec.accessKeyId", "goes with secretAccessKey; set both")),
        };
        Ok(Identity {
            region: region.ok_or_else(|| Problem::new("cloudProviderSpec.region", "must name an AWS region"))?,
            keys,
            role_arn: read("assumeRoleARN", &self.role_arn)?,
            external_id: read("assumeRoleExternalID", &self.external_id)?.map(Sensitive::new),
        })
    }
}

#[derive(Clone, Debug, Default)]
pub struct InstanceSpec {
    pub region: String,
    pub zone: Option<String>,
    pub vpc: Option<String>,
    pub subnets: Vec<String>,
    pub security_groups: Vec<String>,
    pub profile: Option<String>,
    /// Whether a profile is named, perhaps by a reference that has not been read.
    pub has_profile: bool,
    /// The preferred type, then the fallbacks.
    pub instance_types: Vec<String>,
    pub image: Option<String>,
    pub key_name: Option<String>,
    pub root_volume: Ebs,
    pub extra_volumes: Vec<ExtraVolume>,
    pub tags: TextMap,
    pub public_ip: bool,
    pub source_dest_check: bool,
    pub spot: Option<Spot>,
    pub fall_back_to_on_demand: bool,
    pub require_imdsv2: Option<bool>,
    pub metadata_hop_limit: i32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Spot {
    pub max_price: Option<String>,
    /// What EC2 does at an interruption, if the request is persistent: `stop` or `hibernate`.
    pub persistent: Option<String>,
}

impl InstanceSpec {
    pub fn read(fields: &Fields) -> Self {
        fields.require("instanceType", "name one, such as t3.medium");
        let mut instance_types = Vec::from_iter(fields.parsed("instanceType", instance_type));
        instance_types.extend(fields.distinct_list("fallbackInstanceTypes", limits::INSTANCE_TYPES, instance_type));

        let mut subnets = fields.distinct_list("subnetIds", limits::SUBNETS, id("subnet"));
        subnets.extend(fields.parsed("subnetId", id("subnet")));
        if fields.has("subnetId") && fields.has("subnetIds") {
            fields.problem("subnetIds", "is used in place of subnetId; remove one of them");
        }

        // It is applied after the launch, when references are no longer read.
        if fields.var("sourceDestCheck").is_some_and(|var| var.reference().is_some()) {
            fields.problem("sourceDestCheck", "cannot be a reference; write true or false");
        }
        let metadata = fields.object("instanceMetadataOptions");
        let spot = fields.object("spotInstanceConfig");
        let root_volume = volume::read_root(fields);
        let spec = Self {
            region: fields.parsed("region", region).unwrap_or_default(),
            zone: fields.parsed("availabilityZone", zone),
            vpc: fields.parsed("vpcId", id("vpc")),
            subnets,
            security_groups: fields.distinct_list("securityGroupIDs", limits::SECURITY_GROUPS, id("sg")),
            profile: fields.parsed("instanceProfile", any_text),
            has_profile: fields.has("instanceProfile"),
            instance_types,
            image: fields.parsed("ami", id("ami")),
            key_name: fields.parsed("keyName", any_text),
            extra_volumes: volume::read_extra(fields, &root_volume),
            root_volume,
            tags: read_tags(fields),
            public_ip: fields.flag("assignPublicIP").unwrap_or(true),
            source_dest_check: fields.flag("sourceDestCheck").unwrap_or(true),
            spot: read_spot(fields, &spot),
            fall_back_to_on_demand: spot.flag("fallbackToOnDemand").unwrap_or(false),
            require_imdsv2: metadata.choice("httpTokens", &[("required", true), ("optional", false)]),
            metadata_hop_limit: metadata.number("httpPutResponseHopLimit", 1..=64).unwrap_or(3),
        };
        metadata.refuse_unknown();
        spot.refuse_unknown();
        if let Some(zone) = spec.zone.as_ref().filter(|zone| !zone.starts_with(&spec.region)) {
            fields.problem("availabilityZone", format!("{zone} is not in region {}; correct one of them", spec.region));
        }
        spec
    }
}

fn read_spot(fields: &Fields, config: &Fields) -> Option<Spot> {
    let flat = ["spotInstanceMaxPrice", "spotInstancePersistentRequest", "spotInstanceInterruptionBehavior"];
    fields.ignore(&flat);
    config.ignore(&["maxPrice", "persistentRequest", "interruptionBehavior"]);
    if !fields.flag("isSpotInstance")? {
        return None;
    }
    // KubeOne writes a price of zero for "no limit".
    let price = |text: &str| match text.parse::<f64>() {
        Ok(0.0) => Ok(None),
        Ok(price) if price > 0.001 && price.is_finite() => Ok(Some(text.to_owned())),
        _ => Err("is not a price above 0.001 US dollars an hour; leave it out for no limit".to_owned()),
    };
    let max_price = config.parsed("maxPrice", price).or_else(|| fields.parsed(flat[0], price)).flatten();
    let is_persistent = config.flag("persistentRequest").or_else(|| fields.flag(flat[1])).unwrap_or(false);
    let persistent = is_persistent.then(|| {
        let choices = [("stop", "stop"), ("hibernate", "hibernate")];
        let given = config.choice("interruptionBehavior", &choices).or_else(|| fields.choice(flat[2], &choices));
        given.unwrap_or("stop").to_owned()
    });
    Some(Spot { max_price, persistent })
}

fn read_tags(fields: &Fields) -> TextMap {
    let tags = fields.text_map("tags");
    if tags.len() > limits::TAGS {
        let limit = limits::TAGS;
        fields.problem(
            "tags",
            format!("has {} entries; keep at most {limit}, as drover adds five to EC2's 50", tags.len()),
        );
    }
    for (key, value) in &tags {
        let fault = if key.is_empty() || key.chars().count() > 128 {
            "a key has 1 to 128 characters; shorten it"
        } else if value.chars().count() > 256 {
            "a value has at most 256 characters; shorten it"
        } else if key.to_lowercase().starts_with("aws:") {
            "AWS reserves keys that start with aws:; rename it"
        } else if key.starts_with(tag::PREFIX) || key == tag::MACHINE_UID {
            "drover sets this tag itself; remove it"
        } else if tag::cluster_id(key, value) == Some("") {
            "names no cluster; give the cluster's id"
        } else {
            continue;
        };
        fields.problem(&format!("tags[{}]", quoted(key)), fault);
    }
    tags
}

pub(super) fn any_text(text: &str) -> Result<String, String> {
    Ok(text.to_owned())
}

/// These values go into host names and filters, where `*` and `?` are wildcards.
fn word(text: &str, punctuation: &str, what: &str) -> Result<String, String> {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || punctuation.contains(c);
    let fits = (1..=64).contains(&text.len()) && text.chars().all(is_plain);
    if fits { Ok(text.to_owned()) } else { Err(format!("is not {what}")) }
}

pub fn region(text: &str) -> Result<String, String> {
    let what = "a region; name one, such as eu-central-1";
    word(text, "-", what)
        .ok()
        .filter(|text| text.ends_with(|c: char| c.is_ascii_digit()))
        .ok_or(format!("is not {what}"))
}

fn zone(text: &str) -> Result<String, String> {
    word(text, "-", "an availability zone; name one, such as eu-central-1a")
}

pub fn instance_type(text: &str) -> Result<String, String> {
    word(text, "-.", "an instance type; name one, such as t3.medium")
}

fn id(prefix: &'static str) -> impl Fn(&str) -> Result<String, String> {
    move |text| {
        let what = format!("an id of the form {prefix}-0123456789abcdef0; copy it from EC2");
        word(text.strip_prefix(prefix).and_then(|rest| rest.strip_prefix('-')).unwrap_or(""), "-", &what)?;
        Ok(text.to_owned())
    }
}
