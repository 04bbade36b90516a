//! How a node reaches the network: proxy, trust, registries and mirrors.
//!
//! The parsers serve both the spec and the controller's flags. Their errors never show the value.

use base64::{Engine, engine::general_purpose::STANDARD};
use http::Uri;
use x509_parser::pem::Pem;

use super::registry::{self, RegistryLogin, RegistryMirror};
use crate::api::{config_var::Sensitive, fields::Fields, provider_fields::os};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeEnvironment {
    pub http_proxy: Option<Sensitive>,
    pub no_proxy: Vec<String>,
    /// One PEM block each.
    pub ca_certificates: Vec<String>,
    pub registry_mirrors: Vec<RegistryMirror>,
    pub insecure_registries: Vec<String>,
    pub registry_credentials: Vec<RegistryLogin>,
    pub pause_image: Option<String>,
    pub download_mirror: Option<Sensitive>,
}

impl NodeEnvironment {
    pub(super) fn read(fields: &Fields) -> Self {
        let mirrors = fields.list(&os::REGISTRY_MIRRORS).into_iter().enumerate().filter_map(|(index, text)| {
            let report = |why| fields.problem(&format!("{}[{index}]", os::REGISTRY_MIRRORS.name), why);
            RegistryMirror::parse(&text).map_err(report).ok()
        });
        Self {
            http_proxy: fields.get(&os::HTTP_PROXY),
            no_proxy: fields.get(&os::NO_PROXY).unwrap_or_default(),
            ca_certificates: fields.get(&os::CA_CERTIFICATES).unwrap_or_default(),
            registry_mirrors: mirrors.collect(),
            insecure_registries: fields.list(&os::INSECURE_REGISTRIES),
            registry_credentials: fields.get(&os::REGISTRY_CREDENTIALS).unwrap_or_default(),
            pause_image: fields.get(&os::PAUSE_IMAGE),
            download_mirror: fields.get(&os::DOWNLOAD_MIRROR),
        }
    }

    /// These settings, with each unset one taken from `defaults`.
    pub fn or(&self, defaults: &Self) -> Self {
        fn list<T: Clone>(own: &[T], default: &[T]) -> Vec<T> {
            if own.is_empty() { default.to_vec() } else { own.to_vec() }
        }
        Self {
            http_proxy: self.http_proxy.as_ref().or(defaults.http_proxy.as_ref()).cloned(),
            no_proxy: list(&self.no_proxy, &defaults.no_proxy),
            ca_certificates: list(&self.ca_certificates, &defaults.ca_certificates),
            registry_mirrors: list(&self.registry_mirrors, &defaults.registry_mirrors),
            insecure_registries: list(&self.insecure_registries, &defaults.insecure_registries),
            registry_credentials: list(&self.registry_credentials, &defaults.registry_credentials),
            pause_image: self.pause_image.as_ref().or(defaults.pause_image.as_ref()).cloned(),
            download_mirror: self.download_mirror.as_ref().or(defaults.download_mirror.as_ref()).cloned(),
        }
    }
}

/// An http or https URL that a path can be appended to.
pub(super) fn base_url(text: &str) -> Option<Uri> {
    let url: Uri = text.parse().ok()?;
    let host_and_port = url.authority()?.as_str().rsplit('@').next()?;
    let is_plain = text.is_ascii() && !text.contains(['?', '#']) && registry::host(host_and_port).is_ok();
    (is_plain && matches!(url.scheme_str()?, "http" | "https")).then_some(url)
}

pub fn proxy_url(text: &str) -> Result<Sensitive, String> {
    let text = text.trim();
    let url = if text.contains("://") { text.to_owned() } else { format!("http://{text}") };
    match base_url(&url) {
        Some(parsed) if parsed.path() == "/" => Ok(Sensitive::new(url)),
        _ => {
            Err("is not a proxy URL; write http://[USER:PASSWORD@]HOST:PORT, with the password percent-encoded".into())
        }
    }
}

pub fn mirror_url(text: &str) -> Result<Sensitive, String> {
    let text = text.trim().trim_end_matches('/');
    base_url(text)
        .map(|_| Sensitive::new(text))
        .ok_or_else(|| "is not a mirror URL; write https://HOST[/PATH], with no query".to_owned())
}

pub fn no_proxy(text: &str) -> Result<Vec<String>, String> {
    let entries = text.split(|c: char| c == ',' || c.is_whitespace()).filter(|entry| !entry.is_empty());
    let check = |entry: &str| {
        let is_plain = entry.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:/*[]".contains(c));
        is_plain.then(|| entry.to_owned())
    };
    let entries: Option<_> = entries.map(check).collect();
    entries.ok_or_else(|| "must be host names, domains, addresses or CIDR ranges, separated by commas".to_owned())
}

/// The certificates of a PEM bundle, without the text between them.
pub fn certificates(text: &str) -> Result<Vec<String>, String> {
    let text: String = text.trim_start_matches('\u{feff}').lines().flat_map(|line| [line.trim(), "\n"]).collect();
    let mut found = Vec::new();
    for (index, block) in Pem::iter_from_buffer(text.as_bytes()).enumerate() {
        let Some(block) = block.ok().filter(|block| block.label == "CERTIFICATE" && block.parse_x509().is_ok()) else {
            return Err(format!("PEM block {} is not a whole certificate; give certificates only, no keys", index + 1));
        };
        let lines: String = block.contents.chunks(48).map(|chunk| STANDARD.encode(chunk) + "\n").collect();
        found.push(format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n"));
    }
    if found.is_empty() {
        return Err("holds no certificate; give PEM text that starts with -----BEGIN CERTIFICATE-----".to_owned());
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bundle_from_windows_gives_clean_certificates() {
        let pem = rcgen::generate_simple_self_signed(["ca".to_owned()]).unwrap().cert.pem();
        let bundle = format!("\u{feff}{pem}# the second\n{pem}").replace('\n', "\r\n");
        assert_eq!(certificates(&bundle), Ok(vec![pem.clone(), pem.clone()]));
        assert!(certificates(&pem[..pem.len() / 2]).unwrap_err().contains("block 1"));
        assert!(certificates("/etc/ssl/ca.pem").unwrap_err().contains("no certificate"));
    }

    #[test]
    fn a_proxy_needs_a_host_and_may_lack_a_scheme() {
        assert_eq!(proxy_url("proxy:3128\n").unwrap().expose(), "http://proxy:3128");
        assert!(proxy_url("http://me:p%40$'ss@[fd00::1]:3128/").is_ok());
        for text in ["http://", "http://proxy:port", "http://proxy/path", "socks5://proxy", "http://a b"] {
            assert!(proxy_url(text).is_err(), "{text}");
        }
    }

    #[test]
    fn the_pool_wins_field_by_field() {
        let with = |image: &str, hosts: &str| NodeEnvironment {
            pause_image: Some(image.to_owned()),
            no_proxy: no_proxy(hosts).unwrap(),
            ..NodeEnvironment::default()
        };
        assert_eq!(with("pool", "").or(&with("default", "a, b")), with("pool", "a,b"));
    }
}
