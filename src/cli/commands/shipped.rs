//! The Kubernetes objects that drover ships: its CRDs and the manifests that are compiled into the binary.

use serde_json::Value;

use super::json::key_of;
use crate::{
    api::{
        builtin::{self, CRD, DEPLOYMENT, POLICY, POLICY_BINDING},
        crd,
        joining::Joining,
        object::{Key, Kind, Object},
    },
    plan::certificates::CertificateRequest,
};

const MANIFESTS: [&str; 6] = [
    include_str!("../../../manifests/rbac.yaml"),
    include_str!("../../../manifests/authors.yaml"),
    include_str!("../../../manifests/protect.yaml"),
    include_str!("../../../manifests/warnings.yaml"),
    include_str!("../../../manifests/budget.yaml"),
    include_str!("../../../manifests/deployment.yaml"),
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

/// The admission policy that refuses to delete a protected pool, and its binding.
pub const PROTECTION_POLICY: &str = "drover-protect";
/// The ClusterRole that an admin grants to those who may decide what a pool launches.
pub const AUTHOR_ROLE: &str = "drover:author";

/// The ClusterRole for the namespaces that have pools, and its bindings.
pub const POOLS_ROLE: &str = "drover:pools";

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

/// The parts for a drover that watches only these namespaces. If there are none, it watches all.
pub fn parts_for(namespaces: &[String], joining: &Joining) -> Result<Vec<ShippedObject>, String> {
    let limit = |part: ShippedObject| {
        if namespaces.is_empty() || !part.binds_pools_role() {
            return vec![part];
        }
        let in_namespace = |namespace: &String| {
            let mut shipped = part.shipped.clone();
            shipped["kind"] = builtin::ROLE_BINDING.name.into();
            shipped["metadata"]["namespace"] = namespace.as_str().into();
            ShippedObject { kind: builtin::ROLE_BINDING, key: key_of(&shipped), shipped }
        };
        namespaces.iter().map(in_namespace).collect()
    };
    if joining.has_control_plane_nodes() {
        return Ok(parts()?
            .into_iter()
            .filter(|part| part.kind.name != builtin::BUDGET.name)
            .flat_map(limit)
            .collect());
    }
    let on_any_node = |mut part: ShippedObject| {
        if let Some(Value::Object(affinity)) = part.shipped.pointer_mut("/spec/template/spec/affinity") {
            affinity.remove("nodeAffinity");
        }
        part
    };
    Ok(parts()?.into_iter().map(on_any_node).flat_map(limit).collect())
}

impl ShippedObject {
    pub fn binds_pools_role(&self) -> bool {
        self.shipped["roleRef"]["name"] == POOLS_ROLE
    }
}

/// The objects as one YAML stream.
pub fn as_yaml(objects: impl IntoIterator<Item = Value>) -> anyhow::Result<String> {
    objects.into_iter().map(|object| Ok(format!("---\n{}", serde_saphyr::to_string(&object)?))).collect()
}

/// What the install and the running controller ask of the API server.
pub fn kinds_in_use() -> impl Iterator<Item = Kind> {
    SHIPPED_KINDS.into_iter().chain([builtin::LEASE, CertificateRequest::KIND])
}

/// Whether drover works on a server that lacks this kind.
pub fn is_optional(kind: Kind) -> bool {
    [POLICY.name, POLICY_BINDING.name].contains(&kind.name)
}
