//! The guest's code. Each vCPU follows a list of steps, and counts the interrupts that it takes.
//!
//! The host sets `x9` to the port for exits, `x19` to the next step and `x20` to the vCPU's record.
//! `x21` holds the EOI mode. The handler has `x10` to `x13` to itself.

use std::arch::global_asm;

use crate::hypervisor::RAM;
use crate::kvm::gic::TIMER;
use crate::kvm::machine::PAGE;

/// Offsets in the image, which starts with its vectors.
pub const ENTRY: u64 = 0x400;
const SIZE: usize = 0x800;

pub fn record(vcpu: usize) -> u64 {
    RAM + (1 + vcpu as u64) * PAGE
}

/// A vCPU's record starts with a count for each INTID. It is made of 64-bit words.
pub const PRIVATE_INTERRUPTS: usize = 32;
/// Unless it is zero, the next handler clears it and pauses while its interrupt is active.
pub const PAUSE_IN_HANDLER: u64 = PRIVATE_INTERRUPTS as u64 * 8;
/// The program leaves this word to the steps.
pub const MARK: u64 = PAUSE_IN_HANDLER + 8;

/// Only interrupts with a lower number for their priority get through.
pub const PRIORITY_MASK: u8 = 0xe0;

// Why a vCPU exits, as the byte that it writes to the port.
pub const ENDED: u8 = 0;
pub const PAUSED: u8 = 1;
pub const WRONG_COUNT: u8 = 2;
pub const EARLY_TIMER: u8 = 3;
pub const DOUBLED_TIMER: u8 = 4;
const FAULT: u8 = 5;

/// In the order of the program's table of branches.
#[derive(Clone, Copy, Debug)]
#[repr(u32)]
pub enum Action {
    /// Exits, and does so again if it is resumed.
    End,
    Pause,
    /// Writes the operand to `ICC_SGI1R_EL1`.
    Send,
    /// Writes the value to the operand's address.
    Write,
    /// Waits with `WFI` until the word at that address has reached the value.
    Sleep,
    /// Likewise, but stays on the processor.
    Spin,
    /// Fails unless that word has exactly the value.
    Expect,
    /// Spins for as many µs as the value says.
    Delay,
    /// Has the virtual timer fire after that long.
    Arm,
    /// Sets `PSTATE.I` to the value.
    Mask,
    EoiMode,
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Step {
    pub action: Action,
    pub value: u32,
    pub operand: u64,
}

global_asm!(
    r#"
    .pushsection .rodata.scripted, "a"
    .balign 2048
    .global SCRIPTED_IMAGE
SCRIPTED_IMAGE:
    .macro leave why
    mov w13, \why
    strb w13, [x9]
    .endm

    .org 0x200
.Lfault:
    leave {fault}

    .org 0x280
    mrs x10, icc_iar1_el1
    cmp x10, 1023
    b.eq 4f
    cmp x10, {private_interrupts}
    b.hs .Lfault
    ldr x11, [x20, {pause_in_handler}]
    cbz x11, 1f
    str xzr, [x20, {pause_in_handler}]
    leave {paused}
1:  cmp x10, {timer}
    b.ne 2f
    mrs x11, cntv_ctl_el0
    and x11, x11, 3
    cmp x11, 1
    b.ne 5f
    isb
    mrs x11, cntvct_el0
    mrs x12, cntv_cval_el0
    cmp x11, x12
    b.lo 6f
    add x11, x21, x21, lsl 1   // One EOI mode turns the timer off, and the other masks it.
    msr cntv_ctl_el0, x11
    isb
2:  add x12, x20, x10, lsl 3
    ldr x11, [x12]
    add x11, x11, 1
    stlr x11, [x12]
    .rept 4                    // The peer may see the count while the interrupt is active.
    yield
    .endr
    msr icc_eoir1_el1, x10
    cbz x21, 4f
    isb
    msr icc_dir_el1, x10
4:  eret
5:  leave {doubled_timer}
6:  leave {early_timer}

    .org {entry}
    mov x0, {priority_mask}
    msr icc_pmr_el1, x0
    mov x0, 1
    msr icc_igrpen1_el1, x0
    mov x21, 0
    msr daifclr, 2
.Lnext:
    isb
    ldp w0, w1, [x19], 8
    ldr x2, [x19], 8
    adr x3, 1f
    add x3, x3, x0, lsl 2
    br x3
1:  b .Lend
    b .Lpause
    b .Lsend
    b .Lwrite
    b .Lsleep
    b .Lspin
    b .Lexpect
    b .Ldelay
    b .Larm
    b .Lmask
    b .Leoi_mode

.Lend:
    sub x19, x19, 16
    mov w3, {ended}
    b .Lleave
.Lpause:
    mov w3, {paused}
.Lleave:
    strb w3, [x9]
    b .Lnext
.Lsend:
    dsb sy
    msr icc_sgi1r_el1, x2
    b .Lnext
.Lwrite:
    stlr w1, [x2]
    dsb sy
    b .Lnext
.Lsleep:
    msr daifset, 2
    ldar w3, [x2]
    cmp w3, w1
    b.hs 1f
    wfi
1:  msr daifclr, 2
    isb
    b.lo .Lsleep
    b .Lnext
.Lspin:
    ldar w3, [x2]
    cmp w3, w1
    b.hs .Lnext
    bl .Lrelax
    b .Lspin
.Lexpect:
    ldar w3, [x2]
    cmp w3, w1
    b.eq .Lnext
    mov w3, {wrong_count}
    b .Lleave
.Ldelay:
    bl .Ldeadline
1:  bl .Lrelax
    mrs x3, cntvct_el0
    cmp x3, x1
    b.lo 1b
    b .Lnext
.Larm:
    bl .Ldeadline
    msr cntv_cval_el0, x1
    mov x3, 1
    msr cntv_ctl_el0, x3
    b .Lnext
.Lmask:
    msr daifset, 2
    cbnz x1, .Lnext
    msr daifclr, 2
    b .Lnext
.Leoi_mode:
    msr daifset, 2
    mov x21, x1
    lsl x1, x1, 1
    msr icc_ctlr_el1, x1
    isb
    msr daifclr, 2
    b .Lnext

.Ldeadline:                    // From µs in x1, to a value of the counter
    mrs x3, cntfrq_el0
    mul x1, x1, x3
    ldr x3, =1000000
    udiv x1, x1, x3
    mrs x3, cntvct_el0
    add x1, x1, x3
    ret
.Lrelax:                       // The emulator changes processors at a YIELD, which is slow.
    mov x3, 500
1:  sub x3, x3, 1
    cbnz x3, 1b
    yield
    ret
    .ltorg
    .purgem leave
    .org {size}
    .popsection
    "#,
    size = const SIZE,
    entry = const ENTRY,
    timer = const TIMER,
    private_interrupts = const PRIVATE_INTERRUPTS,
    pause_in_handler = const PAUSE_IN_HANDLER,
    priority_mask = const PRIORITY_MASK,
    ended = const ENDED,
    paused = const PAUSED,
    wrong_count = const WRONG_COUNT,
    early_timer = const EARLY_TIMER,
    doubled_timer = const DOUBLED_TIMER,
    fault = const FAULT,
);

// SAFETY: the assembly above defines it, with that size, in memory that nothing writes.
unsafe extern "C" {
    pub safe static SCRIPTED_IMAGE: [u8; SIZE];
}
