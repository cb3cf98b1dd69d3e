//! virtio-rng, fed by the host kernel's generator.

use std::io;

use serde_json::Value;
use virtio_bindings::virtio_ids::VIRTIO_ID_RNG;

use super::limiter::Limiter;
use super::ring::{Malformed, Ring};
use super::{Counters, Device};
use crate::config;
use crate::events::Watcher;

/// A larger buffer is filled only this far, which the specification allows.
const MAX_REQUEST: usize = 4096;

pub struct Entropy {
    limiter: Limiter,
    requests: u64,
    bytes: u64,
}

impl Entropy {
    pub fn new(config: &config::Entropy, watcher: &Watcher) -> io::Result<Self> {
        Ok(Self {
            limiter: Limiter::new(config.rate_limiter, watcher)?,
            requests: 0,
            bytes: 0,
        })
    }
}

/// Returns the part of `space` that was filled. In a static program the `getrandom` crate opens
/// `/dev/urandom` instead, which a confined VMM cannot do.
fn fill_randomly(space: &mut [u8]) -> &[u8] {
    // SAFETY: the call writes at most `space.len()` bytes, to `space`.
    let filled = unsafe { libc::getrandom(space.as_mut_ptr().cast(), space.len(), 0) };
    &space[..filled.try_into().unwrap_or(0)]
}

impl Device for Entropy {
    fn kind(&self) -> u32 {
        VIRTIO_ID_RNG
    }

    fn features(&self) -> u64 {
        0
    }

    fn ring_count(&self) -> usize {
        1
    }

    fn config(&self) -> Vec<u8> {
        Vec::new()
    }

    fn process(&mut self, rings: &mut [Ring]) -> Result<(), Malformed> {
        let ring = &mut rings[0];
        let mut space = [0; MAX_REQUEST];
        while let Some(mut chain) = ring.pop()? {
            let len = chain.writable.len().min(MAX_REQUEST);
            if len == 0 {
                return Err(Malformed::TOO_SHORT);
            }
            if !self.limiter.admit(len) {
                ring.put_back();
                break;
            }
            let random = fill_randomly(&mut space[..len]);
            chain.writable.write(random)?;
            ring.complete(chain.head, random.len())?;
            self.requests += 1;
            self.bytes += random.len() as u64;
        }
        Ok(())
    }

    fn reset(&mut self) {}

    fn save(&self) -> Value {
        self.limiter.save()
    }

    fn restore(&mut self, state: Value) -> anyhow::Result<()> {
        self.limiter.restore(state)
    }

    fn counters(&self) -> Counters {
        Counters::from([
            ("entropy_event_count", self.requests),
            ("entropy_bytes", self.bytes),
            ("entropy_rate_limiter_throttled", self.limiter.throttled),
        ])
    }
}
