//! Leader election on upstream's Lease, by the rules of client-go: every change is a compare-and-swap,
//! and expiry is measured on the observer's own clock, so clocks need not agree.

use std::time::Duration;

use http::Method;
use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
};
use kube::{Client, core::ObjectMeta};
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use super::{
    api_health::ApiHealth,
    http::{ApiError, Http, path},
};
use crate::{
    api::{builtin::LEASE, names, object::Key},
    process::{clock, fence::Fence, random},
};

const DURATION_SECONDS: i32 = 15;
/// A leader stops acting this long after its last renewal: five seconds before another may start.
const ACT_FOR: Duration = Duration::from_secs(10);
const RENEW_EVERY: Duration = Duration::from_secs(2);
const WATCH_EVERY: Duration = Duration::from_millis(500);
/// A request that hangs is given up in time for another before the right to act lapses.
const REQUEST_DEADLINE: Duration = Duration::from_secs(4);

pub struct Election {
    /// The election has its own client, so that a busy controller cannot delay the renewal.
    http: Http,
    key: Key,
    identity: String,
}

fn holder(lease: &Lease) -> &str {
    lease.spec.as_ref().and_then(|spec| spec.holder_identity.as_deref()).unwrap_or_default()
}

impl Election {
    pub fn new(client: Client, namespace: &str) -> Self {
        let host = std::env::var("HOSTNAME").unwrap_or_default();
        let identity = format!("{}{host}_{:016x}", names::LEASE_HOLDER_PREFIX, random::below(usize::MAX));
        Self {
            http: Http::new(client, Fence::unlimited()).with_deadline(REQUEST_DEADLINE),
            key: Key::new(namespace, names::LEASE),
            identity,
        }
    }

    async fn store(&self, lease: Option<Lease>, spec: LeaseSpec) -> Result<Lease, ApiError> {
        let (method, key, metadata) = match lease {
            Some(lease) => (Method::PUT, self.key.clone(), lease.metadata),
            None => {
                let metadata = ObjectMeta { name: Some(self.key.name.clone()), ..ObjectMeta::default() };
                (Method::POST, Key::new(&self.key.namespace, ""), metadata)
            }
        };
        self.http.write(method, LEASE, &path(LEASE, &key), &json!(Lease { metadata, spec: Some(spec) })).await
    }

    async fn claim(&self, lease: Option<Lease>, fence: &Fence) -> Result<Lease, ApiError> {
        let (began, time) = (Instant::now(), MicroTime(clock::timestamp()));
        let mut spec = lease.as_ref().and_then(|lease| lease.spec.clone()).unwrap_or_default();
        if spec.holder_identity.as_ref() != Some(&self.identity) {
            spec.holder_identity = Some(self.identity.clone());
            spec.acquire_time = Some(time.clone());
            spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
        }
        (spec.renew_time, spec.lease_duration_seconds) = (Some(time), Some(DURATION_SECONDS));
        let stored = self.store(lease, spec).await?;
        fence.allow_until(began + ACT_FOR);
        Ok(stored)
    }

    /// Returns the Lease once this process leads. `on_standby` is called while another is seen to.
    pub async fn win(&self, fence: &Fence, health: &ApiHealth, on_standby: impl Fn()) -> Lease {
        let mut observed: Option<(Option<LeaseSpec>, Instant)> = None;
        loop {
            let attempt = async {
                let lease = self.http.find::<Lease>(LEASE, &self.key).await?;
                if let Some(lease) =
                    lease.as_ref().filter(|lease| ![self.identity.as_str(), ""].contains(&holder(lease)))
                {
                    if observed.is_none() {
                        tracing::info!(leader = holder(lease), "standing by");
                    }
                    let (_, since) =
                        observed.take().filter(|(spec, _)| *spec == lease.spec).unwrap_or((None, Instant::now()));
                    observed = Some((lease.spec.clone(), since));
                    let seconds =
                        lease.spec.as_ref().and_then(|spec| spec.lease_duration_seconds).unwrap_or(DURATION_SECONDS);
                    if since.elapsed() < Duration::from_secs(seconds.unsigned_abs().into()) {
                        on_standby();
                        return Ok(None);
                    }
                } else if lease.is_none()
                    && observed.as_ref().is_some_and(|(_, since)| since.elapsed() < ACT_FOR + RENEW_EVERY * 2)
                {
                    // Somebody deleted the Lease, and its holder may not have noticed.
                    return Ok(None);
                }
                self.claim(lease, fence).await.map(Some)
            };
            match attempt.await {
                Ok(Some(lease)) => return lease,
                Err(error) if error.code().is_some_and(|code| code != 409) => {
                    if error.is_refusal() {
                        health.note_refusal(format!("cannot take part in the election: {error}"));
                    }
                    tracing::warn!(lease = %self.key, %error, "cannot take part in the election");
                    sleep(RENEW_EVERY).await;
                }
                _ => sleep(WATCH_EVERY).await,
            }
        }
    }

    /// Renews until another has taken the Lease. While renewals fail the fence lapses, and nothing is changed.
    pub async fn hold(&self, won: Lease, fence: &Fence) {
        // The Lease is read again only after a failure, so that a slow API server can still renew it in time.
        let mut last_written = Some(won);
        loop {
            sleep(RENEW_EVERY).await;
            let attempt = async {
                let lease = match last_written.take() {
                    Some(lease) => Some(lease),
                    None => self.http.find::<Lease>(LEASE, &self.key).await?,
                };
                match lease.filter(|lease| holder(lease) == self.identity) {
                    Some(lease) => self.claim(Some(lease), fence).await.map(Some),
                    None => Ok(None),
                }
            };
            match attempt.await {
                Ok(None) => return fence.revoke(),
                Ok(renewed) => last_written = renewed,
                Err(error) => {
                    // Another process may have changed the Lease, so nothing is done until it has been read.
                    if error.is_conflict() {
                        fence.revoke();
                    }
                    tracing::warn!(%error, "cannot renew the Lease");
                }
            }
        }
    }

    /// Lets a standby take over at once.
    pub async fn resign(&self) {
        let attempt = async {
            loop {
                let lease = self.http.find::<Lease>(LEASE, &self.key).await?;
                let Some(lease) = lease.filter(|lease| holder(lease) == self.identity) else { return Ok(()) };
                let spec = LeaseSpec { holder_identity: Some(String::new()), ..lease.spec.clone().unwrap_or_default() };
                // A renewal that was cut short may still land first.
                match self.store(Some(lease), spec).await {
                    Err(error) if error.is_conflict() => {}
                    outcome => return outcome.map(drop),
                }
            }
        };
        if !matches!(timeout(2 * REQUEST_DEADLINE, attempt).await, Ok(Ok::<_, ApiError>(()))) {
            tracing::warn!("cannot release the Lease; a standby takes over when it expires");
        }
    }
}
