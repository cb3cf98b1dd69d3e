//! The system calls that each thread may make.

use std::collections::BTreeMap;

use libc::c_int;
use seccompiler::{BackendError, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompRule};
use syscalls::Sysno;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Thread {
    /// Runs the event loop.
    Main,
    /// Also serves the API, for which it opens files.
    MainWithApi,
    Vcpu,
    Disk,
    /// Waits for the end of a page-fault handler.
    HandlerWatch,
}

/// Memory, locks, clocks, the log, and the ways out: a thread's end, a panic and a fatal signal.
#[rustfmt::skip]
const RUNTIME: &[Sysno] = &[
    Sysno::brk, Sysno::madvise, Sysno::mremap, Sysno::munmap,
    Sysno::futex, Sysno::sched_yield, Sysno::clock_gettime, Sysno::getrandom,
    Sysno::write, Sysno::ppoll, Sysno::close,
    Sysno::exit, Sysno::exit_group, Sysno::sigaltstack, Sysno::restart_syscall,
    Sysno::getpid, Sysno::gettid, Sysno::rt_sigaction, Sysno::rt_sigprocmask, Sysno::rt_sigreturn,
];
const BLOCK_DEVICE: &[Sysno] = &[
    Sysno::preadv2,
    Sysno::pwritev2,
    Sysno::fdatasync,
    Sysno::timerfd_settime,
    Sysno::clock_nanosleep,
    Sysno::read,
];
/// A vCPU serves the doorbells that it rings, so it needs these as much as the event loop does.
#[rustfmt::skip]
const OTHER_DEVICES: &[Sysno] = &[
    Sysno::readv, Sysno::writev, Sysno::epoll_ctl,
    Sysno::connect, Sysno::recvfrom, Sysno::sendto, Sysno::shutdown,
];
/// Clients, the trap counters, and removing their socket at the end.
#[rustfmt::skip]
const EVENT_LOOP: &[Sysno] = &[
    Sysno::epoll_pwait, Sysno::accept4, Sysno::pread64, Sysno::unlinkat,
];
/// Writing snapshots, and changing a drive's file or a rate limiter.
#[rustfmt::skip]
const FILES: &[Sysno] = &[
    Sysno::openat, Sysno::statx, Sysno::fstat, Sysno::fstatfs, Sysno::lseek, Sysno::flock,
    Sysno::pwrite64, Sysno::ftruncate, Sysno::fsync, Sysno::fchmod, Sysno::renameat2,
    Sysno::linkat, Sysno::readlinkat, Sysno::getcwd, Sysno::faccessat, Sysno::faccessat2,
    Sysno::timerfd_create, Sysno::utimensat, Sysno::mincore, Sysno::sysinfo,
];
/// The `syscalls` crate names these differently from one architecture to another, or not at all.
#[cfg(target_arch = "aarch64")]
const FILES_BY_NUMBER: &[i64] = &[38 /* renameat */, libc::SYS_newfstatat];
#[cfg(not(target_arch = "aarch64"))]
const FILES_BY_NUMBER: &[i64] = &[];

// An ioctl is known by its type and number, which are the low 16 bits of its request.
const TCGETS: u64 = 0x5401;
const TCSETS: u64 = 0x5402;
const BLKROGET: u64 = 0x125e;
const FIONBIO: u64 = 0x5421;
const TCGETS2: u64 = 0x542a;
const TCSETS2: u64 = 0x542b;
const TUNSETOFFLOAD: u64 = 0x54d0;
const KVM_GET_DIRTY_LOG: u64 = 0xae42;
const KVM_SET_USER_MEMORY_REGION: u64 = 0xae46;
const KVM_IRQ_LINE: u64 = 0xae61;
const KVM_RUN: u64 = 0xae80;
const KVM_GET_MP_STATE: u64 = 0xae98;
const KVM_GET_VCPU_EVENTS: u64 = 0xae9f;
const KVM_SIGNAL_MSI: u64 = 0xaea5;
const KVM_GET_ONE_REG: u64 = 0xaeab;
const KVM_SET_ONE_REG: u64 = 0xaeac;
const KVM_GET_REG_LIST: u64 = 0xaeb0;
const KVM_SET_DEVICE_ATTR: u64 = 0xaee1;
const KVM_GET_DEVICE_ATTR: u64 = 0xaee2;
const KVM_SET_GSI_ROUTING: u64 = 0xae6a;
const KVM_IRQFD: u64 = 0xae76;
const KVM_IOEVENTFD: u64 = 0xae79;
const VHOST_SET_FEATURES: u64 = 0xaf00;
const VHOST_SET_MEM_TABLE: u64 = 0xaf03;
const VHOST_SET_LOG_BASE: u64 = 0xaf04;
const VHOST_SET_VRING_NUM: u64 = 0xaf10;
const VHOST_SET_VRING_ADDR: u64 = 0xaf11;
const VHOST_SET_OR_GET_VRING_BASE: u64 = 0xaf12;
const VHOST_NET_SET_BACKEND: u64 = 0xaf30;
const VHOST_VSOCK_SET_RUNNING: u64 = 0xaf61;

