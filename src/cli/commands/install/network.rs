//! Which network drover's pods are on.

use serde_json::{Value, json};

const POD_NETWORK_PATCH: &str = include_str!("../../../../manifests/pod-network/patch.yaml");

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Network {
    /// For the instance profile. To reach it from the pod network would take a hop limit that lets every pod do so.
    Host { control_plane_nodes: usize },
    #[default]
    Pod,
}

impl Network {
    /// The network of `manifests/deployment.yaml`, which cannot count on a second node.
    pub const SHIPPED: Self = Self::Host { control_plane_nodes: 1 };

    pub fn of(deployment: &Value) -> Self {
        if deployment["spec"]["template"]["spec"]["hostNetwork"] == true { Self::SHIPPED } else { Self::Pod }
    }

    /// The shipped Deployment on this network.
    pub fn adapt(self, shipped: &Value) -> anyhow::Result<Value> {
        let mut deployment = shipped.clone();
        match self {
            // A node has room for one replica, because each takes the same ports.
            Self::Host { control_plane_nodes } => {
                deployment["spec"]["replicas"] = control_plane_nodes.clamp(1, 2).into()
            }
            Self::Pod => {
                json_patch::patch(&mut deployment, &serde_saphyr::from_str::<json_patch::Patch>(POD_NETWORK_PATCH)?)?
            }
        }
        Ok(deployment)
    }
}

/// What the API server writes into a Deployment that has no strategy.
pub fn default_strategy() -> Value {
    json!({"type": "RollingUpdate", "rollingUpdate": {"maxSurge": "25%", "maxUnavailable": "25%"}})
}
