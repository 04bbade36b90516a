//! The Kubernetes objects that drover ships: its CRDs and the manifests that are compiled into the binary.

use serde_json::Value;

use super::json::key_of;
use crate::{
    api::{
        builtin::{self, CRD, DEPLOYMENT, POLICY, POLICY_BINDING},
        crd,
        object::{Key, Kind, Object},
    },
    plan::certificates::CertificateRequest,
};

const MANIFESTS: [&str; 3] = [
    include_str!("../../manifests/rbac.yaml"),
    include_str!("../../manifests/protect.yaml"),
    include_str!("../../manifests/deployment.yaml"),
];

const SHIPPED_KINDS: [Kind; 10] = [
    CRD,
    builtin::SERVICE_ACCOUNT,
    builtin::CLUSTER_ROLE,
    builtin::CLUSTER_ROLE_BINDING,
    builtin::ROLE,
    builtin::ROLE_BINDING,
    POLICY,
    POLICY_BINDING,
    builtin::BUDGET,
    DEPLOYMENT,
];

/// One object of the install.
pub struct ShippedObject {
    pub kind: Kind,
    pub key: Key,
    pub shipped: Value,
}

/// Every part, in the order of installing.
pub fn parts() -> Result<Vec<ShippedObject>, String> {
    let mut objects = Vec::from(crd::definitions());
    for manifest in MANIFESTS {
        objects.extend(serde_saphyr::from_multiple::<Value>(manifest).map_err(|error| error.to_string())?);
    }
    let part = |shipped: Value| match SHIPPED_KINDS.into_iter().find(|kind| shipped["kind"] == kind.name) {
        Some(kind) => Ok(ShippedObject { kind, key: key_of(&shipped), shipped }),
        None => Err(format!("the manifests hold the unknown kind {}", shipped["kind"])),
    };
    objects.into_iter().map(part).collect()
}

/// What the install and the running controller ask of the API server.
pub fn kinds_in_use() -> impl Iterator<Item = Kind> {
    SHIPPED_KINDS.into_iter().chain([builtin::LEASE, CertificateRequest::KIND])
}

/// Whether drover works on a server that lacks this kind.
pub fn is_optional(kind: Kind) -> bool {
    [POLICY.name, POLICY_BINDING.name].contains(&kind.name)
}
