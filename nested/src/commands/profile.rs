//! `nestvm profile`

use std::path::PathBuf;

use anyhow::{Result, ensure};
use nestvm_protocol::El2;

use super::work::{self, assign, cells, io_ends};
use crate::copies::Copies;
use crate::host::{Host, Reach};
use crate::matrix::{Boot, Cell};
use crate::meter::Meter;
use crate::output::{self, OutputFile};
use crate::profile::{self, MAX_DEPTH, Profile, Recorder, Report};
use crate::results::{Clock, Environment};
use crate::stack::values::Kernel;
use crate::stack::{Launch, Launcher, Level};
use crate::{progress, stop};

const USUAL_DEPTH: usize = 3;

type Render = fn(&Report) -> Result<String>;

#[derive(clap::Args)]
pub struct Args {
    /// Show the difference from this kernel to that of --kernel
    #[arg(long, value_name = "KERNEL")]
    baseline_kernel: Option<Kernel>,
    /// Also write the window's call stacks, folded, each with its count
    #[arg(long, value_name = "FILE")]
    folded: Option<PathBuf>,
    /// Also write a flame graph, as one page that needs no other file
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Also write the flame graph as a picture
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    /// Also write one operation's timeline across all levels, for Perfetto
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Print every branch, however small
    #[arg(long)]
    all: bool,
    /// Print JSON instead of the tree
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    work: work::Args,
}

pub fn execute(mut args: Args) -> Result<()> {
    let renderers: [(_, Render); 4] = [
        (&args.folded, profile::folded),
        (&args.html, profile::page),
        (&args.svg, profile::flame_graph),
        (&args.trace, profile::trace),
    ];
    let mut outputs = Vec::new();
    for (path, render) in renderers {
        if let Some(path) = path {
            outputs.push((
                OutputFile::beside(outputs.iter().map(|(other, _)| other), path)?,
                render,
            ));
        }
    }
    let copies = args.work.copies()?;
    let (launcher, host, cells) = plan(&mut args)?;
    let mut attached = io_ends::attachments(&args.work)?;
    attached.requirements.profiles = true;
    let clock = match host.host {
        Host::Emulator => Clock::Virtual,
        Host::Kvm => Clock::Wall,
    };
    let hosts = [host];
    let assignments = assign(&launcher, &hosts, clock, &cells, &attached)?;

    stop::catch_signals()?;
    let mut profiles = Vec::new();
    for (boot, launch) in &assignments[0].boots {
        profiles.extend(record(boot, launch, &copies)?);
    }
    let report = Report::new(Environment::of(&hosts, clock), profiles);
    for (file, render) in outputs {
        file.write(&render(&report)?)?;
    }
    output::print(match args.json {
        true => profile::json(&report)?,
        false => profile::text(&report, args.all),
    })
}

/// One cell, or two to compare.
fn plan(args: &mut Args) -> Result<(Launcher, Reach, Vec<Cell>)> {
    let launcher = Launcher::new(&args.work.stack, &[USUAL_DEPTH])?;
    let stacks = launcher.stacks();
    cells::check(&args.work, stacks)?;
    let depth = stacks[0].len() - 1;
    let workloads = args.work.workloads();
    ensure!(
        workloads.len() == 1 && stacks.iter().all(|levels| levels.len() == depth + 1),
        "a profile is of one workload at one depth; run it once for each"
    );
    ensure!(
        depth + usize::from(stacks[0][depth].config.el2 != El2::Off) <= MAX_DEPTH,
        "L0 cannot tell deeper levels apart; stop at --depth {MAX_DEPTH}, or one less with --el2"
    );
    ensure!(
        !workloads[0].is_the_vmms() || depth > 1,
        "L0 cannot log a VM's traps from its first instruction; profile this workload from --depth 2"
    );
    let doublings = [!args.work.patch.is_empty(), args.baseline_kernel.is_some()];
    let sides = (stacks.len() * args.work.variant.len() * args.work.stretch.len())
        << doublings.iter().filter(|it| **it).count();
    ensure!(
        sides <= 2,
        "these options make {sides} profiles, and a difference takes two; vary only one of them"
    );
    let mut hosts = launcher.hosts()?;
    ensure!(
        hosts.len() == 1,
        "a profile is taken on one host; give --host once"
    );
    let host = hosts.remove(0);

    let mut cells = cells::all(&args.work, &launcher, &host)?;
    if let Some(kernel) = args.baseline_kernel.take() {
        args.work.stack.settings.levels.kernel = Some(kernel);
        let baseline = Launcher::new(&args.work.stack, &[USUAL_DEPTH])?;
        cells.splice(..0, cells::all(&args.work, &baseline, &host)?);
    }
    if workloads[0].is_the_vmms() {
        // Only the first of its guests lives to tell where its kernel is.
        for cell in &mut cells {
            cell.levels[depth].config.boot_args.push_str(" nokaslr");
        }
    }
    if host.host == Host::Emulator {
        cells
            .iter_mut()
            .for_each(|cell| fit_for_logging(&mut cell.levels));
    }
    Ok((launcher, host, cells))
}

/// Gives an emulated L0 the series, unless it has a kernel to itself.
fn fit_for_logging(levels: &mut [Level]) {
    let lacks_series = match &levels[0].kernel {
        Kernel::Built { spec, .. } => !spec.series,
        Kernel::Debian => true,
        Kernel::Image(_) => false,
    };
    if lacks_series && levels[0].kernel == levels[1].kernel {
        progress::say(format_args!(
            "L0 runs {}, since {} has no trap log",
            Kernel::default(),
            levels[0].kernel
        ));
        levels[0].kernel = Kernel::default();
    }
}

fn record(boot: &Boot, launch: &Launch, copies: &Copies) -> Result<Vec<Profile>> {
    let cases: Vec<_> = boot.cells.iter().map(|cell| &cell.case).collect();
    let mut meter = Meter::boot(launch, copies, &cases)?;
    let mut recorder = Recorder::new(&launch.levels, cases[0].workload);
    let profile = |case: &&_| {
        launch.progress.say(format_args!("profiling {case}"));
        let run = meter.result_with(launch, case, |event| recorder.observe(event))?;
        Ok(recorder.conclude(run))
    };
    cases.iter().map(profile).collect()
}
