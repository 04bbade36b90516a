//! drover gives a Kubernetes cluster its EC2 workers.

mod aws;
mod commands;
mod kube;

use std::process::ExitCode;

use drover_controller::{process, reconcilers};
use drover_core::{api, plan, userdata};

fn main() -> ExitCode {
    // Fails only if a provider is installed already.
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    match commands::main() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => commands::report_error(&error).into(),
    }
}
