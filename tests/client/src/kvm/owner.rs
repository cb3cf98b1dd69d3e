//! Enters a nested guest as a guest hypervisor would, and reads back its list registers.

use std::ops::Range;

use anyhow::{Result, bail, ensure};

use crate::hypervisor::NESTED_PSTATE;
use crate::kvm::machine::Level::Hypervisor;
use crate::kvm::machine::{Outcome, Vcpu};
use crate::kvm::registers::{system_register, x};

pub const ICH_HCR_EL2: u64 = system_register(4, 12, 11, 0);
const ICH_VTR_EL2: u64 = system_register(4, 12, 11, 1);
const ICH_VMCR_EL2: u64 = system_register(4, 12, 11, 7);
const ICH_AP1R0_EL2: u64 = system_register(4, 12, 9, 0);
const ICH_LR0_EL2: u64 = system_register(4, 12, 12, 0);
const ICC_IAR1_EL1: u64 = system_register(0, 12, 12, 0);
const ICC_EOIR1_EL1: u64 = system_register(0, 12, 12, 1);
const SPSR_EL2: u64 = system_register(4, 4, 0, 0);
const ELR_EL2: u64 = system_register(4, 4, 0, 1);

/// The host sets this bit of `ICH_HCR_EL2` when it grants an interrupt.
pub const USED: u64 = 1 << 63;

// A list register.
pub const PRIORITY: u64 = 0xa0;
pub const HARDWARE: u64 = 1 << 61;

pub const fn pending(intid: usize) -> u64 {
    const PENDING_IN_GROUP_1: u64 = 1 << 62 | 1 << 60;
    PENDING_IN_GROUP_1 | PRIORITY << 48 | intid as u64
}

/// Acknowledges an interrupt, and ends it.
pub const TAKE: [u32; 2] = [mrs(1, ICC_IAR1_EL1), msr(ICC_EOIR1_EL1, 1)];

pub const fn msr(id: u64, source: u32) -> u32 {
    0xd500_0000 | ((id & 0xffff) as u32) << 5 | source
}

pub const fn mrs(target: u32, id: u64) -> u32 {
    msr(id, target) | 1 << 21
}

const HVC: u32 = 0xd400_0002;
pub const ISB: u32 = 0xd503_3fdf;

// The classes of the exceptions that end an entry.
pub const CALLED: u64 = 0x16;
pub const TRAPPED: u64 = 0x18;

pub fn read(vcpu: &mut Vcpu, id: u64) -> Result<u64> {
    match vcpu.execute(Hypervisor, &[mrs(0, id)], 0)? {
        Outcome::Done(value) => Ok(value),
        Outcome::Exception(syndrome) => bail!("reading {id:#x} faults with {syndrome:#x}"),
    }
}

/// The IDs of the list registers.
pub fn list(vcpu: &mut Vcpu) -> Result<Range<u64>> {
    Ok(ICH_LR0_EL2..ICH_LR0_EL2 + (read(vcpu, ICH_VTR_EL2)? & 0xf) + 1)
}

/// What a guest hypervisor finds when its guest is back.
#[derive(Debug, PartialEq)]
pub struct Exit {
    pub class: u64,
    /// From the top down, and without the empty ones at the bottom.
    pub registers: Vec<u64>,
    pub is_used: bool,
}

impl Exit {
    pub fn expect(self, class: u64, registers: &[u64], is_used: bool) -> Result<()> {
        let expected = Self {
            class,
            registers: registers.to_vec(),
            is_used,
        };
        ensure!(self == expected, "{self:x?} is not {expected:x?}");
        Ok(())
    }
}

/// Fills the list from the top, and runs `code` in the nested guest after a real `ERET`.
pub fn enter(
    vcpu: &mut Vcpu,
    permit: u64,
    registers: &[u64],
    code: &[u32],
    x0: u64,
) -> Result<Exit> {
    const ENABLED: u64 = 1;
    const GROUP_1_UNMASKED: u64 = 0xff << 24 | 2;
    let list = list(vcpu)?.rev();
    let values = registers.iter().copied().chain(std::iter::repeat(0));
    let settings = list.clone().zip(values).chain([
        (ICH_AP1R0_EL2, 0),
        (ICH_VMCR_EL2, GROUP_1_UNMASKED),
        (ICH_HCR_EL2, permit | ENABLED),
        (SPSR_EL2, NESTED_PSTATE),
    ]);
    let mut program = Vec::new();
    for (source, (id, value)) in (10..).zip(settings) {
        vcpu.set(x(source as usize), value)?;
        program.push(msr(id, source));
    }
    // adr x1, .+12; msr elr_el2, x1; eret
    program.extend([0x1000_0061, msr(ELR_EL2, 1), 0xd69f_03e0]);
    program.extend(code.iter().chain(&[ISB, HVC]));
    let Outcome::Exception(syndrome) = vcpu.execute(Hypervisor, &program, x0)? else {
        bail!("the nested guest has run past its HVC");
    };
    let mut registers = list.map(|id| read(vcpu, id)).collect::<Result<Vec<_>>>()?;
    while registers.pop_if(|it| *it == 0).is_some() {}
    let is_used = read(vcpu, ICH_HCR_EL2)? & USED != 0;
    Ok(Exit {
        class: syndrome >> 26,
        registers,
        is_used,
    })
}
