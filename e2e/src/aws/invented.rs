//! Instances that moto never sees, described at about the length that EC2 describes one.

use std::net::Ipv4Addr;

use serde_json::{Value, json};

use super::account::{ACCOUNT, VPC};
use super::launch::is_spot;
use super::wire::{Params, tag_set};

/// `first` numbers the instances.
pub(super) fn reservation(region: &str, zone: &str, request: &Params, first: usize, count: usize) -> Value {
    let instance = |index| instance(region, zone, request, first + index, index);
    json!({"reservationId": format!("r-{first:017x}"), "instancesSet": (0..count).map(instance).collect::<Value>()})
}

fn instance(region: &str, zone: &str, request: &Params, number: usize, launch_index: usize) -> Value {
    let id = |prefix: &str| format!("{prefix}-{number:017x}");
    let address = Ipv4Addr::from_bits(Ipv4Addr::new(10, 77, 64, 4).to_bits() + number as u32).to_string();
    let name = format!("ip-{}.{region}.compute.internal", address.replace('.', "-"));
    let (now, subnet) = (format!("{:.3}", jiff::Timestamp::now()), request.get("NetworkInterface.1.SubnetId"));
    let groups = request.list("NetworkInterface.1.SecurityGroupId");
    let groups: Value = groups.iter().map(|id| json!({"groupId": id, "groupName": "workers"})).collect();
    let [_, _, high, low] = (number as u32).to_be_bytes();
    let interface = json!({
        "networkInterfaceId": id("eni"), "subnetId": subnet, "vpcId": VPC, "ownerId": ACCOUNT, "status": "in-use",
        "macAddress": format!("02:00:00:00:{high:02x}:{low:02x}"), "interfaceType": "interface", "groupSet": groups,
        "privateIpAddress": address, "privateDnsName": name, "sourceDestCheck": true,
        "privateIpAddressesSet": [{"privateIpAddress": address, "privateDnsName": name, "primary": true}],
        "attachment": {
            "attachmentId": id("eni-attach"), "deviceIndex": 0, "networkCardIndex": 0, "status": "attached",
            "attachTime": now, "deleteOnTermination": true,
        },
    });
    let volume = json!({"volumeId": id("vol"), "status": "attached", "attachTime": now, "deleteOnTermination": true});
    let profile = request.get("IamInstanceProfile.Name").unwrap_or_default();
    json!({
        "instanceId": id("i"), "amiLaunchIndex": launch_index, "clientToken": request.get("ClientToken"),
        "imageId": request.get("ImageId"), "instanceType": request.get("InstanceType"), "launchTime": now,
        "instanceLifecycle": is_spot(request).then_some("spot"),
        "placement": {"availabilityZone": zone, "tenancy": "default"},
        "vpcId": VPC, "subnetId": subnet, "groupSet": groups, "sourceDestCheck": true,
        "privateDnsName": name, "privateIpAddress": address, "networkInterfaceSet": [interface],
        "rootDeviceType": "ebs", "rootDeviceName": "/dev/sda1",
        "blockDeviceMapping": [{"deviceName": "/dev/sda1", "ebs": volume}],
        "iamInstanceProfile": {"arn": format!("arn:aws:iam::{ACCOUNT}:instance-profile/{profile}"), "id": id("AIPA")},
        "architecture": "x86_64", "virtualizationType": "hvm", "hypervisor": "xen", "bootMode": "uefi-preferred",
        "ebsOptimized": true, "enaSupport": true, "monitoring": {"state": "disabled"},
        "platformDetails": "Linux/UNIX", "usageOperation": "RunInstances", "usageOperationUpdateTime": now,
        "cpuOptions": {"coreCount": 1, "threadsPerCore": 2},
        "capacityReservationSpecification": {"capacityReservationPreference": "open"},
        "hibernationOptions": {"configured": false}, "enclaveOptions": {"enabled": false},
        "maintenanceOptions": {"autoRecovery": "default"},
        "metadataOptions": {
            "state": "applied", "httpTokens": "required", "httpPutResponseHopLimit": 2, "httpEndpoint": "enabled",
            "httpProtocolIpv6": "disabled", "instanceMetadataTags": "disabled",
        },
        "privateDnsNameOptions": {
            "hostnameType": "ip-name", "enableResourceNameDnsARecord": false, "enableResourceNameDnsAAAARecord": false,
        },
        "tagSet": tag_set(&request.tags_for("instance")),
    })
}
