//! The three kinds, the provider spec, validation, and every label, annotation and tag name.

pub mod config_var;
pub mod fields;
pub mod host;
pub mod problem;
pub mod version;
