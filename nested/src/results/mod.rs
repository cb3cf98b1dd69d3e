//! The result file. Fields may be added to a format, but never removed or changed.

pub mod csv;
pub mod gate;
pub mod html;
mod plot;
mod read;
pub mod tables;
mod view;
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
    #[serde(default)]
    pub host_description: String,
    pub clock: Clock,
    /// The release of the kernel that did the work in the first run.
    pub kernel: String,
    #[serde(default)]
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
    /// One entry per hypervisor, L0 first.
    pub levels: Vec<LevelCost>,
}

impl Run {
    pub fn l0(&self) -> &Counts {
        &self.levels[0].counts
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

    pub fn sample() -> Results {
        serde_json::from_str(SAMPLE).unwrap()
    }

    #[test]
    fn format_1_is_read_whole() {
        let stored: serde_json::Value = serde_json::from_str(SAMPLE).unwrap();
        assert_eq!(serde_json::to_value(sample()).unwrap(), stored);
    }
}
