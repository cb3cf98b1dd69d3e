//! The duties of process 1.

pub mod hand_over;
pub mod kernel_log;
pub mod shutdown;

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};
use nestvm_protocol::{Entry, MODULES, sets_boot_arg};
use nix::kmod::init_module;
use nix::mount::{MsFlags, mount};
use nix::sys::reboot::{RebootMode, reboot};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

use hand_over::HAND_OVER;

/// Each with the kernel argument by which the user chooses otherwise.
const SETTINGS: [(&str, &str, &str); 3] = [
    // Linux turns these off below 512 MiB of RAM.
    (
        "transparent_hugepage",
        "/sys/kernel/mm/transparent_hugepage/enabled",
        "madvise",
    ),
    // For each page that compaction moves, KVM without `shadow_rmap` empties its shadow page tables.
    (
        "sysctl.vm.compaction_proactiveness",
        "/proc/sys/vm/compaction_proactiveness",
        "0",
    ),
    // At the usual second, this timer and the scheduler's fair server keep an idle level waking.
    (
        "sysctl.vm.stat_interval",
        "/proc/sys/vm/stat_interval",
        "300",
    ),
];

/// Only for a guest. The series leaves it off for the sake of CPU quotas, which a level lacks.
const PASS_WFI: (&str, &str, &str) = (
    "kvm_arm.nested_wfi_pass",
    "/sys/module/kvm_arm/parameters/nested_wfi_pass",
    "1",
);

/// The console's is the first.
const LOG_LEVELS: &str = "/proc/sys/kernel/printk";

const ENVIRONMENT: [(&str, &str); 2] = [
    ("PATH", "/usr/local/bin:/usr/bin:/usr/sbin:/bin:/sbin"),
    ("HOME", "/root"),
];

const FILE_SYSTEMS: [(&str, &str); 6] = [
    ("devtmpfs", "/dev"),
    ("devpts", "/dev/pts"),
    ("tmpfs", "/dev/shm"),
    ("proc", "/proc"),
    ("sysfs", "/sys"),
    ("debugfs", "/sys/kernel/debug"),
];

pub const STREAM_LINKS: [(&str, &str); 4] = [
    ("/proc/self/fd", "/dev/fd"),
    ("/proc/self/fd/0", "/dev/stdin"),
    ("/proc/self/fd/1", "/dev/stdout"),
    ("/proc/self/fd/2", "/dev/stderr"),
];

static OWNS_LEVEL: AtomicBool = AtomicBool::new(true);

/// Prepares the system, runs the agent proper as a child, and powers off when that ends.
pub fn run(entry: &Entry) -> Result<()> {
    for (kind, path) in FILE_SYSTEMS {
        fs::create_dir_all(path).with_context(|| format!("cannot create {path}"))?;
        mount(Some(kind), path, Some(kind), MsFlags::empty(), None::<&str>)
            .with_context(|| format!("cannot mount {kind}; the kernel needs it built in"))?;
    }
    for (target, link) in STREAM_LINKS {
        std::os::unix::fs::symlink(target, link)?;
    }
    load_modules()?;
    let is_open = |name| !is_boot_arg_set(name);
    let settings = SETTINGS
        .into_iter()
        .chain(matches!(entry, Entry::Guest).then_some(PASS_WFI));
    for (_, path, value) in settings.filter(|(name, ..)| is_open(name)) {
        // A kernel that lacks one only runs slowly.
        let _ = fs::write(path, value);
    }

    // Only the console tells of a halt, or of a panic under `panic=0`.
    if fs::read_to_string(LOG_LEVELS).is_ok_and(|levels| levels.starts_with("0\t")) {
        fs::write(LOG_LEVELS, "1")?;
    }

    let own = [Signal::SIGCHLD, HAND_OVER, shutdown::COMMAND_ENDED];
    let signals: SigSet = own.into_iter().chain(shutdown::REQUESTS).collect();
    let (mut requests, agents_input) = shutdown::Requests::open()?;
    signals.thread_block()?;
    let mut agent = Command::new("/proc/self/exe");
    // SAFETY: the closure makes one system call, and neither allocates nor takes a lock.
    unsafe { agent.pre_exec(move || Ok(signals.thread_unblock()?)) };
    let agent = agent
        .args(entry.words())
        .envs(ENVIRONMENT.into_iter().filter(|(name, _)| is_open(name)))
        .stdin(agents_input)
        .current_dir("/root")
        .spawn()
        .context("cannot start the agent")?
        .id();
    match reap_until(Pid::from_raw(agent.cast_signed()), &signals, &mut requests)? {
        WaitStatus::Signaled(_, signal, _) => eprintln!("nestvm-agent: it was killed by {signal}"),
        status => eprintln!("nestvm-agent: ended with {status:?}"),
    }
    match reboot(RebootMode::RB_POWER_OFF).context("cannot power off")? {}
}

/// Whether the user has chosen this on the kernel's command line.
pub fn is_boot_arg_set(name: &str) -> bool {
    static BOOT_ARGS: LazyLock<Vec<u8>> =
        LazyLock::new(|| fs::read("/proc/cmdline").unwrap_or_default());
    sets_boot_arg(&String::from_utf8_lossy(&BOOT_ARGS), name)
}

pub fn load_modules() -> Result<()> {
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
fn reap_until(
    agent: Pid,
    signals: &SigSet,
    requests: &mut shutdown::Requests,
) -> Result<WaitStatus> {
    loop {
        match waitpid(None, Some(WaitPidFlag::WNOHANG | WaitPidFlag::WUNTRACED))? {
            // As by `kill -STOP -1`. Nobody would be left to say so.
            WaitStatus::Stopped(pid, _) if pid == agent => kill(agent, Signal::SIGCONT)?,
            status if status.pid() == Some(agent) => return Ok(status),
            WaitStatus::StillAlive => match signals.wait()? {
                HAND_OVER => hand_over::become_it(signals)?,
                signal => requests.handle(signal)?,
            },
            _ => {}
        }
    }
}

/// Whether this agent has the level to itself, rather than being a process on someone's host.
pub fn owns_level() -> bool {
    OWNS_LEVEL.load(Ordering::Relaxed)
}

pub fn leave_level_to_its_owner() {
    OWNS_LEVEL.store(false, Ordering::Relaxed);
}
