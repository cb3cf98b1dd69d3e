//! What every level hands on to the next: disks, folders, the network and the workloads' resources.

use std::fs::File;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Io, LostWrite, Network, WorkloadResources};

/// Virtio disks are named by letter, and a PCI bus holds 32 devices.
pub const MAX_DISKS: usize = 24;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Attachments {
    /// As paths on this level.
    pub disks: Vec<Disk>,
    /// What the deepest level does with the first disk, or with `image`.
    pub root: Option<Root>,
    /// The place of a disk that is never written. The next takes the changes to it.
    pub image: Option<usize>,
    pub shares: Vec<Share>,
    pub network: Option<Network>,
    pub resources: WorkloadResources,
    /// How `disks`, `shares` and `network` get past this level.
    pub io: Io,
    /// Requests for sessions, the clock or a debugger may arrive at any time.
    pub is_attended: bool,
}

impl Attachments {
    /// Whether the deepest level can write to anything that outlasts it.
    pub fn has_storage(&self) -> bool {
        self.disks.iter().any(|disk| !disk.read_only)
            || self.shares.iter().any(|share| !share.read_only)
    }

    /// How long the deepest level may take to power off once its agent has gone.
    pub fn power_off_grace(&self) -> Duration {
        // systemd waits 90 s for a program that will not end.
        Duration::from_secs(if self.root == Some(Root::Init) {
            120
        } else {
            10
        })
    }

    /// The same things, as a guest that has been given them sees them.
    pub(crate) fn in_guest(&self) -> Self {
        let device = |(disk, letter): (&Disk, char)| Disk {
            path: format!("/dev/vd{letter}").into(),
            read_only: disk.read_only,
            caching: match disk.caching {
                Caching::HereOnly => Caching::Nowhere,
                other => other,
            },
        };
        Self {
            disks: self.disks.iter().zip('a'..).map(device).collect(),
            shares: (self.shares.iter().cloned())
                .map(|share| Share {
                    folder: None,
                    ..share
                })
                .collect(),
            network: self.network.map(|network| Network {
                is_gateway: false,
                ..network
            }),
            ..self.clone()
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Disk {
    pub path: PathBuf,
    pub read_only: bool,
    pub caching: Caching,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Share {
    /// Set where it is served. Every other level has it from the one above.
    pub folder: Option<PathBuf>,
    pub mount_point: PathBuf,
    pub read_only: bool,
}

/// The emulator's serial port for the first share. The others follow it.
pub const FIRST_SHARE_PORT: usize = 2;

/// Which hypervisors' page caches may answer for a disk.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Caching {
    #[default]
    Everywhere,
    HereOnly,
    Nowhere,
}

/// Each level passes a flush on, so this returns when the host's storage has the data.
pub fn flush_disks(disks: &[Disk]) -> Result<(), LostWrite> {
    let mut writable = disks.iter().enumerate().filter(|(_, disk)| !disk.read_only);
    writable.try_for_each(|(index, disk)| {
        let flushed = File::open(&disk.path).and_then(|file| file.sync_all());
        flushed.map_err(|error| LostWrite {
            disk: index,
            cause: format!("cannot flush it: {error}"),
        })
    })
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Root {
    Mount,
    /// Also hand process 1 over to the disk's own `/sbin/init`.
    Init,
}
