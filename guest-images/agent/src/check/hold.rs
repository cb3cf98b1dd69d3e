//! Loads the registers, lets something happen, and reads them back, all in one block of assembly
//! so that the compiler cannot touch them in between.

use std::sync::atomic::AtomicU32;

use super::pattern::{Registers, Shape};

// The agent is built for other architectures only to be linted and unit-tested.
#[cfg_attr(not(target_arch = "aarch64"), allow(dead_code))]
pub enum Action<'a> {
    Nothing,
    /// Writes 1 to a 32-bit device register.
    Write(*mut u32),
    SystemCall(libc::c_long, [usize; 4]),
    /// Takes a SIGTRAP, whose handler must step over the instruction.
    Breakpoint,
    /// Stores a value, and spins until someone else replaces it.
    HandOver(&'a AtomicU32, u32),
    Spin {
        nanoseconds: u64,
    },
}

/// Whether this level's programs may use FPMR, the mode register of 8-bit floating point.
pub fn has_fpmr() -> bool {
    const HWCAP2_FPMR: u64 = 1 << 48;
    let (_, hwcap2) = rustix::param::linux_hwcap();
    cfg!(target_arch = "aarch64") && hwcap2 as u64 & HWCAP2_FPMR != 0
}

/// Does `action` with `pattern` in the registers, and leaves in `found` what they then hold.
/// Returns the result of a system call.
///
/// # Safety
///
/// The action must be sound in itself. An SVE `shape` needs a processor with SVE, and a pattern
/// for FPMR one with FPMR.
#[cfg(target_arch = "aarch64")]
pub unsafe fn hold(
    pattern: &Registers,
    found: &mut Registers,
    shape: Shape,
    action: &Action,
) -> isize {
    use std::mem::offset_of;

    let (selector, number, arguments) = match *action {
        Action::Nothing => (0_u64, 0, [0; 4]),
        Action::Write(register) => (1, 0, [register as usize, 1, 0, 0]),
        Action::SystemCall(number, arguments) => (2, number, arguments),
        Action::Breakpoint => (4, 0, [0; 4]),
        Action::HandOver(word, value) => (8, 0, [word.as_ptr() as usize, value as usize, 0, 0]),
        Action::Spin { nanoseconds } => {
            let nanoseconds = usize::try_from(nanoseconds).unwrap_or(usize::MAX);
            (16, 0, [nanoseconds, 1_000_000_000, 0, 0])
        }
    };
    macro_rules! each {
        (vector: $line:literal) => {
            concat!(
                ".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,",
                "16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n",
                $line,
                "\n.endr"
            )
        };
        (predicate: $line:literal) => {
            concat!(
                ".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15\n",
                $line,
                "\n.endr"
            )
        };
    }

    let result;
    // SAFETY: `Registers` has room for the longest vectors, whatever length is in force. Every
    // register that changes is declared, except FPCR, which is put back, and FPMR, which no
    // compiled code uses.
    unsafe {
        std::arch::asm!(
            ".arch_extension sve",
            "mrs x15, fpcr",
            "add x13, x10, {vectors}",
            "add x14, x10, x16",
            "cbz x12, 20f",
            each!(vector: r"ldr z\n, [x13, #\n, mul vl]"),
            "ldr p0, [x14, #16, mul vl]",
            "wrffr p0.b",
            each!(predicate: r"ldr p\n, [x14, #\n, mul vl]"),
            "b 21f",
            "20:",
            each!(vector: r"ldr q\n, [x13, #16 * \n]"),
            "21:",
            "ldp x13, x14, [x10]",
            "msr fpsr, x13",
            "msr fpcr, x14",
            // Older assemblers know FPMR only by its encoding.
            "ldr x13, [x10, {fpmr}]",
            "cbz x13, 32f",
            "msr s3_3_c4_c4_2, x13",
            "32:",

            "tbz x9, #0, 22f",
            "str w1, [x0]",
            "22: tbz x9, #1, 23f",
            "svc #0",
            "23: tbz x9, #2, 24f",
            "brk #0",
            "24: tbz x9, #3, 26f",
            "stlr w1, [x0]",
            "25: ldar w2, [x0]",
            "cmp w2, w1",
            "b.eq 25b",
            "26: tbz x9, #4, 29f",
            "mrs x2, cntfrq_el0",
            "mul x2, x2, x0",
            "udiv x2, x2, x1",
            "mrs x3, cntvct_el0",
            "add x2, x2, x3",
            // Reading the counter can trap, so most of the time goes by without it.
            "27: mov x3, #0x8000",
            "28: subs x3, x3, #1",
            "b.ne 28b",
            "mrs x3, cntvct_el0",
            "cmp x3, x2",
            "b.lo 27b",
            "29:",

            "mrs x13, fpsr",
            "mrs x14, fpcr",
            "stp x13, x14, [x11]",
            "ldr x13, [x10, {fpmr}]",
            "cbz x13, 33f",
            "mrs x13, s3_3_c4_c4_2",
            "33: str x13, [x11, {fpmr}]",
            "add x13, x11, {vectors}",
            "add x14, x11, x16",
            "cbz x12, 30f",
            each!(vector: r"str z\n, [x13, #\n, mul vl]"),
            each!(predicate: r"str p\n, [x14, #\n, mul vl]"),
            "rdffr p0.b",
            "str p0, [x14, #16, mul vl]",
            "rdvl x13, #1",
            "b 31f",
            "30:",
            each!(vector: r"str q\n, [x13, #16 * \n]"),
            "mov x13, #16",
            "31: str x13, [x11, {vector_bytes}]",
            "msr fpcr, x15",
            vectors = const offset_of!(Registers, vectors),
            vector_bytes = const offset_of!(Registers, vector_bytes),
            fpmr = const offset_of!(Registers, fpmr),
            inout("x0") arguments[0] => result,
            in("x1") arguments[1],
            in("x2") arguments[2],
            in("x3") arguments[3],
            in("x8") number,
            in("x9") selector,
            in("x10") pattern,
            in("x11") found,
            in("x12") u64::from(shape != Shape::Fpsimd),
            in("x16") offset_of!(Registers, predicates),
            clobber_abi("C"),
            options(nostack),
        );
    }
    result
}

/// Makes a signal handler return past the breakpoint that called it.
#[cfg(target_arch = "aarch64")]
pub fn step_over(context: &mut libc::ucontext_t) {
    context.uc_mcontext.pc += 4;
}

#[cfg(not(target_arch = "aarch64"))]
pub unsafe fn hold(_: &Registers, _: &mut Registers, _: Shape, _: &Action) -> isize {
    unreachable!("these are arm64 registers")
}

#[cfg(not(target_arch = "aarch64"))]
pub fn step_over(_: &mut libc::ucontext_t) {
    unreachable!("these are arm64 registers")
}
