//! The only code that imports the AWS SDK.

pub mod account;
pub mod admin;
mod client;
mod convert;
mod errors;
mod handover;
mod hop_limit;
mod instances;
mod launch;
pub mod lookups;
mod pacer;
pub mod queue;
mod rehearsal;

pub use client::Ec2;
