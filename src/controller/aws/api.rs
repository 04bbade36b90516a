//! EC2's API in drover's own types. The SDK implements it, and so does the simulation.

use std::{collections::BTreeMap, sync::Arc};

use async_trait::async_trait;

use crate::{
    api::{config_var::Sensitive, instance_spec::Identity, object::StringMap},
    plan::{
        capacity::Shape,
        eks::EksCluster,
        failure::AwsFailure,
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
};

pub type Reply<T> = Result<T, AwsFailure>;

/// One page of a listing, and the token for the next one.
pub type Page<T> = (Vec<T>, Option<String>);

/// A filter of a `Describe` call. Its values match exactly, so `*` and `?` in them are not wildcards.
#[derive(Clone, Debug)]
pub struct Filter {
    pub name: String,
    pub values: Vec<String>,
}

impl Filter {
    pub fn new<T: AsRef<str>>(name: &str, values: impl IntoIterator<Item = T>) -> Self {
        Self { name: name.to_owned(), values: values.into_iter().map(|value| value.as_ref().to_owned()).collect() }
    }
}

/// Each method sends one request, and neither retries nor paces it. [`super::Ec2`] adds the pacing.
#[async_trait]
pub trait Ec2Api: Send + Sync {
    /// Asks for one instance for each of the launch's Machines, and accepts fewer.
    async fn run_instances(&self, launch: &Launch) -> Reply<Vec<Instance>>;
    async fn describe_instances(&self, filter: &Filter, token: Option<String>) -> Reply<Page<Instance>>;
    /// Unlike a filter, this works while another zone is down. One unknown id fails the whole call.
    async fn describe_named_instances(&self, ids: &[String]) -> Reply<Vec<Instance>>;
    /// The userdata is in base64. EC2 refuses this unless the instance is stopped.
    async fn set_userdata(&self, id: &str, userdata: &Sensitive) -> Reply<()>;
    async fn start_instances(&self, ids: &[String]) -> Reply<()>;
    /// Returns the new state of each instance, by id.
    async fn terminate_instances(&self, ids: &[String]) -> Reply<BTreeMap<String, State>>;
    /// Whether the spot request is persistent and may still launch. `None` if EC2 does not list it.
    async fn is_spot_request_live(&self, id: &str) -> Reply<Option<bool>>;
    /// Lists the instances of the spot requests that match, by id.
    async fn describe_spot_requests(&self, filter: &Filter, token: Option<String>) -> Reply<Page<String>>;
    /// Lists the running instances, each with its id.
    async fn describe_instance_status(&self, token: Option<String>) -> Reply<Page<(String, InstanceHealth)>>;
    async fn cancel_spot_request(&self, id: &str) -> Reply<()>;
    async fn create_tags(&self, resources: &[String], tags: &StringMap) -> Reply<()>;
    async fn delete_tags(&self, resources: &[String], keys: &[String]) -> Reply<()>;
    async fn disable_source_dest_check(&self, id: &str) -> Reply<()>;
    async fn set_metadata_hop_limit(&self, id: &str, limit: i32) -> Reply<()>;
    /// With `latest`, asks for the live output instead of the last saved one.
    async fn console_output(&self, id: &str, latest: bool) -> Reply<String>;

    /// The host of the region's STS, which a proof must be signed for. This sends no request.
    async fn sts_host(&self) -> Reply<String>;
    /// Sends the call that an instance has signed, and returns the signer's ARN.
    async fn get_caller_identity(&self, proof: &Proof) -> Reply<String>;

    /// `None` if it does not exist.
    async fn describe_eks_cluster(&self, name: &str) -> Reply<Option<EksCluster>>;

    async fn describe_subnets(&self, filters: &[Filter], token: Option<String>) -> Reply<Page<Subnet>>;
    async fn describe_route_tables(&self, vpc: &str, token: Option<String>) -> Reply<Page<RouteTable>>;
    /// Returns the VPC's tags, or `None` if it does not exist.
    async fn describe_vpc(&self, id: &str) -> Reply<Option<StringMap>>;
    async fn describe_security_groups(&self, filter: &Filter, token: Option<String>) -> Reply<Page<SecurityGroup>>;
    async fn describe_image(&self, id: &str) -> Reply<Option<Image>>;
    async fn search_images(&self, query: &ImageQuery, architecture: &str, token: Option<String>) -> Reply<Page<Image>>;
    /// Reads an SSM parameter without decrypting it. `None` if it does not exist.
    async fn get_parameter(&self, name: &str) -> Reply<Option<String>>;
    /// Describes those of the named instance types that the region offers, or all of its types.
    async fn describe_instance_types(&self, names: Option<&[String]>, token: Option<String>) -> Reply<Page<Shape>>;
    /// Lists pairs of one of the instance types and a zone that offers it.
    async fn describe_offerings(&self, types: &[String], token: Option<String>) -> Reply<Page<(String, String)>>;
    async fn describe_capacity_reservation(&self, id: &str) -> Reply<Option<Reservation>>;

    /// Lists the Price List API's products, each as a JSON text.
    async fn get_products(
        &self,
        service: &str,
        filters: &[(&str, Match)],
        token: Option<String>,
    ) -> Reply<Page<String>>;
    async fn describe_spot_prices(
        &self,
        types: &[String],
        products: &[String],
        token: Option<String>,
    ) -> Reply<Page<SpotPrice>>;
}

/// Makes the client for a region and its credentials.
#[async_trait]
pub trait Connector: Send + Sync {
    async fn connect(&self, identity: &Identity) -> Arc<dyn Ec2Api>;
}
