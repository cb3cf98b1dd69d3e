//! The table of VMMs.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
pub enum VmmKind {
    #[default]
    Nestvm,
    Qemu,
    Firecracker,
    CloudHypervisor,
}

crate::by_name!(VmmKind);

/// What a VMM can do. Only nestvm's own offers EL2 and virtio-fs, lends devices and delays disks.
pub struct VmmTraits {
    /// In sentences.
    pub title: &'static str,
    pub program: Program,
    /// The guest's serial console.
    pub console: &'static str,
    pub has_virtio_mmio: bool,
    /// Otherwise it leaves vsock to the kernel.
    pub serves_vsock: bool,
    pub can_bypass_cache: bool,
    /// Otherwise it always asks for huge pages.
    pub can_choose_pages: bool,
    /// Snapshots and balloons need it.
    pub has_firecracker_api: bool,
    pub sve: SveChoice,
}

/// Where a VMM's program comes from.
#[derive(Clone, Copy, PartialEq)]
pub enum Program {
    /// Every level has it.
    Own,
    /// From Debian's backports, with its libraries.
    Debian {
        package: &'static str,
        path: &'static str,
    },
    /// A static build that the user names.
    Users,
}

/// How much of a guest's SVE a VMM lets one choose.
#[derive(Clone, Copy, PartialEq)]
pub enum SveChoice {
    Length,
    OnOrOff,
    None,
}

impl VmmKind {
    pub const fn traits(self) -> VmmTraits {
        match self {
            Self::Nestvm => VmmTraits {
                title: "nestvm's VMM",
                program: Program::Own,
                console: "ttyS0",
                has_virtio_mmio: true,
                serves_vsock: true,
                can_bypass_cache: true,
                can_choose_pages: true,
                has_firecracker_api: true,
                sve: SveChoice::Length,
            },
            Self::Qemu => VmmTraits {
                title: "QEMU",
                program: Program::Debian {
                    package: "qemu-system-arm",
                    path: "usr/bin/qemu-system-aarch64",
                },
                console: "ttyAMA0",
                has_virtio_mmio: true,
                serves_vsock: false,
                can_bypass_cache: true,
                can_choose_pages: false,
                has_firecracker_api: false,
                sve: SveChoice::Length,
            },
            Self::Firecracker => VmmTraits {
                title: "Firecracker",
                program: Program::Users,
                console: "ttyS0",
                has_virtio_mmio: true,
                serves_vsock: true,
                can_bypass_cache: false,
                can_choose_pages: true,
                has_firecracker_api: true,
                sve: SveChoice::OnOrOff,
            },
            Self::CloudHypervisor => VmmTraits {
                title: "Cloud Hypervisor",
                program: Program::Users,
                console: "ttyAMA0",
                has_virtio_mmio: false,
                serves_vsock: true,
                can_bypass_cache: true,
                can_choose_pages: true,
                has_firecracker_api: false,
                sve: SveChoice::None,
            },
        }
    }

    pub fn is_own(self) -> bool {
        self.traits().program == Program::Own
    }
}
