//! Checks what recovery from a lost reply assumes of EC2, with instances that never join.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Context, anyhow, bail, ensure};
use base64::{Engine, engine::general_purpose::STANDARD};

use super::{objects::NAME, report::Report};
use crate::{
    api::{
        config_var::Sensitive,
        deployment::MachineDeployment,
        instance_spec::{Placement, Spot},
        names::{SYSTEM_NAMESPACE, label, tag},
        object::Key,
        provider::ProviderSpec,
        status::Cause,
    },
    aws::{Ec2, lookups::LaunchConfigQuery},
    commands::{cluster_flags::ClusterName, node_template::placeholder_request, output::short_aws_message},
    kube::admin::wait_until,
    plan::{
        failure::Class,
        instance::Instance,
        inventory::{Poll, VISIBILITY_LAG},
        launch::{
            Secrets,
            record::{Claim, Launch},
        },
        launch_config::ResolvedLaunchConfig,
        listed,
        placement::{Batch, Offering},
        request::identity_tags,
        saved_lookups::SavedLookups,
        snapshot::Snapshot,
    },
    process::{now, random},
    userdata::NodeDefaults,
};

/// The fewest with which launch indexes can differ.
pub const INSTANCES: usize = 2;

pub struct TestInstances<'a> {
    pub ec2: Ec2,
    pub cluster_uid: String,
    pub cluster: ClusterName,
    pub snapshot: Snapshot,
    pub deployment: &'a MachineDeployment,
    pub provider: &'a ProviderSpec,
}

/// The instances' owner tag. With it and the cluster's UID, the controller reports any that are left as orphans.
fn owner() -> Key {
    Key::new(SYSTEM_NAMESPACE, NAME)
}

fn explain(cause: impl Into<Cause>) -> anyhow::Error {
    anyhow!("{}", short_aws_message(&cause.into()))
}

fn ids(instances: &[Instance]) -> BTreeSet<String> {
    instances.iter().map(|instance| instance.id.clone()).collect()
}

