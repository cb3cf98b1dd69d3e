//! virtio-blk.
//!
//! A request runs on the vCPU that rang the doorbell if it need not wait for storage, because a
//! thread switch is dear inside a guest hypervisor. The others go to the drive's own thread.

mod disk;
#[cfg(test)]
pub(super) mod tests;
mod worker;

use std::io;
use std::sync::Arc;

use virtio_bindings::virtio_blk::{VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_F_RO, VIRTIO_BLK_F_SEG_MAX};
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;

use super::Device;
use super::ring::{Malformed, RING_SIZE, Ring};
use crate::events::Watcher;
pub use disk::Disk;
use disk::Request;
use worker::Worker;

pub struct Block {
    disk: Arc<Disk>,
    worker: Worker,
    /// Requests given to the worker and not yet returned to the driver.
    in_flight: u16,
}

impl Block {
    pub fn new(disk: Disk, watcher: Watcher) -> io::Result<Self> {
        let disk = Arc::new(disk);
        Ok(Self {
            worker: Worker::spawn(disk.clone(), watcher)?,
            disk,
            in_flight: 0,
        })
    }
}

impl Device for Block {
    fn kind(&self) -> u32 {
        VIRTIO_ID_BLOCK
    }

    fn features(&self) -> u64 {
        1 << VIRTIO_BLK_F_SEG_MAX
            | u64::from(self.disk.read_only) << VIRTIO_BLK_F_RO
            | u64::from(self.disk.can_flush) << VIRTIO_BLK_F_FLUSH
    }

    fn ring_count(&self) -> usize {
        1
    }

    fn config(&self) -> Vec<u8> {
        // The header and the status take a descriptor each.
        let max_segments = u32::from(RING_SIZE - 2);
        [
            &self.disk.sectors.to_le_bytes()[..],
            &[0; 4],
            &max_segments.to_le_bytes(),
        ]
        .concat()
    }

    fn process(&mut self, rings: &mut [Ring]) -> Result<(), Malformed> {
        let ring = &mut rings[0];
        if self.in_flight > 0 {
            for done in self.worker.take_completions() {
                self.in_flight -= 1;
                ring.complete(done.head, done.written)?;
            }
        }
        // Only a driver that reuses descriptors in flight can reach this limit.
        while self.in_flight < RING_SIZE
            && let Some(chain) = ring.pop()?
        {
            match self.disk.try_execute(Request::parse(chain)?) {
                Ok(done) => ring.complete(done.head, done.written)?,
                Err(request) => {
                    self.in_flight += 1;
                    self.worker.submit(request);
                }
            }
        }
        Ok(())
    }

    fn reset(&mut self) {
        self.worker.recall();
        self.worker.take_completions();
        self.in_flight = 0;
    }

    fn quiesce(&mut self, rings: &mut [Ring]) -> Result<(), Malformed> {
        let waiting = self.worker.recall().into_iter();
        let mut completions = self.worker.take_completions();
        completions.extend(waiting.map(|request| self.disk.execute(request)));
        self.in_flight = 0;
        completions
            .into_iter()
            .try_for_each(|done| rings[0].complete(done.head, done.written))
    }

    fn finish(&mut self) {
        for request in self.worker.recall() {
            self.disk.execute(request);
        }
    }
}