const INTERRUPT_IOCTLS: &[u64] = &[KVM_SIGNAL_MSI, KVM_IRQ_LINE];
#[rustfmt::skip]
const DEVICE_IOCTLS: &[u64] = &[
    FIONBIO, TUNSETOFFLOAD,
    KVM_SET_GSI_ROUTING, KVM_IRQFD, KVM_IOEVENTFD,
    VHOST_SET_FEATURES, VHOST_SET_VRING_NUM, VHOST_SET_VRING_ADDR, VHOST_SET_OR_GET_VRING_BASE,
    VHOST_NET_SET_BACKEND, VHOST_VSOCK_SET_RUNNING, VHOST_SET_LOG_BASE,
    // Loans.
    VHOST_SET_MEM_TABLE, KVM_SET_DEVICE_ATTR, KVM_GET_DEVICE_ATTR,
];
const SNAPSHOT_IOCTLS: &[u64] = &[
    KVM_GET_ONE_REG,
    KVM_GET_REG_LIST,
    KVM_GET_MP_STATE,
    KVM_GET_VCPU_EVENTS,
    KVM_GET_DIRTY_LOG,
    KVM_SET_USER_MEMORY_REGION,
];
/// Whichever thread ends the process restores the terminal.
const TERMINAL_IOCTLS: &[u64] = &[TCGETS, TCSETS, TCGETS2, TCSETS2];

type Rules = BTreeMap<i64, Vec<SeccompRule>>;

pub fn allowed(thread: Thread) -> Result<Rules, BackendError> {
    // The filter tries ioctls in this order, so the hottest come first.
    let (calls, ioctls): (&[&[Sysno]], &[&[u64]]) = match thread {
        Thread::Disk => (&[&[Sysno::io_uring_enter]], &[INTERRUPT_IOCTLS]),
        Thread::HandlerWatch => (&[&[Sysno::mincore]], &[]),
        Thread::Vcpu => (
            &[OTHER_DEVICES],
            // A vCPU reads its own registers, and sets its PC to skip an instruction.
            &[
                &[KVM_RUN],
                INTERRUPT_IOCTLS,
                DEVICE_IOCTLS,
                &[KVM_GET_ONE_REG, KVM_SET_ONE_REG],
            ],
        ),
        Thread::Main => (
            &[OTHER_DEVICES, EVENT_LOOP],
            &[INTERRUPT_IOCTLS, DEVICE_IOCTLS],
        ),
        Thread::MainWithApi => (
            &[OTHER_DEVICES, EVENT_LOOP, FILES],
            &[
                INTERRUPT_IOCTLS,
                DEVICE_IOCTLS,
                SNAPSHOT_IOCTLS,
                &[BLKROGET],
            ],
        ),
    };
    let mut rules = Rules::new();
    for call in [RUNTIME, BLOCK_DEVICE, &calls.concat()].concat() {
        rules.insert(call.id().into(), Vec::new());
    }
    if thread == Thread::MainWithApi {
        rules.extend(FILES_BY_NUMBER.iter().map(|number| (*number, Vec::new())));
    }

    let mut allow_if = |call: Sysno, argument, mask, value| {
        let test = SeccompCmpOp::MaskedEq(mask);
        let condition = SeccompCondition::new(argument, SeccompCmpArgLen::Dword, test, value)?;
        let alternatives = rules.entry(call.id().into()).or_default();
        alternatives.push(SeccompRule::new(vec![condition])?);
        Ok(())
    };
    let (bits, all) = (|value: c_int| value.cast_unsigned().into(), u32::MAX.into());
    for request in [&ioctls.concat(), TERMINAL_IOCTLS].concat() {
        allow_if(Sysno::ioctl, 1, 0xffff, request)?;
    }
    allow_if(Sysno::mmap, 2, bits(libc::PROT_EXEC), 0)?;
    allow_if(Sysno::tgkill, 0, all, std::process::id().into())?;
    for command in [libc::F_GETFD, libc::F_DUPFD_CLOEXEC] {
        allow_if(Sysno::fcntl, 1, all, bits(command))?;
    }
    if thread == Thread::MainWithApi {
        for command in [libc::F_OFD_GETLK, libc::F_OFD_SETLK] {
            allow_if(Sysno::fcntl, 1, all, bits(command))?;
        }
    }
    if !matches!(thread, Thread::Disk | Thread::HandlerWatch) {
        allow_if(Sysno::socket, 0, all, bits(libc::AF_UNIX))?;
    }
    Ok(rules)
}
