//! Uses the PMU.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::FromRawFd;

use anyhow::{Context, Result};

pub fn run() -> Result<()> {
    // As zeros, `perf_event_attr` asks for the hardware's cycles.
    let attributes = [0_u64; 8];
    // SAFETY: the kernel only reads the attributes, which have the length of its first version.
    let fd = unsafe {
        libc::syscall(
            libc::SYS_perf_event_open,
            &raw const attributes,
            0,
            -1,
            -1,
            0,
        )
    };
    if fd < 0 {
        return Err(io::Error::last_os_error()).context("there is no cycle counter");
    }
    // SAFETY: the descriptor is new, and nothing else owns it.
    let (mut counter, mut count) = (unsafe { File::from_raw_fd(fd.try_into()?) }, [0; 8]);
    std::hint::black_box((0..100_000_u64).sum::<u64>());
    counter.read_exact(&mut count)?;
    println!("{}", u64::from_ne_bytes(count));
    Ok(())
}
