//! A manifest with no ids.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use drover_e2e::Lab;
use drover_e2e::aws::{AMI, CLUSTER_ID, NEWEST_BUILD, REGION, SECURITY_GROUP, SUBNETS, VPC};
use drover_e2e::cluster::Object;
use drover_e2e::pool::Pool;
use serde_json::{Value, json};

use crate::common::{by_zone, ever_launched, names};

const PARAMETER: &str = "/images/workers";

fn without_ids(name: &str, replicas: u32, image: Value) -> Pool {
    let by_tier = json!({"tags": {"tier": "node", "kubernetes.io/cluster/demo": "*"}});
    Pool::new(name, replicas).aws(json!({
        "vpcId": null, "availabilityZone": null, "subnetId": null, "securityGroupIDs": null, "ami": null,
        "amiSelector": image, "subnetSelector": by_tier, "securityGroupSelector": {"tags": {"tier": "node"}},
    }))
}

async fn tag_for_nodes(lab: &Lab, id: &str) -> Result<()> {
    lab.aws.ec2("CreateTags", &[("ResourceId.1", id), ("Tag.1.Key", "tier"), ("Tag.1.Value", "node")]).await?;
    Ok(())
}

async fn put_parameter(lab: &Lab, value: &str) -> Result<()> {
    let parameter = json!({"Name": PARAMETER, "Value": value, "Type": "String", "Overwrite": true});
    lab.aws.json("ssm", REGION, "AmazonSSM.PutParameter", parameter).await.map(drop)
}

fn launched_with(lab: &Lab, pool: &str, parameter: &str) -> BTreeSet<String> {
    lab.instances(pool).iter().filter_map(|it| it.request.get(parameter).map(str::to_owned)).collect()
}

#[tokio::test]
async fn selectors_choose_the_image_subnets_and_groups_and_later_changes_replace_no_node() -> Result<()> {
    let lab = Lab::start().await?;
    let (shell, drover) = (lab.shell()?, lab.drover().start().await?);
    lab.create(&without_ids("named", 2, json!({"owner": "136693071363", "name": "debian-13-*"}))).await?;
    lab.explains("named", &["SubnetNotFound", "tier=node", "subnetSelector"]).await?;
    tag_for_nodes(&lab, SUBNETS[0]).await?;
    tag_for_nodes(&lab, SUBNETS[1]).await?;
    lab.explains("named", &["SecurityGroupNotFound", "securityGroupSelector"]).await?;
    tag_for_nodes(&lab, SECURITY_GROUP).await?;
    assert_eq!(by_zone(&lab, "named").await?, [1, 1, 0]);
    let first = lab.machines("named").await?;
    let image = first[0].text("/status/instance/image");
    let described = lab.aws.ec2("DescribeImages", &[("ImageId.1", image)]).await?;
    assert_eq!(described.text("/imagesSet/0/name"), format!("debian-13-amd64-{NEWEST_BUILD}-2100"));
    assert_eq!(first[0].text("/status/instance/imageCreatedAt"), "2026-06-01T00:00:00Z");

    lab.create(&without_ids("stored", 1, json!({"ssmParameter": PARAMETER}))).await?;
    lab.explains("stored", &["AWSUnauthorized", &format!("--ssm-parameter {PARAMETER}")]).await?;
    put_parameter(&lab, "hunter2").await?;
    lab.attach_policy(CLUSTER_ID, &format!("--ssm-parameter {PARAMETER}")).await?;
    assert!(!lab.explains("stored", &["ImageNotFound", "does not hold an image id"]).await?.contains("hunter2"));
    put_parameter(&lab, AMI).await?;
    lab.settled("stored").await?;

    // A restart makes drover look for newer images at once.
    drover.stop().await?;
    lab.aws.publish_next_images();
    put_parameter(&lab, image).await?;
    tag_for_nodes(&lab, SUBNETS[2]).await?;
    let group = [("GroupName", "later"), ("GroupDescription", "later"), ("VpcId", VPC)];
    tag_for_nodes(&lab, lab.aws.ec2("CreateSecurityGroup", &group).await?.text("/groupId")).await?;
    let drover = lab.drover().start().await?;
    for (pool, replicas, pinned) in [("named", 3, image), ("stored", 2, AMI)] {
        lab.explains(pool, &["NewerImage"]).await?;
        lab.scale(pool, replicas).await?;
        lab.settled(pool).await?;
        assert_eq!(launched_with(&lab, pool, "ImageId"), [pinned.to_owned()].into());
        assert!(launched_with(&lab, pool, "NetworkInterface.1.SecurityGroupId.2").is_empty());
        assert_eq!(ever_launched(&lab, pool), replicas as usize);
    }
    assert_eq!(by_zone(&lab, "named").await?, [1, 1, 1]);
    assert!(names(&lab.machines("named").await?).is_superset(&names(&first)));

    shell.expect("drover status -o wide", 0, &["IMAGE AGE", image, AMI, "on-demand"]).await?;
    lab.until("the metrics show the images", async || {
        ensure!(drover.metric("drover_image_creation_time_seconds", image).await? == 1_780_272_000.0);
        let of_image = format!(r#"deployment="stored",image="{AMI}""#);
        drover.metric("drover_machine_launch_time_seconds", &of_image).await
    })
    .await?;
    lab.finish()
}
