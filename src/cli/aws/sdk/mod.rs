//! [`Ec2Api`] on the AWS SDK.

#[cfg(test)]
mod tests;

use std::{cell::Cell, collections::BTreeMap, error::Error, sync::Arc, time::Duration};

use async_trait::async_trait;
use aws_config::{ConfigLoader, Region, retry::RetryConfig, sts::AssumeRoleProvider, timeout::TimeoutConfig};
use aws_credential_types::{Credentials, provider::SharedCredentialsProvider};
use aws_sdk_ec2::{
    Client,
    config::{
        ConfigBag, Intercept, RuntimeComponents,
        interceptors::{AfterDeserializationInterceptorContextRef, BeforeTransmitInterceptorContextRef},
    },
    error::{BoxError, ErrorMetadata, ProvideErrorMetadata, SdkError},
    types::{self as types, AttributeBooleanValue, SecureBlobAttributeValue, Tag},
};
use base64::{Engine, engine::general_purpose::STANDARD};

use super::{
    Ec2,
    api::{Connector, Ec2Api, Filter, Page, Reply},
    convert, eks, errors, hop_limit, pricing,
    sts::Sts,
};
use crate::{
    api::{config_var::Sensitive, instance_spec::Identity, object::StringMap},
    plan::{
        capacity::Shape,
        eks::EksCluster,
        failure::Class,
        images::{Image, ImageQuery},
        instance::{Instance, State},
        interruption::InstanceHealth,
        launch::record::Launch,
        launch_config::{SecurityGroup, Subnet},
        prices::{Match, SpotPrice},
        proof::Proof,
        reservation::Reservation,
        routes::RouteTable,
    },
    process::fence::Fence,
};

/// A page takes about 15 kB for each instance while it is read.
const INSTANCES_PER_PAGE: i32 = 250;
const LARGEST_PAGE: i32 = 1000;

/// A client for a command, which needs no Lease.
pub async fn connect(identity: &Identity) -> Ec2 {
    Ec2::new(Arc::new(Box::pin(Sdk::connect(identity)).await), &identity.region, Fence::unlimited())
}

pub struct SdkConnector;

#[async_trait]
impl Connector for SdkConnector {
    async fn connect(&self, identity: &Identity) -> Arc<dyn Ec2Api> {
        Arc::new(Sdk::connect(identity).await)
    }
}

#[derive(Clone)]
pub struct Sdk {
    pub(super) client: Client,
    eks: aws_sdk_eks::Client,
    ssm: aws_sdk_ssm::Client,
    pub(super) pricing: Option<aws_sdk_pricing::Client>,
    sts: Sts,
    /// It is asked only to explain why there are no credentials.
    metadata: Option<aws_config::imds::Client>,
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

/// A filter that matches exactly these values: their wildcards are escaped.
pub(super) fn exactly<T: AsRef<str>>(name: &str, values: impl IntoIterator<Item = T>) -> types::Filter {
    let escape = |value: T| value.as_ref().replace('\\', "\\\\").replace('*', "\\*").replace('?', "\\?");
    types::Filter::builder().name(name).set_values(Some(values.into_iter().map(escape).collect())).build()
}

tokio::task_local! {
    /// Whether the SDK has handed the current request to its HTTP client.
    static WAS_TRANSMITTED: Cell<bool>;
}

/// The SDK's errors do not say whether a request failed before it was sent, as when credentials time out.
#[derive(Debug)]
pub(super) struct NoteTransmission;

impl Intercept for NoteTransmission {
    fn name(&self) -> &'static str {
        "NoteTransmission"
    }

    fn read_before_transmit(
        &self,
        _: &BeforeTransmitInterceptorContextRef<'_>,
        _: &RuntimeComponents,
        _: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        // If the flag cannot be set, the request must not go: it would later count as never sent.
        Ok(WAS_TRANSMITTED.try_with(|flag| flag.set(true))?)
    }
}

/// The SDK accepts XML that is cut short, and returns the part that it has read as if that were all.
#[derive(Debug)]
struct RequireWholeReply;

impl Intercept for RequireWholeReply {
    fn name(&self) -> &'static str {
        "RequireWholeReply"
    }

    fn read_after_deserialization(
        &self,
        context: &AfterDeserializationInterceptorContextRef<'_>,
        _: &RuntimeComponents,
        _: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        let body = context.response().body().bytes().unwrap_or_default().trim_ascii_end();
        let last_tag = body.rsplit(|byte| *byte == b'<').next().unwrap_or_default();
        let closes_root_element = last_tag.starts_with(b"/") && last_tag.ends_with(b"Response>");
        if context.output_or_error().is_ok() && !closes_root_element {
            return Err("the reply was cut short".into());
        }
        Ok(())
    }
}

