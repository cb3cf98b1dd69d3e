//! Measurements: the drivers of the workloads, their timing, and what a profile needs.

pub mod application;
pub mod boot;
pub mod client;
mod crew;
pub mod drivers;
pub mod guest_timer;
pub mod memory;
pub mod merge;
pub mod op_times;
mod pace;
pub mod probe;
pub mod profile;
pub mod programs;
pub mod sandbox;
pub mod snapshots;
pub mod window;
mod working_set;
