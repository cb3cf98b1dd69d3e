//! The keeper: the process that `up` leaves behind, which holds the stack.

use std::os::fd::OwnedFd;
use std::{env, io, path};

use anyhow::{Context, Result, anyhow, ensure};
use clap::FromArgMatches;
use nestvm_protocol::NodeId;

use super::boot_progress::BootProgress;
use super::description::Description;
use super::home::Home;
use super::inherited;
use super::keeper::Keeper;
use super::kept_image::{adopt_image, say_if_source_has_changed};
use super::record::{Record, State};
use super::words::{Args, Words};
use crate::options::attach::writable_disk;
use crate::stack::start::Checked;
use crate::stack::{GuestShutDown, Launch, log_path};
use crate::term::progress::{self, Builds};
use crate::term::{output, stop};

pub fn execute() -> Result<()> {
    let inherited = inherited::take().context("cannot list the caller's descriptors")?;
    let given: Vec<String> =
        serde_json::from_reader(io::stdin()).context("only `up` starts a keeper")?;
    let given = Words::read(&given)?;
    let args = Args::from_arg_matches(&given.parse()?)?;
    Builds::set_quiet(args.start.stack.quiet);

    let home = Home::of(&args.name)?;
    let claim = home.claim()?;
    let earlier = home.record()?;
    let is_new = earlier.is_none();
    let had_image = earlier
        .as_ref()
        .is_some_and(|record| record.image.is_some());
    let words = match &earlier {
        Some(earlier) => with_earlier_options(given, &args, earlier)?,
        None => given,
    };
    let (checked, launch, mut record) = match prepare(&words, &home, earlier) {
        Ok(prepared) => prepared,
        Err(error) if is_new => return home.turn()?.remove().and(Err(error)),
        Err(error) => return Err(error),
    };

    let outcome = hold(checked, &launch, &home, &mut record, &words, inherited);
    if record.state != State::Running && !had_image {
        // Nothing is lost with an image that has never booted.
        record.image = None;
    }
    let is_orderly = outcome
        .as_ref()
        .err()
        .is_none_or(|error| error.is::<GuestShutDown>() && record.state == State::Running);
    record.state = if is_orderly {
        State::Stopped
    } else {
        State::Crashed
    };
    record.cause = outcome
        .as_ref()
        .err()
        .map(|error| match error.downcast_ref() {
            Some(GuestShutDown { level, how }) => format!("L{level} {how}"),
            None => format!("{error:#}"),
        });
    outcome.and(home.release(claim, &record))
}

/// `args` are those of `given`.
fn with_earlier_options(given: Words, args: &Args, record: &Record) -> Result<Words> {
    let earlier = Words::read(&record.arguments).map(|words| words.lasting());
    // The option that the user has now left out may be why the stack failed.
    let is_retry = record.is_untried && given.lasting().quoted().is_some();
    if args.reset || is_retry {
        let why = match args.reset {
            true => "--reset drops the earlier options".into(),
            false => format!("{} never came up, so it drops these options", args.name),
        };
        let dropped = earlier.ok().map(|words| words.left_by(&given));
        if let Some(words) = dropped.and_then(|words| words.quoted()) {
            progress::say(format_args!("{why}: {words}"));
        }
        return Ok(given);
    }
    // The parser's message could show a secret.
    let mut earlier = earlier.map_err(|_| {
        let name = &args.name;
        anyhow!("the earlier options of {name} are no longer valid; give them all, with --reset")
    })?;
    if env::current_dir()? != record.directory {
        earlier = earlier.anchored_at(&record.directory);
    }
    if record.image.is_some() || !record.is_untried && keeps_root_disk(&earlier, &given) {
        // The stack has them already, and the guest may have changed them.
        earlier = earlier.without(&["copy", "image"]);
    }
    let left = earlier.left_by(&given);
    if let Some(words) = left.quoted().filter(|_| !args.start.stack.quiet) {
        progress::say(format_args!("as before, unless you add --reset: {words}"));
    }
    Ok(given.and(&left))
}

/// Whether what was written to the earlier `--rootfs` will be there again.
fn keeps_root_disk(earlier: &Words, given: &Words) -> bool {
    let disk = |words: &Words| Some(writable_disk(words.value("rootfs")?.as_ref()));
    let old = disk(earlier).flatten();
    old.is_some() && given.value("image").is_none() && disk(given).is_none_or(|new| new == old)
}

fn prepare(
    words: &Words,
    home: &Home,
    earlier: Option<Record>,
) -> Result<(Checked, Launch, Record)> {
    let mut args = Args::from_arg_matches(&words.parse()?)?;
    let logs = args.start.stack.logs.take().unwrap_or(home.logs());
    let logs = args.start.stack.logs.insert(path::absolute(logs)?).clone();
    let kept = earlier.as_ref().and_then(|record| record.image.clone());
    let wanted = &args.start.attach.image;
    let mut checked = args.start.check(kept.is_some() || wanted.is_some())?;
    ensure!(
        kept.is_none() || !args.start.attach.has_rootfs(),
        "{0} keeps the changes to an image; `nestvm down --remove {0}` makes way for --rootfs",
        args.name
    );
    checked.request.accepts_sessions = true;
    let is_kept = kept.is_some();
    let image = match (kept, wanted) {
        (Some(kept), Some(wanted)) => Some(kept.if_same_as(wanted, &args.name)?),
        (None, Some(wanted)) => Some(adopt_image(home, wanted)?),
        (kept, None) => kept,
    };
    if let Some(image) = image.as_ref().filter(|_| is_kept) {
        say_if_source_has_changed(home, image);
    }
    let launch = checked.prepare(image.as_ref().map(|image| home.image(image)))?;
    let mut record = Record::starting(&launch, image, words.lasting().to_vec(), logs)?;
    // Options that have worked are replaced only by others that do.
    if let Some(earlier) = earlier.filter(|record| !record.is_untried) {
        (record.arguments, record.directory) = (earlier.arguments, earlier.directory);
        record.is_untried = false;
    }
    home.write(&record)?;
    Ok((checked, launch, record))
}

/// Returns once the stack has ended.
fn hold(
    checked: Checked,
    launch: &Launch,
    home: &Home,
    record: &mut Record,
    words: &Words,
    inherited: Vec<OwnedFd>,
) -> Result<()> {
    stop::catch_signals()?;
    let variant = checked.request.variant.clone().unwrap_or_default();
    let (listener, depth) = (home.listen()?, launch.depth());
    let console = log_path(&record.logs, NodeId::first(depth));
    let boot_progress = BootProgress::show(launch.progress.clone(), depth, console);
    let mut keeper = Keeper::new(checked.boot(launch)?.0, listener, depth);
    let sve_bits = keeper.await_start()?;
    drop(boot_progress);
    home.describe(&Description::of(
        home.name(),
        launch,
        &keeper.stack,
        variant,
        sve_bits,
    ))?;
    (record.state, record.is_untried) = (State::Running, false);
    (record.arguments, record.directory) = (words.lasting().to_vec(), env::current_dir()?);
    home.write(record)?;

    launch.progress.say(format_args!(
        "{0} is up; try `nestvm exec {0}`",
        home.name()
    ));
    let log = home.keepers_log()?;
    drop(inherited);
    rustix::process::setsid().context("cannot leave the terminal")?;
    rustix::stdio::dup2_stderr(&log)?;
    // The stack stays up even if `up` has been killed meanwhile.
    let _ = output::print("\n");
    rustix::stdio::dup2_stdout(&log)?;
    keeper.serve()
}
