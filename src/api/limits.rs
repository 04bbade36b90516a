//! The largest input that drover accepts.

pub const REPLICAS: i32 = 10_000;
/// EC2 allows 50 tags, and drover adds up to five.
pub const TAGS: usize = 45;
pub const SSH_KEYS: usize = 32;
pub const SUBNETS: usize = 32;
pub const SECURITY_GROUPS: usize = 16;
pub const INSTANCE_TYPES: usize = 32;
pub const VOLUMES: usize = 26;
/// A Machine's spec as JSON. Every Machine of a pool stores a copy.
pub const SPEC_BYTES: usize = 128 * 1024;
