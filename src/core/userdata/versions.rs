//! The version table: all that differs between kubelets. Numbers are Kubernetes minor versions.

use std::ops::Range;

use crate::api::{system::runtime::Release, version::KubeVersion};

pub const OLDEST: u32 = 12;
/// A newer kubelet is set up like this one.
pub const NEWEST: u32 = 38;

/// Releases have a `.sha256` file. Older ones are sure to have only `.sha1`.
pub(super) const SHA256_CHECKSUMS: u32 = 17;
/// The AWS SDK inside the kubelet can get an IMDSv2 token.
const IMDSV2: u32 = 18;
/// The kubelet can start on a host with cgroup v2.
pub(super) const CGROUP_V2: u32 = 19;
/// `volumePluginDir` is in the config file.
pub(super) const VOLUME_PLUGIN_DIR_IN_CONFIG: u32 = 19;
/// `shutdownGracePeriod` works without a feature gate.
pub(super) const GRACEFUL_SHUTDOWN: u32 = 21;
/// `--node-ip` takes two addresses.
pub(super) const DUAL_NODE_IPS: u32 = 21;
/// `registerWithTaints` is in the config file.
pub(super) const TAINTS_IN_CONFIG: u32 = 23;
/// Docker is no longer the default, so `--container-runtime=remote` is not needed.
pub(super) const NO_DOCKERSHIM: u32 = 24;
/// `containerRuntimeEndpoint` is in the config file.
pub(super) const RUNTIME_ENDPOINT_IN_CONFIG: u32 = 27;
/// `--cloud-provider=aws` is gone, and with it the built-in login to ECR.
pub(super) const NO_IN_TREE_AWS: u32 = 27;
/// `--node-ip` takes two addresses with an external cloud provider too.
pub(super) const DUAL_NODE_IPS_WITH_EXTERNAL: u32 = 29;
/// `imageMaximumGCAge` works without a feature gate.
pub(super) const IMAGE_MAXIMUM_GC_AGE: u32 = 30;
/// The kubelet learns of the pause image from containerd alone.
pub(super) const PAUSE_IMAGE_FROM_RUNTIME: u32 = 30;
/// On cgroup v1 the kubelet starts only with `failCgroupV1: false`.
pub(super) const CGROUP_V1_DEPRECATED: u32 = 35;

pub(super) const CNI_PLUGINS: &str = "1.9.1";
pub(super) const ECR_PROVIDER: &str = "1.37.1";
pub(super) const RUNC: Release = Release(1, 4, 4);

/// Which containerd a kubelet gets.
pub(super) struct Containerd {
    /// The releases that work with the kubelet.
    pub suitable: Range<Release>,
    /// The one that is downloaded by default.
    pub release: Release,
}

pub(super) fn containerd(kubelet: &KubeVersion) -> Containerd {
    let suitable = match kubelet.minor {
        // These speak only CRI v1alpha2, which containerd 2 dropped.
        ..=22 => Release(1, 6, 0)..Release(2, 0, 0),
        23..=35 => Release(1, 6, 15)..Release(3, 0, 0),
        36.. => Release(2, 2, 0)..Release(3, 0, 0),
    };
    let release = match kubelet.minor {
        ..=29 => Release(1, 7, 36),
        30.. => Release(2, 3, 7),
    };
    Containerd { suitable, release }
}

pub fn check(kubelet: &KubeVersion) -> Result<(), String> {
    match kubelet.minor {
        ..OLDEST => Err(format!("kubelet {kubelet} is too old; choose 1.{OLDEST} or later")),
        OLDEST.. => Ok(()),
    }
}

/// Whether an instance with this kubelet can be made to require IMDSv2.
pub fn supports_imdsv2(kubelet: &KubeVersion) -> bool {
    kubelet.minor >= IMDSV2
}

pub fn has_in_tree_provider(kubelet: &KubeVersion) -> bool {
    kubelet.minor < NO_IN_TREE_AWS
}
