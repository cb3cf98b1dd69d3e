//! From the options to the cells of a matrix.

use std::path;

use anyhow::{Result, ensure};
use nestvm_protocol::{FpUse, Io, IoEnd, Length, MAX_OPS, SveLength};

use super::args::Args;
use super::cell::Cell;
use super::io_ends;
use crate::host::{Host, HostLimits};
use crate::options::{Application, Attachments, Kernel, RootOverlay, Shape};
use crate::plan::workloads::{COMMAND, Need, Workload};
use crate::plan::{self, Case, StackRequest, deepest_pages, untouched_pages};
use crate::stack::{Described, Launcher, application_overlay};
use crate::term::progress;

/// Refuses what is wrong on any host, before anything is built.
pub fn check(args: &Args, stacks: &[Described]) -> Result<()> {
    for Described { shape, levels } in stacks {
        ensure!(
            shape.depth() > 0,
            "depth 0 has no VMM for these workloads to use; start at depth 1"
        );
        io_ends::check(args, shape)?;
        if args.workloads().iter().any(|it| it.needs(Need::Api)) {
            check_api(args, shape)?;
        }
        ensure!(
            args.fp != FpUse::Sve
                || levels
                    .iter()
                    .all(|level| level.config.sve_vl != SveLength::Off),
            "--fp sve needs SVE, which --sve-vl off removes; drop one of them"
        );
    }
    for workload in args.workloads() {
        ensure!(
            workload.application.is_none_or(Application::takes_ops)
                || args.ops.is_none() && args.stretch == [1],
            "{} always does the same work; drop --ops and --stretch, or measure it apart",
            workload.name
        );
    }
    ensure!(
        (args.block_size, args.queue_depth) == (None, None)
            || args.workloads().iter().any(|it| it.is_block()),
        "--block-size and --queue-depth are for blk-read, blk-write and blk-seq; add one of those"
    );
    Ok(())
}

fn check_api(args: &Args, shape: &Shape) -> Result<()> {
    ensure!(
        shape.vmm.kind.traits().has_firecracker_api,
        "snapshots and balloons use Firecracker's API, which {} lacks; use a VMM that has it, such as --vmm nestvm",
        shape.vmm.kind
    );
    ensure!(
        args.reach == IoEnd::Above && shape.io == Io::Relay,
        "a guest with the host's devices can be saved only there; drop --io direct and --reach host"
    );
    Ok(())
}

/// By depth, then workload, stack, kernel and variant. This builds a patched kernel, so that a patch
/// that does not apply is refused before any other build.
pub fn all(
    args: &Args,
    launcher: &Launcher,
    host: &HostLimits,
    attached: &Attachments,
    is_profiled: bool,
) -> Result<Vec<Cell>> {
    let mut patchings = vec![Vec::new()];
    if !args.patch.is_empty() {
        patchings.push(
            args.patch
                .iter()
                .map(path::absolute)
                .collect::<Result<_, _>>()?,
        );
        if host.host == Host::Kvm {
            progress::say("L0 is a real machine, so --patch changes only the levels below it");
        }
    }

    let mut cells = Vec::new();
    for same_depth in launcher
        .stacks()
        .chunk_by(|a, b| a.levels.len() == b.levels.len())
    {
        for workload in args.workloads() {
            let mut attached = attached.clone();
            if workload.application.is_some() {
                // It takes minutes to make, so every refusal comes first.
                attached.image = Some(RootOverlay::default());
            }
            for Described { shape, levels } in same_depth {
                let facts = launcher.facts(host, shape)?;
                let page = deepest_pages(levels, &facts)?;
                let pages = untouched_pages(levels[shape.depth()].config.memory, page);
                let case = case(args, workload, shape, pages)?;
                let choices = args
                    .guests
                    .iter()
                    .flat_map(|guests| patchings.iter().map(move |it| (*guests, it)));
                for (guests, patches) in choices {
                    let case = Case {
                        guests,
                        ..case.clone()
                    };
                    let request = StackRequest {
                        attached: attached.clone(),
                        needs: workload.needs.iter().copied().collect(),
                        application: workload.application,
                        io_end: case.ends.end,
                        disk_delay_us: case.ends.disk_delay_us,
                        compared_patches: patches.clone(),
                        peers: guests - 1,
                        is_profiled,
                        ..StackRequest::new(shape)
                    };
                    plan::refuse_the_impossible(&request, &facts)?;
                    let (levels, _) = plan::levels(&request, host.host)?;
                    for case in variations(args, &case) {
                        cells.push(Cell::new(cells.len(), host.host, &request, &levels, case));
                    }
                }
            }
        }
    }
    for cell in &mut cells {
        let mut kernels = cell.levels.iter().map(|level| &level.kernel);
        let is_patched =
            |it: &&Kernel| matches!(it, Kernel::Built { spec, .. } if !spec.patches.is_empty());
        kernels
            .rfind(is_patched)
            .map_or(Ok(()), |kernel| launcher.build_kernel(kernel))?;
        if let Some(application) = cell.request.application {
            let image = cell
                .request
                .attached
                .image
                .insert(application_overlay(application)?);
            cell.case.packages.clone_from(&image.base.packages);
        }
    }
    Ok(cells)
}

fn case(args: &Args, workload: &'static Workload, shape: &Shape, pages: u64) -> Result<Case> {
    let mut case = Case {
        fp: args.fp,
        ends: io_ends::of(args, workload),
        ..Case::new(workload)
    };
    let is_command = *workload == COMMAND;
    if is_command {
        case.command.clone_from(&args.command);
    }
    case.set_length(args.ops.or(is_command.then_some(1)), shape, pages)?;
    case.set_blocks(args.block_size, args.queue_depth)?;
    if args.reach == IoEnd::Host && shape.depth() > 1 {
        io_ends::keep_uncached(&mut case, shape.vmm.kind)?;
    }
    Ok(case)
}

/// One for each variant and each stretch.
fn variations(args: &Args, case: &Case) -> Vec<Case> {
    let mut cases = Vec::new();
    for variant in &args.variant {
        for stretch in &args.stretch {
            let mut case = Case {
                variant: variant.clone(),
                ..case.clone()
            };
            match &mut case.length {
                Length::Time(span) => span.stretch = *stretch,
                Length::Ops(ops) => *ops = MAX_OPS.min(*ops * u64::from(*stretch)),
            }
            cases.push(case);
        }
    }
    cases
}
