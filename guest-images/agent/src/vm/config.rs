//! The machine that a guest gets, whichever VMM provides it.

use std::path::PathBuf;

use nestvm_protocol::{
    Caching, Disk, El2, Guest, Io, Plan, SveLength, Transport, Vmm, WorkloadResources,
};
use nestvm_vmm::config::{
    BootSource, BorrowedDevice, CacheType, Drive, Folder, HugePages, ImageType, MachineConfig,
    Nested, NetworkInterface, VmConfig, Vsock,
};
use nestvm_vmm::host::HostCapabilities;

use crate::{shares, sve};

// In the VM's own directory, where the VMM runs.
pub const INITRD: &str = "initrd";
pub const STATS_SOCKET: &str = "stats";
pub const VSOCK_SOCKET: &str = "vsock";

pub const GUEST_CID: u32 = 3;
/// Followed by the disk's place among the guest's.
pub const DRIVE_ID: &str = "disk";

/// The guest's disks and network, beyond those of its plan.
pub struct Devices<'a> {
    pub own_disks: Vec<Disk>,
    pub resources: &'a WorkloadResources,
    /// If there are any, they stand for those of the plan.
    pub borrowed: Vec<PathBuf>,
    /// The guest's address, if this level's kernel is to serve its vsock.
    pub kernels_cid: Option<u32>,
}

/// Everything but the kernel's arguments.
pub fn describe(guest: &Guest, plan: &Plan, devices: Devices, host: &HostCapabilities) -> VmConfig {
    let (level, attachments) = (&guest.config, &plan.attachments);
    let (is_host, serves) = (plan.level == 1, devices.borrowed.is_empty());
    let lendable = attachments.io == Io::Direct
        && level.transport == Transport::Pci
        && !plan.guests.is_empty();
    let drive = |(index, disk): (usize, &Disk)| {
        let is_own = index >= attachments.disks.len();
        (serves || is_own).then(|| Drive {
            drive_id: format!("{DRIVE_ID}{index}"),
            path_on_host: disk.path.clone(),
            is_read_only: disk.read_only,
            // nestvm has looked at the format, and what a guest writes there changes nothing.
            image_type: Some(ImageType::Raw),
            cache_type: CacheType::Writeback,
            direct: disk.caching == Caching::Nowhere,
            delay_us: attachments
                .resources
                .disk_delay_us
                .filter(|_| is_host || is_own),
            lendable: lendable && !is_own,
            ..Default::default()
        })
    };
    let disks = attachments.disks.iter().chain(&devices.own_disks);
    let borrowed = (0..)
        .zip(devices.borrowed)
        .map(|(index, path_on_host)| BorrowedDevice {
            device_id: format!("{index}"),
            path_on_host,
        });
    let network = match attachments.network {
        Some(network) => serves.then_some(network),
        None => devices.resources.network,
    };
    let interface = network.map(|network| NetworkInterface {
        iface_id: "uplink".into(),
        host_dev_name: network.tap_name(),
        lendable,
        vhost: may_use_vhost(level.transport, "/dev/vhost-net"),
        ..Default::default()
    });
    // A hypervisor that has no device to lend takes its shares over vsock.
    let has_folders = serves && guest.vmm == Vmm::Nestvm && (lendable || plan.guests.is_empty());
    let folders = (0..attachments.shares.len())
        .filter(|_| has_folders)
        .map(|index| Folder {
            folder_id: shares::tag(index),
            uds_path: shares::tag(index).into(),
            lendable,
        });
    let sve_vl = match level.sve_vl {
        SveLength::Off => None,
        SveLength::Longest => sve::longest().filter(|_| host.sve),
        SveLength::Half => sve::longest().filter(|_| host.sve).map(sve::half),
        SveLength::Bits(bits) => Some(bits),
    };
    let has_system =
        attachments.root.is_some() || attachments.image.is_some() || attachments.resources.boots;
    VmConfig {
        boot_source: BootSource {
            kernel_image_path: guest.kernel.clone(),
            initrd_path: Some(INITRD.into()),
            boot_args: None,
        },
        machine_config: MachineConfig {
            vcpu_count: level.vcpus.0.into(),
            mem_size_mib: level.memory.mib.into(),
            huge_pages: HugePages::Transparent,
            ..Default::default()
        },
        borrowed_devices: borrowed.collect(),
        drives: disks.enumerate().filter_map(drive).collect(),
        folders: folders.collect(),
        network_interfaces: interface.into_iter().collect(),
        vsock: Some(Vsock {
            guest_cid: devices.kernels_cid.unwrap_or(GUEST_CID),
            uds_path: if devices.kernels_cid.is_some() {
                ""
            } else {
                VSOCK_SOCKET
            }
            .into(),
            vhost: devices.kernels_cid.is_some(),
            ..Default::default()
        }),
        nested: Nested {
            el2: level.el2 != El2::Off,
            e2h0: level.el2 == El2::E2h0,
            sve_vl: sve_vl.map(u32::from),
            pointer_auth: host.pointer_auth,
            // KVM updates it whenever it loads a vCPU, so it is only for a guest that may look.
            steal_time: Some(plan.guests.is_empty() && has_system),
            stats_uds_path: Some(STATS_SOCKET.into()),
            ..Default::default()
        },
        ..Default::default()
    }
}

/// Only PCI has the wires that make it faster.
pub fn may_use_vhost(transport: Transport, device: &str) -> bool {
    let mut options = std::fs::File::options();
    transport == Transport::Pci && options.read(true).write(true).open(device).is_ok()
}
