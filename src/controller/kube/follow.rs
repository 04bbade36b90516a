//! Watches a cluster's pools for a command, which needs none of the controller's cache.

use std::pin::pin;

use futures::StreamExt;
use kube::Api;
use kube_runtime::{WatchStreamExt, watcher};
use parking_lot::Mutex;

use super::{http::Http, read::list_one, watch::Watched};
use crate::{
    api::{deployment::MachineDeployment, machine::Machine, machine_set::MachineSet, object::Object},
    plan::{
        snapshot::{Cached, Snapshot},
        store::Store,
    },
    process::{error_chain, now},
};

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
            let error = list_one(http, MachineDeployment::KIND, namespace).await.err().map(|error| error.to_string());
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
