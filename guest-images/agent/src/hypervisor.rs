//! A level that runs a guest and relays between it and the level above.

use std::path::Path;
use std::{mem, process, thread};

use anyhow::{Result, anyhow, bail, ensure};
use nestvm_protocol::{
    Attachments, End, Event, Guest, IoReach, MARKS, Plan, Receiver, Rendezvous, Request, Sender,
    WorkloadResources, flush_disks,
};

use crate::profile::{self, TrapLog};
use crate::steward::Steward;
use crate::switches::Switchboard;
use crate::uplink::Uplink;
use crate::vm::{Machine, Vm};
use crate::vmm_work;
use crate::workload::socket;

/// Returns once the guest has stopped, having reported why.
pub fn serve(guest: &Guest, guest_plan: &Plan, uplink: Uplink, directory: &Path) -> Result<()> {
    let Uplink { requests, events } = uplink;
    let level = guest_plan.level - 1;
    let (mut vm, link) = Vm::boot(guest, guest_plan, directory, &events)?;
    let down = Sender::new(link.try_clone()?);
    let mut up = Receiver::new(link);

    if let Some(first) = up.receive()? {
        let is_last = guest_plan.guests.is_empty();
        let Attachments {
            network,
            resources,
            shares,
            ..
        } = &guest_plan.attachments;
        if is_last && resources.boots {
            // That first boot was the warm-up.
            let defaults = announce_defaults(&vm, level, &events)?;
            events.send(&first)?;
            if resources.profiles {
                relay_symbols(&mut up, &events)?;
                profile::send_symbols(level, &events)?;
            }
            return vmm_work::serve(&vm.end()?, level, &defaults, Uplink { requests, events });
        }
        let board = announce(&vm, guest, level, &events)?;
        if let Some(network) = network.filter(|_| !vm.has_loan()) {
            crate::network::pass_on(network, level)?;
        }
        start_network_server(resources, level, is_last)?;
        if resources.vsock_server && is_last || !shares.is_empty() {
            start_vsock_server(vm.machine())?;
        }
        events.send(&first)?;

        thread::spawn({
            let down = down.clone();
            let steward = Steward::new(level, &events, Default::default()).with_guest(&mut vm);
            move || relay_down(requests, steward, &down)
        });
        let relay = UpwardRelay {
            level,
            is_last,
            resources,
            vm: &vm,
            board,
            down,
            events: &events,
        };
        relay.run(&mut up)?;
    }

    let mut end = vm.wait()?;
    // The guest's last writes may be in this level's cache, or in one further up.
    if !matches!(end, End::LostWrite(_))
        && let Err(lost) = flush_disks(&guest_plan.attachments.disks)
    {
        end = End::LostWrite(lost);
    }
    let level = guest_plan.level;
    Ok(events.send(&Event::Ended { level, end })?)
}

/// Says which switches this level has for a guest that has come up, and sets them.
pub fn announce(
    vm: &Vm,
    guest: &Guest,
    level: usize,
    events: &Sender<Event>,
) -> Result<Switchboard> {
    let board = report(Switchboard::of_vm(vm.pid()), level, events)?;
    if let Some(switches) = &guest.switches {
        board.set(switches)?;
    }
    Ok(board)
}

/// Says which switches this level has for guests that do not exist yet.
fn announce_defaults(vm: &Vm, level: usize, events: &Sender<Event>) -> Result<Switchboard> {
    let defaults = match crate::init::owns_level() {
        true => Switchboard::of_vm(vm.pid()).map(|board| board.of_future_vms()),
        false => Err(anyhow!(
            "a boot follows the host's defaults, which are left alone"
        )),
    };
    report(defaults, level, events)
}

fn report(board: Result<Switchboard>, level: usize, events: &Sender<Event>) -> Result<Switchboard> {
    let switches = board
        .as_ref()
        .map(Switchboard::names)
        .map_err(ToString::to_string);
    events.send(&Event::Switchable { level, switches })?;
    Ok(board.unwrap_or_default())
}

