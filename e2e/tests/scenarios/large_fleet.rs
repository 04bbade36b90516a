//! What drover does differently above 500 Machines.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use drover_e2e::Lab;
use drover_e2e::aws::{Call, State};
use drover_e2e::cluster::Object;
use drover_e2e::nodes::Hold;
use drover_e2e::pool::Pool;

use crate::common::launched;

const SIZE: usize = 501;

fn has_filter(call: &Call, name: &str) -> bool {
    call.action == "DescribeInstances"
        && call.params.structs("Filter").iter().any(|filter| filter.get("Name").is_some_and(|it| it.starts_with(name)))
}

#[tokio::test]
async fn a_lost_instance_is_noticed_without_listing_the_running_ones() -> Result<()> {
    let lab = Lab::start().await?;
    lab.aws.bypass_moto();
    lab.light_nodes().set(|nodes| nodes.hold = Hold::All);
    let drover = lab.drover().start().await?;
    lab.create(&Pool::new("large", SIZE.try_into()?)).await?;
    launched(&lab, "large", SIZE).await?;
    let all_bound = async || {
        let machines = lab.machines("large").await?;
        ensure!(machines.iter().all(|machine| !machine.instance_id().is_empty()), "not yet");
        Ok(machines)
    };
    let victim = lab.until("every Machine has its instance", all_bound).await?.remove(0);

    // A new process begins with a whole listing, so a short one comes next.
    drover.stop().await?;
    let drover = lab.drover().start().await?;
    let is_watching = async || {
        ensure!(drover.metric("drover_reconciles_total", r#"controller="machine""#).await? >= SIZE as f64, "not yet");
        Ok(())
    };
    lab.until("drover has looked at every Machine", is_watching).await?;
    let earlier_calls = lab.aws.calls().len();
    lab.aws.end_instance(victim.instance_id(), State::Terminated, "Server.InternalError: lost").await?;

    let is_removed = async || {
        let look = format!("get machine {} --ignore-not-found --output=name", victim.name());
        ensure!(lab.cluster.kubectl(&look).await?.trim().is_empty(), "it is still there");
        let calls = lab.aws.calls().split_off(earlier_calls);
        let short = calls.iter().position(|call| has_filter(call, "instance-state-name"));
        Ok(calls[short.context("there was no short listing")?..].to_vec())
    };
    let since_short = lab.until_within("its Machine is removed", Duration::from_secs(180), is_removed).await?;
    let listings: Vec<_> = since_short.iter().filter(|call| has_filter(call, "tag:")).collect();
    assert_eq!(listings.len(), 1, "it took a whole listing: {listings:?}");
    lab.finish()
}
