//! A VM from its start to its end.

use std::io;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use nestvm_stats::{Statistics, TrapCounters};

use super::gic::Gic;
use super::threads::VcpuThreads;
use super::vcpu::Vcpu;
use super::vm::Vm;
use crate::base::ending::Ending;
use crate::base::events::EventLoop;
use crate::base::layout;
use crate::base::socket::Listener;
use crate::boot::resources::{self, Resources};
use crate::boot::{caches, cmdline, fdt::Platform};
use crate::config::VmConfig;
use crate::devices::InterruptController;
use crate::devices::control::Devices;
use crate::devices::machine::{self, Inventory, ProcessServices, Transport};
use crate::devices::virtio::backend::Backend;
use crate::memory::Ram;
use crate::output::stats_socket::StatsServer;
use crate::snapshot::state::{MachineState, PageChecksum};
use crate::snapshot::{Destination, Diff, RunId, Snapshot, SnapshotRequest};

/// All of a VM that KVM holds, before any of it runs.
struct BareVm {
    vm: Arc<Vm>,
    gic: Arc<Gic>,
    vcpus: Vec<Vcpu>,
    inventory: Inventory,
}

impl BareVm {
    fn create(config: &VmConfig, ram: Ram, inventory: Inventory) -> Result<Self> {
        let vm = Arc::new(Vm::create(config, ram)?);
        // KVM wants the GIC created before the vCPUs, and initialised after them.
        let count = config.machine_config.vcpu_count;
        let mut gic = Gic::create(vm.clone(), count as usize)?;
        let vcpus = Vcpu::create_all(&vm, config)?;
        gic.initialise(inventory)?;
        if config.nested.pmu {
            vcpus.iter().try_for_each(Vcpu::connect_pmu)?;
        }
        if config.nested.steal_time != Some(false) {
            vcpus.iter().try_for_each(Vcpu::offer_steal_time)?;
        }
        Ok(Self {
            vm,
            gic: Arc::new(gic),
            vcpus,
            inventory,
        })
    }

    /// Adds the devices and the threads. The result is paused.
    fn complete(
        self,
        backends: Vec<Backend>,
        stats: Option<Listener>,
        services: ProcessServices,
        events: &mut EventLoop,
    ) -> Result<RunningVm> {
        let statistics = super::statistics::open(&self.vm, &self.vcpus).ok();
        if let Some(listener) = stats {
            let statistics = statistics.clone().context(
                "KVM gives no statistics; use Linux 5.14 or later, or remove nested.stats_uds_path",
            )?;
            events
                .add(|watcher| StatsServer::new(listener, statistics, &watcher))
                .context("cannot serve KVM's statistics")?;
        }
        let (ram, gic) = (self.vm.ram.clone(), self.gic.clone());
        let (bus, devices) =
            machine::assemble(self.inventory, backends, services, ram, gic, events)
                .context("cannot create the devices")?;
        self.vm.map_registers(&bus)?;
        self.gic.place()?;
        if self.inventory.has_loans {
            self.vm.report_undecodable_accesses()?;
        }
        let threads = VcpuThreads::spawn(self.vcpus, bus, events.alarm.clone())?;
        events.pause();
        Ok(RunningVm {
            devices,
            statistics,
            threads,
            gic: self.gic,
            vm: self.vm,
            inventory: self.inventory,
            page_checksums: Vec::new(),
            saved_runs: Vec::new(),
            is_new_generation: false,
        })
    }
}

fn randomise(ram: &Ram, place: layout::Region) -> Result<()> {
    let mut id = vec![0; place.size.try_into()?];
    crate::base::random::fill(&mut id).context("cannot get a random ID for the guest")?;
    ram.write(place.base, &id)
}

fn run_id(ram: &Ram) -> Result<RunId> {
    let mut id = RunId::default();
    ram.read(layout::RUN_ID.base, &mut id).map(|()| id)
}

