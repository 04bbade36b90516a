//! The printed IAM policy allows what the controller was seen to ask, and little else.

use std::collections::BTreeSet;

use drover_e2e::aws::iam::{Request, texts};
use drover_e2e::aws::{ACCOUNT, Call};
use drover_e2e::cluster::Object;
use serde_json::Value;

/// `calls` are those of a controller whose cluster id is `fresh`, and that has used every feature.
pub fn check(policy: &Value, calls: &[Call]) {
    let mut used = BTreeSet::new();
    for request in calls.iter().flat_map(|call| &call.iam_requests) {
        assert!(request.is_allowed_by(policy), "the policy denies {request:#?}");
        used.insert(request.action.as_str());

        // A control-plane instance, its volumes and its interfaces have only the cluster tag.
        let mut unmarked = request.clone();
        let marks = ["drover/cluster-uid", "Machine-UID"].map(|key| format!("aws:ResourceTag/{key}"));
        unmarked.context.retain(|key, _| !marks.contains(key));
        let is_change = unmarked.context != request.context && !request.resource.contains("spot-instances-request");
        assert!(!is_change || !unmarked.is_allowed_by(policy), "the policy allows the control plane's {unmarked:#?}");

        let elsewhere = |text: &String| text.replace("fresh", "other");
        let context = request.context.iter().map(|(key, value)| (elsewhere(key), value.clone())).collect();
        let foreign = Request { resource: elsewhere(&request.resource), context, ..request.clone() };
        let shared = [
            "subnet/",
            "security-group/",
            "key-pair/",
            "image/",
            "capacity-reservation/",
            "*",
            ":key/",
            "aws-service-role/",
        ];
        let is_shared = shared.iter().any(|kind| request.resource.contains(kind));
        assert!(is_shared || !foreign.is_allowed_by(policy), "the policy allows another cluster's {foreign:#?}");
    }
    let granted = policy.items("/Statement").iter().flat_map(|statement| texts(&statement["Action"]));
    assert_eq!(granted.collect::<BTreeSet<_>>(), used);

    // Otherwise any instance in the account could be tagged for the cluster, and then terminated.
    let instance = format!("arn:aws:ec2:{}:{ACCOUNT}:instance/i-1", calls[0].region);
    let tagging = Request::new("ec2:CreateTags", &instance, &[("aws:RequestTag/kubernetes.io/cluster/fresh", "owned")]);
    assert!(!tagging.is_allowed_by(policy));
}
