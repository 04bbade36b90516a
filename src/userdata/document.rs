//! Wraps a node's files for cloud-init or Ignition.

use std::io::Write;

use base64::{Engine, engine::general_purpose::STANDARD};
use flate2::{Compression, write::GzEncoder};
use minijinja::{context, value::Serde};
use serde_json::{Value, json};

use super::{
    Boot, Userdata,
    files::{BOOTSTRAP_UNIT, File, UNIT_DIRECTORY},
    templates,
};
use crate::api::{config_var::Sensitive, problem::Problem};

/// The header has no time in it, so the same text gives the same bytes.
pub fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::best());
    encoder.write_all(text.as_bytes()).and_then(|()| encoder.finish()).expect("writing to memory cannot fail")
}

/// Files as templates see them.
pub fn listed(files: &[File]) -> Vec<Value> {
    let entry = |it: &File| json!({"path": it.path, "permissions": format!("{:04o}", it.mode), "content": it.content});
    files.iter().map(entry).collect()
}

pub fn cloud_config(boot: &Boot, files: &[File]) -> Result<Userdata, Problem> {
    let text = templates::render(
        include_str!("templates/cloud-config.yaml.j2"),
        context! { ssh_keys => Serde(boot.ssh_public_keys), files => Serde(listed(files)) },
    )?;
    Ok(Userdata { bytes: gzip(&text), text: Sensitive::new(text) })
}

pub fn ignition(boot: &Boot, files: &[File]) -> Userdata {
    let (mut stored, mut units) = (Vec::new(), Vec::new());
    for file in files {
        match file.path.strip_prefix(UNIT_DIRECTORY) {
            Some(BOOTSTRAP_UNIT) => {
                units.push(json!({"name": BOOTSTRAP_UNIT, "contents": file.content, "enabled": true}));
            }
            Some(name) => units.push(json!({"name": name, "contents": file.content})),
            None => stored
                .push(json!({"path": file.path, "mode": file.mode, "overwrite": true, "contents": contents(file)})),
        }
    }

    let spec = boot.system_spec;
    let downloads_updates = spec.unattended_upgrades && !spec.disable_update_engine;
    let reboots = downloads_updates && !spec.disable_locksmithd;
    for (name, runs) in [("update-engine.service", downloads_updates), ("locksmithd.service", reboots)] {
        if !runs {
            units.push(json!({"name": name, "mask": true}));
        }
    }

    let mut config =
        json!({"ignition": {"version": "3.3.0"}, "storage": {"files": stored}, "systemd": {"units": units}});
    // Ignition refuses a key that is listed twice.
    let keys: std::collections::BTreeSet<_> = boot.ssh_public_keys.iter().collect();
    if !keys.is_empty() {
        config["passwd"] = json!({"users": [{"name": "core", "sshAuthorizedKeys": keys}]});
    }
    Userdata { bytes: config.to_string().into_bytes(), text: Sensitive::new(format!("{config:#}\n")) }
}

/// Ignition cannot unpack a whole document, only single files. Those that say which cluster and
/// kubelet this is stay as they are, so that `base64 -d` shows them.
fn contents(file: &File) -> Value {
    let url = |bytes: &[u8]| format!("data:;base64,{}", STANDARD.encode(bytes));
    let plain = json!({"source": url(file.content.as_bytes())});
    if file.path.starts_with("/etc/kubernetes/") || file.path == "/etc/drover/node.env" {
        return plain;
    }
    let packed = json!({"source": url(&gzip(&file.content)), "compression": "gzip"});
    std::cmp::min_by_key(plain, packed, |contents| contents.to_string().len())
}
