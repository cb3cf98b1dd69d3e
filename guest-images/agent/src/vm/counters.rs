//! What a guest has cost this level.

use std::fs;
use std::io::BufReader;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use anyhow::{Context, Result};
use nestvm_protocol::TrapCounters;
use nestvm_stats::{debugfs, smaps};

#[derive(Clone)]
pub struct Counters {
    /// Of the VMM.
    pub pid: u32,
    /// That of a `nestvm-vmm`, which needs no privilege.
    pub socket: Option<PathBuf>,
}

impl Counters {
    /// The VMM's resident memory, with that of its guest.
    pub fn resident_kib(&self) -> Result<u64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid))?;
        let mut resident = smaps::column(&status, "VmRSS:");
        resident.next().context("the VMM has ended")
    }

    pub fn read(&self) -> Result<TrapCounters> {
        let Some(path) = &self.socket else {
            return debugfs::counters(self.pid).context("cannot count another VMM's traps");
        };
        let socket = UnixStream::connect(path).context("cannot reach the VMM's counters")?;
        serde_json::from_reader(BufReader::new(socket)).context("cannot read the VMM's counters")
    }
}
