//! The health and metrics endpoints.

use std::sync::{
    Arc, Weak,
    atomic::{AtomicBool, Ordering},
};

use axum::{
    Router,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    response::IntoResponse,
    routing::get,
};
use parking_lot::Mutex;

use super::gauges;
use crate::{
    kube::{api_health::ApiHealth, cache::Cache},
    process::metrics::METRICS,
};

#[derive(Default)]
pub struct Health {
    pub(super) api_health: Arc<ApiHealth>,
    pub(super) is_standing_by: AtomicBool,
    /// The leader's cache, once it has synced.
    cache: Mutex<Weak<Cache>>,
}

/// Marks the process as leader until it is dropped.
pub(super) struct Leading<'a>(&'a Health);

impl Drop for Leading<'_> {
    fn drop(&mut self) {
        *self.0.cache.lock() = Weak::new();
    }
}

impl Health {
    pub(super) fn lead(&self, cache: &Arc<Cache>) -> Leading<'_> {
        *self.cache.lock() = Arc::downgrade(cache);
        Leading(self)
    }
}

pub fn probes(health: Arc<Health>) -> Router {
    Router::new().route("/healthz", get(liveness)).route("/readyz", get(readiness)).with_state(health)
}

pub fn metrics(health: Arc<Health>) -> Router {
    Router::new().route("/metrics", get(scrape)).with_state(health)
}

/// An API server that is down does not fail this, because restarting drover would only delay its recovery.
async fn liveness(State(health): State<Arc<Health>>) -> (StatusCode, String) {
    match health.api_health.lasting_refusal() {
        Some(why) => (StatusCode::SERVICE_UNAVAILABLE, why + "\n"),
        None => (StatusCode::OK, "ok\n".to_owned()),
    }
}

/// A standby counts as ready, because otherwise a rolling update of drover's Deployment could never finish.
async fn readiness(State(health): State<Arc<Health>>) -> (StatusCode, &'static str) {
    if !health.api_health.is_reachable() {
        (StatusCode::SERVICE_UNAVAILABLE, "cannot reach the API server\n")
    } else if health.cache.lock().strong_count() > 0 || health.is_standing_by.load(Ordering::Relaxed) {
        (StatusCode::OK, "ok\n")
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, "starting; the log says what it waits for\n")
    }
}

async fn scrape(State(health): State<Arc<Health>>) -> Result<impl IntoResponse, StatusCode> {
    // The lock is held throughout, so that one scrape does not clear the gauges while another reads them.
    let leader = health.cache.lock();
    gauges::measure(leader.upgrade().as_deref());
    let text = METRICS.render().map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
    Ok(([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text))
}
