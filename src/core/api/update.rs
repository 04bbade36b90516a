//! A node's software and its update in place, as its Machine stores them. Doc comments become the CRD's descriptions.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::time::Time;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Update {
    /// It names the update's Secret and pods, and the node runs no update twice.
    pub id: String,
    /// The MachineSet whose template the node gets. The Machine moves there once the node has it.
    pub machine_set: String,
    /// Whether the node is drained first.
    pub drains: bool,
    /// Why the node went back to what it had.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeSoftware {
    /// The version of containerd that the Node reports.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub containerd: String,
    /// The version of runc that the node reported at its latest boot or update. Nodes of 0.2.0 and earlier report none.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub runc: String,
    /// When the node was last updated in place.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub update_time: Option<Time>,
}

impl NodeSoftware {
    pub(super) fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}
