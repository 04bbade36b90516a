//! `cloudProviderSpec`: the account to use and the instance to launch.

use serde::{Deserialize, Serialize};

use super::{
    config_var::{ConfigVar, Reference, Referenced, Sensitive},
    fields::Fields,
    instance_choices::{Allocation, Mix, Requirements},
    names::tag,
    object::StringMap,
    problem::{Problem, quoted},
    provider_fields::{Field, cloud, metadata_options, spot, types::Scalar},
    selector::{ImageSelector, TagSelector, refuse_beside},
    volume::{self, Ebs, ExtraVolume, Mount},
    written::Written,
};

/// The region and credentials of a pool. They are read separately from the rest of the spec, because deleting a Machine
/// needs only these and must work even if the rest is invalid.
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

impl Identity {
    /// Whatever credentials this process has.
    pub fn of_caller(region: &str) -> Self {
        Self { region: region.to_owned(), keys: None, role_arn: None, external_id: None }
    }
}

impl AccountSpec {
    pub fn read(fields: &Fields) -> Self {
        fields.check_required(&cloud::REGION);
        if fields.has(&cloud::ACCESS_KEY_ID) != fields.has(&cloud::SECRET_ACCESS_KEY) {
            let message = "goes with secretAccessKey; set both, or neither to use the controller's credentials";
            fields.problem(cloud::ACCESS_KEY_ID.name, message);
        }
        Self {
            region: fields.var(&cloud::REGION),
            access_key_id: fields.var(&cloud::ACCESS_KEY_ID),
            secret_access_key: fields.var(&cloud::SECRET_ACCESS_KEY),
            role_arn: fields.var(&cloud::ASSUME_ROLE_ARN),
            external_id: fields.var(&cloud::ASSUME_ROLE_EXTERNAL_ID),
        }
    }

    pub fn references(&self) -> impl Iterator<Item = &Reference> {
        [&self.region, &self.access_key_id, &self.secret_access_key, &self.role_arn, &self.external_id]
            .into_iter()
            .filter_map(|var| var.as_ref()?.reference())
    }

    pub fn resolve(&self, referenced: &Referenced) -> Result<Identity, Problem> {
        let path = |field: &Field| format!("cloudProviderSpec.{}", field.name);
        let read = |field: &Field, var: &Option<ConfigVar>| {
            let Some(var) = var else { return Ok(None) };
            let text = var.resolve(&path(field), referenced)?.expose().trim();
            Ok::<_, Problem>((!text.is_empty()).then(|| text.to_owned()))
        };
        let region = read(&cloud::REGION, &self.region)?.and_then(|text| region(&text).ok());
        let key_id = read(&cloud::ACCESS_KEY_ID, &self.access_key_id)?;
        let secret_key = read(&cloud::SECRET_ACCESS_KEY, &self.secret_access_key)?;
        let keys = match (key_id, secret_key) {
            (Some(id), Some(secret)) => Some((Sensitive::new(id), Sensitive::new(secret))),
            (None, None) => None,
            _ => return Err(Problem::new(path(&cloud::ACCESS_KEY_ID), "goes with secretAccessKey; set both")),
        };
        Ok(Identity {
            region: region.ok_or_else(|| Problem::new(path(&cloud::REGION), "must name an AWS region"))?,
            keys,
            role_arn: read(&cloud::ASSUME_ROLE_ARN, &self.role_arn)?,
            external_id: read(&cloud::ASSUME_ROLE_EXTERNAL_ID, &self.external_id)?.map(Sensitive::new),
        })
    }
}

