//! An ITS with one LPI of vCPU 0's, which KVM may offer straight to that vCPU's nested guest.

use anyhow::Result;
use kvm_bindings::{
    KVM_IRQ_ROUTING_MSI, KVM_MSI_VALID_DEVID, KVM_VGIC_ITS_ADDR_TYPE, KvmIrqRouting,
    kvm_device_attr, kvm_device_type_KVM_DEV_TYPE_ARM_VGIC_ITS, kvm_irq_routing_entry,
};
use kvm_ioctls::{DeviceFd, VmFd};
use vmm_sys_util::eventfd::EventFd;

use super::gic::{create_device, redistributor, set_up};
use super::machine::Level::{Hypervisor, Nested};
use super::machine::{Ram, TABLES, Vcpu};
use super::owner::TAKE;
use super::registers::x;
use crate::hypervisor::SERIAL;

const BASE: u32 = 1 << 24;
const TRANSLATER: u32 = BASE + 0x1_0040;
/// Its number, to the hypervisor and to the nested guest.
const LPI: u64 = 8192;
const KVM_ARM_VM_DIRECT_LPI: u32 = 0x4e56;

/// Spins until the LPI is the most urgent interrupt.
pub const AWAIT_LPI: [u32; 4] = [
    0xd503_203f, // yield
    0xd538_cc41, // mrs x1, icc_hppir1_el1
    0xf140_083f, // cmp x1, #8192
    0x54ff_ffa1, // b.ne .-12
];

pub fn create(vm: &VmFd) -> Result<DeviceFd> {
    let its = create_device(vm, kvm_device_type_KVM_DEV_TYPE_ARM_VGIC_ITS)?;
    set_up(&its, &[(KVM_VGIC_ITS_ADDR_TYPE, BASE.into())])?;
    Ok(its)
}

/// Has the hypervisor map event 0 of device 0 to the LPI.
pub fn map_lpi(ram: Ram, vcpu: &mut Vcpu) -> Result<()> {
    const VALID: u64 = 1 << 63;
    const STORE: u32 = 0xf900_0001; // str x1, [x0]
    const STORE_WORD: u32 = 0xb900_0001; // str w1, [x0]
    let [properties, pending, devices, collections, events, queue] =
        [0, 1, 2, 3, 4, 5].map(|index| TABLES + (index << 16));
    ram.write(properties, 0xa3_u8);
    // MAPD, MAPC and MAPTI
    let commands: [[u64; 4]; 3] = [
        [8, 0, VALID | events, 0],
        [9, 0, VALID, 0],
        [10, LPI << 32, 0, 0],
    ];
    ram.write(queue, commands);
    let its = |offset| u64::from(BASE) + offset;
    for (store, address, value) in [
        (STORE, redistributor(0, 0x70), properties | 13),
        (STORE, redistributor(0, 0x78), pending),
        (STORE_WORD, redistributor(0, 0), 1),
        (STORE, its(0x100), VALID | devices),
        (STORE, its(0x108), VALID | collections),
        (STORE, its(0x80), VALID | queue),
        (STORE_WORD, its(0), 1),
        (STORE, its(0x88), size_of_val(&commands) as u64),
    ] {
        vcpu.set(x(1), value)?;
        vcpu.execute(Hypervisor, &[store], address)?;
    }
    Ok(())
}

/// Makes the nested guest, whose affinity this is, the LPI's owner. It is its most urgent interrupt.
pub fn route_to_nested(vm: &VmFd, vcpu: &mut Vcpu, affinity: u64) -> Result<()> {
    // struct kvm_arm_direct_lpi
    let slot = [
        affinity << 32 | 0x80 << 16 | LPI,
        SERIAL,
        TRANSLATER.into(),
        0,
    ];
    vm.set_device_attr(&kvm_device_attr {
        group: KVM_ARM_VM_DIRECT_LPI,
        addr: &raw const slot as u64,
        ..Default::default()
    })?;
    // Its report rings the doorbell.
    vcpu.execute(Nested, &[], 0).map(drop)
}

/// What raises the LPI. KVM only offers one that comes this way, and that it has delivered before.
pub fn irqfd(vm: &VmFd, vcpu: &mut Vcpu) -> Result<EventFd> {
    let mut entry = kvm_irq_routing_entry {
        type_: KVM_IRQ_ROUTING_MSI,
        flags: KVM_MSI_VALID_DEVID,
        ..Default::default()
    };
    entry.u.msi.address_lo = TRANSLATER;
    vm.set_gsi_routing(&KvmIrqRouting::from_entries(&[entry])?)?;
    let event = EventFd::new(0)?;
    vm.register_irqfd(&event, 0)?;
    event.write(1)?;
    vcpu.execute(Hypervisor, &[&AWAIT_LPI[..], &TAKE].concat(), 0)?;
    Ok(event)
}
