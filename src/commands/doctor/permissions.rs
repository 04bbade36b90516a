//! Missing IAM permissions, from EC2's answers to dry runs.

use super::finding::{Finding, or_ok};
use crate::{
    aws::Rehearsal,
    plan::{
        counted,
        failure::{AwsFailure, Class},
    },
};

const CHECK: &str = "permissions";

impl Rehearsal {
    /// A launch needs several permissions. EC2 names the first that it misses, with the resource and the kind of policy.
    fn denial(&self, refusal: &AwsFailure, policy: &str) -> Finding {
        let denied = match (refusal.cause.message.split_once("not authorized to perform: "), self.action) {
            (Some((_, named)), _) => named.split(" because no identity-based").next().unwrap_or(named).to_owned(),
            (None, "RunInstances") => "ec2:RunInstances, or ec2:CreateTags or iam:PassRole for it".to_owned(),
            (None, action) => format!("ec2:{action}"),
        };
        let cure = if denied.contains("explicit deny") || denied.contains(" because no ") {
            "change the policy that it names, which no grant to the controller overrides".to_owned()
        } else {
            let role = if denied.contains("iam:PassRole") { " --node-role ARN" } else { "" };
            format!("grant it; `{policy}{role}` prints all that is needed")
        };
        Finding::error(CHECK, format!("IAM does not allow {denied}"), cure)
    }

    fn fault(&self, policy: &str) -> Option<Finding> {
        let refusal = self.refusal.as_ref()?;
        Some(match refusal.class {
            _ if refusal.code == "UnauthorizedOperation" => self.denial(refusal, policy),
            // These say nothing about the policy. An instance may have gone since it was chosen.
            Class::Throttled | Class::NotSent | Class::Unknown | Class::NotFound => {
                Finding::skipped(CHECK, &refusal.cause, "run doctor again")
            }
            _ => Finding::error(CHECK, format!("EC2 refuses a dry run of {}", refusal.cause), "correct what it names"),
        })
    }
}

pub fn judge(rehearsals: &[Rehearsal], cluster_id: &str) -> Vec<Finding> {
    let policy = format!("drover aws policy --cluster-id {}", if cluster_id.is_empty() { "ID" } else { cluster_id });
    let faults = rehearsals.iter().filter_map(|rehearsal| rehearsal.fault(&policy));
    or_ok(faults, CHECK, format!("dry runs of {} are allowed", counted(rehearsals.len(), "EC2 action")))
}
