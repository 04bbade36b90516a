//! What a real node boots from.

use std::path::PathBuf;

use anyhow::Result;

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

    pub(super) fn is_for_virtual_machines(&self) -> bool {
        self.folder.join("vmlinuz").exists()
    }
}
