//! What drover finds for itself when a spec leaves it out, and that it then sticks to its choice.

use anyhow::{Result, ensure};
use drover_e2e::Lab;
use drover_e2e::aws::{
    AwsError, CLUSTER_TAG, Fault, Instance, NEWEST_BUILD, NEXT_BUILD, SECURITY_GROUP, SUBNETS, VPC, ZONES,
};
use drover_e2e::cluster::Object;
use drover_e2e::nodes::UserData;
use drover_e2e::pool::Pool;
use serde_json::{Value, json};

use crate::common::launched;

/// A system, the start of its images' names, and their owner.
const SYSTEMS: [(&str, &str, &str); 7] = [
    ("ubuntu", "ubuntu/images/", "099720109477"),
    ("debian", "debian-", "136693071363"),
    ("amzn2023", "al2023-ami-", "137112412989"),
    ("amzn2", "amzn2-ami-", "137112412989"),
    ("rockylinux", "Rocky-9-", "792107900819"),
    ("rhel", "RHEL-9", "309956199498"),
    ("flatcar", "Flatcar-stable-", "075585003325"),
];
const ARCHITECTURES: [(&str, &str); 2] = [("t3.medium", "x86_64"), ("t4g.medium", "arm64")];

async fn image_of(lab: &Lab, instance: &Instance) -> Result<Value> {
    let id = instance.details.text("/imageId");
    Ok(lab.aws.moto("DescribeImages", &[("ImageId.1", id)]).await?["imagesSet"][0].take())
}

#[tokio::test]
async fn each_system_gets_its_newest_image_and_keeps_it() -> Result<()> {
    let lab = Lab::start().await?;
    let drover = lab.drover().start().await?;
    let pool = |name: &str, system, instance_type| {
        let pool = Pool::new(name, 1).provider_spec(json!({"operatingSystem": system}));
        pool.aws(json!({"ami": null, "instanceType": instance_type}))
    };
    let name = |system, instance_type| format!("{system}-{instance_type}");
    for (system, ..) in SYSTEMS {
        for (instance_type, _) in ARCHITECTURES {
            lab.create(&pool(&name(system, instance_type), system, instance_type)).await?;
        }
    }
    for (system, prefix, owner) in SYSTEMS {
        for (instance_type, architecture) in ARCHITECTURES {
            let machine = lab.settled(&name(system, instance_type)).await?.remove(0);
            let instance = lab.aws.instance(machine.instance_id())?;
            let image = image_of(&lab, &instance).await?;
            assert!(image.text("/name").starts_with(prefix) && image.text("/name").contains(NEWEST_BUILD), "{image}");
            assert_eq!([image.text("/imageOwnerId"), image.text("/architecture")], [owner, architecture]);
            assert_eq!(instance.request.get("BlockDeviceMapping.1.DeviceName"), image["rootDeviceName"].as_str());
        }
    }

    // The restart shows that the pin is stored, and not merely cached.
    drover.stop().await?;
    lab.aws.publish_next_images();
    let _drover = lab.drover().start().await?;
    lab.create(&pool("later", "ubuntu", "t3.medium")).await?;
    let later = launched(&lab, "later", 1).await?;
    assert!(image_of(&lab, &later[0]).await?.text("/name").contains(NEXT_BUILD));
    lab.scale("ubuntu-t3.medium", 2).await?;
    for instance in launched(&lab, "ubuntu-t3.medium", 2).await? {
        assert!(image_of(&lab, &instance).await?.text("/name").contains(NEWEST_BUILD));
    }
    assert_eq!(lab.aws.count("TerminateInstances"), 0, "a restart or a newer image replaced a node");
    lab.finish()
}

