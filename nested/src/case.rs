//! What to measure, on any stack.

use std::ffi::OsString;
use std::fmt;

use nestvm_protocol::{Blocks, FpUse, IoReach, Job, Length, Workload};

use crate::variant::Variant;
use crate::workload;
use nestvm_protocol::values::name;

#[derive(Clone, Debug)]
pub struct Case {
    pub workload: Workload,
    pub variant: Variant,
    pub fp: FpUse,
    pub blocks: Blocks,
    pub command: Vec<OsString>,
    pub length: Length,
    pub ends: IoEnds,
}

/// What is at the far end of a case's I/O.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct IoEnds {
    pub reach: IoReach,
    pub disk_delay_us: Option<u32>,
    /// The user's own disks and network, as options.
    pub attached: Option<String>,
}

impl Case {
    pub fn job(&self, depth: usize) -> Job {
        Job {
            workload: self.workload,
            fp: self.fp,
            blocks: self.blocks,
            command: self.command.clone(),
            warm_up: workload::warm_up(self.workload, self.length),
            length: self.length,
            switches: self.variant.switches(depth),
        }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}, {}", name(&self.workload), self.variant)?;
        match self.length {
            Length::Ops(1) => write!(out, ", 1 operation"),
            Length::Ops(ops) => write!(out, ", {ops} operations"),
            Length::Time(span) if span.stretch == 1 => Ok(()),
            Length::Time(span) => write!(out, ", {} times as long", span.stretch),
        }
    }
}
