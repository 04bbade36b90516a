//! Image registries: their names, mirrors and logins. Errors never show the value.

use std::{collections::BTreeMap, net::Ipv6Addr};

use base64::{Engine, engine::general_purpose::STANDARD};
use serde::Deserialize;

use super::environment::base_url;
use crate::api::config_var::Sensitive;

pub const DOCKER_HUB: &str = "docker.io";
/// Stands for every registry that has no mirror of its own.
pub const ANY_REGISTRY: &str = "*";

/// `HOST[:PORT]` in lower case. It is safe as a directory name.
pub fn host(text: &str) -> Result<String, String> {
    let text = text.trim().trim_end_matches('/').to_ascii_lowercase();
    let name = text.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok()).map_or(&*text, |(name, _)| name);
    let is_valid = match name.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        Some(address) => address.parse::<Ipv6Addr>().is_ok(),
        None => {
            name.len() <= 249
                && name.starts_with(|c: char| c.is_ascii_alphanumeric())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        }
    };
    if is_valid { Ok(text) } else { Err("is not a host; write HOST or HOST:PORT, with no scheme or path".to_owned()) }
}

pub fn image(text: &str) -> Result<String, String> {
    let is_valid = text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && !text.contains("://")
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:/@".contains(c));
    if is_valid {
        Ok(text.to_owned())
    } else {
        Err("is not an image; write it as in registry.k8s.io/pause:3.10".into())
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RegistryMirror {
    pub registry: String,
    pub url: String,
}

impl RegistryMirror {
    /// Reads `[REGISTRY=]URL`. The registry defaults to Docker Hub, and the scheme to https.
    pub fn parse(text: &str) -> Result<Self, String> {
        let (registry, url) = text.split_once('=').unwrap_or((DOCKER_HUB, text));
        let url = url.trim().trim_end_matches('/');
        let url = if url.contains("://") { url.to_owned() } else { format!("https://{url}") };
        if url.contains('@') {
            return Err("holds a login; move the login to the registry credentials".to_owned());
        }
        if url.contains(['"', '\'']) {
            return Err("holds a quotation mark; write it as %22 or %27".to_owned());
        }
        let registry = if registry.trim() == ANY_REGISTRY { Ok(ANY_REGISTRY.to_owned()) } else { host(registry) };
        match (registry, base_url(&url)) {
            (Ok(registry), Some(_)) => Ok(Self { registry, url }),
            _ => Err("is not a mirror; write [REGISTRY=]URL, as in quay.io=https://mirror.example.com".to_owned()),
        }
    }

    /// The mirror's own `HOST[:PORT]`, and what follows it.
    pub fn host_and_path(&self) -> (&str, &str) {
        let rest = self.url.split_once("://").map_or(&*self.url, |(_, rest)| rest);
        rest.split_at(rest.find('/').unwrap_or(rest.len()))
    }
}

/// One entry of a Docker `config.json`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RegistryLogin {
    /// The entry's key. It may have a scheme, a path or a wildcard.
    pub pattern: String,
    /// `USER:PASSWORD` in base64.
    pub auth: Sensitive,
}

pub fn logins(docker_config: &str) -> Result<Vec<RegistryLogin>, String> {
    #[derive(Deserialize)]
    struct Config {
        auths: BTreeMap<String, Entry>,
    }
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Entry {
        auth: String,
        username: String,
        password: String,
    }

    // serde's own message is left out, because it can quote a password.
    let config: Config = serde_json::from_str(docker_config.trim_start_matches('\u{feff}')).map_err(|error| {
        let form = r#"{"auths": {"HOST": {"username": "...", "password": "..."}}}"#;
        format!("is not a Docker config.json (line {}, column {}); write {form}", error.line(), error.column())
    })?;
    let login = |(index, (pattern, entry)): (usize, (String, Entry))| {
        let auth = if entry.auth.is_empty() && !entry.username.is_empty() {
            STANDARD.encode(format!("{}:{}", entry.username, entry.password))
        } else {
            entry.auth
        };
        if !STANDARD.decode(&auth).is_ok_and(|pair| pair.contains(&b':')) {
            let advice = "give it username and password, or auth with USER:PASSWORD in base64";
            return Err(format!("entry {} of auths, in alphabetical order, has no login; {advice}", index + 1));
        }
        Ok(RegistryLogin { pattern, auth: Sensitive::new(auth) })
    };
    config.auths.into_iter().enumerate().map(login).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_cannot_leave_its_directory() {
        for text in ["..", "../etc", "a/b", "", "https://a", "a:b", "a\nb"] {
            assert!(host(text).is_err(), "{text}");
        }
        assert_eq!(host("Registry.example:5000/").unwrap(), "registry.example:5000");
        assert_eq!(host("[fd00::1]:5000").unwrap(), "[fd00::1]:5000");
    }

    #[test]
    fn a_mirror_defaults_to_docker_hub_and_https() {
        let mirror = RegistryMirror::parse("mirror.example/v2/hub/").unwrap();
        assert_eq!((&*mirror.registry, &*mirror.url), (DOCKER_HUB, "https://mirror.example/v2/hub"));
        assert_eq!(mirror.host_and_path(), ("mirror.example", "/v2/hub"));
        assert_eq!(RegistryMirror::parse("quay.io=http://m:5000").unwrap().registry, "quay.io");
    }

    #[test]
    fn both_forms_of_a_login_mean_the_same() {
        let by_parts = logins(r#"{"auths": {"r": {"username": "me", "password": "pw"}}}"#).unwrap();
        assert_eq!(by_parts, logins(r#"{"auths": {"r": {"auth": "bWU6cHc="}}}"#).unwrap());
        assert!(logins(r#"{"auths": {"r": {}}, "credsStore": "desktop"}"#).unwrap_err().contains("no login"));
    }
}
