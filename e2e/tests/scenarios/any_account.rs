//! Accounts, regions and policies that differ from the simplest one.

use anyhow::{Result, ensure};
use drover_e2e::Lab;
use drover_e2e::aws::{AMI, AwsError, CLUSTER_TAG, Fault, Instance, Offering, SUBNETS, Shortage, State, VPC, ZONES};
use drover_e2e::cluster::{MACHINES, Object};
use drover_e2e::pool::Pool;
use drover_e2e::upstream::{Ids, Upstream};
use serde_json::json;

use crate::common::{by_zone, ever_launched, launched, of_type, over_zones, replaced};

fn refusal(code: &str) -> Shortage {
    Shortage::Refuse(AwsError::new(code, "EC2 refuses this launch."))
}

/// Runs every step to its end, so that one failure does not hide another.
macro_rules! steps {
    ($lab:expr, $($step:ident),+ $(,)?) => {{
        let ($($step),+) = tokio::join!($($step($lab)),+);
        let failures = [$($step.err().map(|error| format!("{}: {error:#}", stringify!($step)))),+];
        let failures: Vec<_> = failures.into_iter().flatten().collect();
        ensure!(failures.is_empty(), "{}", failures.join("\n"));
    }};
}

#[tokio::test]
async fn an_account_with_its_own_metadata_defaults_gets_nodes() -> Result<()> {
    let lab = Lab::start().await?;
    lab.aws.configure(|account| account.tags_in_metadata_by_default = true);
    let _drover = lab.drover().start().await?;
    lab.create(&Pool::new("strict", 1)).await?;
    lab.settled("strict").await?;
    assert_eq!(lab.instances("strict")[0].request.get("MetadataOptions.HttpEndpoint"), Some("enabled"));
    lab.finish()
}

#[tokio::test]
async fn a_refusal_leads_to_the_next_choice_or_a_smaller_batch() -> Result<()> {
    let lab = Lab::start().await?;
    let _drover = lab.drover().start().await?;
    steps!(
        &lab,
        a_zone_without_the_volume_type_is_left_out,
        an_account_without_spot_gets_on_demand,
        what_fits_in_the_quota_is_launched,
        what_fits_in_the_subnet_is_launched,
        a_xen_type_launches_with_two_address_families,
        a_reclaimed_spot_type_is_avoided_if_there_is_another,
    );
    lab.finish()
}

async fn a_zone_without_the_volume_type_is_left_out(lab: &Lab) -> Result<()> {
    let first_zone = Offering { zone: Some(ZONES[0].into()), ..of_type("c5.large") };
    lab.aws.run_short(first_zone, refusal("VolumeTypeNotAvailableInZone"));
    lab.create(&over_zones("disks", 2).aws(json!({"instanceType": "c5.large"}))).await?;
    ensure!(by_zone(lab, "disks").await? == [0, 1, 1]);
    Ok(())
}

async fn an_account_without_spot_gets_on_demand(lab: &Lab) -> Result<()> {
    let spot = Offering { spot: Some(true), ..of_type("c5.xlarge") };
    lab.aws.run_short(spot, refusal("AuthFailure.ServiceLinkedRoleCreationNotPermitted"));
    let fields = json!({"instanceType": "c5.xlarge", "isSpotInstance": true, "spotInstanceConfig": {"fallbackToOnDemand": true}});
    lab.create(&Pool::new("no-spot", 1).aws(fields)).await?;
    lab.settled("no-spot").await.map(drop)
}

async fn what_fits_is_launched(lab: &Lab, pool: &str, instance_type: &str, code: &'static str) -> Result<String> {
    let limit = lab.aws.run_short(of_type(instance_type), Shortage::Limit(3, code));
    lab.create(&Pool::new(pool, 5).aws(json!({"instanceType": instance_type}))).await?;
    launched(lab, pool, 3).await?;
    let explanation = lab.explains(pool, &[code]).await?;
    limit.lift();
    lab.settled(pool).await.map(|_| explanation)
}

async fn what_fits_in_the_quota_is_launched(lab: &Lab) -> Result<()> {
    what_fits_is_launched(lab, "quota", "m5.large", "VcpuLimitExceeded").await.map(drop)
}

async fn what_fits_in_the_subnet_is_launched(lab: &Lab) -> Result<()> {
    let explanation = what_fits_is_launched(lab, "addresses", "m5.xlarge", "InsufficientFreeAddressesInSubnet").await?;
    ensure!(explanation.contains("subnetIds"), "there is no advice in {explanation}");
    Ok(())
}

async fn a_xen_type_launches_with_two_address_families(lab: &Lab) -> Result<()> {
    let pool = Pool::new("xen", 1).aws(json!({"instanceType": "t2.medium"}));
    lab.create(&pool.provider_spec(json!({"network": {"ipFamily": "IPv4+IPv6"}}))).await?;
    launched(lab, "xen", 1).await.map(drop)
}