impl TestInstances<'_> {
    pub async fn check(&self, report: &mut Report, timeout: Duration) {
        let Some(config) = report.step("look up the image and the network", self.look_up()).await else { return };
        self.check_market(report, &config, false, timeout).await;
        if self.provider.instance.spot.is_some() {
            self.check_market(report, &config, true, timeout).await;
        }
    }

    async fn look_up(&self) -> anyhow::Result<ResolvedLaunchConfig> {
        let query = LaunchConfigQuery {
            provider: self.provider,
            kubelet: self.deployment.spec.template.spec.kubelet.as_ref(),
            joining: &self.cluster.joining,
            cluster_id_flag: self.cluster.id.as_deref(),
            saved: &SavedLookups::default(),
            workers: &self.snapshot.some_instances(false),
        };
        self.ec2.resolve_launch_config(&query).await.map_err(explain)
    }

    async fn check_market(&self, report: &mut Report, config: &ResolvedLaunchConfig, spot: bool, timeout: Duration) {
        let name = |step: &str| format!("{}: {step}", label::capacity_type(spot));
        let launching = self.launch(config, spot);
        let Some((launch, first)) = report.whole_step(&name("EC2 launches instances"), launching).await else { return };
        // The wait comes first, so that its time is EC2's delay.
        let listing = self.await_listing(&first, timeout.min(VISIBILITY_LAG));
        let listed = report.step(&name("EC2 lists them"), listing).await;
        let mut launched = ids(&first);
        let repeat = async {
            let again = ids(&self.ec2.run_instances(&launch).await.map_err(explain)?);
            launched.extend(again.clone());
            ensure!(again == ids(&first), "EC2 returned other instances, so a lost reply could launch a node twice");
            Ok(())
        };
        report.whole_step(&name("a repeated client token returns the same instances"), repeat).await;
        if let Some(listed) = listed {
            report
                .step(&name("launch indexes are reported"), async { check_indexes(&first).and(check_indexes(&listed)) })
                .await;
            report.step(&name("client tokens are reported"), self.check_token(&launch, &listed, timeout)).await;
        }
        let terminate = wait_until("the instances are still running", VISIBILITY_LAG, async || {
            Ok(self.terminate(Vec::from_iter(launched.clone())).await)
        });
        report.last_step(&name("EC2 terminates them"), terminate).await;
    }

    /// Tries each subnet and type in turn, as the controller would.
    async fn launch(&self, config: &ResolvedLaunchConfig, spot: bool) -> anyhow::Result<(Launch, Vec<Instance>)> {
        let mut refusal = anyhow!("the pool has no subnet");
        for instance_type in &config.market.instance_types {
            for subnet in config.subnets.iter().filter(|it| !self.deployment.spec.policy.evacuates(&it.zone)) {
                let offering = Offering::new(subnet, instance_type, spot);
                let launch =
                    self.plan_launch(config, &Batch { subnet: subnet.clone(), offering, machines: Vec::new() })?;
                match self.ec2.run_instances(&launch).await {
                    Ok(instances) => return Ok((launch, instances)),
                    Err(failure) if failure.class == Class::Unknown => {
                        return Err(explain(failure))
                            .context("EC2 may have launched the instances; a rerun removes them");
                    }
                    Err(failure) => refusal = explain(failure),
                }
            }
        }
        Err(refusal)
    }

    fn plan_launch(&self, config: &ResolvedLaunchConfig, batch: &Batch) -> anyhow::Result<Launch> {
        let pool = (&self.deployment.meta, &*self.deployment.spec.template.spec, self.provider);
        let tags = identity_tags(&self.cluster_uid, &owner());
        let defaults = NodeDefaults { joining: self.cluster.joining.clone(), ..NodeDefaults::default() };
        let mut request = placeholder_request(pool, config, batch, tags, &self.snapshot, &defaults).map_err(explain)?;
        request.userdata = Sensitive::new(STANDARD.encode("#cloud-config\n"));
        request.tags.insert(tag::NAME.to_owned(), NAME.to_owned());
        // A persistent request would launch again, and a reservation or a placement group may have no room.
        request.spot = request.spot.map(|spot| Spot { persistent: None, ..spot });
        request.placement = Placement { tenancy: request.placement.tenancy, ..Placement::default() };
        let admission = crate::userdata::Admission { requires_proof: true, withheld: None };
        let mut launch = Secrets::draw(random::below).into_launch(batch, request, Some(admission), config, now());
        // This tag would stand in for the client token, which is what is being tested.
        launch.request.tags.remove(tag::LAUNCH);
        launch.machines = vec![Claim { key: owner(), uid: String::new() }; INSTANCES];
        Ok(launch)
    }

    async fn await_listing(&self, launched: &[Instance], timeout: Duration) -> anyhow::Result<Vec<Instance>> {
        let wanted = Vec::from_iter(ids(launched));
        let list = async || self.ec2.instances_by_id(&wanted).await.map_err(explain);
        wait_until("EC2 does not list the instances", timeout, async || {
            let count = list().await?.len();
            Ok((count < wanted.len()).then(|| format!("EC2 shows {count} of {}", wanted.len())))
        })
        .await?;
        list().await
    }

    async fn check_token(&self, launch: &Launch, listed: &[Instance], timeout: Duration) -> anyhow::Result<()> {
        if listed.iter().any(|instance| instance.client_token != launch.client_token) {
            match launch.request.spot {
                Some(_) => bail!(
                    "the instances lack the client token, so drover can find them only by the tag {}",
                    tag::LAUNCH
                ),
                None => bail!("the instances lack the client token, so drover could not find them after a lost reply"),
            }
        }
        wait_until("the filter client-token does not find all the instances", timeout.min(VISIBILITY_LAG), async || {
            let found = ids(&self.ec2.instances_of_launch(launch).await.map_err(explain)?);
            Ok((!found.is_superset(&ids(listed))).then(|| format!("it finds {}", found.len())))
        })
        .await
    }

    /// Returns why some are not terminated yet.
    async fn terminate(&self, ids: Vec<String>) -> Option<String> {
        let failure = self.ec2.terminate(&ids).await.into_iter().find_map(|(_, outcome)| outcome.err())?;
        Some(format!("{}; the instances are {}", failure.cause, listed(ids)))
    }

    /// Terminates the instances of any run in this cluster and region.
    pub async fn terminate_all(&self, timeout: Duration) -> anyhow::Result<()> {
        let owner = owner().to_string();
        let keep = |it: Instance| (it.tag(tag::OWNER) == Some(&owner) && !it.state.is_ending()).then_some(it.id);
        let listing = self.ec2.poll(&Poll::Listing { inherited: false }, &self.cluster_uid, keep).await;
        let left: Vec<_> = listing.map_err(explain)?.into_iter().flatten().collect();
        wait_until("the instances are still running", timeout, async || Ok(self.terminate(left.clone()).await)).await
    }
}

fn check_indexes(instances: &[Instance]) -> anyhow::Result<()> {
    ensure!(
        instances.len() > 1,
        "EC2 had capacity for only one instance, and this check needs more; run the test again"
    );
    let mut indexes: Vec<_> = instances.iter().map(|instance| instance.launch_index).collect();
    indexes.sort_unstable();
    ensure!(indexes.iter().copied().eq(0..instances.len()), "the instances have the indexes {indexes:?}");
    Ok(())
}
