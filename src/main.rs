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

use std::{io::ErrorKind, process::ExitCode};

fn main() -> ExitCode {
    // Fails only if a provider is installed already.
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    match commands::main() {
        Ok(()) => ExitCode::SUCCESS,
        // The reader, such as `head`, has seen enough.
        Err(error) if error.downcast_ref::<std::io::Error>().is_some_and(|it| it.kind() == ErrorKind::BrokenPipe) => {
            ExitCode::SUCCESS
        }
        Err(error) if error.is::<commands::Reported>() => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("error: {}", process::error_chain(error.as_ref()));
            ExitCode::FAILURE
        }
    }
}
