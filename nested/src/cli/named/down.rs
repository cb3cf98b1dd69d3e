//! `nestvm down`

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::io::Errno;
use rustix::process::{Pid, Signal, kill_process};

use crate::named::{Home, Name, State};
use crate::term::progress;
use crate::term::stop::POLL;

/// An init gets two minutes of the stack's own time, which passes slowly at depth.
const ORDERLY_LIMIT: Duration = Duration::from_mins(10);
const FORCED_LIMIT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Args {
    /// The stack
    name: Name,
    /// End it at once, as a power cut would
    #[arg(long)]
    force: bool,
    /// Also delete the changes to its image
    #[arg(long)]
    remove: bool,
}

pub fn execute(args: &Args) -> Result<()> {
    let (name, home) = (&args.name, Home::of(&args.name)?);
    let before = home.status()?;
    let end = |signal, limit| {
        before
            .keeper
            .map_or(Ok(true), |keeper| end(&home, keeper, signal, limit))
    };
    let has_ended = match args.force {
        true => end(Signal::QUIT, FORCED_LIMIT)? || end(Signal::KILL, FORCED_LIMIT)?,
        false => end(Signal::TERM, ORDERLY_LIMIT)?,
    };
    ensure!(
        has_ended,
        "{name} does not shut down; `nestvm down --force {name}` ends it"
    );

    let _disks = home.hold_disks()?;
    let turn = home.turn()?;
    // Another `down` may have finished the work.
    let Some(after) = turn.status() else {
        return Ok(());
    };
    ensure!(
        after.keeper.is_none(),
        "{name} went down, but another `nestvm up` has started it again; repeat this command to end that one"
    );
    if (before.state, after.state) == (State::Running, State::Crashed) && !args.force {
        bail!(
            "{name} crashed as it shut down: {}",
            after.cause.unwrap_or_default()
        );
    }
    let record = if args.remove { None } else { home.record()? };
    let Some(mut record) = record.filter(|record| record.image.is_some()) else {
        return turn.remove();
    };
    (record.state, record.cause) = (State::Stopped, None);
    home.write(&record)?;
    progress::say(format_args!(
        "{name} keeps its changes for `nestvm up {name}`; `nestvm down --remove {name}` deletes them"
    ));
    Ok(())
}

/// Returns whether the keeper has ended.
fn end(home: &Home, keeper: Pid, signal: Signal, limit: Duration) -> Result<bool> {
    match kill_process(keeper, signal) {
        Ok(()) | Err(Errno::SRCH) => {}
        Err(error) => return Err(error).context("cannot reach the stack's keeper"),
    }
    let start = Instant::now();
    while home.keeper() == Some(keeper) && start.elapsed() < limit {
        thread::sleep(POLL);
    }
    Ok(home.keeper() != Some(keeper))
}