#[derive(Clone, Debug, Default)]
pub struct InstanceSpec {
    pub region: String,
    pub zone: Option<String>,
    pub vpc: Option<String>,
    pub subnets: Vec<String>,
    pub subnet_selector: Option<TagSelector>,
    pub security_groups: Vec<String>,
    pub security_group_selector: Option<TagSelector>,
    pub profile: Option<String>,
    /// Whether a profile is named, perhaps by a reference that has not been read.
    pub has_profile: bool,
    /// The preferred type, then the fallbacks.
    pub instance_types: Vec<String>,
    pub requirements: Option<Requirements>,
    pub allocation: Allocation,
    /// `None` if the pool prefers no type, or if it is a reference that has not been read.
    pub preferred_type: Option<String>,
    pub image: Option<String>,
    pub image_selector: Option<ImageSelector>,
    pub placement: Placement,
    pub key_name: Option<String>,
    pub root_volume: Ebs,
    pub extra_volumes: Vec<ExtraVolume>,
    pub mounts: Vec<Mount>,
    pub tags: StringMap,
    pub spot: Option<Spot>,
    /// Whether the spec shows this without any reference being read.
    pub has_one_time_spot_request: bool,
    pub fall_back_to_on_demand: bool,
    pub mix: Mix,
    pub falls_back_from_reservation: bool,
    pub efa_interfaces: i32,
    pub require_imdsv2: Option<bool>,
    pub written: Written,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Spot {
    pub max_price: Option<String>,
    /// What EC2 does at an interruption, if the request is persistent: `stop` or `hibernate`.
    pub persistent: Option<String>,
}

/// The capacity that instances are launched into. The default is EC2's shared capacity.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Placement {
    pub capacity_reservation: Option<String>,
    pub group: Option<String>,
    pub tenancy: Option<Tenancy>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Tenancy {
    Dedicated,
    Host,
}

impl Placement {
    fn read(fields: &Fields) -> Self {
        let placement = Self {
            capacity_reservation: fields.get(&cloud::CAPACITY_RESERVATION_ID),
            group: fields.get(&cloud::PLACEMENT_GROUP),
            tenancy: fields.get(&cloud::TENANCY).flatten(),
        };
        let is_spot = fields.flag(&cloud::IS_SPOT_INSTANCE);
        let has_idle_fallbacks =
            fields.has(&cloud::FALLBACK_INSTANCE_TYPES) && !fields.flag(&cloud::CAPACITY_RESERVATION_FALLBACK);
        if fields.has(&cloud::CAPACITY_RESERVATION_ID) && (is_spot || has_idle_fallbacks) {
            let message = "holds on-demand instances of one type; remove isSpotInstance and fallbackInstanceTypes, or \
                           allow the other types with capacityReservationFallback";
            fields.problem(cloud::CAPACITY_RESERVATION_ID.name, message);
        }
        if is_spot && placement.tenancy == Some(Tenancy::Host) {
            fields.problem(cloud::IS_SPOT_INSTANCE.name, "cannot be true with tenancy host; remove one of them");
        }
        placement
    }

    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

impl InstanceSpec {
    /// Whether the pool's subnets may be in more than one zone. Only EC2 knows whether they are.
    pub fn may_span_zones(&self) -> bool {
        self.zone.is_none() && (self.subnets.len() > 1 || self.subnet_selector.is_some())
    }

