//! Work to be measured, and what comes back.

use std::ffi::OsString;
use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{ClientStep, Driver, FpUse, IoEnd, Latency, Switches, TrapCounters};

/// The most operations of one window.
pub const MAX_OPS: u64 = 1_000_000_000;

/// The size of each half of the scratch disk: the one that is read, and the one that is written.
pub const SCRATCH_REGION_BYTES: u32 = 8 << 20;

/// What one operation of a streaming workload sends.
pub const STREAM_MESSAGE_BYTES: u32 = 64 << 10;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub driver: Driver,
    pub fp: FpUse,
    /// For `Driver::Block`.
    pub blocks: Option<Blocks>,
    /// The program and the arguments of `Driver::Command`.
    pub command: Vec<OsString>,
    pub io_end: IoEnd,
    pub warm_up: Length,
    pub length: Length,
    /// One entry per level, L0 first. The deepest level may be a hypervisor too.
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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Rendezvous {
    /// Set the switches. One entry per hypervisor, L0 first.
    Switch(Vec<Switches>),
    /// Read the counters.
    Mark,
    /// The one that has the application's client acts on this, and answers it.
    Client(ClientStep),
    /// L0 takes a little memory from L1, and gives it back.
    Reclaim,
    /// Every hypervisor does that with more, and compacts its own memory.
    Churn,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Measurement {
    /// With several guests, this and the time are their sums.
    pub ops: u64,
    /// Another answers the same job. A VMM's operations are measured one by one, to leave out their ends.
    pub is_continued: bool,
    pub elapsed_ns: u64,
    /// With several guests, the time per operation of the slowest.
    pub slowest_ns: Option<u64>,
    /// The resident memory of the last VMM, or the mean of several.
    pub resident_kib: u64,
    /// Unless the operations overlap, or cannot be told apart.
    pub latency: Option<Latency>,
    pub readings: Readings,
    /// The longest vector of the level that did the work.
    pub sve_bits: Option<u16>,
    /// Each hypervisor's counters at each mark, L0 first. The operations lie between the last
    /// two marks. The windows before them have no operations, or the fewest, and give the
    /// cost of marking and of starting.
    pub marks: Vec<Vec<TrapCounters>>,
    /// Filled in by the last hypervisor.
    pub vmm: VmmRecord,
    /// If reported, what each VMM has allocated beyond guest RAM, L0 first.
    pub vmm_memory_kib: Vec<u64>,
    /// If reported, whether lockdep is on at each level, L0 first.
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
