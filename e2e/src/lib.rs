//! The lab: a real control plane, a mock AWS and worker nodes on this host, around the drover binary.
//! `docs/lab.md` explains how to write a test with it.

pub mod aws;
pub mod bench;
pub mod bounds;
pub mod cluster;
pub mod drover;
mod http;
mod lab;
pub mod nodes;
pub mod pool;
mod ports;
mod process;
mod sandbox;
pub mod shell;
pub mod tools;
pub mod upstream;
pub mod wait;

pub use lab::{Lab, LabBuilder};
