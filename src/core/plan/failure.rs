//! A failed AWS call, in the terms that decisions need. `aws::errors` does the sorting.

use crate::api::status::Cause;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// Another zone, type or market may work. Any request for this one would fail.
    Capacity,
    /// The subnet lacks addresses for this many instances.
    SubnetFull,
    Quota,
    /// The fault lies with this request, as with a wrong value or a spot price that is too low.
    Configuration,
    /// AWS knows the caller, and does not allow this request.
    Denied,
    /// There are no valid credentials, so any request would fail.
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
