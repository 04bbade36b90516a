//! The manifests and the sessions that the README and the docs show.
//!
//! A `yaml` block whose first line is a comment such as `# web.yaml` is that file. A `console` block is a session: each
//! line that starts with `$ ` is a command, and the lines below it are its output, in which `...` stands for any lines.

use std::fs;

use anyhow::{Context, Result, bail, ensure};
use drover_e2e::aws::{AwsError, Shortage};
use drover_e2e::cluster::Object;
use drover_e2e::pool::Pool;
use drover_e2e::shell::Shell;
use drover_e2e::{Lab, tools};
use regex_lite::Regex;
use serde_json::{Value, json};

use crate::chart::helm;
use crate::common::{of_type, run_workload};

/// The pages whose sessions are run, in this order and in one cluster.
const PAGES_WITH_SESSIONS: [&str; 4] = ["docs/pools.md", "docs/rollouts.md", "docs/runbooks.md", "README.md"];
/// These commands only read, so they are repeated until the cluster has come as far as the page shows.
const REPEATABLE: [&str; 3] = ["drover status", "drover node history", "kubectl get"];
/// What differs from run to run: generated names, ids, addresses, times and durations.
const VARYING: &str =
    r"-[a-z0-9]{10}(-[a-z0-9]{5})?\b|\b(i|ami)-[0-9a-f]+|ip-[0-9-]+|\d{4}-\d\d-\d\d[T ][0-9:]+|\b(\d+[smhd])+\b";

struct Block {
    language: String,
    text: String,
}

impl Block {
    fn file_name(&self) -> Option<&str> {
        self.text.lines().next()?.strip_prefix("# ").filter(|name| name.ends_with(".yaml") && !name.contains(' '))
    }
}

fn blocks(page: &str) -> Result<Vec<Block>> {
    let text = fs::read_to_string(tools::checkout().join(page))?;
    let fenced = Regex::new(r"(?ms)^ *```(\w+)\n(.*?)^ *```$")?;
    Ok(fenced.captures_iter(&text).map(|found| Block { language: found[1].into(), text: found[2].into() }).collect())
}

#[tokio::test]
async fn the_manual_shows_valid_manifests_and_real_output() -> Result<()> {
    let lab = Lab::builder().scheduler().start().await?;
    let _drover = lab.drover().start().await?;
    let shell = lab.shell()?;
    std::os::unix::fs::symlink(tools::checkout(), lab.write("empty", "")?.with_file_name("drover"))?;

    let mut pages = vec!["README.md".to_owned(), "CONTRIBUTING.md".to_owned()];
    for entry in fs::read_dir(tools::checkout().join("docs"))? {
        pages.push(format!("docs/{}", entry?.file_name().display()));
    }
    for page in &pages {
        for block in blocks(page)? {
            let is_run = PAGES_WITH_SESSIONS.contains(&page.as_str());
            ensure!(block.language != "console" || is_run, "{page} shows a session that is never run");
            if block.language == "yaml" {
                check_manifest(&lab, &shell, &block).await.with_context(|| format!("{page}:\n{}", block.text))?;
            }
        }
    }

    // The README shows a pool that has run into a quota.
    let quota = AwsError::new("VcpuLimitExceeded", "You have requested more vCPU capacity than your limit allows.");
    lab.aws.run_short(of_type("m6i.large"), Shortage::Refuse(quota));
    for page in PAGES_WITH_SESSIONS {
        follow_page(&lab, &shell, page).await.context(page)?;
        // The later pages drain nodes, which should have pods.
        if page == PAGES_WITH_SESSIONS[0] {
            run_workload(&lab, "shop", 8, 4).await?;
        }
    }
    lab.finish()
}

