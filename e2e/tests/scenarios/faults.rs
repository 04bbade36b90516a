//! One instance for each Machine, whatever happens to a launch or to the controller.

use std::time::Duration;

use anyhow::{Result, ensure};
use drover_e2e::Lab;
use drover_e2e::aws::{Fault, Rule};
use drover_e2e::cluster::{LEASES, Object};
use drover_e2e::pool::Pool;

use crate::common::{launched, names};

#[tokio::test]
async fn lost_replies_crashes_and_outages_launch_nothing_twice() -> Result<()> {
    let lab = Lab::start().await?;
    // A killed leader's successor would have to wait for the lease.
    let start = async || lab.drover().flag("--enable-leader-election=false").start().await;
    let drover = start().await?;
    lab.aws.set_timing(|timing| timing.read_lag = Duration::from_secs(2));

    let lost = lab.aws.inject("RunInstances", Fault::LoseReply).times(2);
    lab.create(&Pool::new("web", 2)).await?;
    let first = names(&lab.settled("web").await?);
    assert_eq!((lost.hits(), lab.aws.instances().len()), (2, 2));

    let held = lab.aws.inject("RunInstances", Fault::HoldReply).times(1);
    lab.scale("web", 3).await?;
    launched(&lab, "web", 3).await?;
    drover.kill().await?;
    held.lift();
    let _drover = start().await?;
    lab.settled("web").await?;

    for (replicas, trouble) in [(4, lab.aws.outage()), (5, lab.aws.expire_credentials())] {
        lab.scale("web", replicas).await?;
        hit(&lab, &trouble).await?;
        trouble.lift();
    }
    lab.settled("web").await?;

    // The reply arrives while there is nowhere to write it down.
    let held = lab.aws.inject("RunInstances", Fault::HoldReply).times(1);
    lab.scale("web", 6).await?;
    launched(&lab, "web", 6).await?;
    lab.cluster.stop_api_server().await?;
    held.lift();
    lab.cluster.start_api_server().await?;
    assert!(first.is_subset(&names(&lab.settled("web").await?)));
    assert_eq!(lab.aws.instances().len(), 6);
    lab.finish()
}

async fn hit(lab: &Lab, rule: &Rule) -> Result<()> {
    lab.until("drover runs into the fault", async || {
        ensure!(rule.hits() > 0, "it has made no call");
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_leader_that_freezes_in_mid_launch_is_succeeded_and_steps_down() -> Result<()> {
    let lab = Lab::start().await?;
    let leader = lab.drover().start().await?;
    let held = lab.aws.inject("RunInstances", Fault::HoldRequest).times(1);
    lab.create(&Pool::new("web", 2)).await?;
    hit(&lab, &held).await?;
    let holder = async || {
        anyhow::Ok(lab.cluster.get(LEASES, "machine-controller").await?.text("/spec/holderIdentity").to_owned())
    };
    let first = holder().await?;

    leader.freeze()?;
    let _standby = lab.drover().start().await?;
    lab.settled("web").await?;
    let second = holder().await?;
    assert_ne!(second, first);

    // The old leader's request reaches EC2 only now.
    leader.allow_exit();
    held.lift();
    leader.thaw()?;
    lab.scale("web", 3).await?;
    lab.settled("web").await?;
    assert_eq!((lab.aws.instances().len(), holder().await?), (3, second));
    lab.finish()
}
