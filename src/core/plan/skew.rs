//! Whether a kubelet version and a system suit this drover and this cluster, and warnings about a valid spec.

use crate::{
    api::{
        joining::Joining, names::annotation, node_spec::NodeSpec, reason::Reason, status::Cause, version::KubeVersion,
    },
    userdata,
};

/// Why no node may be launched from a spec, if none may.
pub fn blocked_by(spec: &NodeSpec, allow_newer: bool, server: &KubeVersion, joining: &Joining) -> Option<Cause> {
    if let Err(problems) = joining.check(&spec.provider) {
        return Some(Cause::new(Reason::InvalidSpec, problems));
    }
    let kubelet = spec.kubelet.as_ref()?;
    if let Err(why) = userdata::versions::check(kubelet) {
        return Some(Cause::new(Reason::InvalidSpec, format!("versions.kubelet: {why}")));
    }
    (kubelet.minor > server.minor && !allow_newer).then(|| {
        let fix = format!(
            "upgrade the control plane first, or set the annotation {}: \"true\"",
            annotation::ALLOW_NEWER_KUBELET
        );
        Cause::new(
            Reason::KubeletTooNew,
            format!("kubelet {kubelet} is newer than the API server (1.{}); {fix}", server.minor),
        )
    })
}

/// Warnings about a spec that launches but may not be what the admin wants. The most severe comes first.
pub fn warnings(spec: &NodeSpec, server: &KubeVersion) -> Vec<Cause> {
    let mut warnings = Vec::new();
    if let Some(kubelet) = &spec.kubelet {
        let allowed_lag = if kubelet.minor < 25 { 2 } else { 3 };
        if kubelet.minor + allowed_lag < server.minor {
            let message = format!(
                "kubelet {kubelet} is too old for the API server (1.{}) and may never join; use 1.{} or later",
                server.minor,
                server.minor - if server.minor < 28 { 2 } else { 3 }
            );
            warnings.push(Cause::new(Reason::KubeletTooOld, message));
        }
        let of_system = spec.provider.system.map(|system| userdata::warnings(system, kubelet)).unwrap_or_default();
        warnings.extend(of_system.into_iter().map(|message| Cause::new(Reason::NodeMayNotJoin, message)));
    }
    if !spec.provider.instance.has_profile {
        let message = "no instanceProfile is set, so the nodes have no AWS permissions: they cannot pull from ECR, \
                       and a kubelet with the in-tree cloud provider cannot start";
        warnings.push(Cause::new(Reason::NoInstanceProfile, message));
    }
    warnings
}
