//! Which devices each level has, and how its parent provides them.

use std::path::PathBuf;

use anyhow::{Context, Result};
use nestvm_protocol::{
    Channel, Device, DeviceId, Disk, Io, IoEnd, Kind, Net, Network, Node, Purpose, Route, Server,
    Share, Transport, Vhost, WORKLOAD_FOLDER,
};

use super::facts::Facts;
use super::layout::Level;
use super::request::StackRequest;
use super::workloads::Need;
use crate::host::{FIRST_SHARE_PORT, Host};

const USUAL_BLANK_MIB: u32 = 64;

/// The first hypervisor that relays although I/O was to be direct. Those below it relay too.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fallback {
    pub level: usize,
    pub cause: &'static str,
}

/// The devices that reach the deepest level.
pub struct StackDevices<'a> {
    request: &'a StackRequest,
    levels: Vec<Level>,
    /// Each as the first level that has it gets it, after that level's number.
    origins: Vec<(usize, Device)>,
    pub fallback: Option<Fallback>,
}

impl<'a> StackDevices<'a> {
    pub fn plan(request: &'a StackRequest, levels: &[Level], facts: &Facts) -> Result<Self> {
        let mut devices = Self {
            request,
            levels: levels.to_vec(),
            origins: Vec::new(),
            fallback: None,
        };
        devices.add_all(facts)?;
        devices.fallback = (1..request.depth()).find_map(|level| {
            let cause = obstacle_to_lending(&levels[level], &levels[level + 1])?;
            devices
                .is_to_lend(level)
                .then_some(Fallback { level, cause })
        });
        Ok(devices)
    }

    /// The user's come first, so that they keep their names whatever else there is.
    fn add_all(&mut self, facts: &Facts) -> Result<()> {
        let (request, attached) = (self.request, &self.request.attached);
        let users = usize::from(facts.host == Host::Kvm);
        let workloads = request.end_of_io() + 1;

        for (index, given) in attached.disks.iter().enumerate() {
            let is_root = index == 0 && attached.has_root_disk;
            let disk = Disk {
                read_only: given.read_only,
                bypass_cache: given.bypass_cache,
                ..disk(if is_root {
                    Purpose::Root
                } else {
                    Purpose::User
                })
            };
            self.add(users, Kind::Disk(disk), Route::Serve(given.path.clone()));
        }
        if let Some(image) = &attached.image {
            let base = Disk {
                read_only: true,
                ..disk(Purpose::Root)
            };
            self.add(
                users,
                Kind::Disk(base),
                Route::Serve(image.base.disk.clone()),
            );
            let changes = image
                .changes
                .as_ref()
                .unwrap_or(&facts.temp_overlay)
                .clone();
            let kind = Kind::Disk(disk(Purpose::RootChanges));
            self.add(users, kind, Route::Serve(changes));
        }
        if request.needs(Need::ScratchDisk) {
            self.add(workloads, Kind::Disk(disk(Purpose::Scratch)), Route::Create);
        }
        if request.needs(Need::BlankDisk) {
            let chosen = request.application.and_then(|it| it.disk_mib);
            let blank = Disk {
                blank_mib: chosen.unwrap_or(USUAL_BLANK_MIB),
                ..disk(Purpose::Blank)
            };
            self.add(workloads, Kind::Disk(blank), Route::Create);
        }

        let first_with_network = (attached.network.as_ref().map(|_| users)).or((request
            .needs(Need::TcpServer)
            || request.needs(Need::Network))
        .then_some(workloads));
        if let Some(first) = first_with_network {
            let network = (facts.network).context("512 stacks have a network already; end one")?;
            self.add(first, net(network), Route::Create);
        }

        for given in &attached.shares {
            let kind = share(given.mount_point.clone(), given.read_only);
            self.add(users, kind, Route::Serve(given.folder.clone()));
        }
        if request.needs(Need::Folder) {
            self.add(
                workloads,
                share(WORKLOAD_FOLDER.into(), true),
                Route::Create,
            );
        }
        Ok(())
    }

    fn add(&mut self, first_level: usize, kind: Kind, route: Route) {
        let id = next_id(self.origins.iter().map(|(_, device)| device), &kind);
        self.origins.push((first_level, Device { id, kind, route }));
    }

    /// L0 has nothing to gain by lending: it is the one that serves.
    fn is_to_lend(&self, level: usize) -> bool {
        let has_devices = self.origins.iter().any(|(first, _)| *first <= level);
        self.request.shape.io == Io::Direct
            && (1..self.request.depth()).contains(&level)
            && has_devices
    }

    fn lends(&self, level: usize) -> bool {
        self.is_to_lend(level) && self.fallback.is_none_or(|fallback| level < fallback.level)
    }

    /// Those of a level's first guest, or of L0.
    pub fn of_level(&self, level: usize) -> Vec<Device> {
        let mut devices = Vec::new();
        for (first, origin) in self.origins.iter().filter(|(first, _)| *first <= level) {
            let mut device = origin.clone();
            if level > *first {
                let is_lent = self.lends(level - 1);
                device.route = if is_lent { Route::Lend } else { Route::Relay };
            }
            self.fit_to_level(&mut device, level, &devices);
            devices.push(device);
        }
        devices
    }

