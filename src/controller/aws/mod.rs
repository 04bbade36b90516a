//! AWS as the controller sees it: traits that the SDK and the simulation implement, with pacing and error classes.

pub mod api;
mod ec2;
mod eks;
pub mod errors;
mod handover;
mod images;
mod instance_types;
mod instances;
pub mod lookups;
mod notices;
mod pacer;
mod prices;
pub mod queue;
mod sts;

pub use ec2::{Ec2, count_call};
