//! What belongs to the process as a whole: its clock, logs, metrics and right to act.

pub mod fence;
pub mod logs;
pub mod metrics;

use std::time::Duration;

use crate::api::time::Time;

pub fn now() -> Time {
    jiff::Timestamp::now().into()
}

/// How long it is until `time`.
pub fn until(time: Time) -> Duration {
    jiff::Timestamp::from(time).duration_since(jiff::Timestamp::now()).try_into().unwrap_or_default()
}

/// An error and its causes as one line, with nothing said twice.
pub fn error_chain(error: &dyn std::error::Error) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |error| error.source()).map(ToString::to_string) {
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}
