//! The command line: one file for each command.

mod crds;
mod install;
mod manifest;
mod migrate;
mod node_flags;
mod render;
mod run;
#[allow(dead_code)]
mod target;
mod uninstall;
mod upstream_flags;

use clap::Parser;
pub use upstream_flags::with_two_dashes;

/// Kubernetes worker nodes on AWS: turns MachineDeployments into EC2 instances.
#[derive(Parser)]
#[command(name = "drover", version, max_term_width = 120)]
pub enum Command {
    /// Run the controller
    Run(Box<run::Run>),
    /// Install drover in a cluster, or upgrade it
    Install(Box<install::Install>),
    /// Remove drover from a cluster
    Uninstall(uninstall::Uninstall),
    /// Take a cluster over from kubermatic/machine-controller, or hand it back
    Migrate(migrate::Migrate),
    /// Print the CustomResourceDefinitions
    Crds,
    /// Print the userdata for a manifest, with no cluster and no AWS
    Render(Box<render::Args>),
}

impl Command {
    pub fn execute(self) -> anyhow::Result<()> {
        match self {
            Self::Run(run) => run.execute(),
            Self::Install(install) => install.execute(),
            Self::Uninstall(uninstall) => uninstall.execute(),
            Self::Migrate(migrate) => migrate.execute(),
            Self::Crds => crds::execute(),
            Self::Render(args) => render::run(&args),
        }
    }
}
