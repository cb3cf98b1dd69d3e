//! The duties of process 1.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nestvm_protocol::MODULES;
use nix::kmod::init_module;
use nix::mount::{MsFlags, mount};
use nix::sys::reboot::{RebootMode, reboot};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

const DISK_INIT: &str = "/sbin/init";

/// Busybox's `halt`, `poweroff` and `reboot` send process 1 the usual signals, so not one of those.
const HAND_OVER: Signal = Signal::SIGURG;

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
    load_modules()?;
    // Linux turns these off below 512 MiB of RAM. A kernel that lacks them only runs slowly.
    let _ = fs::write("/sys/kernel/mm/transparent_hugepage/enabled", "madvise");
    // For each page that compaction moves, KVM tears down a guest hypervisor's shadow page tables.
    let _ = fs::write("/proc/sys/vm/compaction_proactiveness", "0");

    let signals = Signal::SIGCHLD | HAND_OVER;
    signals.thread_block()?;
    // Words that the kernel does not know come first. Ours, after `--`, is last.
    let mut agent = Command::new("/proc/self/exe");
    // SAFETY: the closure makes one system call, and neither allocates nor takes a lock.
    unsafe { agent.pre_exec(move || Ok(signals.thread_unblock()?)) };
    let agent = agent
        .args(args.last())
        .env("PATH", "/usr/local/bin:/usr/bin:/usr/sbin:/bin:/sbin")
        .env("HOME", "/root")
        .current_dir("/root")
        .spawn()
        .context("cannot start the agent")?
        .id();
    let status = reap_until(Pid::from_raw(agent.cast_signed()), &signals)?;
    eprintln!("nestvm-agent: ended with {status:?}");
    match reboot(RebootMode::RB_POWER_OFF).context("cannot power off")? {}
}

fn load_modules() -> Result<()> {
    let Ok(entries) = fs::read_dir(MODULES) else {
        return Ok(());
    };
    let paths = entries.map(|entry| Ok(entry?.path()));
    for path in paths.collect::<Result<BTreeSet<_>>>()? {
        // The stack may not need this one. If it does, what fails then points to this log.
        if let Err(error) = init_module(&fs::read(&path)?, c"") {
            eprintln!("cannot load {}: {error}", path.display());
        }
    }
    Ok(fs::remove_dir_all(MODULES)?)
}

/// Orphans end up here, and reaping them is why the agent is a process apart.
fn reap_until(agent: Pid, signals: &SigSet) -> Result<WaitStatus> {
    loop {
        match waitpid(None, Some(WaitPidFlag::WNOHANG))? {
            status if status.pid() == Some(agent) => return Ok(status),
            WaitStatus::StillAlive if signals.wait()? == HAND_OVER => {
                // The agent has mounted the disk over our root, and `..` climbs onto that mount.
                std::os::unix::fs::chroot("/..")?;
                signals.thread_unblock()?;
                let error = Command::new(DISK_INIT).current_dir("/").exec();
                return Err(error).context(format!("cannot run {DISK_INIT}"));
            }
            _ => {}
        }
    }
}

/// Whether this agent has the level to itself, rather than being a process on someone's host.
pub fn owns_level() -> bool {
    std::env::args_os().nth(1).is_none_or(|role| role != "host")
}

/// Has process 1 become the init of the caller's root.
pub fn hand_over() -> Result<()> {
    ensure!(
        Path::new(DISK_INIT).exists(),
        "the root disk has no {DISK_INIT}; drop --init"
    );
    Ok(kill(Pid::from_raw(1), HAND_OVER)?)
}
