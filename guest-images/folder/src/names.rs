//! Requests that find, make, move or remove a name.

use std::os::fd::OwnedFd;

use fuse_backend_rs::abi::fuse_abi::{
    CreateIn, EntryOut, InHeader, LinkIn, MkdirIn, MknodIn, OpenIn, OpenOut,
};
use rustix::fs::{
    AtFlags, CWD, FileType, OFlags, RenameFlags, linkat, mkdirat, mknodat, openat, readlinkat,
    renameat_with, symlinkat, unlinkat,
};
use rustix::io::{Errno, Result};

use crate::attributes::set_owner;
use crate::handles::path_of;
use crate::nodes::{self, path_at, status, status_at};
use crate::policy::{self, Name};
use crate::server::Server;
use crate::wire::{Body, op};

/// A known file that is about to lose a name.
struct Doomed {
    node: u64,
    is_last_name: bool,
}

impl Server {
    pub fn look_up(&mut self, parent: u64, name: Name) -> Result<EntryOut> {
        let file = path_at(self.nodes.descriptor(parent)?, name)?;
        self.introduce(file, parent, name)
    }

    fn introduce(&mut self, file: OwnedFd, parent: u64, name: Name) -> Result<EntryOut> {
        let found = status(&file)?;
        let node = self.nodes.look_up(&found, parent, name)?;
        self.nodes.keep(node, file.into());
        Ok(self.entry(node, &found))
    }

    pub fn read_link(&mut self, node: u64) -> Result<Vec<u8>> {
        Ok(readlinkat(self.nodes.descriptor(node)?, c"", Vec::new())?.into_bytes())
    }

    pub fn make(&mut self, header: &InHeader, mut body: Body) -> Result<EntryOut> {
        let directory = self.will_change(header.nodeid)?;
        let name;
        match header.opcode {
            op::SYMLINK => {
                name = Name::take(&mut body)?;
                symlinkat(body.text()?, &directory, name.text())?;
            }
            op::MKDIR => {
                let MkdirIn { mode, umask } = body.take()?;
                name = Name::take(&mut body)?;
                mkdirat(&directory, name.text(), policy::permissions(mode & !umask))?;
            }
            _ => {
                let MknodIn { mode, umask, .. } = body.take()?;
                name = Name::take(&mut body)?;
                let (kind, mode) = (policy::kind_to_make(mode)?, mode & !umask);
                mknodat(&directory, name.text(), kind, policy::permissions(mode), 0)?;
            }
        }
        let file = path_at(&directory, name)?;
        self.adopt(header, &directory, name, &file)?;
        self.introduce(file, header.nodeid, name)
    }

    /// Gives a new file its maker as the owner, and the guest's time.
    fn adopt(
        &self,
        maker: &InHeader,
        directory: &OwnedFd,
        name: Name,
        file: &OwnedFd,
    ) -> Result<()> {
        if self.keeps_owners && (maker.uid, maker.gid) != (0, 0) {
            let inherits_group = u32::from(status(directory)?.stx_mode) & libc::S_ISGID != 0;
            let group = (!inherits_group).then_some(maker.gid);
            if let Err(error) = set_owner(file, Some(maker.uid), group) {
                let flags = match nodes::kind(&status(file)?) {
                    FileType::Directory => AtFlags::REMOVEDIR,
                    _ => AtFlags::empty(),
                };
                return unlinkat(directory, name.text(), flags).and(Err(error));
            }
        }
        self.date_new(file);
        self.date(directory);
        Ok(())
    }

