//! The result file. Fields may be added to a format, but never removed or changed.

pub mod csv;
pub mod gate;
pub mod html;
pub mod plot;
mod read;
pub mod statistics;
pub mod tables;
mod view;
pub mod window;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::host::Reach;
use statistics::{Difference, Rounds};

const FORMAT: u32 = 1;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Results {
    pub format: u32,
    pub environment: Environment,
    pub runs: Vec<Run>,
}

impl Results {
    pub fn new(environment: Environment, runs: Vec<Run>) -> Self {
        Self {
            format: FORMAT,
            environment,
            runs,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Environment {
    pub host: String,
    #[serde(default)]
    pub host_description: String,
    pub clock: Clock,
    /// The release of the kernel that did the work in the first run.
    pub kernel: String,
    #[serde(default)]
    pub nestvm: String,
}

impl Environment {
    /// The hosts must be of one kind. The kernel is left open.
    pub fn of(hosts: &[Reach], clock: Clock) -> Self {
        let descriptions: Vec<_> = hosts.iter().map(|host| &*host.description).collect();
        Self {
            host: hosts[0].host.to_string(),
            host_description: descriptions.join(", "),
            clock,
            kernel: String::new(),
            nestvm: env!("CARGO_PKG_VERSION").into(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Clock {
    Wall,
    /// One nanosecond per emulated instruction, idle time included.
    Virtual,
}

impl Clock {
    fn unit(self) -> &'static str {
        match self {
            Self::Wall => "µs",
            Self::Virtual => "virtual µs",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub workload: String,
    pub depth: usize,
    pub variant: String,
    pub vmm: String,
    pub transport: String,
    pub fp: String,
    #[serde(default)]
    pub vcpus: u8,
    pub sve_vl: Option<u16>,
    #[serde(default)]
    pub kernel: String,
    pub ops: u64,
    pub ns_per_op: f64,
    /// If it was repeated. `ns_per_op` and the counts are then means.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rounds: Option<Rounds>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub block_size: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub queue_depth: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bytes_per_op: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub command: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub packages: Vec<String>,
    /// The file names of the user's patches, if the kernel has them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub patch: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub vmm_binary: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub vmm_version: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub vmm_configuration: Option<String>,
    /// The ssh destination that ran it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub machine: Option<String>,
    /// What `--resume` knows it by.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub case: Option<String>,
    /// One entry per hypervisor, L0 first.
    pub levels: Vec<LevelCost>,
}

impl Run {
    pub fn l0(&self) -> &Counts {
        &self.levels[0].counts
    }

    /// Makes the mean of `earlier` measurements the mean of those and `next`.
    pub fn average_in(&mut self, next: &Self, earlier: u64) {
        let mix = |mean: &mut f64, next: f64| *mean += (next - *mean) / (earlier + 1) as f64;
        mix(&mut self.ns_per_op, next.ns_per_op);
        for (mean, next) in self.levels.iter_mut().zip(&next.levels) {
            let (mean, next) = (&mut mean.counts, &next.counts);
            mix(&mut mean.traps_per_op, next.traps_per_op);
            for (means, rates) in [
                (&mut mean.by_class, &next.by_class),
                (&mut mean.by_sysreg, &next.by_sysreg),
                (&mut mean.events, &next.events),
            ] {
                for name in rates.keys() {
                    means.entry(name.clone()).or_default();
                }
                for (name, mean) in means {
                    mix(mean, rates.get(name).copied().unwrap_or(0.0));
                }
            }
        }
    }

    /// How `after` differs from this run in time and in L0's traps, if both were repeated.
    fn differences_to(&self, after: &Self) -> Option<[Difference; 2]> {
        let (before, after) = (self.rounds.as_ref()?, after.rounds.as_ref()?);
        Some([
            Difference::between(&before.ns_per_op, &after.ns_per_op)?,
            Difference::between(&before.l0_traps_per_op, &after.l0_traps_per_op)?,
        ])
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LevelCost {
    pub level: usize,
    #[serde(default)]
    pub kernel: String,
    /// False if the level ran with its kernel's own behaviour, whatever the variant.
    #[serde(default = "yes")]
    pub switchable: bool,
    #[serde(flatten)]
    pub counts: Counts,
}

fn yes() -> bool {
    true
}

/// The traps that one hypervisor took, per operation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Counts {
    /// False if traps handled inside the world switch are missing, and the breakdown with them.
    pub complete: bool,
    pub traps_per_op: f64,
    pub by_class: BTreeMap<String, f64>,
    pub by_sysreg: BTreeMap<String, f64>,
    /// KVM's other statistics, such as `nested_eret` and `fp_save`.
    #[serde(default)]
    pub events: BTreeMap<String, f64>,
}

impl Counts {
    fn breakdowns(&self) -> [(&'static str, &BTreeMap<String, f64>); 2] {
        [("classes", &self.by_class), ("registers", &self.by_sysreg)]
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    const SAMPLE: &str = include_str!("../../../tests/samples/result-format-1.json");
    const WITH_ROUNDS: &str = include_str!("../../../tests/samples/result-format-1-rounds.json");

    pub fn sample() -> Results {
        serde_json::from_str(SAMPLE).unwrap()
    }

    #[test]
    fn format_1_is_read_whole() {
        for text in [SAMPLE, WITH_ROUNDS] {
            let stored: serde_json::Value = serde_json::from_str(text).unwrap();
            let read: Results = serde_json::from_str(text).unwrap();
            assert_eq!(serde_json::to_value(read).unwrap(), stored);
        }
    }
}
