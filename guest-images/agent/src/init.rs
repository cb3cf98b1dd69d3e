//! The duties of process 1.

use std::ffi::OsString;
use std::fs;
use std::process::Command;

use anyhow::{Context, Result};
use nix::mount::{MsFlags, mount};
use nix::sys::reboot::{RebootMode, reboot};
use nix::sys::wait::wait;
use nix::unistd::Pid;

const FILE_SYSTEMS: [(&str, &str); 6] = [
    ("devtmpfs", "/dev"),
    ("devpts", "/dev/pts"),
    ("tmpfs", "/dev/shm"),
    ("proc", "/proc"),
    ("sysfs", "/sys"),
    ("debugfs", "/sys/kernel/debug"),
];

const STREAM_LINKS: [(&str, &str); 4] = [
    ("/proc/self/fd", "/dev/fd"),
    ("/proc/self/fd/0", "/dev/stdin"),
    ("/proc/self/fd/1", "/dev/stdout"),
    ("/proc/self/fd/2", "/dev/stderr"),
];

/// Prepares the system, runs the agent proper as a child, and powers off when that ends.
pub fn run(args: &[OsString]) -> Result<()> {
    for (kind, path) in FILE_SYSTEMS {
        fs::create_dir_all(path).with_context(|| format!("cannot create {path}"))?;
        mount(Some(kind), path, Some(kind), MsFlags::empty(), None::<&str>)
            .with_context(|| format!("cannot mount {kind}; the kernel needs it built in"))?;
    }
    for (target, link) in STREAM_LINKS {
        std::os::unix::fs::symlink(target, link)?;
    }
    // Linux turns these off below 512 MiB of RAM. A kernel that lacks them only runs slowly.
    let _ = fs::write("/sys/kernel/mm/transparent_hugepage/enabled", "madvise");

    // Words that the kernel does not know come first. Ours, after `--`, is last.
    let agent = Command::new("/proc/self/exe")
        .args(args.last())
        .env("PATH", "/usr/local/bin:/usr/bin:/usr/sbin:/bin:/sbin")
        .env("HOME", "/root")
        .current_dir("/root")
        .spawn()
        .context("cannot start the agent")?
        .id();
    // Orphans end up here too, and reaping them is why the agent is a process apart.
    let status = loop {
        let status = wait()?;
        if status.pid() == Some(Pid::from_raw(agent.cast_signed())) {
            break status;
        }
    };
    eprintln!("nestvm-agent: ended with {status:?}");
    match reboot(RebootMode::RB_POWER_OFF).context("cannot power off")? {}
}
