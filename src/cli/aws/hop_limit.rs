//! Tells when the instance profile is out of a Pod's reach, which the SDK reports as having no credentials.

use aws_config::imds::Client;
use aws_sdk_ec2::error::ConnectorError;

use super::{
    errors::{failed_to_connect, find_source},
    iam::CREDENTIAL_VARIABLES,
};
use crate::{
    api::{instance_spec::Identity, reason::Reason, status::Cause},
    plan::failure::AwsFailure,
};

const ADVICE: &str = "cannot get the instance profile's credentials: the metadata service accepts a connection but \
    its answer never arrives, because drover's pod is not on the host's network. Run `drover install \
    --instance-profile` or set hostNetwork in the pod, or give drover credentials of its own with --credentials-secret \
    or --role-arn";

/// A client of the metadata service, if that is where the identity's credentials come from.
pub fn metadata_client(identity: &Identity) -> Option<Client> {
    let is_set =
        |name| std::env::var(name).is_ok_and(|value| !value.is_empty() && !value.eq_ignore_ascii_case("false"));
    let uses_instance_profile =
        identity.keys.is_none() && !CREDENTIAL_VARIABLES.into_iter().chain(["AWS_EC2_METADATA_DISABLED"]).any(is_set);
    uses_instance_profile.then(|| Client::builder().max_attempts(1).build())
}

/// Puts the true cause in a failure to get the instance profile's credentials, if that cause is the hop limit.
pub async fn explain(metadata: &Client, mut failure: AwsFailure) -> AwsFailure {
    // The limit applies to the token's reply alone, so the connection is made and the read times out.
    let Err(error) = Box::pin(metadata.get("/latest/meta-data/instance-id")).await else { return failure };
    if find_source::<ConnectorError>(&error).is_some_and(ConnectorError::is_timeout) && !failed_to_connect(&error) {
        failure.cause = Cause::new(Reason::MetadataHopLimit, ADVICE);
    }
    failure
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;
    use crate::{api::time::seconds, plan::failure::Class};

    #[tokio::test]
    async fn only_a_service_that_connects_and_stays_silent_is_blamed_on_the_hop_limit() {
        let silent = TcpListener::bind("127.0.0.1:0").unwrap();
        let closing = TcpListener::bind("127.0.0.1:0").unwrap();
        let [silent_url, closing_url] = [&silent, &closing].map(|it| format!("http://{}", it.local_addr().unwrap()));
        std::thread::spawn(move || closing.incoming().for_each(drop));
        let reason = async |url: &str, message: &str, patience| {
            let client = Client::builder().endpoint(url).unwrap().max_attempts(1);
            let client = client.connect_timeout(seconds(20)).read_timeout(seconds(patience)).build();
            let failure = AwsFailure {
                class: Class::Auth,
                code: String::new(),
                cause: Cause::new(Reason::AWSUnauthorized, message),
            };
            explain(&client, failure).await.cause.reason
        };
        assert_eq!(reason(&silent_url, "cannot get AWS credentials: none", 1).await, Reason::MetadataHopLimit);
        assert_eq!(reason(&closing_url, "cannot get AWS credentials: none", 20).await, Reason::AWSUnauthorized);
    }
}
