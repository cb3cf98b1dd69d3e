//! The shadow stage 2, which a guest hypervisor sees as its guest's TLB.

use std::fs::File;
use std::io::Read;
use std::os::fd::{AsRawFd, FromRawFd};
use std::thread;

use anyhow::{Result, ensure};
use kvm_bindings::KVM_MEM_LOG_DIRTY_PAGES;
use nix::errno::Errno;

use super::machine::Level::{Hypervisor, Nested};
use super::machine::{BLOCK, Machine, Outcome, PAGE, Ram, STAGE_2, VTTBR_EL2, Vcpu};
use crate::hypervisor::RAM;

/// A block of the nested guest's, and two of its hypervisor's that can lie behind it.
const WINDOW: u64 = RAM + BLOCK;
const OLD: u64 = RAM + 2 * BLOCK;
const NEW: u64 = RAM + 3 * BLOCK;

/// `ldr x0, [x0]`
const LOAD: u32 = 0xf940_0000;
/// `str x0, [x0]`
const STORE: u32 = 0xf900_0000;
const TLBI_IPAS2E1IS: u32 = 0xd50c_8020;
const TLBI_RIPAS2E1IS: u32 = 0xd50c_8040;

/// Only `NEW` holds anything but zeros, and the window leads to `OLD`.
fn machine() -> Result<Machine> {
    let machine = Machine::new(0)?;
    (0..8).for_each(|page| machine.ram.write(NEW + page * PAGE, 1_u64));
    machine.ram.map_block(WINDOW, OLD);
    Ok(machine)
}

fn sees_new(vcpu: &mut Vcpu, address: u64) -> Result<bool> {
    let outcome = vcpu.execute(Nested, &[LOAD], address)?;
    ensure!(matches!(outcome, Outcome::Done(_)), "{outcome:x?}");
    Ok(outcome == Outcome::Done(1))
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
    let mut faults = hold_faults(ram, OLD)?;
    let reader = thread::spawn(move || sees_new(&mut reader, WINDOW));
    faults.read_exact(&mut [0; 32])?;
    ram.map_block(WINDOW, NEW);
    hypervisor.execute(Hypervisor, &[TLBI_IPAS2E1IS], WINDOW / PAGE)?;
    drop(faults);
    let has_retried = reader.join().expect("it does not panic")?;
    ensure!(
        has_retried,
        "the guest read a page that had been taken back"
    );
    Ok(())
}

/// Until the userfaultfd that this returns is closed, a fault on the page at `address` waits.
fn hold_faults(ram: Ram, address: u64) -> Result<File> {
    const UFFDIO_API: u64 = 0xc018_aa3f;
    const UFFDIO_REGISTER: u64 = 0xc020_aa00;
    // SAFETY: the call takes only flags.
    let number = Errno::result(unsafe { libc::syscall(libc::SYS_userfaultfd, 0) })?;
    // SAFETY: the descriptor is new, and nothing else owns it.
    let faults = unsafe { File::from_raw_fd(number.try_into()?) };
    let missing_page = [ram.host_address(address) as u64, PAGE, 1, 0];
    for (request, mut words) in [
        (UFFDIO_API, [0xaa, 0, 0, 0]),
        (UFFDIO_REGISTER, missing_page),
    ] {
        // SAFETY: neither request's structure is longer than these words.
        Errno::result(unsafe { libc::ioctl(faults.as_raw_fd(), request, &raw mut words) })?;
    }
    Ok(faults)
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
