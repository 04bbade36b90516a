//! `operatingSystemSpec.kubeletConfig`: a part of a KubeletConfiguration.
//!
//! A kubelet only logs a key that it does not know, and does not start with a value of the wrong type. So both are
//! checked here, against `fields.txt`. That file has a line for each field of `kubelet.config.k8s.io/v1beta1`: its
//! path, the first Kubernetes version that has it (1.12 stands for earlier ones too), and its type.

#[cfg(test)]
mod tests;

use serde_json::{Map, Value};

use super::{
    fields::Fields,
    kubelet_settings::duration,
    problem::{nearest, shortened},
    provider_fields::os,
    version::KubeVersion,
};

pub const API_VERSION: &str = "kubelet.config.k8s.io/v1beta1";
pub const KIND: &str = "KubeletConfiguration";

const IDENTITY: &str = "drover gives the node its identity and its certificates";
const ACCESS: &str = "the kubelet must authenticate and authorize its callers";
const HEALTH: &str = "drover checks the kubelet's health at its default address";

/// The keys that a pool may not set, each with the reason.
const REFUSED: [(&str, &str); 13] = [
    ("authentication.anonymous", ACCESS),
    ("authentication.webhook.enabled", ACCESS),
    ("authentication.x509", ACCESS),
    ("authorization.mode", ACCESS),
    ("healthzBindAddress", HEALTH),
    ("healthzPort", HEALTH),
    ("providerID", IDENTITY),
    ("registerNode", IDENTITY),
    ("registerWithTaints", "taints belong in the Machine's spec.taints"),
    ("rotateCertificates", IDENTITY),
    ("serverTLSBootstrap", IDENTITY),
    ("tlsCertFile", IDENTITY),
    ("tlsPrivateKeyFile", IDENTITY),
];

/// The kubelet renews its certificates only with these feature gates on.
const CERTIFICATE_GATES: [&str; 2] = ["RotateKubeletClientCertificate", "RotateKubeletServerCertificate"];

struct Known {
    path: &'static str,
    since: u32,
    value_type: &'static str,
}

fn known_fields() -> impl Iterator<Item = Known> {
    include_str!("fields.txt").lines().filter_map(|line| {
        let (path, rest) = line.split_once(" 1.")?;
        let (since, value_type) = rest.split_once(' ')?;
        Some(Known { path, since: since.parse().ok()?, value_type })
    })
}

/// The settings, of which the invalid ones are reported and left out.
pub fn read(fields: &Fields) -> Map<String, Value> {
    let mut config = fields.document(&os::KUBELET_CONFIG);
    let mut report = |path: &str, why| fields.problem(&format!("{}.{path}", os::KUBELET_CONFIG.name), why);
    for (key, expected) in [("apiVersion", API_VERSION), ("kind", KIND)] {
        if config.remove(key).is_some_and(|value| value != expected) {
            report(key, format!("must be {expected}; correct it, or remove it"));
        }
    }
    retain_valid(&mut config, "", &mut report);
    for gate in CERTIFICATE_GATES {
        if config.get("featureGates").is_some_and(|gates| gates[gate] == false) {
            report(&format!("featureGates.{gate}"), format!("cannot be false, because {IDENTITY}; remove it"));
        }
    }
    config
}

/// `prefix` is the path of `section` with a final dot, or empty at the top.
fn retain_valid(section: &mut Map<String, Value>, prefix: &str, report: &mut impl FnMut(&str, String)) {
    section.retain(|key, value| {
        let path = format!("{prefix}{}", shortened(key, 64));
        let known = known_fields().find(|known| known.path == path && !key.contains('.'));
        let refusal = REFUSED.iter().find(|(refused, _)| *refused == path);
        let why = match (known, refusal, value) {
            (None, ..) => unknown(key, prefix),
            (_, Some((_, reason)), _) => format!("cannot be set, because {reason}; remove it"),
            (Some(Known { value_type: "section", .. }), _, Value::Object(inner)) => {
                retain_valid(inner, &format!("{path}."), report);
                return true;
            }
            (Some(known), _, value) => match check_type(known.value_type, value) {
                Ok(()) => return true,
                Err(expected) => format!("must be {expected}"),
            },
        };
        report(&path, why);
        false
    });
}

fn unknown(key: &str, prefix: &str) -> String {
    let siblings = known_fields().filter_map(|known| known.path.strip_prefix(prefix));
    match nearest(key, siblings.filter(|name| !name.contains('.'))) {
        Some(meant) => format!("unknown kubelet setting; did you mean {meant}?"),
        None => "unknown kubelet setting; remove it".to_owned(),
    }
}

/// An error describes the values that the type has.
fn check_type(value_type: &str, value: &Value) -> Result<(), &'static str> {
    let is_map_of = |test: fn(&Value) -> bool| value.as_object().is_some_and(|map| map.values().all(test));
    let (is_valid, expected) = match value_type {
        "boolean" => (value.is_boolean(), "true or false, without quotation marks"),
        "integer" => (value.is_i64(), "a whole number, without quotation marks"),
        "number" => (value.is_number(), "a number, without quotation marks"),
        "text" => (value.is_string(), "text; put it in quotation marks"),
        "duration" => {
            (value.as_str().is_some_and(|text| !text.is_empty() && duration(text).is_ok()), "a duration, as in 1m30s")
        }
        "texts" => (value.as_array().is_some_and(|items| items.iter().all(Value::is_string)), "a list of strings"),
        "list" => (value.is_array(), "a list"),
        "map-of-texts" => (is_map_of(Value::is_string), "a map of strings; put numbers in quotation marks"),
        "map-of-booleans" => (is_map_of(Value::is_boolean), "a map whose values are true or false"),
        _ => (value.is_object(), "a map"),
    };
    if is_valid { Ok(()) } else { Err(expected) }
}

/// The settings that this kubelet does not have yet, each with the minor version that brought it.
pub fn too_new(config: &Value, kubelet: &KubeVersion) -> Vec<(&'static str, u32)> {
    let is_set = |path: &str| config.pointer(&format!("/{}", path.replace('.', "/"))).is_some();
    known_fields().filter(|it| it.since > kubelet.minor && is_set(it.path)).map(|it| (it.path, it.since)).collect()
}
