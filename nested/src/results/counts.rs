//! One hypervisor's part in a measurement.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The traps that one hypervisor took, per operation.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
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
    pub fn breakdowns(&self) -> [(&'static str, &BTreeMap<String, f64>); 2] {
        [("classes", &self.by_class), ("registers", &self.by_sysreg)]
    }
}
