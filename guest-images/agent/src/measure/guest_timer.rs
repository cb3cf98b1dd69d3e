//! The workloads that the last hypervisor does itself, with guests that it starts for them.

use std::sync::Arc;
use std::thread;

use anyhow::{Result, bail};
use nestvm_protocol::{
    Disturbance, Driver, End, Entry, Event, GuestOperation, Job, MARKS, Measurement, MemoryBackend,
    Receiver, Rendezvous, Request, TrapCounters,
};

use super::crew::Crew;
use super::memory::{self, RECLAIMED_MIB};
use super::probe::{Probe, Question};
use super::snapshots::{self, Restore};
use super::working_set::Writes;
use super::{boot, sandbox};
use crate::link::{Assignment, Uplink};
use crate::vm::{Counters, PreparedVm, Start, Switchboard};

/// `dirty` writes one page in so many.
const DIRTY_STRIDE: u32 = 100;
/// A clone in a soak does so in each of its passes.
const CHURN_STRIDE: u32 = 16;
const CHURN_PASSES: u32 = 3;

/// The work on one guest.
#[derive(Clone, Copy)]
struct Timer<'a> {
    vm: &'a PreparedVm,
    /// That of the first guest, of which the others can be clones.
    first: &'a PreparedVm,
    job: &'a Job,
}

/// Carries out jobs at a node whose `defaults` switch each new guest.
pub fn serve(
    this: &Assignment,
    first: PreparedVm,
    others: Vec<PreparedVm>,
    defaults: Switchboard,
    requests: Receiver<Request>,
) -> Result<()> {
    let events = this.events.clone();
    let crew = Crew::new(&this.node, first.record()?, Uplink { requests, events });
    let first = Arc::new(first);
    for (place, vm) in (1..).zip(others) {
        let (mut crew, first, defaults) = (crew.clone(), first.clone(), defaults.clone());
        let (node, events) = (this.node.id, this.events.clone());
        crew.place = place;
        thread::Builder::new().spawn(move || {
            serve_one(crew, &vm, &first, &defaults).or_else(|error| {
                let end = End::Failed(format!("{error:#}"));
                events.send(&Event::Ended { node, end })
            })
        })?;
    }
    serve_one(crew, &first, &first, &defaults)
}

fn serve_one(
    mut crew: Crew,
    vm: &PreparedVm,
    first: &PreparedVm,
    defaults: &Switchboard,
) -> Result<()> {
    loop {
        for job in &crew.jobs()? {
            crew.once(|| {
                crew.meet(Rendezvous::Switch(job.switches.clone()))?;
                defaults.set(&job.switches[crew.level()])
            })?;
            Timer { vm, first, job }.run(&mut crew)?;
        }
    }
}

