//! Plain reads and writes of any kind, for the commands that install and migrate.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, bail};
use http::Method;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::{
    cache::WireOf,
    http::{ApiError, Http, path},
};
use crate::{
    api::{
        builtin::{CONFIG_MAP, DEPLOYMENT, POD, SECRET},
        config_var::{Sensitive, SourceKind},
        deployment::MachineDeployment,
        machine::Machine,
        machine_set::MachineSet,
        names::{self, SYSTEM_NAMESPACE, label},
        node::Node,
        object::{Key, Kind},
        time::spelled,
    },
    plan::{
        launch::record::{self, Record},
        migrate::Controllers,
        snapshot::{Cached, Snapshot},
        workload::{Workload, items},
    },
};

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
        match self.0.get::<Value>(&path(Kind { plural: "", ..kind }, &Key::default())).await {
            Err(error) if error.code() == Some(404) => Ok(false),
            found => Ok(items(&found?["resources"]).iter().any(|resource| resource["name"] == kind.plural)),
        }
    }

    pub async fn find(&self, kind: Kind, key: &Key) -> anyhow::Result<Option<Value>> {
        self.0.find(kind, key).await.with_context(|| format!("cannot read {} {key}", kind.name))
    }

    /// A kind that the server does not offer has no objects.
    pub async fn list<T: DeserializeOwned>(&self, kind: Kind, namespace: &str, labels: &str) -> anyhow::Result<Vec<T>> {
        #[derive(Deserialize)]
        struct Page<T> {
            metadata: kube::core::ListMeta,
            items: Vec<T>,
        }
        let (mut objects, mut next) = (Vec::new(), String::new());
        loop {
            let parameters = [("limit", "500"), ("labelSelector", labels), ("continue", &next)];
            let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(parameters).finish();
            let page: Page<T> = match self.0.get(&format!("{}?{query}", path(kind, &Key::new(namespace, "")))).await {
                Err(error) if error.code() == Some(404) => return Ok(objects),
                page => page.with_context(|| format!("cannot list {}", kind.plural))?,
            };
            objects.extend(page.items);
            next = page.metadata.continue_.unwrap_or_default();
            if next.is_empty() {
                return Ok(objects);
            }
        }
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
        let query = if dry_run { "?dryRun=All" } else { "" };
        let Some(live) = live else {
            let collection = path(kind, &Key::new(&key.namespace, "")) + query;
            return self.0.write::<Value>(Method::POST, kind, &collection, wanted).await.map(|_| Outcome::Created);
        };
        let stored: Value = self.0.write(Method::PUT, kind, &(path(kind, key) + query), wanted).await?;
        // Judged by the reply, since the server fills in defaults.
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

    /// Returns whether it existed.
    pub async fn delete(&self, kind: Kind, key: &Key, dry_run: bool) -> anyhow::Result<bool> {
        let options = json!({ "propagationPolicy": "Background", "dryRun": dry_run.then_some(["All"]) });
        match self.0.write::<Value>(Method::DELETE, kind, &path(kind, key), &options).await {
            Err(error) if error.code() == Some(404) => Ok(false),
            reply => reply.map(|_| true).with_context(|| format!("cannot delete {} {key}", kind.name)),
        }
    }

    pub async fn entries(&self, kind: SourceKind, key: &Key) -> anyhow::Result<Option<BTreeMap<String, Sensitive>>> {
        let object = self.find(if kind == SourceKind::Secret { SECRET } else { CONFIG_MAP }, key).await?;
        let entry = |(name, value): (&String, &Value)| {
            let text = match kind {
                SourceKind::Secret => String::from_utf8(k8s_openapi::ByteString::deserialize(value).ok()?.0).ok()?,
                SourceKind::ConfigMap => value.as_str()?.to_owned(),
            };
            Some((name.clone(), Sensitive::new(text)))
        };
        Ok(object.map(|object| object["data"].as_object().into_iter().flatten().filter_map(entry).collect()))
    }

    pub async fn controllers(&self) -> anyhow::Result<Controllers> {
        Ok(Controllers::among(self.list(DEPLOYMENT, SYSTEM_NAMESPACE, "").await?))
    }

    /// The pods that the Deployment's selector may match.
    pub async fn pods_of(&self, workload: &Workload) -> anyhow::Result<Vec<Value>> {
        let labels = workload.0["spec"]["selector"]["matchLabels"].as_object().into_iter().flatten();
        let pairs: Vec<_> = labels.filter_map(|(key, value)| Some(format!("{key}={}", value.as_str()?))).collect();
        self.list(POD, SYSTEM_NAMESPACE, &pairs.join(",")).await
    }

    pub async fn snapshot(&self) -> anyhow::Result<Snapshot> {
        let mut snapshot = Snapshot::default();
        // Records before Machines: an instance moves from the one to the other.
        let records = format!("{}={}", label::SECRET_ROLE, record::ROLE);
        self.load::<Record>(&mut snapshot, SYSTEM_NAMESPACE, &records).await?;
        self.load::<MachineDeployment>(&mut snapshot, "", "").await?;
        self.load::<MachineSet>(&mut snapshot, "", "").await?;
        self.load::<Machine>(&mut snapshot, "", "").await?;
        self.load::<Node>(&mut snapshot, "", "").await?;
        Ok(snapshot)
    }

    async fn load<K: Cached>(&self, snapshot: &mut Snapshot, namespace: &str, labels: &str) -> anyhow::Result<()> {
        for wire in self.list::<WireOf<K>>(K::KIND, namespace, labels).await? {
            K::store_mut(snapshot).replace(K::decode(wire));
        }
        Ok(())
    }

    /// Waits until every replica of drover's Deployment is ready.
    pub async fn await_drover(&self, patience: Duration) -> anyhow::Result<()> {
        wait_until("drover is not ready", patience, async || {
            let found = self.find(DEPLOYMENT, &Key::new(SYSTEM_NAMESPACE, names::DEPLOYMENT)).await?;
            let drover = Workload(found.context("drover's Deployment has been deleted")?);
            Ok(drover.unreadiness(&self.pods_of(&drover).await?))
        })
        .await
    }
}

/// Repeats `hindrance` until it finds none.
pub async fn wait_until(
    failure: &str,
    patience: Duration,
    hindrance: impl AsyncFn() -> anyhow::Result<Option<String>>,
) -> anyhow::Result<()> {
    let began = Instant::now();
    while let Some(why) = hindrance().await? {
        if began.elapsed() >= patience {
            bail!("{failure} after {}: {why}", spelled(patience));
        }
        sleep(Duration::from_millis(500)).await;
    }
    Ok(())
}
