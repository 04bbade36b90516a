//! What drover does differently above 500 Machines.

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
    let first = launched(&lab, "large", SIZE).await?.remove(0);
    let all_bound = async || {
        let machines = lab.machines("large").await?;
        ensure!(machines.iter().all(|machine| !machine.instance_id().is_empty()), "not yet");
        machines.into_iter().find(|machine| machine.instance_id() == first.id).context("no Machine has the instance")
    };
    let victim = lab.until("every Machine has its instance", all_bound).await?;

    // A new process begins with a whole listing, so a short one comes next.
    drover.stop().await?;
    let earlier_calls = lab.aws.calls().len();
    let _drover = lab.drover().start().await?;
    let listings = || lab.aws.calls().split_off(earlier_calls).into_iter().filter(|call| has_filter(call, "tag:"));
    let second_page = async || listings().find(|call| call.params.get("NextToken").is_some()).context("not yet");
    lab.until("the whole listing is past the first instance", second_page).await?;
    lab.aws.end_instance(&first.id, State::Terminated, "Server.InternalError: lost").await?;

    let is_removed = async || {
        let look = format!("get machine {} --ignore-not-found --output=name", victim.name());
        ensure!(lab.cluster.kubectl(&look).await?.trim().is_empty(), "it is still there");
        Ok(())
    };
    lab.until("its Machine is removed", is_removed).await?;
    let first_pages = listings().filter(|call| call.params.get("NextToken").is_none());
    let was_short: Vec<_> = first_pages.map(|call| has_filter(&call, "instance-state-name")).collect();
    assert_eq!(was_short, [false, true]);
    lab.finish()
}
