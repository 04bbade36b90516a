//! The record of removed nodes: gzipped JSON in one Secret.
//!
//! It is a Secret because drover may already write those in `kube-system`. The right to write ConfigMaps there would be
//! the right to change how the cluster authenticates. Being outside the pools, the record outlasts them.

use std::{io::Read, time::Duration};

use flate2::{Compression, read::GzDecoder, write::GzEncoder};
use http::Method;
use k8s_openapi::{ByteString, api::core::v1::Secret};
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::{sync::mpsc, time::sleep};

use super::http::{Http, path};
use crate::{
    api::{builtin::SECRET, names, object::Key},
    plan::history::{self, Entry},
    process::now,
};

const DATA_KEY: &str = "removals.json.gz";
/// Far more than a full record takes, so that only a damaged one reaches it.
const LARGEST_RECORD: u64 = 16 << 20;
/// The removals of a large rollout are written together, at most this often.
const PAUSE: Duration = Duration::from_secs(2);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(30);
const MOST_PER_WRITE: usize = 1000;

pub fn key() -> Key {
    Key::new(names::SYSTEM_NAMESPACE, names::HISTORY_SECRET)
}

fn decode(secret: &Secret) -> anyhow::Result<Vec<Entry>> {
    let Some(bytes) = secret.data.as_ref().and_then(|data| data.get(DATA_KEY)) else { return Ok(Vec::new()) };
    let text = std::io::BufReader::new(GzDecoder::new(bytes.0.as_slice()).take(LARGEST_RECORD));
    serde_json::from_reader(text).map_err(|_| anyhow::anyhow!("Secret {} is damaged; delete it to start anew", key()))
}

fn encode(record: &[Entry]) -> anyhow::Result<ByteString> {
    let mut encoder = std::io::BufWriter::new(GzEncoder::new(Vec::new(), Compression::fast()));
    serde_json::to_writer(&mut encoder, record)?;
    Ok(ByteString(encoder.into_inner().map_err(std::io::IntoInnerError::into_error)?.finish()?))
}

/// The oldest entry comes first.
pub async fn read(http: &Http) -> anyhow::Result<Vec<Entry>> {
    http.find::<Secret>(SECRET, &key()).await?.as_ref().map_or(Ok(Vec::new()), decode)
}

async fn append(http: &Http, new: &[Entry]) -> anyhow::Result<()> {
    let stored = http.find::<Secret>(SECRET, &key()).await?;
    let record = history::append(stored.as_ref().map_or(Ok(Vec::new()), decode)?, new, now());
    let mut secret = json!({ "metadata": key(), "data": { DATA_KEY: encode(&record)? } });
    let (method, target) = match stored {
        Some(stored) => {
            secret["metadata"]["resourceVersion"] = stored.metadata.resource_version.into();
            (Method::PATCH, key())
        }
        None => (Method::POST, Key::new(names::SYSTEM_NAMESPACE, "")),
    };
    http.write::<IgnoredAny>(method, SECRET, &path(SECRET, &target), &secret).await?;
    Ok(())
}

/// Stores the entries in the background, so that the record never holds up a deletion.
pub async fn write_forever(http: Http, mut removals: mpsc::Receiver<Entry>) {
    let mut entries = Vec::new();
    while removals.recv_many(&mut entries, MOST_PER_WRITE).await > 0 {
        while let Err(error) = append(&http, &entries).await {
            tracing::warn!(%error, "cannot write the history of removed nodes");
            sleep(PAUSE_AFTER_FAILURE).await;
        }
        entries = Vec::new();
        sleep(PAUSE).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_entry_keeps_its_form_and_a_damaged_record_is_an_error() {
        let stored = json!([{
            "time": "2026-01-02T03:04:05Z", "namespace": "a", "pool": "b", "machine": "c", "node": "d",
            "instance": "i-1", "image": "ami-1", "ageSeconds": 7, "cause": "Repair", "message": "e",
        }]);
        let secret = |bytes| Secret { data: Some([(DATA_KEY.to_owned(), bytes)].into()), ..Secret::default() };
        let record: Vec<Entry> = serde_json::from_value(stored.clone()).unwrap();
        assert_eq!(json!(decode(&secret(encode(&record).unwrap())).unwrap()), stored);
        assert!(decode(&secret(ByteString(b"damaged".to_vec()))).is_err());
    }
}
