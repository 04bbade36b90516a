//! Why a piece of the controller's work could not be done.

use crate::{
    api::status::Cause,
    kube::{discovery::DiscoveryError, http::ApiError},
    plan::failure::AwsFailure,
};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A request to the API server failed.
    #[error(transparent)]
    Api(#[from] ApiError),
    /// Something else is in the way, such as the spec or an answer from AWS. The cause can be shown in a status.
    #[error("{0}")]
    Blocked(Cause),
}

impl From<Cause> for Error {
    fn from(cause: Cause) -> Self {
        Self::Blocked(cause)
    }
}

impl From<AwsFailure> for Error {
    fn from(failure: AwsFailure) -> Self {
        Self::Blocked(failure.cause)
    }
}

impl From<DiscoveryError> for Error {
    /// A read that timed out or met a server error says nothing about the object, so it is retried like any other.
    fn from(error: DiscoveryError) -> Self {
        error.read_error.filter(|it| !it.is_refusal()).map_or(Self::Blocked(error.cause), Self::Api)
    }
}
