//! From the options to the cells of a matrix.

use std::path;

use anyhow::{Context, Result, ensure};
use nestvm_images::{PageSize, ReadyMade};
use nestvm_protocol::{FpUse, Io, IoReach, Length, Memory, SveLength, Vcpus, Workload};

use super::args::Args;
use super::io_ends;
use crate::case::Case;
use crate::host::{Host, Reach};
use crate::matrix::Cell;
use crate::stack::values::{Kernel, Vmm};
use crate::stack::{Launcher, Level, equip};
use crate::{progress, workload};

/// What a level needs to keep a snapshot, beyond the snapshot's RAM.
const SNAPSHOT_SPARE_MIB: u32 = 128;

/// Refuses what is wrong on any host, before anything is built.
pub fn check(args: &Args, stacks: &[Vec<Level>]) -> Result<()> {
    for levels in stacks {
        ensure!(
            levels.len() > 1,
            "depth 0 has no VMM for these workloads to use; start at depth 1"
        );
        io_ends::check(args, levels)?;
        if args.workloads().into_iter().any(Workload::uses_snapshots) {
            check_snapshots(args, levels)?;
        }
        ensure!(
            args.fp != FpUse::Sve
                || levels
                    .iter()
                    .all(|level| level.config.sve_vl != SveLength::Off),
            "--fp sve needs SVE, which --sve-vl off removes; drop one of them"
        );
    }
    ensure!(
        (args.block_size, args.queue_depth) == (None, None)
            || args.workloads().into_iter().any(workload::is_block),
        "--block-size and --queue-depth are for blk-read, blk-write and blk-seq; add one of those"
    );
    Ok(())
}

fn check_snapshots(args: &Args, levels: &[Level]) -> Result<()> {
    let deepest = &levels[levels.len() - 1];
    ensure!(
        matches!(deepest.vmm, Vmm::Nestvm | Vmm::Firecracker(_)),
        "the snapshot workloads use Firecracker's API, which {} lacks; use --vmm nestvm or firecracker",
        deepest.vmm.name()
    );
    ensure!(
        args.reach == IoReach::Above && deepest.io == Io::Relay,
        "a guest with the host's devices can be saved only there; drop --io direct and --reach host"
    );
    Ok(())
}

/// By depth, then workload, stack, kernel and variant. This builds a patched kernel, so that a patch
/// that does not apply is refused before any other build.
pub fn all(args: &Args, launcher: &Launcher, host: &Reach) -> Result<Vec<Cell>> {
    let mut patchings = vec![false];
    if !args.patch.is_empty() {
        patchings.push(true);
        if host.host == Host::Kvm {
            progress::say("L0 is a real machine, so --patch changes only the levels below it");
        }
    }

    let mut planned = Vec::new();
    for same_depth in launcher.stacks().chunk_by(|a, b| a.len() == b.len()) {
        for workload in args.workloads() {
            for stack in same_depth {
                let kernels = launcher.kernels().choose(host, stack)?;
                let pages = launcher.kernels().pages(&kernels[stack.len() - 1])?;
                let case = case(args, workload, stack, pages)?;
                for is_patched in &patchings {
                    planned.push((levels_for(args, workload, stack), *is_patched, case.clone()));
                }
            }
        }
    }

    let mut cells = Vec::new();
    for (mut levels, is_patched, mut case) in planned {
        if is_patched {
            let first_booted = usize::from(host.host == Host::Kvm);
            apply_patches(args, launcher, &mut levels[first_booted..])?;
        }
        for variant in &args.variant {
            case.variant = variant.clone();
            for stretch in &args.stretch {
                if let Length::Time(span) = &mut case.length {
                    span.stretch = *stretch;
                }
                cells.push(Cell::new(cells.len(), host.host, &levels, &case));
            }
        }
    }
    Ok(cells)
}

fn case(args: &Args, workload: Workload, levels: &[Level], page: PageSize) -> Result<Case> {
    let depth = levels.len() - 1;
    let pages = workload::untouched_pages(levels[depth].config.memory, page);
    let span = workload::span(workload, levels[depth].io, depth, pages);
    if workload == Workload::Pagefault {
        ensure!(
            args.ops <= Some(pages),
            "pagefault has {pages} pages to touch; lower --ops, or raise --memory"
        );
    }
    let length = match args.ops {
        None if workload != Workload::Command => Length::Time(span),
        ops => Length::Ops(ops.unwrap_or(1)),
    };
    let (bytes, queue_depth) = match workload::is_block(workload) {
        true => (args.block_size, args.queue_depth),
        false => (None, None),
    };
    let mut case = Case {
        workload,
        variant: Default::default(),
        fp: args.fp,
        blocks: workload::blocks(workload, bytes, queue_depth)?,
        command: match workload {
            Workload::Command => args.command.clone(),
            _ => Vec::new(),
        },
        length,
        ends: io_ends::of(args, workload),
    };
    if args.reach == IoReach::Host && depth > 1 {
        io_ends::keep_uncached(&mut case, &levels[depth])?;
    }
    Ok(case)
}

fn levels_for(args: &Args, workload: Workload, stack: &[Level]) -> Vec<Level> {
    let mut levels = stack.to_vec();
    if args.attach.needs_system() || workload::uses_folder(workload) {
        equip(&mut levels, stack.len() - 1, ReadyMade::System);
    }
    if workload.uses_snapshots() {
        // The guest needs VMGenID, as a clone should, and its hypervisor userfaultfd.
        let guest = stack.len() - 1;
        for level in [guest - 1, guest] {
            equip(&mut levels, level, ReadyMade::System);
        }
    }
    if matches!(workload, Workload::Restore | Workload::RestoreUffd) {
        // Only half of a level's RAM can be files.
        let room_mib = stack[stack.len() - 1].config.memory.mib + SNAPSHOT_SPARE_MIB;
        for level in &mut levels[..stack.len() - 1] {
            level.config.memory = Memory::at_least(level.config.memory.mib + room_mib);
        }
    }
    if workload == Workload::Ipi && stack[stack.len() - 1].config.vcpus < Vcpus(2) {
        for level in &mut levels {
            level.config.vcpus = level.config.vcpus.max(Vcpus(2));
        }
    }
    levels
}

fn apply_patches(args: &Args, launcher: &Launcher, levels: &mut [Level]) -> Result<()> {
    let mut deepest_patched = None;
    for level in levels {
        if let Kernel::Built { spec, .. } = &mut level.kernel {
            spec.patches = (args.patch.iter().map(path::absolute)).collect::<Result<_, _>>()?;
            deepest_patched = Some(&level.kernel);
        }
    }
    let cure = "--patch needs a kernel that nestvm builds; use --kernel 7.3 or 6.18";
    launcher.kernels().get(deepest_patched.context(cure)?)?;
    Ok(())
}
