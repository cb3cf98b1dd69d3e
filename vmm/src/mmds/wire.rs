//! IP packets between a TCP stack and its owner, in memory.

use std::collections::VecDeque;

use smoltcp::phy::{self, Checksum, DeviceCapabilities, Medium};
use smoltcp::time::Instant;

/// The most packets that wait for a guest. The stack keeps the rest in its own buffers.
pub const BACKLOG: usize = 64;

pub struct Wire {
    pub arriving: Option<Vec<u8>>,
    pub leaving: VecDeque<Vec<u8>>,
    /// How many more may leave.
    pub room: usize,
    mtu: usize,
}

impl Wire {
    pub fn new(mtu: usize) -> Self {
        Self {
            arriving: None,
            leaving: VecDeque::new(),
            room: BACKLOG,
            mtu,
        }
    }

    fn is_full(&self) -> bool {
        self.leaving.len() >= self.room
    }
}

pub struct Arrival(Vec<u8>);
pub struct Departure<'a>(&'a mut Wire);

impl phy::RxToken for Arrival {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(&self.0)
    }
}

impl phy::TxToken for Departure<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, write: F) -> R {
        let mut packet = vec![0; len];
        let result = write(&mut packet);
        if !self.0.is_full() {
            self.0.leaving.push_back(packet);
        }
        result
    }
}

impl phy::Device for Wire {
    type RxToken<'a> = Arrival;
    type TxToken<'a> = Departure<'a>;

    fn receive(&mut self, _: Instant) -> Option<(Arrival, Departure<'_>)> {
        Some((Arrival(self.arriving.take()?), Departure(self)))
    }

    fn transmit(&mut self, _: Instant) -> Option<Departure<'_>> {
        (!self.is_full()).then_some(Departure(self))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ip;
        capabilities.max_transmission_unit = self.mtu;
        // A guest leaves its own checksums to the device.
        capabilities.checksum.tcp = Checksum::Tx;
        capabilities
    }
}
