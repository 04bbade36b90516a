//! Wraps a node's files for cloud-init or Ignition.

use std::{collections::BTreeSet, io::Write};

use base64::{Engine, engine::general_purpose::STANDARD};
use flate2::{Compression, write::GzEncoder};
use minijinja::{context, value::Serde};
use serde_json::{Value, json};

use super::{
    Boot, MAX_BYTES,
    files::{BOOTSTRAP_UNIT, File, SETTINGS_PATH, UNIT_DIRECTORY},
    kubelet, templates,
};
use crate::api::{config_var::Sensitive, problem::Problem};

/// Flatcar supports this version of Ignition's config from release 3185 on.
const IGNITION_SPEC: &str = "3.3.0";

#[derive(Clone, PartialEq, Eq)]
pub struct Document {
    /// The document, for people to read.
    pub text: Sensitive,
    /// What EC2 gets, before base64.
    pub bytes: Vec<u8>,
}

impl std::fmt::Debug for Document {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "<{} bytes of userdata>", self.bytes.len())
    }
}

/// The header has no time in it, so the same text gives the same bytes.
pub fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::best());
    encoder.write_all(text.as_bytes()).and_then(|()| encoder.finish()).expect("writing to memory cannot fail")
}

/// The files in the form of the templates' `files` variable.
pub fn template_values(files: &[File]) -> Vec<Value> {
    let entry = |it: &File| json!({"path": it.path, "permissions": format!("{:04o}", it.mode), "content": it.content});
    files.iter().map(entry).collect()
}

pub fn cloud_config(boot: &Boot, files: &[File]) -> Result<Document, Problem> {
    let text = cloud_config_of_files(boot, files)? + include_str!("templates/start-setup.yaml");
    Ok(Document { bytes: gzip(&text), text: Sensitive::new(text) })
}

/// A cloud-config that writes the files, and starts nothing.
pub fn cloud_config_of_files(boot: &Boot, files: &[File]) -> Result<String, Problem> {
    templates::render(
        include_str!("templates/cloud-config.yaml.j2"),
        context! { ssh_keys => Serde(boot.ssh_public_keys), files => Serde(template_values(files)) },
    )
}

/// The readable text is one plain config. The bytes for EC2 write the same files, but most are in a compressed config.
pub fn ignition(boot: &Boot, files: &[File]) -> Document {
    // These files show which cluster and kubelet an instance is for. They stay uncompressed if there is room, so that
    // an admin can read them with `jq` and `base64 -d`.
    let stays_uncompressed = |file: &&File| {
        [SETTINGS_PATH, kubelet::BOOTSTRAP_KUBECONFIG_PATH, kubelet::CA_PATH, kubelet::CONFIG_PATH]
            .contains(&&*file.path)
    };
    let uncompressed =
        files.iter().filter(stays_uncompressed).map(|file| ignition_file(file, &base64_url(file.content.as_bytes())));
    let mut packed = compressed(&flat_ignition(boot, files.iter().filter(|file| !stays_uncompressed(file))));
    packed["storage"] = json!({"files": uncompressed.collect::<Vec<_>>()});
    let flat = flat_ignition(boot, files.iter());
    if packed.to_string().len() > MAX_BYTES {
        packed = compressed(&flat);
    }
    Document { bytes: packed.to_string().into_bytes(), text: Sensitive::new(format!("{flat:#}\n")) }
}

/// Ignition cannot unpack userdata, but from spec 3.1 on it can unpack a config that it merges.
pub fn compressed(config: &Value) -> Value {
    let inner = json!({"source": base64_url(&gzip(&config.to_string())), "compression": "gzip"});
    json!({"ignition": {"version": IGNITION_SPEC, "config": {"merge": [inner]}}})
}

fn flat_ignition<'a>(boot: &Boot, files: impl Iterator<Item = &'a File>) -> Value {
    let (mut others, mut units) = (Vec::new(), Vec::new());
    for file in files {
        match file.path.strip_prefix(UNIT_DIRECTORY) {
            Some(BOOTSTRAP_UNIT) => {
                units.push(json!({"name": BOOTSTRAP_UNIT, "contents": file.content, "enabled": true}));
            }
            Some(name) => units.push(json!({"name": name, "contents": file.content})),
            None => others.push(ignition_file(file, &text_url(&file.content))),
        }
    }

    let spec = boot.system_spec;
    let downloads_updates = spec.unattended_upgrades && !spec.disable_update_engine;
    // Without etcd locksmithd takes no lock, so every node of the pool would reboot at about the same time.
    let reboots = downloads_updates && spec.unattended_reboots && !spec.disable_locksmithd;
    for (name, runs) in [("update-engine.service", downloads_updates), ("locksmithd.service", reboots)] {
        if !runs {
            units.push(json!({"name": name, "mask": true}));
        }
    }

    let mut config =
        json!({"ignition": {"version": IGNITION_SPEC}, "storage": {"files": others}, "systemd": {"units": units}});
    // Ignition refuses a key that is listed twice.
    let keys: BTreeSet<_> = boot.ssh_public_keys.iter().collect();
    if !keys.is_empty() {
        config["passwd"] = json!({"users": [{"name": "core", "sshAuthorizedKeys": keys}]});
    }
    config
}

fn ignition_file(file: &File, url: &str) -> Value {
    json!({"path": file.path, "mode": file.mode, "overwrite": true, "contents": {"source": url}})
}

fn base64_url(bytes: &[u8]) -> String {
    format!("data:;base64,{}", STANDARD.encode(bytes))
}

/// A percent-encoded data URL. It is longer than base64, but it compresses far better.
fn text_url(text: &str) -> String {
    let mut url = String::from("data:,");
    for byte in text.bytes() {
        if byte.is_ascii_alphanumeric() || b"-_.~/:=$&,;*()!@".contains(&byte) {
            url.push(byte.into());
        } else {
            url += &format!("%{byte:02X}");
        }
    }
    url
}
