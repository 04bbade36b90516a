//! The command line: one file for each command.

mod crds;
mod manifest;
mod node_flags;
mod render;
mod run;
#[allow(dead_code)]
mod target;

use clap::Parser;

/// Kubernetes worker nodes on AWS: turns MachineDeployments into EC2 instances.
#[derive(Parser)]
#[command(name = "drover", version, max_term_width = 120)]
pub enum Command {
    /// Run the controller
    Run(Box<run::Run>),
    /// Print the CustomResourceDefinitions
    Crds,
    /// Print the userdata for a manifest, with no cluster and no AWS
    Render(Box<render::Args>),
}

impl Command {
    pub fn execute(self) -> anyhow::Result<()> {
        match self {
            Self::Run(run) => run.execute(),
            Self::Crds => crds::execute(),
            Self::Render(args) => render::run(&args),
        }
    }
}
