//! The values that the flags of several commands take.

use std::time::Duration;

use crate::api::{instance_spec, system::runtime::Release, time::parse_duration, version::KubeVersion};

pub fn duration(text: &str) -> Result<Duration, String> {
    parse_duration(text).map_err(|why| format!("it {why}"))
}

/// `never` is the same as zero.
pub fn duration_or_never(text: &str) -> Result<Duration, String> {
    if text == "never" { Ok(Duration::ZERO) } else { duration(text) }
}

pub fn instance_type(text: &str) -> Result<String, String> {
    instance_spec::instance_type(text).map_err(|why| format!("it {why}"))
}

pub fn kubelet_version(text: &str) -> Result<KubeVersion, String> {
    let version = text.parse().map_err(|why| format!("it {why}"))?;
    crate::userdata::versions::check(&version).map(|()| version)
}

pub fn release(text: &str) -> Result<Release, String> {
    Release::parse(text).map_err(|why| format!("it {why}"))
}

pub fn region(text: &str) -> Result<String, String> {
    instance_spec::region(text).map_err(|why| format!("it {why}"))
}

pub fn cluster_id(text: &str) -> Result<String, String> {
    // The tag's key has room for 128 characters, 22 of them the prefix.
    let is_valid =
        (1..=106).contains(&text.len()) && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:@+=".contains(c));
    if is_valid {
        Ok(text.to_owned())
    } else {
        Err("give the <id> of kubernetes.io/cluster/<id>: up to 106 letters, digits and -_.:@+=".to_owned())
    }
}
