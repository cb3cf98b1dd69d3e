//! Gives each hypervisor that nestvm sizes the RAM for all that it will hold.
//!
//! The layout knows only the guests' sizes. Kernels, files and devices are known once there is a plan.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result};
use nestvm_protocol::{IoReach, Memory, Plan};
use nestvm_vmm::kernel_file::{KernelFile, page_bytes};

use super::customise::options_text;
use super::launch::Launch;
use super::layout::{Level, memory_to_hold};
use super::values::{Kernel, Vmm};

// All sizes are in MiB.
/// The agent, the VMM and the kernel's own allocations, twice over.
const PROGRAMS: u32 = 40;
/// What another VMM allocates beyond ours.
const OTHER_VMM: u32 = 96;
/// A distribution's contiguous allocator and drivers.
const OTHER_KERNEL: u32 = 128;
/// KASAN's red zones and stack traces.
const KASAN: u32 = 96;
const PER_VCPU: u32 = 2;
const PER_DISK: u32 = 2;
const PER_SHARE: u32 = 8;
/// The full queues of a TAP device and of a socket.
const NETWORK: u32 = 48;
/// With the buffer that it is written from. The workloads' folder holds another.
const SCRATCH_DISK: u32 = 24;
const BLANK_DISK: u32 = 64;
/// A command's copies, in L0's initrd and then in its agent.
const PRELOADED_COPIES: u32 = 32;
const TRAP_LOG_PER_VCPU: u32 = 16;
/// Sizes come in steps, so that a kernel that has grown a little seldom changes them.
const STEP: u32 = 16;

/// What decides how much of its RAM a kernel keeps.
#[derive(Clone, Copy)]
struct Footprint {
    mib: u32,
    page_kib: u32,
    has_kasan: bool,
}

/// What a hypervisor holds beside its guest's RAM.
#[derive(Clone, Copy)]
struct Load {
    kernel: Footprint,
    files: u32,
    other: u32,
}

/// Only ever adds, and leaves a level alone if the user has sized it.
pub fn fit(mut launch: Launch) -> Result<Launch> {
    let mut loads = Vec::new();
    let mut plan = launch.host.plan.clone();
    while let Some((_, next)) = plan.next() {
        let load = |image| load(&plan, &launch.levels, image);
        let load = launch.kernel_of(plan.level).map(load).transpose();
        loads.push(load.with_context(|| format!("cannot size L{}", plan.level))?);
        plan = next;
    }
    // A check has already set every level's size, to make room for siblings.
    grow(&mut launch.levels, &loads, plan.check.is_some());

    if let Some(machine) = &mut launch.host.emulated {
        machine.config.memory = launch.levels[0].config.memory;
    }
    for (guest, level) in launch.host.plan.guests.iter_mut().zip(&launch.levels[1..]) {
        guest.config.memory = level.config.memory;
    }
    Ok(launch)
}

/// `loads` has an entry for each hypervisor, which is `None` for a real host.
fn grow(levels: &mut [Level], loads: &[Option<Load>], sizes_all: bool) {
    let vmm = levels[loads.len()].vmm.clone();
    let before = Vec::from_iter(levels.iter().map(|level| level.config.memory));
    for (number, load) in loads.iter().enumerate().rev() {
        let Some(load) = load.filter(|_| sizes_all || levels[number].is_sized_by_nestvm) else {
            continue;
        };
        // What a command has added, for a snapshot or a sibling, stays on top.
        let usual = memory_to_hold(before[number + 1], &vmm);
        let added = before[number].mib.saturating_sub(usual.mib);
        let guest = levels[number + 1].config.memory;
        let least = memory_to_hold(guest, &vmm).mib + added;
        let needed = load.memory_with(guest.mib + added);
        levels[number].config.memory = Memory::at_least(least.max(needed));
    }
}

impl Load {
    /// The least RAM that holds this and all of a guest's, which direct I/O pins at once.
    fn memory_with(self, guest_mib: u32) -> u32 {
        let fits = |total: &u32| {
            let usable = total.saturating_sub(self.kernel.keeps_of(*total));
            // Files may fill only half.
            usable >= guest_mib + self.files + self.other && usable >= 2 * self.files
        };
        let steps = (guest_mib / STEP..).map(|step| step * STEP);
        (steps.into_iter().find(fits)).expect("a kernel keeps less than all")
    }
}

