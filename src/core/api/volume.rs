//! The disks of an instance.

use std::{ops::RangeInclusive, path::Path};

use serde::{Deserialize, Serialize};

use super::{
    config_var::ConfigVar,
    fields::{Fields, choose},
    provider_fields::{
        Field, cloud, extra_volume,
        types::{Flag, Number, Text},
    },
};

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

/// An extra EBS volume that the node mounts.
#[derive(Clone, Debug, PartialEq)]
pub struct Mount {
    pub device: String,
    pub path: String,
    pub file_system: &'static str,
}

pub const KUBELET_PATH: &str = "/var/lib/kubelet";
/// The folders that `instanceStorePolicy` puts on the instance store.
pub const INSTANCE_STORE_PATHS: [&str; 3] = [KUBELET_PATH, "/var/lib/containerd", "/var/log/pods"];
/// The folders that are in use by the time that the node mounts its volumes.
const PATHS_IN_USE: &str = "/bin /boot /dev /etc /lib /lib64 /opt/drover /proc /run /sbin /sys /usr /var/lib/drover";

impl Mount {
    /// Whether one of the two folders is, or is inside, the other.
    pub fn overlaps(&self, path: &str) -> bool {
        overlap(&self.path, path)
    }
}

fn overlap(one: &str, other: &str) -> bool {
    Path::new(one).starts_with(other) || Path::new(other).starts_with(one)
}

pub(super) fn mount_path(text: &str) -> Result<String, String> {
    let path = text.trim_end_matches('/');
    let is_name = |name: &str| {
        !["", ".", ".."].contains(&name) && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    if !path.strip_prefix('/').is_some_and(|rest| rest.split('/').all(is_name)) {
        return Err("is not a folder's full path; write one such as /data, with letters, digits, -, _ and .".to_owned());
    }
    match PATHS_IN_USE.split(' ').find(|in_use| overlap(path, in_use)) {
        Some(in_use) => Err(format!("would hide files in {in_use} that the node is using; choose another folder")),
        None => Ok(path.to_owned()),
    }
}

pub struct EbsType {
    pub(super) name: &'static str,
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

const GP3_IOPS_PER_GIB: i32 = 500;
const UNBOOTABLE_TYPES: [&str; 2] = ["st1", "sc1"];

impl EbsType {
    pub(super) fn parse(text: &str) -> Result<&'static Self, String> {
        choose(text, &EBS_TYPES.each_ref().map(|kind| (kind.name, kind)))
    }

    pub(super) fn names() -> Vec<&'static str> {
        EBS_TYPES.iter().map(|kind| kind.name).collect()
    }

    pub(super) fn bootable_names() -> Vec<&'static str> {
        Self::names().into_iter().filter(|name| !UNBOOTABLE_TYPES.contains(name)).collect()
    }
}

/// The fields of one EBS volume. The root volume and the extra ones have the same names, with different defaults.
struct EbsFields {
    size: Field<Number>,
    kind: Field<Text<&'static EbsType>>,
    iops: Field<Number>,
    throughput: Field<Number>,
    encrypted: Field<Flag>,
    kms_key: Field<Text>,
}

const ROOT: EbsFields = EbsFields {
    size: cloud::DISK_SIZE,
    kind: cloud::DISK_TYPE,
    iops: cloud::DISK_IOPS,
    throughput: cloud::DISK_THROUGHPUT,
    encrypted: cloud::EBS_VOLUME_ENCRYPTED,
    kms_key: cloud::KMS_KEY_ID,
};

const EXTRA: EbsFields = EbsFields {
    size: extra_volume::DISK_SIZE,
    kind: extra_volume::DISK_TYPE,
    iops: extra_volume::DISK_IOPS,
    throughput: extra_volume::DISK_THROUGHPUT,
    encrypted: extra_volume::EBS_VOLUME_ENCRYPTED,
    kms_key: extra_volume::KMS_KEY_ID,
};

pub fn read_root(fields: &Fields) -> Ebs {
    let mut volume = read_ebs(fields, &ROOT);
    volume.iops = if fields.has(&ROOT.kind) { read_iops(fields, &ROOT) } else { iops_without_type(fields, volume.gib) };
    if UNBOOTABLE_TYPES.contains(&volume.kind.as_str()) {
        fields.problem(ROOT.kind.name, format!("EC2 cannot boot from {}; use gp3", volume.kind));
    }
    volume
}

/// Without a type, upstream ignores `diskIops`, so pools may have any value there. One that does not suit gp3 must not
/// keep them from launching.
fn iops_without_type(fields: &Fields, gib: i32) -> Option<i32> {
    let iops = match fields.var(&ROOT.iops)? {
        ConfigVar::Value(text) => text.expose().trim().parse().ok(),
        ConfigVar::Reference(_) => fields.given(&ROOT.iops),
    };
    let range = ROOT.kind.default_value()?.iops.as_ref()?;
    iops.filter(|iops| range.contains(iops) && *iops <= gib * GP3_IOPS_PER_GIB)
}

