//! Whether the API server is in sight, since when, and which version it is.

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
/// A longer silence means that the server was away, or that this process was.
const LONGEST_SILENCE: Duration = seconds(20);

#[derive(Default)]
pub struct Contact(Mutex<State>);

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
    fn is_in_sight(&self) -> bool {
        self.last_answer.is_some_and(|at| now().since(at) <= LONGEST_SILENCE)
    }
}

impl Contact {
    pub fn version(&self) -> Option<KubeVersion> {
        self.0.lock().version.clone()
    }

    pub fn is_in_sight(&self) -> bool {
        self.0.lock().is_in_sight()
    }

    /// When the unbroken contact began: now, while there is none.
    pub fn since(&self) -> Time {
        let state = self.0.lock();
        if state.is_in_sight() { state.since } else { now() }
    }

    /// Starts the clock again, because events may have been missed.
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
        if !state.is_in_sight() {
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
