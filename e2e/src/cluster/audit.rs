//! What drover asked of the API server, from its audit log.

use anyhow::Result;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Cluster;

pub(super) const LOG: &str = "audit.jsonl";

pub(super) fn policy() -> Value {
    json!({
        "apiVersion": "audit.k8s.io/v1",
        "kind": "Policy",
        "omitStages": ["RequestReceived", "ResponseStarted"],
        "rules": [{"level": "Metadata", "users": ["system:serviceaccount:kube-system:drover"]}],
    })
}

#[derive(Clone, Debug)]
pub struct ApiCall {
    pub verb: String,
    pub resource: String,
    pub uri: String,
    pub status: u16,
    pub received: Timestamp,
    /// RBAC refused it. An API server that is still starting refuses everyone, which does not count.
    pub forbidden: bool,
}

impl ApiCall {
    pub fn is_write(&self) -> bool {
        !matches!(self.verb.as_str(), "get" | "list" | "watch")
    }

    fn parse(line: &str) -> Option<Self> {
        let event: Value = serde_json::from_str(line).ok()?;
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        Some(Self {
            verb: text(&event["verb"]),
            resource: text(&event["objectRef"]["resource"]),
            uri: text(&event["requestURI"]),
            status: u16::deserialize(&event["responseStatus"]["code"]).unwrap_or_default(),
            received: Timestamp::deserialize(&event["requestReceivedTimestamp"]).ok()?,
            forbidden: event["annotations"]["authorization.k8s.io/decision"] == "forbid",
        })
    }
}

impl Cluster {
    /// Every finished request of drover's ServiceAccount, oldest first.
    pub fn drover_calls(&self) -> Result<Vec<ApiCall>> {
        let log = std::fs::read_to_string(self.sandbox.logs().join(LOG)).or_else(|error| match error.kind() {
            std::io::ErrorKind::NotFound => Ok(String::new()),
            _ => Err(error),
        })?;
        let mut calls: Vec<_> = log.lines().filter_map(ApiCall::parse).collect();
        for startup in self.startups.lock().iter() {
            calls[startup.clone()].iter_mut().for_each(|call| call.forbidden = false);
        }
        Ok(calls)
    }

    pub fn drover_writes(&self) -> Result<Vec<ApiCall>> {
        Ok(self.drover_calls()?.into_iter().filter(ApiCall::is_write).collect())
    }
}
