//! The namespaces that drover serves if `--watch-namespace` names none.
//!
//! Without the admission policy in `manifests/authors.yaml`, the owner of any namespace could write a pool there. drover
//! then serves only `kube-system` and the namespaces that were in use when it first found the policy missing. It records
//! those in a Secret, because such an owner can forge anything in their own namespace, and wait for a restart.

use std::{collections::BTreeSet, time::Duration};

use http::Method;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::json;
use tokio::time::sleep;

use super::{
    api_health::ApiHealth,
    http::{ApiError, Http, path},
    read::{self, or_none},
    references::entries,
};
use crate::api::{
    builtin::{POLICY, POLICY_BINDING, SECRET},
    config_var::SourceKind,
    crd,
    names::{SYSTEM_NAMESPACE, label},
    node::Node,
    object::{Key, Object},
    time::Time,
};

/// The name of that admission policy, and of its binding.
pub const AUTHORS_POLICY: &str = "drover-authors";
const DATA_KEY: &str = "namespaces";
const CHECK_EVERY: Duration = Duration::from_secs(10);
/// An API server learns of a new policy through a watch.
const POLICY_LAG: Duration = Duration::from_secs(5);

#[derive(Debug, PartialEq)]
pub struct ServedNamespaces {
    pub has_policy: bool,
    /// `None` if all are served.
    pub only: Option<Vec<String>>,
    is_recorded: bool,
}

pub fn key() -> Key {
    Key::new(SYSTEM_NAMESPACE, "drover-namespaces")
}

#[derive(Deserialize)]
struct Stored {
    metadata: Metadata,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata {
    #[serde(default)]
    namespace: String,
    creation_timestamp: Time,
}

/// Since when the policy has been enforced, if it is.
async fn policy_since(http: &Http) -> Result<Option<Time>, ApiError> {
    let key = Key::new("", AUTHORS_POLICY);
    let (policy, binding) =
        tokio::try_join!(http.find::<Stored>(POLICY, &key), http.find::<Stored>(POLICY_BINDING, &key))?;
    Ok(policy.zip(binding).map(|(a, b)| a.metadata.creation_timestamp.max(b.metadata.creation_timestamp) + POLICY_LAG))
}

/// The namespaces that have an object of any of the three kinds whose creation the policy did not check.
async fn with_unchecked_objects(http: &Http, policy_since: Option<Time>) -> Result<BTreeSet<String>, ApiError> {
    let namespace = |Stored { metadata }| {
        policy_since.is_none_or(|since| metadata.creation_timestamp <= since).then_some(metadata.namespace)
    };
    let mut namespaces = BTreeSet::new();
    for kind in crd::KINDS {
        namespaces.extend(or_none(read::list(http, kind, "", "", namespace).await)?.into_iter().flatten());
    }
    Ok(namespaces)
}

/// Whether drover or upstream has made a Node here. If not, a pool was written between the install and drover's start.
async fn has_workers(http: &Http) -> Result<bool, ApiError> {
    let workers = read::list_by(http, Node::KIND, "", ("labelSelector", label::OWNED_BY), drop::<IgnoredAny>).await?;
    Ok(!workers.is_empty())
}

impl ServedNamespaces {
    pub async fn read(http: &Http) -> Result<Self, ApiError> {
        let policy_since = policy_since(http).await?;
        let has_policy = policy_since.is_some();
        let record = entries(http, SourceKind::Secret, &key()).await?;
        let mut served = BTreeSet::from([SYSTEM_NAMESPACE.to_owned()]);
        let listed = record.iter().filter_map(|entries| entries.get(DATA_KEY));
        served.extend(listed.flat_map(|text| text.expose().split_whitespace()).map(str::to_owned));
        if !has_policy && record.is_none() && has_workers(http).await? {
            served.extend(with_unchecked_objects(http, None).await?);
        }
        // The policy has not checked what was written elsewhere before it came, so that keeps the limit in place.
        let is_unlimited =
            has_policy && (record.is_none() || with_unchecked_objects(http, policy_since).await?.is_subset(&served));
        Ok(Self { has_policy, only: (!is_unlimited).then(|| Vec::from_iter(served)), is_recorded: record.is_some() })
    }

    /// Waits until the namespaces are known and recorded, since no pool is safe to serve before that.
    pub async fn establish(http: &Http, api_health: &ApiHealth) -> Self {
        loop {
            match async { Self::read(http).await?.recorded(http).await }.await {
                Ok(served) => {
                    if let Some(limit) = served.explain_limit() {
                        tracing::warn!("{limit}");
                    }
                    return served;
                }
                Err(error) => {
                    let why = error.persistent_cause().map_or_else(|| error.to_string(), |cause| cause.message);
                    tracing::warn!(error = why, "cannot tell which namespaces to serve");
                    if error.is_refusal() {
                        api_health.note_refusal(format!("cannot tell which namespaces to serve: {why}"));
                    }
                }
            }
            sleep(Duration::from_secs(2)).await;
        }
    }

    /// Returns when the policy or the record has come or gone.
    pub async fn change(&self, http: &Http) {
        loop {
            sleep(CHECK_EVERY).await;
            if Self::read(http).await.is_ok_and(|served| served != *self) {
                return tracing::info!("listing everything again, because the namespaces to serve have changed");
            }
        }
    }

    /// Writes the record of a new limit, or deletes that of one which has ended.
    async fn recorded(self, http: &Http) -> Result<Self, ApiError> {
        match (&self.only, self.is_recorded) {
            (Some(namespaces), false) => {
                let secret = json!({"metadata": key(), "stringData": {DATA_KEY: namespaces.join("\n")}});
                let collection = path(SECRET, &Key::new(SYSTEM_NAMESPACE, ""));
                http.write::<IgnoredAny>(Method::POST, SECRET, &collection, &secret).await?;
            }
            (None, true) => {
                http.write::<IgnoredAny>(Method::DELETE, SECRET, &path(SECRET, &key()), &json!({})).await?;
            }
            _ => {}
        }
        Ok(Self { is_recorded: self.only.is_some(), ..self })
    }

    /// Says which namespaces are served, why, and how to change that. `None` if all are.
    pub fn explain_limit(&self) -> Option<String> {
        let (namespaces, policy) = (self.only.as_ref()?.join(", "), AUTHORS_POLICY);
        let why = match self.has_policy {
            true => format!("other namespaces have objects from before the admission policy {policy}"),
            false => format!("the admission policy {policy} is missing"),
        };
        Some(format!(
            "drover serves only {namespaces}, because {why}; name the namespaces with --watch-namespace, or delete Secret \
             {} to accept every pool that exists now",
            key()
        ))
    }
}
