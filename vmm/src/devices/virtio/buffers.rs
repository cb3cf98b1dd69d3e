//! The guest memory that a request reads or writes.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, AsRawFd};

use vm_memory::{Bytes, GuestAddress};

use super::malformed::Malformed;
use super::memory::DeviceMemory;

/// The most that one system call takes.
const MAX_PIECES: usize = 1024;

/// Pieces of guest RAM, treated as one run of bytes that is consumed from the front.
#[derive(Clone)]
pub struct Buffers {
    memory: DeviceMemory,
    /// Each is non-empty and lies within RAM.
    pieces: VecDeque<(u64, usize)>,
    len: usize,
}

#[derive(Clone, Copy)]
pub enum Direction {
    ToGuest,
    FromGuest,
}

/// Where in a file a transfer happens, and with which `RWF_` flags.
#[derive(Clone, Copy)]
pub struct Position {
    pub offset: libc::off_t,
    pub flags: i32,
}

impl Position {
    /// For sockets, and other files without offsets.
    pub const STREAM: Self = Self {
        offset: -1,
        flags: 0,
    };
}

impl Buffers {
    pub fn new(memory: DeviceMemory) -> Self {
        Self {
            memory,
            pieces: VecDeque::new(),
            len: 0,
        }
    }

    pub fn push(&mut self, mut address: GuestAddress, mut len: usize) -> Result<(), Malformed> {
        while len > 0 {
            let part = self.memory.contiguous(address, len);
            let outside = |_| Malformed("a buffer lies outside RAM");
            self.memory.slice(address, part).map_err(outside)?;
            // A chain has a limit, but each of its buffers could span every extent.
            if self.pieces.len() == MAX_PIECES {
                return Err(Malformed("a request has too many pieces"));
            }
            self.pieces.push_back((address.0, part));
            self.len += part;
            (address.0, len) = (address.0 + part as u64, len - part);
        }
        Ok(())
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Removes up to `limit` bytes from the first piece.
    fn next_piece(&mut self, limit: usize) -> Option<(u64, usize)> {
        let (address, len) = self.pieces.front_mut().filter(|_| limit > 0)?;
        let piece = (*address, limit.min(*len));
        *address += piece.1 as u64;
        *len -= piece.1;
        if *len == 0 {
            self.pieces.pop_front();
        }
        self.len -= piece.1;
        Some(piece)
    }

    /// Removes and returns the first `len` bytes, or all if there are fewer.
    pub fn take(&mut self, len: usize) -> Self {
        let mut front = Self::new(self.memory.clone());
        while let Some(piece) = self.next_piece(len - front.len) {
            front.pieces.push_back(piece);
            front.len += piece.1;
        }
        front
    }

    fn skip(&mut self, mut len: usize) {
        while let Some((_, count)) = self.next_piece(len) {
            len -= count;
        }
    }

    /// Copies bytes out of the guest.
    pub fn read(&mut self, mut bytes: &mut [u8]) -> Result<(), Malformed> {
        while !bytes.is_empty() {
            let (address, len) = self.next_piece(bytes.len()).ok_or(Malformed::TOO_SHORT)?;
            let (part, rest) = bytes.split_at_mut(len);
            self.memory.read_slice(part, GuestAddress(address))?;
            bytes = rest;
        }
        Ok(())
    }

    /// Copies bytes into the guest.
    pub fn write(&mut self, mut bytes: &[u8]) -> Result<(), Malformed> {
        while !bytes.is_empty() {
            let (address, len) = self.next_piece(bytes.len()).ok_or(Malformed::TOO_SHORT)?;
            let (part, rest) = bytes.split_at(len);
            self.memory.write_slice(part, GuestAddress(address))?;
            bytes = rest;
        }
        Ok(())
    }

    /// Lets the host free the memory. Returns how many pieces there were.
    pub fn discard(self) -> Result<usize, Malformed> {
        for &(address, len) in &self.pieces {
            self.memory.discard(GuestAddress(address), len)?;
        }
        Ok(self.pieces.len())
    }

    /// Reads from a file into the guest, with one system call.
    pub fn fill_from(&mut self, file: &impl AsFd, at: Position) -> io::Result<usize> {
        self.transfer(Direction::ToGuest, file, at)
    }

    /// Writes from the guest to a file, with one system call.
    pub fn send_to(&mut self, file: &impl AsFd, at: Position) -> io::Result<usize> {
        self.transfer(Direction::FromGuest, file, at)
    }

    /// The host's addresses, which are valid for as long as this is.
    pub fn vectors(&self, direction: Direction) -> io::Result<Vec<libc::iovec>> {
        let vectors = self.pieces.iter().map(|&(address, len)| {
            let host = match direction {
                Direction::ToGuest => self.memory.slice_to_write(GuestAddress(address), len),
                Direction::FromGuest => self.memory.slice(GuestAddress(address), len),
            };
            Ok(libc::iovec {
                iov_base: host
                    .map_err(io::Error::other)?
                    .ptr_guard_mut()
                    .as_ptr()
                    .cast(),
                iov_len: len,
            })
        });
        vectors.collect()
    }

    fn transfer(
        &mut self,
        direction: Direction,
        file: &impl AsFd,
        at: Position,
    ) -> io::Result<usize> {
        let vectors = self.vectors(direction)?;
        let count = i32::try_from(vectors.len()).map_err(io::Error::other)?;
        let fd = file.as_fd().as_raw_fd();
        let call = match direction {
            Direction::ToGuest => libc::preadv2,
            Direction::FromGuest => libc::pwritev2,
        };
        loop {
            // SAFETY: every vector lies in guest RAM, which `self.memory` keeps mapped, and to which
            // no Rust reference exists.
            let result = unsafe { call(fd, vectors.as_ptr(), count, at.offset, at.flags) };
            if let Ok(done) = usize::try_from(result) {
                self.skip(done);
                return Ok(done);
            }
            let error = io::Error::last_os_error();
            if error.kind() != io::ErrorKind::Interrupted {
                return Err(error);
            }
        }
    }
}
