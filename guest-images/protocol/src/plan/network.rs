//! The addresses of a stack.

use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

/// One /24 for the whole stack. Hypervisors route within it, so nothing needs a bridge or NAT.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Network {
    pub prefix: [u8; 3],
    pub name_server: Option<Ipv4Addr>,
}

impl Network {
    /// That of QEMU's user-mode stack, which also sets the host numbers below.
    pub const EMULATED: Self = Self {
        prefix: [10, 0, 2],
        name_server: Some(Ipv4Addr::new(10, 0, 2, 3)),
    };

    pub fn gateway(self) -> Ipv4Addr {
        self.address(2)
    }

    pub fn deepest(self) -> Ipv4Addr {
        self.address(15)
    }

    pub fn hypervisor(self, level: usize) -> Ipv4Addr {
        self.address(u8::try_from(100 + level).unwrap_or(u8::MAX))
    }

    /// That of another guest of the same hypervisor, by its place among them.
    pub fn for_guest(mut self, place: u8) -> Self {
        self.prefix[2] = self.prefix[2].wrapping_add(place);
        self
    }

    pub fn contains(self, address: Ipv4Addr) -> bool {
        address.octets().starts_with(&self.prefix)
    }

    /// Differs between the stacks of one host, as the prefix does.
    pub fn tap_name(self) -> String {
        format!("nestvm{:02x}{:02x}", self.prefix[1], self.prefix[2])
    }

    fn address(self, host: u8) -> Ipv4Addr {
        let [a, b, c] = self.prefix;
        Ipv4Addr::new(a, b, c, host)
    }
}
