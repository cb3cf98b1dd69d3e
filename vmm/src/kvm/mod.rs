//! Every call into KVM.

mod gic;
pub mod host;
mod threads;
mod vcpu;

use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, ensure};
use kvm_bindings::{KVM_MEM_READONLY, kvm_userspace_memory_region};
use kvm_ioctls::VmFd;

use crate::boot::{cmdline, fdt::Platform};
use crate::config::VmConfig;
use crate::devices::mirror::Mirror;
use crate::events::EventLoop;
use crate::machine::{self, Inventory, Transport};
use crate::memory::Ram;
use crate::resources::Resources;
use crate::stats::server::StatsServer;
use gic::Gic;
use threads::VcpuThreads;
use vcpu::Vcpu;

/// A VM, with the memory that KVM has been given. That is dropped last, also because unmapping any
/// of it from a live EL2 guest makes KVM walk all of every shadow stage-2 table.
struct Vm {
    fd: VmFd,
    ram: Arc<Ram>,
    mirrors: OnceLock<Vec<Arc<Mirror>>>,
}

impl Vm {
    fn create(config: &VmConfig, ram: Ram) -> Result<Self> {
        let kvm = host::open()?;
        let offered = host::capabilities(&kvm);
        offered.require(config)?;

        let region = ram.region();
        let needed = (region.end() - 1).ilog2() + 1;
        ensure!(
            needed <= offered.ipa_bits,
            "this host's {}-bit guest addresses allow {} MiB of RAM; lower mem_size_mib",
            offered.ipa_bits,
            ((1 << offered.ipa_bits) - region.base) >> 20
        );
        let fd = host::create_vm(&kvm, needed).context("KVM cannot create a VM")?;
        let slot = kvm_userspace_memory_region {
            slot: 0,
            flags: 0,
            guest_phys_addr: region.base,
            memory_size: region.size,
            userspace_addr: ram.host_address() as u64,
        };
        // SAFETY: the mapping has that size, and every vCPU thread holds the `Vm` that owns it.
        unsafe { fd.set_user_memory_region(slot) }.context("KVM refuses the guest's RAM")?;
        let ram = Arc::new(ram);
        Ok(Self {
            fd,
            ram,
            mirrors: OnceLock::new(),
        })
    }

    fn map_mirrors(&self, mirrors: &[Arc<Mirror>]) -> Result<()> {
        for (slot, mirror) in (1..).zip(self.mirrors.get_or_init(|| mirrors.to_vec())) {
            let slot = kvm_userspace_memory_region {
                slot,
                flags: KVM_MEM_READONLY,
                guest_phys_addr: mirror.region().base,
                memory_size: mirror.region().size,
                userspace_addr: mirror.host_address() as u64,
            };
            // SAFETY: the mapping has that size, and `self` keeps it.
            unsafe { self.fd.set_user_memory_region(slot) }
                .context("cannot map device registers")?;
        }
        Ok(())
    }
}

/// Boots a VM, and returns when its guest powers off or reboots.
pub fn run(config: &VmConfig, transport: Transport, cmdline: &str, host: Resources) -> Result<()> {
    let inventory = Inventory::new(cmdline::wants_console(config), transport, &host.backends)?;
    let vm = Arc::new(Vm::create(config, host.ram)?);

    // KVM wants the GIC created before the vCPUs, and initialised after them.
    let count = config.machine_config.vcpu_count;
    let mut gic = Gic::create(vm.clone(), count as usize)?;
    let vcpus = (0..count).map(|index| Vcpu::create(&vm, index, &config.nested));
    let vcpus = vcpus.collect::<Result<Vec<_>>>()?;
    gic.initialise(inventory)?;

    let platform = Platform {
        ram: &vm.ram,
        images: &host.images,
        cmdline,
        mpidrs: &vcpus.iter().map(Vcpu::mpidr).collect::<Result<Vec<_>>>()?,
        el2: config.nested.el2,
        inventory,
    };
    platform.install()?;
    vcpus[0].prepare_to_boot(&host.images)?;

    let mut events = EventLoop::new().context("cannot create the event loop")?;
    if let Some(listener) = host.stats {
        let files = vcpus.iter().map(Vcpu::statistics).collect::<Result<_>>()?;
        events
            .add(|watcher| StatsServer::new(listener, files, &watcher))
            .context("cannot serve KVM's statistics")?;
    }
    let bus = machine::assemble(
        inventory,
        host.backends,
        vm.ram.clone(),
        Arc::new(gic),
        &mut events,
    )
    .context("cannot create the devices")?;
    vm.map_mirrors(&bus.mirrors)?;

    let threads = VcpuThreads::spawn(vcpus, bus, &mut events)?;
    let outcome = threads.wait(&events);
    events.finish();
    outcome
}
