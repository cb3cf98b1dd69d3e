//! Keeps the owners and set-ID bits that a guest gives its files, where the host's files cannot have them.
//!
//! A record is an empty extended attribute, such as `user.nestvm.1.70:-:2000`: the format, then the
//! user, the group and the bits. It is all in the name, since a name can be read whatever the file's mode.

use std::os::fd::OwnedFd;

use lru::LruCache;
use nestvm_os::xattr;
use rustix::fs::{FileType, Mode, Statx, XattrFlags, listxattr, removexattr, setxattr};
use rustix::io::{Errno, Result};

use crate::descriptors::path_of;
use crate::nodes::{self, Birth, Key};
use crate::rights::Rights;

/// Starts the names of the server's own attributes, in any format.
pub const RESERVED: &str = "user.nestvm.";
const FORMAT: &str = "user.nestvm.1.";

pub const SET_ID: Mode = Mode::SUID.union(Mode::SGID);

const MAX_IN_MEMORY: usize = 1 << 18;

/// How a file differs from the host's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Record {
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub set_id: Mode,
}

impl Record {
    pub const NONE: Self = Self {
        uid: None,
        gid: None,
        set_id: Mode::empty(),
    };

    fn name(self) -> String {
        let [uid, gid] = [self.uid, self.gid].map(|id| id.map_or("-".into(), |id| id.to_string()));
        format!("{FORMAT}{uid}:{gid}:{:o}", self.set_id.bits())
    }

    fn parse(name: &[u8]) -> Option<Self> {
        let mut fields = str::from_utf8(name).ok()?.strip_prefix(FORMAT)?.split(':');
        let mut id = || match fields.next()? {
            "-" => Some(None),
            number => number.parse().ok().filter(|id| *id != u32::MAX).map(Some),
        };
        let (uid, gid) = (id()?, id()?);
        let bits = u32::from_str_radix(fields.next()?, 8).ok()?;
        let set_id = Mode::from_raw_mode(bits) & SET_ID;
        Some(Self { uid, gid, set_id })
    }
}

/// Those of a file's extended attributes.
pub fn xattr_names(file: &OwnedFd) -> Result<Vec<Vec<u8>>> {
    xattr::names(|list| listxattr(path_of(file), list))
}

fn takes_xattrs(status: &Statx) -> bool {
    matches!(
        nodes::kind(status),
        FileType::RegularFile | FileType::Directory
    )
}

fn identity(status: &Statx) -> (Key, Birth) {
    (Key::of(status), nodes::birth(status))
}

pub struct Records {
    rights: Rights,
    /// For links, pipes, sockets, and file systems without extended attributes.
    in_memory: LruCache<(Key, Birth), Record>,
}

impl Records {
    pub fn new(rights: Rights) -> Self {
        Self {
            rights,
            in_memory: LruCache::unbounded(),
        }
    }

    pub fn get(&mut self, file: &OwnedFd, status: &Statx) -> Record {
        let stored = || {
            let names = takes_xattrs(status).then(|| xattr_names(file))?.ok()?;
            names.iter().find_map(|name| Record::parse(name))
        };
        let remembered = self.in_memory.get(&identity(status)).copied();
        remembered.or_else(stored).unwrap_or(Record::NONE)
    }

    pub fn set(&mut self, file: &OwnedFd, status: &Statx, record: Record) -> Result<()> {
        let stored = match takes_xattrs(status) {
            true => self.rights.insist(&[file], || store(file, record)),
            false => Err(Errno::NOTSUP),
        };
        match stored {
            Err(Errno::NOTSUP) if record != Record::NONE => {
                self.in_memory.put(identity(status), record);
                if self.in_memory.len() > MAX_IN_MEMORY {
                    self.in_memory.pop_lru();
                }
            }
            Err(Errno::NOTSUP) | Ok(()) => drop(self.in_memory.pop(&identity(status))),
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

/// The new one comes first, so that a failure leaves the old.
fn store(file: &OwnedFd, record: Record) -> Result<()> {
    let (path, name) = (path_of(file), record.name());
    if record != Record::NONE {
        setxattr(&path, &name, b"", XattrFlags::empty())?;
    }
    (xattr_names(file)?.iter())
        .filter(|old| old.starts_with(FORMAT.as_bytes()) && *old != name.as_bytes())
        .try_for_each(|old| removexattr(&path, &old[..]))
}

#[test]
fn the_sample_records_stay_readable_and_others_are_ignored() {
    let samples = include_str!("../../../tests/samples/share-records-1.txt");
    let records = [
        (Some(70), None, Mode::SGID),
        (None, Some(4_294_967_294), SET_ID),
        (Some(1000), Some(100), Mode::empty()),
    ];
    let records = records.map(|(uid, gid, set_id)| Record { uid, gid, set_id });
    assert_eq!(Vec::from_iter(samples.lines()), records.map(Record::name));
    for (name, record) in samples.lines().zip(records) {
        assert_eq!(Record::parse(name.as_bytes()), Some(record));
    }
    for rest in ["2.1:1:0", "1.1:1", "1.x:1:0", "1.4294967295:1:0"] {
        assert_eq!(Record::parse(format!("{RESERVED}{rest}").as_bytes()), None);
    }
}
