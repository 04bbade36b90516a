//! Every manifest in `manifests/examples/`, applied as it stands.

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Result, ensure};
use drover_e2e::aws::{Instance, ZONES};
use drover_e2e::cluster::{DEPLOYMENTS, NODES, Object};
use drover_e2e::nodes::UserData;
use drover_e2e::{Lab, tools};

#[tokio::test]
async fn every_example_gives_available_nodes() -> Result<()> {
    let lab = Lab::start().await?;
    let _drover = lab.drover().start().await?;
    let (shell, mut pools) = (lab.shell()?, Vec::new());
    for entry in fs::read_dir(tools::checkout().join("manifests/examples"))? {
        let file = entry?.path();
        shell.expect(&format!("drover validate --strict --filename '{}'", file.display()), 0, &[]).await?;
        let applied = lab.cluster.apply(&fs::read_to_string(&file)?).await?;
        let created = |line: &str| {
            Some(line.strip_prefix("machinedeployment.cluster.k8s.io/")?.strip_suffix(" created")?.to_owned())
        };
        let names: Vec<_> = applied.lines().filter_map(created).collect();
        assert!(!names.is_empty(), "{} makes no pool of its own:\n{applied}", file.display());
        pools.extend(names);
    }

    let mut wanted = 0;
    for name in &pools {
        let pool = lab.until(&format!("{name} is complete"), async || lab.complete(name).await).await?;
        assert!(pool.count("/spec/replicas") > 0 && !pool.is("Warning"), "{name}: {}", pool["status"]);
        wanted += pool.count("/spec/replicas") as usize;
    }
    let ready = lab.cluster.list(NODES, "").await?.into_iter().filter(|node| node.is("Ready"));
    assert_eq!([ready.count(), lab.aws.instances().len()], [wanted; 2]);

    each_does_what_its_comment_says(&lab).await?;
    lab.finish()
}

async fn each_does_what_its_comment_says(lab: &Lab) -> Result<()> {
    let zones: BTreeSet<_> = instances(lab, "zones").await?.into_iter().map(|instance| instance.zone).collect();
    assert_eq!(Vec::from_iter(zones), ZONES);
    assert!(instances(lab, "spot").await?.iter().all(|instance| instance.spot_request.is_some()));
    assert!(instances(lab, "flatcar").await?[0].user_data.starts_with(br#"{"ignition""#));
    let proxied = UserData::parse(&instances(lab, "proxied").await?[0].user_data)?;
    assert!(proxied.setting("HAS_WITHHELD_FILES")? == "true" && !proxied.mentions("change-me"));
    assert_eq!(instances(lab, "autoscaled").await?.len(), 2);
    lab.until("the autoscaler can tell the size of a node", async || {
        let annotations = &lab.cluster.get(DEPLOYMENTS, "autoscaled").await?["metadata"]["annotations"];
        ensure!(annotations["capacity.cluster-autoscaler.kubernetes.io/cpu"] == "3600m", "{annotations}");
        Ok(())
    })
    .await
}

async fn instances(lab: &Lab, pool: &str) -> Result<Vec<Instance>> {
    let machines = lab.machines(pool).await?;
    ensure!(!machines.is_empty(), "{pool} has no Machines");
    machines.iter().map(|machine| lab.aws.instance(machine.instance_id())).collect()
}
