//! Whether the API server and its etcd are reachable, since when, and which version the server is.

use std::{collections::BTreeMap, convert::Infallible, time::Duration};

use kube::core::ListMeta;
use parking_lot::Mutex;
use serde::Deserialize;
use tokio::{sync::Notify, time::sleep};

use super::http::{ApiError, Http};
use crate::{
    api::{
        time::{Time, seconds},
        version::KubeVersion,
    },
    process::now,
};

const PROBE_EVERY: Duration = seconds(5);
/// A longer gap between answers means that the server was down, or that this process was suspended.
const LONGEST_SILENCE: Duration = seconds(20);

/// A refused watch is tried again within this time, so a longer gap means that it works again.
const REFUSAL_REPEATS_WITHIN: Duration = seconds(50);
/// Shorter runs are normal while drover is being installed, or the API server is starting.
const REFUSALS_COUNT_AFTER: Duration = seconds(15);

const VERSION_COUNTS_FOR: Duration = seconds(120);
/// The API server tells its version and keeps its watches open even while etcd is down, but it needs etcd for a list.
/// This one is of a Node that does not exist, so it costs little, and its resource version is etcd's current revision.
const EMPTY_LIST: &str = "/api/v1/nodes?fieldSelector=metadata.name%3Ddrover-health-probe";

#[derive(Default)]
pub struct ApiHealth {
    state: Mutex<State>,
    restore: Notify,
}

#[derive(Default)]
struct State {
    /// Each minor version that a server has given lately, with when it last did.
    minors: BTreeMap<u16, Time>,
    since: Time,
    last_answer: Option<Time>,
    is_failing: bool,
    revision: u64,
    refusals: Option<Refusals>,
}

/// A run of refused requests without which the controller can do nothing.
struct Refusals {
    first: Time,
    last: Time,
    why: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct VersionInfo {
    minor: String,
    /// The older version that the server behaves as, if it was started with `--emulated-version`.
    emulation_minor: Option<String>,
}

#[derive(Deserialize)]
struct List {
    metadata: ListMeta,
}

impl Refusals {
    fn is_ongoing(&self) -> bool {
        now().since(self.last) <= REFUSAL_REPEATS_WITHIN
    }
}

impl State {
    fn has_been_silent(&self) -> bool {
        self.last_answer.is_some_and(|at| now().since(at) > LONGEST_SILENCE)
    }

    fn is_reachable(&self) -> bool {
        self.last_answer.is_some() && !self.is_failing && !self.has_been_silent()
    }
}

impl ApiHealth {
    /// The lowest version seen lately, because a kubelet must not be newer than any of the cluster's API servers.
    pub fn version(&self) -> Option<KubeVersion> {
        let minor = *self.state.lock().minors.keys().next()?;
        Some(KubeVersion { minor: minor.into(), patch: 0, suffix: String::new() })
    }

    pub fn is_reachable(&self) -> bool {
        self.state.lock().is_reachable()
    }

    /// Since when the API server has been reachable without a break. While it is unreachable, this is the present time.
    pub fn since(&self) -> Time {
        let state = self.state.lock();
        if state.is_reachable() { state.since } else { now() }
    }

    /// Restarts the period that [`Self::since`] gives, because watch events may have been missed.
    pub fn interrupt(&self) {
        self.state.lock().since = now();
    }

    pub fn note_refusal(&self, why: String) {
        let mut state = self.state.lock();
        let earlier = state.refusals.take().filter(Refusals::is_ongoing);
        state.refusals = Some(Refusals { first: earlier.map_or(now(), |it| it.first), last: now(), why });
    }

    /// Why the controller cannot work although the API server answers, if it cannot.
    pub fn lasting_refusal(&self) -> Option<String> {
        let state = self.state.lock();
        let is_lasting = |it: &&Refusals| it.is_ongoing() && it.last.since(it.first) >= REFUSALS_COUNT_AFTER;
        state.refusals.as_ref().filter(is_lasting).map(|it| it.why.clone())
    }

