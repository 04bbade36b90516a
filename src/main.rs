//! drover gives a Kubernetes cluster its EC2 workers. Imports point down this list only.

#[cfg(test)]
mod simulation;

mod commands;

mod controller;

mod kube;

mod aws;

mod process;

mod plan;

mod userdata;

mod api;

#[cfg(test)]
mod layers;

use std::process::ExitCode;

fn main() -> ExitCode {
    // Fails only if a provider is installed already.
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    match commands::main() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => commands::report_error(&error).into(),
    }
}
