//! The options that attach something to the deepest level.

use std::ffi::{OsStr, OsString};
use std::num::NonZeroU16;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use nestvm_protocol::MAX_DISKS;
use nestvm_vmm::disk_file::{DiskFile, Unusable};

use super::attachments::{Attachments, UsersDisk, UsersShare};
use super::command_env;
use super::values::split;
use crate::host::Ports;

pub const HEADING: &str = "System, disks and network";

const SECTOR_BYTES: u64 = 512;

#[derive(clap::Args)]
#[command(next_help_heading = HEADING)]
#[group(skip)]
pub struct Args {
    /// Run in this system, which stays unchanged: debian, a directory, a tarball, an OCI or Docker image, a registry's NAME:TAG, or a raw or qcow2 disk
    #[arg(long, value_name = "IMAGE", conflicts_with = "rootfs")]
    pub image: Option<OsString>,
    /// Show a folder of this machine at the deepest level; may be repeated
    #[arg(long, value_name = "HOST:GUEST[,ro]")]
    share: Vec<OsString>,
    /// Use this raw image as the deepest level's root, and run the command in it
    #[arg(long, value_name = "IMAGE[,ro][,raw][,direct]")]
    rootfs: Option<OsString>,
    /// Attach a raw image or a block device to the deepest level; may be repeated
    #[arg(long, value_name = "IMAGE[,ro][,raw][,direct]")]
    disk: Vec<OsString>,
    /// Connect the deepest level to the host's network, but not to its loopback
    #[arg(long)]
    net: bool,
    /// Let the guest reach this TCP port of the host's loopback, at its gateway's address; may be repeated, and implies --net
    #[arg(long, value_name = "PORT", value_parser = host_port)]
    host_port: Vec<u16>,
    #[command(flatten)]
    env: command_env::Args,
}

impl Args {
    /// The options as a result records them, without directories. `None` if there are none.
    pub fn recorded(&self) -> Option<String> {
        let disk = |option, argument: &OsString| {
            let name = Path::new(argument).file_name().unwrap_or_default();
            format!("{option} {}", name.display())
        };
        let mut words = Vec::from_iter(self.rootfs.iter().map(|root| disk("--rootfs", root)));
        words.extend(self.disk.iter().map(|each| disk("--disk", each)));
        words.extend(self.net.then(|| "--net".into()));
        words.extend(self.host_port.iter().map(|it| format!("--host-port {it}")));
        words.extend(self.image.iter().map(|image| disk("--image", image)));
        let guests_part = |share: &OsString| {
            let text = share.to_string_lossy();
            format!("--share {}", text.rsplit(':').next().unwrap_or_default())
        };
        words.extend(self.share.iter().map(guests_part));
        words.extend(self.env.recorded());
        (!words.is_empty()).then(|| words.join(" "))
    }

    pub fn has_rootfs(&self) -> bool {
        self.rootfs.is_some()
    }

    /// All but the image, which may have to be made first.
    pub fn read(&self) -> Result<Attachments> {
        let disks = self
            .rootfs
            .iter()
            .chain(&self.disk)
            .map(|argument| disk(argument));
        ensure!(
            self.rootfs.iter().len()
                + self.disk.len()
                + self.share.len()
                + 2 * self.image.iter().len()
                <= MAX_DISKS,
            "a stack takes at most {MAX_DISKS} disks; a share counts as one, and an image as two"
        );
        let disks = disks.collect::<Result<Vec<_>>>()?;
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
        Ok(Attachments {
            disks,
            has_root_disk: self.rootfs.is_some(),
            network: (self.net || !self.host_port.is_empty()).then(|| Ports {
                on_loopback: self.host_port.clone(),
                ..Default::default()
            }),
            shares: shares(&self.share)?,
            env: self.env.read()?,
            ..Default::default()
        })
    }
}

fn host_port(text: &str) -> Result<u16, &'static str> {
    let port = text.parse().map(NonZeroU16::get);
    port.or(Err(
        "write one TCP port from 1 to 65535, as in 5432, and repeat the option for more",
    ))
}

fn same_file(a: &Path, b: &Path) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    identity(a) == identity(b)
}

