//! `hack/demo`, as a newcomer runs it.

use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use drover_e2e::tools;
use drover_e2e::wait::{PATIENCE, until};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;
use tokio::time::timeout;

#[tokio::test]
async fn the_demo_runs_stays_up_and_cleans_up_even_when_killed() -> Result<()> {
    let mut demo = Command::from(tools::outside_cargo(tools::checkout().join("hack/demo")));
    demo.arg("--keep").env("DROVER_BIN", tools::drover_binary()?).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut demo = demo.kill_on_drop(true).spawn()?;

    let mut lines = BufReader::new(demo.stdout.take().context("no pipe")?).lines();
    let mut shown = String::new();
    while !shown.contains("To run it yourself") {
        let line = timeout(5 * PATIENCE, lines.next_line()).await??;
        shown += &(line.with_context(|| format!("the demo ended early:\n{shown}"))? + "\n");
    }
    assert!(shown.contains("5/5") && shown.contains("7/7") && shown.contains("stepped back and halted"), "{shown}");
    let after = |words: &str| shown.split(words).nth(1).and_then(|rest| rest.split_whitespace().next()).unwrap();

    let script = r#". "$0" && kubectl get nodes --no-headers && drover --version"#;
    let answer = Command::new("bash").args(["-c", script, after("  source ")]).output().await?;
    assert!(answer.status.success(), "{answer:?}");
    assert_eq!(String::from_utf8(answer.stdout)?.matches(" v1.34.3").count(), 7);

    demo.kill().await?;
    let (folder, drover) = (Path::new(after("  source ")).ancestors().nth(2).unwrap(), after("yourself: kill "));
    let gone = async || {
        ensure!(!folder.exists(), "{} is left", folder.display());
        let state = Command::new("ps").args(["-o", "state=", "-p", drover]).output().await?.stdout;
        ensure!(state.trim_ascii().is_empty() || state.trim_ascii().starts_with(b"Z"), "drover still runs");
        Ok(())
    };
    until("the lab is gone", PATIENCE, || Ok(()), gone).await
}
