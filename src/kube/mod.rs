//! Kubernetes effects: caches, writes, drains, references, the Lease and Events.

pub mod admin;
pub mod api_health;
pub mod cache;
pub mod discovery;
pub mod drain;
pub mod events;
pub mod http;
pub mod lease;
mod live_read;
pub mod read;
pub mod references;
pub mod reviews;
mod watch;
mod writes;
