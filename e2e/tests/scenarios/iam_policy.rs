//! The printed IAM policy allows what the controller was seen to ask, and little else.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use drover_e2e::Lab;
use drover_e2e::aws::{ACCOUNT, Call, Tags};
use drover_e2e::cluster::Object;
use serde_json::Value;
use wildmatch::WildMatch;

/// One of the questions that IAM answers for a call.
#[derive(Clone, Debug)]
struct Request {
    action: String,
    resource: String,
    context: BTreeMap<String, String>,
}

fn texts(value: &Value) -> Vec<&str> {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice).iter().filter_map(Value::as_str).collect()
}

fn allows(policy: &Value, request: &Request) -> bool {
    let holds = |operator: &str, key: &str, wanted: &Value| {
        let actual = request.context.get(key);
        texts(wanted).iter().any(|wanted| match operator {
            "Null" => actual.is_none().to_string() == *wanted,
            "StringEquals" | "Bool" => actual.is_some_and(|actual| actual == wanted),
            "StringLike" => actual.is_some_and(|actual| WildMatch::new(wanted).matches(actual)),
            other => panic!("this test cannot evaluate {other}"),
        })
    };
    let entries = |map: &Value| map.as_object().cloned().unwrap_or_default();
    policy.items("/Statement").iter().any(|statement| {
        let covers =
            |field: &str, text: &str| texts(&statement[field]).iter().any(|it| WildMatch::new(it).matches(text));
        statement["Effect"] == "Allow"
            && covers("Action", &request.action)
            && covers("Resource", &request.resource)
            && entries(&statement["Condition"])
                .iter()
                .all(|(operator, keys)| entries(keys).iter().all(|(key, wanted)| holds(operator, key, wanted)))
    })
}

fn request(action: &str, resource: &str, context: &[(&str, &str)]) -> Request {
    let context = context.iter().map(|(key, value)| ((*key).to_owned(), (*value).to_owned())).collect();
    Request { action: action.to_owned(), resource: resource.to_owned(), context }
}

fn with_tags(mut request: Request, prefix: &str, tags: &Tags) -> Request {
    request.context.extend(tags.iter().map(|(key, value)| (format!("{prefix}/{key}"), value.clone())));
    request
}

