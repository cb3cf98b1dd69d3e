//! KVM's statistics of this process's VM.

use anyhow::Result;
use nestvm_stats::debugfs;

/// By how much each statistic grows during `work`.
pub fn growth<const N: usize>(
    names: [&str; N],
    work: impl FnOnce() -> Result<()>,
) -> Result<[u64; N]> {
    let events = || debugfs::counters(std::process::id()).map(|it| it.events);
    let before = events()?;
    work()?;
    let after = events()?;
    Ok(names.map(|name| after.get(name).unwrap_or(&0) - before.get(name).unwrap_or(&0)))
}
