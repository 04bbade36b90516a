//! The settings of the container runtime: the releases of containerd and runc, and containerd's config.

use std::fmt;

use crate::api::config_var::Sensitive;

/// The name of the CRI plugin's table in version 2 of containerd's format.
pub const CRI_PLUGIN: &str = "io.containerd.grpc.v1.cri";

/// The major, minor and patch number of a release.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Release(pub u16, pub u16, pub u16);

impl Release {
    pub fn parse(text: &str) -> Result<Self, String> {
        let numbers: Vec<_> = text.strip_prefix('v').unwrap_or(text).split('.').map(str::parse).collect();
        match numbers[..] {
            [Ok(major), Ok(minor), Ok(patch)] => Ok(Self(major, minor, patch)),
            _ => Err("is not a release; write all three numbers, as in 1.2.3".to_owned()),
        }
    }
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.0, self.1, self.2)
    }
}

/// Checks that the text can be merged over drover's config. It may hold a registry's password, so no error quotes it.
pub fn containerd_config(text: &str) -> Result<Sensitive, String> {
    let config: toml::Table = text.parse().map_err(|error: toml::de::Error| {
        let before = text.get(..error.span().map_or(0, |span| span.start)).unwrap_or_default();
        format!("is not valid TOML; correct line {}", before.matches('\n').count() + 1)
    })?;
    let plugins = config.get("plugins").map(toml::Value::as_table);
    let has_later_table =
        plugins.flatten().is_some_and(|it| it.keys().any(|key| key.starts_with("io.containerd.cri.")));
    if has_later_table || config.get("version").is_some_and(|version| version.as_integer() != Some(2)) {
        let fix = format!("write version 2, with the CRI's settings below plugins.\"{CRI_PLUGIN}\"");
        return Err(format!("is not in the format that both containerd 1 and 2 read; {fix}"));
    }
    // Without quotation marks, each dot in a plugin's name starts another table, and containerd ignores them all.
    if plugins.is_some_and(|plugins| plugins.is_none_or(|it| it.keys().any(|name| !name.contains('.')))) {
        return Err(format!(
            "names a plugin wrongly; write its full name in quotation marks: plugins.\"{CRI_PLUGIN}\""
        ));
    }
    let disabled = config.get("disabled_plugins").and_then(toml::Value::as_array).into_iter().flatten();
    if disabled.filter_map(toml::Value::as_str).any(|name| name.split('.').any(|part| part == "cri")) {
        return Err("disables the CRI plugin, which the kubelet needs; remove it from disabled_plugins".to_owned());
    }
    Ok(Sensitive::new(text))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_config_that_would_be_ignored_or_stop_the_kubelet_is_refused_without_quoting_it() {
        for (text, complaint) in [
            ("a = 1\npassword = hunter2", "correct line 2"),
            ("version = 3", "write version 2"),
            ("[plugins.'io.containerd.cri.v1.runtime']\na = 1", "write version 2"),
            ("[plugins.io.containerd.grpc.v1.cri]\na = 1", "in quotation marks"),
            ("plugins = 1", "in quotation marks"),
            ("disabled_plugins = ['cri']", "disables the CRI"),
        ] {
            let error = containerd_config(text).unwrap_err();
            assert!(error.contains(complaint) && !error.contains("hunter2"), "{error}");
        }
    }

    #[test]
    fn a_release_is_three_numbers_and_nothing_else() {
        assert_eq!(Release::parse("v2.3.10"), Ok(Release(2, 3, 10)));
        for text in ["2.3", "latest", "2.3.6/../x", "2.3.6.1", ""] {
            assert!(Release::parse(text).is_err(), "{text}");
        }
    }
}
