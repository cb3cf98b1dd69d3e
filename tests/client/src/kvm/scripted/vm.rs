//! The VM that the guest is in for the moment.

use std::os::fd::AsRawFd;
use std::path::Path;

use anyhow::Result;
use kvm_ioctls::{Kvm, VmFd};
use nestvm_stats::{Statistics, TrapCounters, debugfs};

use crate::kvm::gic::Gic;
use crate::kvm::machine::{Ram, Vcpu};
use crate::kvm::registers::system_register;

pub const VBAR_EL1: u64 = system_register(0, 12, 0, 0);

pub struct Vm {
    fd: VmFd,
    pub gic: Gic,
    /// Empty while threads have them.
    pub vcpus: Vec<Vcpu>,
}

impl Vm {
    pub fn new(ram: Ram) -> Result<Self> {
        let fd = Kvm::new()?.create_vm()?;
        ram.give_to(&fd, 0)?;
        let vcpus = vec![Vcpu::new(&fd, ram, 0, 0)?, Vcpu::new(&fd, ram, 1, 0)?];
        let gic = Gic::new(&fd)?;
        Ok(Self { fd, gic, vcpus })
    }

    /// The main thread must have created the VM. A kernel without the series counts nothing.
    pub fn counters(&self) -> Result<TrapCounters> {
        let (pid, fd) = (std::process::id(), self.fd.as_raw_fd());
        let directory = format!("/sys/kernel/debug/kvm/{pid}-{fd}");
        let files = debugfs::vcpu_files(Path::new(&directory), "stats")?;
        Ok(Statistics::new(files)?.read()?)
    }
}
