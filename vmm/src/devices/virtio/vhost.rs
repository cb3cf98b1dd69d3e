//! A network or vsock device's rings, served by the host's kernel.
//!
//! Inside a guest hypervisor every return to user space traps, and a frame through the VMM takes
//! five. With its [`RingEvents`] connected to KVM, one through the kernel takes none.

use std::fs::File;
use std::io;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use vhost::net::VhostNet;
use vhost::vhost_kern::net::Net;
use vhost::vhost_kern::vsock::Vsock;
use vhost::vsock::VhostVsock;
use vhost::{VhostBackend, VhostUserMemoryRegionInfo, VringConfigData};
use virtio_queue::QueueT;
use vm_memory::{GuestAddressSpace, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use super::malformed::Malformed;
use super::memory::DeviceMemory;
use super::ring::Ring;
use super::vhost_log::WriteLog;
use crate::events::{EventSet, Watcher, lock};

/// The token of the kernel's interrupts.
pub const VHOST_INTERRUPT: u32 = u32::MAX;

/// Linux's default for `vhost.max_mem_regions`.
pub const MAX_EXTENTS: usize = 64;

/// Has the kernel log its writes to buffers.
const F_LOG_ALL: u64 = 1 << 26;
/// And those to a ring.
const RING_F_LOG: u32 = 1;

/// What the `vhost` crate finds the rings in.
#[derive(Clone, Default)]
struct Table(Arc<Mutex<Arc<GuestMemoryMmap>>>);

impl GuestAddressSpace for Table {
    type M = GuestMemoryMmap;
    type T = Arc<GuestMemoryMmap>;

    fn memory(&self) -> Self::T {
        lock(&self.0).clone()
    }
}

/// What the kernel joins the rings to.
pub enum Service {
    /// A TAP.
    Network(File),
    /// Its own vsock, on which the guest has this address.
    Vsock(u32),
}

enum Kernel {
    Network(Net<Table>, File),
    Vsock(Vsock<Table>),
}

/// The two have most calls in common, through a trait that cannot be an object.
macro_rules! either {
    ($kernel:expr, $($call:tt)*) => {
        match $kernel {
            Kernel::Network(kernel, _) => kernel.$($call)*,
            Kernel::Vsock(kernel) => kernel.$($call)*,
        }
    };
}

impl Kernel {
    fn open(service: Service, table: Table) -> vhost::Result<Self> {
        Ok(match service {
            Service::Network(tap) => Self::Network(Net::new(table)?, tap),
            Service::Vsock(guest_cid) => {
                let kernel = Vsock::new(table)?;
                kernel.set_guest_cid(guest_cid.into())?;
                Self::Vsock(kernel)
            }
        })
    }

    fn set_running(&self, rings: &[Ring], is_running: bool) -> vhost::Result<()> {
        match self {
            Self::Network(kernel, tap) => served(rings)
                .try_for_each(|index| kernel.set_backend(index, is_running.then_some(tap))),
            Self::Vsock(kernel) if is_running => kernel.start(),
            Self::Vsock(kernel) => kernel.stop(),
        }
    }
}

fn served(rings: &[Ring]) -> impl Iterator<Item = usize> {
    (0..rings.len()).filter(|index| rings[*index].queue.ready())
}

impl Table {
    /// # Safety
    ///
    /// The RAM behind `memory` must outlive `self` and `kernel`.
    unsafe fn install(&self, memory: &DeviceMemory, kernel: &Kernel) -> anyhow::Result<()> {
        // If the kernel refuses the new table, it must get no ring to use the old one with.
        *lock(&self.0) = Arc::default();
        // SAFETY: the caller keeps it mapped.
        let table = unsafe { memory.table() }?;
        let regions = table.iter().map(|region| VhostUserMemoryRegionInfo {
            guest_phys_addr: region.start_addr().0,
            memory_size: region.len(),
            userspace_addr: region.as_ptr() as u64,
            ..Default::default()
        });
        let regions = Vec::from_iter(regions);
        either!(kernel, set_mem_table(&regions))?;
        *lock(&self.0) = Arc::new(table);
        Ok(())
    }
}

/// One ring's event files. Whatever KVM does not take goes through the VMM.
pub struct RingEvents {
    pub doorbell: EventFd,
    pub interrupt: EventFd,
}

pub struct Vhost {
    kernel: Kernel,
    table: Table,
    events: [RingEvents; 2],
    supported_features: u64,
    /// How many rings it takes, from the first.
    ring_count: usize,
    is_running: bool,
    /// Like the next field, this outlives `kernel`.
    log: Option<WriteLog>,
    /// The kernel uses it until `kernel` has been closed, so this field comes later.
    _memory: DeviceMemory,
}

impl Vhost {
    pub fn new(service: Service, memory: &DeviceMemory, watcher: &Watcher) -> io::Result<Self> {
        let event = || EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC);
        let events = || {
            let (doorbell, interrupt) = (event()?, event()?);
            watcher.add(&interrupt, VHOST_INTERRUPT, EventSet::IN)?;
            io::Result::Ok(RingEvents {
                doorbell,
                interrupt,
            })
        };
        let events = [events()?, events()?];
        let table = Table::default();
        let (kind, more) = match service {
            Service::Network(_) => ("net", ""),
            Service::Vsock(_) => ("vsock", ", choose a guest_cid that no other VM has"),
        };
        let open = || {
            let kernel = Kernel::open(service, table.clone())?;
            either!(&kernel, set_owner())?;
            // SAFETY: `Self` keeps a clone of `memory` for longer than both.
            unsafe { table.install(memory, &kernel) }?;
            for (index, events) in events.iter().enumerate() {
                either!(&kernel, set_vring_kick(index, &events.doorbell))?;
                either!(&kernel, set_vring_call(index, &events.interrupt))?;
            }
            anyhow::Ok((either!(&kernel, get_features())?, kernel))
        };
        let (supported_features, kernel) = open().map_err(|error| {
            io::Error::other(format!(
                "cannot use /dev/vhost-{kind} ({error}); load vhost_{kind} and allow access to that \
                 file{more}, or set vhost to false"
            ))
        })?;
        Ok(Self {
            kernel,
            table,
            events,
            supported_features,
            // The kernel has no use for a vsock device's third ring.
            ring_count: 2,
            is_running: false,
            log: None,
            _memory: memory.clone(),
        })
    }

    /// `memory` must be another view of the same RAM, and the rings must be stopped.
    pub(super) fn set_memory(&mut self, memory: &DeviceMemory) {
        if let Some(log) = self.log.take() {
            // The kernel has not given its rings back, and may still write to it.
            std::mem::forget(log);
        }
        // SAFETY: `self._memory` keeps that RAM.
        if let Err(error) = unsafe { self.table.install(memory, &self.kernel) } {
            log::warn!("vhost refuses a guest's memory: {error}");
        }
    }

    /// Leaves a network device's transmit ring to the VMM. The driver must not have started.
    pub(super) fn only_receive(&mut self) {
        self.ring_count = 1;
    }

    pub(super) fn only_receives(&self) -> bool {
        self.ring_count == 1
    }

    pub fn events(&self) -> &[RingEvents] {
        &self.events[..self.ring_count]
    }

    /// Hands the rings to the kernel if it lacks them, and has it look at them.
    pub(super) fn run(&mut self, rings: &mut [Ring], features: u64) -> Result<(), Malformed> {
        match self.is_running {
            true => self.ring_doorbells(),
            false => self.keep_running(rings, features)?,
        }
        Ok(())
    }

    /// The same, but does not wake a kernel that has them.
    pub(super) fn keep_running(
        &mut self,
        rings: &mut [Ring],
        features: u64,
    ) -> Result<(), Malformed> {
        if !self.is_running {
            self.is_running = true;
            if let Err(error) = self.start(&rings[..self.ring_count], features) {
                log::debug!("vhost refuses the rings: {error}");
                self.stop(rings);
                return Err(Malformed("the host's kernel refuses the rings"));
            }
            // One that was under way at a pause may have missed the snapshot.
            self.signal(|events| &events.interrupt);
            self.ring_doorbells();
        }
        Ok(())
    }

    pub(super) fn ring_doorbells(&self) {
        self.signal(|events| &events.doorbell);
    }

    fn signal(&self, which: fn(&RingEvents) -> &EventFd) {
        for events in self.events() {
            // This fails only after 2^64 writes.
            let _ = which(events).write(1);
        }
    }

    fn start(&mut self, rings: &[Ring], mut features: u64) -> vhost::Result<()> {
        let (kernel, memory) = (&self.kernel, &rings[0].memory);
        let is_logged = memory.is_tracked();
        if is_logged {
            self.log = self.log.take().or_else(|| WriteLog::new(memory));
            let origin = self.log.as_mut().and_then(WriteLog::origin);
            either!(
                kernel,
                set_log_base(origin.ok_or(vhost::Error::LogAddress)?, None)
            )?;
            features |= F_LOG_ALL;
        }
        either!(kernel, set_features(features & self.supported_features))?;
        for index in served(rings) {
            let queue = &rings[index].queue;
            either!(kernel, set_vring_num(index, queue.size()))?;
            either!(kernel, set_vring_base(index, queue.next_avail()))?;
            let addresses = VringConfigData {
                queue_max_size: queue.max_size(),
                queue_size: queue.size(),
                desc_table_addr: queue.desc_table(),
                used_ring_addr: queue.used_ring(),
                avail_ring_addr: queue.avail_ring(),
                flags: if is_logged { RING_F_LOG } else { 0 },
                log_addr: is_logged.then(|| queue.used_ring()),
            };
            either!(kernel, set_vring_addr(index, &addresses))?;
        }
        kernel.set_running(rings, true)
    }

    /// Takes the rings back. On return the kernel no longer touches guest memory.
    pub(super) fn stop(&mut self, rings: &mut [Ring]) {
        if !std::mem::take(&mut self.is_running) {
            return;
        }
        let rings = &mut rings[..self.ring_count];
        let mut take_back = || {
            self.kernel.set_running(rings, false)?;
            for index in Vec::from_iter(served(rings)) {
                let next = either!(&self.kernel, get_vring_base(index))?;
                let Ring { queue, memory, .. } = &mut rings[index];
                queue.set_next_avail(next.try_into().unwrap_or(0));
                if let Ok(used) = queue.used_idx(memory, Ordering::Acquire) {
                    queue.set_next_used(used.0);
                }
            }
            vhost::Result::Ok(())
        };
        match take_back() {
            Ok(()) => self.log.take().map_or((), WriteLog::harvest),
            Err(error) => log::warn!("vhost does not give a ring back: {error}"),
        }
    }

    /// One bit for each ring whose interrupt KVM has not taken.
    pub(super) fn take_interrupts(&self) -> u32 {
        let raised = self
            .events
            .iter()
            .map(|events| events.interrupt.read().is_ok());
        (0..)
            .zip(raised)
            .map(|(ring, on)| u32::from(on) << ring)
            .sum()
    }
}
