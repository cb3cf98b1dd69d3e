//! A guest that has been started.

use std::fs::File;
use std::process::{Child, ChildStdin};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nestvm_protocol::{End, Entry, Event, Guest, HaltWatch, Node, Route, relay_instead_of_lending};
use nestvm_stats::smaps;
use rustix::process::{Pid, Signal, kill_process};

use super::api::Api;
use super::counters::Counters;
use super::devices;
use super::loan::Loan;
use super::prepared::{PreparedVm, Start};
use crate::link::Assignment;

pub struct Vm {
    vmm: Child,
    /// Yields the end of a guest that stopped without its VMM noticing.
    console: JoinHandle<Option<End>>,
    prepared: PreparedVm,
    loan: Loan,
}

impl Vm {
    /// Starts the guest and waits for its agent. If the guest stops first, the link is empty.
    pub fn boot(this: &Assignment, guest: &Guest) -> Result<(Self, File)> {
        if (guest.node.devices.iter()).all(|device| device.route != Route::Lend) {
            return Self::start(this, guest, Loan::default());
        }
        let cause = match Loan::take(&this.node) {
            Ok(loan) => {
                let (mut vm, link) = Self::start(this, guest, loan)?;
                let Some(cause) = vm.prepared.refused_loan() else {
                    return Ok((vm, link));
                };
                vm.prepared.discard()?;
                vm.vmm.wait()?;
                vm.loan.give_back()?;
                cause
            }
            Err(cause) => format!("{cause:#}"),
        };
        let (node, mut relayed) = (this.node.id, guest.clone());
        this.events.send(&Event::FellBack { node, cause })?;
        relay_instead_of_lending(&mut relayed.node);
        Self::start(this, &relayed, Loan::default())
    }

    fn start(this: &Assignment, guest: &Guest, loan: Loan) -> Result<(Self, File)> {
        let (events, node) = (this.events.clone(), guest.node.id);
        let prepared = PreparedVm::prepare(this, guest, loan.files()?)
            .with_context(|| format!("cannot prepare {node} in {}", this.directory.display()))?;
        let mut command = prepared.command(Start::Boot(Entry::Guest))?;
        let mut vmm = command.spawn().context("cannot start the VMM")?;
        let output = vmm.stdout.take().context("the VMM has no console")?;
        let (ended, running) = std::io::pipe()?;
        let pid = Pid::from_child(&vmm);
        let console = thread::spawn(move || {
            let (mut watch, mut end) = (HaltWatch::default(), None);
            let _ = events.pump(output, |bytes| {
                if let Some(seen) = watch.sees_end(&bytes) {
                    end = Some(seen);
                    // This fails only if the VMM has ended by itself.
                    let _ = kill_process(pid, Signal::KILL);
                }
                Event::Console { node, bytes }
            });
            drop(running);
            end
        });

        let link = match prepared.listener().accept_unless(&ended)? {
            Some(link) => link,
            None => File::open("/dev/null")?,
        };
        let vm = Self {
            vmm,
            console,
            prepared,
            loan,
        };
        Ok((vm, link))
    }

    /// Does the rest of `parent`'s part for the devices of a guest that has come up.
    pub fn connect_devices(&self, parent: &Node) -> Result<()> {
        devices::connect(parent, &self.prepared.guest().node)
    }

    /// The input of a debugged guest's console.
    pub fn take_keyboard(&mut self) -> Option<ChildStdin> {
        self.vmm.stdin.take()
    }

    pub fn pid(&self) -> u32 {
        self.vmm.id()
    }

    pub fn prepared(&self) -> &PreparedVm {
        &self.prepared
    }

    /// Only a guest with a balloon has one.
    pub fn api(&mut self) -> Result<Api> {
        Api::connect(&self.prepared, &mut self.vmm)
    }

    pub fn counters(&self) -> Counters {
        self.prepared.counters(self.pid())
    }

    /// The VMM's anonymous memory, without the mapping that is the guest's RAM.
    pub fn own_memory_kib(&self) -> Result<u64> {
        let mappings = std::fs::read_to_string(format!("/proc/{}/smaps", self.pid()))?;
        Ok(smaps::beyond_ram(
            &mappings,
            "Anonymous:",
            self.prepared.ram_kib(),
        ))
    }

    /// Ends the guest at once. It can be started again.
    pub fn end(mut self) -> Result<PreparedVm> {
        self.prepared.end(&mut self.vmm)?;
        Ok(self.prepared)
    }

    /// Waits for the VMM and the rest of its console, and says how it ended. `parent` then has its
    /// devices again, and has flushed what the guest wrote to them.
    pub fn wait(mut self, parent: &Node) -> Result<End> {
        let (guest, start) = (&self.prepared.guest().node, Instant::now());
        while !self.console.is_finished() && start.elapsed() <= guest.power_off_grace() {
            thread::sleep(Duration::from_millis(100));
        }
        let end = if self.console.is_finished() {
            let reported = self.prepared.wait(&mut self.vmm)?;
            self.console
                .join()
                .expect("it does not panic")
                .unwrap_or(reported)
        } else {
            self.vmm.kill()?;
            self.vmm.wait()?;
            End::Failed("its agent stopped".into())
        };
        self.loan.give_back()?;
        Ok(match end {
            End::LostWrite(_) => end,
            _ => devices::flush(parent, guest).map_or_else(End::LostWrite, |()| end),
        })
    }
}