    /// `earlier` are the devices that the level has before this one.
    fn fit_to_level(&self, device: &mut Device, level: usize, earlier: &[Device]) {
        let vmm = &self.levels[level].vmm;
        let is_deepest = level == self.request.depth();
        let place = count_of_kind(earlier, &device.kind);
        match &mut device.kind {
            Kind::Disk(disk) => {
                disk.path = disk_path(place);
                disk.bypass_cache |= self.request.io_end == IoEnd::Host
                    && matches!(device.route, Route::Relay | Route::Lend);
                // The emulator cannot delay a disk, so L0's VMM does.
                let is_delayed_here = level == 1 || device.route == Route::Create;
                disk.delay_us = self.request.disk_delay_us.filter(|_| is_delayed_here);
            }
            Kind::Net(net) => {
                if !is_deepest {
                    net.address = net.network.hypervisor(level);
                }
                if level > 0 && gains_by_vhost(&self.levels[level]) {
                    net.vhost = Vhost::Preferred;
                }
            }
            Kind::Share(share) if level == 0 => {
                share.channel = Channel::Serial(FIRST_SHARE_PORT + place);
            }
            Kind::Share(share) => {
                // A hypervisor has use for the device only if it borrows or lends it.
                let wants_device = is_deepest || self.lends(level) || device.route == Route::Lend;
                if vmm.kind.is_own() && wants_device {
                    share.channel = Channel::VirtioFs;
                }
            }
        }
    }

    /// Those of another guest of the last hypervisor, which creates them all.
    pub fn of_peer(&self, place: u8) -> Vec<Device> {
        let mut devices = self.of_level(self.request.depth());
        for device in &mut devices {
            if let Kind::Net(net) = &mut device.kind {
                net.network = net.network.for_guest(place);
                net.address = net.network.deepest();
            }
        }
        devices
    }

    /// What its parent runs for the workloads of a node, or of those below that.
    pub fn servers_for(&self, node: &Node) -> Vec<Server> {
        let level = node.id.level;
        let tcp = node
            .net()
            .filter(|(device, _)| device.route == Route::Create);
        let tcp = tcp.map(|(_, net)| Server::Tcp(net.network.gateway()));
        let tcp = tcp.filter(|_| self.request.needs(Need::TcpServer));
        let has_vsock = self.request.needs(Need::VsockServer) && level == self.request.depth();
        Vec::from_iter(tcp.into_iter().chain(has_vsock.then_some(Server::Vsock)))
    }
}

/// Gives a node a scratch disk that goes no further down.
pub fn add_own_scratch_disk(devices: &mut Vec<Device>) {
    let mut disk = disk(Purpose::Scratch);
    disk.path = disk_path(count_of_kind(&*devices, &Kind::Disk(disk.clone())));
    let (kind, route) = (Kind::Disk(disk), Route::Create);
    let id = next_id(&*devices, &kind);
    devices.push(Device { id, kind, route });
}

/// The RAM in MiB that a hypervisor needs for a device of its guest's: for files, and otherwise.
pub fn cost_to_parent(device: &Device) -> (u32, u32) {
    // The scratch data comes with the buffer that it is written from.
    let (if_created, other) = match &device.kind {
        Kind::Disk(disk) if disk.purpose == Purpose::Blank => (disk.blank_mib, 2),
        Kind::Disk(_) => (24, 2),
        // The full queues of a TAP device and of a socket.
        Kind::Net(_) => (0, 48),
        Kind::Share(_) => (24, 8),
    };
    (if_created * u32::from(device.route == Route::Create), other)
}

/// Only over PCI does nestvm's VMM let the kernel take doorbells and raise interrupts by itself.
pub fn gains_by_vhost(guest: &Level) -> bool {
    guest.vmm.kind.is_own() && guest.config.transport == Transport::Pci
}

fn obstacle_to_lending(hypervisor: &Level, guest: &Level) -> Option<&'static str> {
    if !guest.vmm.kind.is_own() {
        Some("only nestvm's VMM can lend devices")
    } else if guest.config.transport != Transport::Pci {
        Some("its guest's devices are not on PCI")
    } else if hypervisor.config.transport != Transport::Pci {
        Some("its own devices are not on PCI")
    } else {
        None
    }
}

fn count_of_kind<'a>(devices: impl IntoIterator<Item = &'a Device>, kind: &Kind) -> usize {
    let is_alike = |it: &&Device| std::mem::discriminant(&it.kind) == std::mem::discriminant(kind);
    devices.into_iter().filter(is_alike).count()
}

fn next_id<'a>(earlier: impl IntoIterator<Item = &'a Device>, kind: &Kind) -> DeviceId {
    let place = count_of_kind(earlier, kind);
    DeviceId(match kind {
        Kind::Disk(_) => format!("disk{place}"),
        Kind::Net(_) => "uplink".into(),
        Kind::Share(_) => format!("share{place}"),
    })
}

/// As Linux names virtio disks.
fn disk_path(place: usize) -> PathBuf {
    let letter = ('a'..='z').nth(place).expect("disks are limited");
    format!("/dev/vd{letter}").into()
}

fn disk(purpose: Purpose) -> Disk {
    Disk {
        path: PathBuf::new(),
        purpose,
        blank_mib: 0,
        read_only: false,
        bypass_cache: false,
        delay_us: None,
    }
}

fn net(network: Network) -> Kind {
    Kind::Net(Net {
        network,
        address: network.deepest(),
        vhost: Vhost::No,
    })
}

fn share(mount_point: PathBuf, read_only: bool) -> Kind {
    Kind::Share(Share {
        mount_point,
        read_only,
        channel: Channel::Vsock,
    })
}
