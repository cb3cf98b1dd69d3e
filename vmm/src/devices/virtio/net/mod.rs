//! virtio-net, on a TAP.
//!
//! The vCPU that rings the doorbell writes its frames to the TAP, straight from guest memory. It
//! then takes what the host's stack has answered meanwhile, so that a reply shares the interrupt
//! and needs no other thread. Other frames arrive through the event loop.

mod receive;
mod tap;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::{
    VIRTIO_NET_F_CSUM, VIRTIO_NET_F_GUEST_CSUM, VIRTIO_NET_F_GUEST_TSO4, VIRTIO_NET_F_GUEST_TSO6,
    VIRTIO_NET_F_HOST_TSO4, VIRTIO_NET_F_HOST_TSO6, VIRTIO_NET_F_MAC, VIRTIO_NET_F_MRG_RXBUF,
    VIRTIO_NET_F_MTU,
};

use super::buffers::Position;
use super::limiter::Limiter;
use super::ring::{Malformed, Ring};
use super::vhost::Vhost;
use super::{Counters, Device};
use crate::config::{NetworkInterface, RateLimiter};
use crate::events::{EventSet, Watcher};
use crate::memory::Ram;
use receive::Receiver;

/// The size of `virtio_net_hdr_v1`, which precedes every frame.
const HEADER_LEN: usize = 12;
/// That header, Ethernet's with a VLAN tag, and the largest IP packet.
const MAX_FRAME_LEN: usize = HEADER_LEN + 18 + 65535;

const RECEIVE: usize = 0;
const TRANSMIT: usize = 1;

const TAP: u32 = 0;

/// Reads six colon-separated pairs of hexadecimal digits.
pub fn parse_mac(text: &str) -> Option<[u8; 6]> {
    let byte = |pair: &str| {
        let is_pair = pair.len() == 2 && !pair.starts_with('+');
        u8::from_str_radix(pair, 16).ok().filter(|_| is_pair)
    };
    let bytes: Option<Vec<u8>> = text.split(':').map(byte).collect();
    bytes?.try_into().ok()
}

/// The host's side of a network device.
pub struct Interface {
    config: NetworkInterface,
    mac: Option<[u8; 6]>,
    tap: File,
}

impl Interface {
    pub fn open(config: &NetworkInterface) -> Result<Self> {
        let mac = config.guest_mac.as_deref().map(|text| {
            parse_mac(text).with_context(|| {
                format!("guest_mac `{text}` is not an address such as 06:00:ac:10:00:02")
            })
        });
        Ok(Self {
            mac: mac.transpose()?,
            tap: tap::open(&config.host_dev_name)?,
            config: config.clone(),
        })
    }

    /// With any file of frames in place of the TAP.
    #[cfg(any(test, feature = "fuzzing"))]
    pub fn on(tap: File, config: NetworkInterface) -> Self {
        let mac = config.guest_mac.as_deref().and_then(parse_mac);
        Self { config, mac, tap }
    }

    pub fn id(&self) -> &str {
        &self.config.iface_id
    }
}

/// What has gone in one direction.
#[derive(Default)]
struct Traffic {
    frames: u64,
    bytes: u64,
    dropped: u64,
}

impl Traffic {
    fn count(&mut self, frame_len: usize) {
        self.frames += 1;
        self.bytes += frame_len as u64;
    }
}

pub struct Net {
    interface: Interface,
    driver_features: u64,
    receiver: Receiver,
    transmit_limiter: Limiter,
    transmitted: Traffic,
    vhost: Option<Vhost>,
}

impl Net {
    pub fn new(interface: Interface, ram: &Arc<Ram>, watcher: &Watcher) -> io::Result<Self> {
        let vhost = if interface.config.vhost {
            Some(Vhost::new(interface.tap.try_clone()?, ram, watcher)?)
        } else {
            watcher.add(&interface.tap, TAP, EventSet::IN | EventSet::EDGE_TRIGGERED)?;
            None
        };
        Ok(Self {
            vhost,
            driver_features: 0,
            receiver: Receiver::new(Limiter::new(interface.config.rx_rate_limiter, watcher)?),
            transmit_limiter: Limiter::new(interface.config.tx_rate_limiter, watcher)?,
            transmitted: Traffic::default(),
            interface,
        })
    }

