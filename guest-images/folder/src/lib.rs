//! Serves a host folder to an untrusted guest, as FUSE messages on a byte stream.
//!
//! The server takes one name at a time from an open directory and follows no link. It needs only a
//! fixed number of descriptors, however many files the guest knows or has open.

mod attributes;
pub mod clock;
mod contents;
mod handles;
mod names;
mod nodes;
mod policy;
mod server;
#[cfg(test)]
mod tests;
mod wire;

use std::fs::File;
use std::io::{self, BufReader, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::fs::Mode;
use rustix::ioctl::{Opcode, opcode};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit, umask};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use server::Server;
pub use wire::{MAX_MESSAGE_BYTES, REQUEST_HEADER_BYTES, read_message};

/// An ioctl on a share's root, which returns once the host's storage has all that the server wrote.
pub const FLUSH: Opcode = opcode::none(b'N', 0xe1);

/// How long a guest whose clock keeps real time takes a name or its attributes on trust.
pub const TRUST: Duration = Duration::from_secs(1);

/// How a folder is served.
#[derive(Clone, Copy)]
pub struct Terms {
    /// Whatever the guest mounts it as.
    pub read_only: bool,
    /// How long the guest may take a name or its attributes on trust, by its own clock.
    pub trust: Duration,
}

/// Why a server has stopped.
#[derive(Debug, PartialEq)]
enum Ending {
    /// The stream has ended.
    Hangup,
    /// The folder did not keep what a program takes for written. This is the cause. The request
    /// stays unanswered, so that the guest cannot finish before the loss is known.
    LostWrite(String),
}

/// A server's process. It answers the requests on its standard input, and prints the cause of a
/// lost write, and nothing else, on its standard output.
pub fn main(folder: &Path, terms: Terms) -> Result<()> {
    let stream = io::stdin().as_fd().try_clone_to_owned()?;
    if let Ending::LostWrite(cause) = serve(folder, terms, &stream.into())? {
        io::stdout().write_all(format!("{cause}\n").as_bytes())?;
    }
    Ok(())
}

/// This changes the process's umask, limits and capabilities.
fn serve(folder: &Path, terms: Terms, stream: &File) -> Result<Ending> {
    let descriptors = prepare_process().context("cannot prepare to serve a folder")?;
    let server = Server::open(folder, terms, Room::with(descriptors))
        .with_context(|| format!("cannot open {}", folder.display()))?;
    Ok(answer_all(server, stream)?)
}

fn answer_all(mut server: Server, mut stream: &File) -> io::Result<Ending> {
    let mut input = BufReader::new(stream);
    let (mut request, mut reply) = (Vec::new(), Vec::new());
    while read_message(&mut input, REQUEST_HEADER_BYTES, &mut request)? {
        if let Err(cause) = server.answer(&request, &mut reply) {
            return Ok(Ending::LostWrite(io::Error::from(cause).to_string()));
        }
        match stream.write_all(&reply) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => break,
            outcome => outcome?,
        }
    }
    Ok(Ending::Hangup)
}

/// What a guest can make its server hold.
#[derive(Clone, Copy)]
struct Room {
    nodes: usize,
    handles: usize,
    node_descriptors: usize,
    handle_descriptors: usize,
}

impl Room {
    fn with(descriptors: usize) -> Self {
        // For the streams, the file systems to flush, and the request at hand.
        let spare = descriptors.saturating_sub(64).max(8);
        let node_descriptors = (spare / 4).min(4096);
        Self {
            nodes: 1 << 20,
            handles: 1 << 20,
            node_descriptors,
            handle_descriptors: spare - node_descriptors,
        }
    }
}

/// Returns how many descriptors it may open.
fn prepare_process() -> io::Result<usize> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let current = maximum;
    setrlimit(Resource::Nofile, Rlimit { current, maximum })?;
    // The guest has applied its own.
    umask(Mode::empty());
    // SAFETY: no handler is involved. A write beyond `ulimit -f` then fails as any other.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
    // With the first, root's write would leave a set-user-ID program so.
    let unwanted = CapabilitySet::FSETID | CapabilitySet::MKNOD;
    let mut sets = capabilities(None)?;
    sets.effective -= unwanted;
    sets.permitted -= unwanted;
    set_capabilities(None, sets)?;
    Ok(maximum.map_or(usize::MAX, |it| it.try_into().unwrap_or(usize::MAX)))
}
