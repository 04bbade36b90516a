//! An EC2 client for one region and credential. Every call goes through [`Ec2::call`].

use std::{collections::HashMap, error::Error, sync::Arc, time::Duration};

use aws_config::{ConfigLoader, Region, retry::RetryConfig, sts::AssumeRoleProvider, timeout::TimeoutConfig};
use aws_credential_types::Credentials;
use aws_sdk_ec2::{
    Client,
    error::{ProvideErrorMetadata, SdkError},
    types::Filter,
};
use parking_lot::Mutex;

use super::{
    errors,
    pacer::{Pacer, limit_of},
};
use crate::{
    api::instance_spec::Identity,
    plan::failure::{AwsFailure, Class},
    process::{
        fence::Fence,
        metrics::{METRICS, labels},
    },
};

pub struct Ec2 {
    pub(super) sdk: Client,
    pacers: Mutex<HashMap<&'static str, Arc<Pacer>>>,
    fence: Fence,
}

/// The SDK's standard chain. Its retries are off: they would hide an unanswered launch, and spend the rate limit.
pub(super) fn loader() -> ConfigLoader {
    let timeouts =
        TimeoutConfig::builder().connect_timeout(Duration::from_secs(5)).operation_timeout(Duration::from_secs(60));
    let loader = aws_config::from_env().retry_config(RetryConfig::disabled()).timeout_config(timeouts.build());
    // The chain would take these keys too, but with the line break that a Secret made with `echo` ends in.
    match variable("AWS_ACCESS_KEY_ID").zip(variable("AWS_SECRET_ACCESS_KEY")) {
        Some((id, secret)) => loader.credentials_provider(Credentials::new(
            id,
            secret,
            variable("AWS_SESSION_TOKEN"),
            None,
            "environment",
        )),
        None => loader,
    }
}

fn variable(name: &str) -> Option<String> {
    Some(std::env::var(name).ok()?.trim().to_owned()).filter(|value| !value.is_empty())
}

pub(super) fn count_call(action: &str, failure: Option<&AwsFailure>) {
    let result = failure.map_or("success", |failure| match failure.class {
        Class::Throttled => "throttled",
        Class::NotSent | Class::Unknown => "unanswered",
        _ => "refused",
    });
    METRICS.aws_calls.get_or_create(&labels([("action", action), ("result", result)])).inc();
    METRICS.upstream.errors.inc_by(failure.is_some().into());
}

/// A filter that matches exactly these values: their wildcards are escaped.
pub(super) fn exactly<T: AsRef<str>>(name: &str, values: impl IntoIterator<Item = T>) -> Filter {
    let escape = |value: T| value.as_ref().replace('\\', "\\\\").replace('*', "\\*").replace('?', "\\?");
    Filter::builder().name(name).set_values(Some(values.into_iter().map(escape).collect())).build()
}

impl Ec2 {
    pub async fn connect(identity: &Identity, fence: Fence) -> Self {
        let mut loader = loader().region(Region::new(identity.region.clone()));
        if let Some((id, secret)) = &identity.keys {
            loader = loader.credentials_provider(Credentials::new(id.expose(), secret.expose(), None, None, "spec"));
        }
        let config = loader.load().await;
        let mut service = aws_sdk_ec2::config::Builder::from(&config);
        // Upstream reads these two variables, and existing installations set them.
        if let Some(role) = identity.role_arn.clone().or_else(|| variable("AWS_ASSUME_ROLE_ARN")) {
            let mut assumed = AssumeRoleProvider::builder(role).session_name("drover").configure(&config);
            let external_id = identity.external_id.as_ref().map(|id| id.expose().to_owned());
            if let Some(id) = external_id.or_else(|| variable("AWS_ASSUME_ROLE_EXTERNAL_ID")) {
                assumed = assumed.external_id(id);
            }
            service = service.credentials_provider(assumed.build().await);
        }
        Self { sdk: Client::from_conf(service.build()), pacers: Mutex::default(), fence }
    }

    /// Paces, sends, counts and classifies one request.
    pub(super) async fn call<T, E: ProvideErrorMetadata + Error + 'static>(
        &self,
        action: &'static str,
        request: impl Future<Output = Result<T, SdkError<E>>>,
    ) -> Result<T, AwsFailure> {
        let pacer =
            Arc::clone(self.pacers.lock().entry(action).or_insert_with(|| Arc::new(Pacer::new(limit_of(action)))));
        pacer.wait().await;
        if !self.fence.allows() {
            return Err(errors::not_leader(action));
        }
        let outcome = match Box::pin(request).await.map_err(|error| errors::classify(action, &error)) {
            Ok(reply) => Ok(reply),
            Err(failure) => Err(super::hop_limit::explain(failure).await),
        };
        let failure = outcome.as_ref().err();
        pacer.note(failure.is_some_and(|failure| failure.class == Class::Throttled));
        count_call(action, failure);
        tracing::debug!(action, error = failure.map(|failure| failure.cause.message.as_str()), "called AWS");
        outcome
    }

    /// Reads every page. `page` sends the request for a token; `split` gives its items and the next token.
    pub(super) async fn pages<T, Page, E, Sent>(
        &self,
        action: &'static str,
        page: impl Fn(Option<String>) -> Sent,
        split: impl Fn(Page) -> (Vec<T>, Option<String>),
    ) -> Result<Vec<T>, AwsFailure>
    where
        E: ProvideErrorMetadata + Error + 'static,
        Sent: Future<Output = Result<Page, SdkError<E>>>,
    {
        let (mut items, mut token) = (Vec::new(), None);
        loop {
            let (more, next) = split(self.call(action, page(token)).await?);
            items.extend(more);
            token = next.filter(|next| !next.is_empty());
            if token.is_none() {
                return Ok(items);
            }
        }
    }
}
