//! Reading a cluster as an admin does: once, or for as long as a command watches.

use std::{collections::BTreeMap, pin::pin};

use futures::StreamExt;
use k8s_openapi::{
    api::policy::v1::PodDisruptionBudget,
    apimachinery::pkg::{
        apis::meta::v1::{APIResource, APIResourceList},
        version::Info,
    },
};
use kube::{Api, core::ListMeta};
use kube_runtime::{WatchStreamExt, watcher};
use parking_lot::Mutex;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

use super::{
    http::{ApiError, Http, path},
    pods,
    watch::Watched,
};
use crate::{
    api::{
        builtin::{BUDGET, POD},
        deployment::MachineDeployment,
        machine::Machine,
        machine_set::MachineSet,
        object::{Key, Kind, Object, Wire},
        version::KubeVersion,
    },
    plan::{
        machine::pods::Pod,
        snapshot::{Cached, Snapshot},
        store::Store,
    },
    process::{error_chain, now},
};

const PAGE_SIZE: &str = "500";

#[derive(Deserialize)]
struct Page<T> {
    metadata: ListMeta,
    items: Vec<T>,
}

/// Reads every page, and keeps only what `convert` makes of each item. An empty namespace is all of them.
pub async fn list<T: DeserializeOwned, Kept>(
    http: &Http,
    kind: Kind,
    namespace: &str,
    fields: &str,
    convert: impl Fn(T) -> Kept,
) -> Result<Vec<Kept>, ApiError> {
    list_by(http, kind, namespace, ("fieldSelector", fields), convert).await
}

pub async fn list_by<T: DeserializeOwned, Kept>(
    http: &Http,
    kind: Kind,
    namespace: &str,
    selector: (&str, &str),
    convert: impl Fn(T) -> Kept,
) -> Result<Vec<Kept>, ApiError> {
    let (mut kept, mut next) = (Vec::new(), String::new());
    loop {
        let pairs = [("limit", PAGE_SIZE), selector, ("continue", &next)];
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish();
        let page: Page<T> = http.get(&format!("{}?{query}", path(kind, &Key::new(namespace, "")))).await?;
        kept.extend(page.items.into_iter().map(&convert));
        next = page.metadata.continue_.unwrap_or_default();
        if next.is_empty() {
            return Ok(kept);
        }
    }
}

/// An upgraded drover may still have an earlier release's RBAC, and must then go on without the answer.
pub fn unless_forbidden<T>(outcome: Result<T, ApiError>) -> Result<Option<T>, ApiError> {
    outcome.map(Some).or_else(|error| if error.code() == Some(403) { Ok(None) } else { Err(error) })
}

/// A kind that is not served has no objects.
pub fn or_none<T: Default>(listing: Result<T, ApiError>) -> Result<T, ApiError> {
    listing.or_else(|error| if error.code() == Some(404) { Ok(T::default()) } else { Err(error) })
}

async fn resources(http: &Http, api_version: &'static str) -> Result<Vec<APIResource>, ApiError> {
    let root = path(Kind { api_version, name: "", plural: "" }, &Key::default());
    Ok(or_none(http.get::<APIResourceList>(&root).await)?.resources)
}

/// The resources and subresources of an API version. None, if it is not served.
pub async fn served(http: &Http, api_version: &'static str) -> Result<Vec<String>, ApiError> {
    Ok(resources(http, api_version).await?.into_iter().map(|resource| resource.name).collect())
}

/// Whether objects of the kind can be created. They cannot while its CRD is missing or being deleted.
pub async fn accepts_new(http: &Http, kind: Kind) -> Result<bool, ApiError> {
    let resources = resources(http, kind.api_version).await?;
    Ok(resources.iter().any(|it| it.name == kind.plural && it.verbs.iter().any(|verb| verb == "create")))
}

pub async fn store<K: Cached>(http: &Http, namespace: &str) -> Result<Store<K>, ApiError> {
    let mut store = Store::default();
    for object in list(http, K::KIND, namespace, "", K::decode).await? {
        store.replace(object);
    }
    Ok(store)
}

