//! Which releases a node runs, and where it downloads them.

use std::ops::Range;

use super::{NodeDefaults, versions};
use crate::api::{
    problem::Problem,
    system::{
        OperatingSystem::{self, Amzn2, Amzn2023, Debian, Flatcar, Rhel, RockyLinux, Ubuntu},
        SystemSpec,
        runtime::Release,
    },
    version::KubeVersion,
};

/// Stands for `amd64` or `arm64` in a download's address.
pub const ARCH: &str = "ARCH";

#[derive(Clone, Copy, PartialEq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Source {
    Download,
    /// The system's package, unless it does not suit the kubelet.
    Package,
    /// What the image has, unless it has none that suits the kubelet.
    Image,
    /// For runc: wherever containerd comes from.
    Containerd,
}

pub struct Download {
    pub name: &'static str,
    pub version: String,
    /// Both addresses have the form HOST/PATH.
    pub file: String,
    pub checksums: String,
    /// Whether a node from the system's stock image cannot do without it.
    pub is_required: bool,
}

pub struct Software {
    pub downloads: Vec<Download>,
    pub containerd_source: Source,
    pub suitable_containerd: Range<Release>,
    pub runc_source: Source,
    /// The releases of containerd and runc, if a node is sure to download them.
    pub downloaded_runtime: [Option<Release>; 2],
}

impl Software {
    pub fn choose(
        system: OperatingSystem,
        spec: &SystemSpec,
        defaults: &NodeDefaults,
        kubelet: &KubeVersion,
    ) -> Result<Self, Problem> {
        let versions::Containerd { suitable, release } = versions::containerd(kubelet);
        if let Some(release) = spec.containerd_version.filter(|release| !suitable.contains(release)) {
            let fix = format!("choose one from {} and below {}", suitable.start, suitable.end);
            let message = format!("containerd {release} does not work with kubelet {kubelet}; {fix}");
            return Err(Problem::new("operatingSystemSpec.containerdVersion", message));
        }
        // The flag is for all pools, and some of them may have a kubelet that its release does not suit.
        let chosen_containerd = spec.containerd_version.or(defaults.containerd.filter(|it| suitable.contains(it)));
        let chosen_runc = spec.runc_version.or(defaults.runc);
        let containerd_source = match system {
            _ if chosen_containerd.is_some() => Source::Download,
            // Debian's packages lack fixes for container escapes, and Amazon Linux 2 gets no more. The others backport theirs.
            Debian | Amzn2 => Source::Download,
            Ubuntu | Amzn2023 => Source::Package,
            RockyLinux | Rhel | Flatcar | OperatingSystem::Bottlerocket => Source::Image,
        };
        let lacks_containerd = containerd_source == Source::Download || [RockyLinux, Rhel].contains(&system);
        let mut downloads = vec![
            kubelet_download(kubelet),
            cni_plugins(),
            containerd(chosen_containerd.unwrap_or(release), lacks_containerd),
            runc(chosen_runc.unwrap_or(versions::RUNC), lacks_containerd || chosen_runc.is_some()),
        ];
        downloads.extend((!versions::has_in_tree_provider(kubelet)).then(ecr_provider));
        let runc_source = if chosen_runc.is_some() { Source::Download } else { Source::Containerd };
        let is_downloaded = containerd_source == Source::Download;
        let downloaded_runtime = [
            is_downloaded.then(|| chosen_containerd.unwrap_or(release)),
            chosen_runc.or(is_downloaded.then_some(versions::RUNC)),
        ];
        Ok(Self { downloads, containerd_source, suitable_containerd: suitable, runc_source, downloaded_runtime })
    }
}

impl Download {
    /// A required file whose checksum file has the same name with this extension.
    fn new(name: &'static str, version: impl ToString, file: String, extension: &str) -> Self {
        Self { name, version: version.to_string(), checksums: format!("{file}.{extension}"), file, is_required: true }
    }
}

fn kubelet_download(version: &KubeVersion) -> Download {
    let checksum = if version.minor >= versions::SHA256_CHECKSUMS { "sha256" } else { "sha1" };
    Download::new("kubelet", version, format!("dl.k8s.io/release/v{version}/bin/linux/{ARCH}/kubelet"), checksum)
}

fn cni_plugins() -> Download {
    let version = versions::CNI_PLUGINS;
    let folder = format!("github.com/containernetworking/plugins/releases/download/v{version}");
    Download::new("cni", version, format!("{folder}/cni-plugins-linux-{ARCH}-v{version}.tgz"), "sha256")
}

fn containerd(version: Release, is_required: bool) -> Download {
    let folder = format!("github.com/containerd/containerd/releases/download/v{version}");
    let file = format!("{folder}/containerd-static-{version}-linux-{ARCH}.tar.gz");
    Download { is_required, ..Download::new("containerd", version, file, "sha256sum") }
}

fn runc(version: Release, is_required: bool) -> Download {
    let stem = format!("github.com/opencontainers/runc/releases/download/v{version}/runc");
    let (file, checksums) = (format!("{stem}.{ARCH}"), format!("{stem}.sha256sum"));
    Download { name: "runc", version: version.to_string(), file, checksums, is_required }
}

fn ecr_provider() -> Download {
    let (name, version) = ("ecr-credential-provider", versions::ECR_PROVIDER);
    let folder = format!("artifacts.k8s.io/binaries/cloud-provider-aws/v{version}/linux/{ARCH}");
    Download::new(name, version, format!("{folder}/{name}-linux-{ARCH}"), "sha256")
}
