//! The controller's Kubernetes client, with what only the commands need.

pub mod admin;

pub use drover_controller::kube::*;
