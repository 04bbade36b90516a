//! The only code that imports the AWS SDK.

pub mod account;
pub mod admin;
pub mod bootstrap;
mod client;
mod convert;
mod dry_run;
mod errors;
mod handover;
mod hop_limit;
pub mod iam;
mod instances;
mod launch;
pub mod lookups;
mod pacer;
pub mod queue;

pub use client::Ec2;
pub use dry_run::Rehearsal;
