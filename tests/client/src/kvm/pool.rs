//! Many nested guests, with `shadow_pool`.

use std::sync::atomic::{AtomicBool, Ordering};
use std::{fs, thread};

use anyhow::{Result, ensure};

use super::counts::growth;
use super::machine::Level::{Hypervisor, Nested};
use super::machine::{
    ANY_ACCESS, BLOCKS, LOAD, Machine, NEW, PAGE, Ram, STAGE_2, TABLES, TLBI_VMALLS12E1IS,
    VTTBR_EL2, Vcpu, WINDOW,
};
use super::unmap::{DROPPED, FLUSHES};

const GUESTS: u64 = 64;
const LIMIT: &str = "/sys/module/kvm_arm/parameters/max_shadow_mmus";

/// Gives each guest tables of its own, in which the window starts with a page that holds its number.
fn machine() -> Result<Machine> {
    let machine = Machine::new(0)?;
    (1..=GUESTS).for_each(|guest| give_tables(machine.ram, guest));
    Ok(machine)
}

fn give_tables(ram: Ram, guest: u64) {
    let [root, blocks, pages] = [0, 1, 2].map(|table| root_of(guest) + table * PAGE);
    ram.write(root + 8, ram.read(STAGE_2 + 8));
    ram.write(root + 16, blocks | 3);
    ram.write(blocks, ram.read(BLOCKS));
    ram.write(blocks + 8, pages | 3);
    ram.write(pages, (NEW + guest * PAGE) | ANY_ACCESS);
    ram.write(NEW + guest * PAGE, guest);
}

fn root_of(guest: u64) -> u64 {
    TABLES + guest * 4 * PAGE
}

fn each_sees_its_own(vcpu: &mut Vcpu) -> Result<()> {
    for guest in 1..=GUESTS {
        vcpu.set(VTTBR_EL2, guest << 48 | root_of(guest))?;
        let seen = vcpu.load(Nested, WINDOW)?;
        ensure!(seen == guest, "guest {guest} sees the memory of {seen}");
        // So whoever gets this shadow next seems to resume after a fault.
        ensure!(vcpu.faults(Nested, LOAD, WINDOW + PAGE)?);
    }
    Ok(())
}

/// No guest loses its shadow, and a page costs only the guest that has it.
pub fn grows() -> Result<()> {
    let Machine {
        ram,
        vcpus: [mut vcpu, _],
        ..
    } = machine()?;
    let [recycled] = growth(["shadow_recycled"], || {
        (0..2).try_for_each(|_| each_sees_its_own(&mut vcpu))
    })?;
    ensure!(recycled == 0, "{recycled} shadows were recycled");
    let cost = growth([DROPPED, FLUSHES], || ram.discard(NEW + PAGE))?;
    ensure!(cost == [1, 1], "{cost:?} pages and flushes");
    Ok(())
}

/// At the limit, shadows change hands while another vCPU invalidates them.
pub fn at_its_limit() -> Result<()> {
    let usual = fs::read(LIMIT)?;
    fs::write(LIMIT, "24")?;
    let [mut runner, mut hypervisor] = machine()?.vcpus;
    let is_done = AtomicBool::new(false);
    let recycled = thread::scope(|scope| {
        let invalidator = scope.spawn(|| {
            for guest in (1..=GUESTS)
                .cycle()
                .take_while(|_| !is_done.load(Ordering::Relaxed))
            {
                hypervisor.set(VTTBR_EL2, guest << 48 | root_of(guest))?;
                hypervisor.execute(Hypervisor, &[TLBI_VMALLS12E1IS], 0)?;
            }
            anyhow::Ok(())
        });
        let recycled = growth(["shadow_recycled"], || {
            (0..3).try_for_each(|_| each_sees_its_own(&mut runner))
        });
        is_done.store(true, Ordering::Relaxed);
        invalidator.join().expect("it does not panic").and(recycled)
    });
    fs::write(LIMIT, usual)?;
    let [recycled] = recycled?;
    ensure!(
        recycled == 3 * GUESTS - 24,
        "{recycled} shadows were recycled"
    );
    Ok(())
}
