//! Frames from the host to the guest.

use std::fs::File;
use std::io::{ErrorKind, Read};

use virtio_bindings::virtio_net::{
    VIRTIO_NET_F_GUEST_CSUM, VIRTIO_NET_F_GUEST_TSO4, VIRTIO_NET_F_GUEST_TSO6,
    VIRTIO_NET_F_MRG_RXBUF, VIRTIO_NET_HDR_F_NEEDS_CSUM, VIRTIO_NET_HDR_GSO_NONE,
    VIRTIO_NET_HDR_GSO_TCPV4, VIRTIO_NET_HDR_GSO_TCPV6,
};
use virtio_queue::QueueT;

use super::frame::{HEADER_LEN, MAX_FRAME_LEN, Traffic};
use crate::devices::virtio::limiter::Limiter;
use crate::devices::virtio::malformed::Malformed;
use crate::devices::virtio::ring::{Chain, Ring};
use crate::mmds::Endpoint;

// Offsets in the header.
const FLAGS: usize = 0;
const SEGMENTATION: usize = 1;
/// Where the header says how many chains a frame fills.
const CHAIN_COUNT: std::ops::Range<usize> = 10..12;

/// A frame is read whole and then copied, so that it takes only the chains that it needs. Reading
/// straight into the guest would mean walking 64 KiB of buffers for every acknowledgement.
pub struct Receiver {
    pub limiter: Limiter,
    pub traffic: Traffic,
    /// The TAP's events are edge-triggered, so this stays set until a read finds nothing.
    pub tap_may_have_frames: bool,
    frame: Box<[u8]>,
    /// The length of the frame that waits in `frame`, or 0.
    waiting: usize,
}

impl Receiver {
    pub fn new(limiter: Limiter) -> Self {
        Self {
            limiter,
            traffic: Traffic::default(),
            tap_may_have_frames: false,
            frame: vec![0; MAX_FRAME_LEN].into(),
            waiting: 0,
        }
    }

    pub fn forget_frame(&mut self) {
        self.waiting = 0;
    }

    /// Whether the frame leaves work undone that the driver has not taken on. The TAP can still
    /// hold such frames for an earlier driver.
    fn needs_other_features(&self, features: u64) -> bool {
        let lacks = |feature: u32| features & 1 << feature == 0;
        let needs_checksum = u32::from(self.frame[FLAGS]) & VIRTIO_NET_HDR_F_NEEDS_CSUM != 0;
        needs_checksum && lacks(VIRTIO_NET_F_GUEST_CSUM)
            || match self.frame[SEGMENTATION].into() {
                VIRTIO_NET_HDR_GSO_NONE => false,
                VIRTIO_NET_HDR_GSO_TCPV4 => lacks(VIRTIO_NET_F_GUEST_TSO4),
                VIRTIO_NET_HDR_GSO_TCPV6 => lacks(VIRTIO_NET_F_GUEST_TSO6),
                _ => true,
            }
    }

    fn has_frame(&mut self, mut tap: &File, own: Option<&mut Endpoint>, features: u64) -> bool {
        if self.waiting == 0
            && let Some(frame) = own.and_then(Endpoint::take_frame)
        {
            self.waiting = HEADER_LEN + frame.len();
            self.frame[..HEADER_LEN].fill(0);
            self.frame[HEADER_LEN..self.waiting].copy_from_slice(&frame);
        }
        while self.waiting == 0 && self.tap_may_have_frames {
            match tap.read(&mut self.frame).map_err(|error| error.kind()) {
                Ok(HEADER_LEN..) if self.needs_other_features(features) => {
                    self.traffic.dropped += 1;
                }
                Ok(len @ HEADER_LEN..) => self.waiting = len,
                Err(ErrorKind::Interrupted) => {}
                other => {
                    self.traffic.dropped += u64::from(other != Err(ErrorKind::WouldBlock));
                    self.tap_may_have_frames = false;
                }
            }
        }
        self.waiting > 0
    }

    /// Delivers frames until they, the ring or the limiter run out. The metadata's go first.
    pub fn run(
        &mut self,
        tap: &File,
        mut metadata: Option<&mut Endpoint>,
        ring: &mut Ring,
        features: u64,
    ) -> Result<(), Malformed> {
        let merges = features & 1 << VIRTIO_NET_F_MRG_RXBUF != 0;
        let max_chains = if merges { ring.queue.size().into() } else { 1 };
        let mut chains = Vec::new();
        while self.has_frame(tap, metadata.as_deref_mut(), features) {
            let mut room = 0;
            while room < self.waiting
                && chains.len() < max_chains
                && let Some(chain) = ring.pop()?
            {
                if chain.writable.len() < HEADER_LEN {
                    return Err(Malformed::TOO_SHORT);
                }
                room += chain.writable.len();
                chains.push(chain);
            }
            let fits = room >= self.waiting;
            if fits && self.limiter.admit(self.waiting) {
                self.deliver(&mut chains, ring, features)?;
            } else {
                let can_never_fit = !fits && chains.len() == max_chains;
                chains.drain(..).for_each(|_| ring.put_back());
                if !can_never_fit {
                    break;
                }
                self.traffic.dropped += 1;
            }
            self.forget_frame();
        }
        Ok(())
    }

    fn deliver(
        &mut self,
        chains: &mut Vec<Chain>,
        ring: &mut Ring,
        features: u64,
    ) -> Result<(), Malformed> {
        if features & 1 << VIRTIO_NET_F_GUEST_CSUM == 0 {
            // The TAP marks checksums as valid even for a driver that must see no flags.
            self.frame[FLAGS] = 0;
        }
        self.frame[CHAIN_COUNT].copy_from_slice(&chains.len().to_le_bytes()[..2]);
        let mut rest = &self.frame[..self.waiting];
        let mut used = Vec::with_capacity(chains.len());
        for mut chain in chains.drain(..) {
            let part;
            (part, rest) = rest.split_at(rest.len().min(chain.writable.len()));
            chain.writable.write(part)?;
            used.push((chain.head, part.len()));
        }
        self.traffic.count(self.waiting);
        ring.complete_together(&used)
    }
}
