//! `drover aws bootstrap`. Standard output holds the manifest alone, so that it can go to a file.

mod manifest;
pub mod steps;

use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use ipnet::{IpNet, Ipv4Net};

use self::steps::Wanted;
use super::{Scope, run_step};
use crate::{
    api::{ssh, version::KubeVersion},
    aws::{
        admin::Admin,
        bootstrap::{Found, Names},
    },
    commands::{
        output::{CAUTION, GOOD, paint, print, remark, table},
        values::{instance_type, kubelet_version},
    },
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    scope: Scope,
    /// Create the resources in this VPC [default: the one with the cluster tag, else a new one]
    #[arg(long, value_name = "ID")]
    vpc_id: Option<String>,
    /// The addresses of a new VPC
    #[arg(long, default_value = "172.20.0.0/16", value_parser = vpc_range, conflicts_with = "vpc_id")]
    cidr: Ipv4Net,
    /// The zones that get a subnet, separated by commas [default: all that offer the instance type]
    #[arg(long, value_name = "ZONES", value_delimiter = ',')]
    zones: Vec<String>,
    /// Import this SSH public key, such as ~/.ssh/id_ed25519.pub
    #[arg(long, value_name = "FILE")]
    ssh_key: Option<PathBuf>,
    /// Open port 22 of all nodes to this address or range; may be repeated
    #[arg(long, value_name = "CIDR", value_parser = range)]
    allow_ssh_from: Vec<IpNet>,
    /// Open port 6443 of the control plane to this address or range; may be repeated
    #[arg(long, value_name = "CIDR", value_parser = range)]
    allow_api_from: Vec<IpNet>,
    /// Also make the SQS queue and EventBridge rules for spot warnings and scheduled maintenance
    #[arg(long)]
    interruption_queue: bool,
    /// The instance type in the printed manifest
    #[arg(long, value_name = "TYPE", default_value = "t3.medium", value_parser = instance_type)]
    instance_type: String,
    /// The kubelet in the printed manifest; use the control plane's version
    #[arg(long, value_name = "VERSION", default_value = "1.34.3", value_parser = kubelet_version)]
    kubelet: KubeVersion,
}

fn range(text: &str) -> Result<IpNet, String> {
    let range = text.parse().or_else(|_| text.parse::<std::net::IpAddr>().map(IpNet::from));
    let range: IpNet = range.map_err(|_| "give an address or a range, such as 203.0.113.0/24".to_owned())?;
    // EC2 would silently widen an address with host bits, such as 10.0.0.1/8, to its whole range.
    if range == range.trunc() {
        Ok(range)
    } else {
        Err(format!("give {} for the address, or {} for its range", range.addr(), range.trunc()))
    }
}

fn vpc_range(text: &str) -> Result<Ipv4Net, String> {
    match range(text)? {
        IpNet::V4(range) if (16..=24).contains(&range.prefix_len()) => Ok(range),
        _ => Err("give an IPv4 range from /16 to /24".to_owned()),
    }
}

fn read_key(file: &Path) -> anyhow::Result<String> {
    let text = std::fs::read_to_string(file).with_context(|| format!("cannot read --ssh-key {}", file.display()))?;
    if text.contains("PRIVATE KEY") {
        bail!("--ssh-key {0} is a private key; give the public one, which is usually {0}.pub", file.display());
    }
    let line = ssh::public_key(text.trim_start_matches('\u{feff}'))
        .map_err(|why| anyhow!("--ssh-key {} {why}", file.display()))?;
    ensure!(
        line.starts_with("ssh-ed25519 ") || line.starts_with("ssh-rsa "),
        "--ssh-key must be an Ed25519 or RSA key; EC2 takes no other"
    );
    Ok(line)
}

