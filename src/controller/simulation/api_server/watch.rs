//! Watches: the changes since a resource version, as a stream of JSON lines.

use std::{collections::BTreeMap, convert::Infallible, sync::Arc, time::Duration};

use axum::body::Body;
use http::Response;
use serde_json::Value;
use tokio::{
    sync::Notify,
    time::{Instant, timeout_at},
};

use super::{ApiServer, Change, Failure, Request, Resource};

#[derive(Default)]
pub(super) struct History {
    logs: BTreeMap<Resource, Log>,
    /// A watch from an earlier version gets 410 Gone.
    oldest_version: u64,
    restarts: u32,
}

#[derive(Default)]
struct Log {
    changes: Vec<(u64, Instant, Change)>,
    has_grown: Arc<Notify>,
}

impl History {
    pub fn add(&mut self, version: u64, change: &Change) {
        let log = self.logs.entry(change.resource).or_default();
        log.changes.push((version, Instant::now(), change.clone()));
        log.has_grown.notify_waiters();
    }

    pub fn reset(&mut self, version: u64) {
        (self.oldest_version, self.restarts) = (version, self.restarts + 1);
        std::mem::take(&mut self.logs).into_values().for_each(|log| log.has_grown.notify_waiters());
    }

    fn first_after(&self, resource: Resource, version: u64) -> Option<&(u64, Instant, Change)> {
        let changes = &self.logs.get(&resource)?.changes;
        changes.get(changes.partition_point(|(stored, ..)| *stored <= version))
    }
}

pub struct Watch {
    request: Request,
    pub resource: Resource,
    /// The client has been sent every change up to this version.
    pub version: u64,
    restarts: u32,
    pub has_expired: bool,
}

pub enum Next {
    Line(String),
    /// Nothing is due until the resource changes.
    Wait(Arc<Notify>),
    /// The caller holds events back until this time.
    Hold(Instant),
    End,
}

impl ApiServer {
    pub fn watch(&self, request: Request) -> Watch {
        let (resource, version) = (request.resource.unwrap(), request.parameter("resourceVersion").parse().unwrap());
        Watch { request, resource, version, restarts: self.history.restarts, has_expired: false }
    }

    /// When the oldest change was made that a client at this version has not seen.
    pub fn oldest_unseen_change(&self, resource: Resource, version: u64) -> Option<Instant> {
        self.history.first_after(resource, version).map(|(_, time, _)| *time)
    }
}

impl Watch {
    /// A version from the future, as after a restore, is no error: the watch shows nothing until it is reached.
    pub fn next(&mut self, server: &mut ApiServer) -> Next {
        let history = &mut server.history;
        if self.has_expired || self.restarts != history.restarts {
            return Next::End;
        }
        if self.version < history.oldest_version {
            self.has_expired = true;
            return line("ERROR", &Failure::new(410, "Expired", "too old resource version").0);
        }
        while let Some((version, _, change)) = history.first_after(self.resource, self.version) {
            self.version = *version;
            let selected = |object: &Option<Arc<Value>>| object.clone().filter(|it| self.request.selects(it));
            match (selected(&change.before), selected(&change.after)) {
                (None, None) => {}
                (None, Some(after)) => return line("ADDED", &after),
                (Some(_), Some(after)) => return line("MODIFIED", &after),
                (Some(before), None) => {
                    let mut last_state = Value::clone(&before);
                    last_state["metadata"]["resourceVersion"] = version.to_string().into();
                    return line("DELETED", &last_state);
                }
            }
        }
        Next::Wait(Arc::clone(&history.logs.entry(self.resource).or_default().has_grown))
    }

    /// Streams what `next` gives until the request's `timeoutSeconds` have passed.
    pub fn into_response(self, next: impl FnMut(&mut Self) -> Next + Send + 'static) -> Response<Body> {
        let end = Instant::now() + Duration::from_secs(self.request.parameter("timeoutSeconds").parse().unwrap());
        let lines = futures::stream::unfold((self, next), move |(mut watch, mut next)| async move {
            while Instant::now() < end {
                match next(&mut watch) {
                    Next::Line(line) => return Some((Ok::<_, Infallible>(line), (watch, next))),
                    Next::Wait(has_grown) => _ = timeout_at(end, has_grown.notified()).await,
                    Next::Hold(time) => tokio::time::sleep_until(time.min(end)).await,
                    Next::End => break,
                }
            }
            None
        });
        Response::new(Body::from_stream(lines))
    }
}

fn line(kind: &str, object: &Value) -> Next {
    Next::Line(format!("{{\"type\":\"{kind}\",\"object\":{}}}\n", serde_json::to_string(object).unwrap()))
}
