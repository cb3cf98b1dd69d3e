//! Progress on stderr: a live line on a terminal, and sparse plain lines elsewhere.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

const PLAIN_INTERVAL: Duration = Duration::from_secs(30);

static IS_QUIET: AtomicBool = AtomicBool::new(false);

/// Turns this process's reports of progress off, or on again.
pub fn set_quiet(is_quiet: bool) {
    IS_QUIET.store(is_quiet, Ordering::Relaxed);
}

/// One slow step, shown until it is dropped.
pub(crate) struct Progress {
    bar: ProgressBar,
    last_line: Instant,
}

impl Progress {
    pub(crate) fn start(step: String) -> Self {
        let style = ProgressStyle::with_template("{spinner} {prefix} [{elapsed}] {wide_msg}")
            .expect("the template is valid");
        let bar = match IS_QUIET.load(Ordering::Relaxed) {
            true => ProgressBar::hidden(),
            false => ProgressBar::new_spinner(),
        };
        let bar = bar
            .with_style(style)
            .with_prefix(step)
            .with_finish(ProgressFinish::AndLeave);
        if bar.is_hidden() {
            note(bar.prefix());
        } else {
            bar.enable_steady_tick(Duration::from_millis(200));
        }
        Self {
            bar,
            last_line: Instant::now(),
        }
    }

    pub(crate) fn update(&mut self, state: String) {
        if self.bar.is_hidden() && self.last_line.elapsed() >= PLAIN_INTERVAL {
            note(format_args!("{}: {state}", self.bar.prefix()));
            self.last_line = Instant::now();
        }
        self.bar.set_message(state);
    }
}

/// Prints a line. A closed stderr is no reason to abandon a build.
pub(crate) fn note(line: impl Display) {
    if !IS_QUIET.load(Ordering::Relaxed) {
        let _ = writeln!(io::stderr(), "{line}");
    }
}
