//! `drover node history`

use std::time::Duration;

use anyhow::Context;

use crate::{
    commands::{
        output::{Format, PLAIN, headings, paint, rounded, table},
        pool,
        values::duration,
    },
    kube::{self, http::Http},
    plan::{history::Entry, listed},
    process::now,
};

#[derive(clap::Args)]
pub struct Args {
    /// The pool, or a removed node's Machine, Node or instance id [default: every pool of the namespace]
    #[arg(value_parser = pool::name)]
    name: Option<String>,
    /// Show only removals newer than this, such as 7d
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    since: Option<Duration>,
    #[command(flatten)]
    format: Format,
}

pub async fn show(http: &Http, namespace: &str, args: &Args) -> anyhow::Result<()> {
    let mut record = kube::history::read(http).await.context("cannot read the history")?;
    record.retain(|entry| args.since.is_none_or(|since| now().since(entry.time) <= since));
    let is_pool = |entry: &Entry| args.name.as_ref().is_none_or(|name| entry.pool == *name);
    let is_node =
        |entry: &Entry| args.name.iter().any(|name| [&entry.machine, &entry.node, &entry.instance].contains(&name));
    let (shown, others): (Vec<_>, Vec<_>) =
        record.into_iter().partition(|entry| (entry.namespace == namespace && is_pool(entry)) || is_node(entry));
    args.format.print(&serde_json::json!({ "removals": shown }), || {
        if !shown.is_empty() {
            return lines(&shown);
        }
        let elsewhere: std::collections::BTreeSet<_> =
            others.iter().filter(|it| is_pool(it)).map(|it| &it.namespace).collect();
        let hint = (!elsewhere.is_empty()).then(|| {
            paint(PLAIN, format!("Other namespaces have matching removals; try -n with {}.", listed(elsewhere)))
        });
        [format!("No such removal is on record in namespace {namespace}.")].into_iter().chain(hint).collect()
    })
}

fn lines(entries: &[Entry]) -> Vec<String> {
    let has_one_pool = entries.iter().all(|entry| entry.pool == entries[0].pool);
    let mut rows = vec![headings(&["REMOVED", "POOL", "NODE", "INSTANCE", "AGE", "CAUSE", "MESSAGE"])];
    for entry in entries {
        let (time, age) = (entry.time.to_string(), rounded(Duration::from_secs(entry.age_seconds)));
        let cells = [&time, &entry.pool, &entry.node, &entry.instance, &age, &entry.cause, &entry.message];
        rows.push(cells.map(|cell| paint(PLAIN, if cell.is_empty() { "-" } else { cell })).into());
    }
    if has_one_pool {
        rows.iter_mut().for_each(|row| drop(row.remove(1)));
    }
    table(&rows)
}
