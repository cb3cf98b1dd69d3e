//! The guest's time of day, by which the server dates what the guest changes.
//!
//! The host would date it by its own, and `make` in the guest would compare two clocks. Every level
//! of a stack counts the same ticks, so the server needs only the guest's distance from L0's count.

use fuse_backend_rs::abi::fuse_abi::InHeader;
use rustix::ioctl::{Opcode, opcode};
use rustix::time::{ClockId, Timespec, clock_gettime};
use vm_memory::ByteValued;

use crate::wire::{REQUEST_HEADER_BYTES, op, put};

const NANOS_PER_SECOND: i64 = 1_000_000_000;

/// A guest's raw monotonic clock and its time of day, in nanoseconds.
pub type Reading = [i64; 2];

/// An ioctl on a share's root, by which the guest passes a [`Reading`] whenever its clock is set.
pub const TELL_TIME: Opcode = opcode::write::<Reading>(b'N', 0xe0);

/// This machine's.
pub fn reading() -> Reading {
    // In the other order, a delay between the two would date files in the future.
    let time_of_day = nanoseconds(ClockId::Realtime);
    [count(), time_of_day]
}

/// A message with this machine's count. An emulated L0 sends one before each request, since the
/// server is outside and has a faster clock.
pub fn tick() -> Vec<u8> {
    let header = InHeader {
        len: u32::try_from(REQUEST_HEADER_BYTES + size_of::<i64>()).expect("it is small"),
        opcode: op::TICK,
        ..Default::default()
    };
    let mut message = header.as_slice().to_vec();
    put(&mut message, count());
    message
}

fn count() -> i64 {
    nanoseconds(ClockId::MonotonicRaw)
}

fn nanoseconds(clock: ClockId) -> i64 {
    let time = clock_gettime(clock);
    time.tv_sec * NANOS_PER_SECOND + time.tv_nsec
}

#[derive(Default)]
pub(crate) struct GuestClock {
    /// L0's count, if that is not this machine's.
    tick: Option<i64>,
    /// How far the guest's count is ahead of L0's. A reading's delay only ever makes it seem less.
    lead: Option<i64>,
    /// The guest's time of day when its count was 0.
    epoch: i64,
}

impl GuestClock {
    pub fn note_tick(&mut self, count: i64) {
        self.tick = Some(count);
    }

    pub fn note_reading(&mut self, [count, time_of_day]: Reading) {
        self.lead = self.lead.max(Some(count.saturating_sub(self.l0_count())));
        self.epoch = time_of_day.saturating_sub(count);
    }

    /// It is never later than the guest's clock will be when the reply arrives.
    pub fn now(&self) -> Option<Timespec> {
        let count = self.lead?.saturating_add(self.l0_count());
        let time = count.saturating_add(self.epoch);
        Some(Timespec {
            tv_sec: time.div_euclid(NANOS_PER_SECOND),
            tv_nsec: time.rem_euclid(NANOS_PER_SECOND),
        })
    }

    fn l0_count(&self) -> i64 {
        self.tick.unwrap_or_else(count)
    }
}
