//! drover's controller, with its Kubernetes client and the traits by which it reaches AWS. The crate is internal to drover,
//! and promises no stable API.

pub mod aws;
pub mod kube;
pub mod process;
pub mod reconcilers;
#[cfg(test)]
mod simulation;

use drover_core::{api, plan, userdata};
