//! RunInstances. The mapping from a frozen request must stay as it is: a later version may have to repeat the call.

use aws_sdk_ec2::operation::run_instances::builders::RunInstancesFluentBuilder;
use aws_sdk_ec2::types::{
    BlockDeviceMapping, CapacityReservationSpecification, CapacityReservationTarget, EbsBlockDevice,
    HostnameType as SdkHostnameType, HttpTokensState, IamInstanceProfileSpecification, InstanceMarketOptionsRequest,
    InstanceMetadataEndpointState, InstanceMetadataOptionsRequest, InstanceMetadataProtocolState,
    InstanceMetadataTagsState, InstanceNetworkInterfaceSpecification, MarketType, Placement,
    PrivateDnsNameOptionsRequest, ResourceType, SpotInstanceType, SpotMarketOptions, TagSpecification,
};

use super::{Sdk, convert};
use crate::{
    api::{
        host::HostnameType,
        instance_spec::Spot,
        volume::{Disk, ExtraVolume},
    },
    plan::request::LaunchRequest,
};

impl Sdk {
    pub(super) fn launch_call(&self, request: &LaunchRequest) -> RunInstancesFluentBuilder {
        let is_ipv6_only = request.hostname_type == HostnameType::ResourceName;
        let interface = InstanceNetworkInterfaceSpecification::builder()
            .device_index(0)
            .subnet_id(&request.subnet)
            .set_groups(Some(request.security_groups.clone()))
            .set_associate_public_ip_address(request.public_ip)
            .set_ipv6_address_count(request.ipv6.then_some(1))
            .set_interface_type(request.efa_interfaces.map(|_| "efa".to_owned()))
            .delete_on_termination(true);
        // The others have no address, so neither the system nor a CNI plugin takes them for the node's network.
        let other_interfaces = (1..request.efa_interfaces.unwrap_or(0)).map(|card| {
            let interface = InstanceNetworkInterfaceSpecification::builder().network_card_index(card).device_index(1);
            let interface = interface.interface_type("efa-only").subnet_id(&request.subnet);
            interface.set_groups(Some(request.security_groups.clone())).delete_on_termination(true).build()
        });
        let of_reservation = |name: &str| InstanceMarketOptionsRequest::builder().market_type(name.into()).build();
        let market = request.spot.as_ref().map(market).or(request.market_type.as_deref().map(of_reservation));
        let endpoint = request.metadata_endpoint;
        let has_ipv6_endpoint = endpoint.map_or(request.ipv6, |endpoint| endpoint.ipv6);
        let metadata = InstanceMetadataOptionsRequest::builder()
            .http_tokens(if request.require_imdsv2 { HttpTokensState::Required } else { HttpTokensState::Optional })
            .http_put_response_hop_limit(request.metadata_hop_limit)
            .set_http_endpoint(endpoint.map(|_| InstanceMetadataEndpointState::Enabled))
            .set_instance_metadata_tags(endpoint.map(|_| InstanceMetadataTagsState::Disabled))
            .set_http_protocol_ipv6(has_ipv6_endpoint.then_some(InstanceMetadataProtocolState::Enabled));
        let naming = PrivateDnsNameOptionsRequest::builder()
            .hostname_type(if is_ipv6_only { SdkHostnameType::ResourceName } else { SdkHostnameType::IpName })
            .set_enable_resource_name_dns_aaaa_record(is_ipv6_only.then_some(true));
        let profile = request.profile.as_ref().map(|profile| {
            let builder = IamInstanceProfileSpecification::builder();
            if profile.starts_with("arn:") { builder.arn(profile) } else { builder.name(profile) }.build()
        });
        let placement = Placement::builder()
            .availability_zone(&request.zone)
            .set_group_name(request.placement.group.clone())
            .set_tenancy(request.placement.tenancy.map(|tenancy| <&str>::from(tenancy).into()));
        let reservation = request.placement.capacity_reservation.as_ref().map(|id| {
            let target = CapacityReservationTarget::builder().capacity_reservation_id(id).build();
            CapacityReservationSpecification::builder().capacity_reservation_target(target).build()
        });
        let tagged = [ResourceType::Instance, ResourceType::Volume, ResourceType::NetworkInterface].into_iter();
        let tagged = tagged.chain(request.spot.as_ref().map(|_| ResourceType::SpotInstancesRequest));
        let tags = |kind| {
            TagSpecification::builder().resource_type(kind).set_tags(Some(convert::sdk_tags(&request.tags))).build()
        };

        (self.client.run_instances())
            .min_count(1)
            .image_id(&request.image)
            .instance_type(request.instance_type.as_str().into())
            .placement(placement.build())
            .set_capacity_reservation_specification(reservation)
            .set_network_interfaces(Some([interface.build()].into_iter().chain(other_interfaces).collect()))
            .metadata_options(metadata.build())
            .private_dns_name_options(naming.build())
            .set_iam_instance_profile(profile)
            .set_key_name(request.key_name.clone())
            .set_block_device_mappings(Some(request.volumes.iter().map(mapping).collect()))
            .set_instance_market_options(market)
            .set_tag_specifications(Some(tagged.map(tags).collect()))
            .user_data(request.userdata.expose())
    }
}

fn mapping(volume: &ExtraVolume) -> BlockDeviceMapping {
    let mapping = BlockDeviceMapping::builder().device_name(&volume.device);
    match &volume.disk {
        Disk::InstanceStore(name) => mapping.virtual_name(name),
        Disk::Ebs(ebs) => mapping.ebs(
            EbsBlockDevice::builder()
                .delete_on_termination(true)
                .volume_size(ebs.gib)
                .volume_type(ebs.kind.as_str().into())
                .set_iops(ebs.iops)
                .set_throughput(ebs.throughput)
                // `false` would be refused for an image whose snapshot is encrypted.
                .set_encrypted(ebs.encrypted.then_some(true))
                .set_kms_key_id(ebs.kms_key.clone())
                .build(),
        ),
    }
    .build()
}

fn market(spot: &Spot) -> InstanceMarketOptionsRequest {
    let options = SpotMarketOptions::builder()
        .set_max_price(spot.max_price.clone())
        .spot_instance_type(if spot.persistent.is_some() {
            SpotInstanceType::Persistent
        } else {
            SpotInstanceType::OneTime
        })
        .set_instance_interruption_behavior(spot.persistent.as_deref().map(Into::into));
    InstanceMarketOptionsRequest::builder().market_type(MarketType::Spot).spot_options(options.build()).build()
}

#[cfg(test)]
mod tests;
