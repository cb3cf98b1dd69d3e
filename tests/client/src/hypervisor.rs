//! The smallest guest hypervisor. Its guest takes no interrupt and never returns to it, and runs
//! at addresses that only the hypervisor's stage 2 makes valid.

use std::arch::global_asm;
use std::io::{self, Write};

use anyhow::Result;

/// The VM's RAM, which the nested guest finds at address 0.
pub const RAM: u64 = 0x8000_0000;
pub const SERIAL: u64 = 0x4000_2000;
/// Offsets in the image.
const NESTED_ENTRY: u64 = 0x800;
const STAGE_2: u64 = 0x1000;
const IMAGE_SIZE: usize = 0x2000;

/// E2H, RW, IMO, FMO and VM.
pub const HCR: u64 = 1 << 34 | 1 << 31 | 1 << 4 | 1 << 3 | 1;
/// 32 bits of address, from a table of 1 GiB blocks.
pub const VTCR: u64 = 1 << 31 | 1 << 6 | 32;
/// EL1h, with every interrupt masked.
pub const NESTED_PSTATE: u64 = 0x3c5;

global_asm!(
    r#"
    .pushsection .rodata.hypervisor, "a"
    .balign 4096
    .global HYPERVISOR_IMAGE
HYPERVISOR_IMAGE:
    b 1f
    .org 16
    .quad {size}
    .org 56
    .ascii "ARMd\0\0\0\0"
1:  ldr x0, ={hcr}
    msr hcr_el2, x0
    ldr x0, ={vtcr}
    msr vtcr_el2, x0
    adr x0, 5f
    msr vttbr_el2, x0
    adr x0, 2f
    ldr x1, ={ram}
    sub x0, x0, x1
    msr elr_el2, x0
    mov x0, {pstate}
    msr spsr_el2, x0
    eret
    .ltorg

    .org {entry}
2:  ldr x0, ={serial}
    mov w1, 'L'
    strb w1, [x0]
    mov w1, '2'
    strb w1, [x0]
    mov w1, 10
    strb w1, [x0]
    mov x1, 1 << 24
3:  subs x1, x1, 1
    b.ne 3b
    b 2b
    .ltorg

    .org {stage_2}
5:  .quad {ram} | 0x7fd        // Normal memory
    .quad 0x40000000 | 0x4c1   // The devices, where they are
    .org {size}
    .popsection
    "#,
    size = const IMAGE_SIZE,
    hcr = const HCR,
    vtcr = const VTCR,
    ram = const RAM,
    pstate = const NESTED_PSTATE,
    entry = const NESTED_ENTRY,
    serial = const SERIAL,
    stage_2 = const STAGE_2,
);

// SAFETY: the assembly above defines it, with that size, in memory that nothing writes.
unsafe extern "C" {
    safe static HYPERVISOR_IMAGE: [u8; IMAGE_SIZE];
}

pub fn print_image() -> Result<()> {
    let mut output = io::stdout();
    output.write_all(&HYPERVISOR_IMAGE)?;
    Ok(output.flush()?)
}
