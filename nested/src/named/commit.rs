//! Saves a named stack's system as an image. This machine copies the disks, and runs nothing on them.

use std::fs::File;
use std::io::{self, BufWriter, Write};

use anyhow::{Context, Result};
use nestvm_images::{RootDisk, needs_recovery, snapshot_changes, write_saved_image};
use nestvm_protocol::{Event, Request};

use super::home::Home;
use super::name::Name;
use super::session::{ClockUse, Session};
use crate::stack::{Conversation, recover_changes};
use crate::term::stop;

/// A stack's system at one moment. The stack may go on, or be removed.
pub struct Snapshot {
    settings: RootDisk,
    disk: File,
    changes: File,
}

impl Snapshot {
    /// Call this before the command has had any effect, as for [`Session::open`].
    pub fn take(name: &Name) -> Result<Self> {
        let home = Home::of(name)?;
        let disks = home.hold_disks()?;
        if home.status()?.keeper.is_none() {
            stop::catch_signals()?;
            return Self::of(&home, |changes| match needs_recovery(changes)? {
                true => recover_changes(&home.changes_disk()),
                false => Ok(()),
            });
        }
        drop(disks);
        let mut session = Session::open(name, None, ClockUse::None)?;
        stop::catch_signals()?;
        let mut ask = |request, answer| {
            // If this fails, the answer says why.
            let _ = session.requests().send(&request);
            session.expect(&answer)
        };
        let snapshot = Self::of(&home, |_| ask(Request::HoldChanges, Event::Ready))?;
        // The answer proves that they were held all along.
        ask(Request::Resume, Event::Finished).map(|()| snapshot)
    }

    /// `settle` makes the disk of changes whole, and keeps it so.
    fn of(home: &Home, settle: impl FnOnce(&File) -> Result<()>) -> Result<Self> {
        let name = home.name();
        let image = home.existing_record()?.image.with_context(|| {
            format!("{name} has no image to save changes to; start it with --image")
        })?;
        let take = || {
            let (changes, copy) = (File::open(home.changes_disk())?, home.unnamed_file()?);
            settle(&changes)?;
            snapshot_changes(&changes, &copy, || Ok(stop::check()?))?;
            anyhow::Ok(Self {
                settings: image.root,
                disk: File::open(home.image_disk())?,
                changes: copy,
            })
        };
        take().with_context(|| format!("cannot copy the changes of {name}"))
    }

    pub fn write(mut self, out: &mut dyn Write) -> io::Result<()> {
        let mut out = BufWriter::with_capacity(1 << 20, UntilStopped(out));
        write_saved_image(&self.settings, &mut self.disk, &mut self.changes, &mut out)?;
        out.flush()
    }
}

struct UntilStopped<'a>(&'a mut dyn Write);

impl Write for UntilStopped<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        stop::check().map_err(io::Error::other)?;
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
