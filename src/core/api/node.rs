//! The parts of a Node that drover reads. A heartbeat changes none of them, so it triggers no reconcile.

use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Value, json};

use super::{
    host::Taint,
    machine::{instance_id_in, zone_in},
    names::{label, taint},
    object::{Kind, Meta, Object, Wire},
    policy::{RepairCondition, protected_until},
    status::{Condition, Conditions, condition},
    time::Time,
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Node {
    pub meta: Meta,
    pub provider_id: String,
    pub unschedulable: bool,
    pub taints: Vec<Taint>,
    pub readiness: Readiness,
    /// When `readiness` last changed.
    pub since: Time,
    pub kubelet: String,
    pub has_attached_volumes: bool,
    /// The conditions other than `Ready` that are `True` or `False`.
    pub conditions: Box<[NodeCondition]>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct NodeCondition {
    pub kind: Box<str>,
    pub holds: bool,
    pub since: Time,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Readiness {
    Ready,
    /// Holds the message of the Ready condition.
    NotReady(String),
    /// The kubelet has stopped reporting.
    #[default]
    Unreachable,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct NodeSpecFields {
    #[serde(rename = "providerID")]
    provider_id: String,
    unschedulable: bool,
    taints: Vec<Taint>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeStatusFields {
    conditions: Conditions,
    node_info: NodeInfo,
    volumes_attached: Vec<IgnoredAny>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NodeInfo {
    kubelet_version: String,
}

impl Object for Node {
    const KIND: Kind = Kind { api_version: "v1", name: "Node", plural: "nodes" };
    type Spec = NodeSpecFields;
    type Status = NodeStatusFields;

    fn decode(mut wire: Wire<NodeSpecFields, NodeStatusFields>) -> Self {
        let meta = wire.take_meta();
        let ready = wire.status.conditions.get(condition::READY);
        let is_decided = |it: &&Condition| it.kind != condition::READY && (it.holds() || it.status == "False");
        let others = wire.status.conditions.0.iter().filter(is_decided).map(|it| NodeCondition {
            kind: it.kind.as_str().into(),
            holds: it.holds(),
            since: it.last_transition_time.unwrap_or(meta.created),
        });
        Self {
            conditions: others.collect(),
            readiness: match ready {
                Some(ready) if ready.holds() => Readiness::Ready,
                Some(ready) if ready.status == "False" => Readiness::NotReady(ready.message.clone()),
                _ => Readiness::Unreachable,
            },
            since: ready.and_then(|ready| ready.last_transition_time).unwrap_or(meta.created),
            provider_id: wire.spec.provider_id,
            unschedulable: wire.spec.unschedulable,
            taints: wire.spec.taints,
            kubelet: wire.status.node_info.kubelet_version,
            has_attached_volumes: !wire.status.volumes_attached.is_empty(),
            meta,
        }
    }

    fn meta(&self) -> &Meta {
        &self.meta
    }

    fn body(&self) -> Value {
        json!({ "spec": { "unschedulable": self.unschedulable, "taints": self.taints } })
    }
}

impl Node {
    pub fn instance_id(&self) -> Option<&str> {
        instance_id_in(&self.provider_id)
    }

    pub fn zone(&self) -> Option<&str> {
        zone_in(&self.provider_id)
    }

    pub fn is_ready(&self) -> bool {
        self.readiness == Readiness::Ready
    }

    /// Of the conditions that are as one of `faults` describes, the one that has been so for longest.
    pub fn fault(&self, faults: &[RepairCondition]) -> Option<&NodeCondition> {
        let is_fault =
            |it: &&NodeCondition| faults.iter().any(|fault| *fault.kind == *it.kind && fault.holds == it.holds);
        self.conditions.iter().filter(is_fault).min_by_key(|it| it.since)
    }

    /// Whether the Node itself is annotated do-not-disrupt at this time.
    pub fn is_protected(&self, now: Time) -> bool {
        protected_until(&self.meta, self.meta.created).is_some_and(|end| now < end)
    }

    /// Whether it still waits for the cloud controller.
    pub fn is_uninitialized(&self) -> bool {
        self.taints.iter().any(|existing| existing.key == taint::UNINITIALIZED)
    }

    pub fn is_control_plane(&self) -> bool {
        label::CONTROL_PLANE.iter().any(|key| self.meta.labels.contains_key(*key))
    }
}
