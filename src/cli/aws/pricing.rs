//! The Price List API, which only a few regions serve, and EC2's spot prices.

use aws_config::{Region, SdkConfig};
use aws_sdk_pricing::types::{Filter, FilterType};
use drover_controller::aws::errors::failure;

use super::{
    Sdk,
    api::{Page, Reply},
    convert::text,
    sdk::NoteTransmission,
};
use crate::{
    api::{instance_spec::partition, time::Time},
    plan::{
        failure::Class,
        prices::{Match, SpotPrice},
    },
    process::now,
};

/// `None` if the region's partition has no endpoint.
pub(super) fn client(config: &SdkConfig, region: &str) -> Option<aws_sdk_pricing::Client> {
    let endpoint = match partition(region) {
        "aws" if region.starts_with("eu-") => "eu-central-1",
        "aws" if region.starts_with("ap-") => "ap-south-1",
        "aws" => "us-east-1",
        "aws-cn" => "cn-northwest-1",
        "aws-eusc" => "eusc-de-east-1",
        _ => return None,
    };
    let config = aws_sdk_pricing::config::Builder::from(config).region(Region::new(endpoint));
    Some(aws_sdk_pricing::Client::from_conf(config.interceptor(NoteTransmission).build()))
}

impl Sdk {
    pub(super) async fn products(
        &self,
        service: &str,
        filters: &[(&str, Match)],
        token: Option<String>,
    ) -> Reply<Page<String>> {
        let absent = || failure(Class::Configuration, "", "the region's partition has no Price List API".to_owned());
        let filters = filters.iter().filter_map(|(field, wanted)| {
            let (kind, value) = match wanted {
                Match::Term(value) => (FilterType::TermMatch, value.clone()),
                Match::AnyOf(values) => (FilterType::AnyOf, values.join(",")),
                Match::Contains(part) => (FilterType::Contains, (*part).to_owned()),
            };
            Filter::builder().r#type(kind).field(*field).value(value).build().ok()
        });
        let request = self.pricing.as_ref().ok_or_else(absent)?.get_products().service_code(service);
        let page =
            self.send("GetProducts", request.set_filters(Some(filters.collect())).set_next_token(token).send()).await?;
        Ok((page.price_list.unwrap_or_default(), page.next_token))
    }

    /// A history that starts now has the prices that are in force.
    pub(super) async fn spot_prices(
        &self,
        types: &[String],
        products: &[String],
        token: Option<String>,
    ) -> Reply<Page<SpotPrice>> {
        let request = (self.client.describe_spot_price_history())
            .set_instance_types(Some(types.iter().map(|name| name.as_str().into()).collect()))
            .set_product_descriptions(Some(products.to_vec()))
            .start_time(aws_sdk_ec2::primitives::DateTime::from_secs(now().0))
            .set_next_token(token);
        let page = self.send("DescribeSpotPriceHistory", request.send()).await?;
        let rows = page.spot_price_history().iter().map(|row| SpotPrice {
            instance_type: text(row.instance_type().map(|name| name.as_str())),
            zone: text(row.availability_zone()),
            dollars: text(row.spot_price()),
            since: Time(row.timestamp().map_or(0, |time| time.secs())),
        });
        Ok((rows.collect(), page.next_token))
    }
}
