//! How long to wait after a failure. The only file that imports `backoff`.

use std::time::Duration;

use backoff::{ExponentialBackoff, ExponentialBackoffBuilder, backoff::Backoff};

const LONGEST: Duration = Duration::from_secs(20);

pub struct Retry(ExponentialBackoff);

impl Default for Retry {
    fn default() -> Self {
        let mut builder = ExponentialBackoffBuilder::new();
        builder.with_initial_interval(Duration::from_millis(100)).with_multiplier(2.0).with_max_interval(LONGEST);
        Self(builder.with_max_elapsed_time(None).build())
    }
}

impl Retry {
    pub fn next_delay(&mut self) -> Duration {
        self.0.next_backoff().unwrap_or(LONGEST)
    }
}
