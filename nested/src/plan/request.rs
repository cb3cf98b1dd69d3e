//! All that a command asks of one stack.

use std::collections::BTreeSet;
use std::path::PathBuf;

use nestvm_protocol::check::FpCheck;
use nestvm_protocol::{Io, IoEnd};

use super::workloads::Need;
use crate::host::EmulatorClock;
use crate::options::{Application, Attachments, Shape, Variant};

#[derive(Clone, Debug, Default)]
pub struct StackRequest {
    pub shape: Shape,
    pub attached: Attachments,
    /// Those of every workload that it will run.
    pub needs: BTreeSet<Need>,
    /// `attached` must have its image.
    pub application: Option<&'static Application>,
    pub io_end: IoEnd,
    pub disk_delay_us: Option<u32>,
    /// Applied last, so that they are all that tells this stack from the one it is compared with.
    pub compared_patches: Vec<PathBuf>,
    /// In force from boot. `None` keeps each kernel's defaults.
    pub variant: Option<Variant>,
    pub clock: EmulatorClock,
    /// If set, every node takes part in this instead of relaying or working.
    pub check: Option<FpCheck>,
    /// In a check, each hypervisor gets a second, small guest.
    pub has_siblings: bool,
    /// The last hypervisor gets so many more guests like its first, which do the same work.
    pub peers: u8,
    pub is_profiled: bool,
    /// There will be sessions, or a debugger, or the clocks are to be kept right.
    pub accepts_sessions: bool,
    pub debugged_level: Option<usize>,
}

impl StackRequest {
    pub fn new(shape: &Shape) -> Self {
        Self {
            shape: shape.clone(),
            ..Default::default()
        }
    }

    /// For a check, whose I/O is to use the path that `--io` names.
    pub fn exercising(shape: &Shape, needs: &[Need]) -> Self {
        Self {
            needs: needs.iter().copied().collect(),
            io_end: match shape.io {
                Io::Relay => IoEnd::Above,
                Io::Direct => IoEnd::Host,
            },
            clock: EmulatorClock::Repeatable,
            ..Self::new(shape)
        }
    }

    pub fn depth(&self) -> usize {
        self.shape.depth()
    }

    /// The level that creates the workloads' disks and network.
    pub fn end_of_io(&self) -> usize {
        match self.io_end {
            IoEnd::Above => self.depth().saturating_sub(1),
            IoEnd::Host => 0,
        }
    }

    pub fn needs(&self, need: Need) -> bool {
        self.needs.contains(&need)
    }

    /// Whether the deepest level needs more than the kernel for measuring has.
    pub fn needs_system(&self) -> bool {
        self.attached.needs_system() || self.needs(Need::Folder)
    }
}
