//! The node that does the work.

use std::mem;

use anyhow::{Context, Result, bail};
use nestvm_protocol::{
    Driver, End, Event, Job, Measurement, NodeId, Receiver, Request, Run, Worker, flush_disk,
};

use super::local::LocalRequests;
use crate::init::shutdown::{self, Claim};
use crate::init::{self, hand_over};
use crate::link::{Assignment, Uplink};
use crate::measure::programs::Watch;
use crate::measure::{application, profile, window};
use crate::system::command::{self, Ending};
use crate::system::files::{HOST_NAME, write_system_files};
use crate::system::kernel_errors::KernelErrors;
use crate::system::kernel_health::examine_kernel;
use crate::system::shares::writable::Writable;
use crate::system::{devices, disks, sve};
use crate::vm::set_for_users_guests;

struct Working<'a> {
    this: &'a Assignment,
    worker: &'a Worker,
    shares: Writable,
    errors: Option<KernelErrors>,
    owes_symbols: bool,
    /// From its first job on.
    application: Option<application::Running>,
}

pub fn work(this: &Assignment, worker: &Worker, mut requests: Receiver<Request>) -> Result<()> {
    let errors = disks::has_users_disks(&this.node)
        .then(|| KernelErrors::watch(&this.node, &this.events))
        .transpose()
        .context("cannot watch the kernel's log for lost writes; it needs CONFIG_PRINTK=y")?;
    if this.node.id != NodeId::HOST {
        set_for_users_guests(worker.switches.as_ref())?;
    }
    if worker.accepts_sessions {
        requests = LocalRequests::new(this, worker.env.clone()).filter(requests)?;
    }
    let mut working = Working {
        this,
        worker,
        shares: devices::set_up(&this.node, worker, &this.files)?,
        errors,
        owes_symbols: this.node.reports.symbols,
        application: None,
    };
    let events = this.events.clone();
    let mut uplink = Uplink { requests, events };
    while let Some(request) = uplink.requests.receive()? {
        match request {
            Request::CopyIn(target) => command::copy_in(&target, &mut uplink.requests)?,
            Request::StayUp => working.stay_up()?,
            Request::GoDown => return working.go_down(),
            Request::Run(run) => return working.run(run, uplink),
            Request::Measure(jobs) => {
                (jobs.iter()).try_for_each(|job| working.measure(job, &mut uplink))?;
            }
            other => bail!("unexpected request {other:?}"),
        }
    }
    std::process::exit(0)
}

impl Working<'_> {
    fn send(&self, event: Event) -> Result<()> {
        Ok(self.this.events.send(&event)?)
    }

    /// Waits until the host has all that was written, and otherwise gives the loss.
    fn flush(&self) -> Result<Option<Event>> {
        let (shares, node) = (self.shares.flush(), &self.this.node);
        disks::freeze_all(node);
        let disks = (node.users_writable_disks())
            .try_for_each(|(device, disk)| flush_disk(&device.id, &disk.path));
        self.errors.iter().try_for_each(KernelErrors::catch_up)?;
        let loss = shares.and(disks.map_err(End::LostWrite)).err();
        Ok(loss.map(|end| Event::Ended { node: node.id, end }))
    }

    fn stay_up(&self) -> Result<()> {
        write_system_files(HOST_NAME);
        command::environment::reserve_shares(&self.worker.env)?;
        if self.worker.starts_init {
            hand_over::finish_starting();
        }
        self.send(Event::StaysUp {
            sve_bits: sve::longest(),
        })
    }

    fn go_down(&self) -> Result<()> {
        if self.worker.starts_init {
            hand_over::power_off(self.this.node.power_off_grace());
        } else if init::owns_level() {
            shutdown::end_programs(shutdown::GOING_DOWN);
        }
        self.send(self.flush()?.unwrap_or(Event::Finished))
    }

    fn run(&self, run: Run, uplink: Uplink) -> Result<()> {
        write_system_files(HOST_NAME);
        let has_copies = !run.copy_out.is_empty();
        let claim = (init::owns_level() && !self.worker.starts_init).then(Claim::take);
        let ending = Ending::WithStack(claim.transpose()?);
        let exit = command::run(run, &self.worker.env, uplink, ending)?;
        // First, so that the copies can be interrupted at no cost.
        let mut loss = self.flush()?;
        if has_copies {
            disks::thaw_all(&self.this.node);
        }
        exit.report(&self.this.events)?;
        if has_copies && loss.is_none() {
            loss = self.flush()?;
        }
        self.send(loss.unwrap_or(Event::Finished))
    }

    fn measure_application(&mut self, job: &Job, uplink: &mut Uplink) -> Result<Measurement> {
        write_system_files(HOST_NAME);
        let start = || application::Running::start(self.this, self.worker, uplink);
        let running = self.application.take().map_or_else(start, Ok)?;
        self.application.insert(running).measure(job, uplink)
    }

    fn measure(&mut self, job: &Job, uplink: &mut Uplink) -> Result<()> {
        let is_command = job.driver == Driver::Command;
        if is_command {
            write_system_files(HOST_NAME);
        }
        if self.this.node.id != NodeId::HOST {
            set_for_users_guests(job.switches.get(self.this.node.id.level))?;
        }
        let watch = self.this.node.reports.symbols.then(Watch::start);
        let measured = match job.driver {
            Driver::Application => self.measure_application(job, uplink),
            _ => window::run(job, self.this, uplink),
        };
        shutdown::await_ending_programs();
        if mem::take(&mut self.owes_symbols) {
            profile::send_symbols(self.this.node.id, &self.this.events)?;
        }
        watch.map_or(Ok(()), |it| it.report(self.this.node.id, &self.this.events))?;
        // Even if it failed, it may have written to the user's disks. Its stack measures nothing more.
        if is_command && let Some(loss) = self.flush()? {
            return self.send(loss);
        }
        let mut measurement = measured?;
        if self.this.node.reports.health {
            examine_kernel(&mut measurement)?;
        }
        self.send(Event::Measured(Box::new(measurement)))
    }
}
