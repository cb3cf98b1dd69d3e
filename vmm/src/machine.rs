//! Puts the devices on a bus.

use std::io;
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};

use crate::devices::bus::Bus;
use crate::devices::rtc::Rtc;
use crate::devices::serial::Serial;
use crate::devices::virtio::block::Block;
use crate::devices::virtio::mmio::MmioDevice;
use crate::devices::virtio::pci::{PciBus, PciFunction};
use crate::devices::virtio::vsock::Vsock;
use crate::devices::virtio::{Device, Virtio};
use crate::devices::{InterruptController, console};
use crate::events::{EventLoop, Watcher};
use crate::layout;
use crate::memory::Ram;
use crate::resources::Backends;

/// How the guest reaches virtio devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    Mmio,
    Pci,
}

/// Which devices a VM has. The GIC and the device tree are built to match.
#[derive(Clone, Copy, Debug)]
pub struct Inventory {
    pub serial: bool,
    pub transport: Transport,
    virtio_devices: u32,
}

impl Inventory {
    pub fn new(serial: bool, transport: Transport, backends: &Backends) -> Result<Self> {
        let count = backends.count();
        let limit = match transport {
            Transport::Mmio => 95,
            Transport::Pci => 32,
        };
        ensure!(
            count <= limit,
            "the VM has {count} virtio devices; this transport takes at most {limit}"
        );
        Ok(Self {
            serial,
            transport,
            virtio_devices: count.try_into()?,
        })
    }

    pub fn mmio_devices(self) -> u32 {
        match self.transport {
            Transport::Mmio => self.virtio_devices,
            Transport::Pci => 0,
        }
    }
}

/// Creates every device, and returns the bus through which vCPUs reach them.
pub fn assemble(
    inventory: Inventory,
    backends: Backends,
    ram: Arc<Ram>,
    interrupts: Arc<dyn InterruptController>,
    events: &mut EventLoop,
) -> io::Result<Bus> {
    let mut bus = Bus::default();
    bus.insert(layout::RTC, Arc::new(Mutex::new(Rtc::default())));
    if inventory.serial {
        let (input, output) = console::standard_streams()?;
        let serial =
            events.add(|watcher| Serial::new(input, output, interrupts.clone(), watcher))?;
        bus.insert(layout::SERIAL, serial);
    }

    let mut slots = VirtioSlots {
        transport: inventory.transport,
        next: 0,
        ram,
        interrupts,
        events,
        bus,
        pci: PciBus::default(),
    };
    for disk in backends.disks {
        slots.plug(|watcher| Block::new(disk, watcher))?;
    }
    if let Some((listener, guest_cid)) = backends.vsock {
        slots.plug(|watcher| Vsock::new(listener, guest_cid, watcher))?;
    }
    if inventory.transport == Transport::Pci {
        slots.pci.attach(&mut slots.bus)?;
    }
    Ok(slots.bus)
}

struct VirtioSlots<'a> {
    transport: Transport,
    next: u32,
    ram: Arc<Ram>,
    interrupts: Arc<dyn InterruptController>,
    events: &'a mut EventLoop,
    bus: Bus,
    pci: PciBus,
}

impl VirtioSlots<'_> {
    fn plug<D: Device + 'static>(
        &mut self,
        create: impl FnOnce(Watcher) -> io::Result<D>,
    ) -> io::Result<()> {
        let (index, interrupts) = (self.next, self.interrupts.clone());
        self.next += 1;
        let virtio =
            |watcher: Watcher| Virtio::new(Box::new(create(watcher.clone())?), &self.ram, &watcher);
        match self.transport {
            Transport::Mmio => {
                let (registers, spi) = layout::virtio_mmio(index);
                let create = |watcher| Ok(MmioDevice::new(virtio(watcher)?, interrupts, spi));
                self.bus.insert(registers, self.events.add(create)?);
            }
            Transport::Pci => {
                let create = |watcher| Ok(PciFunction::new(virtio(watcher)?, interrupts, index));
                self.pci.insert(self.events.add(create)?);
            }
        }
        Ok(())
    }
}
