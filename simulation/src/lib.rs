//! Runs drover's real decision code against a model of Kubernetes and EC2, on virtual time.
//! A seed fixes everything: the admin's edits, the faults, and the order of every step.

// `--all-targets` would otherwise build drover's unit tests a second time.
#![cfg(not(test))]

#[allow(dead_code, unused_imports)]
#[path = "../../src/api/mod.rs"]
mod api;
#[allow(dead_code, unused_imports)]
#[path = "../../src/plan/mod.rs"]
mod plan;
#[allow(dead_code, unused_imports)]
#[path = "../../src/userdata/mod.rs"]
mod userdata;

mod admin;
mod cluster;
mod dice;
mod ec2;
mod faults;
mod launcher;
mod nodes;
mod process;
mod promises;
mod reconcilers;
mod schedule;
mod world;

pub use schedule::{Outcome, run};
