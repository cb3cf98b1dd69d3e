//! Runs one cell, or two to compare, with L0 logging its traps.

use anyhow::{Result, ensure};
use nestvm_protocol::El2;

use super::outcome::Profile;
use super::recorder::{Layout, Recorder};
use super::report::Report;
use crate::measure::{self, Args, Boot, Meter, cells};
use crate::options::Kernel;
use crate::plan::workloads::Need;
use crate::results::Environment;
use crate::stack::copies::Copies;
use crate::stack::{Described, Launch, Launcher};
use crate::term::stop;

const USUAL_DEPTH: usize = 3;

/// With a `baseline`, the first profile is of that kernel.
pub fn take(work: &mut Args, baseline: Option<Kernel>) -> Result<Report> {
    let copies = work.copies()?;
    let launcher = Launcher::new(&work.stack, &[USUAL_DEPTH])?;
    cells::check(work, launcher.stacks())?;
    check(work, launcher.stacks(), baseline.is_some())?;
    let hosts = launcher.hosts()?;
    ensure!(
        hosts.len() == 1,
        "a profile is taken on one host; give --host once"
    );

    let attached = work.attachments()?;
    let mut cells = cells::all(work, &launcher, &hosts[0], &attached, true)?;
    if baseline.is_some() {
        work.stack.settings.levels.kernel = baseline;
        let baseline = Launcher::new(&work.stack, &[USUAL_DEPTH])?;
        cells.splice(
            ..0,
            cells::all(work, &baseline, &hosts[0], &attached, true)?,
        );
    }
    let clock = measure::clock(false, &launcher, &hosts)?;
    let assignments = measure::assign(&launcher, &hosts, clock, &cells)?;

    stop::catch_signals()?;
    let mut profiles = Vec::new();
    for (boot, launch) in &assignments[0].boots {
        profiles.extend(record(boot, launch, &copies)?);
    }
    Ok(Report::new(Environment::of(&hosts, clock), profiles))
}

fn check(work: &Args, stacks: &[Described], has_baseline: bool) -> Result<()> {
    let depth = stacks[0].shape.depth();
    let workloads = work.workloads();
    ensure!(
        workloads.len() == 1 && stacks.iter().all(|stack| stack.shape.depth() == depth),
        "a profile is of one workload at one depth; run it once for each"
    );
    ensure!(
        work.guests == [1],
        "a profile cannot tell a level's guests apart; drop --guests"
    );
    Layout::check(depth, stacks[0].levels[depth].config.el2 != El2::Off)?;
    ensure!(
        !workloads[0].needs(Need::GuestToTime) || depth > 1,
        "L0 cannot log a VM's traps from its first instruction; profile this workload from --depth 2"
    );
    let doublings = [!work.patch.is_empty(), has_baseline];
    let sides = (stacks.len() * work.variant.len() * work.stretch.len())
        << doublings.iter().filter(|it| **it).count();
    ensure!(
        sides <= 2,
        "these options make {sides} profiles, and a difference takes two; vary only one of them"
    );
    Ok(())
}

fn record(boot: &Boot, launch: &Launch, copies: &Copies) -> Result<Vec<Profile>> {
    let cases: Vec<_> = boot.cells.iter().map(|cell| &cell.case).collect();
    let mut meter = Meter::boot(launch, copies, &cases)?;
    let timer = launch.depth() - usize::from(cases[0].workload.needs(Need::GuestToTime));
    let mut recorder = Recorder::new(&boot.cells[0].key, timer)?;
    let profile = |case: &&_| {
        launch.progress.say(format_args!("profiling {case}"));
        let run = meter.result_with(launch, case, |event| recorder.observe(event))?;
        Ok(recorder.conclude(run))
    };
    cases.iter().map(profile).collect()
}
