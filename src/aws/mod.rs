//! The only code that imports the AWS SDK.

pub mod account;
mod client;
mod convert;
mod errors;
mod instances;
mod launch;
pub mod lookups;
mod pacer;
pub mod queue;

pub use client::Ec2;
