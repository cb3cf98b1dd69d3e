//! The shadow stage 2, which a guest hypervisor sees as its guest's TLB.

use std::thread;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use kvm_bindings::KVM_MEM_LOG_DIRTY_PAGES;
use nix::sys::mman::MmapAdvise;

use super::held_page::HeldPage;
use super::machine::Level::{Hypervisor, Nested};
use super::machine::{
    ANY_ACCESS, BLOCK, BLOCKS, LOAD, Machine, NEW, OLD, Outcome, PAGE, STAGE_2, STORE, TABLES,
    TLBI_IPAS2E1IS, VTCR_EL2, VTTBR_EL2, Vcpu, WINDOW,
};
use crate::hypervisor::{RAM, VTCR};

const TLBI_RIPAS2E1IS: u32 = 0xd50c_8040;

/// Only `NEW` holds anything but zeros, and the window leads to `OLD`.
fn machine() -> Result<Machine> {
    let machine = Machine::new(0)?;
    machine.ram.fill(NEW, 8, 1);
    machine.ram.map_block(WINDOW, OLD);
    Ok(machine)
}

fn sees_new(vcpu: &mut Vcpu, address: u64) -> Result<bool> {
    Ok(vcpu.load(Nested, address)? == 1)
}

/// Or the fault that [`start_nested`] looks for would hide the one at hand.
fn start_as_hypervisor(vcpu: &mut Vcpu) -> Result<()> {
    vcpu.execute(Hypervisor, &[], 0).map(drop)
}

/// As a VMM does that restores a vCPU and trusts KVM.
pub fn start_nested() -> Result<()> {
    let Machine {
        ram,
        vcpus: [mut vcpu, _],
        ..
    } = machine()?;
    ram.map_block(WINDOW, NEW);
    ensure!(
        sees_new(&mut vcpu, WINDOW)?,
        "it ran in its hypervisor's memory"
    );
    Ok(())
}

pub fn racing_tlbi() -> Result<()> {
    let Machine {
        ram,
        vcpus: [mut reader, mut hypervisor],
        ..
    } = machine()?;
    start_as_hypervisor(&mut reader)?;
    let mut page = HeldPage::new(ram, OLD)?;
    let reader = thread::spawn(move || sees_new(&mut reader, WINDOW));
    page.await_use()?;
    ram.map_block(WINDOW, NEW);
    hypervisor.execute(Hypervisor, &[TLBI_IPAS2E1IS], WINDOW / PAGE)?;
    drop(page);
    let has_retried = reader.join().expect("it does not panic")?;
    ensure!(
        has_retried,
        "the guest read a page that had been taken back"
    );
    Ok(())
}

/// The host maps a page that has only been read to its own page of zeros, read-only.
pub fn stale_permissions() -> Result<()> {
    let Machine {
        ram,
        vcpus: [mut vcpu, _],
        ..
    } = machine()?;
    start_as_hypervisor(&mut vcpu)?;
    ensure!(!sees_new(&mut vcpu, WINDOW)?);
    ram.map_block(WINDOW, NEW);
    vcpu.execute(Nested, &[STORE], WINDOW)?;
    ensure!(
        (ram.read(OLD), ram.read(NEW)) == (0, WINDOW),
        "the guest wrote to a page that the host had mapped read-only"
    );
    Ok(())
}

/// Each gives the hypervisor a translation fault at level 0, and leaves it running.
pub fn bad_vtcr() -> Result<()> {
    const T0SZ: u64 = 0x3f;
    const SL0: u64 = 3 << 6;
    const STARTS_AT_LEVEL_0: u64 = 2 << 6;
    const FAULT_STATUS: u64 = 0x3f;
    const TRANSLATION_FAULT_AT_LEVEL_0: u64 = 4;
    for vtcr in [VTCR & !SL0 | STARTS_AT_LEVEL_0, VTCR & !T0SZ, VTCR | T0SZ] {
        let [mut vcpu, _] = machine()?.vcpus;
        vcpu.set(VTCR_EL2, vtcr)?;
        let Outcome::Exception(syndrome) = vcpu.execute(Nested, &[LOAD], WINDOW)? else {
            bail!("the walk succeeds with {vtcr:#x}");
        };
        ensure!(
            syndrome & FAULT_STATUS == TRANSLATION_FAULT_AT_LEVEL_0,
            "{vtcr:#x} gives the syndrome {syndrome:#x}"
        );
    }
    Ok(())
}

