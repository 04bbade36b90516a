//! The values that the flags of several commands take.

use std::time::Duration;

use crate::api::{
    instance_spec, joining::Joining, system::runtime::Release, time::parse_duration, version::KubeVersion,
};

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

/// A kubelet's version, whose patch number may be left out where the image decides it.
#[derive(Clone)]
pub struct KubeletFlag {
    version: KubeVersion,
    has_patch: bool,
}

impl KubeletFlag {
    pub fn parse(text: &str) -> Result<Self, String> {
        let version = KubeVersion::parse_with_optional_patch(text).map_err(|why| format!("it {why}"))?;
        crate::userdata::versions::check(&version)?;
        Ok(Self { version, has_patch: text.parse::<KubeVersion>().is_ok() })
    }

    /// The release that a build such as `1.34.1-eks-abc` was made from.
    pub fn of_release(version: KubeVersion) -> Self {
        Self { version: KubeVersion { suffix: String::new(), ..version }, has_patch: true }
    }

    /// The text for `versions.kubelet`.
    pub fn for_nodes_that_join(&self, joining: &Joining) -> anyhow::Result<String> {
        if !joining.installs_software() {
            return Ok(format!("1.{}", self.version.minor));
        }
        anyhow::ensure!(self.has_patch, "--kubelet: write all three numbers, such as 1.{}.3", self.version.minor);
        Ok(self.version.to_string())
    }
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
