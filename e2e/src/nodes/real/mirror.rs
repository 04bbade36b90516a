//! Everything that a node downloads: packages, release files and one container image.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use axum::Router;
use axum::body::Bytes;
use axum::extract::State;
use axum::http::{StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use parking_lot::Mutex;
use serde_json::json;
use wildmatch::WildMatch;

use crate::sandbox::{Sandbox, note, output};
use crate::tools;

pub(super) const PORT: u16 = 8080;

const ARCH: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";

pub(super) struct Mirror {
    sandbox: Arc<Sandbox>,
    image: PathBuf,
    /// The manifest, configuration and layer of the container image, each with its digest.
    blobs: Vec<(String, Bytes)>,
    /// Paths that contain one of these get other bytes than their checksum promises.
    pub corrupted: Mutex<Vec<String>>,
}

impl Mirror {
    pub async fn new(sandbox: Arc<Sandbox>, image: PathBuf) -> Result<Self> {
        let mut mirror = Self { sandbox, image, blobs: vec![], corrupted: Mutex::default() };
        let layer = mirror.add_blob("application/vnd.oci.image.layer.v1.tar", mirror.image.join("layer.tar")).await?;
        let config = json!({
            "architecture": ARCH,
            "os": "linux",
            "config": {"Env": ["PATH=/bin"], "Cmd": ["sleep", "2000000000"]},
            "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
        });
        let config = mirror.sandbox.write("image-config.json", config.to_string())?;
        let config = mirror.add_blob("application/vnd.oci.image.config.v1+json", config).await?;
        let manifest = json!({"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": [layer]});
        mirror.add_blob(MANIFEST, mirror.sandbox.write("image-manifest.json", manifest.to_string())?).await?;
        // The kubelet wants the program to exist, and runs it only for images in ECR.
        mirror.sandbox.write("ecr-credential-provider", "#!/bin/sh\nexit 1\n")?;
        Ok(mirror)
    }

    async fn add_blob(&mut self, media_type: &str, file: PathBuf) -> Result<serde_json::Value> {
        let (digest, content) = (format!("sha256:{}", self.sha256(&file).await?), std::fs::read(file)?);
        let descriptor = json!({"mediaType": media_type, "digest": digest, "size": content.len()});
        self.blobs.push((digest, content.into()));
        Ok(descriptor)
    }

    /// A debug build would take seconds to hash a kubelet.
    async fn sha256(&self, file: &std::path::Path) -> Result<String> {
        let mut command = self.sandbox.command("sha256sum");
        command.arg(file);
        Ok(output(command, "").await?.chars().take(64).collect())
    }

    pub fn router(self: Arc<Self>) -> Router {
        Router::new().fallback(serve).with_state(self)
    }

    /// Every name and tag is the same image.
    fn registry(&self, path: &str) -> Option<Response> {
        let (repository, reference) = path.rsplit_once('/')?;
        if repository.ends_with("/manifests") {
            let (digest, manifest) = self.blobs.last()?.clone();
            return Some(
                ([(header::CONTENT_TYPE, MANIFEST)], [("docker-content-digest", digest)], manifest).into_response(),
            );
        }
        self.blobs.iter().find(|(digest, _)| digest == reference).map(|(_, blob)| blob.clone().into_response())
    }

    fn locate(&self, path: &str) -> Option<PathBuf> {
        let is = |pattern: &str| WildMatch::new(&pattern.replace("ARCH", ARCH)).matches(path);
        if is("/apt/*") {
            let name = percent_encoding::percent_decode_str(path).decode_utf8().ok()?;
            Some(self.image.join("apt").join(name.rsplit('/').next()?))
        } else if is("/dl.k8s.io/release/v*/bin/linux/ARCH/kubelet") {
            tools::cached(&format!("kubelet/{}/kubelet", path.split('/').nth(3)?.strip_prefix('v')?), "hack/tools").ok()
        } else if is("/github.com/containernetworking/plugins/releases/download/v*/cni-plugins-linux-ARCH-v*.tgz") {
            Some(self.image.join("cni-plugins.tgz"))
        } else if is("/artifacts.k8s.io/binaries/cloud-provider-aws/v*/linux/ARCH/ecr-credential-provider-linux-ARCH") {
            Some(self.sandbox.path("ecr-credential-provider"))
        } else {
            None
        }
    }

    async fn download(&self, path: &str) -> Option<Response> {
        if let Some(summed) = path.strip_suffix(".sha256") {
            let digest = self.sha256(&self.locate(summed)?).await.ok()?;
            // The CNI project follows the digest with the file's name; Kubernetes does not.
            let name = summed.rsplit('/').next().filter(|name| name.starts_with("cni-plugins"));
            return Some(name.map_or(digest.clone(), |name| format!("{digest}  {name}\n")).into_response());
        }
        if self.corrupted.lock().iter().any(|part| path.contains(part)) {
            return Some("not what was published".into_response());
        }
        tokio::fs::read(self.locate(path)?).await.ok().map(IntoResponse::into_response)
    }
}

async fn serve(State(mirror): State<Arc<Mirror>>, uri: Uri) -> Response {
    let path = uri.path();
    let found = if path.starts_with("/v2/") { mirror.registry(path) } else { mirror.download(path).await };
    let response = found.unwrap_or_else(|| StatusCode::NOT_FOUND.into_response());
    note(&mirror.sandbox.logs().join("mirror.log"), &format!("{} {uri}", response.status()));
    response
}
