//! One running kernel, what it does, and the guests that it starts.

use std::collections::BTreeSet;
use std::iter;
use std::net::Ipv4Addr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::application::{Application, Client};
use super::device::{Device, DeviceId, Disk, Kind, Net, Purpose, Route, Share, Vhost};
use super::files::FileId;
use super::machine::Machine;
use super::vmm::VmmKind;
use crate::check::FpCheck;
use crate::command::CommandEnv;
use crate::node_id::NodeId;
use crate::values::Switches;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Node {
    pub id: NodeId,
    pub role: Role,
    /// In the order of their addresses. A real host has none.
    pub devices: Vec<Device>,
    pub client: Option<Client>,
    pub reports: Reports,
    /// A request for work goes to each that has a worker, or else to the first.
    pub guests: Vec<Guest>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Role {
    /// Passes requests on to its guests, and their events back.
    Forward,
    /// Runs commands and workloads.
    Work(Worker),
    /// Starts its guests again and again, and measures what happens to them.
    TimeGuest,
    /// The guest of `TimeGuest` at its first boot, which only warms up.
    WarmUp,
    Check(FpCheck),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Worker {
    /// Process 1 is handed over to the root's own `/sbin/init`.
    pub starts_init: bool,
    /// Of every command.
    pub env: CommandEnv,
    /// Requests for sessions, the clock or a debugger may arrive at any time.
    pub accepts_sessions: bool,
    /// Its hypervisor has other guests that do the same work.
    pub has_peers: bool,
    /// What it switches on for the VMs that commands start. `None` keeps the kernel's defaults.
    pub switches: Option<Switches>,
    pub installer: Option<Installer>,
    pub application: Option<Application>,
}

/// What the `install` workload uses.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Installer {
    /// A directory with `mke2fs` as its `program`, a `loader` and libraries.
    pub mkfs: FileId,
    /// A directory of Debian packages.
    pub packages: FileId,
}

/// The peer of a workload that runs further down.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Server {
    Tcp(Ipv4Addr),
    Vsock,
}

/// What a node adds to its measurements.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Reports {
    /// Its kernel's symbols, once.
    pub symbols: bool,
    /// The log of each window's traps.
    pub trap_log: bool,
    /// Its kernel's warnings, whether lockdep is on, and the size of its VMM.
    pub health: bool,
}

/// A node as its parent starts it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Guest {
    pub vmm: VmmKind,
    /// Of any VMM but nestvm's own.
    pub program: Option<FileId>,
    pub machine: Machine,
    /// Every guest has vsock, for the link to its agent.
    pub vsock: Vhost,
    pub steal_time: bool,
    /// Its VMM then also serves the API.
    pub has_balloon: bool,
    /// What its parent switches on for it. `None` keeps the kernel's defaults.
    pub switches: Option<Switches>,
    /// What its parent runs for it.
    pub servers: Vec<Server>,
    pub node: Node,
}

impl Node {
    /// Every guest below it, each before its own.
    pub fn descendants(&self) -> Box<dyn Iterator<Item = &Guest> + '_> {
        let guests = self.guests.iter();
        Box::new(guests.flat_map(|guest| iter::once(guest).chain(guest.node.descendants())))
    }

    /// Itself and every node below it.
    pub fn subtree(&self) -> impl Iterator<Item = &Self> {
        iter::once(self).chain(self.descendants().map(|guest| &guest.node))
    }

    pub fn contains(&self, id: NodeId) -> bool {
        self.subtree().any(|node| node.id == id)
    }

    pub fn levels_below(&self) -> usize {
        let deepest = self.subtree().map(|node| node.id.level).max();
        deepest.unwrap_or_default() - self.id.level
    }

    /// The one that does the work, here or further down.
    pub fn worker(&self) -> Option<&Worker> {
        self.subtree().find_map(|node| match &node.role {
            Role::Work(worker) => Some(worker),
            _ => None,
        })
    }

    /// The files that it needs, for itself and for the levels below.
    pub fn files(&self) -> BTreeSet<FileId> {
        let of_guest = |guest: &Guest| guest.machine.files().chain(guest.program);
        let installer = self.worker().and_then(|worker| worker.installer);
        let installer = installer.into_iter().flat_map(|it| [it.mkfs, it.packages]);
        let mkfs = self
            .worker()
            .and_then(|worker| worker.application.as_ref()?.mkfs);
        (self
            .descendants()
            .flat_map(of_guest)
            .chain(installer)
            .chain(mkfs))
        .collect()
    }

    /// How long it may take to power off once its agent has gone.
    pub fn power_off_grace(&self) -> Duration {
        // systemd waits 90 s for a program that will not end.
        let has_init = self.worker().is_some_and(|worker| worker.starts_init);
        Duration::from_secs(if has_init { 120 } else { 10 })
    }

    pub fn device(&self, id: &DeviceId) -> Option<&Device> {
        self.devices.iter().find(|device| device.id == *id)
    }

    /// Whether it hands this device over to a guest.
    pub fn lends(&self, id: &DeviceId) -> bool {
        let mut of_guests = self.guests.iter().filter_map(|guest| guest.node.device(id));
        of_guests.any(|device| device.route == Route::Lend)
    }

    pub fn disks(&self) -> impl Iterator<Item = (&Device, &Disk)> {
        self.devices.iter().filter_map(|device| match &device.kind {
            Kind::Disk(disk) => Some((device, disk)),
            _ => None,
        })
    }

    /// Those whose writes must not be lost.
    pub fn users_writable_disks(&self) -> impl Iterator<Item = (&Device, &Disk)> {
        (self.disks()).filter(|(device, disk)| disk.is_users() && device.is_writable())
    }

    /// The one with this purpose that it has not lent to a guest.
    pub fn disk_for(&self, purpose: Purpose) -> Option<&Disk> {
        let mut kept = self.disks().filter(|(device, _)| !self.lends(&device.id));
        kept.find_map(|(_, disk)| (disk.purpose == purpose).then_some(disk))
    }

    pub fn shares(&self) -> impl Iterator<Item = (&Device, &Share)> {
        self.devices.iter().filter_map(|device| match &device.kind {
            Kind::Share(share) => Some((device, share)),
            _ => None,
        })
    }

    pub fn net(&self) -> Option<(&Device, Net)> {
        self.devices.iter().find_map(|device| match device.kind {
            Kind::Net(net) => Some((device, net)),
            _ => None,
        })
    }
}
