//! `nestvm check selftests`

mod catalogue;
mod report;
mod runner;
mod verdict;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::builder::PossibleValuesParser;
use nestvm_images::{Cache, Release};

use crate::host::HostChoice;
use crate::progress::Progress;
use crate::stack::values::{El2, Kernel, Vcpus};
use crate::stack::{Launch, Launcher, Needs, StackArgs};
use crate::{output, stop};
use catalogue::{Case, Place, TESTS, Test};
use report::{Comparison, Report};
use runner::Runner;

/// The timer tests move their vCPUs between processors.
const PROCESSORS: Vcpus = Vcpus(2);

/// KVM hides SME from guests, and it would multiply the FP tests at L0. Level 5 lets warnings
/// reach the console.
const BOOT_ARGS: &str = "arm64.nosme loglevel=5";

/// By depth. Several tests spin for seconds, which takes a slower processor fewer instructions.
/// One that is slower still would spend a whole timer tick on a nested exit.
const CLOCK_SHIFTS: [u8; 2] = [5, 3];

#[derive(clap::Args)]
pub struct Args {
    /// The release whose tests to run, on the emulator, with and without its series
    #[arg(long, value_name = "7.3|6.18", default_value_t)]
    kernel: Release,
    /// The tests to run [default: all]
    #[arg(long, value_name = "NAME[,NAME]", value_delimiter = ',',
          value_parser = PossibleValuesParser::new(TESTS.iter().map(Test::name)))]
    test: Vec<String>,
    /// The levels to run them at
    #[arg(long, value_name = "N[,N]", value_delimiter = ',', default_value = "0,1",
          value_parser = clap::value_parser!(u8).range(..=1))]
    depth: Vec<u8>,
    /// How long each test may run, on the guest's clock
    #[arg(long, value_name = "SECONDS", default_value_t = 300,
          value_parser = clap::value_parser!(u16).range(1..))]
    limit: u16,
    /// Keep the tests' output and the console logs in a new directory under this one
    #[arg(long, value_name = "DIR")]
    logs: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Print no progress
    #[arg(short, long)]
    quiet: bool,
}

pub fn execute(args: &Args) -> Result<bool> {
    let cache = Cache::open()?;
    let logs = create_logs(args.logs.as_deref(), &cache)?;
    let programs = nestvm_images::selftests(&cache, args.kernel, &catalogue::programs())?;
    let runner = |place: Place, series| {
        let name = if series { "series" } else { "stock" };
        let mut launch = prepare(args.kernel, series, place.level())?;
        launch.progress = Progress {
            quiet: args.quiet,
            prefix: format!("{name}: "),
        };
        let limit = args.limit.into();
        anyhow::Ok(Runner::new(launch, &programs, logs.join(name), limit))
    };
    let mut levels = Vec::new();
    for (depth, place) in (0..).zip([Place::L0, Place::L1]) {
        if args.depth.contains(&depth) {
            levels.push((place, [runner(place, false)?, runner(place, true)?]));
        }
    }

    stop::catch_signals()?;
    let mut results = Vec::new();
    for (place, runners) in levels {
        let cases = cases(&args.test, place);
        let run_all = |mut runner: Runner| -> Result<Vec<_>> {
            let verdicts = cases.iter().map(|case| runner.run(case));
            verdicts.collect::<Result<_>>()
        };
        let [stock, series] = runners;
        let verdicts = run_all(stock)?.into_iter().zip(run_all(series)?);
        let compare = |(case, (stock, series))| Comparison::new(case, stock, series);
        results.extend(cases.into_iter().zip(verdicts).map(compare));
    }

    let report = Report::new(args.kernel.version(), programs, logs, results);
    output::print(if args.json {
        output::json(&report)?
    } else {
        report.render()
    })?;
    Ok(report.passed)
}

/// What runs at the level of `place`, in order.
fn cases(chosen: &[String], place: Place) -> Vec<Case> {
    let is_chosen = |test: &&Test| chosen.is_empty() || chosen.iter().any(|n| n == test.name());
    let tests = TESTS.iter().filter(is_chosen).flat_map(Test::cases);
    let here = tests.filter(|case| case.place.level() == place.level());
    [Case::boot(place)].into_iter().chain(here).collect()
}

fn prepare(release: Release, series: bool, depth: usize) -> Result<Launch> {
    let mut stack = StackArgs {
        quiet: true,
        ..Default::default()
    };
    stack.settings.host = Some(HostChoice::Emulator);
    let levels = &mut stack.settings.levels;
    levels.kernel = Some(Kernel::Built { release, series });
    levels.el2 = Some(El2::Vhe);
    levels.vcpus = Some(PROCESSORS);
    levels.boot_args = Some(BOOT_ARGS.into());
    Launcher::new(&stack, &[depth])?.prepare_one(&Needs {
        clock_shift: CLOCK_SHIFTS[depth],
        ..Default::default()
    })
}

fn create_logs(chosen: Option<&Path>, cache: &Cache) -> Result<PathBuf> {
    let parent = chosen.map_or(cache.root().join("logs"), Path::to_owned);
    let create = || {
        fs::create_dir_all(&parent)?;
        let mut fresh = tempfile::Builder::new();
        anyhow::Ok(fresh.prefix("selftests-").tempdir_in(&parent)?.keep())
    };
    create().with_context(|| format!("cannot create logs in {}", parent.display()))
}