/// A part of a pool is checked within a valid pool. Of another tool's objects, only the YAML is checked.
async fn check_manifest(lab: &Lab, shell: &Shell<'_>, block: &Block) -> Result<()> {
    let documents: Vec<Value> = serde_saphyr::from_multiple(&block.text)?;
    let (first, name) = (documents.first().context("it is empty")?, block.file_name().unwrap_or("block.yaml"));
    let (pool, first_has) = (Pool::new("web", 3), |keys: [&str; 2]| keys.iter().any(|key| first.get(key).is_some()));
    let validate = format!("drover validate --strict -f {name}");
    let (text, command) = match name {
        "values.yaml" => {
            (block.text.clone(), helm("template drover CHART --set image.repository=drover --values values.yaml")?)
        }
        "kustomization.yaml" => (block.text.clone(), "kubectl kustomize --load-restrictor=LoadRestrictionsNone".into()),
        "kubeone.yaml" => return Ok(()),
        _ if first.text("/apiVersion").starts_with("cluster.k8s.io/") => {
            (block.text.clone(), format!("{validate} && kubectl apply --dry-run=server --warnings-as-errors -f {name}"))
        }
        _ if first.get("apiVersion").is_some() => return Ok(()),
        _ if first_has(["metadata", "spec"]) => {
            (pool.aws(json!({"ami": null})).with(first.clone()).deployment().to_string(), validate)
        }
        _ if first_has(["cloudProviderSpec", "operatingSystemSpec"]) => {
            let mut pool = pool.provider_spec(first.clone());
            for (selector, id) in [
                ("amiSelector", "ami"),
                ("subnetSelector", "subnetId"),
                ("securityGroupSelector", "securityGroupIDs"),
                ("instanceRequirements", "instanceType"),
            ] {
                if first["cloudProviderSpec"].get(selector).is_some() {
                    pool = pool.aws(json!({id: null}));
                }
            }
            (pool.deployment().to_string(), validate)
        }
        _ => bail!("it is no known file, object or part of a pool"),
    };
    lab.write(name, text)?;
    shell.expect(&command, 0, &[]).await.map(drop)
}

async fn follow_page(lab: &Lab, shell: &Shell<'_>, page: &str) -> Result<()> {
    for block in blocks(page)? {
        if let Some(name) = block.file_name() {
            lab.write(name, &block.text)?;
        }
        if block.language != "console" {
            continue;
        }
        for step in format!("\n{}", block.text).split("\n$ ").skip(1) {
            let (command, shown) = step.split_once('\n').unwrap_or((step, ""));
            let run = async || {
                let printed = shell.expect(&format!("({command}) 2>&1"), 0, &[]).await?.stdout;
                ensure!(is_shown_by(&printed, shown)?, "`{command}` printed:\n{printed}\nThe page shows:\n{shown}");
                Ok(())
            };
            match REPEATABLE.iter().any(|start| command.starts_with(start)) {
                true => lab.until("the output is as shown", run).await?,
                false => run().await?,
            }
        }
    }
    Ok(())
}

/// The order of Machines depends on their random names, so a Machine's zone and its branch of a tree may differ too.
fn is_shown_by(printed: &str, shown: &str) -> Result<bool> {
    let varying = Regex::new(&format!("{VARYING}|eu-central-1[abc]|[├└│─]"))?;
    let lines = |text: &str| -> Vec<String> {
        let masked = varying.replace_all(text, " ");
        masked.trim().lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ") + "\n").collect()
    };
    let pattern_of = |line: String| if line == "...\n" { "(.*\n)*".to_owned() } else { regex_lite::escape(&line) };
    let pattern: String = lines(shown).into_iter().map(pattern_of).collect();
    Ok(Regex::new(&format!("^{pattern}$"))?.is_match(&lines(printed).concat()))
}

#[test]
fn output_may_differ_from_the_page_only_in_what_varies() -> Result<()> {
    let shown = "web-q7w5ztl2kd-h8n4s   Running 3/3  9s\n...\ndone\n";
    assert!(is_shown_by("web-b2xk9cm4fv-5jz7t Running 3/3 1m2s\nmore\nlines\ndone\n", shown)?);
    assert!(!is_shown_by("web-b2xk9cm4fv-5jz7t Running 2/3 9s\ndone\n", shown)?);
    assert!(!is_shown_by("web-b2xk9cm4fv-5jz7t Running 3/3 9s\ndone\nmore\n", shown)?);
    Ok(())
}
