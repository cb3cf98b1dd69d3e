//! The descriptors that a keeper has from the caller of `up`. One may be a lock, or a pipe whose
//! reader waits for its end.

use std::fs;
use std::io;
use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd, RawFd};

use rustix::io::{FdFlags, fcntl_getfd, fcntl_setfd};

/// Keeps them from the programs that this process starts. They stay open until they are dropped,
/// since an option may name one as `/dev/fd/N`.
///
/// Call it once, before this process has another thread.
pub fn take() -> io::Result<Vec<OwnedFd>> {
    let mut taken = Vec::new();
    for entry in fs::read_dir("/proc/self/fd")? {
        let name = entry?.file_name();
        let number: RawFd = name.to_string_lossy().parse().map_err(io::Error::other)?;
        // SAFETY: it has just been listed as open, and no other thread could close it.
        let descriptor = unsafe { BorrowedFd::borrow_raw(number) };
        if number > libc::STDERR_FILENO && !fcntl_getfd(descriptor)?.contains(FdFlags::CLOEXEC) {
            fcntl_setfd(descriptor, FdFlags::CLOEXEC)?;
            // SAFETY: all that this process opens has `CLOEXEC`, so nothing in it owns this one.
            taken.push(unsafe { OwnedFd::from_raw_fd(number) });
        }
    }
    Ok(taken)
}
