//! Whether the API server is reachable, since when, and which version it is.

use std::time::Duration;

use parking_lot::Mutex;
use serde::Deserialize;
use tokio::time::sleep;

use super::http::Http;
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

#[derive(Default)]
pub struct ApiHealth(Mutex<State>);

#[derive(Default)]
struct State {
    version: Option<KubeVersion>,
    since: Time,
    last_answer: Option<Time>,
}

#[derive(Deserialize)]
struct VersionInfo {
    minor: String,
}

impl State {
    fn is_reachable(&self) -> bool {
        self.last_answer.is_some_and(|at| now().since(at) <= LONGEST_SILENCE)
    }
}

impl ApiHealth {
    pub fn version(&self) -> Option<KubeVersion> {
        self.0.lock().version.clone()
    }

    pub fn is_reachable(&self) -> bool {
        self.0.lock().is_reachable()
    }

    /// Since when the API server has been reachable without a break. While it is unreachable, this is the present time.
    pub fn since(&self) -> Time {
        let state = self.0.lock();
        if state.is_reachable() { state.since } else { now() }
    }

    /// Restarts the period that [`Self::since`] gives, because watch events may have been missed.
    pub fn interrupt(&self) {
        self.0.lock().since = now();
    }

    pub async fn probe_forever(&self, http: &Http) {
        loop {
            let answer = http.get::<VersionInfo>("/version").await;
            let pause = if answer.is_ok() { PROBE_EVERY } else { seconds(1) };
            match answer {
                Ok(info) => self.answered(&info),
                Err(error) => {
                    if self.0.lock().last_answer.take().is_some() || self.version().is_none() {
                        tracing::warn!(%error, "cannot reach the API server");
                    }
                }
            }
            sleep(pause).await;
        }
    }

    fn answered(&self, info: &VersionInfo) {
        let mut state = self.0.lock();
        if !state.is_reachable() {
            state.since = now();
        }
        state.last_answer = Some(now());
        // Hosted control planes write "34+".
        let minor = info.minor.trim_end_matches(|c: char| !c.is_ascii_digit()).parse::<u16>();
        match minor {
            Ok(minor) => state.version = Some(KubeVersion { minor: minor.into(), patch: 0, suffix: String::new() }),
            Err(_) => tracing::warn!(minor = info.minor, "cannot read the API server's version"),
        }
    }
}
