//! The front must behave as EC2 does, or the scenarios prove nothing. One moto serves all checks.

use std::time::Duration;

use anyhow::{Result, ensure};
use axum::http::Request;

use super::*;
use crate::cluster::Object;

#[tokio::test]
async fn the_front_adds_what_moto_lacks() -> Result<()> {
    let sandbox = Sandbox::create()?;
    let aws = Aws::start(&sandbox).await?;
    let everything = serde_json::json!({"Statement": [{"Effect": "Allow", "Action": "*", "Resource": "*"}]});
    aws.change_policies(|policies| policies.push(everything));
    client_tokens_hold_within_a_zone(&aws).await?;
    shortages_hit_their_offering(&aws).await?;
    reads_filter_page_and_lag(&aws).await?;
    instances_pass_through_their_states(&aws).await?;
    faults_and_limits_hit_calls_from_the_network(&aws, &sandbox).await?;
    sandbox.mark_succeeded();
    Ok(())
}

fn request<'a>(token: &'a str, zone: usize, count: &'a str) -> Vec<(&'a str, &'a str)> {
    vec![
        ("ClientToken", token),
        ("MinCount", "1"),
        ("MaxCount", count),
        ("ImageId", AMI),
        ("InstanceType", "t3.small"),
        ("IamInstanceProfile.Name", INSTANCE_PROFILE),
        ("NetworkInterface.1.DeviceIndex", "0"),
        ("NetworkInterface.1.SubnetId", SUBNETS[zone]),
        ("NetworkInterface.1.SecurityGroupId.1", SECURITY_GROUP),
        ("TagSpecification.1.ResourceType", "instance"),
        ("TagSpecification.1.Tag.1.Key", token),
        ("TagSpecification.1.Tag.1.Value", "<a & b>"),
    ]
}

/// The ids, or the error code.
async fn launch(aws: &Aws, token: &str, zone: usize, count: &str) -> Result<Vec<String>, String> {
    let reply = aws.ec2("RunInstances", &request(token, zone, count)).await.map_err(|error| error.code)?;
    Ok(reply.items("/instancesSet").iter().map(|instance| instance.text("/instanceId").into()).collect())
}

async fn describe(aws: &Aws, filter: &str, value: &str) -> Result<Vec<Value>> {
    let reply = aws.ec2("DescribeInstances", &[("Filter.1.Name", filter), ("Filter.1.Value.1", value)]).await?;
    Ok(instances_in(&reply))
}

fn instances_in(reply: &Value) -> Vec<Value> {
    reply.items("/reservationSet").iter().flat_map(|r| r.items("/instancesSet")).cloned().collect()
}

async fn over_the_network(aws: &Aws, action: &str, params: &[(&str, &str)]) -> Result<Value> {
    let mut params = Params::new(params);
    params.set("Action", action);
    let signature = format!("AWS4-HMAC-SHA256 Credential=key/20260101/{REGION}/ec2/aws4_request");
    let request = Request::post(aws.url()).header("authorization", signature).body(params.encode().into())?;
    Ok(wire::parse_reply(std::str::from_utf8(crate::http::send(request).await?.body())?)?)
}

async fn client_tokens_hold_within_a_zone(aws: &Aws) -> Result<()> {
    let first = launch(aws, "once", 0, "3").await;
    assert_eq!(first.as_ref().map(Vec::len), Ok(3));
    assert_eq!(launch(aws, "once", 0, "3").await, first);
    assert_eq!(launch(aws, "once", 0, "2").await, Err("IdempotentParameterMismatch".into()));
    assert_ne!(launch(aws, "once", 1, "3").await, first);
    assert_eq!(instances_in(&aws.moto("DescribeInstances", &[]).await?).len(), 6);
    Ok(())
}

async fn shortages_hit_their_offering(aws: &Aws) -> Result<()> {
    let last_zone = Offering { zone: Some(ZONES[2].into()), ..Offering::default() };
    aws.run_short(last_zone.clone(), Shortage::AtMost(0)).times(1);
    aws.run_short(last_zone, Shortage::AtMost(1));
    assert_eq!(launch(aws, "elsewhere", 0, "2").await.map(|ids| ids.len()), Ok(2));
    assert_eq!(launch(aws, "none", 2, "2").await, Err("InsufficientInstanceCapacity".into()));
    assert_eq!(launch(aws, "none", 2, "1").await, Err("IdempotentParameterMismatch".into()));
    assert_eq!(launch(aws, "partial", 2, "2").await.map(|ids| ids.len()), Ok(1));
    Ok(())
}

