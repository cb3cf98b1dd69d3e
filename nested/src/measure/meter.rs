//! Takes measurements on one running stack.

use std::fs;

use anyhow::{Error, Result};
use nestvm_protocol::{
    Event, Io, Latency, LocalRequest, MARKS, MAX_OPS, Measurement, NodeId, Request,
};

use crate::plan::Case;
use crate::plan::workloads::Need;
use crate::results::{Key, LevelCost, Run, Setup};
use crate::stack::copies::Copies;
use crate::stack::{Conversation, Launch, Loss, Stack, Stopping};
use crate::term::progress::{self, printable};
use crate::term::stop;

pub struct Meter {
    stack: Stack,
    vmm_memory_kib: Vec<u64>,
    lockdep: Vec<bool>,
}

impl Meter {
    /// Boots the stack, which takes the copies and goes straight on to `cases`.
    pub fn boot(launch: &Launch, copies: &Copies, cases: &[&Case]) -> Result<Self> {
        let jobs = Request::Measure(cases.iter().map(|case| case.job(launch.depth())).collect());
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
            lockdep: Vec::new(),
        })
    }

    /// Measures one more case. Every earlier one must have been collected.
    pub fn measure(&mut self, launch: &Launch, case: &Case) -> Result<Run> {
        let request = Request::Measure(vec![case.job(launch.depth())]);
        self.stack.requests().send(&request)?;
        self.result_of(launch, case)
    }

    /// Each VMM's size after the latest case, if the stack watches that.
    pub fn vmm_memory_kib(&self) -> &[u64] {
        &self.vmm_memory_kib
    }

    /// Whether lockdep was on at each level after the latest case, if the stack watches that.
    pub fn lockdep(&self) -> &[bool] {
        &self.lockdep
    }

    /// Waits for the oldest case that is under way.
    pub fn result_of(&mut self, launch: &Launch, case: &Case) -> Result<Run> {
        self.result_with(launch, case, |_| Ok(()))
    }

    /// As [`Self::result_of`]. `observe` sees each window's trap log and symbols, and then its end.
    pub fn result_with(
        &mut self,
        launch: &Launch,
        case: &Case,
        mut observe: impl FnMut(&Event) -> Result<()>,
    ) -> Result<Run> {
        let mut next = || self.next_window(launch, case, &mut observe);
        let (mut mean, mut is_continued) = next()?;
        if !case.workload.needs(Need::GuestToTime) {
            return Ok(mean);
        }
        let mut times = vec![mean.slowest_ns()];
        while is_continued && mean.key.ops < case.length.most_ops() {
            let window;
            (window, is_continued) = next()?;
            times.push(window.slowest_ns());
            mean.average_in(&window, mean.key.ops);
            mean.key.ops += 1;
        }
        if is_continued {
            return Err(self.stack.out_of_turn());
        }
        mean.latency_ns = Latency::of(times);
        Ok(mean)
    }

    /// With whether another is to follow.
    fn next_window(
        &mut self,
        launch: &Launch,
        case: &Case,
        observe: &mut impl FnMut(&Event) -> Result<()>,
    ) -> Result<(Run, bool)> {
        let is_profiled = launch.startup.root.reports.trap_log;
        loop {
            let event = (self.stack.next()).map_err(|error| self.end_command(launch, error))?;
            match &event {
                _ if is_profiled && event.is_for_profile() => observe(&event)?,
                Event::Measured(measurement) if is_sound(measurement, launch.depth()) => {
                    let output = String::from_utf8_lossy(&measurement.output);
                    for line in output.lines().filter(|_| !launch.progress.quiet) {
                        progress::say(format_args!("| {}", printable(line)));
                    }
                    self.vmm_memory_kib.clone_from(&measurement.vmm_memory_kib);
                    self.lockdep.clone_from(&measurement.lockdep);
                    observe(&event)?;
                    let run = self.run(launch, case, measurement);
                    return Ok((run, measurement.is_continued));
                }
                _ => return Err(self.stack.out_of_turn()),
            }
        }
    }

    /// If `error` is a signal or a time-out, lets a command that has the user's disks end in order.
    fn end_command(&mut self, launch: &Launch, error: Error) -> Error {
        let stack = &mut self.stack;
        // An application has nothing of the user's.
        let is_application = launch
            .startup
            .root
            .worker()
            .is_some_and(|it| it.application.is_some());
        if stop::of(&error).is_none() || !stack.has_storage() || is_application {
            return error;
        }
        let stopping = match Stopping::begin(error, stack) {
            Ok(stopping) => stopping,
            Err(error) => return error,
        };
        let worker = NodeId::first(launch.depth());
        Stopping::send(
            stack,
            vec![Request::ToNode(worker, LocalRequest::EndPrograms)],
        );
        Stopping::allow_for_flush(stack);
        // Its result or its failure comes after the flush.
        let flushed = loop {
            match stack.next() {
                Ok(event) if event.is_for_profile() => {}
                Err(error) if stop::of(&error).is_some() || error.is::<Loss>() => break Err(error),
                _ => break Ok(()),
            }
        };
        stopping.conclude(flushed, stack)
    }

    fn run(&self, launch: &Launch, case: &Case, measurement: &Measurement) -> Run {
        let (ops, mut run) = (measurement.ops, blank_run(launch, &self.stack, case));
        run.count(&measurement.marks, ops);
        run.key.ops = ops.div_ceil(case.guests.into());
        run.key.sve_vl = measurement.sve_bits;
        run.key.vmm_version = Some(printable(&measurement.vmm.version));
        Run {
            ns_per_op: measurement.elapsed_ns as f64 / ops as f64,
            slowest_ns_per_op: measurement.slowest_ns.map(|ns| ns as f64),
            resident_kib: Some(measurement.resident_kib as f64),
            latency_ns: measurement.latency,
            vmm_configuration: Some(measurement.vmm.configuration.clone()),
            ..run
        }
    }
}