    pub fn update_limiters(
        &mut self,
        rx: Option<&RateLimiter>,
        tx: Option<&RateLimiter>,
    ) -> Result<()> {
        ensure!(
            self.vhost.is_none() || rx.or(tx).is_none(),
            "an interface with vhost has no rate limiters; shape its TAP with tc"
        );
        self.receiver.limiter.update(rx);
        self.transmit_limiter.update(tx);
        Ok(())
    }

    /// A frame that the TAP refuses, because it is down or the header is nonsense, is lost, as on
    /// a wire.
    fn transmit(&mut self, ring: &mut Ring) -> Result<(), Malformed> {
        while let Some(mut chain) = ring.pop()? {
            let (frame, tap) = (&mut chain.readable, &self.interface.tap);
            let len = frame.len();
            if !self.transmit_limiter.admit(len.min(MAX_FRAME_LEN)) {
                ring.put_back();
                break;
            }
            if (HEADER_LEN..=MAX_FRAME_LEN).contains(&len)
                && frame.send_to(tap, Position::STREAM).is_ok()
            {
                self.transmitted.count(len);
                self.receiver.tap_may_have_frames = true;
            } else {
                self.transmitted.dropped += 1;
            }
            ring.complete(chain.head, 0)?;
        }
        Ok(())
    }
}

impl Device for Net {
    fn kind(&self) -> u32 {
        VIRTIO_ID_NET
    }

    fn features(&self) -> u64 {
        1 << VIRTIO_NET_F_CSUM
            | 1 << VIRTIO_NET_F_HOST_TSO4
            | 1 << VIRTIO_NET_F_HOST_TSO6
            | 1 << VIRTIO_NET_F_GUEST_CSUM
            | 1 << VIRTIO_NET_F_GUEST_TSO4
            | 1 << VIRTIO_NET_F_GUEST_TSO6
            | 1 << VIRTIO_NET_F_MRG_RXBUF
            | u64::from(self.interface.mac.is_some()) << VIRTIO_NET_F_MAC
            | u64::from(self.interface.config.mtu.is_some()) << VIRTIO_NET_F_MTU
    }

    fn ring_count(&self) -> usize {
        2
    }

    fn config(&self) -> Vec<u8> {
        let mac = self.interface.mac.unwrap_or_default();
        let mtu = self.interface.config.mtu.unwrap_or(0);
        // The link status and the number of ring pairs, which are not offered, lie between.
        [&mac[..], &[0; 4], &mtu.to_le_bytes()].concat()
    }

    fn activate(&mut self, driver_features: u64) {
        self.driver_features = driver_features;
        if let Err(error) = tap::set_offloads(&self.interface.tap, tap::offloads(driver_features)) {
            let id = self.interface.id();
            log::warn!("interface `{id}` cannot set its TAP's offloads: {error}");
        }
    }

    fn host_event(&mut self, token: u32, _events: EventSet) {
        self.receiver.tap_may_have_frames |= token == TAP;
    }

    fn process(&mut self, rings: &mut [Ring]) -> Result<(), Malformed> {
        self.transmit(&mut rings[TRANSMIT])?;
        let (tap, features) = (&self.interface.tap, self.driver_features);
        self.receiver.run(tap, &mut rings[RECEIVE], features)
    }

    fn vhost(&mut self) -> Option<&mut Vhost> {
        self.vhost.as_mut()
    }

    fn reset(&mut self) {
        self.receiver.forget_frame();
    }

    /// A frame that waits for the guest is lost, like those still in the TAP.
    fn save(&self) -> Value {
        json!([self.receiver.limiter.save(), self.transmit_limiter.save()])
    }

    fn restore(&mut self, state: Value) -> Result<()> {
        let [rx, tx]: [Value; 2] = serde_json::from_value(state)?;
        self.receiver.limiter.restore(rx)?;
        self.transmit_limiter.restore(tx)
    }

    fn counters(&self) -> Counters {
        let (rx, tx) = (&self.receiver.traffic, &self.transmitted);
        Counters::from([
            ("rx_packets_count", rx.frames),
            ("rx_bytes_count", rx.bytes),
            ("rx_fails", rx.dropped),
            ("rx_rate_limiter_throttled", self.receiver.limiter.throttled),
            ("tx_packets_count", tx.frames),
            ("tx_bytes_count", tx.bytes),
            ("tx_fails", tx.dropped),
            ("tx_rate_limiter_throttled", self.transmit_limiter.throttled),
        ])
    }
}