impl Sdk {
    pub async fn connect(identity: &Identity) -> Self {
        Self::with_loader(loader(), identity).await
    }

    async fn with_loader(loader: ConfigLoader, identity: &Identity) -> Self {
        let mut loader = loader.region(Region::new(identity.region.clone()));
        if let Some((id, secret)) = &identity.keys {
            loader = loader.credentials_provider(Credentials::new(id.expose(), secret.expose(), None, None, "spec"));
        }
        let mut config = loader.load().await;
        // Upstream reads these two variables, and existing installations set them.
        if let Some(role) = identity.role_arn.clone().or_else(|| variable("AWS_ASSUME_ROLE_ARN")) {
            let mut assumed = AssumeRoleProvider::builder(role).session_name("drover").configure(&config);
            let external_id = identity.external_id.as_ref().map(|id| id.expose().to_owned());
            if let Some(id) = external_id.or_else(|| variable("AWS_ASSUME_ROLE_EXTERNAL_ID")) {
                assumed = assumed.external_id(id);
            }
            let assumed = SharedCredentialsProvider::new(assumed.build().await);
            config = config.into_builder().credentials_provider(assumed).build();
        }
        let ec2 = aws_sdk_ec2::config::Builder::from(&config).interceptor(NoteTransmission);
        let eks = aws_sdk_eks::config::Builder::from(&config).interceptor(NoteTransmission);
        let ssm = aws_sdk_ssm::config::Builder::from(&config).interceptor(NoteTransmission);
        Self {
            client: Client::from_conf(ec2.interceptor(RequireWholeReply).build()),
            eks: aws_sdk_eks::Client::from_conf(eks.build()),
            ssm: aws_sdk_ssm::Client::from_conf(ssm.build()),
            pricing: pricing::client(&config, &identity.region),
            sts: Sts::new(&config, &identity.region),
            metadata: hop_limit::metadata_client(identity),
        }
    }

    /// Sends one request, and classifies its failure.
    pub(super) async fn send<T, E: ProvideErrorMetadata + Error + 'static>(
        &self,
        action: &str,
        request: impl Future<Output = Result<T, SdkError<E>>>,
    ) -> Reply<T> {
        let attempt = async { (Box::pin(request).await, WAS_TRANSMITTED.with(Cell::get)) };
        let (outcome, was_transmitted) = WAS_TRANSMITTED.scope(Cell::new(false), attempt).await;
        let (mut failure, has_sts_answered) = match outcome {
            Ok(reply) => return Ok(reply),
            Err(error) => (errors::classify(action, &error), errors::find_source::<ErrorMetadata>(&error).is_some()),
        };
        if was_transmitted {
            return Err(failure);
        }
        if failure.class == Class::Unknown {
            failure.class = Class::NotSent;
        }
        match self.metadata.as_ref().filter(|_| !has_sts_answered) {
            Some(metadata) => Err(hop_limit::explain(metadata, failure).await),
            None => Err(failure),
        }
    }
}

#[async_trait]
impl Ec2Api for Sdk {
    async fn run_instances(&self, launch: &Launch) -> Reply<Vec<Instance>> {
        let count = launch.machines.len().try_into().unwrap_or(1);
        let request = self.launch_call(&launch.request).client_token(&launch.client_token).max_count(count);
        let reply = self.send("RunInstances", request.send()).await?;
        Ok(convert::instances_of(reply.owner_id(), reply.instances()).collect())
    }

    async fn describe_instances(&self, filter: &Filter, token: Option<String>) -> Reply<Page<Instance>> {
        let request = self.client.describe_instances().filters(exactly(&filter.name, &filter.values));
        let request = request.max_results(INSTANCES_PER_PAGE).set_next_token(token);
        let page = self.send("DescribeInstances", request.send()).await?;
        Ok((convert::reservations(page.reservations()), page.next_token))
    }

    async fn describe_named_instances(&self, ids: &[String]) -> Reply<Vec<Instance>> {
        let request = self.client.describe_instances().set_instance_ids(Some(ids.to_vec()));
        let reply = self.send("DescribeInstances", request.send()).await?;
        Ok(convert::reservations(reply.reservations()))
    }

    async fn set_userdata(&self, id: &str, userdata: &Sensitive) -> Reply<()> {
        // Unlike for RunInstances, the SDK does the encoding.
        let value =
            SecureBlobAttributeValue::builder().value(STANDARD.decode(userdata.expose()).unwrap_or_default().into());
        let request = self.client.modify_instance_attribute().instance_id(id).user_data(value.build());
        self.send("ModifyInstanceAttribute", request.send()).await.map(drop)
    }

