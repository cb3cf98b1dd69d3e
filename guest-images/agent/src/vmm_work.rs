//! The workloads that the last hypervisor does itself, with guests that it starts for them.

use std::process::Child;

use anyhow::{Result, bail};
use nestvm_protocol::{
    Event, Job, MARKS, Measurement, Rendezvous, Request, TrapCounters, VmmRecord, Workload,
};

use crate::boot;
use crate::measure::{rendezvous, window};
use crate::snapshots::{self, Backend, Base};
use crate::switches::Switchboard;
use crate::uplink::Uplink;
use crate::vm::Machine;

struct Timer<'a> {
    machine: &'a Machine,
    level: usize,
    record: VmmRecord,
    uplink: Uplink,
}

/// Carries out jobs at `level`, whose `defaults` switch each new guest.
pub fn serve(
    machine: &Machine,
    level: usize,
    defaults: &Switchboard,
    uplink: Uplink,
) -> Result<()> {
    let mut timer = Timer {
        machine,
        level,
        record: machine.record()?,
        uplink,
    };
    while let Some(request) = timer.uplink.requests.receive()? {
        let Request::Measure(jobs) = request else {
            bail!("unexpected request {request:?}");
        };
        for job in jobs {
            timer.meet(Rendezvous::Switch(job.switches.clone()))?;
            defaults.set(&job.switches[level])?;
            timer.run(&job)?;
        }
    }
    std::process::exit(0)
}

impl Timer<'_> {
    /// L0 has no hypervisor to meet.
    fn meet(&mut self, what: Rendezvous) -> Result<()> {
        match self.level {
            0 => Ok(()),
            _ => rendezvous(what, &mut self.uplink),
        }
    }

    fn run(&mut self, job: &Job) -> Result<()> {
        let machine = self.machine;
        let backend = match job.workload {
            Workload::Restore => Backend::File,
            Workload::RestoreUffd => Backend::Uffd,
            Workload::SnapshotDiff => return self.time_diffs(job),
            _ => {
                return (0..job.windows()).try_for_each(|_| {
                    let mut command = machine.command(boot::PROBE_ROLE)?;
                    self.time_start(|| boot::start(machine, &mut command))
                });
            }
        };
        let base = Base::take(machine)?;
        (0..job.windows()).try_for_each(|_| {
            let mut restore = base.prepare(backend)?;
            self.time_start(|| restore.run())
        })
    }

    /// Times the start of a VMM, and then ends it.
    fn time_start(&mut self, start: impl FnOnce() -> Result<Child>) -> Result<()> {
        let (mut measurement, mut vmm) = window(|| self.meet(Rendezvous::Mark), start)?;
        let counters = self.machine.counters(vmm.id()).read()?;
        // The VM did not exist before the last window.
        let unborn = TrapCounters {
            complete: counters.complete,
            ..Default::default()
        };
        measurement.marks = vec![[vec![unborn; MARKS - 1], vec![counters]].concat()];
        self.machine.end(&mut vmm)?;
        self.report(measurement)
    }

    fn time_diffs(&mut self, job: &Job) -> Result<()> {
        let mut guest = snapshots::Writer::start(self.machine)?;
        let mut sizes = Vec::new();
        for done in 1..=job.windows() {
            guest.write_and_pause()?;
            let (mut measurement, ()) = window(|| self.meet(Rendezvous::Mark), || guest.save())?;
            // A guest that is paused takes no traps.
            measurement.marks = vec![vec![self.machine.counters(guest.pid()).read()?; MARKS]];
            sizes.push(guest.take_sizes()?);
            if done == job.windows() {
                let mean_kib =
                    |part: usize| sizes.iter().map(|it| it[part]).sum::<u64>() / done / 1024;
                let (memory, state, vmm) = (mean_kib(0), mean_kib(1), &self.record.version);
                let line =
                    format!("{vmm}: a diff has {memory} KiB of memory and {state} KiB of state");
                measurement.output = line.into();
            }
            self.report(measurement)?;
        }
        guest.end()
    }

    fn report(&self, mut measurement: Measurement) -> Result<()> {
        measurement.sve_bits = self.machine.sve_bits();
        measurement.vmm = self.record.clone();
        Ok((self.uplink.events).send(&Event::Measured(Box::new(measurement)))?)
    }
}
