//! Plain reads and writes of any kind, for the commands that install and migrate.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, bail};
use http::Method;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::{
    http::{ApiError, Http, path},
    read, references,
};
use crate::{
    api::{
        builtin::DEPLOYMENT,
        config_var::{Sensitive, SourceKind},
        names::{SYSTEM_NAMESPACE, label},
        object::{Key, Kind, Object},
        time::format_duration,
    },
    plan::{
        launch::record,
        snapshot::{Cached, Snapshot},
        store::Store,
    },
};

const DRY_RUN: &str = "?dryRun=All";

pub struct Admin(pub Http);

/// What a write did, or would do.
#[derive(Clone, Copy, PartialEq)]
pub enum Outcome {
    Created,
    Updated,
    Unchanged,
}

impl Admin {
    pub async fn offers(&self, kind: Kind) -> Result<bool, ApiError> {
        Ok(read::served(&self.0, kind.api_version).await?.iter().any(|name| name == kind.plural))
    }

    pub async fn find(&self, kind: Kind, key: &Key) -> anyhow::Result<Option<Value>> {
        self.0.find(kind, key).await.with_context(|| format!("cannot read {} {key}", kind.name))
    }

    pub async fn list(&self, kind: Kind, namespace: &str, labels: &str) -> anyhow::Result<Vec<Value>> {
        or_empty(kind, read::list_by(&self.0, kind, namespace, ("labelSelector", labels), |it: Value| it).await)
    }

    /// Creates `wanted`, or replaces `live` with it.
    pub async fn put(
        &self,
        kind: Kind,
        key: &Key,
        live: Option<&Value>,
        wanted: &Value,
        dry_run: bool,
    ) -> Result<Outcome, ApiError> {
        let query = if dry_run { DRY_RUN } else { "" };
        let Some(live) = live else {
            let collection = path(kind, &Key::new(&key.namespace, "")) + query;
            return self.0.write::<Value>(Method::POST, kind, &collection, wanted).await.map(|_| Outcome::Created);
        };
        let stored: Value = self.0.write(Method::PUT, kind, &(path(kind, key) + query), wanted).await?;
        // Compare the server's reply and not `wanted`, because the server fills in defaults.
        let content = |object: &Value| {
            let mut object = object.clone();
            object["metadata"] = json!([object["metadata"]["labels"], object["metadata"]["annotations"]]);
            object
        };
        Ok(if content(&stored) == content(live) { Outcome::Unchanged } else { Outcome::Updated })
    }

    pub async fn patch(&self, kind: Kind, key: &Key, patch: &Value) -> Result<(), ApiError> {
        self.0.write::<Value>(Method::PATCH, kind, &path(kind, key), patch).await.map(drop)
    }

    /// The object as the API server would store it after this patch. Nothing is stored.
    pub async fn dry_run_patch(&self, kind: Kind, key: &Key, patch: &Value) -> Result<Value, ApiError> {
        self.0.write(Method::PATCH, kind, &(path(kind, key) + DRY_RUN), patch).await
    }

    /// Returns whether it existed. A Deployment stays until its pods have gone.
    pub async fn delete(&self, kind: Kind, key: &Key, dry_run: bool) -> anyhow::Result<bool> {
        let policy = if kind.name == DEPLOYMENT.name { "Foreground" } else { "Background" };
        let options = json!({ "propagationPolicy": policy, "dryRun": dry_run.then_some(["All"]) });
        match self.0.write::<Value>(Method::DELETE, kind, &path(kind, key), &options).await {
            Err(error) if error.code() == Some(404) => Ok(false),
            reply => reply.map(|_| true).with_context(|| format!("cannot delete {} {key}", kind.name)),
        }
    }

    pub async fn entries(&self, kind: SourceKind, key: &Key) -> anyhow::Result<Option<BTreeMap<String, Sensitive>>> {
        references::entries(&self.0, kind, key).await.with_context(|| format!("cannot read {kind:?} {key}"))
    }

    pub async fn snapshot(&self) -> anyhow::Result<Snapshot> {
        // Read the launch records before the Machines. An instance is bound to its Machine before its record is closed,
        // so this order cannot miss it.
        let mut records = Store::default();
        let role = format!("{}={}", label::SECRET_ROLE, record::ROLE);
        let (kind, decode) = (record::Record::KIND, record::Record::decode);
        let listed = read::list_by(&self.0, kind, SYSTEM_NAMESPACE, ("labelSelector", &role), decode).await;
        for record in or_empty(kind, listed)? {
            records.replace(record);
        }
        let (deployments, sets, machines, nodes) =
            tokio::try_join!(self.store(), self.store(), self.store(), self.store())?;
        Ok(Snapshot { deployments, sets, machines, nodes, records, ..Snapshot::default() })
    }

    async fn store<K: Cached>(&self) -> anyhow::Result<Store<K>> {
        or_empty(K::KIND, read::store(&self.0, "").await)
    }
}

fn or_empty<T: Default>(kind: Kind, listing: Result<T, ApiError>) -> anyhow::Result<T> {
    read::or_none(listing).with_context(|| format!("cannot list {}", kind.plural))
}

/// Polls `blocked_by` until it returns `None`. After the timeout it fails with the last answer.
pub async fn wait_until(
    failure: &str,
    timeout: Duration,
    blocked_by: impl AsyncFn() -> anyhow::Result<Option<String>>,
) -> anyhow::Result<()> {
    let began = Instant::now();
    while let Some(why) = blocked_by().await? {
        if began.elapsed() >= timeout {
            bail!("{failure} after {}: {why}", format_duration(timeout));
        }
        sleep(Duration::from_millis(500)).await;
    }
    Ok(())
}
