//! The snapshot that decisions read, kept current by watches and by the replies to our own writes.

use std::{collections::BTreeSet, sync::Arc};

use parking_lot::{Mutex, RwLock};

use super::http::{ApiError, Http};
use crate::{
    api::object::{Key, Object, Wire},
    plan::{
        snapshot::Snapshot,
        store::{Changed, Store},
        wake::{Task, Wakes},
    },
    process::now,
};

pub(super) type WireOf<K> = Wire<<K as Object>::Spec, <K as Object>::Status>;

/// How many of one caller's requests are in flight at once, so that a large pool leaves room for others.
pub const PARALLEL_REQUESTS: usize = 12;

pub struct Cache {
    pub http: Http,
    /// The only namespaces whose pools are cached, unless all are.
    pub(super) namespaces: Option<Vec<String>>,
    snapshot: RwLock<Snapshot>,
    wake: Arc<dyn Fn(Task) + Send + Sync>,
    /// The Machines for which a write went unanswered. The write may have been made without the cache showing it.
    pub(super) unconfirmed_writes: Mutex<BTreeSet<Key>>,
    confirming: tokio::sync::Mutex<()>,
}

impl Cache {
    pub fn new(http: Http, namespaces: Option<Vec<String>>, wake: Arc<dyn Fn(Task) + Send + Sync>) -> Self {
        Self {
            http,
            namespaces,
            snapshot: RwLock::default(),
            wake,
            unconfirmed_writes: Mutex::default(),
            confirming: tokio::sync::Mutex::default(),
        }
    }

    pub fn read<T>(&self, look: impl FnOnce(&Snapshot) -> T) -> T {
        look(&self.snapshot.read())
    }

    pub fn get<K: Wakes>(&self, key: &Key) -> Option<Arc<K>> {
        self.read(|snapshot| K::store(snapshot).get(key).cloned())
    }

    pub(super) fn change<K: Wakes>(&self, change: impl FnOnce(&mut Store<K>) -> Option<Changed<K>>) {
        let mut snapshot = self.snapshot.write();
        let Some(changed) = change(K::store_mut(&mut snapshot)) else { return };
        let fault = |object: &Option<Arc<K>>| object.as_ref()?.meta().undecodable.clone();
        if let Some((object, field)) = changed.after.as_ref().zip(fault(&changed.after))
            && fault(&changed.before).is_none()
        {
            tracing::warn!(kind = K::KIND.name, object = %object.meta().key, field, "cannot decode a field");
        }
        let mut tasks = K::tasks_to_wake(&snapshot, &changed);
        drop(snapshot);
        tasks.sort_unstable();
        tasks.dedup();
        tasks.into_iter().for_each(|task| (self.wake)(task));
    }

    pub(super) fn observe<K: Wakes>(&self, wire: WireOf<K>) {
        let object = K::decode(wire);
        if object.is_terminal() {
            return self.forget::<K>(&object.meta().key, &object.meta().uid);
        }
        self.change(|store| store.observe(object));
    }

    pub(super) fn observe_reply<K: Wakes>(&self, wire: WireOf<K>) {
        let object = K::decode(wire);
        self.change(|store| store.observe_reply(object));
    }

    pub(super) fn forget<K: Wakes>(&self, key: &Key, uid: &str) {
        self.change::<K>(|store| store.remove(key, uid, now()));
    }

    /// Brings one object up to date by a live read.
    pub(super) async fn refresh<K: Wakes>(&self, key: &Key) -> Result<(), ApiError> {
        let known = self.get::<K>(key);
        match (self.http.find::<WireOf<K>>(K::KIND, key).await?, known) {
            (Some(wire), _) => self.observe::<K>(wire),
            (None, Some(known)) => self.forget::<K>(key, &known.meta().uid),
            (None, None) => {}
        }
        Ok(())
    }

    /// Reads the Machines with unconfirmed writes live. A pool must not count its Machines before that.
    pub async fn confirm_writes(&self) -> Result<(), ApiError> {
        let _turn = self.confirming.lock().await;
        loop {
            let keys: Vec<_> =
                std::iter::from_fn(|| self.unconfirmed_writes.lock().pop_first()).take(4 * PARALLEL_REQUESTS).collect();
            if keys.is_empty() {
                return Ok(());
            }
            self.refresh_machines(keys.clone()).await.inspect_err(|_| self.unconfirmed_writes.lock().extend(keys))?;
        }
    }
}
