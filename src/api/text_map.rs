//! Labels, annotations and tags. A fleet has thousands of these maps, each small and with much the same text.
//!
//! A `BTreeMap` takes over 500 bytes for its first entry, and a copy of every string.

use std::{
    borrow::Cow,
    cell::RefCell,
    collections::BTreeMap,
    fmt,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    iter, slice,
    sync::Arc,
};

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

type Entry = (Arc<String>, Arc<String>);

/// Sorted by key.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct TextMap(Vec<Entry>);

const RECENT_SLOTS: usize = 1024;
const LONGEST_SHARED: usize = 128;

/// An equal string that was seen lately, else this one. A newcomer takes the slot, so nothing needs cleaning up.
fn shared(text: String) -> Arc<String> {
    thread_local!(static RECENT: RefCell<Vec<Option<Arc<String>>>> = RefCell::new(vec![None; RECENT_SLOTS]));
    if text.len() > LONGEST_SHARED {
        return Arc::new(text);
    }
    let slot = BuildHasherDefault::<DefaultHasher>::default().hash_one(&text) as usize % RECENT_SLOTS;
    RECENT.with_borrow_mut(|recent| {
        let known = recent[slot].take().filter(|known| **known == text);
        Arc::clone(recent[slot].insert(known.unwrap_or_else(|| Arc::new(text))))
    })
}

impl TextMap {
    pub const fn new() -> Self {
        Self(Vec::new())
    }

    fn place(&self, key: &str) -> Result<usize, usize> {
        self.0.binary_search_by(|(known, _)| known.as_str().cmp(key))
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, key: &str) -> Option<&String> {
        Some(&self.0[self.place(key).ok()?].1)
    }

    pub fn contains_key(&self, key: &str) -> bool {
        self.place(key).is_ok()
    }

    pub fn iter(&self) -> <&Self as IntoIterator>::IntoIter {
        self.into_iter()
    }

    pub fn keys(&self) -> impl Iterator<Item = &String> {
        self.iter().map(|(key, _)| key)
    }

    pub fn insert(&mut self, key: String, value: String) {
        match self.place(&key) {
            Ok(place) => self.0[place].1 = shared(value),
            Err(place) => self.0.insert(place, (shared(key), shared(value))),
        }
    }

    pub fn insert_if_absent(&mut self, key: &str, value: &str) {
        if !self.contains_key(key) {
            self.insert(key.to_owned(), value.to_owned());
        }
    }

    pub fn remove(&mut self, key: &str) -> Option<String> {
        Some(Arc::unwrap_or_clone(self.0.remove(self.place(key).ok()?).1))
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&String, &String) -> bool) {
        self.0.retain(|(key, value)| keep(key, value));
    }
}

impl From<BTreeMap<String, String>> for TextMap {
    fn from(sorted: BTreeMap<String, String>) -> Self {
        let mut entries = Vec::with_capacity(sorted.len());
        entries.extend(sorted.into_iter().map(|(key, value)| (shared(key), shared(value))));
        Self(entries)
    }
}

impl<const N: usize> From<[(String, String); N]> for TextMap {
    fn from(pairs: [(String, String); N]) -> Self {
        Self::from_iter(pairs)
    }
}

impl FromIterator<(String, String)> for TextMap {
    fn from_iter<Pairs: IntoIterator<Item = (String, String)>>(pairs: Pairs) -> Self {
        BTreeMap::from_iter(pairs).into()
    }
}

impl Extend<(String, String)> for TextMap {
    fn extend<Pairs: IntoIterator<Item = (String, String)>>(&mut self, pairs: Pairs) {
        pairs.into_iter().for_each(|(key, value)| self.insert(key, value));
    }
}

impl<'a> IntoIterator for &'a TextMap {
    type Item = (&'a String, &'a String);
    type IntoIter = iter::Map<slice::Iter<'a, Entry>, fn(&'a Entry) -> Self::Item>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.iter().map(|(key, value)| (key, value))
    }
}

impl IntoIterator for TextMap {
    type Item = (String, String);
    type IntoIter = iter::Map<std::vec::IntoIter<Entry>, fn(Entry) -> Self::Item>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter().map(|(key, value)| (Arc::unwrap_or_clone(key), Arc::unwrap_or_clone(value)))
    }
}

impl fmt::Debug for TextMap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self).finish()
    }
}

impl Serialize for TextMap {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self)
    }
}

impl<'de> Deserialize<'de> for TextMap {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        BTreeMap::deserialize(deserializer).map(Self::from)
    }
}

impl JsonSchema for TextMap {
    fn schema_name() -> Cow<'static, str> {
        "TextMap".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        BTreeMap::<String, String>::json_schema(generator)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    proptest! {
        #[test]
        fn behaves_as_a_sorted_map(edits in prop::collection::vec((0..4, "[a-c]{0,2}", "[x-z]?"), 0..40)) {
            let (mut map, mut model) = (TextMap::new(), BTreeMap::new());
            for (edit, key, value) in edits {
                match edit {
                    0 => prop_assert_eq!(map.remove(&key), model.remove(&key)),
                    1 => {
                        map.insert_if_absent(&key, &value);
                        model.entry(key).or_insert(value);
                    }
                    2 => prop_assert_eq!(map.get(&key), model.get(&key)),
                    _ => {
                        map.insert(key.clone(), value.clone());
                        model.insert(key, value);
                    }
                }
            }
            prop_assert!(map.iter().eq(&model));
            prop_assert_eq!(json!(map), json!(model));
            prop_assert_eq!(serde_json::from_value::<TextMap>(json!(model)).unwrap(), map);
        }
    }

    #[test]
    fn equal_text_is_held_once() {
        let [a, b] = [(); 2].map(|()| TextMap::from([("pool".to_owned(), "web".to_owned())]));
        assert!(std::ptr::eq(a.get("pool").unwrap(), b.get("pool").unwrap()));
    }
}
