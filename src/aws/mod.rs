//! The only code that imports the AWS SDK.

pub mod admin;
pub mod api;
pub mod bootstrap;
mod convert;
mod dry_run;
mod ec2;
pub mod errors;
mod handover;
mod hop_limit;
pub mod iam;
mod images;
mod instances;
mod launch;
pub mod lookups;
mod notices;
mod pacer;
pub mod queue;
mod sdk;
mod sts;

pub use dry_run::DryRun;
pub use ec2::Ec2;
pub use sdk::{Sdk, SdkConnector};