/// A run without figures. Its key is as planned, with what only the running stack could tell.
pub fn blank_run(launch: &Launch, stack: &Stack, case: &Case) -> Run {
    let remote = launch.startup.limits.remote.as_ref();
    let kernels = stack.kernels();
    let mut key = Key::planned(&Setup {
        host: launch.startup.limits.host,
        levels: &launch.levels,
        case,
    });
    key.kernel.clone_from(&kernels[launch.depth()]);
    key.fell_back_at = stack.fell_back_at();
    if key.fell_back_at.is_some() {
        key.io = Io::Relay.to_string();
    }
    if case.workload.needs(Need::Packages) {
        key.packages = package_names(launch);
    }
    key.machine = remote.map(|remote| remote.destination.clone());
    // All that is known of a real L0.
    let l0_kernel = key.settings[0].entry("kernel".into());
    l0_kernel.or_insert_with(|| kernels[0].clone());
    let level = |level: usize| LevelCost {
        level,
        kernel: kernels[level].clone(),
        switchable: stack.is_switchable(level),
        counts: Default::default(),
    };
    Run {
        key,
        levels: (0..launch.depth()).map(level).collect(),
        bytes_per_op: case.bytes_per_op(),
        ..Default::default()
    }
}

fn package_names(launch: &Launch) -> Vec<String> {
    let installer = launch.startup.root.worker().and_then(|it| it.installer);
    let listing = installer.and_then(|it| fs::read_dir(&launch.startup.files[it.packages]).ok());
    let entries = listing.into_iter().flatten().flatten();
    let mut names = Vec::from_iter(entries.map(|it| it.file_name().display().to_string()));
    names.sort();
    names
}

/// A guest could send anything.
fn is_sound(measurement: &Measurement, depth: usize) -> bool {
    let mut latencies = measurement
        .latency
        .iter()
        .flat_map(|latency| latency.named());
    let sizes = [
        measurement.slowest_ns.unwrap_or(0),
        measurement.resident_kib,
    ];
    (1..=MAX_OPS * u64::from(u8::MAX)).contains(&measurement.ops)
        && sizes.iter().all(|size| *size < 10_u64.pow(17))
        && measurement.marks.len() == depth
        && measurement.marks.iter().all(|marks| marks.len() == MARKS)
        && latencies.all(|(_, ns)| (0.0..1e18).contains(&ns))
}
