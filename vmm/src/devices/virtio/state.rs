//! What a snapshot holds of a virtio device, whatever its transport.

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use virtio_queue::{Queue, QueueState};

use super::ring::RING_SIZE;
use super::{DRIVER_OK, DriverState, Virtio};

#[derive(Serialize, Deserialize)]
#[serde(remote = "QueueState")]
struct QueueFields {
    max_size: u16,
    next_avail: u16,
    next_used: u16,
    event_idx_enabled: bool,
    size: u16,
    ready: bool,
    desc_table: u64,
    avail_ring: u64,
    used_ring: u64,
}

#[derive(Serialize, Deserialize)]
struct RingState(#[serde(with = "QueueFields")] QueueState);

#[derive(Serialize, Deserialize)]
pub struct VirtioState {
    kind: u32,
    driver: DriverState,
    config_generation: u8,
    rings: Vec<RingState>,
    device: Value,
}

impl Virtio {
    pub(super) fn save(&self) -> VirtioState {
        let rings = self.rings.iter().map(|ring| RingState(ring.queue.state()));
        VirtioState {
            kind: self.device.kind(),
            driver: self.driver,
            config_generation: self.config_generation,
            rings: rings.collect(),
            device: self.device.save(),
        }
    }

    /// The device must be new and paused.
    pub(super) fn restore(&mut self, state: VirtioState) -> Result<()> {
        let is_running = state.driver.status & DRIVER_OK != 0;
        ensure!(
            state.kind == self.device.kind() && state.rings.len() == self.rings.len(),
            "the snapshot has another kind of device here"
        );
        ensure!(
            !is_running || state.driver.features & !self.offered_features() == 0,
            "its driver uses features that it does not offer here"
        );
        for (ring, RingState(saved)) in self.rings.iter_mut().zip(state.rings) {
            ensure!(saved.max_size <= RING_SIZE, "a ring is too long");
            ring.queue = Queue::try_from(saved).context("a ring is invalid")?;
        }
        self.driver = state.driver;
        self.config_generation = state.config_generation;
        if is_running {
            // This only repeats a failure of which the driver has been told.
            let _ = self.start();
        }
        self.device.restore(state.device)
    }
}
