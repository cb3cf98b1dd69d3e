//! The machine that a guest gets, whichever VMM provides it.

use std::path::PathBuf;

use nestvm_protocol::{El2, Files, Guest, Pages, Vhost};
use nestvm_vmm::config::{
    Balloon, BootSource, BorrowedDevice, HugePages, MachineConfig, Nested, VmConfig, Vsock,
};
use nestvm_vmm::host::HostCapabilities;

// In the VM's own directory, where the VMM runs.
pub const INITRD: &str = "initrd";
pub const API_SOCKET: &str = "api";
pub const STATS_SOCKET: &str = "stats";
pub const VSOCK_SOCKET: &str = "vsock";
pub const END_REPORT: &str = "end";
pub const CONFIG: &str = "config.json";

/// Everything but the kernel's arguments, and the devices that this level serves.
pub fn describe(
    guest: &Guest,
    files: &Files,
    guest_cid: u32,
    borrowed: Vec<PathBuf>,
    host: &HostCapabilities,
) -> VmConfig {
    let (level, vhost) = (&guest.machine.config, guest.vsock != Vhost::No);
    let borrowed = (0..)
        .zip(borrowed)
        .map(|(index, path_on_host)| BorrowedDevice {
            device_id: format!("{index}"),
            path_on_host,
        });
    VmConfig {
        boot_source: BootSource {
            kernel_image_path: files[guest.machine.kernel].into(),
            initrd_path: Some(INITRD.into()),
            boot_args: None,
        },
        machine_config: MachineConfig {
            vcpu_count: level.vcpus.0.into(),
            mem_size_mib: level.memory.mib.into(),
            huge_pages: match level.pages {
                Pages::Huge => HugePages::Transparent,
                Pages::Small => HugePages::None,
            },
            ..Default::default()
        },
        borrowed_devices: borrowed.collect(),
        vsock: Some(Vsock {
            guest_cid,
            uds_path: if vhost { "" } else { VSOCK_SOCKET }.into(),
            vhost,
            ..Default::default()
        }),
        balloon: guest.has_balloon.then(|| Balloon {
            // Only a balloon with statistics tells how large it is.
            stats_polling_interval_s: u16::MAX,
            ..Default::default()
        }),
        nested: Nested {
            el2: level.el2 != El2::Off,
            e2h0: level.el2 == El2::E2h0,
            // `adapt` has settled the lengths that depend on this level's.
            sve_vl: level.sve_vl.bits_under(None).map(u32::from),
            pointer_auth: host.pointer_auth,
            steal_time: Some(guest.steal_time),
            stats_uds_path: Some(STATS_SOCKET.into()),
            ..Default::default()
        },
        ..Default::default()
    }
}
