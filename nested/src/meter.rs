//! Takes measurements on one running stack.

use std::ffi::OsString;
use std::fmt;

use anyhow::Result;
use nestvm_protocol::{Blocks, Event, FpUse, Job, MARKS, Measurement, Request, Workload};

use crate::copies::Copies;
use crate::progress::{self, printable};
use crate::results::{LevelCost, Run, window};
use crate::stack::values::name;
use crate::stack::{Launch, Stack};
use crate::variant::Variant;
use crate::workload;

/// What to measure, on any stack.
#[derive(Clone, Debug)]
pub struct Case {
    pub workload: Workload,
    pub variant: Variant,
    pub fp: FpUse,
    pub blocks: Blocks,
    pub command: Vec<OsString>,
    pub ops: u64,
}

impl Case {
    fn job(&self, launch: &Launch) -> Job {
        Job {
            workload: self.workload,
            fp: self.fp,
            blocks: self.blocks,
            command: self.command.clone(),
            warm_up_ops: workload::warm_up_ops(self.workload, self.ops),
            ops: self.ops,
            switches: self.variant.switches(launch.plan.guests.len()),
        }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (workload, plural) = (name(&self.workload), if self.ops == 1 { "" } else { "s" });
        write!(
            out,
            "{workload}, {}, {} operation{plural}",
            self.variant, self.ops
        )
    }
}

pub struct Meter {
    stack: Stack,
    vmm_memory_kib: Vec<u64>,
}

impl Meter {
    /// Boots the stack, which takes the copies and goes straight on to `cases`.
    pub fn boot(launch: &Launch, copies: &Copies, cases: &[&Case]) -> Result<Self> {
        let jobs = Request::Measure(cases.iter().map(|case| case.job(launch)).collect());
        let stack = if let Some(preloaded) = copies.preloaded() {
            Stack::boot(launch, &[preloaded, &[jobs]].concat())?
        } else {
            let (mut stack, copies) = (Stack::boot(launch, &[])?, copies.clone());
            stack.feed(move |requests| {
                copies.stream(requests)?;
                Ok(requests.send(&jobs)?)
            });
            stack
        };
        let wanted = cases.iter().flat_map(|case| case.variant.all_switches());
        stack.warn_of_missing_switches(&wanted.cloned().collect());
        Ok(Self {
            stack,
            vmm_memory_kib: Vec::new(),
        })
    }

    /// Measures one more case. Every earlier one must have been collected.
    pub fn measure(&mut self, launch: &Launch, case: &Case) -> Result<Run> {
        let request = Request::Measure(vec![case.job(launch)]);
        self.stack.requests().send(&request)?;
        self.result_of(launch, case)
    }

    /// Each VMM's size after the latest case, if the stack watches that.
    pub fn vmm_memory_kib(&self) -> &[u64] {
        &self.vmm_memory_kib
    }

    /// Waits for the oldest case that is under way.
    pub fn result_of(&mut self, launch: &Launch, case: &Case) -> Result<Run> {
        let windows = case.job(launch).windows();
        let mut mean = self.next_window(launch, case, case.ops / windows)?;
        for earlier in 1..windows {
            mean.average_in(
                &self.next_window(launch, case, case.ops / windows)?,
                earlier,
            );
        }
        Ok(mean)
    }

    fn next_window(&mut self, launch: &Launch, case: &Case, ops: u64) -> Result<Run> {
        let depth = launch.plan.guests.len();
        match self.stack.next()? {
            Event::Measured(measurement)
                if measurement.marks.len() == depth
                    && measurement.marks.iter().all(|marks| marks.len() == MARKS) =>
            {
                let output = String::from_utf8_lossy(&measurement.output);
                for line in output.lines().filter(|_| !launch.progress.quiet) {
                    progress::say(format_args!("| {}", printable(line)));
                }
                self.vmm_memory_kib.clone_from(&measurement.vmm_memory_kib);
                Ok(self.run(launch, case, &measurement, ops))
            }
            _ => Err(self.stack.out_of_turn()),
        }
    }

    fn run(&self, launch: &Launch, case: &Case, measurement: &Measurement, ops: u64) -> Run {
        let (stack, depth) = (&self.stack, launch.plan.guests.len());
        let levels = window::per_operation(&measurement.marks, ops)
            .into_iter()
            .enumerate()
            .map(|(level, counts)| LevelCost {
                level,
                kernel: stack.kernels()[level].clone(),
                switchable: stack.is_switchable(level),
                counts,
            });
        let blocks = workload::is_block(case.workload).then_some(case.blocks);
        let installer = launch.plan.attachments.fixtures.installer.iter();
        let packages = (installer.filter(|_| case.workload == Workload::Install))
            .flat_map(|installer| &installer.packages)
            .filter_map(|path| Some(path.file_name()?.display().to_string()));
        let words = case.command.iter().map(|word| word.to_string_lossy());
        let remote = launch.reach.remote.as_ref();
        let deepest = &launch.levels[depth];
        Run {
            workload: name(&case.workload),
            depth,
            variant: case.variant.to_string(),
            vmm: deepest.vmm.name().into(),
            transport: name(&deepest.transport),
            fp: name(&case.fp),
            vcpus: deepest.vcpus,
            sve_vl: measurement.sve_bits,
            kernel: stack.kernels()[depth].clone(),
            ops: case.ops,
            ns_per_op: measurement.elapsed_ns as f64 / ops as f64,
            levels: levels.collect(),
            block_size: blocks.map(|blocks| blocks.bytes),
            queue_depth: blocks.map(|blocks| blocks.queue_depth),
            bytes_per_op: workload::bytes_per_op(case.workload, case.blocks),
            command: (case.workload == Workload::Command).then(|| shell_words::join(words)),
            packages: packages.collect(),
            vmm_binary: deepest.vmm.path().map(|path| path.display().to_string()),
            vmm_version: Some(printable(&measurement.vmm.version)),
            vmm_configuration: Some(measurement.vmm.configuration.clone()),
            machine: remote.map(|remote| remote.destination.clone()),
            patch: None,
            rounds: None,
            case: None,
        }
    }
}
