//! `drover adopt`: takes running workers into a pool.

mod auto_scaling;
pub mod karpenter;
pub mod obstacles;
mod plan;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, anyhow, ensure};
use serde_json::Value;

use self::plan::{Action, Observation};
use super::{
    cluster_flags::{ClusterFlags, ClusterName},
    controller_deployment::Installation,
    json::key_of,
    output::{GOOD, paint, say, short_aws_message},
    pool::{self, Pool, decoded},
    takeover::{Consent, Writer, carry_out},
    target::{Target, block_on},
};
use crate::{
    api::{
        instance_spec::Identity,
        joining::Joining,
        node::Node,
        object::{Key, Object},
        time::seconds,
    },
    aws::{self, Ec2, lookups::LaunchConfigQuery},
    kube::{
        admin::{Admin, wait_until},
        discovery, read,
        references::{Reader, References},
    },
    plan::{
        failure::AwsFailure,
        launch_config,
        pool::deployment::is_current,
        saved_lookups::SavedLookups,
        takeover::{self, Plan},
    },
    process::now,
};

#[derive(clap::Args)]
pub struct Args {
    /// The MachineDeployment that gets the nodes; `drover init --from-node` prints one
    #[arg(value_parser = pool::name)]
    pool: String,
    /// A label selector for the Nodes, as kubectl's -l takes it
    #[arg(long, value_name = "SELECTOR", value_parser = selector)]
    nodes: String,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    cluster: ClusterFlags,
    #[command(flatten)]
    target: Target,
}

/// An unset shell variable must not select every Node.
fn selector(text: &str) -> Result<String, String> {
    let advice = "give a label selector, such as role=worker";
    Some(text.trim()).filter(|text| !text.is_empty()).map(str::to_owned).ok_or_else(|| advice.to_owned())
}

/// The controller's policy does not reach instances that it has not launched, so the admin's credentials change them.
struct Adoption<'a> {
    args: &'a Args,
    admin: Admin,
    pool: Key,
    cluster_id: Option<String>,
    joining: Joining,
    ec2_as_pool: Ec2,
    ec2: Ec2,
    aws: aws::admin::Admin,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    block_on(async {
        let adoption = Adoption::connect(args).await?;
        let mut plan = adoption.plan().await?;
        if !args.consent.is_given_for(&plan, "There is nothing to adopt.")? {
            return Ok(());
        }
        if !args.consent.yes {
            let shown = std::mem::replace(&mut plan, adoption.plan().await?);
            let is_same = shown.steps.iter().map(|it| &it.description).eq(plan.steps.iter().map(|it| &it.description));
            ensure!(is_same, "nothing was changed, because the nodes have changed meanwhile; run the command again");
        }
        let mut writer = Writer::new(&adoption.admin);
        carry_out(plan, async |action| adoption.take(action, &mut writer).await).await?;
        let Key { namespace, name } = &adoption.pool;
        say(paint(GOOD, format!("Adopted. `drover status {name} -n {namespace}` shows the pool.")));
        Ok(())
    })
}

fn explained(failure: AwsFailure) -> anyhow::Error {
    anyhow!("{}", short_aws_message(&failure.cause))
}

impl<'a> Adoption<'a> {
    async fn connect(args: &'a Args) -> anyhow::Result<Self> {
        let (http, namespace) = args.target.connect().await?;
        let pool = Pool { http: http.clone(), key: Key::new(namespace, &args.pool) };
        let deployment = decoded(&pool.read().await?)?;
        deployment.spec.problems.clone().or_value(()).with_context(|| pool.key.to_string())?;
        let provider = &deployment.spec.template.spec.provider;
        let installation = Installation::find(&http).await;
        let ClusterName { id: flag, joining } = args.cluster.or_those_of(installation.deployment.as_ref())?;
        let cluster_id = launch_config::stated_cluster_id(flag.as_deref(), &provider.instance);
        let ec2_as_pool = installation.connect_to_ec2(&http, &provider.account).await?;
        let own = Identity::of_caller(&ec2_as_pool.region);
        let adoption = Self {
            args,
            admin: Admin(http),
            pool: pool.key,
            cluster_id: cluster_id.map_err(|cause| anyhow!("{cause}"))?,
            joining,
            ec2_as_pool,
            ec2: aws::connect(&own).await,
            aws: aws::admin::Admin::connect(&own.region).await,
        };
        adoption.await_controller().await?;
        Ok(adoption)
    }