impl Footprint {
    fn of(kernel: &Kernel, image: &Path) -> Result<Self> {
        let mut header = [0; 64];
        let mut file = File::open(image)?;
        file.read_exact(&mut header)?;
        let in_memory = u64::from_le_bytes(header[16..24].try_into()?);
        let (has_kasan, extra) = match kernel {
            Kernel::Built { options, .. } => (options_text(options)?.contains("CONFIG_KASAN=y"), 0),
            _ => (
                KernelFile::read(image)?.mentions("KernelAddressSanitizer"),
                OTHER_KERNEL,
            ),
        };
        Ok(Self {
            mib: mib(in_memory.max(file.metadata()?.len())) + extra,
            page_kib: u32::try_from(page_bytes(&header) >> 10)?.max(4),
            has_kasan,
        })
    }

    fn keeps_of(self, total: u32) -> u32 {
        // 64 bytes describe each page, and half as many again go to the tables that map it.
        let bookkeeping = total * 3 / (32 * self.page_kib);
        // Linux keeps 11 huge pages free in each of up to three zones, or else 5%.
        let huge_page = self.page_kib.pow(2) / 8;
        let watermark = (33 * huge_page).min(total / 20);
        // An eighth is shadow, and 1/32 in quarantine.
        let kasan = (KASAN + total * 5 / 32) * u32::from(self.has_kasan);
        self.mib + bookkeeping + watermark + kasan
    }
}

fn load(plan: &Plan, levels: &[Level], image: &Path) -> Result<Load> {
    let mut carried = 0;
    for (path, _) in plan.clone().relocate(Path::new("")) {
        carried += bytes_in(&path).with_context(|| format!("cannot read {}", path.display()))?;
    }
    let kernel = Footprint::of(&levels[plan.level].kernel, image)?;
    let initramfs = mib(bytes_in(&plan.initramfs)?);
    Ok(Load::of(plan, levels, kernel, initramfs, mib(carried)))
}

impl Load {
    fn of(plan: &Plan, levels: &[Level], kernel: Footprint, initramfs: u32, carried: u32) -> Self {
        let (attachments, resources) = (&plan.attachments, &plan.attachments.resources);
        let (is_l0, is_last) = (plan.level == 0, plan.guests.len() == 1);
        let ends_io = match resources.reach {
            IoReach::Above => is_last,
            IoReach::Host => is_l0,
        };
        let count = |count: usize| u32::try_from(count).expect("there are few");
        let vcpus = |level: usize| u32::from(levels[level].config.vcpus.0);
        let sum = |parts: &[(bool, u32)]| -> u32 {
            let present = parts.iter().filter(|(is_there, _)| *is_there);
            present.map(|(_, mib)| mib).sum()
        };
        let has_network = attachments.network.is_some()
            || resources.network.is_some() && (is_last || resources.reach == IoReach::Host);
        let files = [
            // Its own unpacked, what it carries, and its guest's initrd, which has that again.
            (true, 2 * (initramfs + carried)),
            (ends_io && resources.scratch_disk, SCRATCH_DISK),
            (ends_io && resources.blank_disk, BLANK_DISK),
            (ends_io && resources.folder, SCRATCH_DISK),
        ];
        let other = [
            (true, PROGRAMS),
            (true, PER_VCPU * (vcpus(plan.level) + vcpus(plan.level + 1))),
            (true, PER_DISK * count(attachments.disks.len())),
            (true, PER_SHARE * count(attachments.shares.len())),
            (has_network, NETWORK),
            (levels[plan.level + 1].vmm != Vmm::Nestvm, OTHER_VMM),
            (is_l0 && resources.blank_disk, PRELOADED_COPIES),
            (is_l0 && resources.profiles, TRAP_LOG_PER_VCPU * vcpus(1)),
        ];
        Self {
            kernel,
            files: sum(&files),
            other: sum(&other),
        }
    }
}

