//! Starts a new vCPU inside its own guest, as a VMM does that restores one and trusts KVM.

use std::mem::offset_of;

use anyhow::{Context, Result, bail};
use kvm_bindings::{
    KVM_ARM_VCPU_HAS_EL2, KVM_DEV_ARM_VGIC_CTRL_INIT, KVM_DEV_ARM_VGIC_GRP_ADDR,
    KVM_DEV_ARM_VGIC_GRP_CTRL, KVM_REG_ARM_CORE, KVM_REG_ARM64, KVM_REG_SIZE_U64,
    KVM_VGIC_V3_ADDR_TYPE_DIST, KVM_VGIC_V3_ADDR_TYPE_REDIST, kvm_create_device, kvm_device_attr,
    kvm_device_type_KVM_DEV_TYPE_ARM_VGIC_V3, kvm_userspace_memory_region, kvm_vcpu_init,
    user_pt_regs,
};
use kvm_ioctls::{Kvm, VcpuExit, VmFd};

use crate::hypervisor::{
    HCR, HYPERVISOR_IMAGE, IMAGE_SIZE, NESTED_ENTRY, NESTED_PSTATE, RAM, SERIAL, STAGE_2, VTCR,
};

const HCR_EL2: u64 = 0x6030_0000_0013_e088;
const VTTBR_EL2: u64 = 0x6030_0000_0013_e108;
const VTCR_EL2: u64 = 0x6030_0000_0013_e10a;

#[repr(align(4096))]
struct Pages([u8; IMAGE_SIZE]);

fn core_register(offset: usize) -> u64 {
    KVM_REG_ARM64 | KVM_REG_SIZE_U64 | u64::from(KVM_REG_ARM_CORE) | (offset as u64 / 4)
}

fn add_gic(vm: &VmFd) -> Result<()> {
    let gic = vm.create_device(&mut kvm_create_device {
        type_: kvm_device_type_KVM_DEV_TYPE_ARM_VGIC_V3,
        ..Default::default()
    })?;
    for (group, name, value) in [
        (KVM_DEV_ARM_VGIC_GRP_ADDR, KVM_VGIC_V3_ADDR_TYPE_DIST, 0_u64),
        (
            KVM_DEV_ARM_VGIC_GRP_ADDR,
            KVM_VGIC_V3_ADDR_TYPE_REDIST,
            1 << 16,
        ),
        (KVM_DEV_ARM_VGIC_GRP_CTRL, KVM_DEV_ARM_VGIC_CTRL_INIT, 0),
    ] {
        gic.set_device_attr(&kvm_device_attr {
            flags: 0,
            group,
            attr: name.into(),
            addr: &raw const value as u64,
        })?;
    }
    Ok(())
}

pub fn run() -> Result<()> {
    let vm = Kvm::new()?.create_vm()?;
    let pages = Box::leak(Box::new(Pages(HYPERVISOR_IMAGE)));
    let slot = kvm_userspace_memory_region {
        guest_phys_addr: RAM,
        memory_size: IMAGE_SIZE as u64,
        userspace_addr: pages.0.as_mut_ptr() as u64,
        ..Default::default()
    };
    // SAFETY: the pages have that size, are never freed, and only the guest uses them.
    unsafe { vm.set_user_memory_region(slot) }?;

    let mut vcpu = vm.create_vcpu(0)?;
    let mut init = kvm_vcpu_init::default();
    vm.get_preferred_target(&mut init)?;
    init.features[0] = 1 << KVM_ARM_VCPU_HAS_EL2;
    vcpu.vcpu_init(&init)?;
    add_gic(&vm).context("cannot create the GIC")?;
    for (id, value) in [
        (HCR_EL2, HCR),
        (VTCR_EL2, VTCR),
        (VTTBR_EL2, RAM + STAGE_2),
        (core_register(offset_of!(user_pt_regs, pc)), NESTED_ENTRY),
        (
            core_register(offset_of!(user_pt_regs, pstate)),
            NESTED_PSTATE,
        ),
    ] {
        vcpu.set_one_reg(id, &value.to_le_bytes())?;
    }
    match vcpu.run() {
        Ok(VcpuExit::MmioWrite(SERIAL, b"L")) => Ok(()),
        other => bail!("the nested guest did not find its code: {other:?}"),
    }
}
