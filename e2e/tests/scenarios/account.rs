//! From an empty region to available Machines, and back.

use anyhow::{Result, ensure};
use drover_e2e::Lab;
use drover_e2e::aws::{ACCOUNT, AwsError, Fault, SECURITY_GROUP, SUBNETS, VPC, tags_of};
use drover_e2e::cluster::Object;
use drover_e2e::shell::Shell;
use serde_json::{Value, json};

use crate::iam_policy;

/// The lab's own network is in another region.
const REGION: &str = "eu-west-1";
const PLACE: &str = "--cluster-id fresh --region eu-west-1";
const EXTRAS: &str = "--ssh-key key.pub --allow-ssh-from 203.0.113.7 --interruption-queue";
const KEY: &str = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8g admin\r\n";

const KINDS: [(&str, &str); 6] = [
    ("DescribeVpcs", "/vpcSet"),
    ("DescribeSubnets", "/subnetSet"),
    ("DescribeInternetGateways", "/internetGatewaySet"),
    ("DescribeRouteTables", "/routeTableSet"),
    ("DescribeSecurityGroups", "/securityGroupInfo"),
    ("DescribeKeyPairs", "/keySet"),
];

/// Everything of each kind in a region.
async fn holdings(lab: &Lab, region: &str) -> Result<Vec<Vec<Value>>> {
    let mut holdings = Vec::new();
    for (action, list) in KINDS {
        holdings.push(lab.aws.ec2_in(region, action, &[]).await?.items(list).to_vec());
    }
    Ok(holdings)
}

fn writes(lab: &Lab) -> usize {
    let is_read = |action: &str| ["Describe", "Get", "List"].iter().any(|verb| action.starts_with(verb));
    lab.aws.calls().iter().filter(|call| !is_read(&call.action)).count()
}

#[tokio::test]
async fn an_empty_account_gets_workers_and_is_left_empty() -> Result<()> {
    let lab = Lab::start().await?;
    let shell = lab.shell()?;
    let empty = holdings(&lab, REGION).await?;
    let manifest = bootstrap_survives_interruptions(&lab, &shell).await?;
    the_network_is_closed_to_the_world(&lab).await?;
    lab.write("workers.yaml", manifest)?;
    shell.expect("drover validate --strict -f workers.yaml", 0, &[]).await?;
    the_manifest_and_the_policy_work(&lab, &shell).await?;

    teardown_spares_what_others_built(&lab, &shell).await?;
    let has_targets = AwsError::new("ValidationException", "Rule can't be deleted since it has targets.");
    lab.aws.inject("DeleteRule", Fault::Refuse(has_targets)).times(1);
    let lost = lab.aws.inject("DeleteRouteTable", Fault::LoseReply).times(1);
    shell.expect(&format!("drover aws teardown {PLACE} --yes"), 1, &["again to continue"]).await?;
    assert_eq!(lost.hits(), 1);
    shell.expect(&format!("drover aws teardown {PLACE} --yes"), 0, &["is gone"]).await?;
    assert_eq!(holdings(&lab, REGION).await?, empty);
    // This asks IAM, SQS and EventBridge too.
    let again = shell
        .expect(
            &format!("drover aws bootstrap {PLACE} {EXTRAS} --dry-run"),
            0,
            &["create IAM role", "create SQS queue"],
        )
        .await?;
    assert!(
        !again.stderr.contains("Found") && again.stderr.matches("create EventBridge rule").count() == 2,
        "{again:?}"
    );

    a_network_that_exists_is_used_and_kept(&lab, &shell).await?;
    lab.finish()
}

async fn bootstrap_survives_interruptions(lab: &Lab, shell: &Shell<'_>) -> Result<String> {
    lab.write("key.pub", KEY)?;
    let bootstrap = format!("drover aws bootstrap {PLACE} {EXTRAS}");
    shell.expect(&bootstrap, 1, &["create VPC drover-fresh", "--yes"]).await?;
    shell.expect(&format!("echo n | {bootstrap}"), 1, &["cancelled"]).await?;
    shell.expect(&format!("env -u AWS_ACCESS_KEY_ID {bootstrap}"), 1, &["found no AWS credentials; set"]).await?;
    assert_eq!(writes(lab), 0);

    let lag =
        AwsError::new("InvalidParameterValue", "route table r and network gateway g belong to different networks");
    let lagging = lab.aws.inject("CreateRoute", Fault::Refuse(lag)).times(1);
    for action in
        ["CreateVpc", "CreateInternetGateway", "CreateSubnet", "AuthorizeSecurityGroupIngress", "ImportKeyPair"]
    {
        lab.aws.inject(action, Fault::LoseReply).times(1);
        shell.expect(&format!("{bootstrap} --yes"), 1, &[action, "again to continue"]).await?;
    }
    assert_eq!(lagging.hits(), 1);
    let manifest = shell.expect(&format!("echo y | {bootstrap}"), 0, &["The account is ready"]).await?.stdout;
    let before = writes(lab);
    assert_eq!(shell.expect(&bootstrap, 0, &[]).await?.stdout, manifest);
    assert_eq!(writes(lab), before);
    Ok(manifest)
}

