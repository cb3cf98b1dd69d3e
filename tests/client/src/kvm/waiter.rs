//! Keeps one vCPU entered while another does something.

use std::thread;
use std::time::Duration;

use anyhow::Result;

use super::cpus;
use super::machine::{PAGE, Ram};
use crate::hypervisor::RAM;

/// The page before would make an `HVC` a call for `ARCH_WORKAROUND_1`, which KVM answers itself.
pub const FLAG: u64 = RAM + 9 * PAGE;

/// Sets the word at `x0`, and spins until it is cleared.
pub const WAIT: [u32; 4] = [
    0xf900_0000, // str x0, [x0]
    0xd503_203f, // yield
    0xf940_0001, // ldr x1, [x0]
    0xb5ff_ffc1, // cbnz x1, .-8
];

/// `wait` must run [`WAIT`] on [`FLAG`]. `act` runs meanwhile, on another CPU.
pub fn while_waiting<W: Send, A>(
    ram: Ram,
    wait: impl FnOnce() -> Result<W> + Send,
    act: impl FnOnce() -> Result<A>,
) -> Result<(W, A)> {
    cpus::pin(0)?;
    thread::scope(|scope| {
        let waiter = scope.spawn(|| cpus::pin(1).and_then(|()| wait()));
        while ram.read(FLAG) == 0 && !waiter.is_finished() {
            thread::sleep(Duration::from_micros(200));
        }
        let acted = act();
        ram.write(FLAG, 0_u64);
        let waited = waiter.join().expect("the waiting thread panicked");
        Ok((waited?, acted?))
    })
}
