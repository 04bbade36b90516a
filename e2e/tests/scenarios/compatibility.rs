//! Every JSON key and every metric of the first release must still exist, because scripts and alerts read them.
//!
//! The files in `golden/` list them. New names may be added to the files, but no line may be changed or removed.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use drover_e2e::Lab;
use drover_e2e::cluster::{MACHINES, Object};
use drover_e2e::pool::Pool;
use serde_json::{Value, json};

use crate::common::{NEW, annotate, run_workload};

#[tokio::test]
async fn every_released_json_key_and_metric_still_exists() -> Result<()> {
    let lab = Lab::builder().scheduler().start().await?;
    let shell = lab.shell()?;
    let drover = lab.drover().start().await?;
    let pool = Pool::new("web", 1);
    lab.create(&pool).await?;
    let machine = lab.settled("web").await?.remove(0);

    // A key shows only if the list around it has an item, so the plan gets a blocking budget and the file a warning.
    run_workload(&lab, "shop", 1, 1).await?;
    let changed = pool.kubelet(NEW).aws(json!({"instanceProfile": null}));
    lab.write("pool.yaml", changed.deployment().to_string())?;
    let mut keys = BTreeSet::new();
    for command in ["validate -f pool.yaml", "plan -f pool.yaml", "status", "rollout history web", "doctor"] {
        let ran = shell.run(&format!("drover {command} -o json")).await?;
        collect_keys(&format!("{command}: "), &serde_json::from_str(&ran.stdout)?, &mut keys);
    }
    none_is_missing(include_str!("golden/json-keys.txt"), &keys)?;

    // Some metrics have a sample only while a pool is stuck or a Machine is being deleted.
    lab.create(&Pool::new("invalid", 1).aws(json!({"instanceType": null}))).await?;
    annotate(&lab, MACHINES, machine.name(), "pre-drain.hook.drover/test", "held").await?;
    lab.cluster.delete(MACHINES, machine.name()).await?;
    lab.until("every metric is served", async || {
        none_is_missing(include_str!("golden/metrics.txt"), &metric_names(&drover.metrics().await?))
    })
    .await?;
    lab.finish()
}

fn none_is_missing(golden: &str, present: &BTreeSet<String>) -> Result<()> {
    let missing: Vec<_> = golden.lines().filter(|line| !present.contains(*line)).collect();
    ensure!(missing.is_empty(), "users may depend on these, and they are gone or have changed: {missing:#?}");
    Ok(())
}

/// Collects the path of every key, written as for `jq`.
fn collect_keys(path: &str, value: &Value, keys: &mut BTreeSet<String>) {
    for item in value.as_array().into_iter().flatten() {
        collect_keys(&format!("{path}[]"), item, keys);
    }
    for (key, inner) in value.as_object().into_iter().flatten() {
        let path = format!("{path}.{key}");
        collect_keys(&path, inner, keys);
        keys.insert(path);
    }
}

/// One line for each metric's type, each series name, and each label name of a series.
fn metric_names(scrape: &str) -> BTreeSet<String> {
    let types = scrape.lines().filter_map(|line| line.strip_prefix("# TYPE "));
    let mut names: BTreeSet<_> = types.map(|name_and_type| name_and_type.replace(' ', " is a ")).collect();
    for (series, _value) in scrape.lines().filter(|line| !line.starts_with('#')).filter_map(|it| it.rsplit_once(' ')) {
        let (name, labels) = series.split_once('{').unwrap_or((series, ""));
        names.insert(name.to_owned());
        let label_names = labels.split(',').filter_map(|pair| Some(pair.split_once('=')?.0));
        names.extend(label_names.map(|label| format!("{name} has the label {label}")));
    }
    names
}