async fn the_network_is_closed_to_the_world(lab: &Lab) -> Result<()> {
    let mut made = holdings(lab, REGION).await?;
    made.iter_mut().for_each(|all| all.retain(|it| tags_of(it).contains_key("kubernetes.io/cluster/fresh")));
    assert_eq!(made.iter().map(Vec::len).collect::<Vec<_>>(), [1, 3, 1, 1, 2, 1]);
    let table = &made[3][0];
    assert!(table.items("/routeSet").iter().any(|route| route["gatewayId"] == made[2][0]["internetGatewayId"]));
    assert_eq!(table.items("/associationSet").len(), 3);
    for group in &made[4] {
        let mut admitted = Vec::new();
        for rule in group.items("/ipPermissions") {
            let members = rule.items("/groups").iter().map(|from| from.text("/groupId"));
            let sources = members.chain(rule.items("/ipRanges").iter().map(|range| range.text("/cidrIp")));
            let port = if rule["ipProtocol"] == "-1" { "all" } else { rule.text("/toPort") };
            admitted.extend(sources.map(|source| format!("{port} from {source}")));
        }
        let mut expected: Vec<_> = made[4].iter().map(|it| format!("all from {}", it.text("/groupId"))).collect();
        expected.push("22 from 203.0.113.7/32".to_owned());
        admitted.sort();
        expected.sort();
        assert_eq!(admitted, expected);
    }
    Ok(())
}

async fn the_manifest_and_the_policy_work(lab: &Lab, shell: &Shell<'_>) -> Result<()> {
    let queue = format!("{}/{ACCOUNT}/drover-fresh", lab.aws.url());
    let key = format!("arn:aws:kms:{REGION}:{ACCOUNT}:key/1234");
    let flags = format!("--kms-key {key} --interruption-queue arn:aws:sqs:{REGION}:{ACCOUNT}:drover-fresh");
    lab.aws.change_policies(Vec::clear);
    lab.attach_policy("fresh", &format!("--region {REGION} {flags}")).await?;
    // With the line break of a Secret that was made with `echo`.
    let drover = lab.drover().cluster_id(None).env("AWS_ACCESS_KEY_ID", "controller\n").env("AWS_REGION", REGION);
    let drover = drover.flag(format!("--interruption-queue={queue}")).start().await?;
    let is_ready =
        async || shell.expect("drover doctor -f workers.yaml", 0, &["0 errors, 1 warning, 1 not checked"]).await;
    lab.until("doctor sees the controller lead", is_ready).await?;
    shell.expect("kubectl apply -f workers.yaml && drover rollout status workers", 0, &["2 of 2 available"]).await?;
    shell.expect("drover doctor", 0, &["0 errors, 1 warning, 0 not checked"]).await?;
    shell.expect(&format!("drover aws teardown {PLACE} --yes"), 1, &["instances still run"]).await?;
    assert!(
        lab.aws.calls().iter().all(|call| !call.action.starts_with("Delete") || call.params.get("DryRun").is_some())
    );

    // Every other call that the controller can make.
    let edit = async |cloud: Value| {
        let template = json!({"template": {"spec": {"providerSpec": {"value": {"cloudProviderSpec": cloud}}}}});
        lab.edit("workers", template).await?;
        shell.expect("drover rollout status workers", 0, &[]).await
    };
    shell
        .expect("kubectl annotate md workers drover/in-place=true && kubectl scale md workers --replicas=1", 0, &[])
        .await?;
    shell.expect("kubectl annotate md workers drover/warm-replicas=1", 0, &[]).await?;
    lab.until("the spare is ready", async || shell.expect("drover status workers", 0, &[" Warm "]).await).await?;
    let use_spare = "kubectl scale md workers --replicas=2 && drover rollout status workers
        kubectl annotate md workers drover/warm-replicas- && kubectl scale md workers --replicas=1";
    shell.expect(use_spare, 0, &[]).await?;
    edit(json!({
        "isSpotInstance": true, "spotInstanceConfig": {"persistentRequest": true, "allocationStrategy": "diversified"},
        "sourceDestCheck": false, "kmsKeyId": key,
        "tags": {"kubernetes.io/cluster/fresh": "shared", "team": "a"},
    }))
    .await?;
    let calls = || lab.aws.calls().into_iter().filter(|call| call.access_key == "controller").collect::<Vec<_>>();
    let sees = async |action: &str| {
        lab.until(&format!("the controller calls {action}"), async || {
            ensure!(calls().iter().any(|call| call.action == action));
            Ok(())
        })
        .await
    };
    sees("ModifyInstanceAttribute").await?;
    edit(json!({"tags": {"team": null}, "instanceMetadataOptions": {"httpPutResponseHopLimit": 2}})).await?;
    sees("DeleteTags").await?;
    sees("ModifyInstanceMetadataOptions").await?;
    send_as_eventbridge(lab, &queue).await?;
    sees("DeleteMessage").await?;
    sees("DescribeInstanceStatus").await?;
    shell
        .expect("AWS_ACCESS_KEY_ID=controller drover console $(kubectl get machines -o name | tail -1)", 0, &[])
        .await?;
    // With no cluster tag in the spec, the VPC is asked for it. With no subnet, the zones' instance types are.
    edit(json!({
        "tags": null, "isSpotInstance": false, "subnetIds": null,
        "capacityReservationId": "cr-0dead", "capacityReservationFallback": true,
    }))
    .await?;
    shell.expect("kubectl delete -f workers.yaml --cascade=foreground", 0, &[]).await?;
    lab.nothing_is_left().await?;
    drover.stop().await?;

    for place in [PLACE, "--cluster-id fresh"] {
        iam_policy::check(&shell.json(&format!("drover aws policy {place} {flags}"), 0).await?, &calls());
    }
    Ok(())
}