/// Of a file, or of a flat directory.
fn bytes_in(path: &Path) -> io::Result<u64> {
    match path.is_dir() {
        true => (fs::read_dir(path)?.map(|entry| bytes_in(&entry?.path()))).sum(),
        false => Ok(path.metadata()?.len()),
    }
}

fn mib(bytes: u64) -> u32 {
    // A header can claim anything.
    let mib = bytes.div_ceil(1 << 20).min(1 << 16);
    u32::try_from(mib).expect("it is small")
}

#[cfg(test)]
mod tests {
    use nestvm_protocol::{Attachments, Guest, Io, Network, Vcpus, WorkloadResources};

    use super::*;
    use crate::host::{Cpu, Host};
    use crate::stack::LevelSettings;
    use crate::stack::layout::lay_out;

    const OURS: Footprint = Footprint {
        mib: 10,
        page_kib: 4,
        has_kasan: false,
    };

    /// Three deep, with an initramfs of 6 MiB.
    struct Example {
        settings: Vec<LevelSettings>,
        attachments: Attachments,
        kernel: Footprint,
    }

    impl Example {
        fn new() -> Self {
            Self {
                settings: vec![LevelSettings::default(); 4],
                attachments: Attachments::default(),
                kernel: OURS,
            }
        }

        fn sizes(&self) -> Vec<u32> {
            let mut levels =
                lay_out(self.settings.clone(), &Vmm::Nestvm, Cpu::Max, Io::Direct).unwrap();
            let guest = |level: &Level| Guest {
                kernel: Default::default(),
                modules: None,
                config: level.config.clone(),
                vmm: nestvm_protocol::Vmm::Nestvm,
                switches: None,
                is_debugged: false,
            };
            let load = |level: usize| {
                let plan = Plan {
                    level,
                    initramfs: Default::default(),
                    modules: None,
                    guests: levels[level + 1..].iter().map(guest).collect(),
                    attachments: self.attachments.clone(),
                    check: None,
                };
                let carried = 6 + self.kernel.mib;
                Some(Load::of(&plan, &levels, self.kernel, 6, carried))
            };
            let loads = [0, 1, 2].map(load);
            grow(&mut levels, &loads, false);
            levels.iter().map(|it| it.config.memory.mib).collect()
        }
    }

    fn network() -> Option<Network> {
        Host::Emulator.network().ok()
    }

    #[test]
    fn a_plain_stack_keeps_its_sizes() {
        assert_eq!(Example::new().sizes(), [1156, 934, 720, 512]);
    }

    #[test]
    fn the_level_with_a_commands_disks_grows_and_those_above_hold_it() {
        let mut stack = Example::new();
        stack.settings[3].options.vcpus = Some(Vcpus(2));
        stack.attachments.network = network();
        stack.attachments.resources = WorkloadResources {
            scratch_disk: true,
            blank_disk: true,
            ..Default::default()
        };
        let sizes = stack.sizes();
        // It has run out with 720.
        assert!(sizes[2] >= 720 + 64, "{sizes:?}");
        assert!(sizes.windows(2).all(|pair| pair[0] >= pair[1] + 192));

        stack.settings[2].options.memory = Some(Memory { mib: 730 });
        assert_eq!(stack.sizes()[2..], [730, 512]);
    }

    #[test]
    fn what_a_kernel_keeps_grows_with_its_guest() {
        let mut stack = Example::new();
        stack.settings[3].options.memory = Some(Memory { mib: 16 << 10 });
        let spare = |stack: &Example, kept: fn(u32) -> u32| {
            let sizes = stack.sizes();
            (sizes.windows(2)).all(|pair| pair[0] - kept(pair[0]) > pair[1] + 64)
        };
        stack.kernel.page_kib = 64;
        assert!(spare(&stack, |total| total / 20));
        (stack.kernel.page_kib, stack.kernel.has_kasan) = (4, true);
        assert!(spare(&stack, |total| total / 8 + total / 32 + total / 64));
    }

    #[test]
    fn large_files_fit_in_half_of_a_small_level() {
        let mut stack = Example::new();
        stack.settings[3].options.memory = Some(Memory { mib: 96 });
        stack.kernel.mib = 300;
        assert!(stack.sizes()[2] > 300 + 2 * (2 * 300));
    }
}