/// Blocks are split without a TLBI, so permission faults need new tables. KVM warns if it has none.
pub fn stale_blocks() -> Result<()> {
    const READ_ONLY_BLOCK: u64 = 0x77d;
    let Machine {
        ram,
        vcpus: [mut vcpu, _],
        ..
    } = Machine::new(0)?;
    ram.advise(OLD, BLOCK, MmapAdvise::MADV_HUGEPAGE)?;
    ram.fill(OLD, 1, 0);
    ram.write(TABLES, OLD | ANY_ACCESS);
    for block in 1..64 {
        ram.write(BLOCKS + block * 8, OLD | READ_ONLY_BLOCK);
        vcpu.load(Nested, RAM + block * BLOCK)?;
    }
    for address in (1..64).map(|block| RAM + block * BLOCK) {
        ram.map_table(address, TABLES);
        vcpu.execute(Nested, &[STORE], address)?;
        ensure!(ram.read(OLD) == address, "a write is lost");
    }
    Ok(())
}

/// Not a fault of KVM's, but one that `shadow_check_ms` must warn of.
pub fn missing_tlbi() -> Result<()> {
    let Machine {
        ram,
        vcpus: [mut vcpu, _],
        ..
    } = machine()?;
    sees_new(&mut vcpu, WINDOW)?;
    ram.map_block(WINDOW, NEW);
    thread::sleep(Duration::from_millis(50));
    sees_new(&mut vcpu, WINDOW).map(drop)
}

pub fn range_tlbi() -> Result<()> {
    let Machine {
        ram,
        vcpus: [mut vcpu, _],
        ..
    } = machine()?;
    start_as_hypervisor(&mut vcpu)?;
    let beyond = WINDOW + 5 * PAGE;
    ensure!(!sees_new(&mut vcpu, beyond)?);
    ram.map_block(WINDOW, NEW);
    // Two pages of 4 KiB.
    vcpu.execute(Hypervisor, &[TLBI_RIPAS2E1IS], (1 << 46) | (WINDOW / PAGE))?;
    ensure!(sees_new(&mut vcpu, beyond)?, "a part of the block stayed");
    Ok(())
}

/// What the guest still sees after a change without a TLBI has stayed in the shadow.
pub fn unsized_tlbi() -> Result<()> {
    let Machine {
        ram,
        vcpus: [mut vcpu, _],
        ..
    } = machine()?;
    start_as_hypervisor(&mut vcpu)?;
    sees_new(&mut vcpu, WINDOW)?;
    ram.map_block(WINDOW, NEW);
    vcpu.execute(Hypervisor, &[TLBI_IPAS2E1IS], (RAM + 7 * BLOCK) / PAGE)?;
    ensure!(
        !sees_new(&mut vcpu, WINDOW)?,
        "a TLBI of another block has removed this one"
    );
    Ok(())
}

/// Upstream keeps four for two vCPUs.
pub fn many_shadows() -> Result<()> {
    let Machine {
        ram,
        vcpus: [mut vcpu, _],
        ..
    } = machine()?;
    for target in [OLD, NEW] {
        ram.map_block(WINDOW, target);
        for vmid in 1..=12 {
            vcpu.set(VTTBR_EL2, vmid << 48 | STAGE_2)?;
            ensure!(
                !sees_new(&mut vcpu, WINDOW)?,
                "the shadow of VMID {vmid} was emptied"
            );
        }
    }
    Ok(())
}

/// It takes a TLB with VMIDs to fail, which the emulator lacks and a host's KVM is.
pub fn nested_writes() -> Result<()> {
    let Machine {
        vm,
        ram,
        vcpus: [mut vcpu, _],
        ..
    } = Machine::new(KVM_MEM_LOG_DIRTY_PAGES)?;
    ram.map_block(WINDOW, OLD);
    for round in 1..=3 {
        vcpu.execute(Nested, &[STORE], WINDOW)?;
        let log = vm.get_dirty_log(0, 16 << 20)?;
        let is_logged = log[usize::try_from((OLD - RAM) / PAGE / 64)?] & 1 == 1;
        ensure!(is_logged, "write {round} is not in the log");
    }
    Ok(())
}
