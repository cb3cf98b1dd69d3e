//! The shape of a stack, as seen from one of its levels.

use std::collections::BTreeSet;
use std::mem;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::Attachments;
use crate::check::FpCheck;

/// The optimisations that one hypervisor has on, by their names in the kernel.
pub type Switches = BTreeSet<String>;

/// One level's number and the levels that it has to start.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    pub level: usize,
    /// The initramfs of every guest, as a path on this level.
    pub initramfs: PathBuf,
    /// A directory of the modules that this level loads as it boots. Only its initrd carries them.
    pub modules: Option<PathBuf>,
    /// The remaining levels, nearest first. Empty where the work runs.
    pub guests: Vec<Guest>,
    pub attachments: Attachments,
    /// If set, every level takes part in this instead of relaying requests.
    pub check: Option<FpCheck>,
}

impl Plan {
    /// Splits off the next guest, together with the plan for that guest's agent.
    pub fn next(&self) -> Option<(&Guest, Plan)> {
        let (guest, rest) = self.guests.split_first()?;
        let plan = Plan {
            level: self.level + 1,
            initramfs: self.initramfs.clone(),
            modules: guest.modules.clone(),
            guests: rest.to_vec(),
            attachments: self.attachments.clone(),
            check: self.check.clone(),
        };
        Some((guest, plan))
    }

    /// Renames the plan's files for a level that will have copies of them in `directory`. Returns
    /// each file or flat directory with the name of its copy.
    pub fn relocate(&mut self, directory: &Path) -> Vec<(PathBuf, String)> {
        if self.guests.is_empty() {
            // A path of the caller's would make equal stacks differ.
            self.initramfs.clear();
        }
        let mut paths = Vec::from_iter((!self.guests.is_empty()).then_some(&mut self.initramfs));
        for guest in &mut self.guests {
            paths.push(&mut guest.kernel);
            paths.extend(&mut guest.modules);
            if let Vmm::Qemu(path) | Vmm::Firecracker(path) | Vmm::CloudHypervisor(path) =
                &mut guest.vmm
            {
                paths.push(path);
            }
        }
        if let Some(installer) = &mut self.attachments.fixtures.installer {
            paths.push(&mut installer.mkfs);
            paths.extend(&mut installer.packages);
        }

        let mut copies: Vec<(PathBuf, String)> = Vec::new();
        for path in paths {
            let known = copies.iter().position(|(source, _)| source == path);
            let name = format!("image-{}", known.unwrap_or(copies.len()));
            let source = mem::replace(path, directory.join(&name));
            copies.extend(known.is_none().then_some((source, name)));
        }
        copies
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Guest {
    /// A path on the level that holds this plan.
    pub kernel: PathBuf,
    /// See [`Plan::modules`].
    pub modules: Option<PathBuf>,
    pub boot_args: String,
    pub vcpus: u8,
    pub memory_mib: u32,
    pub entry: Entry,
    pub sve: SveLength,
    pub transport: Transport,
    pub vmm: Vmm,
    /// Whether to attach the disk that block workloads use.
    pub scratch_disk: bool,
    /// What the guest's hypervisor switches on for it. `None` keeps the kernel's defaults.
    pub switches: Option<Switches>,
}

/// The program that runs a guest. Paths are on the level that holds the plan.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Vmm {
    Nestvm,
    /// A directory with QEMU as its `program`, a `loader` and libraries.
    Qemu(PathBuf),
    Firecracker(PathBuf),
    CloudHypervisor(PathBuf),
}

/// The exception level at which a guest starts.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Entry {
    El1,
    El2,
    /// EL2 without VHE. Such a guest can host EL1 guests only.
    El2E2h0,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum SveLength {
    Off,
    /// The longest that the level above has, or off if it has no SVE.
    Longest,
    /// Half of `Longest`, but no less than 128 bits.
    Half,
    Bits(u16),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    Pci,
    Mmio,
}

/// Kernel arguments of every level: stay silent, and stop at once after a panic.
pub const COMMON_BOOT_ARGS: &str = "quiet panic=-1 oops=panic swiotlb=noforce";

/// The kernel argument that lets a level offer EL2 to its guests.
pub const NESTED_BOOT_ARG: &str = "kvm-arm.mode=nested";