/// An extra EBS volume is encrypted like `root` unless it says otherwise. A mount comes after those above its path.
pub fn read_extra(fields: &Fields, root: &Ebs) -> (Vec<ExtraVolume>, Vec<Mount>) {
    let (mut volumes, mut mounts) = (Vec::<ExtraVolume>::new(), Vec::new());
    for entry in fields.objects(&cloud::EXTRA_VOLUMES) {
        let device = entry.get(&extra_volume::DEVICE_NAME).unwrap_or_default();
        if !device.is_empty() && volumes.iter().any(|volume| volume.device == device) {
            entry.problem(extra_volume::DEVICE_NAME.name, "is used by an earlier volume; give each its own");
        }
        if entry.has(&extra_volume::VIRTUAL_NAME) == entry.has(&EXTRA.size) {
            entry.problem(EXTRA.size.name, "set either this, for an EBS volume, or virtualName, for instance store");
        }
        let mut ebs = Ebs { iops: read_iops(&entry, &EXTRA), ..read_ebs(&entry, &EXTRA) };
        if !entry.has(&EXTRA.encrypted) && !entry.has(&EXTRA.kms_key) {
            (ebs.encrypted, ebs.kms_key) = (root.encrypted, root.kms_key.clone());
        }
        let disk = entry.get(&extra_volume::VIRTUAL_NAME).map_or(Disk::Ebs(ebs), Disk::InstanceStore);
        mounts.extend(read_mount(&entry, &device, &mounts));
        entry.refuse_unknown();
        volumes.push(ExtraVolume { device, disk });
    }
    mounts.sort_by(|one, other| one.path.cmp(&other.path));
    (volumes, mounts)
}

fn read_mount(entry: &Fields, device: &str, earlier: &[Mount]) -> Option<Mount> {
    let (path, file_system) = (entry.get(&extra_volume::MOUNT_PATH), entry.get(&extra_volume::FILE_SYSTEM));
    let (path, file_system) = (path?, file_system?);
    let name = extra_volume::MOUNT_PATH.name;
    if entry.has(&extra_volume::VIRTUAL_NAME) {
        entry.problem(name, "is for EBS volumes; for the instance store, set operatingSystemSpec.instanceStorePolicy");
    }
    if earlier.iter().any(|mount| mount.path == path) {
        entry.problem(name, "is used by an earlier volume; give each its own");
    }
    if !device.strip_prefix("/dev/").unwrap_or(device).chars().all(|c| c.is_ascii_alphanumeric()) {
        entry.problem(
            extra_volume::DEVICE_NAME.name,
            "is not a device that the node can mount; write one such as /dev/sdf",
        );
    }
    Some(Mount { device: device.to_owned(), path, file_system })
}

/// The type is unknown if it is invalid, or a reference that has not been read. The default type's limits must not apply
/// then, because they could refuse values that the real type allows.
fn known_type(fields: &Fields, ebs: &EbsFields) -> Option<&'static EbsType> {
    if fields.has(&ebs.kind) { fields.given(&ebs.kind) } else { ebs.kind.default_value() }
}

fn read_iops(fields: &Fields, ebs: &EbsFields) -> Option<i32> {
    fields.get(&ebs.iops.within(known_type(fields, ebs)?.iops.clone()?))
}

/// Reads all but the IOPS.
fn read_ebs(fields: &Fields, ebs: &EbsFields) -> Ebs {
    let name = fields.get(&ebs.kind).map_or("", |kind| kind.name);
    let known_type = known_type(fields, ebs);

    fields.skip(&[&ebs.iops, &ebs.throughput]);
    if name.starts_with("io") && !fields.has(&ebs.iops) {
        fields.problem(ebs.iops.name, format!("is required for {name}; set it, or use gp3"));
    }
    if known_type.is_some() && name != "gp3" && fields.has(&ebs.throughput) {
        fields.problem(ebs.throughput.name, format!("cannot be set for {name}; remove it, or use gp3"));
    }
    let kms_key = fields.get(&ebs.kms_key);
    let gib = match known_type {
        Some(kind) => fields.given(&ebs.size.within(kind.gib.clone())),
        None => fields.given(&ebs.size),
    };
    Ebs {
        gib: gib.or(ebs.size.default_value()).unwrap_or_default(),
        kind: name.to_owned(),
        iops: None,
        throughput: fields.get(&ebs.throughput),
        encrypted: fields.flag(&ebs.encrypted) || kms_key.is_some(),
        kms_key,
    }
}
