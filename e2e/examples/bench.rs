//! What `hack/bench` runs.

use std::time::Duration;

use anyhow::Result;
use clap::Parser;
use drover_e2e::Lab;
use drover_e2e::bench::{self, Phase, Plan};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Takes a fleet from zero to available, through a rolling upgrade, an idle minute and a restart, and back to zero.
#[derive(Parser)]
#[command(name = "hack/bench", bin_name = "hack/bench")]
struct Options {
    /// The sizes of the fleets
    #[arg(long, value_delimiter = ',', default_value = "100,500,1000,5000")]
    machines: Vec<u32>,
    /// How many pools to spread each fleet over, down to one Machine each
    #[arg(long, value_delimiter = ',', default_value = "1,200")]
    pools: Vec<u32>,
    #[arg(long, default_value_t = 60)]
    idle_seconds: u64,
    /// Leave the rolling upgrade out
    #[arg(long)]
    no_upgrade: bool,
    /// Only time how long the nodes take to join with no controller running
    #[arg(long, conflicts_with_all = ["pools", "idle_seconds", "no_upgrade"])]
    joins_alone: bool,
    /// Roll fleets of these sizes behind the health gate instead, with ten pods for each node
    #[arg(long, value_delimiter = ',', value_name = "MACHINES", exclusive = true)]
    gated: Vec<u32>,
    /// Launch this many spot nodes instead, first of one type and then spread over several
    #[arg(long, value_name = "MACHINES", exclusive = true)]
    spread: Option<u32>,
    /// Patch the kubelets of this many real nodes instead, in place and then by replacing them
    #[arg(long, value_name = "NODES", conflicts_with_all = ["machines", "pools", "idle_seconds", "no_upgrade", "joins_alone", "boot"])]
    in_place: Option<u32>,
    /// With --in-place, give the pool a maxSurge of 1 instead of a maxUnavailable of 1
    #[arg(long, requires = "in_place")]
    surge: bool,
    /// With --in-place, the time from a launch until the node's setup begins
    #[arg(long, requires = "in_place", default_value_t = 19)]
    launch_seconds: u64,
    /// Time the boot of real nodes instead: from a stock image, from a prepared one, and with nothing left to set up
    #[arg(long, conflicts_with_all = ["machines", "pools", "idle_seconds", "no_upgrade", "joins_alone"])]
    boot: bool,
    /// With --boot, only the stock image, for a DROVER_BIN that cannot prepare one
    #[arg(long, requires = "boot")]
    stock_only: bool,
    /// With --boot, how many times to boot from each image
    #[arg(long, requires = "boot", default_value_t = 5)]
    runs: usize,
}

fn main() -> Result<()> {
    let options = Options::parse();
    // A lab with real nodes needs a single thread.
    let single_thread = || tokio::runtime::Builder::new_current_thread().enable_all().build();
    if let Some(nodes) = options.in_place {
        return single_thread()?.block_on(time_patches(nodes, &options));
    }
    if options.boot {
        return single_thread()?.block_on(time_boots(options));
    }
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    runtime.worker_threads(drover_e2e::half_the_cores()).enable_all().build()?.block_on(run(options))
}

async fn time_patches(nodes: u32, options: &Options) -> Result<()> {
    let lab = Lab::builder().real_nodes().scheduler().start().await?;
    let launch = Duration::from_secs(options.launch_seconds);
    let [in_place, replaced] = bench::patch_both_ways(&lab, nodes, options.surge.into(), launch).await?;
    let ratio = in_place.div_duration_f64(replaced);
    println!("{nodes} nodes take {in_place:.1?} in place and {replaced:.1?} by replacement: {ratio:.2} of the time.");
    lab.finish()
}

async fn time_boots(options: Options) -> Result<()> {
    let lab = Lab::builder().real_nodes().start().await?;
    let all = bench::boots(&lab, options.runs, options.stock_only).await?;
    all.iter().for_each(|boots| println!("{boots}"));
    if let [_, prepared, floor] = &all[..] {
        println!("A prepared image takes {:.2} times the floor.", prepared.median_seconds() / floor.median_seconds());
    }
    lab.finish()
}

async fn time_gated_rollouts(sizes: &[u32]) -> Result<()> {
    let mut rollouts = vec![];
    for &machines in sizes {
        let lab = Lab::builder().scheduler().start().await?;
        let rollout = bench::gated_rollout(&lab, machines).await?;
        println!("\n{rollout}");
        rollouts.push(rollout);
        lab.finish()?;
    }
    if let [first, .., last] = &rollouts[..] {
        println!("{}", last.growth_from(first));
    }
    Ok(())
}

async fn run(options: Options) -> Result<()> {
    // Each node has connections of its own.
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;

    if !options.gated.is_empty() {
        return time_gated_rollouts(&options.gated).await;
    }
    if let Some(machines) = options.spread {
        for (is_spread, kind) in [(false, "of one type"), (true, "spread over types")] {
            let lab = Lab::start().await?;
            let time = bench::launch_spot(&lab, machines, is_spread).await?;
            println!("{machines} nodes {kind} are launched in {time:.1?}, in {} calls.", lab.aws.count("RunInstances"));
            lab.finish()?;
        }
        return Ok(());
    }
    if options.joins_alone {
        for &machines in &options.machines {
            let lab = Lab::start().await?;
            println!("{machines} nodes join in {:.1?} with no controller.", bench::joins_alone(&lab, machines).await?);
            lab.finish()?;
        }
        return Ok(());
    }
    let mut runs = vec![];
    for &pools in &options.pools {
        for &machines in &options.machines {
            let (idle, upgrade) = (Duration::from_secs(options.idle_seconds), !options.no_upgrade);
            let plan = Plan { machines, pools: pools.min(machines), idle, upgrade };
            let progress = |phase: &Phase| {
                eprintln!(
                    "{machines} in {}: {} took {:.0?}, peak {:.0} MiB",
                    plan.pools, phase.name, phase.load.wall, phase.peak_mib
                );
            };
            let lab = Lab::start().await?;
            let run = bench::run(&lab, plan, progress).await?;
            println!("\n{run}");
            runs.push(run);
            lab.finish()?;
        }
    }
    bench::growth(&runs).inspect(|growth| println!("{growth}"));
    Ok(())
}
