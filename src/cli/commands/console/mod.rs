//! `drover console`: what a Machine's instance has written to its serial console.

use anyhow::{Context, anyhow, bail};

use super::{
    machine,
    output::{print, remark, short_aws_message},
    pool,
    target::{Target, block_on},
};
use crate::{
    kube::references::{Reader, References},
    plan::machine::waiting_for,
    userdata::diagnosis::redact,
};

#[derive(clap::Args)]
pub struct Args {
    /// The Machine, its Node or its instance's id
    #[arg(value_parser = pool::name)]
    machine: String,
    /// Print only this many lines, from the end
    #[arg(long, value_name = "LINES")]
    tail: Option<usize>,
    #[command(flatten)]
    target: Target,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let console = block_on(async {
        let (http, namespace) = args.target.connect().await?;
        let machine = machine::find(&http, &namespace, &args.machine).await?;
        let key = &machine.meta.key;
        let Some(id) = machine.instance_id() else {
            let why = machine.failure().or_else(|| waiting_for(&machine)).map(|cause| format!(": {cause}"));
            bail!("Machine {key} has no instance{}", why.unwrap_or_default());
        };
        let account = &machine.spec.provider.account;
        let referenced = References::new(Reader::User).read(&http, account.references().cloned().collect()).await?;
        let identity = account.resolve(&referenced).map_err(|problem| anyhow!("{problem}"))?;
        let whose = if identity.keys.is_some() { "the keys in the Machine's spec" } else { "your own AWS credentials" };
        let console = crate::aws::connect(&identity).await.console(id).await;
        console
            .map_err(|failure| anyhow!("{}", short_aws_message(&failure.cause)))
            .with_context(|| format!("cannot read the console of {id} with {whose}"))
    })?;
    let lines: Vec<_> = console.lines().map(safe_line).collect();
    if lines.is_empty() {
        remark("The console is empty. EC2 may take a few minutes after a launch to show it.");
    }
    print(&lines[lines.len().saturating_sub(args.tail.unwrap_or(usize::MAX))..])
}

/// Redacts a line. One that holds no secret keeps its spacing, so that cloud-init's tables stay readable.
fn safe_line(line: &str) -> String {
    let redacted = redact(line);
    let is_clean = redacted.split_whitespace().eq(line.split_whitespace());
    if is_clean { line.trim_end().replace(char::is_control, " ") } else { redacted }
}
