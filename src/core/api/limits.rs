//! The largest input that drover accepts. The limits of single provider fields are in `provider_fields`.

pub const REPLICAS: i32 = 10_000;
/// A Machine's spec as JSON. Every Machine of a pool stores a copy.
pub const SPEC_BYTES: usize = 128 * 1024;
