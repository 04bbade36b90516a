//! `drover init`: a pool, filled in from flags and from what the cluster already has.

use std::collections::BTreeMap;

use anyhow::{Context, anyhow};
use serde_json::json;

use super::{
    controller_deployment::Installation,
    manifest::Manifest,
    output::{print, remark},
    target::{Cluster, block_on, object_name},
    validate,
    values::{cluster_id, instance_type, kubelet_version, region},
};
use crate::{
    api::{
        deployment::MachineDeployment,
        instance_spec::{self, InstanceSpec},
        limits,
        names::{SYSTEM_NAMESPACE, label, tag},
        node::Node,
        version::KubeVersion,
    },
    kube::{http::Http, read},
    plan::{counted, launch_config},
};

const ZONES_FOR_PRODUCTION: usize = 3;

#[derive(clap::Args)]
pub struct Args {
    /// The name of the MachineDeployment
    #[arg(value_parser = object_name)]
    name: String,
    /// The MachineDeployment's namespace
    #[arg(short, long, value_name = "NAME", default_value = SYSTEM_NAMESPACE, value_parser = object_name)]
    namespace: String,
    /// How many nodes the pool has
    #[arg(long, value_name = "COUNT", default_value = "3")]
    #[arg(value_parser = clap::value_parser!(i32).range(0..=i64::from(limits::REPLICAS)))]
    replicas: i32,
    /// The instance type
    #[arg(long, value_name = "TYPE", default_value = "m6i.large", value_parser = instance_type)]
    instance_type: String,
    #[command(flatten)]
    facts: Facts,
    /// Read no cluster, and take everything from the flags
    #[arg(long)]
    offline: bool,
    #[command(flatten)]
    cluster: Cluster,
}

/// What a pool must know about its cluster.
#[derive(Clone, Default, clap::Args)]
struct Facts {
    /// The kubelet's version [default: the API server's]
    #[arg(long, value_name = "VERSION", value_parser = kubelet_version)]
    kubelet: Option<KubeVersion>,
    /// The AWS region [default: another pool's, else the Nodes']
    #[arg(long, value_parser = region)]
    region: Option<String>,
    /// Subnets in three zones, separated by commas [default: another pool's, else all with the cluster tag]
    #[arg(long, value_name = "IDS", value_delimiter = ',', value_parser = |text: &str| id("subnet", text))]
    subnets: Vec<String>,
    /// The id in the subnets' tag kubernetes.io/cluster/<id> [default: the controller's, else another pool's]
    #[arg(long, value_name = "ID", value_parser = cluster_id)]
    cluster_id: Option<String>,
    /// Security groups, separated by commas [default: another pool's]
    #[arg(long, value_name = "IDS", value_delimiter = ',', value_parser = |text: &str| id("sg", text))]
    security_groups: Vec<String>,
    /// The name of the nodes' IAM instance profile [default: another pool's]
    #[arg(long, value_name = "NAME")]
    instance_profile: Option<String>,
}

fn id(prefix: &str, text: &str) -> Result<String, String> {
    instance_spec::resource_id(prefix, text).map_err(|why| format!("it {why}"))
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let mut facts = args.facts.clone();
    if !args.offline {
        let learned = block_on(async { facts.fill_in(&args.cluster.connect().await?).await });
        learned.map_err(|error| anyhow!("cannot read the cluster ({error:#}); pass --offline to do without it"))?;
    }
    let text = args.manifest(&facts)?;
    validate::refuse_errors(&[Manifest::parse("the new pool".to_owned(), text.as_bytes())?])?;
    if (1..ZONES_FOR_PRODUCTION).contains(&facts.subnets.len()) {
        let subnets = counted(facts.subnets.len(), "subnet");
        remark(format!(
            "The pool has only {subnets}. To survive a zone's outage, pass --subnets with one in each of three zones."
        ));
    }
    print([text])
}

impl Facts {
    /// Fills in what the flags have left open.
    async fn fill_in(&mut self, http: &Http) -> anyhow::Result<()> {
        let server = read::server_version(http).await?;
        self.kubelet.get_or_insert(KubeVersion { suffix: String::new(), ..server });
        self.cluster_id = self.cluster_id.take().or(Installation::find(http).await.flag("cluster-id"));

        let pools = read::or_none(read::store::<MachineDeployment>(http, "").await)?;
        let is_in_region =
            |spec: &InstanceSpec| self.region.as_ref().map_or(!spec.region.is_empty(), |it| *it == spec.region);
        let specs = pools.all().map(|pool| (&pool.meta.key, &pool.spec.template.spec.provider.instance));
        if let Some((key, spec)) =
            specs.filter(|(_, spec)| is_in_region(spec)).max_by_key(|(_, spec)| spec.subnets.len())
        {
            remark(format!("Settings that no flag gives are copied from MachineDeployment {key}."));
            self.copy_from(spec);
        }
        if self.region.is_none() {
            let nodes = read::store::<Node>(http, "").await?;
            self.region = nodes.all().find_map(|node| node.meta.labels.get(label::REGION).cloned());
        }
        Ok(())
    }

