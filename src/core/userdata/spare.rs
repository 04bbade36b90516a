//! The userdata of a spare. It sets the instance up as a launch would, without a token, and then powers it off.

use super::{
    Boot, MAX_BYTES,
    document::{self, Document},
    eks::nodeadm,
    files::{self, File, Withholding},
    kubelet, script, too_large,
};
use crate::api::{joining::Family, names::annotation, problem::Problem};

pub fn render(boot: &Boot, images: &[String]) -> Result<Document, Problem> {
    let is_on_eks = boot.family()? == Family::Nodeadm;
    let mut files = match is_on_eks {
        true => nodeadm::node_files(boot, &boot.environment())?,
        false => files::all(boot, Withholding::Passwords)?,
    };
    if let Some(file) = files.iter().find(|file| file.is_withheld) {
        let why = format!("{} has a password or comes from a Secret, and a spare holds no secret", file.path);
        return Err(Problem::new(
            "operatingSystemSpec",
            format!("{why}; remove that, or {}", annotation::WARM_REPLICAS),
        ));
    }
    files.retain(|file| ![kubelet::BOOTSTRAP_KUBECONFIG_PATH, files::SCRIPT_PATH].contains(&file.path.as_str()));
    let paths: String = files.iter().map(|file| format!("{}\n", file.path)).collect();
    files.push(File::new("/etc/drover/files", paths));
    let list: String = images.iter().map(|image| in_full(image) + "\n").collect();
    files.push(File::new("/etc/drover/images", list).origin("prePullImages"));
    files.push(File::new(files::SCRIPT_PATH, script::for_spare(boot, is_on_eks)).executable());
    let document = if is_on_eks { nodeadm::document(boot, &files)? } else { document::cloud_config(boot, &files)? };
    match document.bytes.len() {
        size if size > MAX_BYTES => Err(too_large(boot, &files, size)),
        _ => Ok(document),
    }
}

/// The name under which the kubelet looks for an image. Unlike the kubelet, `ctr` adds no registry and no tag.
fn in_full(image: &str) -> String {
    let (registry, path) = match image.split_once('/') {
        Some((host, path)) if host.contains(['.', ':']) || host == "localhost" => (host, path),
        _ => ("docker.io", image),
    };
    let library = if registry == "docker.io" && !path.contains('/') { "library/" } else { "" };
    format!("{registry}/{library}{path}{}", if path.contains(':') { "" } else { ":latest" })
}

#[test]
fn an_image_is_named_as_the_kubelet_names_it() {
    for (short, full) in [
        ("nginx", "docker.io/library/nginx:latest"),
        ("docker.io/nginx:1", "docker.io/library/nginx:1"),
        ("team/app@sha256:ab", "docker.io/team/app@sha256:ab"),
        ("registry:5000/app", "registry:5000/app:latest"),
    ] {
        assert_eq!(in_full(short), full);
    }
}
