//! `--rootfs`, `--disk`, `--net` and `--publish`.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use nestvm_protocol::{Disk, MAX_DISKS, Root};

use crate::host::Publish;
use crate::stack::Needs;

const SECTOR_BYTES: u64 = 512;
const QCOW2_MAGIC: [u8; 4] = *b"QFI\xfb";

#[derive(clap::Args)]
#[command(next_help_heading = "Disks and network")]
#[group(skip)]
pub struct Args {
    /// Use this raw image as the deepest level's root, and run the command in it
    #[arg(long, value_name = "IMAGE[,ro]")]
    rootfs: Option<OsString>,
    /// Also start the root disk's /sbin/init, as process 1
    #[arg(long, requires = "rootfs")]
    init: bool,
    /// Attach a raw image or a block device to the deepest level; may be repeated
    #[arg(long, value_name = "IMAGE[,ro]")]
    disk: Vec<OsString>,
    /// Connect the deepest level to the host's network
    #[arg(long)]
    net: bool,
    /// Forward a TCP port, from loopback unless ADDRESS says otherwise; implies --net
    #[arg(long, value_name = "[ADDRESS:]HOSTPORT:GUESTPORT")]
    publish: Vec<Publish>,
}

impl Args {
    pub fn needs(&self) -> Result<Needs> {
        let disks = self
            .rootfs
            .iter()
            .chain(&self.disk)
            .map(|argument| disk(argument));
        let disks = disks.collect::<Result<Vec<_>>>()?;
        ensure!(
            disks.len() <= MAX_DISKS,
            "a stack takes at most {MAX_DISKS} disks"
        );
        for (index, disk) in disks.iter().enumerate() {
            let twice = disks[..index]
                .iter()
                .any(|other| same_file(&other.path, &disk.path));
            ensure!(
                !twice,
                "{} is attached twice; give each disk once",
                disk.path.display()
            );
        }
        // All at once, so that a port given twice is refused too.
        self.publish
            .iter()
            .map(Publish::listen)
            .collect::<Result<Vec<_>>>()?;

        let root = if self.init { Root::Init } else { Root::Mount };
        Ok(Needs {
            disks,
            root: self.rootfs.as_ref().map(|_| root),
            network: (self.net || !self.publish.is_empty()).then(|| self.publish.clone()),
            ..Default::default()
        })
    }
}

fn same_file(a: &Path, b: &Path) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    identity(a) == identity(b)
}

fn disk(argument: &OsStr) -> Result<Disk> {
    let without_suffix = argument
        .as_bytes()
        .strip_suffix(b",ro")
        .map(OsStr::from_bytes);
    let (path, read_only) = (
        Path::new(without_suffix.unwrap_or(argument)),
        without_suffix.is_some(),
    );
    let check = || {
        let kind = path.metadata()?.file_type();
        ensure!(
            kind.is_file() || kind.is_block_device(),
            "it is not a file or a block device"
        );
        let mut file = File::open(path)?;
        if !read_only {
            File::options()
                .write(true)
                .open(path)
                .context("it is read-only; add `,ro` to its name")?;
        }
        let bytes = file.seek(SeekFrom::End(0))?;
        ensure!(bytes > 0, "it is empty; give it a size with truncate -s");
        let mut magic = [0; 4];
        file.read_at(&mut magic, 0)?;
        ensure!(
            magic != QCOW2_MAGIC,
            "it is qcow2; convert it with qemu-img convert -O raw"
        );
        ensure!(
            bytes.is_multiple_of(SECTOR_BYTES),
            "it is not a whole number of sectors; unpack it if it is compressed, or pad it with \
             truncate -s %{SECTOR_BYTES}"
        );
        Ok(Disk {
            path: path.canonicalize()?,
            read_only,
        })
    };
    check().with_context(|| format!("cannot use the disk {}", path.display()))
}
