//! Work to be measured, and what comes back.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{IoReach, Latency, Network, Surroundings, TrapCounters};

/// The optimisations that one hypervisor has on, by their names in the kernel.
pub type Switches = BTreeSet<String>;

/// The size of each half of the scratch disk: the one that is read, and the one that is written.
pub const SCRATCH_REGION_BYTES: u32 = 8 << 20;

/// What one operation of a streaming workload sends.
pub const STREAM_MESSAGE_BYTES: u32 = 64 << 10;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub workload: Workload,
    pub fp: FpUse,
    pub blocks: Blocks,
    /// The program and the arguments of `Workload::Command`.
    pub command: Vec<OsString>,
    pub warm_up: Length,
    pub length: Length,
    /// One entry per hypervisor, L0 first.
    pub switches: Vec<Switches>,
}

/// How much work to do.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Length {
    Ops(u64),
    Time(Span),
}

impl Length {
    pub fn most_ops(self) -> u64 {
        match self {
            Self::Ops(ops) => ops,
            Self::Time(span) => span.most_ops,
        }
    }
}

/// A length by the clock of the level that does the work.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Span {
    pub least: Duration,
    pub most: Duration,
    /// Between those, it ends once its parts give the mean time to within this fraction.
    pub standard_error: f64,
    /// It is then made so many times as long.
    pub stretch: u32,
    /// It ends after so many, whatever the time.
    pub most_ops: u64,
}

/// The requests of a block workload.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Blocks {
    pub bytes: u32,
    pub queue_depth: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Workload {
    /// One device register write, handled by the last VMM
    Mmio,
    /// One random 4 KiB O_DIRECT read
    BlkRead,
    /// One random 4 KiB O_DIRECT write, and a flush
    BlkWrite,
    /// One sequential 512 KiB O_DIRECT read
    BlkSeq,
    /// One byte to a server over TCP, and one back
    NetRr,
    /// 64 KiB to a server over TCP
    NetStream,
    /// One byte to the level above over vsock, and one back
    Vsock,
    /// 64 KiB to the level above over vsock
    VsockStream,
    /// One Debian package unpacked onto ext4, with syncs
    Install,
    /// One getppid
    Syscall,
    /// One round trip between two processes on one CPU
    Ctxsw,
    /// One message among 20 senders and 20 receivers
    Messaging,
    /// One round trip between two processes on two CPUs
    Ipi,
    /// One sleep of 1 ms
    Timer,
    /// The first touch of one page
    Pagefault,
    /// From the VMM's start to the guest's init
    Boot,
    /// From the VMM's start to the first answer of a guest that is restored from a file
    Restore,
    /// From the VMM's start to the first answer of a guest that is restored through userfaultfd
    RestoreUffd,
    /// One diff snapshot of a guest that has written 10 MiB
    SnapshotDiff,
    /// One random 4 KiB O_DIRECT read from a shared folder
    FsRead,
    /// One uncached stat of a file in a shared folder
    FsStat,
    /// The program after `--`
    Command,
    /// Several I/O workloads at once, for `check soak`
    Mixed,
}

impl Workload {
    pub fn uses_snapshots(self) -> bool {
        matches!(self, Self::Restore | Self::RestoreUffd | Self::SnapshotDiff)
    }

    /// Whether the last hypervisor does the work, with guests that it starts for the purpose.
    pub fn is_the_vmms(self) -> bool {
        self == Self::Boot || self.uses_snapshots()
    }
}

/// What workloads need from a hypervisor.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct WorkloadResources {
    /// Which one has the disks and the network's server. The rest is always the last one's.
    pub reach: IoReach,
    /// How late each disk answers, at the level that has its file.
    pub disk_delay_us: Option<u32>,
    /// The disk that block workloads use.
    pub scratch_disk: bool,
    /// An empty disk after the scratch disk.
    pub blank_disk: bool,
    /// A shared folder with a file like the scratch disk.
    pub folder: bool,
    /// A network with a server at its gateway.
    pub network: Option<Network>,
    pub vsock_server: bool,
    pub installer: Option<Installer>,
    /// The last hypervisor does the work, which is to boot, save or restore its guest.
    pub boots: bool,
    /// Every hypervisor reports the size of its VMM.
    pub watch_memory: bool,
    /// L0 sends its log of each window's traps, and every level its kernel's symbols.
    pub profiles: bool,
    /// Of every command at the deepest level.
    pub surroundings: Surroundings,
}

/// As paths on this level.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Installer {
    /// A directory with `mke2fs` as its `program`, a `loader` and libraries.
    pub mkfs: PathBuf,
    pub packages: Vec<PathBuf>,
}

/// The vector registers that a workload touches between operations.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum FpUse {
    None,
    Fpsimd,
    Sve,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Rendezvous {
    /// Set the switches. One entry per hypervisor, L0 first.
    Switch(Vec<Switches>),
    /// Read the counters.
    Mark,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Measurement {
    pub ops: u64,
    /// Another answers the same job. A VMM's operations are measured one by one, to leave out their ends.
    pub is_continued: bool,
    pub elapsed_ns: u64,
    /// Unless the operations overlap, or cannot be told apart.
    pub latency: Option<Latency>,
    pub readings: Readings,
    /// The longest vector of the level that did the work.
    pub sve_bits: Option<u16>,
    /// Each hypervisor's counters at each mark, L0 first. The operations lie between the last
    /// two marks. The windows before them are empty, and give the cost of marking.
    pub marks: Vec<Vec<TrapCounters>>,
    /// Filled in by the last hypervisor.
    pub vmm: VmmRecord,
    /// If watched, what each VMM has allocated beyond guest RAM, L0 first.
    pub vmm_memory_kib: Vec<u64>,
    /// If watched, whether lockdep is on at each level, L0 first.
    pub lockdep: Vec<bool>,
    /// The end of what a command printed.
    #[serde(with = "serde_bytes")]
    pub output: Vec<u8>,
}

/// Of the counter at the level that timed the work.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Readings {
    pub hertz: u64,
    pub window: Range<u64>,
    /// Around an operation that took the median time.
    pub typical: Option<Range<u64>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct VmmRecord {
    pub version: String,
    /// Its arguments, and its configuration file if it has one.
    pub configuration: String,
}

/// The number of marks in a measurement: three empty windows and the real one.
pub const MARKS: usize = 5;
