//! TCP ports of this machine that lead to the deepest level.

use std::net::{Ipv4Addr, Shutdown, SocketAddrV4, TcpListener, TcpStream};
use std::num::NonZeroU16;
use std::str::FromStr;
use std::{io, thread};

use anyhow::{Context, Result};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Publish {
    pub host: SocketAddrV4,
    pub guest_port: u16,
}

impl FromStr for Publish {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let mut parts = text.rsplitn(3, ':');
            let mut port = || parts.next()?.parse().ok().map(NonZeroU16::get);
            let (guest_port, host_port) = (port()?, port()?);
            let address = match parts.next() {
                None | Some("localhost") => Ipv4Addr::LOCALHOST,
                Some(address) => address.parse().ok()?,
            };
            Some(Self {
                host: SocketAddrV4::new(address, host_port),
                guest_port,
            })
        };
        parse()
            .ok_or("write two ports from 1 to 65535, as in 8080:80, after an IPv4 address if any")
    }
}

impl Publish {
    pub fn listen(&self) -> Result<TcpListener> {
        TcpListener::bind(self.host).with_context(|| format!("cannot publish on {}", self.host))
    }

    /// Relays connections to `guest` for as long as this process lives.
    pub fn relay_to(&self, guest: Ipv4Addr) -> Result<()> {
        let (listener, server) = (self.listen()?, SocketAddrV4::new(guest, self.guest_port));
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                // On any failure the client sees its connection close, as it would with the emulator.
                let _ = thread::Builder::new()
                    .spawn(move || relay(&client, &TcpStream::connect(server)?));
            }
        });
        Ok(())
    }
}

fn relay(client: &TcpStream, server: &TcpStream) -> io::Result<()> {
    let forward = |mut from: &TcpStream, mut to: &TcpStream| {
        to.set_nodelay(true)?;
        let copied = io::copy(&mut from, &mut to);
        to.shutdown(if copied.is_ok() {
            Shutdown::Write
        } else {
            Shutdown::Both
        })
    };
    thread::scope(|scope| {
        thread::Builder::new().spawn_scoped(scope, || forward(client, server))?;
        forward(server, client)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_is_on_loopback_unless_told_otherwise() {
        let parsed = |text: &str| {
            text.parse()
                .map(|port: Publish| (port.host.to_string(), port.guest_port))
        };
        assert_eq!(parsed("8080:80"), Ok(("127.0.0.1:8080".into(), 80)));
        assert_eq!(parsed("0.0.0.0:1:2"), Ok(("0.0.0.0:1".into(), 2)));
        for text in ["80", ":80", "0:80", "80:65536", "::1:80:80", "80:80/udp"] {
            assert!(parsed(text).is_err(), "{text}");
        }
    }
}
