//! `sandbox`: the whole life of a small guest.

use std::io::{self, Read, Write};
use std::process::{Child, Command};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nestvm_protocol::TrapCounters;
use nix::sys::reboot::{RebootMode, reboot};

use super::working_set::{WorkingSet, Writes};
use crate::link::dial_hypervisor;
use crate::vm::PreparedVm;

const TOUCHED_MIB: u32 = 16;
const WAKE_UPS: u32 = 50;
const USED_MIB: u32 = 4;
const SLEEP: Duration = Duration::from_millis(10);

/// Its `init`.
pub fn live() -> Result<()> {
    let mut set = WorkingSet::new(TOUCHED_MIB)?;
    let is_intact = (1..=WAKE_UPS).all(|stamp| {
        thread::sleep(SLEEP);
        set.pass(USED_MIB, Writes { stride: 1, stamp })
    });
    // Its counters go with its VMM, so it waits until they have been read.
    let mut hypervisor = dial_hypervisor()?;
    hypervisor.write_all(&[is_intact.into()])?;
    let _ = hypervisor.read(&mut [0]);
    match reboot(RebootMode::RB_POWER_OFF).context("cannot power off")? {}
}

/// Returns once the VMM has ended, with its counters and resident KiB from before the power-off.
pub fn run(vm: &PreparedVm, command: &mut Command) -> Result<(TrapCounters, u64)> {
    let mut vmm = command.spawn().context("cannot start the VMM")?;
    let mut console = vmm.stdout.take().context("the VMM has no console")?;
    let mut guest = loop {
        if let Some(guest) = vm.listener().accept_unless(&console)? {
            break guest;
        }
        if console.read(&mut [0; 4096])? == 0 {
            return ended_early(vm, &mut vmm);
        }
    };
    let mut is_intact = [0];
    guest
        .read_exact(&mut is_intact)
        .context("the guest does not answer")?;
    ensure!(
        is_intact == [1],
        "a page of its guest has lost what was written to it"
    );
    let counters = vm.counters(vmm.id());
    let cost = (counters.read()?, counters.resident_kib()?);
    drop(guest);
    io::copy(&mut console, &mut io::sink())?;
    let has_powered_off = vmm.wait()?.success();
    ensure!(
        has_powered_off,
        "its guest did not power off: {}",
        vm.wait(&mut vmm)?
    );
    vm.end(&mut vmm)?;
    Ok(cost)
}

fn ended_early<T>(vm: &PreparedVm, vmm: &mut Child) -> Result<T> {
    bail!(
        "its guest ended early, and may need more --memory: {}",
        vm.wait(vmm)?
    )
}