#[tokio::test]
async fn subnets_and_security_groups_are_found_and_kept() -> Result<()> {
    let lab = Lab::start().await?;
    let drover = lab.drover().start().await?;
    let pool = |name| Pool::new(name, 1).aws(json!({"securityGroupIDs": null}));

    // With no worker and no tagged group there is only the VPC's default.
    lab.create(&pool("first").aws(json!({"subnetId": null, "availabilityZone": ZONES[1]}))).await?;
    let instance = launched(&lab, "first", 1).await?.remove(0);
    assert_eq!(instance.details["subnetId"], SUBNETS[1]);
    assert_eq!(instance.details.text("/groupSet/0/groupName"), "default");
    lab.explains("first", &["Warning=True", "default", "securityGroupIDs"]).await?;
    lab.delete_everything().await?;

    // The cloud controller tags its load balancers' groups too.
    tagged_group(&lab, "k8s-elb-a1b2c3", "Security group for Kubernetes ELB a1b2c3 (default/shop)").await?;
    let nodes = tagged_group(&lab, "nodes", "The cluster's nodes").await?;
    drover.stop().await?;
    let drover = lab.drover().start().await?;
    lab.create(&pool("tagged")).await?;
    assert_eq!(groups(&lab, "tagged").await?, [nodes.as_str()]);

    // With no instance left to copy from, only the pin can keep the pool going.
    lab.scale("tagged", 0).await?;
    lab.settled("tagged").await?;
    let rival = tagged_group(&lab, "rival", "A group that came later").await?;
    drover.stop().await?;
    let _drover = lab.drover().start().await?;
    lab.create(&pool("unclear")).await?;
    lab.explains("unclear", &[&nodes, &rival]).await?;
    assert!(lab.instances("unclear").is_empty());
    lab.scale("tagged", 1).await?;
    assert_eq!(groups(&lab, "tagged").await?, [nodes.as_str()]);
    lab.delete_everything().await?;

    // The groups of existing workers come before any tag.
    lab.create(&Pool::new("existing", 1)).await?;
    lab.settled("existing").await?;
    lab.create(&pool("follower")).await?;
    assert_eq!(groups(&lab, "follower").await?, [SECURITY_GROUP]);
    lab.finish()
}

const CNI_DNS_AND_ADD_ON: &str = "
{apiVersion: v1, kind: ConfigMap, metadata: {name: cilium-config, namespace: kube-system}, data: {routing-mode: native}}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: kubelet-config, namespace: kube-system}
data: {kubelet: 'clusterDomain: corp.example'}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: aws-node, namespace: kube-system}
spec:
  selector: {matchLabels: {app: cni}}
  template: {metadata: {labels: {app: cni}}, spec: {containers: [{name: cni, image: amazon-k8s-cni}]}}
---
apiVersion: v1
kind: Pod
metadata: {name: balancer, namespace: kube-system}
spec: {nodeName: NODE, containers: [{name: main, image: 'eks/aws-load-balancer-controller:v2'}]}
";

#[tokio::test]
async fn new_instances_get_safe_values_and_written_ones_win_without_a_rollout() -> Result<()> {
    let lab = Lab::start().await?;
    let gateway = lab.aws.ec2("CreateInternetGateway", &[]).await?;
    let gateway = gateway.text("/internetGateway/internetGatewayId");
    lab.aws.ec2("AttachInternetGateway", &[("InternetGatewayId", gateway), ("VpcId", VPC)]).await?;
    route(&lab, SUBNETS[0], ("GatewayId", gateway)).await?;
    let balancers = tagged_group(&lab, "k8s-elb-a1b2c3", "A load balancer").await?;
    let nodes = tagged_group(&lab, "nodes", "The cluster's nodes").await?;
    let drover = lab.drover().flag("--default-metadata-hop-limit=2").start().await?;
    let denial = AwsError::new("UnauthorizedOperation", "You are not authorized to perform this operation.");
    let denied = lab.aws.inject("DescribeRouteTables", Fault::Refuse(denial));
    lab.create(&Pool::new("web", 1).aws(json!({
        "subnetId": null, "diskType": null, "securityGroupIDs": null, "securityGroupSelector": {"tags": {CLUSTER_TAG: "*"}},
    })))
    .await?;
    lab.explains("web", &["AWSUnauthorized", "allow ec2:DescribeRouteTables"]).await?;
    denied.lift();
    let first = "hops 2, check true, address true, gp3 encrypted, cluster.local null";
    have(&lab, &[first]).await?;
    assert_eq!(groups(&lab, "web").await?, [nodes], "{balancers} is a load balancer's");

    // The zone gains a private subnet, and the cluster a CNI and a domain. Only the next instance follows them.
    let subnet = [("VpcId", VPC), ("CidrBlock", "10.77.8.0/24"), ("AvailabilityZone", ZONES[0])];
    let private = lab.aws.ec2("CreateSubnet", &subnet).await?.text("/subnet/subnetId").to_owned();
    lab.aws
        .ec2("CreateTags", &[("ResourceId.1", &private), ("Tag.1.Key", CLUSTER_TAG), ("Tag.1.Value", "owned")])
        .await?;
    let nat = lab.aws.ec2("CreateNatGateway", &[("SubnetId", SUBNETS[0])]).await?;
    route(&lab, &private, ("NatGatewayId", nat.text("/natGateway/natGatewayId"))).await?;
    let machines = lab.settled("web").await?;
    lab.cluster.apply(&CNI_DNS_AND_ADD_ON.replace("NODE", machines[0].text("/status/nodeRef/name"))).await?;
    drover.stop().await?;
    let _drover = lab.drover().start().await?;
    lab.scale("web", 2).await?;
    let second = "hops 1, check false, address false, gp3 encrypted, corp.example 17";
    have(&lab, &[first, second]).await?;
    assert_eq!(lab.instances("web")[1].details["subnetId"], private);
    let unfit = &lab.instances("web")[0].id;
    lab.shell()?.expect("drover doctor", 1, &["aws-load-balancer-controller in kube-system", unfit]).await?;

    let edit = async |replicas: u32, cloud: Value| {
        let template = json!({"spec": {"providerSpec": {"value": {"cloudProviderSpec": cloud}}}});
        lab.edit("web", json!({"replicas": replicas, "template": template})).await
    };
    let old_defaults = json!({
        "assignPublicIP": true, "sourceDestCheck": true, "ebsVolumeEncrypted": false, "diskType": "standard",
        "instanceMetadataOptions": {"httpPutResponseHopLimit": 3},
    });
    edit(3, old_defaults.clone()).await?;
    let third = "hops 3, check true, address true, standard plain, corp.example 17";
    let with_hops = |limit: &str, instance: &str| format!("hops {limit}{}", &instance["hops 1".len()..]);
    have(&lab, &[&with_hops("3", first), &with_hops("3", second), third]).await?;

    edit(4, old_defaults.as_object().into_iter().flatten().map(|(key, _)| (key.clone(), Value::Null)).collect())
        .await?;
    have(&lab, &[&with_hops("1", first), second, &with_hops("1", third), second]).await?;
    assert_eq!((lab.sets("web").await?.len(), lab.aws.instances().len()), (1, 4));
    lab.finish()
}

