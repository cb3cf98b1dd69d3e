//! The virtio-pci transport: one bus of modern devices that interrupt by MSI-X alone.

mod config_space;
mod function;
mod msix;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use crate::devices::bus::{Bus, SharedRegisters};
use crate::events::lock;
use crate::layout::{PCI_BARS, PCI_ECAM, Region};
pub use function::PciFunction;

/// The layout of every function's only BAR.
mod bar {
    pub const COMMON: u32 = 0;
    pub const COMMON_LEN: u32 = 0x38;
    pub const ISR: u32 = 0x100;
    pub const NOTIFY: u32 = 0x200;
    pub const DEVICE: u32 = 0x300;
    pub const DEVICE_LEN: u32 = 0x100;
    pub const MSIX_TABLE: u32 = 0x1000;
    pub const MSIX_PENDING: u32 = 0x1800;
    /// The largest guest page, so that no two functions share one.
    pub const SIZE: u32 = 0x1_0000;
}

/// A BAR address that matches no access.
const NOT_DECODED: u64 = u64::MAX;

struct Slot {
    function: Arc<Mutex<PciFunction>>,
    /// A copy of the function's BAR, so that routing an access never waits for another device.
    bar: AtomicU64,
}

/// There is no host bridge in slot 0: Linux needs none, and probing one costs exits.
#[derive(Default)]
pub struct PciBus {
    slots: Vec<Slot>,
}

impl PciBus {
    /// Fills the next slot.
    pub fn insert(&mut self, function: Arc<Mutex<PciFunction>>) {
        let bar = AtomicU64::new(NOT_DECODED);
        self.slots.push(Slot { function, bar });
    }

    pub fn attach(self, bus: &mut Bus) {
        let this = Arc::new(self);
        bus.insert(PCI_BARS, Arc::new(BarWindow(this.clone())));
        bus.insert(PCI_ECAM, Arc::new(Ecam(this)));
    }
}

struct Ecam(Arc<PciBus>);

impl Ecam {
    fn decode(&self, offset: usize) -> Option<(&Slot, usize)> {
        let (device, function, register) = (offset >> 15, offset >> 12 & 7, offset & 0xfff);
        let slot = self.0.slots.get(device).filter(|_| function == 0)?;
        Some((slot, register))
    }
}

impl SharedRegisters for Ecam {
    fn read(&self, offset: usize, data: &mut [u8]) {
        match self.decode(offset) {
            Some((slot, register)) => lock(&slot.function).read_config(register, data),
            None => data.fill(0xff),
        }
    }

    fn write(&self, offset: usize, data: &[u8]) {
        if let Some((slot, register)) = self.decode(offset) {
            let mut function = lock(&slot.function);
            function.write_config(register, data);
            let bar = function.decoded_bar().unwrap_or(NOT_DECODED);
            slot.bar.store(bar, Ordering::Release);
        }
    }
}

struct BarWindow(Arc<PciBus>);

impl BarWindow {
    fn decode(&self, offset: usize) -> Option<(&Mutex<PciFunction>, usize)> {
        self.0.slots.iter().find_map(|slot| {
            let bar = Region::new(slot.bar.load(Ordering::Acquire), bar::SIZE.into());
            let offset = bar.offset_of(PCI_BARS.base + offset as u64)?;
            Some((&*slot.function, offset.try_into().ok()?))
        })
    }
}

impl SharedRegisters for BarWindow {
    fn read(&self, offset: usize, data: &mut [u8]) {
        match self.decode(offset) {
            Some((function, offset)) => function.read(offset, data),
            None => data.fill(0xff),
        }
    }

    fn write(&self, offset: usize, data: &[u8]) {
        if let Some((function, offset)) = self.decode(offset) {
            function.write(offset, data);
        }
    }
}
