//! Waiting on conditions.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};

/// Long enough for a busy machine. Only a failing test waits it out.
pub const PATIENCE: Duration = Duration::from_secs(120);
const POLL: Duration = Duration::from_millis(200);

/// Repeats `check` until it succeeds. Its last error, which should show what it saw, explains a time-out.
/// An error from `hope` ends the wait at once.
pub async fn until<T>(
    what: &str,
    patience: Duration,
    hope: impl Fn() -> Result<()>,
    mut check: impl AsyncFnMut() -> Result<T>,
) -> Result<T> {
    let start = Instant::now();
    loop {
        hope().with_context(|| format!("while waiting until {what}"))?;
        match tokio::time::timeout(patience, check()).await.unwrap_or_else(|elapsed| Err(elapsed.into())) {
            Ok(value) => return Ok(value),
            Err(error) if start.elapsed() > patience => {
                return Err(error.context(format!("gave up after {patience:?} of waiting until {what}")));
            }
            Err(_) => tokio::time::sleep(POLL).await,
        }
    }
}

/// Checks again and again for `period`, to show that something does not happen.
pub async fn throughout(what: &str, period: Duration, mut check: impl AsyncFnMut() -> Result<()>) -> Result<()> {
    let start = Instant::now();
    loop {
        check().await.with_context(|| format!("after {:.1?}, it no longer held that {what}", start.elapsed()))?;
        if start.elapsed() > period {
            return Ok(());
        }
        tokio::time::sleep(POLL).await;
    }
}