    pub fn read(fields: &Fields) -> Self {
        let preferred_type = fields.get(&cloud::INSTANCE_TYPE);
        let mut instance_types = Vec::from_iter(preferred_type.clone());
        instance_types.extend(fields.list(&cloud::FALLBACK_INSTANCE_TYPES));

        let mut subnets = fields.list(&cloud::SUBNET_IDS);
        subnets.extend(fields.get(&cloud::SUBNET_ID));
        if fields.has(&cloud::SUBNET_ID) && fields.has(&cloud::SUBNET_IDS) {
            fields.problem(cloud::SUBNET_IDS.name, "is used in place of subnetId; remove one of them");
        }

        let subnet_selector = TagSelector::read(fields, &cloud::SUBNET_SELECTOR);
        if subnet_selector.is_some() {
            refuse_beside(fields, &cloud::SUBNET_SELECTOR, &cloud::SUBNET_ID);
            refuse_beside(fields, &cloud::SUBNET_SELECTOR, &cloud::SUBNET_IDS);
        }
        let security_group_selector = TagSelector::read(fields, &cloud::SECURITY_GROUP_SELECTOR);
        if security_group_selector.is_some() {
            refuse_beside(fields, &cloud::SECURITY_GROUP_SELECTOR, &cloud::SECURITY_GROUP_IDS);
        }

        // drover applies this setting after the launch, and by then it no longer reads references.
        if fields.var(&cloud::SOURCE_DEST_CHECK).is_some_and(|var| var.reference().is_some()) {
            fields.problem(cloud::SOURCE_DEST_CHECK.name, "cannot be a reference; write true or false");
        }
        let metadata = fields.object(&cloud::INSTANCE_METADATA_OPTIONS);
        let spot_config = fields.object(&cloud::SPOT_INSTANCE_CONFIG);
        let requirements = Requirements::read(fields);
        let allocation = spot_config.get(&spot::ALLOCATION_STRATEGY).unwrap_or_default();
        let allocation = if requirements.is_some() { Allocation::Diversified } else { allocation };
        let root_volume = volume::read_root(fields);
        let (extra_volumes, mounts) = volume::read_extra(fields, &root_volume);
        let spec = Self {
            // `AccountSpec::read` has already reported a missing region.
            region: fields.given(&cloud::REGION).unwrap_or_default(),
            zone: fields.get(&cloud::AVAILABILITY_ZONE),
            vpc: fields.get(&cloud::VPC_ID),
            subnets,
            subnet_selector,
            security_groups: fields.list(&cloud::SECURITY_GROUP_IDS),
            security_group_selector,
            profile: fields.get(&cloud::INSTANCE_PROFILE),
            has_profile: fields.has(&cloud::INSTANCE_PROFILE),
            instance_types,
            requirements,
            allocation,
            preferred_type: preferred_type.filter(|_| allocation == Allocation::Prioritized),
            image: fields.get(&cloud::AMI),
            image_selector: ImageSelector::read(fields),
            placement: Placement::read(fields),
            key_name: fields.get(&cloud::KEY_NAME),
            extra_volumes,
            mounts,
            root_volume,
            tags: read_tags(fields),
            spot: read_spot(fields, &spot_config),
            has_one_time_spot_request: has_one_time_spot_request(fields, &spot_config),
            fall_back_to_on_demand: spot_config.flag(&spot::FALLBACK_TO_ON_DEMAND),
            mix: Mix::read(fields, &spot_config),
            falls_back_from_reservation: fields.flag(&cloud::CAPACITY_RESERVATION_FALLBACK),
            efa_interfaces: fields.get(&cloud::EFA_INTERFACES).unwrap_or(0),
            require_imdsv2: metadata.get(&metadata_options::HTTP_TOKENS),
            written: Written::read(fields, &metadata),
        };
        metadata.refuse_unknown();
        spot_config.refuse_unknown();
        if spec.efa_interfaces > 1 && spec.written.public_ip == Some(true) {
            let message = "cannot be true for an instance with several interfaces; remove it, and use a private subnet";
            fields.problem(cloud::ASSIGN_PUBLIC_IP.name, message);
        }
        if let Some(zone) = spec.zone.as_ref().filter(|zone| !zone.starts_with(&spec.region)) {
            let message = format!("{zone} is not in region {}; correct one of them", spec.region);
            fields.problem(cloud::AVAILABILITY_ZONE.name, message);
        }
        spec
    }
}

fn read_spot(fields: &Fields, config: &Fields) -> Option<Spot> {
    fields.skip(&[&cloud::SPOT_MAX_PRICE, &cloud::SPOT_PERSISTENT_REQUEST, &cloud::SPOT_INTERRUPTION_BEHAVIOR]);
    config.skip(&[&spot::MAX_PRICE, &spot::PERSISTENT_REQUEST, &spot::INTERRUPTION_BEHAVIOR]);
    if !fields.flag(&cloud::IS_SPOT_INSTANCE) {
        return None;
    }
    let max_price = spot_setting(config, &spot::MAX_PRICE, fields, &cloud::SPOT_MAX_PRICE).flatten();
    let persistent = match spot_setting(config, &spot::PERSISTENT_REQUEST, fields, &cloud::SPOT_PERSISTENT_REQUEST) {
        Some(true) => spot_setting(config, &spot::INTERRUPTION_BEHAVIOR, fields, &cloud::SPOT_INTERRUPTION_BEHAVIOR),
        _ => None,
    };
    Some(Spot { max_price, persistent: persistent.map(str::to_owned) })
}

fn has_one_time_spot_request(fields: &Fields, config: &Fields) -> bool {
    let may_be_true = |fields: &Fields, field| {
        fields.var(field).is_some_and(|var| var.reference().is_some()) || fields.given(field) == Some(true)
    };
    may_be_true(fields, &cloud::IS_SPOT_INSTANCE)
        && !may_be_true(config, &spot::PERSISTENT_REQUEST)
        && !may_be_true(fields, &cloud::SPOT_PERSISTENT_REQUEST)
}

/// A field of `spotInstanceConfig`, or else its alias in `cloudProviderSpec`, or else its default.
fn spot_setting<T: Scalar>(config: &Fields, field: &Field<T>, cloud: &Fields, alias: &Field<T>) -> Option<T::Value> {
    config.given(field).or_else(|| cloud.given(alias)).or_else(|| field.default_value())
}

fn read_tags(fields: &Fields) -> StringMap {
    let tags = fields.tags(&cloud::TAGS);
    let (name, limit) = (cloud::TAGS.name, cloud::TAGS.value_type.limit);
    if tags.len() > limit {
        let message = format!(
            "has {} entries; keep at most {limit}, because EC2 allows 50 and drover adds up to five",
            tags.len()
        );
        fields.problem(name, message);
    }
    for (key, value) in &tags {
        let message = if key.is_empty() || key.chars().count() > 128 {
            "a key must have 1 to 128 characters; shorten it"
        } else if value.chars().count() > 256 {
            "a value may have at most 256 characters; shorten it"
        } else if key.to_lowercase().starts_with("aws:") {
            "AWS reserves keys that start with aws:; rename it"
        } else if key.starts_with(tag::PREFIX) || key == tag::MACHINE_UID {
            "drover sets this tag itself; remove it"
        } else if tag::cluster_id(key, value) == Some("") {
            "names no cluster; give the cluster's id"
        } else {
            continue;
        };
        fields.problem(&format!("{name}[{}]", quoted(key)), message);
    }
    tags
}

/// `None` means no limit.
pub(super) fn spot_price(text: &str) -> Result<Option<String>, String> {
    match text.parse::<f64>() {
        Ok(0.0) => Ok(None),
        Ok(price) if price > 0.001 && price.is_finite() => Ok(Some(text.to_owned())),
        _ => Err("is not a price above 0.001 US dollars an hour; leave it out for no limit".to_owned()),
    }
}

/// Allows few characters, because the value goes into host names, and into EC2 filters where `*` and `?` are wildcards.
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

/// The partition of a region, as an ARN names it.
pub fn partition(region: &str) -> &'static str {
    let prefixes = [
        ("cn-", "aws-cn"),
        ("eu-isoe-", "aws-iso-e"),
        ("eusc-", "aws-eusc"),
        ("us-gov-", "aws-us-gov"),
        ("us-iso-", "aws-iso"),
        ("us-isob-", "aws-iso-b"),
        ("us-isof-", "aws-iso-f"),
    ];
    prefixes.iter().find(|(prefix, _)| region.starts_with(prefix)).map_or("aws", |(_, partition)| partition)
}

/// A zone's name ends in a letter, while its id, such as euc1-az2, and a region's name end in a digit.
pub fn zone_name(text: &str) -> Result<String, String> {
    let is_name =
        |name: &String| name.ends_with(|c: char| c.is_ascii_lowercase()) && name.contains(|c: char| c.is_ascii_digit());
    zone(text)
        .ok()
        .filter(is_name)
        .ok_or_else(|| "is not the name of a zone; give one such as eu-central-1a".to_owned())
}

pub(super) fn zone(text: &str) -> Result<String, String> {
    word(text, "-", "an availability zone; name one, such as eu-central-1a")
}

pub fn instance_type(text: &str) -> Result<String, String> {
    word(text, "-.", "an instance type; name one, such as t3.medium")
}

pub fn resource_id(prefix: &str, text: &str) -> Result<String, String> {
    let what = format!("an id of the form {prefix}-0123456789abcdef0; copy it from EC2");
    word(text.strip_prefix(prefix).and_then(|rest| rest.strip_prefix('-')).unwrap_or(""), "-", &what)?;
    Ok(text.to_owned())
}