pub async fn run(args: &Args) -> anyhow::Result<()> {
    let public_key = args.ssh_key.as_deref().map(read_key).transpose()?;
    let (admin, names) = args.scope.connect().await?;
    let wanted = Wanted {
        cidr: args.cidr,
        zones: zones(&admin, args).await?,
        ssh_from: args.allow_ssh_from.clone(),
        api_from: args.allow_api_from.clone(),
        public_key,
        queue: args.interruption_queue,
    };
    let mut found = admin.find_network(&names, args.vpc_id.as_deref(), true).await?;
    admin.find_access(&names, &mut found).await?;
    if wanted.queue {
        admin.find_queue(&names, &mut found).await?;
    }
    let steps = steps::steps(&names, &wanted, &found).map_err(|why| anyhow!(why))?;
    if !steps.is_empty() {
        show("\nFound, and used as it is:", &names, &found);
        let described: Vec<_> = steps.iter().map(|step| step.describe(&names)).collect();
        if !args.scope.confirm_steps(&described)? {
            return Ok(());
        }
        for (index, step) in steps.iter().enumerate() {
            run_step(index, &described, admin.create(&names, step, &mut found)).await?;
        }
    }
    found.profile.get_or_insert_default();
    show(&format!("\n{}", paint(GOOD, "The account is ready:")), &names, &found);
    advise(&names, &found);
    let manifest = manifest::deployment(&names, &found, &args.instance_type, &args.kubelet);
    print([serde_saphyr::to_string(&manifest)?.trim_end()])
}

async fn zones(admin: &Admin, args: &Args) -> anyhow::Result<Vec<String>> {
    let (region, instance_type) = (&args.scope.region, &args.instance_type);
    let mut zones = admin.zones_offering(region, instance_type).await?;
    ensure!(!zones.is_empty(), "{region} does not offer {instance_type}; choose another --instance-type");
    if let Some(unknown) = args.zones.iter().find(|zone| !zones.contains(zone)) {
        bail!("no zone {unknown:?} offers {instance_type}; choose --zones from {}", zones.join(","));
    }
    zones.retain(|zone| args.zones.is_empty() || args.zones.contains(zone));
    Ok(zones)
}

fn show(title: &str, names: &Names, found: &Found) {
    let mut rows = Vec::from_iter(found.vpc.iter().map(|vpc| ("VPC".to_owned(), vpc.id.clone())));
    rows.extend(found.worker_subnets().iter().map(|subnet| (format!("subnet in {}", subnet.zone), subnet.id.clone())));
    rows.extend(found.gateway.iter().map(|gateway| ("internet gateway".to_owned(), gateway.id.clone())));
    rows.extend(
        found.groups.iter().map(|group| (format!("security group for {}", group.tier.name()), group.id.clone())),
    );
    rows.extend(found.profile.iter().map(|_| ("instance profile".to_owned(), names.role())));
    rows.extend(found.key.iter().map(|_| ("key pair".to_owned(), names.base())));
    rows.extend(found.queue.iter().map(|queue| ("interruption queue".to_owned(), queue.url.clone())));
    if !rows.is_empty() {
        remark(title);
        table(&rows.into_iter().map(|(what, id)| vec![format!("  {what}"), id]).collect::<Vec<_>>())
            .iter()
            .for_each(remark);
    }
}

fn advise(names: &Names, found: &Found) {
    if let Some(vpc) = found.vpc.as_ref().filter(|vpc| !vpc.is_ours && !vpc.has_dns_hostnames) {
        remark(format!(
            "{} {} has DNS hostnames off, so Node names will not resolve; turn them on",
            paint(CAUTION, "warning:"),
            vpc.id
        ));
    }
    let Names { cluster_id, region } = names;
    let [arn, url] = match &found.queue {
        Some(it) => [format!(" --interruption-queue {}", it.arn), format!(" -- --interruption-queue {}", it.url)],
        None => Default::default(),
    };
    remark(format!(
        "
Next:
  1. Put the control plane in its security group, with the tag {}.
  2. Give the controller its policy, and install it:
       drover aws policy --cluster-id {cluster_id} --region {region}{arn}
       drover install --cluster-id {cluster_id} --image IMAGE{url}
  3. Check the manifest with `drover doctor -f FILE`, and apply it.
",
        names.cluster_tag()
    ));
}
