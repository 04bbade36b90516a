//! Turns the SDK's errors into the controller's classes.

use std::error::Error;

use aws_credential_types::provider::error::CredentialsError;
use aws_sdk_ec2::error::{ErrorMetadata, ProvideErrorMetadata, SdkError};
use drover_controller::aws::errors::{error_response, failure, steady_part};

use crate::{
    plan::failure::{AwsFailure, Class},
    process::error_chain,
};

pub fn classify<E: ProvideErrorMetadata + Error + 'static>(action: &str, error: &SdkError<E>) -> AwsFailure {
    if let SdkError::ServiceError(answer) = error {
        let (code, words) = (answer.err().code().unwrap_or_default(), answer.err().message().unwrap_or_default());
        return error_response(action, answer.raw().status().as_u16(), code, words);
    }
    if let Some(credentials) = find_source::<CredentialsError>(error) {
        // An error of STS's prints with its request id, which would make every failure look new.
        let why = match find_source::<ErrorMetadata>(error) {
            Some(said) => format!("{}: {}", said.code().unwrap_or_default(), said.message().unwrap_or_default()),
            None => error_chain(credentials),
        };
        return failure(Class::Auth, "", format!("cannot get AWS credentials: {}", steady_part(&why)));
    }
    let never_left = matches!(error, SdkError::ConstructionFailure(_)) || failed_to_connect(error);
    failure(if never_left { Class::NotSent } else { Class::Unknown }, "", format!("{action}: {}", error_chain(error)))
}

pub(super) fn find_source<'a, E: Error + 'static>(error: &'a (dyn Error + 'static)) -> Option<&'a E> {
    std::iter::successors(Some(error), |error| (*error).source()).find_map(|error| error.downcast_ref())
}

pub(super) fn failed_to_connect(error: &(dyn Error + 'static)) -> bool {
    find_source::<hyper_util::client::legacy::Error>(error).is_some_and(|error| error.is_connect())
}
