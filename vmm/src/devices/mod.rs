//! Emulated devices. They know nothing of KVM.

pub mod bus;
pub mod console;
pub mod control;
pub mod mirror;
pub mod rtc;
pub mod serial;
#[cfg(any(test, feature = "fuzzing"))]
pub mod testing;
pub mod virtio;

use vmm_sys_util::eventfd::EventFd;

/// A message-signalled interrupt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Msi {
    pub address: u64,
    pub data: u32,
    /// The sender's PCI bus, device and function.
    pub requester: u32,
}

/// Where devices send interrupts. One that the guest has misconfigured is dropped.
pub trait InterruptController: Send + Sync {
    /// Raises an edge-triggered shared peripheral interrupt.
    fn pulse(&self, spi: u32);

    fn send_msi(&self, msi: Msi);

    /// Has a 16-bit write of `value` signal `event` and not reach the bus, or undoes that. This is
    /// only a shortcut, and may do nothing.
    fn wire_doorbell(&self, _event: &EventFd, _address: u64, _value: u16, _connected: bool) {}

    /// Has `event` send a message and not become readable, or undoes that. This too may do nothing.
    fn wire_msi(&self, _event: &EventFd, _msi: Option<Msi>) {}
}

/// The low and high 32 bits.
#[expect(clippy::cast_possible_truncation, reason = "both halves are kept")]
pub const fn halves(value: u64) -> (u32, u32) {
    (value as u32, (value >> 32) as u32)
}

/// The number in up to eight little-endian bytes.
pub fn from_le(bytes: &[u8]) -> u64 {
    let mut padded = [0; 8];
    copy_from(bytes, 0, &mut padded);
    u64::from_le_bytes(padded)
}

/// Fills `data` from `source` at `offset`, with zeros for what lies past its end.
pub fn copy_from(source: &[u8], offset: usize, data: &mut [u8]) {
    let source = source.get(offset..).unwrap_or_default();
    let len = source.len().min(data.len());
    data[..len].copy_from_slice(&source[..len]);
    data[len..].fill(0);
}
