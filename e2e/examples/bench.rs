//! What `hack/bench` runs.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::{ArgGroup, Parser};
use drover_e2e::bench::{self, Boots, Figure, Phase, Plan, Table};
use drover_e2e::{Lab, LabBuilder};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// The Machines and pools of the fleets that run when none is asked for.
const FLEETS: [(u32, u32); 6] = [(10, 1), (300, 100), (1000, 1), (1000, 200), (5000, 1), (5000, 200)];
const ROLLOUTS: [u32; 2] = [30, 1000];

/// Runs the chosen benchmarks, and prints their figures in one table with the worst ratio to a target first.
///
/// If none is chosen, it runs fleets of 10 to 5,000 Machines in 1 to 200 pools, and rollouts of 30 and 1,000 nodes.
#[derive(Parser)]
#[command(name = "hack/bench", bin_name = "hack/bench")]
#[command(group(ArgGroup::new("real_nodes").args(["boot", "warm", "in_place"]).conflicts_with_all(["machines", "gated", "spread"])))]
struct Options {
    /// Take fleets of these sizes through their launch, the commands, an upgrade, a restart and back to zero
    #[arg(long, value_delimiter = ',')]
    machines: Vec<u32>,
    /// How many pools to spread each fleet over, down to one Machine each
    #[arg(long, value_delimiter = ',', default_value = "1,200", requires = "machines")]
    pools: Vec<u32>,
    #[arg(long, default_value_t = 60)]
    idle_seconds: u64,
    /// Leave the fleets' rolling upgrade out
    #[arg(long)]
    no_upgrade: bool,
    /// Only time how long the fleets' nodes take to join with no controller running
    #[arg(long, requires = "machines")]
    joins_alone: bool,
    /// Roll pools of these sizes with and without the health gate, with ten pods for each node
    #[arg(long, value_delimiter = ',', value_name = "MACHINES")]
    gated: Vec<u32>,
    /// Run the fleets and the rollouts with this binary too, for the targets that compare with an earlier release
    #[arg(long, value_name = "FILE", conflicts_with = "real_nodes")]
    against: Option<PathBuf>,
    /// Launch this many spot nodes, first of one type and then spread over several
    #[arg(long, value_name = "MACHINES")]
    spread: Option<u32>,
    /// Patch the kubelets of this many real nodes, in place and then by replacing them
    #[arg(long, value_name = "NODES")]
    in_place: Option<u32>,
    /// With --in-place, give the pool a maxSurge of 1 instead of a maxUnavailable of 1
    #[arg(long, requires = "in_place")]
    surge: bool,
    /// With --in-place, the time from a launch until the node's setup begins
    #[arg(long, requires = "in_place", default_value_t = 19)]
    launch_seconds: u64,
    /// Time the boot of real nodes: from a stock image, from a prepared one, and with nothing left to set up
    #[arg(long)]
    boot: bool,
    /// Time real nodes from a scale-up until a pod with a large image is Ready, with and without a spare
    #[arg(long)]
    warm: bool,
    /// With --boot or --warm, how many times to boot in each way
    #[arg(long, requires = "real_nodes", default_value_t = 5)]
    runs: usize,
}

fn main() -> Result<()> {
    let options = Options::parse();
    // Each node has connections of its own.
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;

    let table = if options.boot || options.warm || options.in_place.is_some() {
        // A lab with real nodes needs a single thread.
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        Table { figures: runtime.block_on(on_real_nodes(&options))?, ..Table::default() }
    } else {
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        runtime.worker_threads(drover_e2e::half_the_cores()).enable_all().build()?.block_on(on_light_nodes(&options))?
    };
    print!("\n{table}");
    Ok(())
}

async fn on_real_nodes(options: &Options) -> Result<Vec<Figure>> {
    let lab = Lab::builder().real_nodes().scheduler().start().await?;
    let figures = if let Some(nodes) = options.in_place {
        let launch = Duration::from_secs(options.launch_seconds);
        bench::patch_figures(nodes, bench::patch_both_ways(&lab, nodes, options.surge.into(), launch).await?)
    } else if options.warm {
        bench::warm_starts(&lab, options.runs).await?
    } else {
        let all = bench::boots(&lab, options.runs).await?;
        all.iter().for_each(|boots| println!("{boots}"));
        Boots::figures(&all)
    };
    lab.finish().map(|()| figures)
}

async fn on_light_nodes(options: &Options) -> Result<Table> {
    let is_wide = options.machines.is_empty() && options.gated.is_empty() && options.spread.is_none();
    let chosen = options.pools.iter().flat_map(|&pools| options.machines.iter().map(move |&size| (size, pools)));
    let (fleets, rollouts) =
        if is_wide { (FLEETS.to_vec(), &ROLLOUTS[..]) } else { (chosen.collect(), &options.gated[..]) };
    let earlier = || options.against.clone().map(|binary| Lab::builder().binary(binary));
    let mut table = Table::default();
    for (machines, pools) in fleets {
        if options.joins_alone {
            let lab = Lab::start().await?;
            println!("{machines} nodes join in {:.1?} with no controller.", bench::joins_alone(&lab, machines).await?);
            lab.finish()?;
            continue;
        }
        let (idle, upgrade) = (Duration::from_secs(options.idle_seconds), !options.no_upgrade);
        let plan = Plan { machines, pools: pools.min(machines), idle, upgrade };
        table.figures.extend(fleet(Lab::builder(), plan).await?);
        if let Some(lab) = earlier() {
            table.earlier.extend(fleet(lab, plan).await?);
        }
    }
    for &machines in rollouts {
        let gated = rollout(Lab::builder(), machines, "10m").await?;
        table.figures.extend(bench::rollout_figures(&gated, Some(&rollout(Lab::builder(), machines, "0").await?)));
        if let Some(lab) = earlier() {
            table.earlier.extend(bench::rollout_figures(&rollout(lab, machines, "10m").await?, None));
        }
    }
    if let Some(machines) = options.spread {
        let (one_type, spread) = (spot(machines, false).await?, spot(machines, true).await?);
        table.figures.extend(bench::spread_figures(machines, one_type, spread));
    }
    Ok(table)
}

async fn fleet(lab: LabBuilder, plan: Plan) -> Result<Vec<Figure>> {
    let progress = |phase: &Phase| eprintln!("{plan}: {} took {:.0?}", phase.name, phase.load.wall);
    let lab = lab.start().await?;
    let run = bench::run(&lab, plan, progress).await?;
    println!("\n{run}");
    lab.finish().map(|()| run.figures())
}

async fn rollout(lab: LabBuilder, machines: u32, gate: &str) -> Result<bench::GatedRollout> {
    let lab = lab.scheduler().start().await?;
    let rollout = bench::gated_rollout(&lab, machines, gate).await?;
    println!("\n{rollout}");
    lab.finish().map(|()| rollout)
}

async fn spot(machines: u32, is_spread: bool) -> Result<Duration> {
    let lab = Lab::start().await?;
    let time = bench::launch_spot(&lab, machines, is_spread).await?;
    lab.finish().map(|()| time)
}
