//! A page of RAM whose first use waits, so that a check can act in the middle of a fault.

use std::fs::File;
use std::io::Read;
use std::os::fd::{AsRawFd, FromRawFd};

use anyhow::Result;
use nix::errno::Errno;

use super::machine::{PAGE, Ram};

const UFFDIO_API: u64 = 0xc018_aa3f;
const UFFDIO_REGISTER: u64 = 0xc020_aa00;
const UFFDIO_COPY: u64 = 0xc028_aa03;

/// Dropping it lets the use go on, with a page of zeros.
pub struct HeldPage {
    faults: File,
    host_address: u64,
}

impl HeldPage {
    pub fn new(ram: Ram, address: u64) -> Result<Self> {
        // SAFETY: the call takes only flags.
        let number = Errno::result(unsafe { libc::syscall(libc::SYS_userfaultfd, 0) })?;
        let this = Self {
            // SAFETY: the descriptor is new, and nothing else owns it.
            faults: unsafe { File::from_raw_fd(number.try_into()?) },
            host_address: ram.host_address(address) as u64,
        };
        this.control(UFFDIO_API, [0xaa, 0, 0, 0, 0])?;
        this.control(UFFDIO_REGISTER, [this.host_address, PAGE, 1, 0, 0])?;
        Ok(this)
    }

    pub fn await_use(&mut self) -> Result<()> {
        Ok(self.faults.read_exact(&mut [0; 32])?)
    }

    pub fn release_with(self, words: &[u64; 512]) -> Result<()> {
        self.control(
            UFFDIO_COPY,
            [self.host_address, words.as_ptr() as u64, PAGE, 0, 0],
        )
    }

    fn control(&self, request: u64, mut words: [u64; 5]) -> Result<()> {
        // SAFETY: no request's structure is longer than these words, and only RAM changes.
        Errno::result(unsafe { libc::ioctl(self.faults.as_raw_fd(), request, &raw mut words) })?;
        Ok(())
    }
}
