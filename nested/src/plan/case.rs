//! What to measure on any stack, and how much of it makes a measurement.

use std::ffi::OsString;
use std::fmt;
use std::time::Duration;

use anyhow::{Result, ensure};
use nestvm_images::PageSize;
use nestvm_protocol::{
    Blocks, FpUse, Io, IoEnd, Job, Length, MAX_OPS, Memory, SCRATCH_REGION_BYTES, Span,
};

use super::workloads::{Need, Payload, Workload};
use crate::options::{Shape, Variant};

/// Each has a window of its own, of which nestvm keeps the time.
const MAX_GUEST_OPS: u64 = 1_000_000;

/// Direct I/O causes as few traps as work that has none.
const DIRECT_WINDOW_MS: u64 = 400;
const WARM_UP: Duration = Duration::from_millis(20);

/// What a guest's kernel and its initramfs take of its RAM, or have used before.
const GUEST_OVERHEAD_MIB: u64 = 64;

#[derive(Clone, Debug)]
pub struct Case {
    pub workload: &'static Workload,
    pub variant: Variant,
    pub fp: FpUse,
    /// Only a block workload has them.
    pub blocks: Option<Blocks>,
    pub command: Vec<OsString>,
    pub length: Length,
    /// How many guests of the last hypervisor do it at once.
    pub guests: u8,
    pub ends: IoEnds,
    /// The files of the Debian packages that an application is.
    pub packages: Vec<String>,
}

/// What is at the far end of a case's I/O.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct IoEnds {
    pub end: IoEnd,
    pub disk_delay_us: Option<u32>,
    /// The user's own disks and network, as options.
    pub attached: Option<String>,
}

impl Case {
    /// One operation, with every default.
    pub fn new(workload: &'static Workload) -> Self {
        Self {
            workload,
            variant: Variant::default(),
            fp: FpUse::Fpsimd,
            blocks: match workload.payload {
                Payload::Block { bytes, .. } => Some(Blocks {
                    bytes,
                    queue_depth: 1,
                }),
                _ => None,
            },
            command: Vec::new(),
            length: Length::Ops(1),
            guests: 1,
            ends: IoEnds::default(),
            packages: Vec::new(),
        }
    }

    /// Takes what the user chose for block workloads.
    pub fn set_blocks(&mut self, bytes: Option<u32>, queue_depth: Option<u32>) -> Result<()> {
        let Some(blocks) = &mut self.blocks else {
            return Ok(());
        };
        blocks.bytes = bytes.unwrap_or(blocks.bytes);
        blocks.queue_depth = queue_depth.unwrap_or(blocks.queue_depth);
        ensure!(
            blocks.bytes.saturating_mul(blocks.queue_depth) <= SCRATCH_REGION_BYTES,
            "{} blocks of {} bytes are more than the {} MiB that they work on; lower --queue-depth or \
             --block-size",
            blocks.queue_depth,
            blocks.bytes,
            SCRATCH_REGION_BYTES >> 20
        );
        Ok(())
    }

    /// Without `ops`, the stack finds how many fill a window. `pages` is from [`untouched_pages`].
    pub fn set_length(&mut self, ops: Option<u64>, shape: &Shape, pages: u64) -> Result<()> {
        if self.workload.needs(Need::UntouchedPages) {
            let name = self.workload.name;
            ensure!(
                pages > 0,
                "{name} has no page to touch; raise --memory above {GUEST_OVERHEAD_MIB}M"
            );
            ensure!(
                ops <= Some(pages),
                "{name} has {pages} pages to touch; lower --ops, or raise --memory"
            );
        }
        let ops = ops.or(self.workload.application.map(|it| it.ops));
        self.length = ops.map_or(Length::Time(self.usual_window(shape, pages)), Length::Ops);
        Ok(())
    }

    fn usual_window(&self, shape: &Shape, pages: u64) -> Span {
        let workload = self.workload;
        let is_direct = workload.can_reach_host() && shape.io == Io::Direct && shape.depth() > 1;
        let least_ms = workload
            .window_ms
            .max(DIRECT_WINDOW_MS * u64::from(is_direct));
        let least = Duration::from_millis(least_ms);
        Span {
            least,
            most: (least * 2).max(Duration::from_millis(400)),
            // Five rounds of the others make up for the difference.
            standard_error: if workload.varies { 0.02 } else { 0.01 },
            stretch: 1,
            most_ops: match workload {
                // The rest is for the warm-up.
                _ if workload.needs(Need::UntouchedPages) => pages * 9 / 10,
                _ if workload.needs(Need::GuestToTime) => MAX_GUEST_OPS,
                _ => MAX_OPS,
            },
        }
    }

    pub fn warm_up(&self) -> Length {
        match (self.workload.warm_up_ops, self.length) {
            (Some(ops), _) => Length::Ops(ops),
            (None, Length::Ops(ops)) if self.workload.application.is_some() => {
                Length::Ops(ops.div_ceil(10))
            }
            (None, Length::Ops(ops)) => Length::Ops((ops / 10).clamp(10, 1000)),
            (None, Length::Time(span)) => Length::Time(Span {
                least: WARM_UP,
                most: WARM_UP,
                stretch: 1,
                most_ops: span.most_ops / 10,
                ..span
            }),
        }
    }

    pub fn bytes_per_op(&self) -> Option<u32> {
        match self.workload.payload {
            Payload::Bytes(bytes) => Some(bytes),
            _ => self.blocks.map(|blocks| blocks.bytes),
        }
    }

    pub fn job(&self, depth: usize) -> Job {
        Job {
            driver: self.workload.driver,
            fp: self.fp,
            blocks: self.blocks,
            command: self.command.clone(),
            io_end: self.ends.end,
            warm_up: self.warm_up(),
            length: self.length,
            switches: self.variant.switches(depth + 1),
        }
    }
}

/// How many operations can each have a new page.
pub fn untouched_pages(memory: Memory, page: PageSize) -> u64 {
    let spare_mib = u64::from(memory.mib).saturating_sub(GUEST_OVERHEAD_MIB);
    (spare_mib << 10) / page as u64 * 9 / 10
}

impl fmt::Display for Case {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}, {}", self.workload.name, self.variant)?;
        match self.length {
            Length::Ops(1) => write!(out, ", 1 operation"),
            Length::Ops(ops) => write!(out, ", {ops} operations"),
            Length::Time(span) if span.stretch == 1 => Ok(()),
            Length::Time(span) => write!(out, ", {} times as long", span.stretch),
        }
    }
}
