//! The virtio-mmio transport, version 2.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use virtio_bindings::virtio_mmio::*;
use virtio_queue::QueueT;

use super::state::VirtioState;
use super::transport::VirtioTransport;
use super::{InterruptCauses, Register, Virtio};
use crate::devices::InterruptController;
use crate::devices::bus::Registers;

pub struct MmioDevice {
    virtio: Virtio,
    interrupts: Arc<dyn InterruptController>,
    spi: u32,
    interrupt_status: u32,
}

#[derive(Serialize, Deserialize)]
struct Saved {
    virtio: VirtioState,
    interrupt_status: u32,
}

impl MmioDevice {
    pub fn new(virtio: Virtio, interrupts: Arc<dyn InterruptController>, spi: u32) -> Self {
        Self {
            virtio,
            interrupts,
            spi,
            interrupt_status: 0,
        }
    }
}

fn shared_register(offset: u32) -> Option<Register> {
    Some(match offset {
        VIRTIO_MMIO_DEVICE_FEATURES => Register::DeviceFeatures,
        VIRTIO_MMIO_DEVICE_FEATURES_SEL => Register::DeviceFeaturesSelect,
        VIRTIO_MMIO_DRIVER_FEATURES => Register::DriverFeatures,
        VIRTIO_MMIO_DRIVER_FEATURES_SEL => Register::DriverFeaturesSelect,
        VIRTIO_MMIO_QUEUE_SEL => Register::QueueSelect,
        VIRTIO_MMIO_QUEUE_NUM => Register::QueueSize,
        VIRTIO_MMIO_QUEUE_READY => Register::QueueReady,
        VIRTIO_MMIO_STATUS => Register::Status,
        VIRTIO_MMIO_QUEUE_DESC_LOW => Register::DescriptorsLow,
        VIRTIO_MMIO_QUEUE_DESC_HIGH => Register::DescriptorsHigh,
        VIRTIO_MMIO_QUEUE_AVAIL_LOW => Register::AvailableLow,
        VIRTIO_MMIO_QUEUE_AVAIL_HIGH => Register::AvailableHigh,
        VIRTIO_MMIO_QUEUE_USED_LOW => Register::UsedLow,
        VIRTIO_MMIO_QUEUE_USED_HIGH => Register::UsedHigh,
        _ => return None,
    })
}

impl Registers for MmioDevice {
    fn read(&mut self, offset: usize, data: &mut [u8]) {
        if let Some(offset) = offset.checked_sub(VIRTIO_MMIO_CONFIG as usize) {
            return self.virtio.read_config(offset, data);
        }
        let (Ok(offset), 4) = (u32::try_from(offset), data.len()) else {
            return;
        };
        let virtio = &self.virtio;
        let value = match offset {
            VIRTIO_MMIO_MAGIC_VALUE => u32::from_le_bytes(*b"virt"),
            VIRTIO_MMIO_VERSION => 2,
            VIRTIO_MMIO_DEVICE_ID => virtio.device.kind(),
            VIRTIO_MMIO_QUEUE_NUM_MAX => virtio.selected_queue().map_or(0, QueueT::max_size).into(),
            VIRTIO_MMIO_INTERRUPT_STATUS => self.interrupt_status,
            VIRTIO_MMIO_CONFIG_GENERATION => virtio.config_generation.into(),
            // There are no shared memory regions.
            VIRTIO_MMIO_SHM_LEN_LOW..=VIRTIO_MMIO_SHM_BASE_HIGH => u32::MAX,
            _ => shared_register(offset).map_or(0, |register| virtio.get(register)),
        };
        data.copy_from_slice(&value.to_le_bytes());
    }

    fn write(&mut self, offset: usize, data: &[u8]) {
        if let Some(offset) = offset.checked_sub(VIRTIO_MMIO_CONFIG as usize) {
            return self.virtio.device.write_config(offset, data);
        }
        let (Ok(offset), Ok(value)) = (offset.try_into(), data.try_into().map(u32::from_le_bytes))
        else {
            return;
        };
        match offset {
            VIRTIO_MMIO_INTERRUPT_ACK => self.interrupt_status &= !value,
            VIRTIO_MMIO_STATUS if value == 0 => self.interrupt_status = 0,
            _ => {}
        }
        let causes = match shared_register(offset) {
            Some(register) => {
                let causes = self.virtio.set(register, value);
                // Linux's driver takes a reset to be over when its write is.
                self.virtio.device.drain();
                causes
            }
            None if offset == VIRTIO_MMIO_QUEUE_NOTIFY => self.virtio.notify(value.into()),
            None => return,
        };
        self.raise(causes);
    }

    fn save(&self) -> Value {
        json!(Saved {
            virtio: self.virtio.save(),
            interrupt_status: self.interrupt_status,
        })
    }

    fn restore(&mut self, state: Value) -> anyhow::Result<()> {
        let saved = Saved::deserialize(state)?;
        self.interrupt_status = saved.interrupt_status;
        self.virtio.restore(saved.virtio)
    }
}

impl VirtioTransport for MmioDevice {
    fn virtio(&mut self) -> &mut Virtio {
        &mut self.virtio
    }

    fn raise(&mut self, causes: InterruptCauses) {
        if causes.status_bits() != 0 {
            self.interrupt_status |= u32::from(causes.status_bits());
            self.interrupts.pulse(self.spi);
        }
    }
}
