//! A page-fault handler that copies from a memory file what is around each page that is first touched.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use linux_raw_sys::general::{
    UFFD_EVENT_PAGEFAULT, UFFD_EVENT_REMOVE, uffd_msg, uffdio_copy, uffdio_range,
};
use linux_raw_sys::ioctl::{UFFDIO_COPY, UFFDIO_UNREGISTER, UFFDIO_WAKE};
use nestvm_os::end_with_this_thread;
use nestvm_protocol::Entry;
use rustix::event::{PollFd, PollFlags, poll};
use serde::Deserialize;
use vmm_sys_util::ioctl::ioctl_with_mut_ref;
use vmm_sys_util::sock_ctrl_msg::ScmSocket;

/// As much as KVM's `fault_around` maps for one fault.
const WINDOW_BYTES: u64 = 64 << 10;

/// The handler's process, which serves one VMM.
pub struct Pager {
    process: Child,
    socket: PathBuf,
}

impl Pager {
    /// Returns once it listens.
    pub fn start(socket: &Path, memory: &Path) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        let entry = Entry::ServePages {
            socket: socket.into(),
            memory: memory.into(),
        };
        command.args(entry.words()).stdout(Stdio::piped());
        end_with_this_thread(&mut command);
        let mut process = command
            .spawn()
            .context("cannot start the page-fault handler")?;
        let ready = process
            .stdout
            .take()
            .context("it has no output")?
            .read(&mut [0])?;
        ensure!(ready > 0, "the page-fault handler has failed");
        let socket = socket.into();
        Ok(Self { process, socket })
    }
}

impl Drop for Pager {
    fn drop(&mut self) {
        // It may have ended with its VMM.
        let _ = self.process.kill().and_then(|()| self.process.wait());
        let _ = fs::remove_file(&self.socket);
    }
}

#[derive(Deserialize)]
struct Region {
    base_host_virt_addr: u64,
    size: u64,
    offset: u64,
    page_size: u64,
}

pub fn main(socket: &Path, memory: &Path) -> Result<()> {
    // SAFETY: the file is a snapshot that nothing writes to, and only the kernel reads the mapping.
    let memory = unsafe {
        memmap2::MmapOptions::new()
            .populate()
            .map(&File::open(memory)?)
    }?;
    let listener = UnixListener::bind(socket)?;
    println!("listening");
    let (connection, mut text) = (listener.accept()?.0, [0; 4096]);
    let (len, faults) = connection.recv_with_fd(&mut text)?;
    let mut faults = faults.context("the VMM has sent no userfaultfd")?;
    let regions: Vec<Region> = serde_json::from_slice(&text[..len])?;
    let size: u64 = regions.iter().map(|region| region.size).sum();
    ensure!(size <= memory.len() as u64, "the memory file is too short");

    loop {
        let mut sources = [
            PollFd::new(&faults, PollFlags::IN),
            PollFd::new(&connection, PollFlags::IN),
        ];
        poll(&mut sources, None)?;
        if !sources[1].revents().is_empty() {
            return Ok(());
        }
        let mut bytes = [0; size_of::<uffd_msg>()];
        match faults.read(&mut bytes) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
            outcome => outcome?,
        };
        // SAFETY: the structure is packed, and any bytes are valid for it and for each of its parts.
        let (event, fault, removal) = unsafe {
            let message: uffd_msg = std::mem::transmute(bytes);
            (message.event, message.arg.pagefault, message.arg.remove)
        };
        match event.into() {
            UFFD_EVENT_PAGEFAULT => fill(&faults, &regions, &memory, fault.address)?,
            // The kernel's own zeros will do from now on.
            UFFD_EVENT_REMOVE => {
                let (start, len) = (removal.start, removal.end - removal.start);
                control(&faults, UFFDIO_UNREGISTER, uffdio_range { start, len })?;
            }
            _ => {}
        }
    }
}

fn fill(faults: &File, regions: &[Region], memory: &[u8], address: u64) -> Result<()> {
    let holds = |it: &&Region| address.wrapping_sub(it.base_host_virt_addr) < it.size;
    let region = regions
        .iter()
        .find(holds)
        .context("a fault lies outside RAM")?;
    let base = region.base_host_virt_addr;
    let around = |size: u64| {
        let offset = (address - base) / size * size;
        (base + offset, size.min(region.size - offset))
    };
    let copy = |(dst, len)| {
        let src = memory.as_ptr() as u64 + region.offset + (dst - base);
        let (mode, copy) = (0, 0);
        control(
            faults,
            UFFDIO_COPY,
            uffdio_copy {
                dst,
                src,
                len,
                mode,
                copy,
            },
        )
    };
    let (start, len) = around(region.page_size);
    // A balloon may have taken a part of the window. The page alone fails if a removal is under way
    // or it has come since, and the thread then tries again.
    copy(around(region.page_size.max(WINDOW_BYTES)))
        .or_else(|_| copy((start, len)))
        .or_else(|_| control(faults, UFFDIO_WAKE, uffdio_range { start, len }))
}

fn control<T>(faults: &File, request: u32, mut argument: T) -> Result<()> {
    // SAFETY: each caller passes its request's structure, and each request changes only the other
    // process's memory.
    match unsafe { ioctl_with_mut_ref(faults, request.into(), &mut argument) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()).context("the userfaultfd"),
    }
}