/// A VM whose devices live in the caller's event loop, which must keep turning, paused or not.
pub struct RunningVm {
    devices: Devices,
    /// Linux has them since 5.14.
    statistics: Option<Statistics>,
    threads: VcpuThreads,
    gic: Arc<Gic>,
    vm: Arc<Vm>,
    inventory: Inventory,
    /// Of the last snapshot that was taken or loaded.
    page_checksums: Vec<PageChecksum>,
    /// Of that snapshot, if there is one, and of each attempt since.
    saved_runs: Vec<RunId>,
    /// The guest has been restored, and has yet to be told.
    is_new_generation: bool,
}

impl RunningVm {
    /// A failure leaves `events` as it was.
    pub fn boot(
        config: &VmConfig,
        transport: Transport,
        cmdline: &str,
        host: Resources,
        services: ProcessServices,
        events: &mut EventLoop,
    ) -> Result<Self> {
        let inventory = Inventory::new(cmdline::wants_console(config), transport, &host.backends)?;
        let bare = BareVm::create(config, host.ram, inventory)?;
        let (caches, template) = (
            caches::read(caches::HOST_DIRECTORY.as_ref()),
            config.cpu_template()?,
        );
        for vcpu in &bare.vcpus {
            vcpu.describe_caches(&caches)?;
            vcpu.apply_template(&template)?;
        }
        randomise(&bare.vm.ram, layout::GENERATION_ID)?;
        let mpidrs = bare.vcpus.iter().map(Vcpu::mpidr);
        let platform = Platform {
            ram: &bare.vm.ram,
            images: &host.images,
            cmdline,
            mpidrs: &mpidrs.collect::<Result<Vec<_>>>()?,
            el2: config.nested.el2,
            pmu: config.nested.pmu,
            caches: &caches,
            inventory,
        };
        platform.install()?;
        bare.vcpus[0].start_at(host.images.entry, host.images.fdt.base)?;

        let mut vm =
            events.add_vm(|events| bare.complete(host.backends, host.stats, services, events))?;
        vm.resume(events)?;
        Ok(vm)
    }

    /// The result is paused. A failure leaves `events` as it was.
    pub fn restore(
        snapshot: Snapshot,
        backends: Vec<Backend>,
        services: ProcessServices,
        events: &mut EventLoop,
    ) -> Result<Self> {
        let (config, state) = (&snapshot.config, snapshot.machine);
        let stats = resources::bind_stats(config)
            .context("cannot serve the trap counters; stats_override chooses another socket")?;
        let serial = cmdline::wants_console(config);
        let mut inventory = Inventory::new(serial, snapshot.transport, &backends)?;
        inventory.has_generation_id = state.has_generation_id;
        let mut bare = BareVm::create(config, snapshot.ram, inventory)?;
        for (vcpu, saved) in bare.vcpus.iter_mut().zip(&state.vcpus) {
            vcpu.restore(saved)
                .with_context(|| format!("cannot restore vCPU {}", vcpu.index))?;
        }
        events.add_vm(|events| {
            let mut vm = bare.complete(backends, stats, services, events)?;
            (vm.page_checksums, vm.is_new_generation) =
                (snapshot.page_checksums, state.has_generation_id);
            vm.saved_runs.push(run_id(&vm.vm.ram)?);
            vm.threads.bus().restore(state.devices)?;
            // Afterwards, to undo any interrupt that a device has repeated.
            vm.gic
                .restore(&state.gic)
                .context("cannot restore the GIC")?;
            vm.threads.vcpus()[0]
                .restore_counters(&state.vcpus[0])
                .context("cannot restore the guest's clock")?;
            Ok(vm)
        })
    }

