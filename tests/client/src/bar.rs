//! Accesses a PCI BAR with instructions whose aborts carry no syndrome, which KVM cannot emulate.

use std::arch::asm;
use std::ffi::c_void;
use std::fs::File;
use std::num::NonZeroUsize;
use std::path::Path;

use anyhow::{Context, Result};
use nix::sys::mman::{MapFlags, ProtFlags, mmap};

const PAGE: usize = 64 << 10;

/// For good. Returns its address and its length.
pub fn map(resource: &Path) -> Result<(*mut c_void, usize)> {
    let file = File::options().read(true).write(true).open(resource)?;
    let length = NonZeroUsize::new(file.metadata()?.len().try_into()?).context("no such BAR")?;
    let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
    // SAFETY: the kernel chooses the address, so no mapping is replaced.
    let bar = unsafe { mmap(None, length, access, MapFlags::MAP_SHARED, &file, 0)? };
    Ok((bar.as_ptr(), length.get()))
}

/// With a pair of registers, and with a copy of FEAT_MOPS, which the processor must have.
pub fn access(resource: &str) -> Result<()> {
    let (bar, length) = map(resource.as_ref())?;
    let source = [0_u8; 64];
    for offset in (0..length).step_by(PAGE) {
        // SAFETY: 64 bytes from that offset lie within the mapping, which holds no Rust value.
        unsafe {
            asm!(
                ".arch_extension mops",
                "ldp {first}, {second}, [{to}]",
                "stp {first}, {second}, [{to}]",
                "cpyfp [{to}]!, [{from}]!, {count}!",
                "cpyfm [{to}]!, [{from}]!, {count}!",
                "cpyfe [{to}]!, [{from}]!, {count}!",
                first = out(reg) _,
                second = out(reg) _,
                to = inout(reg) bar.wrapping_byte_add(offset) => _,
                from = inout(reg) source.as_ptr() => _,
                count = inout(reg) source.len() => _,
            );
        }
    }
    Ok(())
}
