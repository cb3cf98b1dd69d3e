//! Listening Unix sockets.

use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result, bail};

use crate::events::EventSet;

/// A non-blocking listener that removes its socket file when dropped.
pub struct Listener {
    socket: UnixListener,
    path: PathBuf,
    keep_file: bool,
}

impl Listener {
    /// What to watch a listener for. Edges, or running out of descriptors would spin the loop.
    pub const EVENTS: EventSet = EventSet::IN.union(EventSet::EDGE_TRIGGERED);

    pub fn bind(path: &Path) -> Result<Self> {
        let socket = match UnixListener::bind(path) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
                bail!("{} exists already; remove it", path.display())
            }
            result => result.with_context(|| format!("cannot listen on {}", path.display()))?,
        };
        socket.set_nonblocking(true)?;
        Ok(Self {
            socket,
            path: path.to_owned(),
            keep_file: false,
        })
    }

    /// Binds, replacing the socket that a killed process has left behind.
    pub fn take_over(path: &Path) -> Result<Self> {
        let is_socket = path
            .symlink_metadata()
            .is_ok_and(|found| found.file_type().is_socket());
        if is_socket
            && dial(path).is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
        {
            fs::remove_file(path).with_context(|| format!("cannot replace {}", path.display()))?;
        }
        Self::bind(path)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn keep_file(&mut self) {
        self.keep_file = true;
    }

    /// The next waiting client, made non-blocking.
    pub fn accept(&self) -> Option<UnixStream> {
        let (stream, _) = self.socket.accept().ok()?;
        stream.set_nonblocking(true).ok()?;
        Some(stream)
    }
}

impl AsRawFd for Listener {
    fn as_raw_fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if !self.keep_file {
            // Someone else may have removed it, which is as good.
            let _ = fs::remove_file(&self.path);
        }
    }
}

/// Connects without blocking: a listener whose queue is full counts as absent.
pub fn dial(path: &Path) -> io::Result<UnixStream> {
    let kind = socket2::Type::from(libc::SOCK_STREAM | libc::SOCK_NONBLOCK);
    let socket = socket2::Socket::new(socket2::Domain::UNIX, kind, None)?;
    socket.connect(&socket2::SockAddr::unix(path)?)?;
    Ok(std::os::fd::OwnedFd::from(socket).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_dead_socket_is_taken_over() {
        let directory = tempfile::tempdir().unwrap();
        let [socket, file] = ["socket", "file"].map(|name| directory.path().join(name));
        fs::write(&file, "kept").unwrap();
        assert!(Listener::take_over(&file).is_err());

        let live = UnixListener::bind(&socket).unwrap();
        assert!(Listener::take_over(&socket).is_err());
        // Closing would not do: a child that another test is spawning may share the socket.
        socket2::SockRef::from(&live)
            .shutdown(std::net::Shutdown::Both)
            .unwrap();
        Listener::take_over(&socket).unwrap();
    }
}
