//! What a client of the statistics receives.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Counts since the VM started, summed over its vCPUs. The maps omit zeros.
///
/// A client of `nested.stats_uds_path` receives this as one line of JSON.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TrapCounters {
    /// Whether the host counts every trap. If not, `traps` is KVM's `exits` statistic, which
    /// misses those handled inside the world switch, and `by_class` and `by_sysreg` are empty.
    pub complete: bool,
    /// All traps.
    pub traps: u64,
    /// Traps by the kernel's name for their exception class, plus `IRQ` and `SERROR`.
    pub by_class: BTreeMap<String, u64>,
    /// `SYS64` traps by register or instruction; `other` is what the kernel's table had no room for.
    pub by_sysreg: BTreeMap<String, u64>,
    /// KVM's other cumulative statistics of the vCPUs and the VM, such as `exits` and `fp_save`.
    pub events: BTreeMap<String, u64>,
}

impl TrapCounters {
    /// Adds the counts of another VM.
    pub fn add(&mut self, other: &Self) {
        self.complete &= other.complete;
        self.traps += other.traps;
        for (sums, counts) in [
            (&mut self.by_class, &other.by_class),
            (&mut self.by_sysreg, &other.by_sysreg),
            (&mut self.events, &other.events),
        ] {
            for (name, count) in counts {
                *sums.entry(name.clone()).or_default() += count;
            }
        }
    }
}
