//! Runs the real controller against an API server and an EC2 in memory, on a paused clock.
//!
//! A seed decides the admin's edits, the faults and the timing of every request. The invariants are checked at every
//! write and every EC2 call. `CONTRIBUTING.md` describes how to run it.

mod admin;
mod api_server;
mod apps;
mod autoscaler;
mod clusters;
mod connection;
mod ec2;
mod faults;
mod invariants;
mod kubelets;
mod logs;
mod object;
mod process;
mod rng;
mod scenarios;
mod schedule;
mod tests;
mod updates;
mod upgrade;
mod world;
