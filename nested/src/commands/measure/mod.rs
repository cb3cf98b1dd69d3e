//! `nestvm measure`

mod cells;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::File;
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::{io, thread};

use anyhow::{Context, Result, ensure};
use nestvm_protocol::FpUse;
use sha2::{Digest, Sha256};

use super::run::CopyIn;
use crate::copies::Copies;
use crate::host::{Host, Reach};
use crate::matrix::{self, Assignment, Boot, Cell, Journal, Runner, Shard};
use crate::output::{self, OutputFile};
use crate::results::{Clock, Environment, tables};
use crate::stack::{Launcher, Needs, StackArgs};
use crate::variant::Variant;
use crate::workload::{MAX_QUEUE_DEPTH, block_size};
use crate::{progress, stop};
use cells::Selection;

const MAX_OPS: u64 = 1_000_000_000;
/// In real time, an emulated L3 cannot keep up with its own timer ticks.
const DEEPEST_IN_REAL_TIME: usize = 2;

#[derive(clap::Args)]
pub struct Args {
    /// The work to measure
    #[arg(
        long,
        value_name = "W[,W]",
        value_delimiter = ',',
        required_unless_present = "command"
    )]
    workload: Vec<Selection>,
    /// The optimisations to compare: off, fp, tuned, fp+SWITCH or tuned/off/tuned. Changes are shown against the first
    #[arg(long, value_name = "V[,V]", value_delimiter = ',', default_values_t = [Variant::default()])]
    variant: Vec<Variant>,
    /// Compare the kernel with and without this patch; repeat it for a series
    #[arg(long, value_name = "FILE")]
    patch: Vec<PathBuf>,
    /// The vector registers to use between operations
    #[arg(long, default_value = "fpsimd")]
    fp: FpUse,
    /// Operations per measurement [default: suits the workload, the depth and the host]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=MAX_OPS))]
    ops: Option<u64>,
    /// Requests that a block workload submits together [default: 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=MAX_QUEUE_DEPTH.into()))]
    queue_depth: Option<u32>,
    /// The size of a block workload's requests [default: 4k; 512k for blk-seq]
    #[arg(long, value_name = "BYTES", value_parser = block_size)]
    block_size: Option<u32>,
    /// Copy a file or directory to the deepest level, for COMMAND; may be repeated
    #[arg(long, value_name = "HOST:GUEST", requires = "command")]
    copy: Vec<OsString>,
    /// Run the emulator on the wall clock, to depth 2
    #[arg(long)]
    real_time: bool,
    /// Rounds of measurement [default: 10 on a wall clock; in virtual time 1, or 5 where it varies]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1000))]
    repeat: Option<u16>,
    /// Measure only part I of N, counting from 1
    #[arg(long, value_name = "I/N")]
    shard: Option<Shard>,
    /// Print the result file instead of tables
    #[arg(long)]
    json: bool,
    /// Store the result file here, anew after each run
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Keep the runs that --out holds already, and measure the rest
    #[arg(long, requires = "out")]
    resume: bool,
    /// A program to measure. It runs once, and its cost is divided by --ops
    #[arg(last = true, value_name = "COMMAND")]
    command: Vec<OsString>,
    #[command(flatten)]
    stack: StackArgs,
}

pub fn execute(args: &Args) -> Result<()> {
    let usual_depths = &[1, 2, 3][..if args.real_time {
        DEEPEST_IN_REAL_TIME
    } else {
        3
    }];
    let launcher = Launcher::new(&args.stack, usual_depths)?;
    cells::check(args, launcher.stacks())?;
    let out = args.out.as_deref().map(OutputFile::new).transpose()?;
    let copies = Copies::read(args.copy.iter().map(CopyIn::parse).collect::<Result<_>>()?)?;

    let hosts = launcher.hosts()?;
    let clock = clock(args, &launcher, &hosts)?;
    let cells = cells::all(args, &launcher, &hosts[0])?;
    let cells = match args.shard {
        Some(shard) => shard.select(&cells)?,
        None => cells,
    };
    let assignments = assign(args, &launcher, &hosts, clock, &cells)?;
    let inputs = inputs(&assignments, &copies)?;
    let journal = Journal::new(Environment::of(&hosts, clock), &inputs, out);
    if let Some(path) = args.out.as_ref().filter(|_| args.resume) {
        let (kept, all) = (journal.resume(path, &cells)?, cells.len());
        launcher.say(format_args!("resuming with {kept} of {all} runs"));
    }

    stop::catch_signals()?;
    let runner = Runner::new(&copies, clock, args.repeat.map(usize::from), &journal);
    let mut failures = runner.run(&assignments);
    // Of several failures, the last decides the exit status and the caller prints it.
    let last_failure = failures.pop();
    for failure in failures {
        progress::say(format_args!("{failure:#}"));
    }

    // What did finish is worth having, whatever went wrong elsewhere.
    if let Some(results) = journal.results() {
        let saved = journal.finish();
        let printed = output::print(match args.json {
            true => output::json(&results)?,
            false => tables::render(&[results]),
        });
        saved.and(printed)?;
    }
    last_failure.map_or(Ok(stop::check()?), Err)
}

