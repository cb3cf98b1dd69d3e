//! `nestvm measure`

use std::num::NonZero;
use std::path::PathBuf;
use std::sync::Mutex;
use std::thread;

use anyhow::{Result, ensure};
use nestvm_protocol::{FpUse, SveLength, Workload};

use crate::host::Host;
use crate::meter::{Case, Meter};
use crate::output::{self, OutputFile};
use crate::results::{Environment, Results, Run, tables};
use crate::stack::{Launch, Launcher, Needs, StackArgs};
use crate::variant::Variant;
use crate::{progress, stop};

const MAX_OPS: u64 = 1_000_000_000;

#[derive(clap::Args)]
pub struct Args {
    /// The work to measure
    #[arg(long, value_name = "W[,W]", value_delimiter = ',', required = true)]
    workload: Vec<Workload>,
    /// The optimisations to compare: off, fp. Changes are shown against the first
    #[arg(long, value_name = "V[,V]", value_delimiter = ',', default_values_t = [Variant::default()])]
    variant: Vec<Variant>,
    /// The vector registers to use between operations
    #[arg(long, default_value = "fpsimd")]
    fp: FpUse,
    /// Operations per measurement [default: suits the depth and the host]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=MAX_OPS))]
    ops: Option<u64>,
    /// Print the result file instead of tables
    #[arg(long)]
    json: bool,
    /// Store the result file here
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    #[command(flatten)]
    stack: StackArgs,
}

pub fn execute(args: &Args) -> Result<()> {
    let launcher = Launcher::new(&args.stack, &[1, 2, 3])?;
    for levels in launcher.stacks() {
        ensure!(
            levels.len() > 1,
            "depth 0 has no VMM for these workloads to use; start at depth 1"
        );
        ensure!(
            args.fp != FpUse::Sve || levels.iter().all(|level| level.sve != SveLength::Off),
            "--fp sve needs SVE, which --sve-vl off removes; drop one of them"
        );
    }
    let out = args.out.as_deref().map(OutputFile::new).transpose()?;
    let launches = launcher.prepare(&Needs {
        scratch_disk: args.workload.iter().any(|workload| workload.needs_disk()),
        variant: Some(Variant::default()),
        repeatable: true,
        ..Default::default()
    })?;

    stop::catch_signals()?;
    let mut runs = Vec::new();
    let mut failures = Vec::new();
    for (finished, outcome) in measure_all(args, &launches) {
        runs.extend(finished);
        failures.extend(outcome.err());
    }
    // Of several failures, the last decides the exit status and the caller prints it.
    let last_failure = failures.pop();
    failures
        .iter()
        .for_each(|failure| progress::say(format_args!("{failure:#}")));

    // What did finish is worth having, whatever went wrong elsewhere.
    if let Some(first) = runs.first() {
        let environment = Environment::of(&launches[0].reach, first);
        let results = Results::new(environment, runs);
        let json = output::json(&results)?;
        let saved = out.map_or(Ok(()), |out| out.write(&json));
        let printed = output::print(if args.json {
            json
        } else {
            tables::render(&[results])
        });
        saved.and(printed)?;
    }
    last_failure.map_or(Ok(()), Err)
}

/// Each stack's finished runs and how it ended, in the order of `launches`.
fn measure_all(args: &Args, launches: &[Launch]) -> Vec<(Vec<Run>, Result<()>)> {
    // Virtual time does not notice neighbours. A wall clock does.
    let workers = match launches[0].reach.host {
        Host::Emulator => thread::available_parallelism().map_or(1, NonZero::get),
        Host::Kvm => 1,
    };
    let mut outcomes: Vec<_> = launches.iter().map(|_| (Vec::new(), Ok(()))).collect();
    let slowest_first = Mutex::new(launches.iter().zip(&mut outcomes).rev());
    let take = || slowest_first.lock().ok()?.next();
    thread::scope(|scope| {
        for _ in 0..workers.min(launches.len()) {
            scope.spawn(|| {
                while let Some((launch, (runs, outcome))) = take() {
                    *outcome = measure_stack(args, launch, runs);
                }
            });
        }
    });
    outcomes
}

fn measure_stack(args: &Args, launch: &Launch, runs: &mut Vec<Run>) -> Result<()> {
    let cases: Vec<_> = (args.workload.iter())
        .flat_map(|workload| {
            args.variant.iter().map(|variant| Case {
                workload: *workload,
                variant: variant.clone(),
                fp: args.fp,
                ops: args.ops.unwrap_or(Meter::default_ops(launch)),
            })
        })
        .collect();
    let mut meter = Meter::boot(launch, &cases)?;
    for case in &cases {
        launch.progress.say(format_args!("measuring {case}"));
        runs.push(meter.result_of(launch, case)?);
    }
    Ok(())
}
