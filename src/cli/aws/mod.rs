//! The only code that imports the AWS SDK.

pub mod admin;
pub mod bootstrap;
mod convert;
mod dry_run;
mod eks;
pub mod errors;
mod hop_limit;
pub mod iam;
mod launch;
mod pricing;
mod sdk;
mod sqs;
mod sts;

pub use drover_controller::aws::{Ec2, api, lookups};
pub use dry_run::DryRun;
pub use sdk::{Sdk, SdkConnector, connect};
pub use sqs::SqsQueue;
