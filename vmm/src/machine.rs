//! Puts the devices on a bus.

use std::io;
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};

use crate::devices::bus::Bus;
pub use crate::devices::control::Devices;
use crate::devices::rtc::Rtc;
use crate::devices::serial::{Serial, SerialPort};
use crate::devices::virtio::balloon::Balloon;
use crate::devices::virtio::block::Block;
use crate::devices::virtio::entropy::Entropy;
use crate::devices::virtio::handle::Handle;
use crate::devices::virtio::mmio::MmioDevice;
use crate::devices::virtio::net::Net;
use crate::devices::virtio::pci::{PciBus, PciFunction};
use crate::devices::virtio::vsock::Vsock;
use crate::devices::virtio::{Device, Virtio};
use crate::devices::{InterruptController, console};
use crate::events::{EventLoop, Watcher};
use crate::layout;
use crate::memory::Ram;
use crate::resources::Backends;

/// How the guest reaches virtio devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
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

/// Creates every device, in Firecracker's order. Returns how vCPUs reach them, and how the host does.
pub fn assemble(
    inventory: Inventory,
    backends: Backends,
    ram: Arc<Ram>,
    interrupts: Arc<dyn InterruptController>,
    events: &mut EventLoop,
) -> io::Result<(Bus, Devices)> {
    let mut bus = Bus::default();
    bus.insert(layout::RTC, Arc::new(Mutex::new(Rtc::default())));
    if inventory.serial {
        let (input, output) = console::standard_streams()?;
        let serial =
            events.add(|watcher| Serial::new(input, output, interrupts.clone(), watcher))?;
        bus.insert(layout::SERIAL, Arc::new(SerialPort(serial)));
    }

    let mut slots = VirtioSlots {
        transport: inventory.transport,
        next: 0,
        ram: ram.clone(),
        interrupts,
        events,
        bus,
        pci: PciBus::default(),
    };
    let mut devices = Devices::default();
    if let Some(config) = &backends.balloon {
        devices.balloon = Some(slots.plug(|watcher| Balloon::new(config, ram.clone(), &watcher))?);
    }
    for disk in backends.disks {
        let id = disk.id().to_owned();
        let block = slots.plug(|watcher| Block::new(disk, watcher))?;
        devices.drives.insert(id, block);
    }
    for interface in backends.interfaces {
        let id = interface.id().to_owned();
        let net = slots.plug(|watcher| Net::new(interface, &ram, &watcher))?;
        devices.interfaces.insert(id, net);
    }
    if let Some((listener, guest_cid)) = backends.vsock {
        slots.plug(|watcher| Vsock::new(listener, guest_cid, watcher))?;
    }
    if let Some(config) = &backends.entropy {
        devices.entropy = Some(slots.plug(|watcher| Entropy::new(config, &watcher))?);
    }
    if inventory.transport == Transport::Pci {
        slots.pci.attach(&mut slots.bus)?;
    }
    Ok((slots.bus, devices))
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
    fn plug<D: Device>(
        &mut self,
        create: impl FnOnce(Watcher) -> io::Result<D>,
    ) -> io::Result<Handle<D>> {
        let (index, interrupts) = (self.next, self.interrupts.clone());
        self.next += 1;
        let virtio =
            |watcher: Watcher| Virtio::new(Box::new(create(watcher.clone())?), &self.ram, &watcher);
        match self.transport {
            Transport::Mmio => {
                let (registers, spi) = layout::virtio_mmio(index);
                let create = |watcher| Ok(MmioDevice::new(virtio(watcher)?, interrupts, spi));
                let device = self.events.add(create)?;
                self.bus.insert(registers, device.clone());
                Ok(Handle::new(device))
            }
            Transport::Pci => {
                let create = |watcher| Ok(PciFunction::new(virtio(watcher)?, interrupts, index));
                let function = self.events.add(create)?;
                self.pci.insert(function.clone());
                Ok(Handle::new(function))
            }
        }
    }
}
