//! Places threads on CPUs.

use anyhow::{Context, Result};
use rustix::thread::{CpuSet, Pid, sched_getaffinity, sched_setaffinity};

/// The CPUs that this process was allowed at its start.
pub struct Cpus(Vec<usize>);

impl Cpus {
    pub fn allowed() -> Result<Self> {
        let set = sched_getaffinity(None).context("cannot list the CPUs")?;
        let cpus = (0..CpuSet::MAX_CPU).filter(|cpu| set.is_set(*cpu));
        Ok(Self(cpus.collect()))
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// Moves a thread, or else the caller, to the CPU at `index`, which wraps around.
    pub fn pin(&self, thread: Option<Pid>, index: usize) -> Result<()> {
        let cpu = self.0[index % self.count()];
        let mut set = CpuSet::new();
        set.set(cpu);
        sched_setaffinity(thread, &set).with_context(|| format!("cannot move to CPU {cpu}"))
    }
}
