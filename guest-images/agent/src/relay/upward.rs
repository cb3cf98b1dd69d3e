//! Carries one guest's events up, and adds this node's part to its measurements.

use std::sync::Arc;
use std::{io, mem};

use anyhow::{Context, Result, ensure};
use nestvm_protocol::{
    Client, End, Event, MARKS, Measurement, Node, NodeId, Receiver, Rendezvous, Request, Sender,
    TrapCounters, VmmRecord,
};

use super::peers::Peers;
use crate::link::Assignment;
use crate::measure::client::ClientThread;
use crate::measure::memory::{self, RECLAIMED_MIB};
use crate::measure::profile::{self, TrapLog};
use crate::measure::programs::Watch;
use crate::system::kernel_health::examine_kernel;
use crate::vm::{Api, Switchboard, Vm};

pub enum News {
    Event(Event),
    /// The guest's link has closed. `Gone` follows, once its VMM has ended.
    Closed,
    /// The guest takes no further part.
    Gone(End),
}

pub struct Upward {
    this: Assignment,
    vm: Vm,
    board: Switchboard,
    down: Sender<Request>,
    peers: Arc<Peers>,
    marks: Vec<TrapCounters>,
    trap_log: Option<TrapLog>,
    record: Option<VmmRecord>,
    owes_symbols: bool,
    /// From its first step on.
    client: Option<ClientThread>,
}

/// Fails on an event that this guest may not send.
pub fn from_guest(guest: &Node, event: Option<Event>) -> Result<Option<Event>> {
    ensure!(
        event
            .as_ref()
            .is_none_or(|event| event.may_come_from(guest)),
        "it sent a message that is not its to send"
    );
    Ok(event)
}

impl Upward {
    pub fn new(
        this: &Assignment,
        vm: Vm,
        board: Switchboard,
        down: Sender<Request>,
        peers: Arc<Peers>,
    ) -> Self {
        Self {
            owes_symbols: this.node.reports.symbols,
            this: this.clone(),
            vm,
            board,
            down,
            peers,
            marks: Vec::new(),
            trap_log: None,
            record: None,
            client: None,
        }
    }

    /// Returns once the guest has gone. `first` has been taken from `up` already.
    pub fn run(
        mut self,
        first: Option<Event>,
        mut up: Receiver<Event>,
        tell: impl Fn(NodeId, News) -> io::Result<()>,
    ) -> Result<()> {
        let (guest, mut next) = (self.guest().id, Ok(first));
        loop {
            let event = match next.and_then(|event| from_guest(self.guest(), event)) {
                Ok(Some(event)) => event,
                Ok(None) => break,
                Err(error) => {
                    return Ok(tell(guest, News::Gone(End::Failed(format!("{error:#}"))))?);
                }
            };
            let onward = match event {
                Event::Rendezvous(ref what) => (!self.meet(what)?).then_some(event),
                Event::Measured(mut measurement) => {
                    self.add_own_part(&mut measurement)?;
                    let whole = self.peers.gather(*measurement);
                    whole.map(|whole| Event::Measured(Box::new(whole)))
                }
                _ => Some(event),
            };
            onward.map_or(Ok(()), |event| tell(guest, News::Event(event)))?;
            next = up.receive().context("it sent a broken message");
        }
        tell(guest, News::Closed)?;
        Ok(tell(guest, News::Gone(self.vm.wait(&self.this.node)?))?)
    }

    fn guest(&self) -> &Node {
        &self.vm.prepared().guest().node
    }

    /// Returns whether the event is to go no further up.
    fn meet(&mut self, what: &Rendezvous) -> Result<bool> {
        let is_host = self.this.node.id == NodeId::HOST;
        match what {
            Rendezvous::Switch(levels) => {
                if let Some(switches) = levels.get(self.this.node.id.level) {
                    self.board.set(switches)?;
                }
                self.vm.prepared().forget_cached_disks()?;
            }
            Rendezvous::Client(step) => {
                if let Some(client) = &self.this.node.client {
                    let start = || start_client(client, &self.this, self.down.clone());
                    return self
                        .client
                        .get_or_insert_with(start)
                        .begin(*step)
                        .map(|()| true);
                }
            }
            Rendezvous::Mark => {
                ensure!(self.marks.len() < MARKS, "the guest set too many marks");
                if self.this.node.reports.trap_log && self.marks.is_empty() {
                    self.trap_log = TrapLog::start_or_tell(self.vm.pid(), &self.this.events)?;
                }
                self.marks.push(self.vm.counters().read()?);
                let ended = self.trap_log.take_if(|_| self.marks.len() == MARKS);
                ended.map_or(Ok(()), TrapLog::finish)?;
            }
            Rendezvous::Reclaim if !is_host => {}
            Rendezvous::Reclaim => self.balloon()?.cycle_balloon(RECLAIMED_MIB)?,
            Rendezvous::Churn => memory::churn(&mut self.balloon()?)?,
        }
        if !self.peers.arrive() {
            return Ok(true);
        }
        // Answering here keeps the outside world's timing out of an emulated measurement.
        if is_host {
            self.peers.resume();
        }
        Ok(is_host)
    }

    fn balloon(&mut self) -> Result<Api> {
        ensure!(
            self.vm.prepared().guest().has_balloon,
            "the guest asked for a balloon that it lacks"
        );
        self.vm.api()
    }

    fn add_own_part(&mut self, measurement: &mut Measurement) -> Result<()> {
        if mem::take(&mut self.owes_symbols) {
            profile::send_symbols(self.this.node.id, &self.this.events)?;
        }
        if self.this.node.reports.symbols {
            // Another VMM, which lasts as long as its guest.
            Watch::start().report(self.this.node.id, &self.this.events)?;
        }
        measurement.marks.insert(0, mem::take(&mut self.marks));
        if let Some(client) = &self.client {
            measurement.output = client.take_output();
        }
        if self.this.node.reports.health {
            (measurement.vmm_memory_kib).insert(0, self.vm.own_memory_kib()?);
            examine_kernel(measurement)?;
        }
        if self.guest().guests.is_empty() {
            measurement.resident_kib = self.vm.counters().resident_kib()?;
            // Asking another VMM for its version starts it, so ask once.
            let known = (self.record.take()).map_or_else(|| self.vm.prepared().record(), Ok)?;
            measurement.vmm = self.record.insert(known).clone();
        }
        Ok(())
    }
}

/// It answers the guest by itself, so that this node goes on relaying while it runs.
fn start_client(client: &Client, this: &Assignment, down: Sender<Request>) -> ClientThread {
    let (node, events) = (this.node.id, this.events.clone());
    ClientThread::start(client, &this.directory, move |outcome| {
        // A broken link is reported by the thread that reads it.
        let _ = match outcome {
            Ok(true) => down.send(&Request::Resume),
            Ok(false) => down.send(&Request::TryAgain),
            Err(error) => {
                let end = End::Failed(format!("{error:#}"));
                events.send(&Event::Ended { node, end })
            }
        };
    })
}
