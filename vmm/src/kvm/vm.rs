//! KVM's VM and its memory slots.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, ensure};
use kvm_bindings::{
    KVM_CAP_ARM_NISV_TO_USER, KVM_CAP_ARM_PMU_V3, KVM_CAP_MANUAL_DIRTY_LOG_PROTECT2,
    KVM_DIRTY_LOG_MANUAL_PROTECT_ENABLE, KVM_MEM_LOG_DIRTY_PAGES, KVM_MEM_READONLY, kvm_enable_cap,
    kvm_userspace_memory_region,
};
use kvm_ioctls::VmFd;

use super::host;
use crate::config::VmConfig;
use crate::devices::bus::Bus;
use crate::devices::mirror::Mirror;
use crate::devices::vfio::Window;
use crate::memory::Ram;

const RAM_SLOT: u32 = 0;

/// A VM, with the memory that KVM has been given. That is dropped last, also because unmapping any
/// of it from a live EL2 guest makes KVM walk all of every shadow stage-2 table.
pub struct Vm {
    pub fd: VmFd,
    pub ram: Arc<Ram>,
    /// A guest hypervisor's log is cleared by removing its RAM and adding it again, which empties
    /// every shadow stage-2 table. Upstream's KVM write-protects those without flushing their TLB
    /// entries, so a nested guest could go on writing unlogged. It also walks them all for each 64 pages.
    restarts_log: bool,
    has_ram: AtomicBool,
    registers: OnceLock<(Vec<Arc<Mirror>>, Vec<Window>)>,
}

impl Vm {
    pub fn create(config: &VmConfig, ram: Ram) -> Result<Self> {
        let kvm = host::open()?;
        let offered = host::capabilities(&kvm);
        offered.require(config)?;
        let lacks = |number| host::capability(&kvm, number) == 0;
        ensure!(
            !config.nested.pmu || !lacks(KVM_CAP_ARM_PMU_V3),
            "this host's KVM does not offer a PMU; that needs one in the host, and a kernel with \
             CONFIG_HW_PERF_EVENTS. Otherwise remove nested.pmu"
        );
        for number in config.cpu_template()?.required_capabilities() {
            ensure!(
                !lacks(number),
                "this host's KVM lacks capability {number}, which the kvm_capabilities demand"
            );
        }

        let needed = offered.address_bits_for(ram.region())?;
        let fd = host::create_vm(&kvm, needed).context("KVM cannot create a VM")?;
        let is_tracked = ram.changes.is_tracked();
        let vm = Self {
            fd,
            ram: Arc::new(ram),
            restarts_log: is_tracked && config.nested.el2,
            has_ram: AtomicBool::new(false),
            registers: OnceLock::new(),
        };
        if vm.restarts_log {
            let capability = kvm_enable_cap {
                cap: KVM_CAP_MANUAL_DIRTY_LOG_PROTECT2,
                args: [KVM_DIRTY_LOG_MANUAL_PROTECT_ENABLE.into(), 0, 0, 0],
                ..Default::default()
            };
            (vm.fd.enable_cap(&capability)).context("KVM cannot log written pages")?;
        }
        vm.provide_ram()?;
        Ok(vm)
    }

    /// Gives KVM the RAM, unless it has it. It lacks it after a failure of [`Vm::take_changes`].
    pub fn provide_ram(&self) -> Result<()> {
        match self.has_ram.load(Ordering::Relaxed) {
            true => Ok(()),
            false => self.set_ram(true),
        }
    }

    fn set_ram(&self, is_present: bool) -> Result<()> {
        let region = self.ram.region();
        let slot = kvm_userspace_memory_region {
            slot: RAM_SLOT,
            flags: u32::from(self.ram.changes.is_tracked()) * KVM_MEM_LOG_DIRTY_PAGES,
            guest_phys_addr: region.base,
            memory_size: if is_present { region.size } else { 0 },
            userspace_addr: self.ram.host_address() as u64,
        };
        // SAFETY: the mapping has that size, and every vCPU thread holds the `Vm` that owns it.
        unsafe { self.fd.set_user_memory_region(slot) }.context("KVM refuses the guest's RAM")?;
        self.has_ram.store(is_present, Ordering::Relaxed);
        Ok(())
    }

    /// What differs from the last snapshot, or may. The next call no longer returns what was
    /// written. The VM must be paused.
    pub fn take_changes(&self) -> Result<Vec<Range<usize>>> {
        let written = match self.ram.changes.is_tracked() {
            true => (self
                .fd
                .get_dirty_log(RAM_SLOT, self.ram.region().size.try_into()?))
            .context("cannot read KVM's log of written pages")?,
            false => self.ram.touched_pages()?,
        };
        let changes = self.ram.changes.take(written);
        if self.restarts_log {
            let restarted = self.set_ram(false).and_then(|()| self.set_ram(true));
            restarted.inspect_err(|_| self.ram.changes.put_back(&changes))?;
        }
        Ok(changes)
    }

    /// Maps the registers that the guest can reach without an exit.
    pub fn map_registers(&self, bus: &Bus) -> Result<()> {
        let keep = || (bus.mirrors.clone(), bus.windows.clone());
        let (mirrors, windows) = self.registers.get_or_init(keep);
        let mirrors = (mirrors.iter()).map(|it| (it.region(), it.host_address(), KVM_MEM_READONLY));
        let windows = windows.iter().map(|it| (it.region(), it.host_address(), 0));
        for (slot, (region, host_address, flags)) in (1..).zip(mirrors.chain(windows)) {
            let slot = kvm_userspace_memory_region {
                slot,
                flags,
                guest_phys_addr: region.base,
                memory_size: region.size,
                userspace_addr: host_address as u64,
            };
            // SAFETY: the mapping has that size, and `self` keeps it.
            unsafe { self.fd.set_user_memory_region(slot) }
                .context("cannot map device registers")?;
        }
        Ok(())
    }

    /// Has KVM say where an access that it cannot emulate went, instead of failing.
    pub fn report_undecodable_accesses(&self) -> Result<()> {
        let capability = kvm_enable_cap {
            cap: KVM_CAP_ARM_NISV_TO_USER,
            ..Default::default()
        };
        (self.fd.enable_cap(&capability)).context("this host's KVM is too old to lend devices")
    }
}
