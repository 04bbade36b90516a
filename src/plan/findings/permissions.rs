//! Missing IAM permissions, from EC2's answers to dry runs.

use std::collections::BTreeSet;

use super::{Finding, or_ok};
use crate::plan::{counted, failure::AwsFailure};

const CHECK: &str = "permissions";

pub struct Rehearsal {
    pub action: &'static str,
    pub refusal: Option<AwsFailure>,
}

impl Rehearsal {
    /// A launch needs several permissions, and EC2's message names the first that it misses.
    fn missing(&self) -> Option<String> {
        let refusal = self.refusal.as_ref().filter(|refusal| refusal.code == "UnauthorizedOperation")?;
        let named =
            refusal.cause.message.split("not authorized to perform: ").nth(1).and_then(|rest| rest.split(' ').next());
        Some(match (named, self.action) {
            (Some(name), _) => name.to_owned(),
            (None, "RunInstances") => "ec2:RunInstances, or ec2:CreateTags or iam:PassRole for it".to_owned(),
            (None, action) => format!("ec2:{action}"),
        })
    }
}

pub fn judge(rehearsals: &[Rehearsal], cluster_id: &str) -> Vec<Finding> {
    let policy = format!("drover aws policy --cluster-id {}", if cluster_id.is_empty() { "ID" } else { cluster_id });
    let missing: BTreeSet<_> = rehearsals.iter().filter_map(Rehearsal::missing).collect();
    let denied = missing.iter().map(|name| {
        let role = if name.contains("iam:PassRole") { " --node-role ARN" } else { "" };
        Finding::error(
            CHECK,
            format!("IAM does not allow {name}"),
            format!("grant it; `{policy}{role}` prints all that is needed"),
        )
    });
    let refused = rehearsals.iter().filter(|it| it.missing().is_none()).filter_map(|it| it.refusal.as_ref());
    let refused = refused
        .map(|it| Finding::error(CHECK, format!("EC2 refuses a dry run of {}", it.cause), "correct what it names"));
    let actions: BTreeSet<_> = rehearsals.iter().map(|it| it.action).collect();
    or_ok(denied.chain(refused), CHECK, format!("dry runs of {} are allowed", counted(actions.len(), "EC2 action")))
}
