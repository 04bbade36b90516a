//! The script that gives a running node the files and the software that its userdata would give a new one.

use base64::{Engine, engine::general_purpose::STANDARD};

use super::{
    Boot,
    document::gzip,
    files::{self, File, Withholding},
    kubelet::BOOTSTRAP_KUBECONFIG_PATH,
    script,
};
use crate::api::{config_var::Sensitive, problem::Problem};

/// The exit codes of `node/update.sh` that are not errors of the script.
pub const WENT_BACK: i32 = 3;
pub const NEEDS_DRAIN: i32 = 4;
/// The environment variable in which the script reaches the node.
pub const VARIABLE: &str = "DROVER_UPDATE";

/// containerd's default, which a node pulls for every pod unless its pool names another.
const PAUSE_IMAGE: &str = "registry.k8s.io/pause:3.10";

/// What a template gives a node, without a token.
pub struct NodeFiles {
    files: Vec<File>,
    software_settings: String,
    /// An image that the node can pull. The update uses none of its programs.
    pub image: String,
}

pub fn node_files(boot: &Boot) -> Result<NodeFiles, Problem> {
    let environment = boot.environment();
    let mut files = files::all(boot, Withholding::Passwords)?;
    files.retain(|file| file.path != BOOTSTRAP_KUBECONFIG_PATH);
    let software_settings = script::node_env(boot, &environment, false)? + &script::logins_env(boot, &environment)?;
    Ok(NodeFiles { files, software_settings, image: environment.pause_image.unwrap_or_else(|| PAUSE_IMAGE.to_owned()) })
}

/// The value of [`VARIABLE`]. `former` tells which files the change of the template concerns, and `id` must be a word.
pub fn render(id: &str, former: Option<&NodeFiles>, wanted: &NodeFiles) -> Sensitive {
    Sensitive::new(STANDARD.encode(gzip(&text(id, former, wanted))))
}

pub(super) fn text(id: &str, former: Option<&NodeFiles>, wanted: &NodeFiles) -> String {
    let former = former.map_or(&[][..], |former| &former.files);
    let line = |file: &File| {
        let is_same = former.iter().any(|it| it.path == file.path && it.content == file.content);
        let change = if is_same { "same" } else { "changed" };
        format!("{:o} {} {change} {}", file.mode, file.path, STANDARD.encode(&file.content))
    };
    let gone = former.iter().filter(|file| wanted.files.iter().all(|it| it.path != file.path));
    let lines: Vec<_> = wanted.files.iter().map(line).chain(gone.map(|it| format!("0 {} gone", it.path))).collect();
    let files = super::templates::shell(&lines.join("\n")).unwrap_or_default();
    let settings = &wanted.software_settings;
    format!("#!/bin/bash\n{settings}UPDATE={id}\nFILES={files}\n{}", script::update())
}