async fn a_reclaimed_spot_type_is_avoided_if_there_is_another(lab: &Lab) -> Result<()> {
    let fields = json!({"instanceType": "r5.large", "fallbackInstanceTypes": ["r5.xlarge"], "isSpotInstance": true});
    lab.create(&Pool::new("reclaimed", 1).aws(fields)).await?;
    for next_type in ["r5.xlarge", "r5.large"] {
        let machines = lab.settled("reclaimed").await?;
        let reason = "Server.SpotInstanceTermination: Spot instance termination";
        lab.aws.end_instance(machines[0].instance_id(), State::Terminated, reason).await?;
        replaced(lab, "reclaimed", &machines).await?;
        let request = lab.instances("reclaimed").remove(0).request;
        ensure!(request.get("InstanceType") == Some(next_type), "the replacement is no {next_type}");
    }
    Ok(())
}

#[tokio::test]
async fn look_ups_give_a_network_that_works() -> Result<()> {
    let lab = Lab::start().await?;
    let _drover = lab.drover().start().await?;
    steps!(
        &lab,
        a_zone_without_the_type_is_not_chosen,
        a_full_subnet_is_exchanged_within_its_zone,
        a_group_of_another_vpc_may_be_named,
        a_missing_vpc_is_named,
    );
    lab.finish()
}

async fn a_zone_without_the_type_is_not_chosen(lab: &Lab) -> Result<()> {
    lab.aws.configure(|region| region.not_offered = vec![(ZONES[0], "c5.large"), (ZONES[2], "c5.large")]);
    let fields = json!({"subnetId": null, "availabilityZone": null, "instanceType": "c5.large"});
    lab.create(&Pool::new("offered", 1).aws(fields)).await?;
    ensure!(by_zone(lab, "offered").await? == [0, 1, 0]);
    Ok(())
}

async fn a_full_subnet_is_exchanged_within_its_zone(lab: &Lab) -> Result<()> {
    lab.create(&Pool::new("crowded", 1).aws(json!({"subnetId": null}))).await?;
    lab.settled("crowded").await?;
    let subnet = [("VpcId", VPC), ("CidrBlock", "10.77.8.0/24"), ("AvailabilityZone", ZONES[0])];
    let spare = lab.aws.ec2("CreateSubnet", &subnet).await?.text("/subnet/subnetId").to_owned();
    lab.aws
        .ec2("CreateTags", &[("ResourceId.1", &spare), ("Tag.1.Key", CLUSTER_TAG), ("Tag.1.Value", "shared")])
        .await?;
    lab.aws.configure(|account| account.full_subnets.push(SUBNETS[0].into()));
    lab.scale("crowded", 2).await?;
    let instances = launched(lab, "crowded", 2).await?;
    ensure!(instances[1].details["subnetId"] == spare && ever_launched(lab, "crowded") == 2);
    Ok(())
}

async fn a_group_of_another_vpc_may_be_named(lab: &Lab) -> Result<()> {
    let vpc = lab.aws.ec2("CreateVpc", &[("CidrBlock", "10.99.0.0/16")]).await?;
    let group = [("GroupName", "associated"), ("GroupDescription", "shared"), ("VpcId", vpc.text("/vpc/vpcId"))];
    let group = lab.aws.ec2("CreateSecurityGroup", &group).await?;
    let fields = json!({"securityGroupIDs": [group["groupId"]], "subnetId": SUBNETS[2], "availabilityZone": null});
    lab.create(&Pool::new("associated", 1).aws(fields)).await?;
    launched(lab, "associated", 1).await.map(drop)
}

async fn a_missing_vpc_is_named(lab: &Lab) -> Result<()> {
    lab.create(&Pool::new("lost", 1).aws(json!({"vpcId": "vpc-0dead", "subnetId": null}))).await?;
    lab.explains("lost", &["VPCNotFound", "vpc-0dead", "vpcId"]).await.map(drop)
}

#[tokio::test]
async fn a_spot_launch_is_found_without_its_client_token() -> Result<()> {
    let lab = Lab::start().await?;
    lab.aws.configure(|ec2| ec2.spot_instances_lack_client_token = true);
    lab.aws.inject("RunInstances", Fault::LoseReply).times(1);
    lab.aws.inject("RunInstances", Fault::Refuse(AwsError::new("IdempotentInstanceTerminated", "The token is used.")));
    let _drover = lab.drover().start().await?;
    lab.create(&Pool::new("spot", 1).aws(json!({"isSpotInstance": true}))).await?;
    lab.settled("spot").await?;
    assert_eq!(ever_launched(&lab, "spot"), 1);
    lab.finish()
}

