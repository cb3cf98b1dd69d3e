//! A nested guest's interrupt that its hypervisor has linked to one of its own.

use anyhow::{Result, ensure};

use super::gic::Register::{Distributor, Interface};
use super::gic::{DISTRIBUTOR_ON, GICD_CTLR, ICC_CTLR_EL1};
use super::machine::Level::Hypervisor;
use super::machine::Machine;
use super::owner::{HARDWARE, TAKE, enter, pending};
use super::waiter::{FLAG, WAIT, while_waiting};

/// The guest ends an SPI that another vCPU holds. KVM must not sleep, which a debug kernel reports.
pub fn spi_of_another_vcpu() -> Result<()> {
    const SPI: u64 = 32;
    const IS_ACTIVE: u64 = 0x304;
    const SPLIT_EOI: u64 = 2;
    let Machine {
        ram,
        vcpus: [mut holder, mut runner],
        gic,
        ..
    } = Machine::new(0)?;
    let control = Interface(1, ICC_CTLR_EL1);
    gic.set(control, gic.get(control)? | SPLIT_EOI)?;
    gic.set(Distributor(GICD_CTLR), DISTRIBUTOR_ON.into())?;
    gic.set(Distributor(IS_ACTIVE), 1)?;
    ensure!(gic.get(Distributor(IS_ACTIVE))? == 1, "it was never active");

    let linked = pending(40) | HARDWARE | SPI << 32;
    while_waiting(
        ram,
        || holder.execute(Hypervisor, &WAIT, FLAG),
        || enter(&mut runner, 0, &[linked], &TAKE, 0),
    )?;
    ensure!(gic.get(Distributor(IS_ACTIVE))? == 0, "it is still active");
    Ok(())
}
