//! What a hypervisor does to its guests' memory for the workloads.

use std::fs;

use anyhow::{Context, Result};

use crate::init::owns_level;
use crate::vm::Api;

/// The least that Firecracker's API lets a balloon take.
pub const RECLAIMED_MIB: u32 = 1;
const CHURNED_MIB: u32 = 4;

/// Takes pages from a guest, and moves those that are left.
pub fn churn(api: &mut Api) -> Result<()> {
    api.cycle_balloon(CHURNED_MIB)?;
    if owns_level() {
        fs::write("/proc/sys/vm/compact_memory", "1")
            .context("cannot compact its memory; its kernel needs CONFIG_COMPACTION=y")?;
    }
    Ok(())
}
