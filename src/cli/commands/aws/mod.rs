//! `drover aws`: preparing an AWS account.

mod bootstrap;
pub mod policy;
mod teardown;
#[cfg(test)]
mod tests;

use anyhow::anyhow;

use super::{
    output::{BOLD, FAINT, confirm, paint, remark, short_aws_message},
    target::block_on,
    values::{cluster_id, region},
};
use crate::aws::{admin::Admin, bootstrap::Names};

#[derive(clap::Subcommand)]
pub enum Action {
    /// Print the least-privilege IAM policy that the controller needs
    Policy(policy::Args),
    /// Create or find the AWS resources that workers need in a region, and print a MachineDeployment that uses them
    Bootstrap(bootstrap::Args),
    /// Delete the AWS resources that bootstrap created
    Teardown(Scope),
}

#[derive(clap::Args)]
pub struct Scope {
    /// The id in the tag kubernetes.io/cluster/<id>
    #[arg(long, value_name = "ID", value_parser = cluster_id)]
    cluster_id: String,
    /// The AWS region, such as eu-central-1
    #[arg(long, value_parser = region)]
    region: String,
    /// Show the steps and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Do not ask first
    #[arg(short, long)]
    yes: bool,
}

pub fn run(action: &Action) -> anyhow::Result<()> {
    match action {
        Action::Policy(args) => policy::run(args),
        Action::Bootstrap(args) => block_on(bootstrap::run(args)),
        Action::Teardown(scope) => block_on(teardown::run(scope)),
    }
}

impl Scope {
    /// Connects and prints the caller's identity, because using the wrong AWS profile is the most common mistake.
    async fn connect(&self) -> anyhow::Result<(Admin, Names)> {
        let admin = Admin::connect(&self.region).await;
        let caller = admin.caller().await.map_err(|failed| {
            anyhow!("cannot sign in: {}; set AWS_PROFILE, or run `aws configure`", short_aws_message(&failed.0.cause))
        })?;
        remark(paint(BOLD, format!("Cluster {} in {}, as {caller}", self.cluster_id, self.region)));
        Ok((admin, Names { cluster_id: self.cluster_id.clone(), region: self.region.clone() }))
    }

    /// Shows the steps. Returns whether to take them.
    fn confirm_steps(&self, steps: &[String]) -> anyhow::Result<bool> {
        remark("\nSteps:");
        steps.iter().for_each(|step| remark(format!("  {step}")));
        remark("");
        if !self.dry_run && !self.yes {
            confirm("Go ahead?")?;
        }
        Ok(!self.dry_run)
    }
}

/// Prints a step with its number, and runs it.
async fn run_step<E: Into<anyhow::Error>>(
    index: usize,
    steps: &[String],
    work: impl Future<Output = Result<(), E>>,
) -> anyhow::Result<()> {
    let step = &steps[index];
    remark(format!("{} {step}", paint(FAINT, format!("[{}/{}]", index + 1, steps.len()))));
    work.await.map_err(|error| anyhow!("cannot {step}: {:#}; run the same command again to continue", error.into()))
}
