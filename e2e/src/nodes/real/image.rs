//! What a real node boots from.

use std::path::PathBuf;

use anyhow::Result;

use crate::sandbox::Sandbox;
use crate::tools;

#[derive(Clone)]
pub struct Image {
    /// The folder that `hack/node-image` made, which also has the mirror's files for this image.
    pub(super) folder: PathBuf,
    /// Folders with more files, the top one first.
    pub(super) layers: Vec<PathBuf>,
}

impl Image {
    /// One of those that `hack/node-image` builds.
    pub fn named(name: &str) -> Result<Self> {
        let recipe = tools::cached(&format!("node-images/{name}/recipe"), &format!("hack/node-image {name}"))?;
        Ok(Self { folder: recipe.with_file_name(""), layers: Vec::new() })
    }

    pub fn with_layer(&self, layer: PathBuf) -> Self {
        Self { folder: self.folder.clone(), layers: [layer].into_iter().chain(self.layers.clone()).collect() }
    }

    /// This image with what EKS's has besides: the kubelet, the runtime, and stand-ins for nodeadm and AWS's CLI.
    pub(super) fn with_software_of_eks(&self, sandbox: &Sandbox, kubelet: &str) -> Result<Self> {
        let layer = sandbox.path(&format!("eks-{kubelet}"));
        if !layer.exists() {
            let script = r#"cp -a "$1" "$0" && cd "$0" && mkdir -p opt/cni/bin
                tar -C usr -xzf "$2/containerd.tgz" && tar -C opt/cni/bin -xzf "$2/cni-plugins.tgz"
                install "$2/runc" "$3" usr/bin"#;
            let sources = [
                tools::checkout().join("e2e/node/eks"),
                self.folder.join("downloads"),
                tools::cached(&format!("kubelet/{kubelet}/kubelet"), "hack/tools")?,
            ];
            let status = sandbox.command("sh").args(["-ec", script]).arg(&layer).args(sources).status()?;
            anyhow::ensure!(status.success(), "cannot put EKS's image together");
        }
        Ok(self.with_layer(layer))
    }

    pub(super) fn is_for_virtual_machines(&self) -> bool {
        self.folder.join("vmlinuz").exists()
    }
}
