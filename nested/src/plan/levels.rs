//! What the work changes about the levels that the user described.

use anyhow::{Result, ensure};
use nestvm_images::ReadyMade;
use nestvm_protocol::{LevelOptions, Memory, Pages, SveLength, Transport, Vcpus};

use super::layout::{Level, lay_out, memory_to_hold};
use super::request::StackRequest;
use super::workloads::Need;
use crate::host::Host;
use crate::options::{Kconfig, Kernel, KernelChanges};

/// What a level needs to keep a snapshot, beyond the snapshot's RAM.
const SNAPSHOT_SPARE_MIB: u32 = 128;

const SANDBOX_MEMORY: Memory = Memory { mib: 64 };
const WORKING_SET_MEMORY: Memory = Memory { mib: 96 };

/// L0 first, with a notice for each surprise. No hypervisor has RAM for its files yet, so requests
/// that differ only in their devices get equal levels, and can share a stack.
pub fn levels(request: &StackRequest, host: Host) -> Result<(Vec<Level>, Vec<String>)> {
    let (mut shape, depth) = (request.shape.clone(), request.depth());
    if request.needs(Need::TwoVcpusByDefault) {
        shape.levels[depth].options.vcpus.get_or_insert(Vcpus(2));
    }
    if request.needs(Need::SandboxByDefault) {
        let has_mmio = shape.vmm.kind.traits().has_virtio_mmio;
        let options = &mut shape.levels[depth].options;
        *options = options.clone().or(LevelOptions {
            memory: Some(match request.needs(Need::WorkingSet) {
                true => WORKING_SET_MEMORY,
                false => SANDBOX_MEMORY,
            }),
            pages: Some(Pages::Small),
            sve_vl: Some(SveLength::Off),
            transport: has_mmio.then_some(Transport::Mmio),
            ..Default::default()
        });
    }
    let mut levels = lay_out(&shape)?;
    if request.peers > 0 {
        ensure_room_for_peers(request, &levels, host)?;
    }
    if request.needs_system() {
        add_kconfig(&mut levels, depth, ReadyMade::System);
    }
    if request.needs(Need::Snapshots) {
        // The guest needs VMGenID, as a clone should, and its hypervisor userfaultfd.
        for level in [depth - 1, depth] {
            add_kconfig(&mut levels, level, ReadyMade::System);
        }
    }
    if request.needs(Need::RoomForSnapshot) {
        // Only half of a level's RAM can be files.
        // Clones share one snapshot, but each guest has its own first diff.
        let files = if request.needs(Need::Snapshots) {
            1
        } else {
            1 + u32::from(request.peers)
        };
        let room_mib = levels[depth].config.memory.mib * files + SNAPSHOT_SPARE_MIB;
        for level in &mut levels[..depth] {
            level.config.memory = Memory::at_least(level.config.memory.mib + room_mib);
        }
    }
    if request.needs(Need::TwoVcpus) && levels[depth].config.vcpus < Vcpus(2) {
        for level in &mut levels {
            level.config.vcpus = level.config.vcpus.max(Vcpus(2));
        }
    }
    if let Some(level) = request.debugged_level {
        add_kconfig(&mut levels, level, ReadyMade::Gdb);
    }
    let compared = KernelChanges {
        patches: request.compared_patches.clone(),
        ..Default::default()
    };
    let booted = &mut levels[usize::from(host == Host::Kvm)..];
    compared.apply(booted.iter_mut().map(|level| &mut level.kernel))?;

    let mut notices = Vec::new();
    if request.is_profiled && request.needs(Need::GuestToTime) {
        // Only the first of its guests lives to tell where its kernel is.
        levels[depth].config.boot_args.push_str(" nokaslr");
    }
    if request.is_profiled && host == Host::Emulator {
        notices.extend(give_l0_the_trap_log(&mut levels));
    }
    Ok((levels, notices))
}

/// nestvm adds no RAM to a hypervisor that the user has sized.
fn ensure_room_for_peers(request: &StackRequest, levels: &[Level], host: Host) -> Result<()> {
    let (depth, guests) = (request.depth(), 1 + u32::from(request.peers));
    let mut needed = Memory {
        mib: levels[depth].config.memory.mib * guests,
    };
    let booted = usize::from(host == Host::Kvm)..depth;
    for (number, level) in booted.rev().map(|number| (number, &levels[number])) {
        needed = memory_to_hold(needed, request.shape.vmm.kind);
        ensure!(
            level.is_sized_by_nestvm || level.config.memory >= needed,
            "L{number} has {} MiB and needs {} for {guests} guests; raise its memory, or leave that out",
            level.config.memory.mib,
            needed.mib
        );
    }
    Ok(())
}

/// If that level's kernel is the user's own, every level that shares it gets the options too, so
/// that it is still built once.
fn add_kconfig(levels: &mut [Level], number: usize, set: ReadyMade) {
    let before = levels[number].kernel.clone();
    for (other, level) in levels.iter_mut().enumerate() {
        if other == number || before.is_customised() && level.kernel == before {
            level.kernel.add(Kconfig::ReadyMade(set));
        }
    }
}

/// Gives it the series, unless it has a kernel to itself.
fn give_l0_the_trap_log(levels: &mut [Level]) -> Option<String> {
    let lacks_series = match &levels[0].kernel {
        Kernel::Built { spec, .. } => !spec.series,
        Kernel::Debian => true,
        Kernel::Image(_) => false,
    };
    (lacks_series && levels[0].kernel == levels[1].kernel).then(|| {
        let asked = std::mem::take(&mut levels[0].kernel);
        format!(
            "L0 runs {}, since {asked} has no trap log",
            levels[0].kernel
        )
    })
}
