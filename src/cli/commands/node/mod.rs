//! `drover node`: replaces, quarantines and releases single nodes, and shows the ones that have gone.

mod history;

use anyhow::{Context, bail, ensure};
use serde_json::json;

use super::{
    machine,
    output::{GOOD, PLAIN, paint, say},
    pool,
    target::{Target, block_on},
};
use crate::{
    api::{machine::Machine, names::annotation, object::Object, reason::Reason, status::condition},
    kube::admin::Admin,
};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    target: Target,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Launch a replacement for a node, then drain and terminate it
    Replace(WithReason),
    /// Take a node out of its pool and drain it, and keep its instance for you to examine
    Quarantine(WithReason),
    /// Terminate the instance of a quarantined node
    Release(Named),
    /// Show which of a pool's nodes were removed, and why
    History(history::Args),
}

#[derive(clap::Args)]
struct Named {
    /// The Machine, its Node or its instance's id
    #[arg(value_parser = pool::name)]
    name: String,
}

#[derive(clap::Args)]
struct WithReason {
    #[command(flatten)]
    node: Named,
    /// The reason, to show in Events and in `drover node history`
    #[arg(long, value_name = "TEXT", value_parser = reason)]
    reason: Option<String>,
}

fn reason(text: &str) -> Result<String, String> {
    // The annotation drover/replace takes `false` to mean that nothing is replaced.
    let is_valid = (1..=200).contains(&text.trim().chars().count()) && text.trim() != "false";
    is_valid.then(|| text.trim().to_owned()).ok_or_else(|| "describe the reason in up to 200 characters".to_owned())
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    block_on(async {
        let (http, namespace) = args.target.connect().await?;
        let admin = Admin(http);
        let find = async |node: &Named| machine::find(&admin.0, &namespace, &node.name).await;
        match &args.action {
            Action::Replace(it) => replace(&admin, &find(&it.node).await?, it.reason.as_deref()).await,
            Action::Quarantine(it) => quarantine(&admin, &find(&it.node).await?, it.reason.as_deref()).await,
            Action::Release(node) => {
                let fix = "if a restore left its Machine out, terminate the instance in EC2 and delete its Node";
                release(&admin, &find(node).await.map_err(|error| anyhow::anyhow!("{error:#}; {fix}"))?).await
            }
            Action::History(history) => history::show(&admin.0, &namespace, history).await,
        }
    })
}

fn describe(machine: &Machine) -> String {
    let key = &machine.meta.key;
    machine.node_name().map_or_else(|| format!("Machine {key}"), |node| format!("Node {node} (Machine {key})"))
}

fn say_how_to_follow(machine: &Machine) {
    say(paint(PLAIN, format!("`drover status -n {} --watch` shows the progress.", machine.meta.key.namespace)));
}

async fn edit(admin: &Admin, machine: &Machine, mut metadata: serde_json::Value) -> anyhow::Result<()> {
    // With the UID, the patch fails if another Machine has taken this one's name.
    metadata["uid"] = machine.meta.uid.as_str().into();
    let key = &machine.meta.key;
    let patched = admin.patch(Machine::KIND, key, &json!({ "metadata": metadata })).await;
    patched.with_context(|| format!("cannot edit Machine {key}"))
}

async fn replace(admin: &Admin, machine: &Machine, reason: Option<&str>) -> anyhow::Result<()> {
    let node = describe(machine);
    ensure!(machine.meta.deleted.is_none(), "{node} is already being removed");
    ensure!(
        machine.set_key().is_some(),
        "{node} is in no pool that could replace it; delete the Machine and apply it again"
    );
    edit(admin, machine, json!({ "annotations": { annotation::REPLACE: reason.unwrap_or("true") } })).await?;
    say(paint(GOOD, format!("{node} will be drained and terminated once its replacement is available.")));
    say_how_to_follow(machine);
    Ok(())
}

/// The annotation is a cause of removal, and also a hook that holds the deletion before the termination. Since the Machine
/// still exists, its instance is no orphan.
async fn quarantine(admin: &Admin, machine: &Machine, reason: Option<&str>) -> anyhow::Result<()> {
    let node = describe(machine);
    let Some(instance) = machine.instance_id() else { bail!("{node} has no instance to keep") };
    let deletion = machine.status.conditions.get(condition::TERMINATED);
    let is_too_late = machine.is_released() || deletion.is_some_and(|it| it.reason == Reason::Terminating);
    ensure!(!is_too_late, "instance {instance} is already being terminated");

    // machine-controller ignores hooks, and would terminate the instance. Not every admin may read Deployments.
    let upstream_runs = admin.controllers().await.is_ok_and(|controllers| controllers.upstream_is_running());
    ensure!(
        machine.is_managed() && !machine.is_ignored() && !upstream_runs,
        "drover is not the controller of {node}, so its instance could not be kept; cordon and drain it with kubectl"
    );

    let reason = reason.or(machine.meta.annotation(annotation::QUARANTINE)).unwrap_or("no reason was given");
    edit(admin, machine, json!({ "annotations": { annotation::QUARANTINE: reason } })).await?;

    let replacement = if machine.set_key().is_some() { ", and its pool launches a replacement" } else { "" };
    say(paint(GOOD, format!("{node} is being cordoned and drained{replacement}.")));
    say(paint(PLAIN, format!("Instance {instance} keeps running until `drover node release {instance}`.")));
    say_how_to_follow(machine);
    Ok(())
}

async fn release(admin: &Admin, machine: &Machine) -> anyhow::Result<()> {
    let node = describe(machine);
    ensure!(machine.is_quarantined(), "{node} is not quarantined");
    edit(admin, machine, json!({ "annotations": { annotation::QUARANTINE: null } })).await?;
    let outcome = match machine.is_deleting_or_retired() {
        true => "its instance will be terminated",
        false => "it stays in service, because its quarantine had not begun",
    };
    say(paint(GOOD, format!("{node} is released, and {outcome}.")));
    Ok(())
}
