//! Feeds the cache from the API server.

use std::{
    borrow::Cow,
    collections::{HashMap, HashSet},
    pin::pin,
};

use futures::StreamExt;
use kube::{
    Api, Resource,
    core::{DynamicResourceScope, ObjectMeta},
};
use kube_runtime::watcher;
use serde::Deserialize;
use tokio::sync::oneshot;

use super::{
    api_health::ApiHealth,
    cache::{Cache, WireOf},
    http::{ApiError, WATCH_SECONDS},
    read,
};
use crate::{
    api::{
        names::{self, label},
        object::{Key, Object},
    },
    plan::{store::Store, wake::Wakes},
    process::retry::Retry,
};

/// The wire form of `K`, as a resource that the library can watch.
#[derive(Clone, Deserialize)]
#[serde(transparent, bound = "")]
pub(super) struct Watched<K: Object>(pub(super) WireOf<K>);

impl<K: Object> std::fmt::Debug for Watched<K> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

impl<K: Object> Resource for Watched<K> {
    type DynamicType = ();
    type Scope = DynamicResourceScope;

    fn kind((): &()) -> Cow<'_, str> {
        K::KIND.name.into()
    }

    fn group((): &()) -> Cow<'_, str> {
        K::KIND.api_version.split_once('/').map_or("", |(group, _)| group).into()
    }

    fn version((): &()) -> Cow<'_, str> {
        K::KIND.api_version.rsplit('/').next().unwrap_or_default().into()
    }

    fn plural((): &()) -> Cow<'_, str> {
        K::KIND.plural.into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.0.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.0.metadata
    }
}

/// Small pages keep the memory that a listing needs small.
const PAGE_SIZE: u32 = 100;

fn version_in<K: Wakes>(store: &Store<K>, key: &Key) -> Option<u64> {
    store.get(key).map(|object| object.meta().version.0)
}

/// The objects of one kind that one watch or listing covers.
#[derive(Default)]
pub struct Scope {
    /// `None` is the whole cluster.
    namespace: Option<String>,
    label_selector: Option<String>,
}

impl Scope {
    fn has(&self, key: &Key) -> bool {
        self.namespace.as_ref().is_none_or(|namespace| *namespace == key.namespace)
    }
}

impl Cache {
    /// Together they cover every `K` that drover reads, or its Secrets of one role.
    pub fn scopes<K: Object>(&self, secret_role: Option<&str>) -> Vec<Scope> {
        let within = |namespace: &str| Scope { namespace: Some(namespace.to_owned()), label_selector: None };
        match secret_role {
            Some(role) => {
                let label_selector = Some(format!("{}={role}", label::SECRET_ROLE));
                vec![Scope { label_selector, ..within(names::SYSTEM_NAMESPACE) }]
            }
            None if K::KIND.api_version == names::API_VERSION && self.namespaces.is_some() => {
                self.namespaces.iter().flatten().map(|namespace| within(namespace)).collect()
            }
            None => vec![Scope::default()],
        }
    }

    fn api<K: Object>(&self, scope: &Scope) -> Api<Watched<K>> {
        let client = self.http.client.clone();
        match &scope.namespace {
            Some(namespace) => Api::namespaced_with(client, namespace, &()),
            None => Api::all(client),
        }
    }

