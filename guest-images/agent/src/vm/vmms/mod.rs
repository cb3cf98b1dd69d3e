//! The same machine in the words of each VMM: equal processor features and pages, and the fastest
//! I/O path that each has for it.

mod cloud_hypervisor;
mod firecracker;
mod invocation;
mod nestvm;
mod qemu;

use anyhow::Result;
use nestvm_protocol::VmmKind;

pub use invocation::{Boot, Invocation};

pub fn invocation(vmm: VmmKind, boot: &Boot) -> Result<Invocation> {
    Ok(match vmm {
        VmmKind::Nestvm => nestvm::invocation(boot)?,
        VmmKind::Qemu => qemu::invocation(boot),
        VmmKind::Firecracker => firecracker::invocation(boot),
        VmmKind::CloudHypervisor => cloud_hypervisor::invocation(boot),
    })
}