/// The deployments, sets and Machines.
pub async fn pools(http: &Http, namespace: &str) -> Result<Snapshot, ApiError> {
    let (deployments, sets, machines) =
        tokio::try_join!(store(http, namespace), store(http, namespace), store(http, namespace))?;
    Ok(Snapshot { deployments, sets, machines, ..Snapshot::default() })
}

pub async fn server_version(http: &Http) -> Result<KubeVersion, ApiError> {
    let info: Info = http.get("/version").await?;
    info.git_version.parse().map_err(|why| ApiError::Unanswered(format!("its version {:?} {why}", info.git_version)))
}

#[derive(Clone, Debug, Default)]
pub struct PlacedPod {
    pub pod: Pod,
    pub labels: BTreeMap<String, String>,
}

/// The disruption budgets, and the pods in their namespaces.
pub async fn budgeted_pods(http: &Http) -> Result<(Vec<PodDisruptionBudget>, Vec<PlacedPod>), ApiError> {
    let budgets = list(http, BUDGET, "", "", |budget: PodDisruptionBudget| budget).await?;
    let mut namespaces: Vec<_> = budgets.iter().filter_map(|budget| budget.metadata.namespace.as_deref()).collect();
    namespaces.dedup();
    let place = |pod: Value| {
        let wire = Wire::deserialize(&pod).ok()?;
        Some(PlacedPod { labels: wire.metadata.labels.clone().unwrap_or_default(), pod: pods::decode(wire) })
    };
    let mut pods = Vec::new();
    for namespace in namespaces {
        // The Eviction API asks no budget about a pod that is not running.
        pods.extend(list(http, POD, namespace, "status.phase=Running", place).await?.into_iter().flatten());
    }
    Ok((budgets, pods))
}

/// What the watches of one cluster have seen.
#[derive(Default)]
pub struct Followed {
    pub snapshot: Snapshot,
    /// Why the snapshot may be out of date.
    pub error: Option<String>,
}

/// Keeps the deployments, sets and Machines up to date, for ever.
pub async fn follow(http: &Http, namespace: &str, followed: &Mutex<Followed>) {
    // A watch that has reconnected sends nothing until an object changes, so a periodic request clears the error.
    let probe = async {
        loop {
            tokio::time::sleep(std::time::Duration::from_secs(5)).await;
            let error = list_one(http, namespace).await.err().map(|error| error.to_string());
            followed.lock().error = error;
        }
    };
    tokio::join!(
        follow_kind::<MachineDeployment>(http, namespace, followed),
        follow_kind::<MachineSet>(http, namespace, followed),
        follow_kind::<Machine>(http, namespace, followed),
        probe,
    );
}

async fn list_one(http: &Http, namespace: &str) -> Result<serde::de::IgnoredAny, ApiError> {
    http.get(&format!("{}?limit=1", path(MachineDeployment::KIND, &Key::new(namespace, "")))).await
}

async fn follow_kind<K: Cached>(http: &Http, namespace: &str, followed: &Mutex<Followed>) {
    let client = http.client.clone();
    let api: Api<Watched<K>> =
        if namespace.is_empty() { Api::all(client) } else { Api::namespaced_with(client, namespace, &()) };
    let mut events = pin!(watcher(api, watcher::Config::default()).default_backoff());
    let mut listing = Store::default();
    while let Some(event) = events.next().await {
        let mut followed = followed.lock();
        match event {
            Ok(watcher::Event::Init) => listing = Store::default(),
            Ok(watcher::Event::InitApply(object)) => drop(listing.replace(K::decode(object.0))),
            Ok(watcher::Event::InitDone) => *K::store_mut(&mut followed.snapshot) = std::mem::take(&mut listing),
            Ok(watcher::Event::Apply(object)) => {
                drop(K::store_mut(&mut followed.snapshot).replace(K::decode(object.0)))
            }
            Ok(watcher::Event::Delete(object)) => {
                let gone = K::decode(object.0);
                K::store_mut(&mut followed.snapshot).remove(&gone.meta().key, &gone.meta().uid, now());
            }
            // The history has been compacted, and a new listing follows.
            Err(watcher::Error::WatchError(_)) => {}
            Err(error) => followed.error = Some(error_chain(&error)),
        }
    }
}
