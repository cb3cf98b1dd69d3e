//! The traps that this level has taken for a guest.

use std::fs::{self, File};
use std::io::BufReader;
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::{Context, Result};
use nestvm_protocol::TrapCounters;
use nestvm_vmm::stats::Statistics;

use crate::debugfs;

/// From `nestvm-vmm`, which needs no privilege.
pub fn from_vmm(socket: &Path) -> Result<TrapCounters> {
    let socket = UnixStream::connect(socket).context("cannot reach the VMM's counters")?;
    serde_json::from_reader(BufReader::new(socket)).context("cannot read the VMM's counters")
}

/// For any other VMM. A kernel without the series shows only its count of exits.
pub fn from_debugfs(pid: u32) -> Result<TrapCounters> {
    let read = || {
        let directory = debugfs::vm_directory(pid)?;
        let open = |vcpu| File::open(directory.join(format!("vcpu{vcpu}_stats"))).ok();
        let vcpus: Vec<_> = (0..).map_while(open).collect();
        if !vcpus.is_empty() {
            return anyhow::Ok(Statistics::new(vcpus)?.read()?);
        }
        Ok(TrapCounters {
            traps: fs::read_to_string(directory.join("exits"))?
                .trim()
                .parse()?,
            ..Default::default()
        })
    };
    read().context("cannot count another VMM's traps")
}
