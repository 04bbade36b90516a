//! How long to wait after a failure. This is the only file that imports `backoff`.

use std::time::Duration;

use backoff::{ExponentialBackoff, ExponentialBackoffBuilder, backoff::Backoff};

use super::random;

pub struct Retry(ExponentialBackoff);

impl Default for Retry {
    fn default() -> Self {
        Self::between(Duration::from_millis(100), Duration::from_secs(20))
    }
}

impl Retry {
    /// The delays that client-go uses for a watch.
    pub fn for_watch() -> Self {
        Self::between(Duration::from_millis(800), Duration::from_secs(30))
    }

    fn between(first: Duration, longest: Duration) -> Self {
        let mut builder = ExponentialBackoffBuilder::new();
        builder.with_initial_interval(first).with_multiplier(2.0).with_max_interval(longest);
        // The library's own jitter cannot be seeded, so `next_delay` adds it instead.
        Self(builder.with_randomization_factor(0.0).with_max_elapsed_time(None).build())
    }

    /// The delay is between a half and one and a half times the current interval, so that retries spread out.
    pub fn next_delay(&mut self) -> Duration {
        let interval = self.0.next_backoff().unwrap_or(self.0.max_interval);
        interval.mul_f64(0.5 + random::below(1000) as f64 / 1000.0)
    }
}