    /// `config` must describe the devices as they are now.
    pub fn snapshot(&mut self, config: &VmConfig, request: &SnapshotRequest) -> Result<()> {
        ensure!(
            self.is_paused(),
            "the VM is not paused; pause it with PATCH /vm"
        );
        ensure!(
            config.borrowed_devices.is_empty(),
            "the state of a borrowed device is with the host; take the snapshot there, of the whole stack"
        );
        ensure!(
            config.vsock.iter().all(|vsock| !vsock.vhost),
            "with vhost, the state of vsock is with the host's kernel; give it a uds_path instead"
        );
        ensure!(
            config.folders.is_empty(),
            "the state of a folder is with its server, which no snapshot holds; use a drive instead"
        );
        ensure!(
            !config.nested.el2 || self.gic.can_save_el2(),
            "this host's KVM cannot save a guest hypervisor's GIC; that takes Linux 6.17 or later"
        );
        self.vm.provide_ram()?;
        let (ram, run) = (&self.vm.ram, run_id(&self.vm.ram)?);
        let destination =
            Destination::create(config, request, &self.saved_runs, ram.mapped_file())?;
        if self.saved_runs.last().is_some_and(|last| *last != run) {
            self.saved_runs.push(run);
        }
        let (mut vcpus, mut mpidrs) = (Vec::new(), Vec::new());
        for vcpu in self.threads.vcpus() {
            let saved = vcpu.save();
            vcpus.push(saved.with_context(|| format!("cannot save vCPU {}", vcpu.index))?);
            mpidrs.push(vcpu.mpidr()?);
        }
        let gic = self.gic.save(&mpidrs, config.nested.el2);
        let machine = MachineState {
            vcpus,
            gic: gic.context("cannot save the GIC")?,
            devices: self.threads.bus().save(),
            has_generation_id: self.inventory.has_generation_id,
        };
        // Only now, because saving the GIC writes to RAM.
        let changes = match request.is_diff || self.vm.ram.changes.is_tracked() {
            true => self.vm.take_changes()?,
            false => Vec::new(),
        };
        let diff = request.is_diff.then_some(Diff {
            changes: &changes,
            earlier: &self.page_checksums,
        });
        // SAFETY: the VM is paused, and cannot be resumed while `self` is borrowed.
        let written = unsafe { ram.freeze(!request.is_diff) }.and_then(|frozen| {
            destination.write(config, self.inventory.transport, machine, &frozen, diff)
        });
        self.page_checksums = written.inspect_err(|_| ram.changes.put_back(&changes))?;
        self.saved_runs = vec![run];
        Ok(())
    }

    /// Stops the vCPUs, then the devices. The guest's clock runs on.
    pub fn pause(&mut self, events: &EventLoop) {
        self.threads.pause();
        events.pause();
    }

    pub fn resume(&mut self, events: &EventLoop) -> Result<()> {
        if self.is_paused() {
            self.vm.provide_ram()?;
            randomise(&self.vm.ram, layout::RUN_ID)?;
        }
        if self.is_new_generation {
            // Upon this the guest reseeds its random numbers, so that clones differ.
            randomise(&self.vm.ram, layout::GENERATION_ID)?;
            self.gic.pulse(self.inventory.generation_id_spi());
            self.is_new_generation = false;
        }
        events.resume();
        self.threads.resume();
        Ok(())
    }

    pub fn is_paused(&self) -> bool {
        self.threads.are_paused()
    }

    pub fn devices(&self) -> &Devices {
        &self.devices
    }

    pub fn counters(&self) -> io::Result<TrapCounters> {
        let statistics = self.statistics.as_ref();
        statistics.ok_or(io::ErrorKind::Unsupported)?.read()
    }

    /// Whether the guest has powered off or rebooted, or a vCPU has failed. Each wakes the loop.
    pub fn has_ended(&self) -> bool {
        self.threads.have_ended()
    }

    /// Stops the VM and delivers its last output. Returns how the guest has ended, if it has.
    pub fn finish(mut self, events: &EventLoop) -> Result<Option<Ending>> {
        let outcome = self.threads.stop();
        events.finish().and(outcome)
    }
}