async fn reads_filter_page_and_lag(aws: &Aws) -> Result<()> {
    assert_eq!(describe(aws, "client-token", "once").await?.len(), 6);
    assert_eq!(describe(aws, "tag-key", "else*").await?.len(), 2);
    assert_eq!(describe(aws, "instance-id", "i-unknown").await?.len(), 0);
    let tagged = describe(aws, "tag:partial", "<a & b>").await?;
    assert_eq!(tagged[0].text("/groupSet/0/groupId"), SECURITY_GROUP);

    let first = over_the_network(aws, "DescribeInstances", &[("MaxResults", "5")]).await?;
    assert_eq!(tags_of(&instances_in(&first)[0])["once"], "<a & b>");
    let rest = aws.ec2("DescribeInstances", &[("MaxResults", "5"), ("NextToken", first.text("/nextToken"))]).await?;
    assert_eq!((instances_in(&first).len(), instances_in(&rest).len(), rest.text("/nextToken")), (5, 4, ""));

    aws.set_timing(|timing| timing.read_lag = Duration::from_secs(3600));
    assert_eq!(describe(aws, "client-token", "once").await?.len(), 0);
    let unseen = aws.ec2("TerminateInstances", &[("InstanceId.1", tagged[0].text("/instanceId"))]).await;
    assert_eq!(unseen.unwrap_err().code, "InvalidInstanceID.NotFound");
    aws.set_timing(|timing| timing.read_lag = Duration::ZERO);
    Ok(())
}

async fn instances_pass_through_their_states(aws: &Aws) -> Result<()> {
    let hour = Duration::from_secs(3600);
    aws.set_timing(|timing| *timing = Timing { pending: hour, shutting_down: hour, ..*timing });
    let id = launch(aws, "slow", 0, "1").await.unwrap().remove(0);
    assert_eq!(describe(aws, "instance-id", &id).await?[0]["instanceState"]["name"], "pending");

    aws.write_console(&id, "boot")?;
    assert_eq!(aws.ec2("GetConsoleOutput", &[("InstanceId", &id)]).await?["output"], "Ym9vdA==");
    aws.ec2("CreateTags", &[("ResourceId.1", &id), ("Tag.1.Key", "new"), ("Tag.1.Value", "")]).await?;
    aws.ec2("DeleteTags", &[("ResourceId.1", &id), ("Tag.1.Key", "slow")]).await?;
    assert_eq!(aws.instance(&id)?.tags, Tags::from([("new".into(), String::new())]));

    aws.end_instance(&id, State::Terminated, "Server.SpotInstanceTermination: reclaimed").await?;
    aws.ec2("TerminateInstances", &[("InstanceId.1", &id)]).await?;
    let ended = describe(aws, "instance-id", &id).await?.remove(0);
    assert_eq!(ended["instanceState"]["name"], "shutting-down");
    assert_eq!(ended["stateReason"]["code"], "Server.SpotInstanceTermination");
    Ok(())
}

async fn faults_and_limits_hit_calls_from_the_network(aws: &Aws, sandbox: &Sandbox) -> Result<()> {
    let run = async |token| over_the_network(aws, "RunInstances", &request(token, 0, "1")).await;
    let launched = |token| aws.find(|instance| instance.tag(token).is_some()).is_some();

    let outage = aws.outage();
    assert!(run("away").await.is_err() && !launched("away"));
    outage.lift();

    aws.inject("RunInstances", Fault::LoseReply).times(1);
    assert!(run("lost").await.is_err() && launched("lost"));

    let hold = aws.inject("RunInstances", Fault::HoldReply);
    let held = run("held");
    tokio::pin!(held);
    let took_effect = sandbox.until("the held launch takes effect", async || {
        ensure!(launched("held"));
        Ok(())
    });
    tokio::select! {
        reply = &mut held => panic!("the reply was not held: {reply:?}"),
        result = took_effect => result?,
    }
    hold.lift();
    held.await?;

    aws.refill_rate_limits();
    aws.set_rate_limit("RunInstances", Unit::Calls, Rate { burst: 1.0, per_second: 0.0 });
    run("allowed").await?;
    assert_eq!(run("throttled").await.unwrap_err().downcast::<AwsError>()?.code, "RequestLimitExceeded");
    assert_eq!(aws.count("RunInstances"), 5);
    Ok(())
}
