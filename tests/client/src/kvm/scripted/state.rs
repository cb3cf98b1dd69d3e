//! Copies all the state that the program uses from one stopped VM to a new one.

use std::mem::offset_of;

use anyhow::Result;
use kvm_bindings::kvm_regs;

use super::vm::{VBAR_EL1, Vm};
use crate::kvm::gic::Register::{Distributor, Interface, Redistributor};
use crate::kvm::gic::{
    GICD_CTLR, GICD_IIDR, ICC_AP1R0_EL1, ICC_CTLR_EL1, ICC_IGRPEN1_EL1, ICC_PMR_EL1, IGROUPR,
    IPRIORITYR, ISACTIVER, ISENABLER, ISPENDR,
};
use crate::kvm::machine::{PC, PSTATE};
use crate::kvm::registers::{core_register, system_register, x};

/// KVM's ABI swaps the encodings of these two.
const CNTV_CVAL_EL0: u64 = system_register(3, 14, 0, 2);
const CNTVCT_EL0: u64 = system_register(3, 14, 3, 2);

const REGISTERS: [u64; 7] = [
    PC,
    PSTATE,
    VBAR_EL1,
    core_register(offset_of!(kvm_regs, elr_el1)),
    core_register(offset_of!(kvm_regs, spsr)),
    CNTV_CVAL_EL0,
    system_register(3, 14, 3, 1), // CNTV_CTL_EL0
];

pub fn copy(old: &Vm, new: &Vm) -> Result<()> {
    let copy_gic = |register| new.gic.set(register, old.gic.get(register)?);
    copy_gic(Distributor(GICD_IIDR))?;
    copy_gic(Distributor(GICD_CTLR))?;
    for (vcpu, (from, to)) in old.vcpus.iter().zip(&new.vcpus).enumerate() {
        for id in (0..31).map(x).chain(REGISTERS) {
            to.set(id, from.get(id)?)?;
        }
        let priorities = (IPRIORITYR..IPRIORITYR + 32).step_by(4);
        for offset in priorities.chain([IGROUPR, ISENABLER, ISPENDR, ISACTIVER]) {
            copy_gic(Redistributor(vcpu, offset))?;
        }
        for id in [ICC_CTLR_EL1, ICC_PMR_EL1, ICC_IGRPEN1_EL1, ICC_AP1R0_EL1] {
            copy_gic(Interface(vcpu, id))?;
        }
    }
    // This moves the whole VM's counter.
    new.vcpus[0].set(CNTVCT_EL0, old.vcpus[0].get(CNTVCT_EL0)?)
}
