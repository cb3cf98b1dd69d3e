//! The in-kernel GICv3: where a guest finds its registers, and how a VMM reaches them.

use anyhow::{Context, Result};
use kvm_bindings::{
    KVM_DEV_ARM_VGIC_CTRL_INIT, KVM_DEV_ARM_VGIC_GRP_ADDR, KVM_DEV_ARM_VGIC_GRP_CPU_SYSREGS,
    KVM_DEV_ARM_VGIC_GRP_CTRL, KVM_DEV_ARM_VGIC_GRP_DIST_REGS, KVM_DEV_ARM_VGIC_GRP_REDIST_REGS,
    KVM_VGIC_V3_ADDR_TYPE_DIST, KVM_VGIC_V3_ADDR_TYPE_REDIST, kvm_create_device, kvm_device_attr,
    kvm_device_type_KVM_DEV_TYPE_ARM_VGIC_V3,
};
use kvm_ioctls::{DeviceFd, VmFd};

use super::registers::system_register;

/// The virtual timer's interrupt.
pub const TIMER: usize = 27;

/// The distributor is at address 0.
pub const GICD_CTLR: u64 = 0;
/// Its value with affinity routing and group 1.
pub const DISTRIBUTOR_ON: u32 = 0x12;
/// KVM ignores a VMM's groups until it has written this.
pub const GICD_IIDR: u64 = 8;

pub const ICC_CTLR_EL1: u64 = system_register(0, 12, 12, 4);
pub const ICC_PMR_EL1: u64 = system_register(0, 4, 6, 0);
pub const ICC_IGRPEN1_EL1: u64 = system_register(0, 12, 12, 7);
pub const ICC_AP1R0_EL1: u64 = system_register(0, 12, 9, 0);

const FRAME: u64 = 1 << 16;
const REDISTRIBUTORS: u64 = FRAME;

// Offsets in a redistributor. Its second frame describes the SGIs and PPIs.
pub const IGROUPR: u64 = FRAME + 0x80;
pub const ISENABLER: u64 = FRAME + 0x100;
pub const ICENABLER: u64 = FRAME + 0x180;
pub const ISPENDR: u64 = FRAME + 0x200;
pub const ISACTIVER: u64 = FRAME + 0x300;
pub const ICACTIVER: u64 = FRAME + 0x380;
pub const IPRIORITYR: u64 = FRAME + 0x400;

/// The address of a register in a vCPU's redistributor.
pub fn redistributor(vcpu: usize, offset: u64) -> u64 {
    REDISTRIBUTORS + vcpu as u64 * 2 * FRAME + offset
}

/// What a sender writes to `ICC_SGI1R_EL1`.
pub fn sgi(intid: usize, targets: &[usize]) -> u64 {
    (targets.iter()).fold((intid as u64) << 24, |value, vcpu| value | 1 << vcpu)
}

#[derive(Clone, Copy, Debug)]
pub enum Register {
    Distributor(u64),
    /// Of this vCPU, by offset.
    Redistributor(usize, u64),
    /// Of this vCPU, by its ID as a system register.
    Interface(usize, u64),
}

impl Register {
    fn attribute(self, value: *const u64) -> kvm_device_attr {
        let (group, vcpu, name) = match self {
            Self::Distributor(at) => (KVM_DEV_ARM_VGIC_GRP_DIST_REGS, 0, at),
            Self::Redistributor(vcpu, at) => (KVM_DEV_ARM_VGIC_GRP_REDIST_REGS, vcpu, at),
            Self::Interface(vcpu, id) => (KVM_DEV_ARM_VGIC_GRP_CPU_SYSREGS, vcpu, id & 0xffff),
        };
        kvm_device_attr {
            flags: 0,
            group,
            attr: (vcpu as u64) << 32 | name,
            addr: value as u64,
        }
    }
}

/// KVM refuses every access while a vCPU is in `KVM_RUN`.
pub struct Gic(DeviceFd);

impl Gic {
    pub fn new(vm: &VmFd) -> Result<Self> {
        let device = create_device(vm, kvm_device_type_KVM_DEV_TYPE_ARM_VGIC_V3)?;
        let addresses = [
            (KVM_VGIC_V3_ADDR_TYPE_DIST, GICD_CTLR),
            (KVM_VGIC_V3_ADDR_TYPE_REDIST, REDISTRIBUTORS),
        ];
        set_up(&device, &addresses)?;
        Ok(Self(device))
    }

    pub fn get(&self, register: Register) -> Result<u64> {
        let mut value = 0;
        // SAFETY: the attribute points to `value`, and no register is larger.
        unsafe { (self.0).get_device_attr(&mut register.attribute(&raw mut value)) }
            .with_context(|| format!("cannot read {register:x?}"))?;
        Ok(value)
    }

    pub fn set(&self, register: Register, value: u64) -> Result<()> {
        (self
            .0
            .set_device_attr(&register.attribute(&raw const value)))
        .with_context(|| format!("cannot write {value:#x} to {register:x?}"))
    }
}

pub fn create_device(vm: &VmFd, type_: u32) -> Result<DeviceFd> {
    Ok(vm.create_device(&mut kvm_create_device {
        type_,
        ..Default::default()
    })?)
}

/// Gives a part of the GIC its addresses, and initialises it.
pub fn set_up(device: &DeviceFd, addresses: &[(u32, u64)]) -> Result<()> {
    let addresses = addresses
        .iter()
        .map(|(name, value)| (KVM_DEV_ARM_VGIC_GRP_ADDR, *name, *value));
    for (group, name, value) in
        addresses.chain([(KVM_DEV_ARM_VGIC_GRP_CTRL, KVM_DEV_ARM_VGIC_CTRL_INIT, 0)])
    {
        device.set_device_attr(&kvm_device_attr {
            flags: 0,
            group,
            attr: name.into(),
            addr: &raw const value as u64,
        })?;
    }
    Ok(())
}
