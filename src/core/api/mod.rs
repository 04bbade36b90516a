//! The three kinds, the provider spec, validation, and every label, annotation and tag name.

pub mod builtin;
pub mod cluster_network;
pub mod config_var;
pub mod crd;
pub mod deployment;
pub mod disruption;
mod earlier_status;
pub mod fields;
pub mod fixtures;
#[cfg(test)]
pub mod golden_tests;
pub mod host;
pub mod instance_choices;
pub mod instance_spec;
pub mod joining;
pub mod kubelet_config;
pub mod kubelet_settings;
pub mod labels;
pub mod limits;
pub mod machine;
pub mod machine_set;
pub mod names;
pub mod node;
pub mod node_spec;
mod normalise;
pub mod object;
pub mod policy;
pub mod pool_annotations;
pub mod problem;
#[cfg(test)]
pub mod property_tests;
pub mod provider;
pub mod provider_fields;
pub mod reason;
mod schema;
pub mod selector;
pub mod ssh;
pub mod status;
pub mod system;
#[cfg(test)]
mod tests;
pub mod time;
pub mod update;
pub mod upstream;
pub mod version;
pub mod volume;
pub mod window;
mod wire;
pub mod written;

pub use schema::Versions;
