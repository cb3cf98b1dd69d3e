//! The roles of a hypervisor that times its guests, and of the guest that warms it up.

use anyhow::{Context, Result, anyhow};
use nestvm_protocol::{Event, Receiver, Request};

use super::guests::announce;
use super::upward::from_guest;
use crate::init;
use crate::link::Assignment;
use crate::measure::{guest_timer, profile};
use crate::vm::{PreparedVm, Switchboard, Vm};

pub fn time_guest(this: &Assignment, requests: Receiver<Request>) -> Result<()> {
    let guest = this
        .node
        .guests
        .first()
        .context("it has no guest to time")?;
    let (vm, link) = Vm::boot(this, guest)?;
    let mut up = Receiver::new(link);
    let mut receive = || from_guest(&guest.node, up.receive()?).context("its guest failed");
    let Some(first) = receive()? else {
        let (node, end) = (guest.node.id, vm.wait(&this.node)?);
        return Ok(this.events.send(&Event::Ended { node, end })?);
    };
    let defaults = match init::owns_level() {
        true => Switchboard::of_vm(vm.pid(), guest).map(|board| board.of_future_vms()),
        false => Err(anyhow!(
            "a boot follows the host's defaults, which are left alone"
        )),
    };
    let defaults = announce(this, defaults)?;
    this.events.send(&first)?;
    if guest.node.reports.symbols {
        while let Some(ref event @ Event::Symbols { ref text, .. }) = receive()? {
            this.events.send(event)?;
            if text.0.is_empty() {
                break;
            }
        }
    }
    if this.node.reports.symbols {
        profile::send_symbols(this.node.id, &this.events)?;
    }
    let others = this.node.guests[1..].iter();
    let others = others.map(|guest| PreparedVm::prepare(this, guest, Vec::new()));
    let (first, others) = (vm.end()?, others.collect::<Result<_>>()?);
    guest_timer::serve(this, first, others, defaults, requests)
}

/// Only this first guest lives long enough to tell of its kernel.
pub fn warm_up(this: &Assignment) -> Result<()> {
    if this.node.reports.symbols {
        profile::send_symbols(this.node.id, &this.events)?;
    }
    Ok(())
}