    /// `synced` fires when the first listing is whole.
    pub async fn watch<K: Wakes>(&self, scope: &Scope, api_health: &ApiHealth, synced: oneshot::Sender<()>) {
        let (api, label_selector) = (self.api::<K>(scope), scope.label_selector.clone());
        let config = watcher::Config { label_selector, ..watcher::Config::default() }
            .page_size(PAGE_SIZE)
            .timeout(WATCH_SECONDS);
        let mut events = pin!(watcher(api, config));
        let mut retry = Retry::for_watch();
        let mut synced = Some(synced);
        // A listed object replaces the cached one even if its version is lower, as after an etcd restore. The exception
        // is an object that this process has written since the listing began.
        let mut before_listing: HashMap<Key, u64> = HashMap::new();
        let mut listed: HashSet<Key> = HashSet::new();
        while let Some(event) = events.next().await {
            // `Init` is sent before each attempt to list, so it does not show that the API server answers.
            if !matches!(event, Err(_) | Ok(watcher::Event::Init)) {
                retry = Retry::for_watch();
            }
            match event {
                Ok(watcher::Event::Apply(object)) => self.observe::<K>(object.0),
                Ok(watcher::Event::Delete(object)) => {
                    let meta = crate::api::object::Meta::from(object.0.metadata);
                    self.forget::<K>(&meta.key, &meta.uid);
                }
                Ok(watcher::Event::Init) => {
                    listed.clear();
                    let version = |object: &std::sync::Arc<K>| (object.meta().key.clone(), object.meta().version.0);
                    before_listing = self.read(|snapshot| K::store(snapshot).all().map(version).collect());
                }
                Ok(watcher::Event::InitApply(object)) => {
                    let object = K::decode(object.0);
                    if object.is_terminal() {
                        continue;
                    }
                    let key = object.meta().key.clone();
                    let known = before_listing.get(&key).copied();
                    self.change(|store| {
                        if version_in(store, &key) == known { store.replace(object) } else { store.observe(object) }
                    });
                    listed.insert(key);
                }
                Ok(watcher::Event::InitDone) => {
                    self.drop_unlisted::<K>(scope, std::mem::take(&mut listed), std::mem::take(&mut before_listing))
                        .await;
                    if let Some(synced) = synced.take() {
                        let _ = synced.send(());
                    }
                }
                Err(error) => {
                    report::<K>(&error, api_health);
                    tokio::time::sleep(retry.next_delay()).await;
                }
            }
        }
    }

    async fn drop_unlisted<K: Wakes>(&self, scope: &Scope, listed: HashSet<Key>, before_listing: HashMap<Key, u64>) {
        let is_unlisted = |key: &Key| scope.has(key) && !listed.contains(key);
        let unlisted: Vec<_> =
            self.read(|snapshot| K::store(snapshot).all().filter(|it| is_unlisted(&it.meta().key)).cloned().collect());
        for meta in unlisted.iter().map(|object| object.meta()) {
            if before_listing.get(&meta.key) == Some(&meta.version.0) {
                self.forget::<K>(&meta.key, &meta.uid);
            } else if let Err(error) = self.refresh::<K>(&meta.key).await {
                tracing::warn!(kind = K::KIND.name, object = %meta.key, %error, "cannot confirm the object exists");
            }
        }
    }

    /// Adds whatever the watch has not yet delivered, by a live listing.
    pub(super) async fn refresh_all<K: Wakes>(&self, secret_role: Option<&str>) -> Result<(), ApiError> {
        for scope in self.scopes::<K>(secret_role) {
            let (namespace, labels) = (scope.namespace.unwrap_or_default(), scope.label_selector.unwrap_or_default());
            let observe = |object: WireOf<K>| self.observe::<K>(object);
            read::list_by(&self.http, K::KIND, &namespace, ("labelSelector", &labels), observe).await?;
        }
        Ok(())
    }
}

fn report<K: Object>(error: &watcher::Error, api_health: &ApiHealth) {
    use watcher::Error::{InitialListFailed, WatchError, WatchStartFailed};
    let status = match error {
        WatchError(status)
        | InitialListFailed(kube::Error::Api(status))
        | WatchStartFailed(kube::Error::Api(status)) => Some(status),
        _ => None,
    };
    let fix = match status.map(|status| status.code) {
        // The watch fell too far behind and lists again, which is routine.
        Some(410) => return,
        Some(404) => "; install the CRDs with: drover crds | kubectl apply -f -",
        Some(403) => "; apply manifests/rbac.yaml",
        _ => "",
    };
    // A watch that is merely cut resumes where it was, and misses nothing.
    if matches!(error, watcher::Error::WatchFailed(_)) {
        return tracing::debug!(kind = K::KIND.name, "the connection of a watch was closed; it resumes");
    }
    api_health.interrupt();
    let why = status.map_or_else(|| error.to_string(), |status| status.message.trim().to_owned());
    let problem = format!("cannot watch {} of {}{fix}", K::KIND.plural, K::KIND.api_version);
    tracing::warn!(error = why, "{problem}");
    let is_unreadable = matches!(error, InitialListFailed(kube::Error::SerdeError(_)));
    if is_unreadable || status.is_some_and(|status| [401, 403, 404].contains(&status.code)) {
        api_health.note_refusal(problem);
    }
}