    async fn start_instances(&self, ids: &[String]) -> Reply<()> {
        let request = self.client.start_instances().set_instance_ids(Some(ids.to_vec()));
        self.send("StartInstances", request.send()).await.map(drop)
    }

    async fn terminate_instances(&self, ids: &[String]) -> Reply<BTreeMap<String, State>> {
        let request = self.client.terminate_instances().set_instance_ids(Some(ids.to_vec()));
        let reply = self.send("TerminateInstances", request.send()).await?;
        let changes = reply.terminating_instances().iter();
        Ok(changes.filter_map(|it| Some((it.instance_id()?.to_owned(), convert::state(it.current_state())))).collect())
    }

    async fn is_spot_request_live(&self, id: &str) -> Reply<Option<bool>> {
        let request = self.client.describe_spot_instance_requests().filters(exactly("spot-instance-request-id", [id]));
        let reply = self.send("DescribeSpotInstanceRequests", request.send()).await?;
        Ok(reply.spot_instance_requests().first().map(convert::is_live_spot_request))
    }

    async fn describe_spot_requests(&self, filter: &Filter, token: Option<String>) -> Reply<Page<String>> {
        let request = self.client.describe_spot_instance_requests().filters(exactly(&filter.name, &filter.values));
        let request = request.max_results(LARGEST_PAGE).set_next_token(token);
        let page = self.send("DescribeSpotInstanceRequests", request.send()).await?;
        let ids = page.spot_instance_requests.into_iter().flatten().filter_map(|request| request.instance_id);
        Ok((ids.collect(), page.next_token))
    }

    async fn describe_instance_status(&self, token: Option<String>) -> Reply<Page<(String, InstanceHealth)>> {
        let request = self.client.describe_instance_status().max_results(LARGEST_PAGE).set_next_token(token);
        let page = self.send("DescribeInstanceStatus", request.send()).await?;
        Ok((page.instance_statuses().iter().map(convert::instance_health).collect(), page.next_token))
    }

    async fn cancel_spot_request(&self, id: &str) -> Reply<()> {
        let request = self.client.cancel_spot_instance_requests().spot_instance_request_ids(id);
        self.send("CancelSpotInstanceRequests", request.send()).await.map(drop)
    }

    async fn create_tags(&self, resources: &[String], tags: &StringMap) -> Reply<()> {
        let request = self.client.create_tags().set_resources(Some(resources.to_vec()));
        self.send("CreateTags", request.set_tags(Some(convert::sdk_tags(tags))).send()).await.map(drop)
    }

    async fn delete_tags(&self, resources: &[String], keys: &[String]) -> Reply<()> {
        let tags = keys.iter().map(|key| Tag::builder().key(key).build()).collect();
        let request = self.client.delete_tags().set_resources(Some(resources.to_vec())).set_tags(Some(tags));
        self.send("DeleteTags", request.send()).await.map(drop)
    }

    async fn disable_source_dest_check(&self, id: &str) -> Reply<()> {
        let off = AttributeBooleanValue::builder().value(false).build();
        let request = self.client.modify_instance_attribute().instance_id(id).source_dest_check(off);
        self.send("ModifyInstanceAttribute", request.send()).await.map(drop)
    }

    async fn set_metadata_hop_limit(&self, id: &str, limit: i32) -> Reply<()> {
        let request = self.client.modify_instance_metadata_options().instance_id(id).http_put_response_hop_limit(limit);
        self.send("ModifyInstanceMetadataOptions", request.send()).await.map(drop)
    }

    async fn console_output(&self, id: &str, latest: bool) -> Reply<String> {
        let request = self.client.get_console_output().instance_id(id).set_latest(latest.then_some(true));
        let reply = self.send("GetConsoleOutput", request.send()).await?;
        let encoded: String = reply.output().unwrap_or_default().split_whitespace().collect();
        Ok(String::from_utf8_lossy(&STANDARD.decode(encoded).unwrap_or_default()).into_owned())
    }

    async fn sts_host(&self) -> Reply<String> {
        self.sts.host().await
    }

    async fn get_caller_identity(&self, proof: &Proof) -> Reply<String> {
        self.sts.signer(proof).await
    }

    async fn describe_eks_cluster(&self, name: &str) -> Reply<Option<EksCluster>> {
        match self.send("DescribeCluster", self.eks.describe_cluster().name(name).send()).await {
            Err(failure) if failure.code == "ResourceNotFoundException" => Ok(None),
            reply => Ok(reply?.cluster().map(eks::cluster)),
        }
    }

    async fn describe_subnets(&self, filters: &[Filter], token: Option<String>) -> Reply<Page<Subnet>> {
        let mut request = self.client.describe_subnets().set_next_token(token);
        for filter in filters {
            request = request.filters(exactly(&filter.name, &filter.values));
        }
        let page = self.send("DescribeSubnets", request.send()).await?;
        Ok((page.subnets().iter().map(convert::subnet).collect(), page.next_token))
    }

