//! An indexed cache of one kind. It takes both watch events and the replies to our own writes, in any order, and never
//! replaces an object with an older version. A decision therefore always sees what this process has written.

use std::{collections::BTreeMap, sync::Arc};

use crate::api::{
    object::{Key, Object},
    time::{Time, minutes},
};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Index {
    /// The UID of a set's deployment, or of a Machine's launch owner.
    Owner(String),
    /// The namespace of an object that has no controller.
    Ownerless(String),
    Instance(String),
    Token(String),
    NodeName(String),
    MachineUid(String),
    Zone(String),
    /// A Node whose kubelet has stopped reporting.
    Unreachable,
    /// A Node whose state shows that the cluster uses an external cloud provider.
    ExternalCloudProvider,
    /// A Node that was initialized by a cloud provider, which may be in-tree or external.
    SomeCloudProvider,
}

pub trait Indexed: Object {
    fn indexes(&self) -> Vec<Index> {
        Vec::new()
    }

    /// Whether no decision will ever read it again, so that it need not be kept.
    fn is_terminal(&self) -> bool {
        false
    }
}

/// What an update did to the content of an object.
pub struct Changed<T> {
    pub before: Option<Arc<T>>,
    pub after: Option<Arc<T>>,
}

impl<T> Changed<T> {
    pub fn versions(&self) -> impl Iterator<Item = &Arc<T>> {
        self.before.iter().chain(&self.after)
    }
}

#[derive(Clone)]
pub struct Store<T> {
    objects: BTreeMap<Key, Arc<T>>,
    /// Sorted by key. Most lists hold one object, for which a tree would take a hundred times the memory.
    index: BTreeMap<Index, Vec<Arc<T>>>,
    /// The UIDs of deleted objects, so that a late watch event or reply does not bring one back.
    deleted: BTreeMap<String, Time>,
    pruned: Time,
}

impl<T> Default for Store<T> {
    fn default() -> Self {
        Self { objects: BTreeMap::new(), index: BTreeMap::new(), deleted: BTreeMap::new(), pruned: Time::default() }
    }
}

impl<T: Indexed> Store<T> {
    pub fn get(&self, key: &Key) -> Option<&Arc<T>> {
        self.objects.get(key)
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<T>> {
        self.objects.values()
    }

    pub fn by(&self, index: &Index) -> impl Iterator<Item = &Arc<T>> + use<'_, T> {
        self.index.get(index).into_iter().flatten()
    }

    /// Stores `object` unless a later version is known.
    pub fn observe(&mut self, object: T) -> Option<Changed<T>> {
        if self.is_old(&object) { None } else { self.replace(object) }
    }

    /// Stores the reply to our own write, unless a later version is known. If that version has undone the write, this
    /// still reports a change, because the watch may have shown none.
    pub fn observe_reply(&mut self, object: T) -> Option<Changed<T>> {
        if !self.is_old(&object) {
            return self.replace(object);
        }
        let after = self.get(&object.meta().key).cloned();
        (after.as_deref() != Some(&object)).then(|| Changed { before: Some(Arc::new(object)), after })
    }

    fn is_old(&self, object: &T) -> bool {
        let meta = object.meta();
        self.get(&meta.key).is_some_and(|known| known.meta().version.0 >= meta.version.0)
            || self.deleted.contains_key(&meta.uid)
    }

    /// Stores `object` whatever is known. Versions start again when etcd is restored from a backup.
    pub fn replace(&mut self, object: T) -> Option<Changed<T>> {
        let key = object.meta().key.clone();
        self.deleted.remove(&object.meta().uid);
        let after = Arc::new(object);
        let before = self.objects.insert(key.clone(), Arc::clone(&after));
        let (mut old, new) = (before.as_ref().map(|before| before.indexes()).unwrap_or_default(), after.indexes());
        if old != new {
            old.retain(|index| !new.contains(index));
            self.unindex(old, &key);
        }
        for index in new {
            let objects = self.index.entry(index).or_insert_with(|| Vec::with_capacity(1));
            match position(objects, &key) {
                Ok(place) => objects[place] = Arc::clone(&after),
                Err(place) => objects.insert(place, Arc::clone(&after)),
            }
        }
        (before.as_ref() != Some(&after)).then_some(Changed { before, after: Some(after) })
    }

    pub fn remove(&mut self, key: &Key, uid: &str, now: Time) -> Option<Changed<T>> {
        if now.since(self.pruned) > minutes(1) {
            self.deleted.retain(|_, when| now.since(*when) < minutes(15));
            self.pruned = now;
        }
        self.deleted.insert(uid.to_owned(), now);
        self.get(key).filter(|known| known.meta().uid == uid)?;
        let before = self.objects.remove(key)?;
        self.unindex(before.indexes(), key);
        Some(Changed { before: Some(before), after: None })
    }

    fn unindex(&mut self, indexes: Vec<Index>, key: &Key) {
        for index in indexes {
            let Some(objects) = self.index.get_mut(&index) else { continue };
            if let Ok(place) = position(objects, key) {
                objects.remove(place);
            }
            if objects.is_empty() {
                self.index.remove(&index);
            }
        }
    }
}

fn position<T: Object>(sorted: &[Arc<T>], key: &Key) -> Result<usize, usize> {
    sorted.binary_search_by(|object| object.meta().key.cmp(key))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::api::{fixtures::decode, node::Node};

    fn node(version: u64, instance: &str) -> Node {
        let metadata = json!({"name": "node", "uid": "uid", "resourceVersion": version.to_string()});
        decode(&json!({"metadata": metadata, "spec": {"providerID": instance}}))
    }

    #[test]
    fn a_write_that_was_undone_before_its_reply_came_is_a_change() {
        let mut store = Store::default();
        store.observe(node(1, "i-theirs"));
        assert!(store.observe(node(3, "i-theirs")).is_none());
        let changed = store.observe_reply(node(2, "i-ours")).unwrap();
        assert_eq!(changed.versions().map(|it| it.provider_id.as_str()).collect::<Vec<_>>(), ["i-ours", "i-theirs"]);
        assert!(store.observe_reply(node(3, "i-theirs")).is_none(), "the watch was merely quicker");
    }

    #[test]
    fn a_late_event_neither_undoes_a_write_nor_revives_an_object() {
        let mut store = Store::default();
        let holds = |store: &Store<Node>, id: &str| store.by(&Index::Instance(id.to_owned())).count() == 1;
        store.observe(node(1, "i-old"));
        store.observe(node(3, "i-new"));
        assert!(store.observe(node(2, "i-old")).is_none() && holds(&store, "i-new") && !holds(&store, "i-old"));
        assert!(store.observe(node(4, "i-new")).is_none(), "a heartbeat is no change");
        let indexed = store.by(&Index::Instance("i-new".to_owned())).map(|node| node.meta.version.0);
        assert_eq!(indexed.collect::<Vec<_>>(), [4], "a write through the index must carry the latest version");

        store.remove(&Key::new("", "node"), "uid", Time(0));
        assert!(store.observe(node(5, "i-new")).is_none() && !holds(&store, "i-new"));
    }
}
