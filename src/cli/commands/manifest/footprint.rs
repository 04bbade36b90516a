//! Estimates the memory that a document would take, without building it.

use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};

/// A `serde_json::Value`, with the spare room of the list that holds it.
pub const SCALAR: usize = 64;
/// A map allocates room for eleven entries at once.
const MAP: usize = 640;
const LIST: usize = 128;
/// The YAML parser remembers each key until its map ends, which adds up only in a map with more entries than this.
const LARGE_MAP: usize = 1000;
const REMEMBERED_KEY: usize = 256;

/// In bytes.
pub struct Footprint(pub usize);

/// The most that a file of this length may take. A backup takes up to ten times its length, while a list of digits or
/// of tiny maps takes from 30 to 100 times.
pub fn budget(length: usize) -> usize {
    length.saturating_mul(16).saturating_add(16 << 20).min(512 << 20)
}

impl FromIterator<Self> for Footprint {
    fn from_iter<I: IntoIterator<Item = Self>>(parts: I) -> Self {
        Self(parts.into_iter().map(|part| part.0).sum())
    }
}

impl<'de> Deserialize<'de> for Footprint {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Estimator).map(|contents| Self(SCALAR + contents))
    }
}

/// Gives the bytes that a value allocates.
struct Estimator;

impl<'de> Visitor<'de> for Estimator {
    type Value = usize;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("any value")
    }

    fn visit_unit<E>(self) -> Result<usize, E> {
        Ok(0)
    }

    fn visit_none<E>(self) -> Result<usize, E> {
        Ok(0)
    }

    fn visit_bool<E>(self, _: bool) -> Result<usize, E> {
        Ok(0)
    }

    fn visit_i64<E>(self, _: i64) -> Result<usize, E> {
        Ok(0)
    }

    fn visit_u64<E>(self, _: u64) -> Result<usize, E> {
        Ok(0)
    }

    fn visit_f64<E>(self, _: f64) -> Result<usize, E> {
        Ok(0)
    }

    fn visit_str<E>(self, text: &str) -> Result<usize, E> {
        Ok(text.len())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<usize, A::Error> {
        let mut total = 0;
        while let Some(Footprint(item)) = items.next_element()? {
            total += item;
        }
        Ok(if total == 0 { 0 } else { LIST + total })
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<usize, A::Error> {
        let (mut total, mut count) = (0, 0);
        while let Some((key, Footprint(value))) = entries.next_entry::<String, _>()? {
            total += SCALAR / 2 + key.len() + value + if count < LARGE_MAP { 0 } else { REMEMBERED_KEY };
            count += 1;
        }
        Ok(if total == 0 { 0 } else { MAP + total })
    }
}