    async fn describe_route_tables(&self, vpc: &str, token: Option<String>) -> Reply<Page<RouteTable>> {
        let request = self.client.describe_route_tables().filters(exactly("vpc-id", [vpc])).set_next_token(token);
        let page = self.send("DescribeRouteTables", request.send()).await?;
        Ok((page.route_tables().iter().map(convert::route_table).collect(), page.next_token))
    }

    async fn describe_vpc(&self, id: &str) -> Reply<Option<StringMap>> {
        let request = self.client.describe_vpcs().filters(exactly("vpc-id", [id]));
        let reply = self.send("DescribeVpcs", request.send()).await?;
        Ok(reply.vpcs().first().map(|vpc| convert::tags(vpc.tags())))
    }

    async fn describe_security_groups(&self, filter: &Filter, token: Option<String>) -> Reply<Page<SecurityGroup>> {
        let request =
            self.client.describe_security_groups().filters(exactly(&filter.name, &filter.values)).set_next_token(token);
        let page = self.send("DescribeSecurityGroups", request.send()).await?;
        Ok((page.security_groups().iter().map(convert::security_group).collect(), page.next_token))
    }

    async fn describe_image(&self, id: &str) -> Reply<Option<Image>> {
        // The image is named by id, because a filter would hide one that is merely deprecated.
        match self.send("DescribeImages", self.client.describe_images().image_ids(id).send()).await {
            Err(failure) if failure.code.starts_with("InvalidAMIID.") => Ok(None),
            reply => Ok(reply?.images().first().map(convert::image)),
        }
    }

    async fn search_images(&self, query: &ImageQuery, architecture: &str, token: Option<String>) -> Reply<Page<Image>> {
        let request = (self.client.describe_images())
            .owners(&query.owner)
            .include_deprecated(true)
            .filters(types::Filter::builder().name("name").values(&query.name_pattern).build())
            .filters(exactly("architecture", [architecture]))
            .filters(exactly("state", ["available"]))
            .set_next_token(token);
        let page = self.send("DescribeImages", request.send()).await?;
        Ok((page.images().iter().map(convert::image).collect(), page.next_token))
    }

    async fn get_parameter(&self, name: &str) -> Reply<Option<String>> {
        match self.send("GetParameter", self.ssm.get_parameter().name(name).send()).await {
            Err(failure) if ["ParameterNotFound", "ParameterVersionNotFound"].contains(&failure.code.as_str()) => {
                Ok(None)
            }
            reply => Ok(reply?.parameter.and_then(|parameter| parameter.value)),
        }
    }

    async fn describe_instance_types(&self, names: Option<&[String]>, token: Option<String>) -> Reply<Page<Shape>> {
        let filters = names.map(|names| vec![exactly("instance-type", names)]);
        let request = self.client.describe_instance_types().set_filters(filters).set_next_token(token);
        let page = self.send("DescribeInstanceTypes", request.send()).await?;
        Ok((page.instance_types().iter().map(convert::shape).collect(), page.next_token))
    }

    async fn describe_offerings(&self, types: &[String], token: Option<String>) -> Reply<Page<(String, String)>> {
        let request = (self.client.describe_instance_type_offerings())
            .location_type(types::LocationType::AvailabilityZone)
            .filters(exactly("instance-type", types))
            .set_next_token(token);
        let page = self.send("DescribeInstanceTypeOfferings", request.send()).await?;
        let pair =
            |it: &types::InstanceTypeOffering| Some((it.instance_type()?.as_str().to_owned(), it.location.clone()?));
        Ok((page.instance_type_offerings().iter().filter_map(pair).collect(), page.next_token))
    }

    async fn describe_capacity_reservation(&self, id: &str) -> Reply<Option<Reservation>> {
        let request = self.client.describe_capacity_reservations().capacity_reservation_ids(id);
        match self.send("DescribeCapacityReservations", request.send()).await {
            Err(failure) if failure.code.starts_with("InvalidCapacityReservationId.") => Ok(None),
            reply => Ok(reply?.capacity_reservations().first().map(convert::reservation)),
        }
    }

    async fn get_products(
        &self,
        service: &str,
        filters: &[(&str, Match)],
        token: Option<String>,
    ) -> Reply<Page<String>> {
        self.products(service, filters, token).await
    }

    async fn describe_spot_prices(
        &self,
        types: &[String],
        products: &[String],
        token: Option<String>,
    ) -> Reply<Page<SpotPrice>> {
        self.spot_prices(types, products, token).await
    }
}
