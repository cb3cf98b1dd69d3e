//! Where and how a thread runs.

use std::io;

use anyhow::{Result, ensure};

pub fn pin(cpu: usize) -> Result<()> {
    let mask = 1_u64 << cpu;
    // SAFETY: the kernel reads only as many bytes as the mask has.
    let status =
        unsafe { libc::sched_setaffinity(0, size_of_val(&mask), (&raw const mask).cast()) };
    let error = io::Error::last_os_error();
    ensure!(status == 0, "cannot move to CPU {cpu}: {error}");
    Ok(())
}

/// `policy` is one without priorities, such as `SCHED_BATCH`.
pub fn set_policy(policy: i32) -> Result<()> {
    // SAFETY: the parameters outlive the call.
    let status =
        unsafe { libc::sched_setscheduler(0, policy, &libc::sched_param { sched_priority: 0 }) };
    let error = io::Error::last_os_error();
    ensure!(status == 0, "cannot take policy {policy}: {error}");
    Ok(())
}

/// Ends the `KVM_RUN` that `thread` is in.
///
/// # Safety
///
/// The thread must not have been joined.
pub unsafe fn interrupt(thread: libc::pthread_t) {
    extern "C" fn ignore(_: i32) {}
    // SAFETY: the handler does nothing, and the caller vouches for the ID.
    unsafe {
        libc::signal(libc::SIGUSR1, ignore as *const () as libc::sighandler_t);
        libc::pthread_kill(thread, libc::SIGUSR1);
    }
}
