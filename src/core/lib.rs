//! drover's types and decisions. Nothing here has a client, a clock or a source of randomness, which `clippy.toml` beside
//! this file checks. The crate is internal to drover, and promises no stable API.

pub mod api;
pub mod plan;
pub mod userdata;
