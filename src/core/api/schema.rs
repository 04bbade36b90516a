//! The specs of the three kinds as they are stored. Doc comments here become the CRDs' descriptions.
//!
//! Every field that upstream's Go types can write is here, so that nothing it stored is pruned.

use k8s_openapi::apimachinery::pkg::{apis::meta::v1::LabelSelector, util::intstr::IntOrString};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{host::Taint, limits, object::StringMap, provider_fields};

pub fn free_form(_: &mut SchemaGenerator) -> Schema {
    json_schema!({ "type": "object", "nullable": true, "x-kubernetes-preserve-unknown-fields": true })
}

fn count_or_percentage(_: &mut SchemaGenerator) -> Schema {
    json_schema!({
        "x-kubernetes-int-or-string": true,
        "maxLength": 8,
        "x-kubernetes-validations": [{
            "rule": "type(self) == int ? self >= 0 : self.matches('^[0-9]+%$')",
            "message": "must be a number that is not negative, or a percentage such as \"25%\"",
        }],
    })
}

/// The desired state of the pool.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("required" = ["selector", "template"]))]
pub struct DeploymentSpec {
    /// How many Machines to run. If absent, the pool keeps its size; a new pool starts at the autoscaler's
    /// minimum, else at 1.
    #[schemars(range(min = 0, max = limits::REPLICAS))]
    pub replicas: Option<i32>,
    /// Labels that select this pool's Machines. They must match the template's labels.
    pub selector: LabelSelector,
    /// What each Machine is made from. Changing it replaces the nodes by a rolling update.
    #[schemars(with = "Template")]
    pub template: Value,
    /// How nodes are replaced.
    pub strategy: Option<Strategy>,
    /// How long a Node must be Ready before it counts as available. Default 0.
    #[schemars(range(min = 0))]
    pub min_ready_seconds: Option<i32>,
    /// How many empty old MachineSets to keep for rollbacks, besides the last whose template served. Default 1.
    #[schemars(range(min = 0))]
    pub revision_history_limit: Option<i32>,
    /// Stops a rollout where it is. Scaling still works.
    pub paused: Option<bool>,
    /// How long a rollout may make no progress before it reports ProgressDeadlineExceeded. Default 600.
    #[schemars(range(min = 0))]
    pub progress_deadline_seconds: Option<i32>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Strategy {
    /// RollingUpdate, the only strategy.
    #[serde(rename = "type")]
    #[schemars(extend("enum" = ["RollingUpdate", ""]))]
    pub kind: String,
    /// The bounds of a rolling update.
    pub rolling_update: Option<RollingUpdate>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "!(has(self.maxSurge) && string(self.maxSurge) in ['0', '0%'] && \
             (!has(self.maxUnavailable) || string(self.maxUnavailable) in ['0', '0%']))",
    "message": "maxSurge and maxUnavailable are both 0, so no node could be replaced; raise one of them",
}, {
    "rule": "!has(self.maxUnavailable) || type(self.maxUnavailable) == int || \
             self.maxUnavailable.matches('^0*([0-9]{1,2}|100)%$')",
    "message": "maxUnavailable must be a number, or a percentage of at most 100%",
}]))]
pub struct RollingUpdate {
    /// How many instances may run in addition to replicas, counting draining ones: a number, or a percentage rounded
    /// up. Default 1.
    #[schemars(schema_with = "count_or_percentage")]
    pub max_surge: Option<IntOrString>,
    /// How far the available nodes may fall below replicas: a number, or a percentage rounded down. Default 0.
    #[schemars(schema_with = "count_or_percentage")]
    pub max_unavailable: Option<IntOrString>,
}

/// The desired state of the MachineSet.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("required" = ["selector", "template"]))]
pub struct SetSpec {
    /// How many Machines to run. If absent, the MachineSet keeps its size; a new one starts at 1. If a
    /// MachineDeployment owns the MachineSet, scale the MachineDeployment instead.
    #[schemars(range(min = 0, max = limits::REPLICAS))]
    pub replicas: Option<i32>,
    /// Labels that select this MachineSet's Machines. They must match the template's labels.
    pub selector: LabelSelector,
    /// What each new Machine is made from. Changing it leaves existing Machines as they are.
    #[schemars(with = "Template")]
    pub template: Value,
    /// How long a Node must be Ready before it counts as available. Default 0.
    #[schemars(range(min = 0))]
    pub min_ready_seconds: Option<i32>,
    /// Which healthy Machines a scale-down removes first: Random (the default), Newest or Oldest.
    #[schemars(extend("enum" = ["Random", "Newest", "Oldest", ""]))]
    pub delete_policy: String,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(extend("required" = ["spec"]))]
pub struct Template {
    /// Labels and annotations for each Machine object.
    pub metadata: Option<Metadata>,
    /// The spec of each Machine.
    #[schemars(with = "MachineSpec")]
    pub spec: Value,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(extend("x-kubernetes-preserve-unknown-fields" = true))]
pub struct Metadata {
    /// In a Machine's spec, the instance's Name tag, by default the Machine's name. Elsewhere not used.
    pub name: Option<String>,
    /// The labels.
    pub labels: Option<StringMap>,
    /// The annotations.
    pub annotations: Option<StringMap>,
}

/// The desired state of the Machine.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("required" = ["versions"], "x-kubernetes-validations" = [{
    "rule": "has(self.providerSpec) || has(self.providerConfig)",
    "message": "providerSpec is required; it says what to launch",
}]))]
pub struct MachineSpec {
    /// Labels and annotations for the Node.
    pub metadata: Option<Metadata>,
    /// Taints for the Node.
    pub taints: Option<Vec<Taint>>,
    /// What to launch.
    pub provider_spec: Option<ProviderSource>,
    /// The older name of providerSpec.
    #[schemars(schema_with = "free_form")]
    pub provider_config: Option<ProviderSource>,
    /// The software to run.
    #[schemars(extend("required" = ["kubelet"]))]
    pub versions: Versions,
    /// Not supported: Kubernetes has removed dynamic kubelet configuration.
    #[schemars(schema_with = "free_form")]
    pub config_source: Option<Value>,
    /// The Machine's instance, as `aws:///<zone>/<instance id>`. drover sets it, once.
    #[serde(rename = "providerID")]
    pub provider_id: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ProviderSource {
    /// The instance and its operating system. Keys match without regard to case. Most values may instead
    /// be `{secretKeyRef: {name, key}}` or `{configMapKeyRef: {name, key}}`, with an optional namespace.
    #[schemars(schema_with = "provider_fields::schema::for_crd")]
    pub value: Option<Value>,
    /// Not used by drover.
    #[schemars(schema_with = "free_form")]
    pub value_from: Option<Value>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Versions {
    /// The kubelet's version, such as 1.34.3. On EKS, write "1.34", because the image decides the patch.
    #[schemars(length(max = 64))]
    pub kubelet: String,
    /// Not used by drover.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub control_plane: Option<String>,
}