    /// The pool may have been applied a moment ago.
    async fn await_controller(&self) -> anyhow::Result<()> {
        wait_until("nothing was changed: the pool is not ready for nodes", seconds(20), async || {
            let snapshot = read::pools(&self.admin.0, &self.pool.namespace).await?;
            let pool = snapshot.deployments.get(&self.pool).context("the pool has been deleted")?;
            let has_set = snapshot.latest_set_of(pool).is_some_and(|set| is_current(pool, set));
            ensure!(has_set || !pool.paused, "nothing was changed: {} is paused with an edit; resume it", self.pool);
            let is_seen =
                has_set && pool.spec.replicas.is_some() && pool.status.observed_generation >= pool.meta.generation;
            let why = "drover has made no MachineSet for its template; `drover status` and `drover doctor` say why";
            Ok((!is_seen && takeover::awaited_instances(&pool.meta).is_none()).then(|| why.to_owned()))
        })
        .await
    }

    async fn plan(&self) -> anyhow::Result<Plan<Action>> {
        let observed = self.observe().await.context("nothing was changed")?;
        plan::plan(&observed).map_err(|why| anyhow!("nothing was changed: {why}"))
    }

    async fn observe(&self) -> anyhow::Result<Observation> {
        let selected: Vec<Value> = self.admin.list(Node::KIND, "", &self.args.nodes).await?;
        let selected: BTreeSet<_> = selected.iter().map(|node| key_of(node).name).collect();
        let snapshot = self.admin.snapshot().await?;
        let pool = snapshot.deployments.get(&self.pool).context("the pool has been deleted")?.clone();
        let awaited = takeover::awaited_instances(&pool.meta).unwrap_or_default();
        let by_name = "to select one by its name, use its label kubernetes.io/hostname";
        ensure!(!selected.is_empty() || !awaited.is_empty(), "no Node matches {}; {by_name}", self.args.nodes);
        let of_nodes = selected.iter().filter_map(|name| snapshot.node_named(name)?.instance_id());
        let ids = Vec::from_iter(of_nodes.chain(awaited).map(str::to_owned).collect::<BTreeSet<_>>());

        let by_id = async |ec2: &Ec2| {
            let found = ec2.instances_by_id(&ids).await.map_err(explained)?;
            anyhow::Ok(found.into_iter().map(|instance| (instance.id.clone(), instance)).collect::<BTreeMap<_, _>>())
        };
        let (instances, of_pool, groups, karpenter, cluster_uid) = tokio::try_join!(
            by_id(&self.ec2),
            by_id(&self.ec2_as_pool),
            async { self.aws.groups_of(&ids).await.map_err(|failed| explained(failed.0)) },
            karpenter::observe(&self.admin),
            async { discovery::cluster_uid(&self.admin.0).await.context("cannot read namespace kube-system") },
        )?;
        // In another account, no Auto Scaling group would be found.
        ensure!(
            instances.keys().eq(of_pool.keys()),
            "your AWS credentials and the pool's do not see the same instances; use those of the nodes' account"
        );
        let spec = &pool.spec.template.spec;
        let references = References::new(Reader::User);
        let referenced = references.read(&self.admin.0, spec.references.iter().cloned().collect());
        let query = LaunchConfigQuery {
            provider: &spec.resolve(&referenced.await?).with_context(|| self.pool.to_string())?,
            kubelet: spec.kubelet.as_ref(),
            joining: &self.joining,
            cluster_id_flag: self.cluster_id.as_deref(),
            saved: &snapshot.latest_set_of(&pool).map(|set| SavedLookups::of(&set.meta)).unwrap_or_default(),
            workers: &snapshot.some_instances(false),
        };
        let launch_config = self.ec2_as_pool.resolve_launch_config(&query).await;
        let (cluster_id, region) = (self.cluster_id.clone(), self.ec2.region.clone());
        Ok(Observation {
            pool,
            snapshot,
            selected,
            instances,
            groups,
            launch_config,
            karpenter,
            cluster_uid,
            cluster_id,
            region,
            now: now(),
        })
    }

    async fn take(&self, action: Action, writer: &mut Writer<'_>) -> anyhow::Result<()> {
        let outcome = match action {
            Action::Write(effect) => return writer.write(effect).await,
            Action::ReleaseNode(name) => return karpenter::release_node(&self.admin, &name).await,
            Action::DeleteClaim(name) => return karpenter::delete_claim(&self.admin, &name).await,
            Action::Retag { resources, remove, set } => self.ec2.retag(&resources, &remove, &set).await,
            Action::SuspendRebalancing(group) => self.aws.suspend_rebalancing(&group).await.map_err(|it| it.0),
            Action::SetMinimum(group, minimum) => self.aws.set_minimum(&group, minimum).await.map_err(|it| it.0),
            Action::Detach(group, instances) => self.aws.detach(&group, &instances).await.map_err(|it| it.0),
        };
        outcome.map_err(explained)
    }
}
