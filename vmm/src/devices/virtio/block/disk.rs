//! A drive's host file, and the requests that run against it.

use std::fs::{File, TryLockError};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use anyhow::{Result, bail, ensure};
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_ID_BYTES, VIRTIO_BLK_S_IOERR, VIRTIO_BLK_S_OK, VIRTIO_BLK_S_UNSUPP,
    VIRTIO_BLK_T_FLUSH, VIRTIO_BLK_T_GET_ID, VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT,
};

use crate::config::{CacheType, Drive};
use crate::devices::virtio::buffers::{Buffers, Position};
use crate::devices::virtio::ring::{Chain, Malformed};
use crate::devices::{copy_from, from_le, halves};
use crate::resources::open_sized;

const SECTOR: u64 = 512;
const RAMFS_MAGIC: libc::__fsword_t = 0x8584_58f6;

pub struct Request {
    head: u16,
    kind: u32,
    sector: u64,
    data: Buffers,
    status: Buffers,
}

impl Request {
    pub(super) fn parse(mut chain: Chain) -> Result<Self, Malformed> {
        let mut header = [0; 16];
        chain.readable.read(&mut header)?;
        let kind = halves(from_le(&header)).0;
        let data_len = chain
            .writable
            .len()
            .checked_sub(1)
            .ok_or(Malformed::TOO_SHORT)?;
        let writable = chain.writable.take(data_len);
        Ok(Self {
            head: chain.head,
            kind,
            sector: from_le(&header[8..]),
            data: if kind == VIRTIO_BLK_T_OUT {
                chain.readable
            } else {
                writable
            },
            status: chain.writable,
        })
    }

    /// The bytes that it moves to or from the disk.
    pub(super) fn transfer_len(&self) -> usize {
        match self.kind {
            VIRTIO_BLK_T_IN | VIRTIO_BLK_T_OUT => self.data.len(),
            _ => 0,
        }
    }

    fn complete(mut self, status: u32) -> Completion {
        let wrote_data = status == VIRTIO_BLK_S_OK && self.kind != VIRTIO_BLK_T_OUT;
        // `parse` kept this byte, and it lies in RAM.
        let _ = self.status.write(&status.to_le_bytes()[..1]);
        Completion {
            head: self.head,
            kind: self.kind,
            transferred: (status == VIRTIO_BLK_S_OK).then(|| self.transfer_len()),
            written: 1 + if wrote_data { self.data.len() } else { 0 },
        }
    }
}

pub struct Completion {
    pub head: u16,
    pub written: usize,
    pub kind: u32,
    /// `None` if the request failed.
    pub transferred: Option<usize>,
}

pub struct Disk {
    file: File,
    /// Bytes past the last whole sector are out of the guest's reach.
    pub(super) sectors: u64,
    pub(super) drive: Drive,
    /// The file lives in RAM, so no request can wait for storage.
    pub(super) in_memory: bool,
}

impl Disk {
    pub fn open(drive: &Drive) -> Result<Self> {
        Self::open_after(None, drive.clone())
    }

    /// The same drive on another file, or on the same one at its present size.
    pub fn reopen(&self, path: &Path) -> Result<Self> {
        let mut drive = self.drive.clone();
        drive.path_on_host = path.into();
        Self::open_after(Some(&self.file), drive)
    }

