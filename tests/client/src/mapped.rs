//! Writes a file through a shared mapping, which no system call reports a failure of.

use std::fs::File;
use std::num::NonZeroUsize;
use std::thread;

use anyhow::Result;
use nix::sys::mman::{MapFlags, ProtFlags, mmap};

/// Fills its last `bytes` with `x`, prints a line, and stays. A shorter file is extended first.
pub fn fill(path: &str, bytes: NonZeroUsize) -> Result<()> {
    let file = File::options()
        .read(true)
        .write(true)
        .create(true)
        .truncate(false)
        .open(path)?;
    if file.metadata()?.len() < bytes.get() as u64 {
        file.set_len(bytes.get() as u64)?;
    }
    let offset = (file.metadata()?.len() - bytes.get() as u64).try_into()?;
    let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
    // SAFETY: the mapping is new, has that length, and holds no Rust value.
    unsafe {
        let start = mmap(None, bytes, access, MapFlags::MAP_SHARED, &file, offset)?;
        start.cast::<u8>().write_bytes(b'x', bytes.get());
    }
    println!("filled");
    loop {
        thread::park();
    }
}
