//! Takes measurements on one running stack.

use std::fmt;

use anyhow::Result;
use nestvm_protocol::{Event, FpUse, Job, MARKS, Request, Workload};

use crate::host::Host;
use crate::results::{LevelCost, Run, window};
use crate::stack::values::{Vmm, name};
use crate::stack::{Launch, Stack};
use crate::variant::Variant;

/// One cell of the matrix, at any depth.
pub struct Case {
    pub workload: Workload,
    pub variant: Variant,
    pub fp: FpUse,
    pub ops: u64,
}

impl Case {
    fn job(&self, depth: usize) -> Job {
        Job {
            workload: self.workload,
            fp: self.fp,
            warm_up_ops: (self.ops / 10).clamp(10, 1000),
            ops: self.ops,
            switches: self.variant.switches(depth),
        }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(
            out,
            "{}, {}, {} operations",
            name(&self.workload),
            self.variant,
            self.ops
        )
    }
}

pub struct Meter(Stack);

impl Meter {
    /// Enough operations to span dozens of timer ticks.
    pub fn default_ops(launch: &Launch) -> u64 {
        let at_depth_1 = match launch.reach.host {
            Host::Emulator => 5_000,
            Host::Kvm => 100_000,
        };
        let deeper = launch.plan.guests.iter().skip(1);
        deeper.fold(at_depth_1, |ops, _| ops / 5).max(10)
    }

    /// Boots the stack, which goes straight on to `cases`.
    pub fn boot(launch: &Launch, cases: &[Case]) -> Result<Self> {
        let jobs = cases.iter().map(|case| case.job(launch.plan.guests.len()));
        let stack = Stack::boot(launch, &[Request::Measure(jobs.collect())])?;
        let wanted = cases.iter().flat_map(|case| case.variant.all_switches());
        stack.warn_of_missing_switches(&wanted.cloned().collect());
        Ok(Self(stack))
    }

    /// Measures one more case. Every earlier one must have been collected.
    pub fn measure(&mut self, launch: &Launch, case: &Case) -> Result<Run> {
        let job = case.job(launch.plan.guests.len());
        self.0.requests().send(&Request::Measure(vec![job]))?;
        self.result_of(launch, case)
    }

    /// Waits for the oldest case that is under way.
    pub fn result_of(&mut self, launch: &Launch, case: &Case) -> Result<Run> {
        let stack = &mut self.0;
        let depth = launch.plan.guests.len();
        let measurement = match stack.next()? {
            Event::Measured(measurement)
                if measurement.marks.len() == depth
                    && measurement.marks.iter().all(|marks| marks.len() == MARKS) =>
            {
                measurement
            }
            _ => return Err(stack.out_of_turn()),
        };
        let levels = window::per_operation(&measurement.marks, case.ops)
            .into_iter()
            .enumerate()
            .map(|(level, counts)| LevelCost {
                level,
                kernel: stack.kernels()[level].clone(),
                switchable: stack.is_switchable(level),
                counts,
            });
        let deepest = &launch.levels[depth];
        Ok(Run {
            workload: name(&case.workload),
            depth,
            variant: case.variant.to_string(),
            vmm: name(&Vmm::Nestvm),
            transport: name(&deepest.transport),
            fp: name(&case.fp),
            vcpus: deepest.vcpus,
            sve_vl: measurement.sve_bits,
            kernel: stack.kernels()[depth].clone(),
            ops: case.ops,
            ns_per_op: measurement.elapsed_ns as f64 / case.ops as f64,
            levels: levels.collect(),
        })
    }
}
