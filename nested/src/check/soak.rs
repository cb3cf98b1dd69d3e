//! `nestvm check soak`

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nestvm_protocol::{Io, Length, Vcpus};

use crate::host::Host;
use crate::measure::Meter;
use crate::options::{LevelSettings, StackArgs, Variant};
use crate::plan::workloads::{CHURN, MIXED};
use crate::plan::{Case, StackRequest};
use crate::stack::Launcher;
use crate::stack::copies::Copies;
use crate::term::{output, stop};

/// The rounds in which a VMM may reach its working size.
const SETTLING_ROUNDS: usize = 2;
/// One vsock stream's buffer, which the allocator may keep.
const ALLOWED_GROWTH_KIB: u64 = 256;

/// Enough to share pages, and to keep two processors busy.
const CLONES: u8 = 3;

/// The console needs that level for the whole of a report that does not panic. The last has KVM
/// check every entry of its shadow page tables.
const BOOT_ARGS: &str = "panic_on_warn=1 loglevel=5 kvm-arm.shadow_check_ms=100 ";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Work {
    /// Disks, the network and vsock, all at once
    Io,
    /// Clones on small pages, while every hypervisor uses a balloon and compacts its memory
    Memory,
}

#[derive(clap::Args)]
pub struct Args {
    /// What to keep the stack busy with
    #[arg(long, default_value = "io")]
    work: Work,
    /// How long to go on, in real time. There are always at least three rounds
    #[arg(long, value_name = "N", default_value_t = 15)]
    minutes: u16,
    /// Reads in each round, with the other I/O in proportion; or restores of each clone [default: suits the depth and the host]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=1_000_000))]
    ops: Option<u64>,
    /// The optimisations of every hypervisor
    #[arg(long, value_name = "V", default_value_t)]
    variant: Variant,
    #[command(flatten)]
    stack: StackArgs,
}

pub fn execute(args: &Args) -> Result<bool> {
    let launcher = Launcher::new(&args.stack, &[2])?;
    let shape = &launcher.only_stack()?.shape;
    let (workload, guests, what) = match args.work {
        Work::Io => (&MIXED, 1, "mixed I/O"),
        Work::Memory => (&CHURN, CLONES, "clones, balloons and compaction"),
    };
    ensure!(
        args.work == Work::Io
            || shape.io == Io::Relay && shape.vmm.kind.traits().has_firecracker_api,
        "clones have no devices of the host's, and need Firecracker's API; drop --io direct, and use --vmm nestvm"
    );
    let mut request = StackRequest::exercising(shape, workload.needs);
    request.peers = guests - 1;
    let depth = request.depth();
    ensure!(depth > 0, "depth 0 has no VMM to soak; start at depth 1");
    let levels = &mut request.shape.levels;
    let vcpus_are_open = levels.iter().all(|level| level.options.vcpus.is_none());
    for LevelSettings { options, .. } in levels {
        (options.boot_args.get_or_insert_default()).insert_str(0, BOOT_ARGS);
        options.vcpus = options.vcpus.or(vcpus_are_open.then_some(Vcpus(2)));
    }
    request.variant = Some(args.variant.clone());
    let launch = launcher.prepare_one(&request)?;
    let ops = args.ops.unwrap_or(match args.work {
        Work::Io => usual_ops(launch.startup.limits.host, depth),
        Work::Memory => 1,
    });
    let mut case = Case {
        guests,
        ..Case::new(workload)
    };
    (case.variant, case.length) = (args.variant.clone(), Length::Ops(ops));
    case.ends.end = request.io_end;

    stop::catch_signals()?;
    let mut meter = Meter::boot(&launch, &Copies::none(), &[])?;
    let (start, length) = (Instant::now(), Duration::from_mins(args.minutes.into()));
    let (mut sizes, mut checked) = (Vec::new(), 0.0);
    while sizes.len() <= SETTLING_ROUNDS || start.elapsed() < length {
        let run = meter.measure(&launch, &case)?;
        let rates = (run.levels.iter())
            .filter_map(|level| level.counts.events.get("shadow_leaves_checked"));
        checked += rates.sum::<f64>() * (ops * u64::from(guests)) as f64;
        sizes.push(meter.vmm_memory_kib().to_vec());
        let seconds = start.elapsed().as_secs();
        (launch.progress).say(format_args!(
            "round {} is intact after {seconds} s",
            sizes.len()
        ));
    }
    let (mut text, passed) = judge(&sizes);
    let watched = (0..).zip(meter.lockdep()).filter(|(_, is_on)| **is_on);
    let watched = Vec::from_iter(watched.map(|(level, _)| format!("L{level}")));
    if !watched.is_empty() {
        text += &format!("Lockdep was on to the end at {}.\n", watched.join(", "));
    }
    if checked > 0.0 {
        text += &format!("KVM checked {checked:.0} entries of its shadow page tables.\n");
    } else if args.work == Work::Memory {
        text += "No shadow page table was checked. That takes depth 2, and a host that runs the 7.3 series with kvm-arm.shadow_check_ms.\n";
    }
    output::print(format!(
        "{} rounds of {what} at L{depth} on the {} host, in {} s: no corruption, and no kernel warning.\n{text}",
        sizes.len(),
        launch.startup.limits.host,
        start.elapsed().as_secs()
    ))?;
    Ok(passed)
}

/// The reads in a round.
fn usual_ops(host: Host, depth: usize) -> u64 {
    let at_depth_1 = match host {
        Host::Emulator => 2_000,
        Host::Kvm => 40_000,
    };
    (at_depth_1 >> (depth - 1)).max(5)
}

/// `sizes` has each VMM's memory after each round.
fn judge(sizes: &[Vec<u64>]) -> (String, bool) {
    let (settled, last) = (&sizes[SETTLING_ROUNDS - 1], &sizes[sizes.len() - 1]);
    let (mut text, mut passed) = (String::new(), true);
    for (level, (settled, last)) in settled.iter().zip(last).enumerate() {
        let grew = *last > settled + ALLOWED_GROWTH_KIB;
        passed &= !grew;
        text += &format!(
            "L{level}'s VMM had {settled} KiB beyond guest RAM after round {SETTLING_ROUNDS}, and {last} KiB at the end{}.\n",
            if grew { ": IT GREW" } else { "" }
        );
    }
    (text, passed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_growth_after_settling_fails() {
        assert!(judge(&[vec![100, 100], vec![900, 900], vec![900, 1100]]).1);
        let (text, passed) = judge(&[vec![900, 900], vec![900, 900], vec![900, 1200]]);
        assert!(
            !passed && text.ends_with("1200 KiB at the end: IT GREW.\n"),
            "{text}"
        );
    }
}
