//! The fields that can change without a rollout, because the normal form does not show all of their changes.
//!
//! An absent one is compared as the value that upstream gives it, and is launched with a safe one. So two specs with one
//! normal form can still launch different instances, and these values tell them apart.

use serde_json::{Value, json};

use super::{
    fields::Fields,
    provider_fields::{cloud, metadata_options},
};

/// Where the hop limit is in `cloudProviderSpec`.
pub(super) const HOP_LIMIT_PATH: [&str; 2] = [cloud::INSTANCE_METADATA_OPTIONS.name, metadata_options::HOP_LIMIT.name];

/// Each is `None` if the spec leaves it to drover, or if it is a reference that has not been read.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Written {
    pub public_ip: Option<bool>,
    pub source_dest_check: Option<bool>,
    pub metadata_hop_limit: Option<i32>,
    disk_type: Option<&'static str>,
    encrypted: Option<bool>,
}

impl Written {
    pub fn read(fields: &Fields, metadata: &Fields) -> Self {
        Self {
            public_ip: fields.given(&cloud::ASSIGN_PUBLIC_IP),
            source_dest_check: fields.given(&cloud::SOURCE_DEST_CHECK),
            metadata_hop_limit: metadata.given(&metadata_options::HOP_LIMIT),
            disk_type: fields.given(&cloud::DISK_TYPE).map(|kind| kind.name),
            encrypted: fields.given(&cloud::EBS_VOLUME_ENCRYPTED),
        }
    }

    /// The values in which it differs from `other`, each with its path in `cloudProviderSpec`. An absent one is null.
    pub(super) fn beyond(self, other: Self) -> impl Iterator<Item = (&'static [&'static str], Value)> {
        let pairs = self.entries().into_iter().zip(other.entries());
        pairs.filter(|((_, own), (_, others))| own != others).map(|(entry, _)| entry)
    }

    fn entries(self) -> [(&'static [&'static str], Value); 5] {
        let Self { public_ip, source_dest_check, metadata_hop_limit, disk_type, encrypted } = self;
        [
            (const { &[cloud::ASSIGN_PUBLIC_IP.name] }, json!(public_ip)),
            (const { &[cloud::SOURCE_DEST_CHECK.name] }, json!(source_dest_check)),
            (&HOP_LIMIT_PATH, json!(metadata_hop_limit)),
            (const { &[cloud::DISK_TYPE.name] }, json!(disk_type)),
            (const { &[cloud::EBS_VOLUME_ENCRYPTED.name] }, json!(encrypted)),
        ]
    }
}

/// Sets the field at this path of a provider spec, under the spelling that the spec already has for each key. Null
/// removes the field.
pub fn set<'a>(spec: &mut Value, path: impl IntoIterator<Item = &'a str>, value: Value) {
    let mut path = Vec::from_iter(path);
    let removed = if value.is_null() { path.pop() } else { None };
    let place = path.into_iter().fold(spec, |map, name| {
        if !map.is_object() {
            *map = json!({});
        }
        let spelling = map.as_object().and_then(|map| map.keys().find(|key| key.eq_ignore_ascii_case(name)).cloned());
        &mut map[spelling.as_deref().unwrap_or(name)]
    });
    match removed.zip(place.as_object_mut()) {
        Some((name, map)) => map.retain(|key, _| !key.eq_ignore_ascii_case(name)),
        None => *place = value,
    }
}
