//! The time of day. Intervals are measured with tokio's `Instant`, which the simulation pauses.

use std::time::Duration;

use jiff::Timestamp;

use crate::api::time::Time;

#[cfg(test)]
thread_local! {
    /// The simulation sets the time of day at one instant of its paused clock, and both then advance together.
    pub static SIMULATED: std::cell::Cell<Option<(Timestamp, tokio::time::Instant)>> = const { std::cell::Cell::new(None) };
}

pub fn timestamp() -> Timestamp {
    #[cfg(test)]
    if let Some((start, instant)) = SIMULATED.get() {
        return start + instant.elapsed();
    }
    Timestamp::now()
}

pub fn now() -> Time {
    timestamp().into()
}

/// How long it is until `time`.
pub fn until(time: Time) -> Duration {
    Timestamp::from(time).duration_since(timestamp()).try_into().unwrap_or_default()
}