/// Gives the subnet a route table of its own, with a default route to this target.
async fn route(lab: &Lab, subnet: &str, target: (&str, &str)) -> Result<()> {
    let table = lab.aws.ec2("CreateRouteTable", &[("VpcId", VPC)]).await?;
    let table = ("RouteTableId", table.text("/routeTable/routeTableId"));
    lab.aws.ec2("CreateRoute", &[table, ("DestinationCidrBlock", "0.0.0.0/0"), target]).await?;
    lab.aws.ec2("AssociateRouteTable", &[table, ("SubnetId", subnet)]).await?;
    Ok(())
}

/// Waits until the pool `web` has settled with such instances, in the order of their launch.
async fn have(lab: &Lab, expected: &[&str]) -> Result<()> {
    let describe = |it: &Instance| {
        let sent = |name| it.request.get(name).unwrap_or_default();
        let kubelet = UserData::parse(&it.user_data)?.kubelet_config()?;
        Ok(format!(
            "hops {}, check {}, address {}, {} {}, {} {}",
            it.details.text("/metadataOptions/httpPutResponseHopLimit"),
            it.details.text("/sourceDestCheck"),
            sent("NetworkInterface.1.AssociatePublicIpAddress"),
            sent("BlockDeviceMapping.1.Ebs.VolumeType"),
            if sent("BlockDeviceMapping.1.Ebs.Encrypted") == "true" { "encrypted" } else { "plain" },
            kubelet.text("/clusterDomain"),
            kubelet["maxPods"],
        ))
    };
    lab.until("the instances are as expected", async || {
        let found = lab.instances("web").iter().map(describe).collect::<Result<Vec<_>>>()?;
        ensure!(found == expected, "{found:#?} are not {expected:#?}");
        Ok(())
    })
    .await?;
    lab.settled("web").await.map(drop)
}

async fn tagged_group(lab: &Lab, name: &str, description: &str) -> Result<String> {
    let group = [("GroupName", name), ("GroupDescription", description), ("VpcId", VPC)];
    let id = lab.aws.ec2("CreateSecurityGroup", &group).await?.text("/groupId").to_owned();
    lab.aws.ec2("CreateTags", &[("ResourceId.1", &id), ("Tag.1.Key", CLUSTER_TAG), ("Tag.1.Value", "owned")]).await?;
    Ok(id)
}

/// The security groups of the pool's one instance.
async fn groups(lab: &Lab, pool: &str) -> Result<Vec<String>> {
    let instances = launched(lab, pool, 1).await?;
    let groups = instances.iter().flat_map(|instance| instance.details.items("/groupSet"));
    Ok(groups.map(|group| group.text("/groupId").to_owned()).collect())
}
