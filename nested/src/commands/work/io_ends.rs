//! `--reach`, `--disk-delay` and the user's own disks and network: what goes together, and what a
//! run records of them.

use anyhow::{Result, ensure};
use nestvm_protocol::{Caching, Io, IoReach, Length, SCRATCH_REGION_BYTES, Workload};

use super::args::Args;
use crate::case::{Case, IoEnds};
use crate::stack::values::Vmm;
use crate::stack::{LaunchOptions, Level};
use crate::workload;

const PAGE_BYTES: u32 = 4096;
/// A window that must end sooner is too short to be a default.
const FEWEST_UNCACHED_READS: u64 = 1000;

pub fn check(args: &Args, levels: &[Level]) -> Result<()> {
    let deepest = &levels[levels.len() - 1];
    let is_attached = args.attach.recorded().is_some();
    ensure!(
        !is_attached || args.workloads() == [Workload::Command],
        "--rootfs, --disk and --net are for a command of your own, as are --image, --share, --env \
         and --workdir; give one after `--`, and no --workload. To have a workload's I/O end at the host, use --reach host"
    );
    ensure!(
        deepest.io == Io::Relay || args.reach == IoReach::Host || is_attached,
        "--io direct shortens I/O that ends at the host, and this ends in the last hypervisor; add \
         --reach host"
    );
    if args.disk_delay.is_some() {
        ensure!(
            args.workloads().into_iter().any(workload::uses_disks),
            "--disk-delay is for workloads that use a disk; add one, such as blk-read"
        );
        ensure!(
            deepest.vmm == Vmm::Nestvm || args.reach == IoReach::Host && levels.len() > 2,
            "{} cannot delay a disk; use --reach host from depth 2, or --vmm nestvm",
            deepest.vmm.name()
        );
    }
    Ok(())
}

/// With `--reach host`, no middle level's cache may answer for the user's disks either.
pub fn attachments(args: &Args) -> Result<LaunchOptions> {
    let mut options = args.attach.launch_options()?;
    let disks = options.disks.iter_mut().map(|disk| &mut disk.caching);
    for caching in disks.chain([&mut options.image_caching]) {
        if args.reach == IoReach::Host && *caching == Caching::Everywhere {
            *caching = Caching::HereOnly;
        }
    }
    Ok(options)
}

pub fn of(args: &Args, workload: Workload) -> IoEnds {
    IoEnds {
        reach: match workload {
            // vsock joins a guest to its own hypervisor, and no other.
            Workload::Vsock | Workload::VsockStream => IoReach::Above,
            _ => args.reach,
        },
        disk_delay_us: args.disk_delay.filter(|_| workload::uses_disks(workload)),
        attached: args.attach.recorded(),
    }
}

/// Firecracker always reads through its level's page cache, so it may read each page only once.
pub fn keep_uncached(case: &mut Case, deepest: &Level) -> Result<()> {
    if !matches!(deepest.vmm, Vmm::Firecracker(_)) {
        return Ok(());
    }
    let bytes = case.blocks.bytes;
    let blocks = u64::from(SCRATCH_REGION_BYTES / bytes);
    let is_read = matches!(case.workload, Workload::BlkRead | Workload::BlkSeq);
    if is_read && let Length::Time(span) = &mut case.length {
        span.most_ops = (blocks * 9 / 10).max(FEWEST_UNCACHED_READS);
    }
    let reads = case.length.most_ops() + workload::warm_up(case.workload, case.length).most_ops();
    ensure!(
        match case.workload {
            _ if is_read => bytes.is_multiple_of(PAGE_BYTES) && reads <= blocks,
            other => !matches!(other, Workload::Command | Workload::Install),
        },
        "Firecracker cannot bypass its level's page cache, which would answer this; have blk-read \
         or blk-seq read whole pages and, with its warm-up, at most {} MiB, or use another --vmm",
        SCRATCH_REGION_BYTES >> 20
    );
    Ok(())
}
