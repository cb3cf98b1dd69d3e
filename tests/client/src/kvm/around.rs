//! The pages that `fault_around` and `shadow_around` map ahead of their faults.

use std::thread;

use anyhow::{Result, ensure};
use kvm_bindings::{KVM_MEM_LOG_DIRTY_PAGES, KVM_MEM_READONLY, kvm_userspace_memory_region};

use super::counts::growth;
use super::held_page::HeldPage;
use super::machine::Level::{Hypervisor, Nested};
use super::machine::{
    ANY_ACCESS, BLOCK, LOAD, Machine, NEW, OLD, PAGE, STORE, TABLES, TLBI_VMALLS12E1IS, VTCR_EL2,
    WINDOW,
};
use crate::hypervisor::{RAM, VTCR};

/// The fault with which each piece of code reports its result.
const REPORT: u64 = 1;

const WRITABLE: u64 = 1 << 7;
const ACCESSED: u64 = 1 << 10;
/// The processor sets [`ACCESSED`] by itself.
const VTCR_HA: u64 = 1 << 21;

/// Those that are resident are mapped, and no other is allocated.
pub fn resident() -> Result<()> {
    let Machine {
        ram,
        vcpus: [mut vcpu, _],
        ..
    } = Machine::new(0)?;
    ram.fill(OLD, 8, 1);
    vcpu.load(Hypervisor, RAM)?;
    let [ahead] = growth(["pages_mapped_ahead"], || {
        vcpu.execute(Hypervisor, &[STORE], OLD).map(drop)
    })?;
    ensure!(ahead == 7, "{ahead} pages were mapped ahead, not 7");
    ram.discard(OLD + 3 * PAGE)?;
    let found = [
        vcpu.load(Hypervisor, OLD + 2 * PAGE)?,
        vcpu.load(Hypervisor, OLD + 3 * PAGE)?,
    ];
    ensure!(found == [1, 0], "the guest reads {found:?}");
    Ok(())
}

pub fn logged() -> Result<()> {
    let Machine {
        vm,
        ram,
        vcpus: [mut vcpu, _],
        ..
    } = Machine::new(KVM_MEM_LOG_DIRTY_PAGES)?;
    ram.map_block(WINDOW, NEW);
    for (level, address, behind) in [(Hypervisor, OLD, OLD), (Nested, WINDOW, NEW)] {
        ram.fill(behind, 16, 1);
        vcpu.load(level, address)?;
        vcpu.execute(level, &[STORE], address + 3 * PAGE)?;
        let log = vm.get_dirty_log(0, 16 << 20)?[usize::try_from((behind - RAM) / PAGE / 64)?];
        ensure!(log == 1 << 3, "the log has {log:#b}");
    }
    Ok(())
}

/// Two pages are writable and two read-only. The VMM's memory goes on beyond them.
pub fn slots() -> Result<()> {
    const START: u64 = RAM + 8 * BLOCK;
    let Machine {
        vm,
        ram,
        vcpus: [mut vcpu, _],
        ..
    } = Machine::new(0)?;
    ram.fill(OLD, 16, 1);
    for (slot, flags, offset) in [(1, 0, 0), (2, KVM_MEM_READONLY, 2 * PAGE)] {
        let region = kvm_userspace_memory_region {
            slot,
            flags,
            guest_phys_addr: START + offset,
            memory_size: 2 * PAGE,
            userspace_addr: ram.host_address(OLD + offset) as u64,
        };
        // SAFETY: it is a part of a mapping that is never freed.
        unsafe { vm.set_user_memory_region(region) }?;
    }
    ram.map_block(WINDOW, START);
    for (level, start) in [(Hypervisor, START), (Nested, WINDOW)] {
        vcpu.load(level, start)?;
        for (page, is_ram) in [(1, true), (2, false), (4, false)] {
            let reaches_vmm = vcpu.faults(level, STORE, start + page * PAGE)?;
            ensure!(reaches_vmm != is_ram, "page {page} is not as its slot says");
        }
    }
    Ok(())
}

/// Each neighbour in a shadow follows its own descriptor, and looking at it leaves no trace.
pub fn descriptors() -> Result<()> {
    let Machine {
        ram,
        vcpus: [mut vcpu, _],
        ..
    } = Machine::new(0)?;
    ram.fill(OLD, 16, 0);
    ram.fill(NEW, 1, 1);
    let unused = (OLD + 2 * PAGE) | ANY_ACCESS & !ACCESSED;
    let entries = [
        OLD | ANY_ACCESS,
        (OLD + PAGE) | ANY_ACCESS & !WRITABLE,
        unused,
        0,
        NEW | ANY_ACCESS,
    ];
    (TABLES..)
        .step_by(8)
        .zip(entries)
        .for_each(|(at, entry)| ram.write(at, entry));
    ram.map_table(WINDOW, TABLES);
    vcpu.set(VTCR_EL2, VTCR | VTCR_HA)?;
    vcpu.load(Nested, WINDOW)?;
    ensure!(
        ram.read(TABLES + 16) == unused,
        "a neighbour got the access flag"
    );
    let [faults] = growth(["shadow_fault"], || {
        ensure!(
            vcpu.load(Nested, WINDOW + 4 * PAGE)? == 1,
            "a neighbour is another page"
        );
        Ok(())
    })?;
    ensure!(faults == REPORT, "a neighbour was not mapped ahead");
    ensure!(
        vcpu.faults(Nested, STORE, WINDOW + PAGE)?,
        "a neighbour is writable"
    );
    ensure!(
        vcpu.faults(Nested, LOAD, WINDOW + 3 * PAGE)?,
        "an invalid neighbour is mapped"
    );
    Ok(())
}

/// What the hypervisor has mapped for a fault is in the shadow when the guest resumes.
pub fn resume() -> Result<()> {
    let Machine {
        ram,
        vcpus: [mut vcpu, _],
        ..
    } = Machine::new(0)?;
    ram.fill(NEW, 1, 1);
    ram.map_table(WINDOW, TABLES);
    ensure!(vcpu.faults(Nested, LOAD, WINDOW)?);
    ram.write(TABLES, NEW | ANY_ACCESS);
    let [faults] = growth(["shadow_fault"], || {
        ensure!(vcpu.load(Nested, WINDOW)? == 1);
        Ok(())
    })?;
    ensure!(faults == REPORT, "the page has faulted a second time");
    Ok(())
}

/// That fill reads a table which the hypervisor replaces meanwhile.
pub fn racing_tlbi() -> Result<()> {
    let Machine {
        ram,
        vcpus: [mut reader, mut hypervisor],
        ..
    } = Machine::new(0)?;
    ram.fill(OLD, 1, 0);
    ram.fill(NEW, 1, 1);
    ensure!(reader.faults(Nested, LOAD, WINDOW)?);
    let mut table = HeldPage::new(ram, TABLES)?;
    ram.map_table(WINDOW, TABLES);
    let reader = thread::spawn(move || reader.load(Nested, WINDOW));
    table.await_use()?;
    ram.map_block(WINDOW, NEW);
    hypervisor.execute(Hypervisor, &[TLBI_VMALLS12E1IS], 0)?;
    table.release_with(&[OLD | ANY_ACCESS; 512])?;
    let value = reader.join().expect("it does not panic")?;
    ensure!(value == 1, "the guest read a page that had been taken back");
    Ok(())
}
