//! Scenarios that drive the drover binary in the lab. They share one test binary, so they link once.
//!
//! A lab takes seconds to start, so a test often walks through several related steps.

mod accidents;
mod account;
mod any_account;
mod api;
mod autoscaler;
mod bench;
mod boot_diagnosis;
mod capacity;
mod commands;
mod common;
mod compatibility;
mod demo;
mod doctor;
mod drain;
mod examples;
mod faults;
mod gitops;
mod going_back;
mod healing;
mod health_gate;
mod iam_policy;
mod install;
mod isolation;
mod joining;
mod launch;
mod life_cycle;
mod look_ups;
mod migrate;
mod node_images;
mod node_settings;
mod operation;
mod ownership;
mod pace;
mod packaging;
mod placement;
mod real_nodes;
mod rollout;
mod rollout_drains;
mod safe_rollouts;
mod selectors;
mod selftest;
mod takeover;
mod zones;