fn start_network_server(resources: &WorkloadResources, level: usize, is_last: bool) -> Result<()> {
    match (resources.network, resources.reach) {
        (Some(network), IoReach::Above) if is_last => {
            crate::network::pass_on(network, level)?;
            socket::serve_tcp(network)?;
        }
        (Some(network), IoReach::Host) if level == 0 => socket::serve_tcp(network)?,
        _ => {}
    }
    Ok(())
}

fn start_vsock_server(machine: &Machine) -> Result<()> {
    let (listener, shares) = (machine.listener().try_clone()?, machine.shares().clone());
    socket::serve(move || {
        loop {
            if let Some(client) = shares.claim(listener.accept()?) {
                return Ok(client);
            }
        }
    });
    Ok(())
}

fn relay_symbols(up: &mut Receiver<Event>, events: &Sender<Event>) -> Result<()> {
    while let Some(ref event @ Event::Symbols { ref text, .. }) = up.receive()? {
        events.send(event)?;
        if text.0.is_empty() {
            break;
        }
    }
    Ok(())
}

fn relay_down(mut requests: Receiver<Request>, mut steward: Steward, down: &Sender<Request>) {
    while let Ok(Some(request)) = requests.receive() {
        if let Some(request) = steward.handle(request) {
            // A guest that has gone is reported by the other direction.
            let _ = down.send(&request);
        }
    }
    // Nobody is left to work for. The VMM dies with this process.
    process::exit(0);
}

struct UpwardRelay<'a> {
    level: usize,
    is_last: bool,
    resources: &'a WorkloadResources,
    vm: &'a Vm,
    board: Switchboard,
    down: Sender<Request>,
    events: &'a Sender<Event>,
}

impl UpwardRelay<'_> {
    /// Without one, the traps still count.
    fn start_trap_log(&self) -> Result<Option<TrapLog>> {
        let log = TrapLog::start(self.vm.pid(), self.events);
        if let Err(error) = &log {
            self.events.send(&Event::NoTrapLog(format!("{error:#}")))?;
        }
        Ok(log.ok())
    }

    fn run(&self, up: &mut Receiver<Event>) -> Result<()> {
        let mut marks = Vec::new();
        let (mut record, mut trap_log) = (None, None);
        let mut owes_symbols = self.resources.profiles;
        while let Some(mut event) = up.receive()? {
            match &mut event {
                Event::Rendezvous(Rendezvous::Switch(levels)) => {
                    if let Some(switches) = levels.get(self.level) {
                        self.board.set(switches)?;
                    }
                    self.vm.machine().forget_cached_disks()?;
                }
                Event::Rendezvous(Rendezvous::Mark) => {
                    ensure!(marks.len() < MARKS, "the guest set too many marks");
                    if self.level == 0 && self.resources.profiles && marks.is_empty() {
                        trap_log = self.start_trap_log()?;
                    }
                    marks.push(self.vm.counters().read()?);
                    let ended = trap_log.take_if(|_| marks.len() == MARKS);
                    ended.map_or(Ok(()), TrapLog::finish)?;
                }
                Event::Measured(measurement) => {
                    if mem::take(&mut owes_symbols) && self.level > 0 {
                        profile::send_symbols(self.level, self.events)?;
                    }
                    measurement.marks.insert(0, mem::take(&mut marks));
                    if self.resources.watch_memory {
                        measurement
                            .vmm_memory_kib
                            .insert(0, self.vm.own_memory_kib()?);
                        crate::check::examine_kernel(measurement)?;
                    }
                    if self.is_last {
                        // Asking another VMM for its version starts it, so ask once.
                        let known = record
                            .take()
                            .map_or_else(|| self.vm.machine().record(), Ok)?;
                        measurement.vmm = record.insert(known).clone();
                    }
                }
                Event::Traps { .. } | Event::NoTrapLog(_) => {
                    bail!("its guest sent the host's trap log")
                }
                Event::Session { level, .. } | Event::Symbols { level, .. } => {
                    ensure!(
                        *level > self.level,
                        "its guest spoke for a level above itself"
                    );
                }
                _ => {}
            }
            // Answering here keeps the outside world's timing out of an emulated measurement.
            if self.level == 0 && matches!(event, Event::Rendezvous(_)) {
                self.down.send(&Request::Resume)?;
            } else {
                self.events.send(&event)?;
            }
        }
        Ok(())
    }
}