fn clock(args: &Args, launcher: &Launcher, hosts: &[Reach]) -> Result<Clock> {
    let kind = hosts[0].host;
    ensure!(
        hosts.iter().all(|reach| reach.host == kind),
        "some hosts are real and some emulated, and their figures cannot share a result; end each \
         ssh:// with /emulator, or measure them apart"
    );
    if kind == Host::Kvm {
        return Ok(Clock::Wall);
    }
    if !args.real_time {
        return Ok(Clock::Virtual);
    }
    let depths = launcher.stacks().iter().map(|levels| levels.len() - 1);
    ensure!(
        depths.max() <= Some(DEEPEST_IN_REAL_TIME),
        "in real time, an emulated L3 cannot keep up with its timer ticks; stop at --depth \
         {DEEPEST_IN_REAL_TIME}, or drop --real-time"
    );
    Ok(Clock::Wall)
}

/// Divides the cells among the hosts, and builds what their stacks need.
fn assign(
    args: &Args,
    launcher: &Launcher,
    hosts: &[Reach],
    clock: Clock,
    cells: &[Cell],
) -> Result<Vec<Assignment>> {
    let assignment = |(hand, reach): (usize, &Reach)| {
        let boots = Boot::plan(matrix::deal(cells, hand, hosts.len()));
        let remote = reach.remote.as_ref();
        let prepare = |(mut label, boot): (String, Boot)| {
            if let Some(remote) = remote.filter(|_| hosts.len() > 1) {
                label = format!("{} {label}", remote.destination).trim_end().into();
            }
            let needs = Needs {
                equipment: boot.equipment(),
                variant: Some(Variant::default()),
                repeatable: clock == Clock::Virtual,
                real_time: args.real_time,
                ..Default::default()
            };
            let launch = launcher.launch(reach, &boot.cells[0].levels, &needs, &label)?;
            Ok((boot, launch))
        };
        let labelled = Boot::labels(&boots).into_iter().zip(boots);
        let local_cpus = thread::available_parallelism().map_or(1, NonZero::get);
        Ok(Assignment {
            boots: labelled.map(prepare).collect::<Result<_>>()?,
            // Virtual time does not notice neighbours. A wall clock does.
            workers: match clock {
                Clock::Virtual => remote.map_or(local_cpus, |remote| remote.cpus),
                Clock::Wall => 1,
            },
        })
    };
    hosts.iter().enumerate().map(assignment).collect()
}

/// Identifies the hosts' kernels, the images, the user's programs and the copies.
fn inputs(assignments: &[Assignment], copies: &Copies) -> Result<String> {
    let mut digest = Sha256::new();
    let mut files = BTreeSet::new();
    for (_, launch) in assignments.iter().flat_map(|host| &host.boots) {
        match &launch.emulated_kernel {
            Some(kernel) => drop(files.insert(kernel.clone())),
            None => digest.update(launch.reach.kernel_build()),
        }
        let carried = launch.plan.clone().relocate(Path::new(""));
        files.extend(carried.into_iter().map(|(source, _)| source));
    }
    // The cache names its directories by their contents.
    for path in files.iter().filter(|path| path.is_file()) {
        File::open(path)
            .and_then(|mut file| io::copy(&mut file, &mut digest))
            .with_context(|| format!("cannot read {}", path.display()))?;
    }
    digest.update(copies.digest());
    Ok(format!("{:x}", digest.finalize()))
}
