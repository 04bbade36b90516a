//! The disks of an instance.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use super::{fields::Fields, instance_spec::any_text, limits};

pub const DEFAULT_ROOT_GIB: i32 = 50;
/// Upstream's default. It cannot change: an absent type and this one are the same template.
pub const DEFAULT_ROOT_TYPE: &str = "standard";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Ebs {
    pub gib: i32,
    pub kind: String,
    pub iops: Option<i32>,
    pub throughput: Option<i32>,
    pub encrypted: bool,
    pub kms_key: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Disk {
    Ebs(Ebs),
    InstanceStore(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ExtraVolume {
    pub device: String,
    pub disk: Disk,
}

struct EbsType {
    name: &'static str,
    gib: RangeInclusive<i32>,
    iops: Option<RangeInclusive<i32>>,
}

static EBS_TYPES: [EbsType; 7] = [
    EbsType { name: "gp3", gib: 1..=65_536, iops: Some(3000..=80_000) },
    EbsType { name: "gp2", gib: 1..=16_384, iops: None },
    EbsType { name: "io1", gib: 4..=16_384, iops: Some(100..=64_000) },
    EbsType { name: "io2", gib: 4..=65_536, iops: Some(100..=256_000) },
    EbsType { name: "standard", gib: 1..=1024, iops: None },
    EbsType { name: "st1", gib: 125..=16_384, iops: None },
    EbsType { name: "sc1", gib: 125..=16_384, iops: None },
];

pub fn read_root(fields: &Fields) -> Ebs {
    let volume = read_ebs(fields, DEFAULT_ROOT_TYPE);
    if ["st1", "sc1"].contains(&volume.kind.as_str()) {
        fields.problem("diskType", format!("EC2 cannot boot from {}; use gp3", volume.kind));
    }
    volume
}

/// An extra EBS volume is encrypted like `root` unless it says otherwise.
pub fn read_extra(fields: &Fields, root: &Ebs) -> Vec<ExtraVolume> {
    let entries = fields.objects("extraVolumes");
    if entries.len() > limits::VOLUMES {
        fields.problem("extraVolumes", format!("has {} entries; keep at most {}", entries.len(), limits::VOLUMES));
        return Vec::new();
    }
    let mut volumes: Vec<ExtraVolume> = Vec::new();
    for entry in entries {
        entry.require("deviceName", "name one, such as /dev/sdf");
        let device = entry.parsed("deviceName", any_text).unwrap_or_default();
        if !device.is_empty() && volumes.iter().any(|volume| volume.device == device) {
            entry.problem("deviceName", "is used by an earlier volume; give each its own");
        }
        if entry.has("virtualName") == entry.has("diskSize") {
            entry.problem("diskSize", "set either this, for an EBS volume, or virtualName, for instance store");
        }
        let mut ebs = read_ebs(&entry, "gp3");
        if !entry.has("ebsVolumeEncrypted") && !entry.has("kmsKeyId") {
            (ebs.encrypted, ebs.kms_key) = (root.encrypted, root.kms_key.clone());
        }
        let disk = entry.parsed("virtualName", any_text).map_or(Disk::Ebs(ebs), Disk::InstanceStore);
        entry.refuse_unknown();
        volumes.push(ExtraVolume { device, disk });
    }
    volumes
}

fn read_ebs(fields: &Fields, default_type: &str) -> Ebs {
    let choices: Vec<_> = EBS_TYPES.iter().map(|kind| (kind.name, kind)).collect();
    let given = fields.choice("diskType", &choices);
    // A type that is wrong, or behind an unread reference, gets the widest ranges rather than the default's.
    let default = EBS_TYPES.iter().find(|kind| kind.name == default_type).filter(|_| !fields.has("diskType"));
    let kind = given.or(default);
    let name = kind.map_or(default_type, |kind| kind.name);

    fields.ignore(&["diskIops", "diskThroughput"]);
    if name.starts_with("io") && !fields.has("diskIops") {
        fields.problem("diskIops", format!("is required for {name}; set it, or use gp3"));
    }
    if kind.is_some() && name != "gp3" && fields.has("diskThroughput") {
        fields.problem("diskThroughput", format!("cannot be set for {name}; remove it, or use gp3"));
    }
    let kms_key = fields.parsed("kmsKeyId", any_text);
    Ebs {
        gib: fields.number("diskSize", kind.map_or(1..=65_536, |kind| kind.gib.clone())).unwrap_or(DEFAULT_ROOT_GIB),
        kind: name.to_owned(),
        iops: kind.and_then(|kind| fields.number("diskIops", kind.iops.clone()?)),
        throughput: fields.number("diskThroughput", 125..=2000),
        encrypted: fields.flag("ebsVolumeEncrypted").unwrap_or(false) || kms_key.is_some(),
        kms_key,
    }
}