    pub fn create(&mut self, header: &InHeader, mut body: Body) -> Result<(EntryOut, OpenOut)> {
        let (wish, name) = (body.take::<CreateIn>()?, Name::take(&mut body)?);
        let (parent, flags) = (header.nodeid, policy::open_flags(wish.flags));
        let directory = self.will_change(parent)?;
        self.handles.make_room(&mut self.nodes)?;
        let access = flags & OFlags::RWMODE;
        let mode = policy::permissions(wish.mode & !wish.umask);
        // What is there already could be a link, a device or a pipe.
        let only_new = OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let (entry, opened) = match openat(&directory, name.text(), access | only_new, mode) {
            Ok(file) => {
                self.adopt(header, &directory, name, &file)?;
                let found = status(&file)?;
                let node = self.nodes.look_up(&found, parent, name)?;
                (self.entry(node, &found), self.hand_out(node, access, file))
            }
            // The host has made it since the guest looked.
            Err(Errno::EXIST) if !flags.contains(OFlags::EXCL) => {
                let node = self.look_up(parent, name)?.nodeid;
                let wish = OpenIn {
                    flags: wish.flags,
                    fuse_flags: 0,
                };
                let opened = self.open_file(node, wish);
                let found = self.nodes.status(node)?;
                (self.entry(node, &found), opened)
            }
            Err(error) => return Err(error),
        };
        let opened = opened.inspect_err(|_| self.nodes.forget(entry.nodeid, 1))?;
        Ok((entry, opened))
    }

    pub fn link(&mut self, parent: u64, mut body: Body) -> Result<EntryOut> {
        let file = self.nodes.descriptor(body.take::<LinkIn>()?.oldnodeid)?;
        let (directory, name) = (self.will_change(parent)?, Name::take(&mut body)?);
        // The only link that this follows is /proc's.
        let flags = AtFlags::SYMLINK_FOLLOW;
        linkat(CWD, path_of(&file), &directory, name.text(), flags)?;
        self.date(&directory);
        self.look_up(parent, name)
    }

    pub fn remove(&mut self, parent: u64, mut body: Body, flags: AtFlags) -> Result<()> {
        let (directory, name) = (self.will_change(parent)?, Name::take(&mut body)?);
        let doomed = self.doom(parent, &directory, name)?;
        unlinkat(&directory, name.text(), flags)?;
        self.bury(doomed);
        self.date(&directory);
        Ok(())
    }

    pub fn rename(&mut self, from: u64, to: u64, flags: u32, mut body: Body) -> Result<()> {
        let flags = policy::rename_flags(flags)?;
        let (old, new) = (Name::take(&mut body)?, Name::take(&mut body)?);
        let (source, target) = (self.will_change(from)?, self.will_change(to)?);
        let moved = self.known_at(from, &source, old);
        let (doomed, swapped) = match flags.contains(RenameFlags::EXCHANGE) {
            true => (None, self.known_at(to, &target, new)),
            false => (self.doom(to, &target, new)?, None),
        };
        // An overlay's file is born again by the move, and its descriptor shows it to be the same.
        for node in moved.into_iter().chain(swapped) {
            let _ = self.nodes.descriptor(node);
        }
        renameat_with(&source, old.text(), &target, new.text(), flags)?;
        self.bury(doomed.filter(|doomed| Some(doomed.node) != moved));
        for (node, parent, name) in [(moved, to, new), (swapped, from, old)] {
            // The move has happened. At worst the guest finds the node stale.
            let _ = node.map(|node| self.nodes.place(node, parent, name));
            let _ = node.map(|node| self.nodes.status(node));
        }
        self.date(&source);
        self.date(&target);
        Ok(())
    }

    fn known_at(&mut self, parent: u64, directory: &OwnedFd, name: Name) -> Option<u64> {
        let found = status_at(directory, name).ok()?;
        self.nodes.known(&found, parent, name)
    }

    /// A file that the guest has open must outlive its name.
    fn doom(&mut self, parent: u64, directory: &OwnedFd, name: Name) -> Result<Option<Doomed>> {
        let Ok(found) = status_at(directory, name) else {
            return Ok(None);
        };
        let Some(node) = self.nodes.known(&found, parent, name) else {
            return Ok(None);
        };
        self.nodes.place(node, parent, name)?;
        self.handles.reopen_all(&mut self.nodes, node)?;
        let is_last_name = found.stx_nlink <= 1 || nodes::kind(&found) == FileType::Directory;
        if !is_last_name {
            // The guest may go on using it by another name, without asking for that.
            self.nodes.descriptor(node)?;
        }
        Ok(Some(Doomed { node, is_last_name }))
    }

    fn bury(&mut self, doomed: Option<Doomed>) {
        if let Some(doomed) = doomed.filter(|doomed| doomed.is_last_name) {
            self.nodes.retire(doomed.node);
        }
    }
}