impl Timer<'_> {
    fn run(self, crew: &mut Crew) -> Result<()> {
        let Driver::Guest(operation) = self.job.driver else {
            bail!("{:?} is work for a guest", self.job.driver);
        };
        match operation {
            GuestOperation::Boot => crew.repeat(self.job, |crew| self.boot(crew)),
            GuestOperation::Sandbox => crew.repeat(self.job, |crew| self.sandbox(crew)),
            GuestOperation::Restore(backend) => {
                self.with_base(crew, &[], |crew| self.restore(crew, backend))
            }
            GuestOperation::Churn => {
                let touch = Question::Pass(Writes::default());
                self.with_base(crew, &[touch], |crew| self.churn(crew))
            }
            GuestOperation::SaveDiff => self.save_diffs(crew),
            GuestOperation::Reread(disturbance) => self.reread(crew, disturbance),
        }
    }

    /// Adds this level's part: its counters before and after, and its VMM's size.
    fn complete(
        self,
        timed: Measurement,
        before: Option<TrapCounters>,
        (after, resident_kib): (TrapCounters, u64),
    ) -> Measurement {
        // Without `before`, the VM did not exist before the last window.
        let before = before.unwrap_or(TrapCounters {
            complete: after.complete,
            ..Default::default()
        });
        Measurement {
            marks: vec![[vec![before; MARKS - 1], vec![after]].concat()],
            resident_kib,
            sve_bits: self.vm.sve_bits(),
            ..timed
        }
    }

    fn boot(self, crew: &Crew) -> Result<Measurement> {
        let mut command = self.vm.command(Start::Boot(Entry::BootProbe))?;
        let (timed, mut vmm) = crew.window(|| boot::start(self.vm, &mut command))?;
        let cost = cost(&self.vm.counters(vmm.id()))?;
        self.vm.end(&mut vmm)?;
        Ok(self.complete(timed, None, cost))
    }

    fn sandbox(self, crew: &Crew) -> Result<Measurement> {
        let mut command = self.vm.command(Start::Boot(Entry::Sandbox))?;
        let (timed, cost) = crew.window(|| sandbox::run(self.vm, &mut command))?;
        Ok(self.complete(timed, None, cost))
    }

    /// Repeats `measure` while there is a snapshot of a first guest that has answered `questions`.
    fn with_base(
        self,
        crew: &mut Crew,
        questions: &[Question],
        measure: impl FnMut(&Crew) -> Result<Measurement>,
    ) -> Result<()> {
        crew.once(|| {
            let mut guest = Probe::boot(self.first, false)?;
            questions
                .iter()
                .try_for_each(|it| guest.ask(*it).map(drop))?;
            snapshots::take_base(guest)
        })?;
        crew.repeat(self.job, measure)?;
        crew.once(|| snapshots::remove(self.first))
    }

    fn restore(self, crew: &Crew, backend: MemoryBackend) -> Result<Measurement> {
        let mut restore = Restore::prepare(self.vm, self.first, backend)?;
        let (timed, guest) = crew.window(|| restore.run(1))?;
        let cost = cost(&guest.counters())?;
        guest.end()?;
        Ok(self.complete(timed, None, cost))
    }

    /// The clones do not wait for each other, so each one's pages move while the others use theirs.
    fn churn(self, crew: &Crew) -> Result<Measurement> {
        let mut restore = Restore::prepare(self.vm, self.first, MemoryBackend::File)?;
        let (timed, guest) = crew.window(|| {
            let mut guest = restore.run(2)?;
            for pass in 1..=CHURN_PASSES {
                // A page of another clone's would have another stamp.
                let stamp = u32::try_from(crew.place)? * CHURN_PASSES + pass;
                guest.ask(Question::Pass(Writes {
                    stride: CHURN_STRIDE,
                    stamp,
                }))?;
                if crew.place == 0 {
                    crew.meet(Rendezvous::Churn)?;
                }
                memory::churn(&mut guest.api)?;
            }
            guest.ask(Question::Pass(Writes::default()))?;
            Ok(guest)
        })?;
        let cost = cost(&guest.counters())?;
        guest.end()?;
        Ok(self.complete(timed, None, cost))
    }

    fn reread(self, crew: &mut Crew, disturbance: Disturbance) -> Result<()> {
        let is_logged = disturbance == Disturbance::ClearLog;
        let mut guest = Probe::boot(self.vm, is_logged)?;
        let mut writes = Writes {
            stride: DIRTY_STRIDE * u32::from(is_logged),
            stamp: 0,
        };
        guest.ask(Question::Pass(writes))?;
        crew.repeat(self.job, |crew| {
            writes.stamp += 1;
            let before = guest.counters().read()?;
            let (timed, _) = crew.window(|| {
                disturb(crew, &mut guest, disturbance)?;
                guest.ask(Question::Pass(writes))
            })?;
            if is_logged {
                snapshots::remove(self.vm)?;
            }
            Ok(self.complete(timed, Some(before), cost(&guest.counters())?))
        })?;
        guest.end()
    }

    fn save_diffs(self, crew: &mut Crew) -> Result<()> {
        let mut guest = snapshots::Writer::start(self.vm)?;
        let mut sizes = Vec::new();
        crew.repeat(self.job, |crew| {
            guest.write_and_pause()?;
            let before = guest.0.counters().read()?;
            let (mut timed, ()) = crew.window(|| snapshots::save_diff(&mut guest.0))?;
            let taken = guest.take_sizes()?;
            if !crew.is_warming_up {
                sizes.push(taken);
                let mean_kib = |part: usize| {
                    sizes.iter().map(|it| it[part]).sum::<u64>() / sizes.len() as u64 / 1024
                };
                let (memory, state, vmm) = (mean_kib(0), mean_kib(1), crew.vmm_version());
                let line =
                    format!("{vmm}: a diff has {memory} KiB of memory and {state} KiB of state");
                timed.output = line.into();
            }
            Ok(self.complete(timed, Some(before), cost(&guest.0.counters())?))
        })?;
        guest.0.end()
    }
}

fn cost(counters: &Counters) -> Result<(TrapCounters, u64)> {
    Ok((counters.read()?, counters.resident_kib()?))
}

fn disturb(crew: &Crew, guest: &mut Probe, disturbance: Disturbance) -> Result<()> {
    match disturbance {
        Disturbance::Reclaim if crew.level() > 0 => {
            crew.once(|| (0..crew.size).try_for_each(|_| crew.meet(Rendezvous::Reclaim)))
        }
        Disturbance::Reclaim | Disturbance::Balloon => guest.api.cycle_balloon(RECLAIMED_MIB),
        Disturbance::ClearLog => {
            guest.set_state("Paused")?;
            snapshots::save_diff(guest)?;
            guest.set_state("Resumed")
        }
    }
}
