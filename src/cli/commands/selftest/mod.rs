//! `drover selftest`: proves a pool's template, and what drover assumes of EC2, on the admin's own account.

mod ec2;
mod objects;
mod pool;
mod proof;
mod report;

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, anyhow, bail, ensure};
use serde_json::Value;

use self::{ec2::TestInstances, pool::TestPool, report::Report};
use super::{
    cluster_flags::ClusterFlags,
    controller_deployment::Installation,
    manifest::{self, Manifest},
    output::{PLAIN, confirm, print, say, say_list, succeed_if},
    pool::decoded,
    target::{Target, block_on},
    values::duration,
};
use crate::{
    api::{deployment::MachineDeployment, object::Object, provider::ProviderSpec, time::minutes},
    kube::{
        admin::Admin,
        discovery, read,
        references::{Reader, References},
    },
    plan::{listed, skew},
};

/// The clean-up has at least this long, however short `--timeout` is.
const CLEAN_UP_WITHIN: Duration = minutes(10);

#[derive(clap::Args)]
pub struct Args {
    /// A manifest with one MachineDeployment, whose template is tested; - is standard input
    #[arg(short, long, value_name = "FILE")]
    filename: PathBuf,
    /// The image of the test pod. It needs sh
    #[arg(long, value_name = "IMAGE", default_value = "public.ecr.aws/docker/library/busybox:1.37")]
    pod_image: String,
    #[command(flatten)]
    cluster: ClusterFlags,
    /// How long each step may take
    #[arg(long, value_name = "DURATION", value_parser = duration, default_value = "15m")]
    timeout: Duration,
    /// Do not ask before launching
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    target: Target,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let mut manifest = Manifest::read(&args.filename)?;
    block_on(async {
        let (http, namespace) = args.target.connect().await?;
        manifest.default_to(&namespace);
        let (admin, source) = (Admin(http), only_deployment(&manifest)?);
        let deployment = decoded(source)?;
        let server = read::server_version(&admin.0).await?;
        let (spec, policy) = (&deployment.spec.template.spec, &deployment.spec.policy);
        deployment.spec.problems.clone().or_value(()).with_context(|| manifest.source.clone())?;
        let installation = Installation::find(&admin.0).await;
        let cluster = args.cluster.or_those_of(installation.deployment.as_ref())?;
        if let Some(cause) = skew::blocked_by(spec, policy.allow_newer_kubelet, &server, &cluster.joining) {
            bail!("{cause}");
        }
        let referenced =
            References::new(Reader::User).read(&admin.0, spec.references.iter().cloned().collect()).await?;
        let provider = spec.resolve(&referenced).with_context(|| manifest.source.clone())?;
        let is_served = read::accepts_new(&admin.0, MachineDeployment::KIND).await?;
        ensure!(is_served, "the cluster does not have drover's CRDs; run `drover install`");

        let instances = TestInstances {
            ec2: installation.connect_to_ec2(&admin.0, &provider.account).await?,
            cluster_uid: discovery::cluster_uid(&admin.0).await.context("cannot read namespace kube-system")?,
            cluster,
            snapshot: admin.snapshot().await?,
            deployment: &deployment,
            provider: &provider,
        };
        let pool = TestPool { admin: &admin, source, deployment: &deployment, pod_image: &args.pod_image };
        show_plan(&deployment, &provider);
        if !args.yes {
            confirm("Go ahead?")?;
        }

        let mut report = Report::start(&deployment, &provider, &server)?;
        let clean_up = async || {
            let timeout = args.timeout.max(CLEAN_UP_WITHIN);
            let (of_pool, of_instances) = tokio::join!(pool.remove(timeout), instances.terminate_all(timeout));
            of_pool.and(of_instances).context("run the command again to finish this")
        };
        report.step("remove what an earlier run left", clean_up()).await;
        instances.check(&mut report, args.timeout).await;
        pool.check(&instances.ec2, &instances.cluster.joining, &mut report, args.timeout).await;
        report.last_step("remove the test pool and instances", clean_up()).await;
        say("");
        print(report.lines())?;
        succeed_if(report.has_passed())
    })
}

fn only_deployment(manifest: &Manifest) -> anyhow::Result<&Value> {
    let found: Vec<_> = manifest.objects.iter().filter(|it| manifest::is_kind::<MachineDeployment>(it)).collect();
    match found[..] {
        [only] => Ok(only),
        [] => Err(anyhow!(manifest.lacks(MachineDeployment::KIND.name))),
        _ => {
            let names = listed(found.iter().map(|it| it["metadata"]["name"].to_string()));
            bail!("{} has several MachineDeployments ({names}); give a file with one", manifest.source)
        }
    }
}

fn show_plan(deployment: &MachineDeployment, provider: &ProviderSpec) {
    let (spec, namespace) = (&provider.instance, &deployment.meta.key.namespace);
    let kind = format!(
        "{} in {}",
        spec.instance_types.first().map_or("the instanceRequirements", String::as_str),
        spec.region
    );
    let spot = if spec.spot.is_some() { format!(" and {} spot", ec2::INSTANCES) } else { String::new() };
    let steps = [
        format!("launch {} on-demand{spot} instances of {kind} that do not join, and terminate them", ec2::INSTANCES),
        format!("create MachineDeployment {namespace}/{} with one tainted node, and run a pod there", objects::NAME),
        "replace that node with a second one, and remove the pool".to_owned(),
    ];
    say_list("Steps:", PLAIN, steps);
    say("AWS charges for each instance for the few minutes that it runs. Ctrl-C stops the test and cleans up.");
}
