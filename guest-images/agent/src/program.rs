//! Starting other programs.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::process::{Signal, set_parent_process_death_signal};

pub fn end_with_this_thread(command: &mut Command) {
    // SAFETY: the closure makes one system call, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
}

/// The `program` in a directory that also holds its `loader` and its libraries.
pub fn bundled(directory: &Path) -> Command {
    let mut command = Command::new(directory.join("loader"));
    command
        .arg("--library-path")
        .arg(directory)
        .arg(directory.join("program"));
    command
}

/// Runs a program that has to succeed, and returns what it printed.
pub fn output(command: &mut Command) -> Result<String> {
    let output = command.output().context("cannot start it")?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "it ended with {}: {}",
        output.status,
        complaint.trim()
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
