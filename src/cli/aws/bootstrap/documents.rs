//! The policies and event patterns that bootstrap stores.

use serde_json::{Value, json};

use super::{EventSource, Names};
use crate::aws::iam::{Policy, Statement};

pub fn node_trust() -> Value {
    json!(Policy::new(vec![Statement::allow("Nodes", &["sts:AssumeRole"], &[]).for_service("ec2.amazonaws.com")]))
}

/// What the kubelet's cloud provider and its ECR login call.
pub fn node_policy() -> Value {
    let actions = &[
        "ec2:DescribeInstances",
        "ec2:DescribeRegions",
        "ecr:BatchCheckLayerAvailability",
        "ecr:BatchGetImage",
        "ecr:GetAuthorizationToken",
        "ecr:GetDownloadUrlForLayer",
    ];
    json!(Policy::new(vec![Statement::allow("Kubelet", actions, &["*".to_owned()])]))
}

/// Only the cluster's own rules may write, since a message makes drover replace a node.
pub fn queue_policy(names: &Names, queue_arn: &str) -> Value {
    let account = queue_arn.rsplit_once(':').map_or("", |(account, _)| account).replacen(":sqs:", ":events:", 1);
    let rules = EventSource::ALL.map(|source| format!("{account}:rule/{}", names.of(source.name())));
    let statement = Statement::allow("Rules", &["sqs:SendMessage"], &[queue_arn.to_owned()]);
    json!(Policy::new(vec![statement.for_service("events.amazonaws.com").when(
        "ArnEquals",
        "aws:SourceArn",
        rules.to_vec()
    )]))
}

/// The events that `plan::interruption` acts on.
pub fn event_pattern(source: EventSource) -> Value {
    match source {
        EventSource::Instances => json!({"source": ["aws.ec2"], "detail-type": [
            "EC2 Spot Instance Interruption Warning",
            "EC2 Capacity Reservation Instance Interruption Warning",
            "EC2 Instance State-change Notification",
        ]}),
        EventSource::Health => json!({"source": ["aws.health"], "detail-type": ["AWS Health Event"], "detail": {
            "service": ["EC2"], "eventTypeCategory": ["scheduledChange"],
        }}),
    }
}