/// What IAM would be asked, by AWS's reference of actions, resources and condition keys.
async fn requests_of(lab: &Lab, call: &Call) -> Result<Vec<Request>> {
    let (params, region) = (&call.params, &call.region);
    let action = format!("{}:{}", call.service, call.action);
    let arn = |kind: &str, id: &str| format!("arn:aws:ec2:{region}:{ACCOUNT}:{kind}/{id}");
    let mut requests = Vec::new();
    match call.action.as_str() {
        name if name.starts_with("Describe") => requests.push(request(&action, "*", &[])),
        "ReceiveMessage" | "DeleteMessage" => {
            requests.push(request(&action, &format!("arn:aws:sqs:{region}:{ACCOUNT}:drover-fresh"), &[]));
        }
        "RunInstances" => {
            let used = [
                ("subnet", "NetworkInterface.1.SubnetId"),
                ("security-group", "NetworkInterface.1.SecurityGroupId.1"),
                ("key-pair", "KeyName"),
            ];
            requests.extend(
                used.iter().filter_map(|(kind, name)| Some(request(&action, &arn(kind, params.get(name)?), &[]))),
            );
            let image = params.get("ImageId").unwrap_or_default();
            requests.push(request(&action, &format!("arn:aws:ec2:{region}::image/{image}"), &[]));
            let spot = params.get("InstanceMarketOptions.MarketType").map(|_| "spot-instances-request");
            for kind in ["instance", "volume", "network-interface"].into_iter().chain(spot) {
                let tagging = request("ec2:CreateTags", &arn(kind, "new"), &[("ec2:CreateAction", "RunInstances")]);
                let both = [request(&action, &arn(kind, "new"), &[]), tagging];
                requests.extend(both.map(|it| with_tags(it, "aws:RequestTag", &params.tags_for(kind))));
            }
            if spot.is_some() {
                let role =
                    format!("arn:aws:iam::{ACCOUNT}:role/aws-service-role/spot.amazonaws.com/AWSServiceRoleForEC2Spot");
                requests.push(request(
                    "iam:CreateServiceLinkedRole",
                    &role,
                    &[("iam:AWSServiceName", "spot.amazonaws.com")],
                ));
            }
            let query = [
                ("Version", "2010-05-08"),
                ("InstanceProfileName", params.get("IamInstanceProfile.Name").unwrap_or_default()),
            ];
            let profile = lab.aws.other("iam", "GetInstanceProfile", &query).await?.to_string();
            let role = profile.split('"').find(|text| text.contains(":role/")).unwrap_or_default();
            requests.push(request("iam:PassRole", role, &[("iam:PassedToService", "ec2.amazonaws.com")]));
            if let Some(key) = params.get("BlockDeviceMapping.1.Ebs.KmsKeyId") {
                let context = [
                    ("kms:ViaService", &*format!("ec2.{region}.amazonaws.com")),
                    ("kms:GrantIsForAWSResource", "true"),
                ];
                let uses = [
                    "CreateGrant",
                    "Decrypt",
                    "DescribeKey",
                    "GenerateDataKeyWithoutPlaintext",
                    "ReEncryptFrom",
                    "ReEncryptTo",
                ];
                requests.extend(uses.map(|name| request(&format!("kms:{name}"), key, &context)));
            }
        }
        _ => {
            let lists = ["InstanceId", "ResourceId", "SpotInstanceRequestId"].map(|name| params.list(name)).concat();
            let ids: Vec<_> = lists.into_iter().chain(params.get("InstanceId")).collect();
            for id in &ids {
                // A volume or an interface is named only beside its instance, and has the tags of that launch.
                let instance = if id.starts_with("vol-") || id.starts_with("eni-") { ids[0] } else { id };
                let launch = lab.aws.instance(&instance.replace("sir-", "i-"))?.request;
                let kind = match id.split('-').next() {
                    Some("i") => "instance",
                    Some("vol") => "volume",
                    Some("eni") => "network-interface",
                    Some("sir") => "spot-instances-request",
                    _ => bail!("{call:?} names an unknown kind of resource"),
                };
                requests.push(with_tags(
                    request(&action, &arn(kind, id), &[]),
                    "aws:ResourceTag",
                    &launch.tags_for(kind),
                ));
            }
        }
    }
    assert!(!requests.is_empty(), "this test does not know {call:?}");
    Ok(requests)
}

/// `calls` are those of a controller whose cluster id is `fresh`, and that has used every feature.
pub async fn check(lab: &Lab, policy: &Value, calls: &[Call]) -> Result<()> {
    let mut used = BTreeSet::new();
    for call in calls {
        for request in requests_of(lab, call).await? {
            assert!(allows(policy, &request), "the policy denies {request:#?}");
            used.insert(request.action.clone());

            let elsewhere = |text: &String| text.replace("fresh", "other");
            let context = request.context.iter().map(|(key, value)| (elsewhere(key), value.clone())).collect();
            let foreign = Request { resource: elsewhere(&request.resource), context, ..request.clone() };
            let is_shared = ["subnet/", "security-group/", "key-pair/", "image/", "*", ":key/", "aws-service-role/"];
            let is_shared = is_shared.iter().any(|kind| request.resource.contains(kind));
            assert!(is_shared || !allows(policy, &foreign), "the policy allows another cluster's {foreign:#?}");
        }
    }
    let granted = policy.items("/Statement").iter().flat_map(|statement| texts(&statement["Action"]));
    assert_eq!(granted.map(str::to_owned).collect::<BTreeSet<_>>(), used);

    // Otherwise any instance in the account could be tagged for the cluster, and then terminated.
    let instance = format!("arn:aws:ec2:{}:{ACCOUNT}:instance/i-1", calls[0].region);
    assert!(!allows(
        policy,
        &request("ec2:CreateTags", &instance, &[("aws:RequestTag/kubernetes.io/cluster/fresh", "owned")])
    ));
    Ok(())
}
