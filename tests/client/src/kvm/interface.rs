//! What KVM shows a VMM.

use anyhow::{Result, ensure};
use kvm_bindings::{KVM_DEV_ARM_VGIC_GRP_ITS_REGS, kvm_device_attr};

use super::its;
use super::machine::Level::Hypervisor;
use super::machine::{HCR_EL2, Machine};
use super::registers::system_register;
use crate::hypervisor::HCR;

/// Of features that a VM with EL2 is not offered.
pub fn reserved_bits() -> Result<()> {
    const ID_AA64MMFR0_EL1: u64 = system_register(0, 0, 7, 0);
    const TCR_EL2: u64 = system_register(4, 2, 0, 2);
    const DS: u64 = 1 << 59;
    const NV1: u64 = 1 << 43;
    let [mut vcpu, _] = Machine::new(0)?.vcpus;
    vcpu.execute(Hypervisor, &[], 0)?;
    vcpu.set(TCR_EL2, DS)?;
    vcpu.set(HCR_EL2, HCR | NV1)?;
    let granule_4k = vcpu.get(ID_AA64MMFR0_EL1)? >> 28 & 0xf;
    let found = [
        granule_4k,
        vcpu.get(TCR_EL2)? & DS,
        vcpu.get(HCR_EL2)? & NV1,
    ];
    ensure!(found == [0; 3], "LPA2, DS and NV1 are {found:x?}");
    Ok(())
}

pub fn its_offsets() -> Result<()> {
    let its = its::create(&Machine::new(0)?.vm)?;
    let exists = |attr| {
        let group = KVM_DEV_ARM_VGIC_GRP_ITS_REGS;
        (its.has_device_attr(&kvm_device_attr {
            group,
            attr,
            ..Default::default()
        }))
        .is_ok()
    };
    ensure!(exists(0) && !exists(1 << 32), "GITS_CTLR is not at 0 alone");
    Ok(())
}

/// Those of direct I/O.
pub fn capabilities() -> Result<()> {
    let vm = Machine::new(0)?.vm;
    let found = [0x4e56, 0x4e57].map(|number| vm.check_extension_raw(number));
    ensure!(found.iter().all(|it| *it > 0), "they are {found:?}");
    Ok(())
}