async fn teardown_spares_what_others_built(lab: &Lab, shell: &Shell<'_>) -> Result<()> {
    let ec2 = async |action, params: &[(&str, &str)]| lab.aws.ec2_in(REGION, action, params).await;
    let ours = [("Filter.1.Name", "tag:drover/bootstrap"), ("Filter.1.Value.1", "fresh")];
    let vpcs = ec2("DescribeVpcs", &ours).await?;
    let vpc = ("VpcId", vpcs.text("/vpcSet/0/vpcId"));

    // A second run leaves these duplicates if EC2 did not yet list what the first one created.
    for (action, kind, params) in [
        ("CreateVpc", "vpc", vec![("CidrBlock", "172.20.0.0/16")]),
        ("CreateInternetGateway", "internet-gateway", vec![]),
        ("CreateRouteTable", "route-table", vec![vpc]),
    ] {
        let tag = vec![
            ("TagSpecification.1.ResourceType", kind),
            ("TagSpecification.1.Tag.1.Key", "drover/bootstrap"),
            ("TagSpecification.1.Tag.1.Value", "fresh"),
        ];
        ec2(action, &[params, tag].concat()).await?;
    }
    let group = ec2("CreateSecurityGroup", &[vpc, ("GroupName", "k8s-elb-1"), ("GroupDescription", "left")]).await?;
    let before = writes(lab);
    shell.expect(&format!("drover aws bootstrap {PLACE} {EXTRAS}"), 0, &[vpc.1]).await?;
    shell.expect(&format!("drover aws teardown {PLACE} --yes"), 1, &["nothing was removed", "k8s-elb-1"]).await?;
    assert_eq!(writes(lab), before);
    ec2("DeleteSecurityGroup", &[("GroupId", group.text("/groupId"))]).await?;
    Ok(())
}

/// Does what the rules and the queue's policy say should happen to a spot warning.
async fn send_as_eventbridge(lab: &Lab, queue: &str) -> Result<()> {
    let call = async |service, target: &str, body| lab.aws.json(service, REGION, target, body).await;
    let (name, kind) = ("drover-fresh-instance-events", "EC2 Spot Instance Interruption Warning");
    let rule = call("events", "AWSEvents.DescribeRule", json!({ "Name": name })).await?;
    let targets = call("events", "AWSEvents.ListTargetsByRule", json!({ "Rule": name })).await?;
    let query = json!({"QueueUrl": queue, "AttributeNames": ["All"]});
    let attributes = call("sqs", "AmazonSQS.GetQueueAttributes", query).await?;
    assert!(rule.text("/EventPattern").contains(kind), "{rule}");
    assert_eq!(targets["Targets"][0]["Arn"], attributes["Attributes"]["QueueArn"]);
    assert_eq!(attributes.text("/Attributes/MessageRetentionPeriod"), "300");
    let policy: Value = serde_json::from_str(attributes.text("/Attributes/Policy"))?;
    assert!(policy.items("/Statement/0/Condition/ArnEquals/aws:SourceArn").contains(&rule["Arn"]), "{policy} {rule}");
    let event = json!({"source": "aws.ec2", "detail-type": kind, "detail": {"instance-id": "i-1"}});
    call("sqs", "AmazonSQS.SendMessage", json!({"QueueUrl": queue, "MessageBody": event.to_string()})).await.map(drop)
}

async fn a_network_that_exists_is_used_and_kept(lab: &Lab, shell: &Shell<'_>) -> Result<()> {
    let (place, region) = ("--cluster-id demo --region eu-central-1 --yes", "eu-central-1");
    let before = holdings(lab, region).await?;
    let manifest = shell.expect(&format!("drover aws bootstrap {place}"), 0, &[]).await?.stdout;
    assert!(
        SUBNETS.iter().chain([&VPC]).all(|id| manifest.contains(id)) && !manifest.contains(SECURITY_GROUP),
        "{manifest}"
    );
    assert_eq!(holdings(lab, region).await?[..4], before[..4]);
    shell.expect(&format!("drover aws teardown {place}"), 0, &["is gone"]).await?;
    assert_eq!(holdings(lab, region).await?, before);
    Ok(())
}
