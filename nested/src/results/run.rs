//! One measurement: what was measured, and its figures.

use nestvm_protocol::{Latency, TrapCounters};
use serde::{Deserialize, Serialize};

use super::counts::Counts;
use super::key::Key;
use super::statistics::{Rounds, range};
use super::window;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Run {
    #[serde(flatten)]
    pub key: Key,
    /// As a guest sees it, however many there are.
    pub ns_per_op: f64,
    /// With several guests, the slowest one's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slowest_ns_per_op: Option<f64>,
    /// Of each guest's VMM, with the guest's RAM, when the work ended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resident_kib: Option<f64>,
    /// Of single operations. Over several rounds, the percentiles are means.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub latency_ns: Option<Latency>,
    /// If it was repeated. `ns_per_op` and the counts are then means.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rounds: Option<Rounds>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bytes_per_op: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub vmm_configuration: Option<String>,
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

    /// Fills in each level's counts from its marks around so many operations.
    pub fn count(&mut self, marks: &[Vec<TrapCounters>], ops: u64) {
        for (level, counts) in self
            .levels
            .iter_mut()
            .zip(window::per_operation(marks, ops))
        {
            level.counts = counts;
        }
    }

    /// The time of an operation in the slowest guest, or in the only one.
    pub fn slowest_ns(&self) -> f64 {
        self.slowest_ns_per_op.unwrap_or(self.ns_per_op)
    }

    pub fn round_count(&self) -> usize {
        self.rounds.as_ref().map_or(1, Rounds::count)
    }

    /// The lowest and the highest round, if they differ.
    pub fn time_range(&self) -> Option<[f64; 2]> {
        range(&self.rounds.as_ref()?.ns_per_op)
    }

    /// As [`Self::time_range`].
    pub fn l0_traps_range(&self) -> Option<[f64; 2]> {
        range(&self.rounds.as_ref()?.l0_traps_per_op)
    }

    pub fn add_to(&self, rounds: &mut Rounds) {
        rounds.add(self.ns_per_op, self.l0().traps_per_op);
        rounds
            .p99_ns
            .extend(self.latency_ns.map(|latency| latency.p99));
    }

    /// Makes the mean of `earlier` measurements the mean of those and `next`.
    pub fn average_in(&mut self, next: &Self, earlier: u64) {
        let mix = |mean: &mut f64, next: f64| *mean += (next - *mean) / (earlier + 1) as f64;
        mix(&mut self.ns_per_op, next.ns_per_op);
        for pair in [
            (&mut self.slowest_ns_per_op, next.slowest_ns_per_op),
            (&mut self.resident_kib, next.resident_kib),
        ] {
            if let (Some(mean), Some(next)) = pair {
                mix(mean, next);
            }
        }
        if let (Some(mean), Some(next)) = (&mut self.latency_ns, next.latency_ns) {
            mix(&mut mean.p50, next.p50);
            mix(&mut mean.p99, next.p99);
            mean.max = mean.max.max(next.max);
        }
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