    fn open_after(previous: Option<&File>, drive: Drive) -> Result<Self> {
        let (mut file, size) =
            open_sized(&drive.path_on_host, !drive.is_read_only).map_err(|error| {
                use io::ErrorKind::{PermissionDenied, ReadOnlyFilesystem};
                match error.downcast_ref().map(io::Error::kind) {
                    Some(PermissionDenied | ReadOnlyFilesystem) if !drive.is_read_only => {
                        error.context("cannot open it for writing; allow that, or set is_read_only")
                    }
                    _ => error,
                }
            })?;
        let identity = |file: &File| file.metadata().map(|meta| (meta.dev(), meta.ino()));
        if let Some(previous) = previous
            && identity(previous)? == identity(&file)?
        {
            // A duplicate shares the lock, with which a new opening would clash.
            file = previous.try_clone()?;
        }
        let lock = if drive.is_read_only {
            file.try_lock_shared()
        } else {
            file.try_lock()
        };
        // Any other error comes from a file system without locks, which is no reason to refuse.
        if let Err(TryLockError::WouldBlock) = lock {
            bail!("another drive or VM is using it; use a copy, or make every user read-only");
        }
        let mut magic = [0; 4];
        file.read_at(&mut magic, 0)?;
        ensure!(
            &magic != b"QFI\xfb",
            "this is a qcow2 image, and drives are raw; convert it with `qemu-img convert -O raw`"
        );

        Ok(Self {
            sectors: size / SECTOR,
            in_memory: is_in_memory(&file)?,
            drive,
            file,
        })
    }

    pub fn id(&self) -> &str {
        &self.drive.drive_id
    }

    pub(super) fn can_flush(&self) -> bool {
        self.drive.cache_type == CacheType::Writeback
    }

    /// Runs a request, however long it takes.
    pub(super) fn execute(&self, request: Request) -> Completion {
        let status = self.run(&request, 0).unwrap_or_else(|error| {
            log::warn!("a drive's request failed: {error}");
            VIRTIO_BLK_S_IOERR
        });
        request.complete(status)
    }

    /// Runs a request if that needs no wait for storage. One that is handed back may have been
    /// done in part, and can be repeated.
    pub(super) fn try_execute(&self, request: Request) -> Result<Completion, Request> {
        if self.in_memory {
            return Ok(self.execute(request));
        }
        if request.kind == VIRTIO_BLK_T_FLUSH {
            return Err(request);
        }
        match self.run(&request, libc::RWF_NOWAIT) {
            Ok(status) => Ok(request.complete(status)),
            Err(_) => Err(request),
        }
    }

    fn run(&self, request: &Request, flags: i32) -> io::Result<u32> {
        let mut data = request.data.clone();
        let transfer = match request.kind {
            VIRTIO_BLK_T_IN => Buffers::fill_from,
            VIRTIO_BLK_T_OUT if self.drive.is_read_only => return Ok(VIRTIO_BLK_S_IOERR),
            VIRTIO_BLK_T_OUT => Buffers::send_to,
            VIRTIO_BLK_T_FLUSH => return self.file.sync_data().map(|()| VIRTIO_BLK_S_OK),
            VIRTIO_BLK_T_GET_ID => {
                let mut serial = [0; VIRTIO_BLK_ID_BYTES as usize];
                copy_from(self.id().as_bytes(), 0, &mut serial);
                let written = data.write(&serial);
                return Ok(written.map_or(VIRTIO_BLK_S_IOERR, |()| VIRTIO_BLK_S_OK));
            }
            _ => return Ok(VIRTIO_BLK_S_UNSUPP),
        };
        let len = data.len() as u64;
        let end = request.sector.saturating_add(len / SECTOR);
        if !len.is_multiple_of(SECTOR) || end > self.sectors {
            return Ok(VIRTIO_BLK_S_IOERR);
        }
        while !data.is_empty() {
            let offset = (end * SECTOR - data.len() as u64).cast_signed();
            if transfer(&mut data, &self.file, Position { offset, flags })? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(VIRTIO_BLK_S_OK)
    }
}

fn is_in_memory(file: &File) -> io::Result<bool> {
    let mut stats = MaybeUninit::<libc::statfs>::uninit();
    // SAFETY: `stats` has room for the result.
    if unsafe { libc::fstatfs(file.as_raw_fd(), stats.as_mut_ptr()) } < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the call succeeded, so it filled `stats`.
    let file_system = unsafe { stats.assume_init() }.f_type;
    // A block device's node is on a tmpfs too, but its data is not.
    Ok(matches!(file_system, libc::TMPFS_MAGIC | RAMFS_MAGIC) && file.metadata()?.is_file())
}
