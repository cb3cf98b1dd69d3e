//! A file of any kind, with all that a system's programs can tell about it.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Dev, FileType, Mode, Timespec, Timestamps, XattrFlags};
use rustix::io::Errno;

use crate::xattr;

/// All but a regular file's data, which stays where it is stored.
#[derive(Clone, Debug, PartialEq)]
pub struct Inode {
    /// What it is.
    pub kind: Kind,
    /// Its user and its group.
    pub owner: (u32, u32),
    /// Its permissions, with the set-ID and sticky bits.
    pub mode: u32,
    /// When it was last written.
    pub modified: Timespec,
    /// The names and values of its extended attributes. Capabilities and ACLs are among them.
    pub attributes: Vec<(Vec<u8>, Vec<u8>)>,
}

/// The kinds of file.
#[derive(Clone, Debug, PartialEq)]
pub enum Kind {
    /// Without its entries.
    Directory,
    /// A regular file.
    File {
        /// With its holes.
        size: u64,
        /// What none of these covers is a hole.
        extents: Vec<Extent>,
    },
    /// Another name of the file at this path.
    HardLink(PathBuf),
    /// To this path.
    Symlink(PathBuf),
    /// A device, a pipe or a socket.
    Special(FileType, Dev),
}

/// A run of a file's data.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Extent {
    /// Its place in the file.
    pub offset: u64,
    /// Its place in what holds it now: an archive, or the file itself.
    pub stored_at: u64,
    /// In bytes.
    pub length: u64,
}

impl Inode {
    /// Describes the file at `path`, of which `found` is the status. It follows no link.
    pub fn read(path: &Path, found: &Metadata) -> io::Result<Self> {
        let kind = match FileType::from_raw_mode(found.mode()) {
            FileType::Directory => Kind::Directory,
            FileType::RegularFile => Kind::File {
                size: found.len(),
                extents: extents(path, found)?,
            },
            FileType::Symlink => Kind::Symlink(fs::read_link(path)?),
            other => Kind::Special(other, found.rdev()),
        };
        Ok(Self {
            kind,
            owner: (found.uid(), found.gid()),
            mode: found.mode() & 0o7777,
            modified: Timespec {
                tv_sec: found.mtime(),
                tv_nsec: found.mtime_nsec(),
            },
            attributes: attributes(path)?,
        })
    }

    /// Makes the file at `path`, without its metadata. Only a regular file calls for the `store`
    /// of its extents.
    pub fn create(&self, path: &Path, store: impl FnOnce() -> io::Result<File>) -> io::Result<()> {
        match &self.kind {
            Kind::Directory => fs::create_dir(path),
            Kind::File { size, extents } => fill(File::create_new(path)?, *size, extents, store()?),
            Kind::HardLink(first) => fs::hard_link(first, path),
            Kind::Symlink(target) => symlink(target, path),
            Kind::Special(kind, device) => Ok(rustix::fs::mknodat(
                CWD,
                path,
                *kind,
                Mode::empty(),
                *device,
            )?),
        }
    }

    /// A directory should get this after its entries, which would change its time and inherit its
    /// default ACL.
    pub fn set_metadata(&self, path: &Path) -> io::Result<()> {
        if matches!(self.kind, Kind::HardLink(_)) {
            return Ok(());
        }
        // First, as it clears capabilities and set-ID bits.
        lchown(path, Some(self.owner.0), Some(self.owner.1))?;
        if !matches!(self.kind, Kind::Symlink(_)) {
            fs::set_permissions(path, Permissions::from_mode(self.mode))?;
        }
        for (name, value) in &self.attributes {
            match rustix::fs::lsetxattr(path, &name[..], value, XattrFlags::empty()) {
                // Other systems have kinds of attribute that Linux lacks, or lacks on links.
                Ok(()) | Err(Errno::NOTSUP | Errno::PERM) => {}
                Err(error) => return Err(error.into()),
            }
        }
        let times = Timestamps {
            last_access: self.modified,
            last_modification: self.modified,
        };
        Ok(rustix::fs::utimensat(
            CWD,
            path,
            &times,
            AtFlags::SYMLINK_NOFOLLOW,
        )?)
    }
}

fn fill(mut file: File, size: u64, extents: &[Extent], mut store: File) -> io::Result<()> {
    for extent in extents {
        store.seek(SeekFrom::Start(extent.stored_at))?;
        file.seek(SeekFrom::Start(extent.offset))?;
        if io::copy(&mut (&store).take(extent.length), &mut file)? < extent.length {
            return Err(ErrorKind::UnexpectedEof.into());
        }
    }
    file.set_len(size)
}

fn extents(path: &Path, found: &Metadata) -> io::Result<Vec<Extent>> {
    let between = |offset, end: u64| Extent {
        offset,
        stored_at: offset,
        length: end - offset,
    };
    if found.blocks() * 512 >= found.len() {
        return Ok(vec![between(0, found.len())]);
    }
    let (file, mut extents, mut end) = (File::open(path)?, Vec::new(), 0);
    loop {
        let start = match rustix::fs::seek(&file, rustix::fs::SeekFrom::Data(end)) {
            Err(Errno::NXIO) => return Ok(extents),
            start => start?,
        };
        end = rustix::fs::seek(&file, rustix::fs::SeekFrom::Hole(start))?;
        extents.push(between(start, end));
    }
}

fn attributes(path: &Path) -> io::Result<Vec<(Vec<u8>, Vec<u8>)>> {
    let read = |name: Vec<u8>| {
        let mut value = vec![0; xattr::MAX_BYTES];
        let length = rustix::fs::lgetxattr(path, &name[..], &mut value[..])?;
        Ok((name, value[..length].to_vec()))
    };
    let names = xattr::names(|list| rustix::fs::llistxattr(path, list))?;
    names.into_iter().map(read).collect()
}
