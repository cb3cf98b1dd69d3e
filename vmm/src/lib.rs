//! An arm64 virtual machine monitor whose guests can be hypervisors.
//!
//! One process runs one VM, described by a Firecracker configuration ([`config`]). Only the `kvm`
//! module needs arm64; the rest builds and is tested on any Linux machine.

pub mod config;
pub mod host;
#[cfg(target_arch = "aarch64")]
mod kvm;
pub mod stats;
