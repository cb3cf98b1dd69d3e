//! What a nested guest does, and its hypervisor must get to hear of.

use std::fs;

use anyhow::{Context, Result, ensure};
use kvm_bindings::{kvm_userspace_memory_region, kvm_vcpu_events};

use super::machine::Level::Nested;
use super::machine::{HCR_EL2, Machine, Outcome, PAGE, VTTBR_EL2};
use crate::bar;
use crate::hypervisor::HCR;

const ILLEGAL_STATE: u64 = 0x0e;
const SYSTEM_REGISTER: u64 = 0x18;
const SERROR: u64 = 0x2f;

fn expect(class: u64, outcome: Outcome) -> Result<()> {
    let is_right = matches!(outcome, Outcome::Exception(syndrome) if syndrome >> 26 == class);
    ensure!(is_right, "{outcome:x?} is no exception of class {class:#x}");
    Ok(())
}

pub fn aarch32() -> Result<()> {
    const ENTER_USER_MODE: [u32; 3] = [
        0xd518_4000, // msr spsr_el1, x0
        0xd518_403f, // msr elr_el1, xzr
        0xd69f_03e0, // eret
    ];
    let [mut vcpu, _] = Machine::new(0)?.vcpus;
    expect(
        ILLEGAL_STATE,
        vcpu.execute(Nested, &ENTER_USER_MODE, 0x1d0)?,
    )
}

/// The emulator lacks the other three registers.
pub fn forwarding() -> Result<()> {
    const NV_AND_NV2: u64 = 1 << 42 | 1 << 45;
    let [mut vcpu, _] = Machine::new(0)?.vcpus;
    vcpu.set(HCR_EL2, HCR | NV_AND_NV2)?;
    // Of CNTP_TVAL_EL02 and CNTV_TVAL_EL02.
    for write in [0xd51d_e200, 0xd51d_e300] {
        expect(SYSTEM_REGISTER, vcpu.execute(Nested, &[write], 0)?)?;
    }
    Ok(())
}

pub fn serror() -> Result<()> {
    const AMO: u64 = 1 << 5;
    let [mut vcpu, _] = Machine::new(0)?.vcpus;
    vcpu.set(HCR_EL2, HCR | AMO)?;
    vcpu.execute(Nested, &[], 0)?;
    let mut events = kvm_vcpu_events::default();
    events.exception.serror_pending = 1;
    vcpu.fd.set_vcpu_events(&events)?;
    expect(SERROR, vcpu.go_on()?)
}

/// They end the VM, as tables outside any slot do. A walk that read the device would go on.
pub fn tables_in_a_bar() -> Result<()> {
    const PLACE: u64 = 0x1000_0000;
    let devices = fs::read_dir("/sys/bus/pci/devices")?.flatten();
    let mut tables = devices.map(|device| device.path().join("resource1"));
    let (registers, _) = bar::map(
        &tables
            .find(|path| path.exists())
            .context("there is no BAR")?,
    )?;
    let Machine {
        vm,
        vcpus: [mut vcpu, _],
        ..
    } = Machine::new(0)?;
    let slot = kvm_userspace_memory_region {
        slot: 1,
        flags: 0,
        guest_phys_addr: PLACE,
        memory_size: PAGE,
        userspace_addr: registers as u64,
    };
    // SAFETY: the mapping has at least a page, and is never freed.
    unsafe { vm.set_user_memory_region(slot) }?;
    vcpu.set(VTTBR_EL2, PLACE)?;
    let outcome = vcpu.execute(Nested, &[], 0);
    let errno = outcome.as_ref().err().and_then(|it| it.downcast_ref());
    ensure!(
        errno == Some(&kvm_ioctls::Error::new(libc::EFAULT)),
        "KVM has read the device: {outcome:x?}"
    );
    Ok(())
}