    fn copy_from(&mut self, spec: &InstanceSpec) {
        self.region = Some(spec.region.clone());
        self.instance_profile = self.instance_profile.take().or(spec.profile.clone());
        self.cluster_id = self.cluster_id.take().or(launch_config::cluster_ids(&spec.tags).next().map(str::to_owned));
        if self.security_groups.is_empty() {
            self.security_groups = spec.security_groups.clone();
        }
        if self.subnets.is_empty() && (spec.subnets.len() >= ZONES_FOR_PRODUCTION || self.cluster_id.is_none()) {
            self.subnets = spec.subnets.clone();
        }
    }

    fn missing_flags(&self) -> Vec<&'static str> {
        let flags = [
            ("--region", self.region.is_none()),
            ("--kubelet", self.kubelet.is_none()),
            ("--subnets (or --cluster-id)", self.subnets.is_empty() && self.cluster_id.is_none()),
            ("--instance-profile", self.instance_profile.is_none()),
        ];
        flags.into_iter().filter_map(|(flag, is_missing)| is_missing.then_some(flag)).collect()
    }
}

impl Args {
    fn manifest(&self, facts: &Facts) -> anyhow::Result<String> {
        let missing = facts.missing_flags();
        anyhow::ensure!(missing.is_empty(), "some of the pool's settings are unknown; pass {}", missing.join(", "));
        let values = [
            ("name", json!(self.name)),
            ("namespace", json!(self.namespace)),
            ("replicas", json!(self.replicas)),
            ("instance_type", json!(self.instance_type)),
            ("kubelet", json!(facts.kubelet.as_ref().map(ToString::to_string))),
            ("region", json!(facts.region)),
            ("cluster_tag", json!(facts.cluster_id.as_ref().map(|id| format!("{}{id}", tag::CLUSTER_PREFIX)))),
            ("instance_profile", json!(facts.instance_profile)),
        ];
        // Each value is written as YAML first, so that a name such as `no` or `1e3` stays text.
        let mut as_yaml = BTreeMap::new();
        for (name, value) in values {
            let yaml = serde_saphyr::to_string(&value)?.trim_end().to_owned();
            as_yaml.insert(name, if yaml.contains('\n') { value.to_string() } else { yaml });
        }
        for (name, ids) in [("subnets", &facts.subnets), ("security_groups", &facts.security_groups)] {
            as_yaml.extend((!ids.is_empty()).then(|| (name, format!("[{}]", ids.join(", ")))));
        }
        minijinja::Environment::new().render_str(include_str!("pool.yaml"), as_yaml).context("cannot write the pool")
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use clap::Parser;
    use serde_json::Value;

    use super::*;
    use crate::commands::validate::Report;

    #[derive(Parser)]
    struct Command {
        #[command(flatten)]
        args: Args,
    }

    fn manifest(words: &[&str]) -> Result<Manifest, String> {
        let args = Command::parse_from([&["init"], words].concat()).args;
        let text = args.manifest(&args.facts).map_err(|error| error.to_string())?;
        Ok(Manifest::parse("f".to_owned(), text.as_bytes()).unwrap())
    }

    fn cloud(manifest: &Manifest) -> &Value {
        &manifest.objects[0]["spec"]["template"]["spec"]["providerSpec"]["value"]["cloudProviderSpec"]
    }

    const NEEDED: [&str; 2] = ["--region=eu-central-1", "--kubelet=1.34.3"];

    #[test]
    fn the_pool_draws_no_finding() {
        for network in [["--cluster-id=demo", "-n=no"], ["--subnets=subnet-0a,subnet-0b", "--security-groups=sg-0a"]] {
            let pool = manifest(&[&["1e3", "--instance-profile=workers"], &NEEDED[..], &network].concat()).unwrap();
            assert_eq!(pool.objects[0]["metadata"]["name"], "1e3");
            assert_eq!(cloud(&pool).get("subnetSelector").is_some(), network[0].contains("demo"));
            assert_eq!(Report::of(&[pool], None).lines(), [""; 0]);
        }
    }

    #[test]
    fn the_pool_has_only_real_choices() {
        let pool =
            manifest(&[&["web", "--instance-profile=workers", "--cluster-id=demo"], &NEEDED[..]].concat()).unwrap();
        let keys = |map: &Value| map.as_object().unwrap().keys().cloned().collect::<BTreeSet<_>>();
        let expected = |names: &str| names.split(' ').map(str::to_owned).collect::<BTreeSet<_>>();
        assert_eq!(keys(cloud(&pool)), expected("region instanceType subnetSelector instanceProfile"));
        assert_eq!(keys(&pool.objects[0]["metadata"]["annotations"]), expected("drover/protect"));
    }

    #[test]
    fn a_flag_cannot_add_a_field() {
        for profile in ["a\n            ami: ami-1", "a: b # c", &"long ".repeat(50)] {
            let flag = format!("--instance-profile={profile}");
            let pool = manifest(&[&["web", "--cluster-id=demo", &flag], &NEEDED[..]].concat()).unwrap();
            assert_eq!((cloud(&pool)["instanceProfile"].as_str(), cloud(&pool).get("ami")), (Some(profile), None));
        }
    }

    #[test]
    fn every_missing_flag_is_named_at_once() {
        let error = manifest(&["web", "--kubelet=1.34.3"]).err().unwrap();
        assert!(error.ends_with("pass --region, --subnets (or --cluster-id), --instance-profile"), "{error}");
    }
}
