//! Explains a forbidden system call.

use std::ffi::c_int;
use std::io::{self, Write};
use std::ptr;

use syscalls::Sysno;

/// The `si_code` of a SIGSYS that a filter has caused.
const SYS_SECCOMP: c_int = 1;

/// The start of a `siginfo_t` for SIGSYS, for which `libc` has no accessors.
#[repr(C)]
struct SystemCallInfo {
    signal_errno_code: [c_int; 3],
    address: usize,
    number: c_int,
}

/// Names the call that raised a SIGSYS, on standard error. Safe to call from a signal handler.
pub fn report(info: &libc::siginfo_t, is_custom: bool) {
    if info.si_code != SYS_SECCOMP {
        return;
    }
    // SAFETY: the kernel lays out the information in this way for that code.
    let number = unsafe { (*ptr::from_ref(info).cast::<SystemCallInfo>()).number };
    let call = usize::try_from(number).ok().and_then(Sysno::new);
    let mut line = io::Cursor::new([0; 160]);
    // The line fits.
    let _ = writeln!(
        line,
        "nestvm-vmm: the system call {} ({number}) is forbidden; {}",
        call.map_or("of this number", |call| call.name()),
        match is_custom {
            true => "allow it in --seccomp-filter",
            false => "please report this. --no-seccomp lifts the filter",
        }
    );
    let len = usize::try_from(line.position()).unwrap_or(0);
    // With the stream closed, there is nobody to tell.
    let _ = rustix::io::write(rustix::stdio::stderr(), &line.get_ref()[..len]);
}
