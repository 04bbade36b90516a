//! What a pod needs of a Node, whatever else runs there.

use k8s_openapi::api::core::v1::{NodeSelectorRequirement, NodeSelectorTerm, Toleration};

use crate::api::{
    host::Taint,
    node::{Node, Resources},
    object::StringMap,
};

/// Kubernetes puts these on a Node for its state, and takes them off again.
const STATE_TAINT_PREFIX: &str = "node.kubernetes.io/";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Needs {
    pub selector: StringMap,
    /// The alternatives of its required node affinity.
    pub affinity: Option<Vec<NodeSelectorTerm>>,
    pub tolerations: Vec<Toleration>,
    pub requests: Resources,
}

impl Needs {
    pub fn tolerates(&self, taint: &Taint) -> bool {
        self.tolerations.iter().any(|it| {
            let [key, value, effect] = [&it.key, &it.value, &it.effect].map(|it| it.as_deref().unwrap_or_default());
            let takes_any_value = it.operator.as_deref() == Some("Exists");
            (key.is_empty() || key == taint.key)
                && (takes_any_value || value == taint.value)
                && (effect.is_empty() || effect == taint.effect)
        })
    }

    /// The rule by which the pod is not meant for the Node, if there is one.
    pub fn excludes(&self, node: &Node) -> Option<String> {
        if let Some((key, value)) = self.selector.iter().find(|(key, value)| node.meta.labels.get(*key) != Some(value))
        {
            return Some(format!("its nodeSelector needs the label {key}={value}"));
        }
        if self.affinity.as_ref().is_some_and(|terms| !selects(terms, node)) {
            return Some("its required node affinity does not match".to_owned());
        }
        let refuses = |it: &&Taint| it.effect != "PreferNoSchedule" && !it.key.starts_with(STATE_TAINT_PREFIX);
        let taint = node.taints.iter().filter(refuses).find(|taint| !self.tolerates(taint))?;
        Some(format!("it does not tolerate the taint {taint}"))
    }

    /// The same, or a request that is more than the Node has. A Node that lists no resources is taken to have enough.
    pub fn obstacle(&self, node: &Node) -> Option<String> {
        let is_too_much =
            |(name, amount): &(&str, i64)| !node.allocatable.is_empty() && *amount > node.allocatable.get(name);
        let request = || self.requests.iter().find(is_too_much).map(|(name, _)| name);
        self.excludes(node).or_else(|| Some(format!("it requests more {} than a node has", request()?)))
    }
}

/// Whether one of the terms matches the Node. An empty term matches none.
pub fn selects(terms: &[NodeSelectorTerm], node: &Node) -> bool {
    terms.iter().any(|term| {
        let labels =
            term.match_expressions.iter().flatten().map(|it| (it, node.meta.labels.get(&it.key).map(String::as_str)));
        let mut requirements =
            labels.chain(term.match_fields.iter().flatten().map(|it| (it, Some(node.meta.name())))).peekable();
        requirements.peek().is_some() && requirements.all(|(requirement, value)| is_met(requirement, value))
    })
}

fn is_met(requirement: &NodeSelectorRequirement, value: Option<&str>) -> bool {
    let values = requirement.values.as_deref().unwrap_or_default();
    let is_listed = value.is_some_and(|value| values.iter().any(|it| it == value));
    let numbers = || value?.parse::<i64>().ok().zip(values.first()?.parse::<i64>().ok());
    match requirement.operator.as_str() {
        "In" => is_listed,
        "NotIn" => !is_listed,
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => numbers().is_some_and(|(has, bound)| has > bound),
        "Lt" => numbers().is_some_and(|(has, bound)| has < bound),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::api::fixtures::decode;

    fn node() -> Node {
        decode(&json!({
            "metadata": {"name": "ip-1", "labels": {"disk": "fast", "cores": "8"}},
            "spec": {"taints": [{"key": "team", "value": "a", "effect": "NoSchedule"}]},
            "status": {"allocatable": {"cpu": "1930m", "memory": "3Gi"}},
        }))
    }

    #[test]
    fn each_operator_of_an_affinity_is_applied() {
        for (key, operator, values, matches) in [
            ("disk", "In", vec!["slow", "fast"], true),
            ("gpu", "In", vec!["yes"], false),
            ("disk", "NotIn", vec!["fast"], false),
            ("gpu", "NotIn", vec!["yes"], true),
            ("disk", "Exists", vec![], true),
            ("disk", "DoesNotExist", vec![], false),
            ("cores", "Gt", vec!["7"], true),
            ("cores", "Lt", vec!["8"], false),
        ] {
            let term = json!({"matchExpressions": [{"key": key, "operator": operator, "values": values}]});
            assert_eq!(selects(&[from_value(term).unwrap()], &node()), matches, "{key} {operator}");
        }
        assert!(!selects(&[NodeSelectorTerm::default()], &node()));
    }

    #[test]
    fn a_taint_or_a_request_that_keeps_a_pod_off_is_named() {
        let obstacle = |toleration: Value, requests: Value| {
            let (tolerations, requests) = (vec![from_value(toleration).unwrap()], from_value(requests).unwrap());
            Needs { tolerations, requests, ..Needs::default() }.obstacle(&node()).unwrap_or_default()
        };
        let any = || json!({"operator": "Exists"});
        assert!(obstacle(json!({"key": "team", "value": "b"}), json!({})).ends_with("team=a:NoSchedule"));
        assert!(obstacle(json!({"operator": "Exists", "effect": "NoExecute"}), json!({})).contains("taint"));
        assert_eq!(obstacle(json!({"key": "team", "value": "a"}), json!({"cpu": "1.9", "memory": "3e9"})), "");
        assert!(obstacle(any(), json!({"cpu": "2"})).contains("more cpu"));
        assert!(obstacle(any(), json!({"nvidia.com/gpu": "1"})).contains("more nvidia.com/gpu"));
    }
}
