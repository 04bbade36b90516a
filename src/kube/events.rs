//! Events. They are logged at once and written in the background: losing one must not hold anything up.

use std::collections::HashMap;

use http::Method;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::http::{Http, path};
use crate::{
    api::{
        builtin::EVENT,
        object::{Key, Object},
        problem::shortened,
        time::{Time, minutes},
    },
    plan::Event,
    process::now,
};

const BACKLOG: usize = 256;

pub struct EventRecorder(mpsc::Sender<Value>);

impl EventRecorder {
    /// The caller must run the returned future, which sends the Events to the API server.
    pub fn new(http: Http) -> (Self, impl Future<Output = ()>) {
        let (sender, receiver) = mpsc::channel(BACKLOG);
        (Self(sender), write_forever(http, receiver))
    }

    pub fn record<K: Object>(&self, object: &K, events: impl IntoIterator<Item = Event>) {
        let (kind, meta) = (K::KIND.name, object.meta());
        for event in events {
            let (severity, cause) = match event {
                Event::Normal(cause) => {
                    tracing::info!(kind, object = %meta.key, reason = cause.reason.as_str(), "{cause}");
                    ("Normal", cause)
                }
                Event::Warning(cause) => {
                    tracing::warn!(kind, object = %meta.key, reason = cause.reason.as_str(), "{cause}");
                    ("Warning", cause)
                }
            };
            let _ = self.0.try_send(json!({
                "metadata": { "namespace": meta.key.namespace, "generateName": format!("{}-", meta.name().chars().take(50).collect::<String>().trim_end_matches('.')) },
                "involvedObject": {
                    "apiVersion": K::KIND.api_version,
                    "kind": kind,
                    "namespace": meta.key.namespace,
                    "name": meta.key.name,
                    "uid": meta.uid,
                },
                "type": severity,
                "reason": cause.reason,
                "message": shortened(&cause.message, 1000),
                "source": { "component": "drover" },
                "count": 1,
            }));
        }
    }
}

async fn write_forever(http: Http, mut events: mpsc::Receiver<Value>) {
    let mut recent_warnings: HashMap<String, Time> = HashMap::new();
    while let Some(mut event) = events.recv().await {
        recent_warnings.retain(|_, at| now().since(*at) < minutes(10));
        if event["type"] == "Warning" {
            let text = event.to_string();
            if recent_warnings.contains_key(&text) {
                continue;
            }
            recent_warnings.insert(text, now());
        }
        event["firstTimestamp"] = json!(now());
        event["lastTimestamp"] = json!(now());
        let collection = path(EVENT, &Key::new(event["metadata"]["namespace"].as_str().unwrap_or_default(), ""));
        if let Err(error) = http.write::<IgnoredAny>(Method::POST, EVENT, &collection, &event).await {
            tracing::debug!(%error, "cannot write an Event");
        }
    }
}