    /// Returns when etcd may have been restored from a backup. The caches must then be dropped: they may be ahead of
    /// etcd, and a watch that resumes from a version in the future delivers nothing.
    ///
    /// It also returns during a long outage. Otherwise a reconciler could reach the restored server before the next
    /// probe does, and write what it decided from the old cache.
    pub async fn etcd_may_be_restored(&self) {
        tokio::select! {
            biased;
            () = self.restore.notified() => {}
            () = self.next_long_outage() => {}
        }
    }

    /// An outage that is already under way does not count, because no cache can be filled during it.
    async fn next_long_outage(&self) {
        while !self.is_reachable() {
            sleep(PROBE_EVERY).await;
        }
        while !self.state.lock().has_been_silent() {
            sleep(PROBE_EVERY).await;
        }
    }

    pub async fn probe_forever(&self, http: &Http) -> Infallible {
        loop {
            let answer = probe(http).await;
            let pause = if answer.is_ok() { PROBE_EVERY } else { seconds(1) };
            match answer {
                Ok((info, revision)) => self.answered(&info, revision),
                Err(error) => {
                    if !std::mem::replace(&mut self.state.lock().is_failing, true) || self.version().is_none() {
                        tracing::warn!(%error, "cannot reach the API server");
                    }
                }
            }
            sleep(pause).await;
        }
    }

    fn answered(&self, info: &VersionInfo, revision: Option<u64>) {
        let mut state = self.state.lock();
        if !state.is_reachable() {
            state.since = now();
        }
        // A restore takes the revision back. After a long silence, new writes may already have made up the difference.
        if revision.is_some_and(|revision| revision < state.revision) || state.has_been_silent() {
            self.restore.notify_waiters();
        }
        (state.last_answer, state.is_failing) = (Some(now()), false);
        state.revision = revision.unwrap_or(state.revision);
        // Hosted control planes write "34+".
        let minor = info
            .emulation_minor
            .as_ref()
            .unwrap_or(&info.minor)
            .trim_end_matches(|c: char| !c.is_ascii_digit())
            .parse::<u16>();
        match minor {
            Ok(minor) => {
                state.minors.retain(|_, seen| now().since(*seen) < VERSION_COUNTS_FOR);
                state.minors.insert(minor, now());
            }
            Err(_) => tracing::warn!(minor = info.minor, "cannot read the API server's version"),
        }
    }
}

/// The server's version and etcd's revision.
async fn probe(http: &Http) -> Result<(VersionInfo, Option<u64>), ApiError> {
    let info = http.get("/version").await?;
    match http.get::<List>(EMPTY_LIST).await {
        Ok(list) => Ok((info, list.metadata.resource_version.and_then(|version| version.parse().ok()))),
        // The watch of Nodes reports a missing permission, and says how to grant it.
        Err(error) if error.is_refusal() => Ok((info, None)),
        Err(error) => Err(error),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::process::clock;

    #[tokio::test(start_paused = true)]
    async fn the_version_is_the_lowest_that_any_server_has_lately_behaved_as() {
        clock::SIMULATED.set(Some((jiff::Timestamp::UNIX_EPOCH, tokio::time::Instant::now())));
        let health = ApiHealth::default();
        let after = |answer| {
            health.answered(&serde_json::from_value(answer).unwrap(), None);
            health.version().unwrap().minor
        };
        assert_eq!(after(json!({"minor": "34", "emulationMinor": "33"})), 33);
        assert_eq!(after(json!({"minor": "34+"})), 33);
        sleep(VERSION_COUNTS_FOR).await;
        assert_eq!(after(json!({"minor": "34+"})), 34);
    }

    #[tokio::test(start_paused = true)]
    async fn the_caches_are_dropped_once_during_a_long_outage() {
        clock::SIMULATED.set(Some((jiff::Timestamp::UNIX_EPOCH, tokio::time::Instant::now())));
        let health = ApiHealth::default();
        let drops_within = async |limit| tokio::time::timeout(limit, health.etcd_may_be_restored()).await.is_ok();
        health.answered(&serde_json::from_value(json!({"minor": "34"})).unwrap(), Some(7));
        assert!(!drops_within(seconds(15)).await, "a short outage keeps them");
        assert!(drops_within(seconds(15)).await);
        assert!(!drops_within(seconds(600)).await, "the same outage does not count twice");
    }
}
