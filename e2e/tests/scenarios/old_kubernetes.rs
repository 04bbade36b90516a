//! drover on the oldest Kubernetes that it supports, and on the oldest that has admission policies.

use anyhow::Result;
use drover_e2e::Lab;
use drover_e2e::cluster::Object;
use drover_e2e::pool::Pool;
use serde_json::json;

use crate::common::{names, run_workload, workload_is_whole};

#[tokio::test]
async fn it_installs_and_rolls_a_pool_on_1_25() -> Result<()> {
    install_and_roll("1.25.3", "1.24.3", false).await
}

#[tokio::test]
async fn it_installs_and_rolls_a_pool_on_1_30() -> Result<()> {
    install_and_roll("1.30.3", "1.29.4", true).await
}

async fn install_and_roll(version: &'static str, old_kubelet: &str, has_policies: bool) -> Result<()> {
    let lab = Lab::builder().kubernetes(version).scheduler().start().await?;
    let shell = lab.shell()?;
    let installed = shell.expect("drover install --image drover:1 --no-wait", 0, &[]).await?;
    assert_eq!(installed.stdout.contains("skipped"), !has_policies);
    let _drover = lab.drover().start().await?;
    let pool = Pool::new("web", 1).kubelet(old_kubelet);
    lab.create(&pool.clone().with(json!({"metadata": {"annotations": {"drover/health-gate": "2m"}}}))).await?;
    let old = lab.settled("web").await?;
    let edit = |kubelet: &str| {
        format!(
            "kubectl patch ma {} --dry-run=server --type=merge -p '{}'",
            old[0].name(),
            json!({"spec": {"versions": {"kubelet": kubelet}}})
        )
    };
    shell.expect(&edit(&format!("v{old_kubelet}")), 0, &[]).await?;
    shell.expect(&edit(version), 1, &["cannot change after the launch"]).await?;

    run_workload(&lab, "shop", 1, 0).await?;
    shell.expect(&format!("drover upgrade web --kubelet {version} --yes"), 0, &["is complete"]).await?;
    assert!(names(&lab.settled("web").await?).is_disjoint(&names(&old)));
    workload_is_whole(&lab, "shop", 1).await?;

    if has_policies {
        lab.write("typo.json", pool.aws(json!({"diskTyp": "gp3"})).lone_machine().to_string())?;
        let apply =
            async || shell.expect("kubectl apply --dry-run=server -f typo.json", 0, &["unknown key diskTyp"]).await;
        lab.until("the API server warns", apply).await?;
    }
    lab.finish()
}