#[tokio::test]
async fn the_other_zones_are_managed_while_one_fails() -> Result<()> {
    let lab = Lab::start().await?;
    let drover = lab.drover().start().await?;
    lab.create(&over_zones("spread", 3)).await?;
    let machines = lab.settled("spread").await?;
    drover.stop().await?;
    lab.aws.configure(|region| region.failed_zone = Some(ZONES[2]));
    let _drover = lab.drover().start().await?;
    lab.scale("spread", 0).await?;
    let left = launched(&lab, "spread", 1).await?;
    assert_eq!(left[0].zone, ZONES[2]);
    lab.aws.configure(|region| region.failed_zone = None);
    replaced(&lab, "spread", &machines).await?;
    lab.finish()
}

/// A spot instance as upstream launches it, with tags on the instance alone, for a Machine whose spec has a reference.
async fn upstream_spot(lab: &Lab, upstream: &Upstream<'_>, name: &str, kind: &str) -> Result<Instance> {
    let secret = json!({"secretKeyRef": {"namespace": "kube-system", "name": "settings", "key": "profile"}});
    let fields = json!({
        "isSpotInstance": true, "spotInstanceConfig": {"persistentRequest": kind == "persistent"}, "instanceProfile": secret,
    });
    let mut machine = Pool::new(name, 1).aws(fields).lone_machine();
    machine["metadata"]["finalizers"] = json!(["machine-delete-finalizer", "machine-node-delete-finalizer"]);
    let machine = lab.cluster.create(MACHINES, &machine).await?;
    let request = [
        ("ImageId", AMI),
        ("InstanceType", "t3.medium"),
        ("MinCount", "1"),
        ("MaxCount", "1"),
        ("NetworkInterface.1.DeviceIndex", "0"),
        ("NetworkInterface.1.SubnetId", SUBNETS[0]),
        ("InstanceMarketOptions.MarketType", "spot"),
        ("InstanceMarketOptions.SpotOptions.SpotInstanceType", kind),
        ("TagSpecification.1.ResourceType", "instance"),
        ("TagSpecification.1.Tag.1.Key", CLUSTER_TAG),
        ("TagSpecification.1.Tag.1.Value", "owned"),
        ("TagSpecification.1.Tag.2.Key", "Machine-UID"),
        ("TagSpecification.1.Tag.2.Value", machine.text("/metadata/uid")),
    ];
    let instance = lab.aws.instance(lab.aws.ec2("RunInstances", &request).await?.text("/instancesSet/0/instanceId"))?;
    upstream.boot(&machine, &instance, Ids::External).await?;
    Ok(instance)
}

async fn is_terminated(lab: &Lab, instance: &Instance) -> Result<()> {
    lab.until(&format!("{instance:?} is terminated"), async || {
        ensure!(!lab.aws.instance(&instance.id)?.is_live());
        Ok(())
    })
    .await
}

#[tokio::test]
async fn adopted_instances_with_untagged_parts_are_retagged_and_terminated() -> Result<()> {
    let lab = Lab::start().await?;
    let upstream = Upstream::new(&lab);
    let one_time = upstream_spot(&lab, &upstream, "one-time", "one-time").await?;
    let persistent = upstream_spot(&lab, &upstream, "persistent", "persistent").await?;
    let _drover = lab.drover().start().await?;
    lab.cluster.kubectl("wait machines --all --for=jsonpath={.status.instance.id} --timeout=100s").await?;

    let tags = json!({"spec": {"providerSpec": {"value": {"cloudProviderSpec": {"tags": {"team": "a"}}}}}});
    lab.cluster.patch(MACHINES, "one-time", tags).await?;
    lab.until("the instance has the new tag", async || {
        ensure!(lab.aws.instance(&one_time.id)?.tag("team") == Some("a"));
        Ok(())
    })
    .await?;
    lab.cluster.kubectl("delete machines --all --wait=false").await?;
    is_terminated(&lab, &one_time).await?;

    // A persistent request would launch another instance, so the admin must cancel what drover may not.
    let request = persistent.id.replacen("i-", "sir-", 1);
    lab.until("the Machine says what to do", async || {
        let explanation = lab.cluster.get(MACHINES, "persistent").await?.explanation();
        ensure!(explanation.contains(&format!("cancel spot request {request} yourself")), "{explanation}");
        Ok(())
    })
    .await?;
    assert!(lab.aws.instance(&persistent.id)?.is_live());
    lab.aws.ec2("CancelSpotInstanceRequests", &[("SpotInstanceRequestId.1", &request)]).await?;
    is_terminated(&lab, &persistent).await?;
    drop(upstream);
    lab.finish()
}
