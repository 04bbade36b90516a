//! The least IAM policy with which the controller works.

use serde_json::json;

use crate::{
    api::{instance_spec::partition, joining::Joining, names::tag},
    aws::{
        bootstrap::Names,
        iam::{Policy, Statement},
    },
};

/// The lists hold ARNs.
#[derive(Clone, Default)]
pub struct Needs {
    pub cluster_id: String,
    pub joining: Joining,
    pub region: Option<String>,
    /// Empty for the roles that `drover aws bootstrap` makes.
    pub node_roles: Vec<String>,
    pub kms_keys: Vec<String>,
    pub queues: Vec<String>,
    pub assumed_roles: Vec<String>,
    /// Names or ARNs.
    pub parameters: Vec<String>,
}

pub fn controller_policy(needs: &Needs) -> Policy {
    let region = needs.region.as_deref().unwrap_or("*");
    let partition = partition(region);
    let ec2 = |kinds: &[&str]| -> Vec<_> {
        kinds.iter().map(|kind| format!("arn:{partition}:ec2:{region}:*:{kind}/*")).collect()
    };
    let created = ec2(&["instance", "volume", "network-interface", "spot-instances-request"]);
    let [requested, present] =
        ["aws:RequestTag", "aws:ResourceTag"].map(|key| format!("{key}/{}{}", tag::CLUSTER_PREFIX, needs.cluster_id));
    let node_roles = match needs.node_roles.as_slice() {
        [] => vec![format!("arn:{partition}:iam::*:role{}*", Names::role_path(&needs.cluster_id))],
        named => named.to_vec(),
    };
    let spot_role = format!("arn:{partition}:iam::*:role/aws-service-role/spot.amazonaws.com/AWSServiceRoleForEC2Spot");
    let parameter_arn = |name: &String| {
        if name.starts_with("arn:") {
            return name.clone();
        }
        // A version or a label is no part of the ARN, and a public parameter's ARN has no account.
        let name = name.split(':').next().unwrap_or_default().trim_start_matches('/');
        format!("arn:{partition}:ssm:{region}:*:parameter/{name}")
    };
    let mut parameters: Vec<_> = needs.parameters.iter().map(parameter_arn).collect();
    let mut eks_clusters = Vec::new();
    if let Some(name) = needs.joining.eks_cluster() {
        eks_clusters.push(format!("arn:{partition}:eks:{region}:*:cluster/{name}"));
        parameters
            .extend(["eks/optimized-ami", "bottlerocket"].map(|it| parameter_arn(&format!("aws/service/{it}/*"))));
    }
    // In China, EC2's service principal has two names, and which one is used depends on the calling service.
    let ec2_service = if partition == "aws-cn" {
        json!(["ec2.amazonaws.com", "ec2.amazonaws.com.cn"])
    } else {
        json!("ec2.amazonaws.com")
    };
    let through_ec2 =
        |statement: Statement| statement.when("StringLike", "kms:ViaService", format!("ec2.{region}.amazonaws.com"));

    let allow = Statement::allow;
    let look_ups = &[
        "ec2:DescribeCapacityReservations",
        "ec2:DescribeImages",
        "ec2:DescribeInstanceStatus",
        "ec2:DescribeInstanceTypeOfferings",
        "ec2:DescribeInstanceTypes",
        "ec2:DescribeInstances",
        "ec2:DescribeRouteTables",
        "ec2:DescribeSecurityGroups",
        "ec2:DescribeSpotInstanceRequests",
        "ec2:DescribeSpotPriceHistory",
        "ec2:DescribeSubnets",
        "ec2:DescribeVpcs",
        "pricing:GetProducts",
    ];
    let on_instances = &[
        "ec2:GetConsoleOutput",
        "ec2:ModifyInstanceAttribute",
        "ec2:ModifyInstanceMetadataOptions",
        "ec2:StartInstances",
        "ec2:TerminateInstances",
    ];
    // The control plane has the cluster tag too, so a change also needs a tag that only drover or upstream sets. Tagging
    // needs it as well, or any resource could be given that tag first.
    let of_workers =
        |statement: Statement, mark: &str| statement.with_tag(&present).with_tag(&format!("aws:ResourceTag/{mark}"));
    let manage = |sid, mark| of_workers(allow(sid, on_instances, &ec2(&["instance"])), mark);
    let taggable = ec2(&["instance", "volume", "network-interface"]);
    let retag = |sid, mark| of_workers(allow(sid, &["ec2:CreateTags", "ec2:DeleteTags"], &taggable), mark);
    let key_uses = &[
        "kms:Decrypt",
        "kms:DescribeKey",
        "kms:GenerateDataKeyWithoutPlaintext",
        "kms:ReEncryptFrom",
        "kms:ReEncryptTo",
    ];
    let mut statements = vec![
        allow("LookUp", look_ups, &["*".to_owned()]),
        allow(
            "LaunchFrom",
            &["ec2:RunInstances"],
            &ec2(&[
                "image",
                "snapshot",
                "subnet",
                "security-group",
                "key-pair",
                "capacity-reservation",
                "placement-group",
            ]),
        ),
        allow("LaunchWithClusterTag", &["ec2:RunInstances"], &created).with_tag(&requested),
        allow("TagAtLaunch", &["ec2:CreateTags"], &created).with_tag(&requested).when(
            "StringEquals",
            "ec2:CreateAction",
            "RunInstances",
        ),
        manage("ManageInstances", tag::CLUSTER_UID),
        retag("Retag", tag::CLUSTER_UID),
        manage("ManageInheritedInstances", tag::MACHINE_UID),
        retag("RetagInherited", tag::MACHINE_UID),
        allow("CancelSpotRequests", &["ec2:CancelSpotInstanceRequests"], &ec2(&["spot-instances-request"]))
            .with_tag(&present),
        allow("PassNodeRole", &["iam:PassRole"], &node_roles).when("StringEquals", "iam:PassedToService", ec2_service),
        allow("FirstSpotLaunch", &["iam:CreateServiceLinkedRole"], &[spot_role]).when(
            "StringEquals",
            "iam:AWSServiceName",
            "spot.amazonaws.com",
        ),
        through_ec2(allow("EncryptDisks", key_uses, &needs.kms_keys)),
        through_ec2(allow("AttachEncryptedDisks", &["kms:CreateGrant"], &needs.kms_keys)).when(
            "Bool",
            "kms:GrantIsForAWSResource",
            "true",
        ),
        allow("FindEksCluster", &["eks:DescribeCluster"], &eks_clusters),
        allow("ReadImageIds", &["ssm:GetParameter"], &parameters),
        allow("ReadInterruptions", &["sqs:DeleteMessage", "sqs:ReceiveMessage"], &needs.queues),
        allow("AssumePoolRoles", &["sts:AssumeRole"], &needs.assumed_roles),
    ];
    statements.retain(|statement| !statement.resource.is_empty());
    Policy::new(statements)
}
