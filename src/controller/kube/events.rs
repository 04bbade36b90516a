//! Events. They are logged at once and written in the background: losing one must not hold anything up.

use std::collections::HashMap;

use http::Method;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::{
    history,
    http::{Http, path},
};
use crate::{
    api::{
        builtin::EVENT,
        machine::Machine,
        object::{Key, Kind, Object},
        problem::shortened,
        time::{Time, minutes},
    },
    plan::{
        Event,
        history::{Entry, NodeChange},
    },
    process::{
        metrics::{METRICS, labels},
        now,
    },
};

/// Enough for one Event on each of a thousand nodes that join or leave together.
const BACKLOG: usize = 2048;

pub struct EventRecorder {
    events: mpsc::Sender<Unwritten>,
    removals: mpsc::Sender<Entry>,
}

/// The object that an Event is about.
pub struct Subject {
    pub kind: Kind,
    pub key: Key,
    pub uid: String,
}

struct Unwritten(Subject, Event);

impl Subject {
    fn of<K: Object>(object: &K) -> Self {
        Self { kind: K::KIND, key: object.meta().key.clone(), uid: object.meta().uid.clone() }
    }
}

impl EventRecorder {
    /// The caller must run the returned future, which sends the Events and the history to the API server.
    pub fn new(http: Http) -> (Self, impl Future<Output = ()>) {
        let ((events, unwritten), (removals, unstored)) = (mpsc::channel(BACKLOG), mpsc::channel(BACKLOG));
        let write = async move {
            futures::join!(write_forever(http.clone(), unwritten), history::write_forever(http, unstored));
        };
        (Self { events, removals }, write)
    }

    pub fn record<K: Object>(&self, object: &K, events: impl IntoIterator<Item = Event>) {
        events.into_iter().for_each(|event| self.record_on(Subject::of(object), event));
    }

    pub fn record_on(&self, subject: Subject, event: Event) {
        let (kind, object) = (subject.kind.name, &subject.key);
        match &event {
            Event::Normal(cause) => tracing::info!(kind, %object, reason = cause.reason.as_str(), "{cause}"),
            Event::Warning(cause) => tracing::warn!(kind, %object, reason = cause.reason.as_str(), "{cause}"),
        }
        let _ = self.events.try_send(Unwritten(subject, event));
    }

    /// Gives a node's start or end one log line and one Event, and adds an end to the history.
    pub fn record_node_change(&self, subject: &Machine, change: NodeChange) {
        let Entry { namespace, pool, machine, node, instance, image, age_seconds, cause, message, .. } = change.entry();
        let event = change.cause();
        let reason = event.reason.as_str();
        tracing::info!(reason, namespace, pool, machine, node, instance, image, age_seconds, cause, "{message}");
        let _ = self.events.try_send(Unwritten(Subject::of(subject), Event::Normal(event)));
        if let NodeChange::Removed(entry) = change {
            METRICS.nodes_removed.get_or_create(&labels([("cause", &entry.cause)])).inc();
            let _ = self.removals.try_send(entry);
        }
    }
}

impl Unwritten {
    /// Kubernetes keeps the Events of a Node, which has no namespace, in `default`.
    fn namespace(&self) -> &str {
        Some(self.0.key.namespace.as_str()).filter(|name| !name.is_empty()).unwrap_or("default")
    }

    fn document(&self) -> Value {
        let Self(Subject { kind, key, uid }, event) = self;
        let (severity, cause) = match event {
            Event::Normal(cause) => ("Normal", cause),
            Event::Warning(cause) => ("Warning", cause),
        };
        let stem: String = key.name.chars().take(50).collect();
        json!({
            "metadata": { "namespace": self.namespace(), "generateName": format!("{}-", stem.trim_end_matches('.')) },
            "involvedObject": {
                "apiVersion": kind.api_version,
                "kind": kind.name,
                "namespace": key.namespace,
                "name": key.name,
                "uid": uid,
            },
            "type": severity,
            "reason": cause.reason,
            "message": shortened(&cause.message, 1000),
            "source": { "component": "drover" },
            "count": 1,
        })
    }
}

async fn write_forever(http: Http, mut events: mpsc::Receiver<Unwritten>) {
    let mut recent_warnings: HashMap<String, Time> = HashMap::new();
    while let Some(unwritten) = events.recv().await {
        let mut event = unwritten.document();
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
        let collection = path(EVENT, &Key::new(unwritten.namespace(), ""));
        if let Err(error) = http.write::<IgnoredAny>(Method::POST, EVENT, &collection, &event).await {
            tracing::debug!(%error, "cannot write an Event");
        }
    }
}
