//! One instance for each Machine, whatever happens to a launch or to the controller.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use drover_e2e::Lab;
use drover_e2e::aws::{Fault, Rule};
use drover_e2e::cluster::{LEASES, MACHINES, Object};
use drover_e2e::drover::Drover;
use drover_e2e::pool::Pool;
use serde_json::Value;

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

    for (replicas, fault) in [(4, lab.aws.outage()), (5, lab.aws.expire_credentials())] {
        lab.scale("web", replicas).await?;
        hit(&lab, &fault).await?;
        fault.lift();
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

#[tokio::test]
async fn a_leader_that_cannot_renew_its_lease_changes_nothing_until_it_can() -> Result<()> {
    let lab = Lab::start().await?;
    let shell = lab.shell()?;
    let drover = lab.drover().start().await?;
    lab.create(&Pool::new("web", 1)).await?;
    lab.settled("web").await?;

    let withdraw = r#"kubectl get role drover -o yaml | sed -E '/^  (resourceVersion|uid):/d' > role.yaml
        sed '/^  - update$/d' role.yaml | kubectl replace -f -"#;
    shell.expect(withdraw, 0, &[]).await?;
    lab.until("the Lease has expired", async || {
        let renewed: jiff::Timestamp =
            lab.cluster.get(LEASES, "machine-controller").await?.text("/spec/renewTime").parse()?;
        ensure!(jiff::Timestamp::now().duration_since(renewed).as_secs() >= 15);
        Ok(())
    })
    .await?;
    let failures = async || drover.metric("drover_reconciles_total", r#"result="error""#).await.unwrap_or(0.0);
    let before = failures().await;
    lab.scale("web", 2).await?;
    lab.until("it has tried more than once", async || {
        (failures().await >= before + 2.0).then_some(()).context("not yet")
    })
    .await?;
    assert_eq!((lab.aws.instances().len(), lab.cluster.list(MACHINES, "").await?.len()), (1, 1));
    let log = drover.log();
    assert!(log.contains("cannot renew the Lease") && !log.contains("reconcile failed"), "{log}");

    shell.expect("kubectl replace -f role.yaml", 0, &[]).await?;
    lab.settled("web").await?;
    assert_eq!(lab.aws.instances().len(), 2);
    lab.finish_refused(&["leases"])
}

#[tokio::test]
async fn a_standby_follows_a_killed_leader_and_a_stopped_one() -> Result<()> {
    let lab = Lab::start().await?;
    let leads = async |drover: &Drover| {
        let check = async || (drover.metric("drover_leader", "").await? == 1.0).then_some(()).context("it does not");
        lab.until("it leads", check).await
    };
    let lease = async || anyhow::Ok(lab.cluster.get(LEASES, "machine-controller").await?["spec"].take());
    let time = |lease: &Value, field| lease.text(field).parse::<jiff::Timestamp>();
    let first = lab.drover().start().await?;
    leads(&first).await?;
    let second = lab.drover().start().await?;
    lab.until("the standby is ready", async || second.probe("/readyz").await).await?;

    first.kill().await?;
    let last_renewal = time(&lease().await?, "/renewTime")?;
    lab.create(&Pool::new("web", 1)).await?;
    leads(&second).await?;
    let gap = time(&lease().await?, "/acquireTime")?.duration_since(last_renewal);
    println!("took over {gap:#} after a killed leader's last renewal");
    assert!(gap.as_secs() >= 15, "it did not wait for the Lease to expire");
    lab.settled("web").await?;

    let third = lab.drover().start().await?;
    lab.until("the standby is ready", async || third.probe("/readyz").await).await?;
    let held = lease().await?;
    let term = jiff::SignedDuration::from_secs(held.count("/leaseDurationSeconds").try_into()?);
    let earliest_expiry = time(&held, "/renewTime")? + term;
    second.stop().await?;
    leads(&third).await?;
    let acquired = time(&lease().await?, "/acquireTime")?;
    assert!(acquired < earliest_expiry, "after a clean stop it took over at {acquired}, as if the Lease had expired");
    assert_eq!(lab.aws.instances().len(), 1);
    lab.finish()
}
