//! Kubernetes versions.

use std::{fmt, str::FromStr};

/// A Kubernetes 1.x release. It prints without the leading `v`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct KubeVersion {
    pub minor: u32,
    pub patch: u32,
    /// What follows the patch number, such as `-rc.1`.
    pub suffix: String,
}

impl FromStr for KubeVersion {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            let text = text.trim();
            let rest = text.strip_prefix('v').unwrap_or(text).strip_prefix("1.")?;
            let (numbers, suffix) = rest.split_at(rest.find(['-', '+']).unwrap_or(rest.len()));
            let (minor, patch) = numbers.split_once('.')?;
            let (minor, patch) = (minor.parse::<u16>().ok()?.into(), patch.parse::<u16>().ok()?.into());
            let is_plain = suffix.chars().all(|c| c.is_ascii_alphanumeric() || "-+.".contains(c));
            is_plain.then(|| Self { minor, patch, suffix: suffix.to_owned() })
        };
        parse().ok_or_else(|| "is not a Kubernetes version; write all three numbers, such as 1.34.3".to_owned())
    }
}

impl KubeVersion {
    pub const LACKS_PATCH: &str =
        "has no patch number, which means patch 0 outside EKS; write all three numbers, such as 1.34.3";

    /// Whether AWS has built it, for EKS or for EKS Distro.
    pub fn is_from_eks(&self) -> bool {
        self.suffix.starts_with("-eks-")
    }

    /// Also takes `1.33` for 1.33.0, as upstream does.
    pub fn parse_with_optional_patch(text: &str) -> Result<Self, String> {
        text.parse().or_else(|why| format!("{}.0", text.trim()).parse().map_err(|_| why))
    }
}

impl fmt::Display for KubeVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "1.{}.{}{}", self.minor, self.patch, self.suffix)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_versions_as_admins_and_servers_write_them() {
        for (text, printed) in [("1.34.3", "1.34.3"), ("v1.12.2", "1.12.2"), ("v1.35.0-rc.1", "1.35.0-rc.1")] {
            assert_eq!(text.parse::<KubeVersion>().unwrap().to_string(), printed);
        }
        for text in ["", "1.34", "2.0.0", "1.x.0", "1.34.3-$(id)", "1.34.3.1", "1.4294967295.0"] {
            assert!(text.parse::<KubeVersion>().is_err(), "{text}");
        }
    }
}
