//! The results of a set's look-ups, kept on the set so that later changes in the account do not move or stop it.

use serde::{Deserialize, Serialize};

use crate::api::{names::annotation, object::Meta, reason::Reason, status::Cause, time::Time};

/// Stored as JSON in the `drover/pinned` annotation.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SavedLookups {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<SavedLookup<String>>,
    /// An image that was published after the saved one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub newer_image: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub instance_types: Option<SavedLookup<Vec<String>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subnet: Option<SavedLookup<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub security_groups: Option<SavedLookup<Vec<String>>>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_default_group: bool,
    #[serde(rename = "clusterID", skip_serializing_if = "Option::is_none")]
    pub cluster_id: Option<SavedLookup<String>>,
    /// When the newest CA of the EKS cluster became valid. A launch always takes the current ones.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ca_created_at: Option<Time>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SavedLookup<T> {
    pub value: T,
    /// The inputs of the look-up. If the spec's inputs differ, the look-up is made again.
    #[serde(rename = "for")]
    pub inputs: String,
}

pub fn value_for<'a, T>(saved: &'a Option<SavedLookup<T>>, inputs: &str) -> Option<&'a T> {
    saved.as_ref().filter(|saved| saved.inputs == inputs).map(|saved| &saved.value)
}

impl SavedLookups {
    pub fn of(meta: &Meta) -> Self {
        meta.annotation(annotation::PINNED).and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
    }

    pub fn store(&self, meta: &mut Meta) {
        match serde_json::to_string(self) {
            Ok(text) if *self != Self::default() => meta.annotate(annotation::PINNED, text),
            _ => drop(meta.annotations.remove(annotation::PINNED)),
        }
    }

    /// What a deployment's next set starts with: it keeps the network, and looks up the newest image and types.
    pub fn for_successor(self) -> Self {
        Self { image: None, newer_image: None, instance_types: None, ..self }
    }

    pub fn warnings(&self) -> Vec<Cause> {
        let default_group = self.security_groups.as_ref().filter(|_| self.is_default_group).map(|groups| {
            let message = format!(
                "the nodes use the VPC's default security group ({}), which may not reach the control plane; \
                 set securityGroupIDs",
                groups.value.join(", ")
            );
            Cause::new(Reason::DefaultSecurityGroup, message)
        });
        let newer_image = self.newer_image.as_ref().map(|image| {
            let fix = "to use it, run `drover upgrade --image latest` or change the forceRestart annotation in \
                spec.template.metadata";
            Cause::new(Reason::NewerImage, format!("a newer image is available ({image}); {fix}"))
        });
        default_group.into_iter().chain(newer_image).collect()
    }
}
