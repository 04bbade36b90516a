//! PersistentVolumes whose data is on one node.

use k8s_openapi::api::core::v1::{NodeSelectorRequirement, NodeSelectorTerm, PersistentVolumeSpec};

use crate::api::{machine::Machine, node::Node, object::Key};

const HOSTNAME: &str = "kubernetes.io/hostname";

/// A bound PersistentVolume that has a node affinity.
#[derive(Clone, Debug)]
pub struct BoundVolume {
    pub claim: Key,
    /// Whether it is a `local` or `hostPath` volume. Of a CSI volume, only the affinity tells where the data is.
    is_on_host: bool,
    /// The affinity's alternatives, each with its `In` requirements.
    terms: Vec<Vec<NodeSelectorRequirement>>,
}

impl BoundVolume {
    pub fn of(spec: PersistentVolumeSpec) -> Option<Self> {
        let requirements = |term: NodeSelectorTerm| {
            let all = term.match_expressions.into_iter().chain(term.match_fields).flatten();
            all.filter(|it| it.operator == "In").collect()
        };
        let claim = spec.claim_ref?;
        Some(Self {
            claim: Key::new(claim.namespace?, claim.name?),
            is_on_host: spec.local.is_some() || spec.host_path.is_some(),
            terms: spec.node_affinity?.required?.node_selector_terms.into_iter().map(requirements).collect(),
        })
    }

    /// Whether the data would go with the Machine's instance. `node` is `None` if the Node has been deleted.
    pub fn is_local_to(&self, machine: &Machine, node: Option<&Node>) -> bool {
        let label = |key: &str| Some(node?.meta.labels.get(key)?.as_str());
        // Each CSI driver has its own label for the node, so a requirement is known by its values.
        let name = machine.node_name();
        let names = [name, name.and_then(|name| name.split('.').next()), label(HOSTNAME), machine.instance_id()];
        let names_only_it = |it: &NodeSelectorRequirement| {
            it.values.as_ref().is_some_and(|values| values.iter().all(|value| names.contains(&Some(value.as_str()))))
        };
        let selects_it = |it: &NodeSelectorRequirement| {
            let is_its =
                |value: &String| label(&it.key) == Some(value.as_str()) || names.contains(&Some(value.as_str()));
            it.values.iter().flatten().any(is_its)
        };
        let is_pinned = !self.terms.is_empty() && self.terms.iter().all(|term| term.iter().any(names_only_it));
        is_pinned || self.is_on_host && self.terms.iter().any(|term| !term.is_empty() && term.iter().all(selects_it))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::api::fixtures::decode;

    #[test]
    fn a_volume_is_local_if_no_other_node_has_its_data() {
        let machine: Machine = decode(&json!({"status": {"nodeRef": {"name": "ip-1.ec2.internal"}}}));
        let node: Node = decode(&json!({"metadata": {"labels": {"zone": "a", "disk": "fast"}}}));
        let (csi, local) = (json!({"csi": {"driver": "d", "volumeHandle": "h"}}), json!({"local": {"path": "/d"}}));
        let is_local = |source: &Value, key: &str, values: &[&str]| {
            let terms = json!([{"matchExpressions": [{"key": key, "operator": "In", "values": values}]}]);
            let mut spec = source.clone();
            spec["nodeAffinity"] = json!({"required": {"nodeSelectorTerms": terms}});
            spec["claimRef"] = json!({"namespace": "shop", "name": "data"});
            let volume = BoundVolume::of(serde_json::from_value(spec).unwrap()).unwrap();
            [Some(&node), None].map(|node| volume.is_local_to(&machine, node))
        };
        assert_eq!(is_local(&local, HOSTNAME, &["ip-1"]), [true, true]);
        assert_eq!(is_local(&local, HOSTNAME, &["ip-2"]), [false, false]);
        assert_eq!(is_local(&local, "disk", &["fast"]), [true, false]);
        assert_eq!(is_local(&csi, "example.com/node", &["ip-1.ec2.internal"]), [true, true]);
        assert_eq!(is_local(&csi, "example.com/node", &["ip-1", "ip-2"]), [false, false], "it has a replica");
        assert_eq!(is_local(&csi, "zone", &["a"]), [false, false]);
    }
}