/// The file, and whether `,ro`, `,raw` and `,direct` follow it.
fn split_disk(argument: &OsStr) -> (&Path, [bool; 3]) {
    let (mut name, mut read_only, mut known_raw) = (argument.as_bytes(), false, false);
    let mut bypass_cache = false;
    loop {
        if let Some(rest) = name.strip_suffix(b",ro").filter(|_| !read_only) {
            (name, read_only) = (rest, true);
        } else if let Some(rest) = name.strip_suffix(b",raw").filter(|_| !known_raw) {
            (name, known_raw) = (rest, true);
        } else if let Some(rest) = name.strip_suffix(b",direct").filter(|_| !bypass_cache) {
            (name, bypass_cache) = (rest, true);
        } else {
            break;
        }
    }
    let path = Path::new(OsStr::from_bytes(name));
    (path, [read_only, known_raw, bypass_cache])
}

/// The file that an argument of `--rootfs` names, if it exists and the guest may write to it.
pub fn writable_disk(argument: &OsStr) -> Option<PathBuf> {
    let (path, [read_only, ..]) = split_disk(argument);
    path.canonicalize().ok().filter(|_| !read_only)
}

fn disk(argument: &OsStr) -> Result<UsersDisk> {
    let (path, [read_only, known_raw, bypass_cache]) = split_disk(argument);
    let with_cure = |error| match error {
        Unusable::ReadOnly => anyhow!("{error}; allow that, or add `,ro` to its name"),
        Unusable::NotRaw(_) => anyhow!("{error}, or add `,raw` to its name if a guest wrote it so"),
        _ => error.into(),
    };
    let check = || {
        // L0's VMM, or the emulator, takes the lock for good.
        let bytes = DiskFile::open(path, read_only, known_raw)
            .map_err(with_cure)?
            .size;
        ensure!(bytes > 0, "it is empty; give it a size with truncate -s");
        ensure!(
            bytes.is_multiple_of(SECTOR_BYTES),
            "it is not a whole number of sectors; unpack it if it is compressed, or pad it with \
             truncate -s %{SECTOR_BYTES}"
        );
        Ok(UsersDisk {
            path: path.canonicalize()?,
            read_only,
            bypass_cache,
        })
    };
    check().with_context(|| format!("cannot use the disk {}", path.display()))
}

fn shares(arguments: &[OsString]) -> Result<Vec<UsersShare>> {
    let mut shares = arguments
        .iter()
        .map(|each| share(each))
        .collect::<Result<Vec<_>>>()?;
    shares.sort_by(|a, b| a.mount_point.cmp(&b.mount_point));
    for pair in shares.windows(2) {
        ensure!(
            pair[0].mount_point != pair[1].mount_point,
            "two shares are at {}; give each a place of its own",
            pair[0].mount_point.display()
        );
    }
    Ok(shares)
}

fn share(argument: &OsStr) -> Result<UsersShare> {
    let bytes = argument.as_bytes();
    // Docker's users write a colon.
    let without = |ends: [&[u8]; 2]| ends.iter().find_map(|end| bytes.strip_suffix(*end));
    let read_only = without([b",ro", b":ro"]);
    let paths = read_only.or(without([b",rw", b":rw"])).unwrap_or(bytes);
    let colon = paths.iter().rposition(|byte| *byte == b':');
    let [host, guest] = split(OsStr::from_bytes(paths), colon, "--share HOST:GUEST[,ro]")?;
    let mount_point = PathBuf::from(guest);
    ensure!(
        mount_point.is_absolute() && mount_point.file_name().is_some(),
        "a share cannot be at {}; name a directory from /, such as /src",
        guest.display()
    );
    ensure!(
        !guest.as_bytes().contains(&b','),
        "{} has a comma; the only option of a share is `,ro`",
        guest.display()
    );
    let open = || {
        let folder = Path::new(host).canonicalize()?;
        ensure!(
            folder.is_dir(),
            "it is not a directory; share the one that holds it, or use --copy"
        );
        folder.read_dir()?;
        Ok(folder)
    };
    Ok(UsersShare {
        folder: open().with_context(|| format!("cannot share {}", host.display()))?,
        mount_point,
        read_only: read_only.is_some(),
    })
}
