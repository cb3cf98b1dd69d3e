//! A network device's rings, served by the host's kernel.
//!
//! Inside a guest hypervisor every return to user space traps, and a frame through the VMM takes
//! five. With its [`Wires`] connected to KVM, one through the kernel takes none.

use std::fs::File;
use std::io;
use std::sync::Arc;

use vhost::net::VhostNet;
use vhost::vhost_kern::net::Net;
use vhost::{VhostBackend, VhostUserMemoryRegionInfo, VringConfigData};
use virtio_queue::QueueT;
use vm_memory::GuestMemoryMmap;
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use super::VHOST_INTERRUPT;
use super::ring::{Malformed, Ring};
use crate::events::{EventSet, Watcher};
use crate::memory::Ram;

/// One ring's signals. Whatever KVM does not take goes through the VMM.
pub struct Wires {
    pub doorbell: EventFd,
    pub interrupt: EventFd,
}

pub struct Vhost {
    kernel: Net<Arc<GuestMemoryMmap>>,
    tap: File,
    wires: [Wires; 2],
    supported_features: u64,
    is_running: bool,
    /// The kernel uses it until `kernel` has been closed, so this field comes later.
    _ram: Arc<Ram>,
}

impl Vhost {
    pub fn new(tap: File, ram: &Arc<Ram>, watcher: &Watcher) -> io::Result<Self> {
        let event = || EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC);
        let wires = || {
            let (doorbell, interrupt) = (event()?, event()?);
            watcher.add(&interrupt, VHOST_INTERRUPT, EventSet::IN)?;
            io::Result::Ok(Wires {
                doorbell,
                interrupt,
            })
        };
        let wires = [wires()?, wires()?];
        let open = || {
            let kernel = Net::new(Arc::new(ram.view().clone()))?;
            kernel.set_owner()?;
            kernel.set_mem_table(&[VhostUserMemoryRegionInfo {
                guest_phys_addr: ram.region().base,
                memory_size: ram.region().size,
                userspace_addr: ram.host_address() as u64,
                ..Default::default()
            }])?;
            for (index, wires) in wires.iter().enumerate() {
                kernel.set_vring_kick(index, &wires.doorbell)?;
                kernel.set_vring_call(index, &wires.interrupt)?;
            }
            vhost::Result::Ok((kernel.get_features()?, kernel))
        };
        let (supported_features, kernel) = open().map_err(|error| {
            io::Error::other(format!(
                "cannot use /dev/vhost-net ({error}); load vhost_net and allow access to that \
                 file, or set vhost to false"
            ))
        })?;
        Ok(Self {
            kernel,
            tap,
            wires,
            supported_features,
            is_running: false,
            _ram: ram.clone(),
        })
    }

    pub fn wires(&self) -> &[Wires] {
        &self.wires
    }

    /// Hands the rings to the kernel if it lacks them, and has it look at them.
    pub(super) fn run(&mut self, rings: &mut [Ring], features: u64) -> Result<(), Malformed> {
        if !self.is_running {
            self.is_running = true;
            if let Err(error) = self.start(rings, features) {
                log::debug!("vhost refuses the rings: {error}");
                self.stop(rings);
                return Err(Malformed("the host's kernel refuses the rings"));
            }
            // One that was under way at a pause may have missed the snapshot.
            self.signal(|wires| &wires.interrupt);
        }
        self.signal(|wires| &wires.doorbell);
        Ok(())
    }

    fn signal(&self, wire: fn(&Wires) -> &EventFd) {
        for wires in &self.wires {
            // This fails only after 2^64 writes.
            let _ = wire(wires).write(1);
        }
    }

    fn start(&self, rings: &[Ring], features: u64) -> vhost::Result<()> {
        let kernel = &self.kernel;
        kernel.set_features(features & self.supported_features)?;
        for (index, Ring { queue, .. }) in rings.iter().enumerate() {
            if !queue.ready() {
                continue;
            }
            kernel.set_vring_num(index, queue.size())?;
            kernel.set_vring_base(index, queue.next_avail())?;
            let addresses = VringConfigData {
                queue_max_size: queue.max_size(),
                queue_size: queue.size(),
                desc_table_addr: queue.desc_table(),
                used_ring_addr: queue.used_ring(),
                avail_ring_addr: queue.avail_ring(),
                ..Default::default()
            };
            kernel.set_vring_addr(index, &addresses)?;
            kernel.set_backend(index, Some(&self.tap))?;
        }
        Ok(())
    }

    /// Takes the rings back. On return the kernel no longer touches guest memory.
    pub(super) fn stop(&mut self, rings: &mut [Ring]) {
        if !std::mem::take(&mut self.is_running) {
            return;
        }
        for (index, ring) in rings.iter_mut().enumerate() {
            if !ring.queue.ready() {
                continue;
            }
            let stopped = self.kernel.set_backend(index, None);
            // The kernel reads the used index from the ring, so only this one needs keeping.
            match stopped.and_then(|()| self.kernel.get_vring_base(index)) {
                Ok(next) => ring.queue.set_next_avail(next.try_into().unwrap_or(0)),
                Err(error) => log::warn!("vhost does not give a ring back: {error}"),
            }
        }
    }

    /// One bit for each ring whose interrupt KVM has not taken.
    pub(super) fn take_interrupts(&self) -> u32 {
        let raised = self
            .wires
            .iter()
            .map(|wires| wires.interrupt.read().is_ok());
        (0..)
            .zip(raised)
            .map(|(ring, on)| u32::from(on) << ring)
            .sum()
    }
}
