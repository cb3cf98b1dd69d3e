//! The result file. Fields may be added to a format, but never removed or changed.

pub mod tables;
pub mod window;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::host::{Host, Reach};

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

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Environment {
    pub host: String,
    pub host_description: String,
    pub clock: Clock,
    /// The release of the kernel that did the work in the first run.
    pub kernel: String,
    pub nestvm: String,
}

impl Environment {
    pub fn of(reach: &Reach, first: &Run) -> Self {
        Self {
            host: reach.host.to_string(),
            host_description: reach.description.clone(),
            clock: match reach.host {
                Host::Kvm => Clock::Wall,
                Host::Emulator => Clock::Virtual,
            },
            kernel: first.kernel.clone(),
            nestvm: env!("CARGO_PKG_VERSION").into(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Clock {
    Wall,
    /// One nanosecond per emulated instruction, idle time included.
    Virtual,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub workload: String,
    pub depth: usize,
    pub variant: String,
    pub vmm: String,
    pub transport: String,
    pub fp: String,
    pub vcpus: u8,
    pub sve_vl: Option<u16>,
    pub kernel: String,
    pub ops: u64,
    pub ns_per_op: f64,
    /// One entry per hypervisor, L0 first.
    pub levels: Vec<LevelCost>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LevelCost {
    pub level: usize,
    pub kernel: String,
    /// False if the level ran with its kernel's own behaviour, whatever the variant.
    pub switchable: bool,
    #[serde(flatten)]
    pub counts: Counts,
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
    pub events: BTreeMap<String, f64>,
}

#[cfg(test)]
pub mod tests {
    use super::*;

    const SAMPLE: &str = include_str!("../../../tests/samples/result-format-1.json");

    pub fn sample() -> Results {
        serde_json::from_str(SAMPLE).unwrap()
    }

    #[test]
    fn format_1_is_read_whole() {
        let stored: serde_json::Value = serde_json::from_str(SAMPLE).unwrap();
        assert_eq!(serde_json::to_value(sample()).unwrap(), stored);
    }
}
