//! A failed AWS call, in the terms that decisions need. `aws::errors` does the sorting.

use crate::api::status::Cause;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// Another zone, type or market may work. Any request for this one would fail.
    Capacity,
    /// Another zone, type or market may work, but the fault may lie with this request alone, as with a spot price that
    /// is too low.
    Unsuitable,
    Quota,
    Configuration,
    Auth,
    Throttled,
    NotFound,
    /// The request never left this process.
    NotSent,
    /// No answer, or one that leaves open whether the call took effect.
    Unknown,
    /// EC2 has seen the client token before and will not say what it launched.
    TokenUsed,
}

#[derive(Clone, Debug, PartialEq)]
pub struct AwsFailure {
    pub class: Class,
    pub code: String,
    pub cause: Cause,
}

impl From<AwsFailure> for Cause {
    fn from(failure: AwsFailure) -> Self {
        failure.cause
    }
}
