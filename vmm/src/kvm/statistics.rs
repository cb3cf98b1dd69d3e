//! Opens KVM's statistics.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};

use kvm_bindings::KVMIO;
use nestvm_stats::Statistics;
use vmm_sys_util::ioctl::{_IOC_NONE, ioctl, ioctl_expr};

use super::vcpu::Vcpu;
use super::vm::Vm;

// kvm-ioctls lacks this.
const KVM_GET_STATS_FD: u64 = ioctl_expr(_IOC_NONE, KVMIO, 0xce, 0);

/// This waits for a running vCPU. Reading the result does not.
pub fn open(vm: &Vm, vcpus: &[Vcpu]) -> io::Result<Statistics> {
    let files = vcpus.iter().map(|vcpu| file_of(&vcpu.fd));
    Statistics::new(files.chain([file_of(&vm.fd)]).collect::<io::Result<_>>()?)
}

fn file_of(owner: &impl AsRawFd) -> io::Result<File> {
    // SAFETY: this request takes no argument.
    let fd = unsafe { ioctl(owner, KVM_GET_STATS_FD) };
    if fd < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { File::from_raw_fd(fd) })
}
