//! `drover aws policy`

mod statements;

pub use self::statements::{Needs, controller_policy};
use super::region;
use crate::{
    api::{
        joining::{Joining, eks_cluster_name},
        selector::parameter_name,
    },
    commands::{
        output::{print, remark},
        values::cluster_id,
    },
};

#[derive(clap::Args)]
pub struct Args {
    /// The id in the tag kubernetes.io/cluster/<id>
    #[arg(long, value_name = "ID", value_parser = cluster_id, required_unless_present = "eks_cluster")]
    cluster_id: Option<String>,
    /// The name of the EKS cluster, which is also its id
    #[arg(long, value_name = "NAME", value_parser = eks_cluster_name)]
    eks_cluster: Option<String>,
    /// Allow changes in this region only. China and GovCloud need it
    #[arg(long, value_parser = region)]
    region: Option<String>,
    /// The role in the nodes' instance profile; may be repeated [default: the one that bootstrap makes]
    #[arg(long, value_name = "ARN", value_parser = |text: &str| arn(text, "iam", "role/"))]
    node_role: Vec<String>,
    /// A customer managed KMS key that encrypts the nodes' disks; may be repeated
    #[arg(long, value_name = "ARN", value_parser = |text: &str| arn(text, "kms", "key/"))]
    kms_key: Vec<String>,
    /// The queue that `drover run --interruption-queue` reads
    #[arg(long, value_name = "ARN", value_parser = |text: &str| arn(text, "sqs", ""))]
    interruption_queue: Option<String>,
    /// A role that pools name in assumeRoleARN; may be repeated
    #[arg(long, value_name = "ARN", value_parser = |text: &str| arn(text, "iam", "role/"))]
    assume_role: Vec<String>,
    /// An SSM parameter that pools name in amiSelector; may be repeated
    #[arg(long, value_name = "NAME", value_parser = |text: &str| parameter_name(text).map_err(|why| format!("it {why}")))]
    ssm_parameter: Vec<String>,
}

/// Accepts the ARN of a single resource. In a policy, `*`, `?` and `${` would make it match other resources too.
fn arn(text: &str, service: &str, kind: &str) -> Result<String, String> {
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "+=,.@_-/:".contains(c));
    match text.split(':').collect::<Vec<_>>()[..] {
        ["arn", _, named, _, _, name] if is_plain && named == service && name.starts_with(kind) && name != kind => {
            Ok(text.to_owned())
        }
        _ => {
            let region = if service == "iam" { "" } else { "REGION" };
            Err(format!(
                "give one whole ARN with no wildcard, of the form arn:aws:{service}:{region}:ACCOUNT:{kind}..."
            ))
        }
    }
}

/// The command that prints the policy, for advice.
pub fn policy_command(joining: &Joining, cluster_id: &str) -> String {
    match joining.eks_cluster() {
        Some(name) => format!("drover aws policy --eks-cluster {name}"),
        None => format!("drover aws policy --cluster-id {}", if cluster_id.is_empty() { "ID" } else { cluster_id }),
    }
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let joining = Joining::of(args.eks_cluster.clone());
    let needs = Needs {
        cluster_id: joining.cluster_id(args.cluster_id.clone()).map_err(anyhow::Error::msg)?.unwrap_or_default(),
        joining,
        region: args.region.clone(),
        node_roles: args.node_role.clone(),
        kms_keys: args.kms_key.clone(),
        queues: Vec::from_iter(args.interruption_queue.clone()),
        assumed_roles: args.assume_role.clone(),
        parameters: args.ssm_parameter.clone(),
    };
    print([serde_json::to_string_pretty(&controller_policy(&needs))?])?;
    if needs.node_roles.is_empty() {
        remark(
            "This policy lets nodes use only the role that `drover aws bootstrap` creates. To allow another role, add \
             --node-role.",
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shipped_policy_is_current() {
        let policy = controller_policy(&Needs { cluster_id: "CLUSTER_ID".to_owned(), ..Needs::default() });
        let text = serde_json::to_string_pretty(&policy).unwrap() + "\n";
        crate::commands::generated::keep_current("manifests/iam-policy.json", &text);
    }

    #[test]
    fn an_arn_names_one_thing() {
        assert!(arn("arn:aws:kms:eu-central-1:123456789012:key/1234", "kms", "key/").is_ok());
        for name in ["key/*", "key/${aws:username}", "key/", "alias/disks"] {
            assert!(arn(&format!("arn:aws:kms:eu-central-1:123456789012:{name}"), "kms", "key/").is_err(), "{name}");
        }
    }
}
