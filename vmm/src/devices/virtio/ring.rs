//! One virtqueue, as a device uses it.

use std::sync::Arc;

use virtio_queue::{Queue, QueueOwnedT, QueueT};

use super::buffers::Buffers;
use crate::memory::Ram;

pub const RING_SIZE: u16 = 256;
/// The most chains taken in one go. A guest can refill a ring for ever, even by DMA, and must not
/// keep a thread and the device's lock that way.
const TURN_BUDGET: u16 = 2 * RING_SIZE;

/// The driver broke the virtio specification. The device stops until it is reset.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Malformed(pub &'static str);

impl Malformed {
    pub const TOO_SHORT: Self = Self("a request's buffers are too short");
}

impl From<virtio_queue::Error> for Malformed {
    fn from(_: virtio_queue::Error) -> Self {
        Self("a ring's addresses or indexes are invalid")
    }
}

impl From<vm_memory::GuestMemoryError> for Malformed {
    fn from(_: vm_memory::GuestMemoryError) -> Self {
        Self("an address lies outside RAM")
    }
}

/// One request: what the device may read, then what it may write.
pub struct Chain {
    pub head: u16,
    pub readable: Buffers,
    pub writable: Buffers,
}

pub struct Ring {
    pub(super) queue: Queue,
    ram: Arc<Ram>,
    budget: u16,
    used_this_turn: bool,
}

impl Ring {
    pub(super) fn new(ram: Arc<Ram>) -> Self {
        Self {
            queue: Queue::new(RING_SIZE).expect("the size is a power of two"),
            ram,
            budget: 0,
            used_this_turn: false,
        }
    }

    /// The next request. After `None`, the device is run again when there is another; until then
    /// the driver is spared its notifications.
    pub fn pop(&mut self) -> Result<Option<Chain>, Malformed> {
        let memory = self.ram.view();
        if self.budget == 0 || !self.queue.ready() {
            return Ok(None);
        }
        let mut next = self.queue.iter(memory)?.next();
        if next.is_none() && self.queue.enable_notification(memory)? {
            next = self.queue.iter(memory)?.next();
        }
        let Some(descriptors) = next else {
            return Ok(None);
        };
        self.budget -= 1;

        let mut chain = Chain {
            head: descriptors.head_index(),
            readable: Buffers::new(self.ram.clone()),
            writable: Buffers::new(self.ram.clone()),
        };
        for descriptor in descriptors.take(RING_SIZE.into()) {
            let buffers = if descriptor.is_write_only() {
                &mut chain.writable
            } else if chain.writable.is_empty() {
                &mut chain.readable
            } else {
                return Err(Malformed("a readable buffer follows a writable one"));
            };
            buffers.push(descriptor.addr(), descriptor.len() as usize)?;
            if !descriptor.has_next() {
                return Ok(Some(chain));
            }
        }
        Err(Malformed("a descriptor chain has no end"))
    }

    /// Undoes the last `pop`.
    pub fn put_back(&mut self) {
        self.queue.go_to_previous_position();
        self.budget += 1;
    }

    /// Returns a request to the driver, with the number of bytes written to it.
    pub fn complete(&mut self, head: u16, written: usize) -> Result<(), Malformed> {
        let written = u32::try_from(written).unwrap_or(u32::MAX);
        self.used_this_turn = true;
        Ok(self.queue.add_used(self.ram.view(), head, written)?)
    }

    pub(super) fn is_misplaced(&self) -> bool {
        self.queue.ready() && !self.queue.is_valid(self.ram.view())
    }

    pub(super) fn begin_turn(&mut self) {
        self.budget = TURN_BUDGET;
        self.used_this_turn = false;
    }

    pub(super) fn ran_out_of_budget(&self) -> bool {
        self.budget == 0
    }

    /// Whether the driver wants an interrupt for what this turn completed.
    pub(super) fn wants_interrupt(&mut self) -> bool {
        self.used_this_turn
            && self
                .queue
                .needs_notification(self.ram.view())
                .unwrap_or(true)
    }
}
